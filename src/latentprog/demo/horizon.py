"""Record a small model over its own repair runs, and measure its programming horizon.

The runs and their labels ship with the library, so nothing that the model wrote is executed.
For the other study, run `python -m latentprog.demo equivalence`.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import latentprog as lp
from latentprog._files import as_path, atomic_path
from latentprog.demo import DEMO_MODEL

K_MAX = 2


class Size(NamedTuple):
    """Recording costs in proportion to the runs and to the deepest layer."""

    tasks: int | None
    rollouts: int | None
    layers: tuple[int, ...]
    folds: int


SIZES = {
    "quick": Size(tasks=20, rollouts=4, layers=(2, 6), folds=3),
    "default": Size(tasks=None, rollouts=None, layers=(1, 8, 16), folds=5),
    "full": Size(tasks=None, rollouts=None, layers=(1, 8, 16, 23, 30), folds=5),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Record the shipped runs, sweep them, print the summary, and write figures and a report."""
    parser = argparse.ArgumentParser("python -m latentprog.demo", description=__doc__)
    sizes = parser.add_mutually_exclusive_group()
    for name, help in (("quick", "some runs, early layers"), ("full", "the model's whole depth")):
        sizes.add_argument(f"--{name}", dest="size", action="store_const", const=name, help=help)
    parser.add_argument("--out", type=as_path, default="latentprog-demo", help="where to write")
    parser.set_defaults(size="default")
    arguments = parser.parse_args(argv)
    size, out = SIZES[arguments.size], arguments.out

    tasks = list(lp.data.demo_runs().by_task().values())[: size.tasks]
    runs = lp.TrajectoryDataset(run for rollouts in tasks for run in rollouts[: size.rollouts])
    recorder = lp.ActivationRecorder(DEMO_MODEL, layers=size.layers)
    store = recorder.record(runs, out / f"activations-{arguments.size}")
    result = lp.HorizonSweep(K_MAX, folds=size.folds).run(store, runs)
    print(f"\n{result}\n")

    result.save(out / "results")
    plots = lp.plots
    headline = plots.three_horizons, plots.gain_by_horizon
    for draw in (*headline, plots.auc_by_layer, plots.auc_by_horizon, plots.matched_auc):
        with atomic_path(out / f"{draw.__name__}.png") as partial:
            draw(result).savefig(partial, format="png")
    result.report(out / "report.html")
    print(f"The figures are in {out}, and the report is {out / 'report.html'}")
