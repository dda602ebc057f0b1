"""Time opening a store of many runs, and reading one run's rows.

python benchmarks/recording_store.py [N_RUNS]
"""

import sys
import tempfile

import torch
from timing import print_machine, timed

import latentprog as lp

n_runs = int(sys.argv[1]) if sys.argv[1:] else 25_000
print_machine("safetensors")
with tempfile.TemporaryDirectory() as folder:
    many = lp.ActivationStore.create(f"{folder}/many")
    for i in range(n_runs):
        many.add(f"django__django-{i // 10}_run{i % 10:02}", {1: torch.ones(1, 8)}, steps=[0])
    seconds, run_ids = timed(lambda: lp.ActivationStore.open(many.path).run_ids, repeats=3)
    print(f"open and list {len(run_ids):,} runs: {seconds:.2f} s")

    rows = torch.randn(1500, 2048).bfloat16()
    wide = lp.ActivationStore.create(f"{folder}/wide")
    wide.add("run", {1: rows}, steps=[0] * len(rows))
    seconds, _ = timed(lambda: wide.rows("run", 1), repeats=20)
    print(f"read and verify {rows.nbytes / 1e6:.0f} MB of cached rows: {seconds * 1000:.1f} ms")
