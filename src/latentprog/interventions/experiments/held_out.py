"""A sweep's held-out runs, on which stopping rules and choosers are judged."""

import pandas as pd

from latentprog._arguments import check_type
from latentprog.horizon import HorizonResult
from latentprog.horizon.splits import variance_factor
from latentprog.metrics import TaskBootstrap


def held_out_steps(result: HorizonResult, name: str) -> pd.DataFrame:
    """A property's validation and test steps, in order, for the runs whose outcome is known."""
    check_type("result", result, HorizonResult, "the HorizonResult of a sweep")
    result.horizon(name)  # refuses a property that the sweep lacks
    if name in result.source.quantities:
        raise ValueError(f"{name!r} is a quantity, so it does not say which runs are solved.")
    steps = result.step_scores
    steps = steps[steps["property"] == name].dropna(subset=["probability", "outcome"])
    if not (steps["part"] == "test").any():
        raise ValueError(
            f"No test run has both a known outcome and a score for {name!r}. Label the runs' last "
            "versions, and check that the property has both classes."
        )
    return steps.sort_values(["fold", "run", "step"])


def bootstrap_of(result: HorizonResult, tasks: pd.Index) -> TaskBootstrap:
    """Resamples of some of the result's test tasks."""
    factor = variance_factor(result.split)
    return TaskBootstrap(tasks, seed=result.settings.seed, variance_factor=factor)
