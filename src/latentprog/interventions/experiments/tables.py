"""What the results here share: intervals over tasks, and a table that prints."""

import html
from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from latentprog._arguments import check_type
from latentprog.horizon import HorizonResult
from latentprog.metrics.bootstrap import Estimate, draw_tasks, interval_text
from latentprog.metrics.cases import ratio

RESAMPLES = 1000


class TaskResamples:
    """Resamples of some tasks, shared by every statistic so that differences are paired."""

    def __init__(self, tasks: pd.Series, seed: int, variance_factor: float = 1.0) -> None:
        self._tasks = sorted(set(tasks))
        self._draws = draw_tasks(len(self._tasks), RESAMPLES, seed)
        self._variance_factor = variance_factor

    def share(self, part: pd.Series, whole: pd.Series) -> Estimate:
        """The sum of `part` over the sum of `whole`. Both are indexed by task."""
        parts, wholes = (
            values.groupby(level=0).sum().reindex(self._tasks, fill_value=0).to_numpy(float)
            for values in (part, whole)
        )
        samples = ratio(self._draws @ parts, self._draws @ wholes)
        return Estimate(samples, int(np.count_nonzero(wholes)), self._variance_factor)

    def mean(self, values: pd.Series) -> Estimate:
        """The mean over tasks of each task's mean. NaN is left out."""
        by_task = values.groupby(level=0).mean()
        return self.share(by_task, by_task.notna())


class Summarised(ABC):
    """A result that prints as a title and a table."""

    @abstractmethod
    def _summary(self) -> tuple[str, pd.DataFrame]: ...

    def __repr__(self) -> str:
        title, table = self._summary()
        return f"{title}\n{table.to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def with_interval(table: pd.DataFrame, name: str, form: str = ".2f") -> list[str]:
    """A column and its interval, as text."""
    rows = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
    return [interval_text(value, low, high, form) for value, low, high in rows]


def held_out_steps(result: HorizonResult, name: str) -> pd.DataFrame:
    """A property's validation and test steps, in order, for the runs whose outcome is known."""
    check_type("result", result, HorizonResult, "the HorizonResult of a sweep")
    result.horizon(name)  # refuses a property that the sweep lacks
    steps = result.step_scores
    steps = steps[steps["property"] == name].dropna(subset=["probability", "outcome"])
    if not (steps["part"] == "test").any():
        raise ValueError(
            f"No test run has both a known outcome and a score for {name!r}. Label the runs' last "
            "versions, and check that the property has both classes."
        )
    return steps.sort_values(["fold", "run", "step"])
