"""Sweep the demo's runs with each choice of rows, and compare each with the paper's tokens.

python examples/row_choices.py OUT
"""

import sys
from pathlib import Path

import latentprog as lp

out, runs = Path(sys.argv[1]), lp.data.demo_runs()
recorder = lp.ActivationRecorder("HuggingFaceTB/SmolLM2-135M-Instruct", layers=[1, 8, 16])
tokens = recorder.record(runs, out / "demo-tokens")
pooled = recorder.record(runs, out / "demo-steps", pool="step")

usual = lp.HorizonSweep(k_max=2, folds=5).run(tokens, runs)
for store, options in (
    (tokens, {"rows": "step_mean"}),
    (tokens, {"rows": "step_last"}),
    (tokens, {"probe": lp.AttentionProbe()}),
    (pooled, {}),
):
    result = lp.HorizonSweep(k_max=2, folds=5, **options).run(store, runs)
    print(result, result.compare(usual), sep="\n\n", end="\n\n\n")
