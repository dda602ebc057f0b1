"""The rates from which docs/sizing.md extrapolates to the paper's full study.

python benchmarks/sizing.py text RUNS | sweep | rows
"""

import argparse
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

from horizon import simulated_study, sweep_from_disk
from timing import print_machine, timed

import latentprog as lp
from latentprog.demo import DEMO_MODEL
from latentprog.horizon.baselines import read_sources
from latentprog.horizon.observer import observer_inputs
from latentprog.horizon.row_choice import ChosenRows
from latentprog.horizon.text import Documents
from latentprog.horizon.timeline import Timeline
from latentprog.recording.planning import Planner
from latentprog.recording.plans import RowRule

RULE = RowRule(stride=5, tokens="auto", visible_only=False, drop_reasoning=False, max_tokens=None)


def kept_bytes(call):
    tracemalloc.start()
    result = call()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del result
    return size


def counted(timeline):
    sources = read_sources(observer_inputs("next_step"), timeline, progress=False)
    return [source.terms for source in sources.values() if isinstance(source, Documents)]


def text(folder, arguments):
    """The work that grows with the transcripts, on real runs and with no model."""
    runs = lp.TrajectoryDataset.load(arguments.runs, progress=False)
    planner = Planner(lp.recording.load_tokenizer(DEMO_MODEL), None, {})
    timeline = Timeline(
        ChosenRows(lp.ActivationStore.create(folder)), runs, ["regression"], "next_step"
    )
    stages = {
        "rendering": lambda: [planner.plan(run, RULE) for run in runs],
        "the text baselines' counts": lambda: counted(timeline),
    }
    plans = stages["rendering"]()
    tokens = sum(plan.steps[-1].kept + len(plan.steps[-1].added) for plan in plans if plan.steps)
    steps, rows = sum(run.n_steps for run in runs), sum(len(plan.texts) for plan in plans)
    print(f"{len(runs)} runs, {steps:,} steps, {tokens:,} tokens, {rows:,} rows")
    for name, stage in stages.items():
        seconds = timed(stage)[0]
        print(
            f"  {name}: {tokens / seconds:,.0f} tokens/s, {kept_bytes(stage) / tokens:.1f} B each"
        )


def sweep(folder, arguments):
    """The paper's width and properties, on few rows."""
    store, runs = simulated_study(folder / "store", 100, 2048, layers=1, properties=4)
    size = sum(path.stat().st_size for path in store.path.glob("rows/*"))
    verifying = timed(lambda: [store.verify(run.id) for run in runs])[0]
    print(f"100,000 rows × 2,048, one layer: {size / 1e5:,.0f} B a row on disk", end="; ")
    print(f"verified at {size / verifying / 1e9:.1f} GB/s from the page cache")
    start, checkpoints = time.time(), folder / "checkpoints"
    lp.HorizonSweep(15).run(store, runs, checkpoints=checkpoints, progress=False)
    ends = sorted((path.stat().st_mtime, path.stem) for path in checkpoints.glob("*/*"))
    for (began, _), (ended, name) in pairwise([(start, ""), *ends, (time.time(), "the rest")]):
        print(f"  {name}: {ended - began:.1f} s")


def rows(folder, arguments):
    """As many rows as the paper's largest data set, but narrow, for the memory that they take."""
    simulated_study(folder / "store", 7600, 32, 1, 4)[1].save(folder / "runs.jsonl", progress=False)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # for its own peak memory
        peak = process.submit(sweep_from_disk, folder, 15).result()[1]
    print(f"7,600,000 rows × 32, 4 properties, k_max=15: peak {peak:.1f} GB")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (text, sweep, rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("runs", nargs="?", type=Path, help="a folder of real runs, for `text`")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        cases[arguments.case](Path(scratch), arguments)
