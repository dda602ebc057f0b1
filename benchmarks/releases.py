"""The default sweep beside that of another release, on real transcripts and on ten times as many.

    git worktree add ../other COMMIT
    python benchmarks/releases.py ../other RUNS --demo latentprog-demo/activations-default

RUNS is a folder of runs with an outcomes.csv. Each arm has a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from probe_data import correlated_rows
from timing import print_machine

import latentprog as lp

WIDTH, CHARACTERS_A_ROW = 576, 20
ARM = """
import sys, time, latentprog as lp
store, runs, k_max, folds = sys.argv[1:]
store, runs = lp.ActivationStore.open(store), lp.TrajectoryDataset.load(runs, progress=False)
sweep, start = lp.HorizonSweep(int(k_max), folds=int(folds) or None), time.perf_counter()
sweep.run(store, runs, progress=False)
print(time.perf_counter() - start)
"""


def copies(runs, count):
    """Runs of new tasks, whose texts all differ, so that no work is shared between copies."""
    for number in range(count):
        for run in runs:
            messages = [replace(m, content=f"{m.content} copy{number}") for m in run.messages]
            names = {"id": f"{run.id}/{number}", "task_id": f"{run.task_id}/{number}"}
            yield run.replace(messages=messages, **names)


def has_edited(run):
    commands = [" ".join(call.command or "" for call in step.tool_calls) for step in run.steps]
    return [False, *accumulate(("<<" in each or "sed -i" in each for each in commands[:-1]), max)]


def simulated_store(path, runs):
    """One layer of rows that the solver finds easy, which gives the text its largest share."""
    generator, store = np.random.default_rng(0), lp.ActivationStore.create(path)
    noise = correlated_rows(8000, WIDTH)
    for run in runs:
        sizes = [len(step.content) // CHARACTERS_A_ROW + 1 for step in run.steps]
        steps = np.repeat(np.arange(run.n_steps), sizes)
        picks = generator.integers(len(noise), size=(2, len(steps)))
        store.add(run.id, {1: noise[picks].sum(axis=0)}, steps=steps)
    return store.path


def compare(title, other, store, runs, k_max, folds, repeats):
    with tempfile.TemporaryDirectory() as folder:
        runs.save(path := Path(folder) / "runs.jsonl", progress=False)
        command = [sys.executable, "-c", ARM, store, path, str(k_max), str(folds)]
        sources = [other / "src", Path(__file__).parents[1] / "src"]
        seconds = [
            [
                float(
                    subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
                )
                for source in sources
            ]
            for _ in range(repeats)
        ]
    theirs, ours = np.min(seconds, axis=0)
    print(f"{title}, {len(runs):,} runs, {k_max=}: {ours:.1f} s against {theirs:.1f} s", end=", ")
    print(f"{ours / theirs:.2f}×", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of the other release")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--demo", type=Path, help="the store that the demo recorded")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    print_machine()
    if arguments.demo:
        compare(
            "The demo",
            arguments.other,
            arguments.demo,
            lp.data.demo_runs(),
            2,
            5,
            arguments.repeats,
        )
    real = lp.TrajectoryDataset.load(arguments.runs).with_outcomes(arguments.runs / "outcomes.csv")
    for count, folds in ((1, 5), (10, 0)):
        runs = lp.TrajectoryDataset(copies(real, count))
        with tempfile.TemporaryDirectory() as scratch:
            store = simulated_store(Path(scratch) / "store", runs)
            compare("An outcome", arguments.other, store, runs, 0, folds, arguments.repeats)
            runs = runs.with_labels("edited", has_edited)
            compare("And a step label", arguments.other, store, runs, 5, folds, arguments.repeats)
