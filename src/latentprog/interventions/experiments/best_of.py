"""What choosing among rollouts by probe score gains, on a sweep's held-out runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from latentprog._results import Result, Summary, column_texts
from latentprog.horizon import HorizonResult
from latentprog.interventions.experiments.held_out import bootstrap_of, held_out_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUN_SCORES = ("last", "mean")
CHOOSERS = ("probe", "random", "oracle")


@dataclass(frozen=True, repr=False, eq=False)
class BestOfN(Result):
    """The share of tasks solved by the chosen one of n rollouts. Print it for a summary.

    Attributes:
        name: The property.
        run_scores: For each fold, what validation chose as a run's score: the probability at its
            "last" step, or the "mean" over its steps.
        cautions: What the sweep did not see.
    """

    _file_name = "best_of_n.safetensors"

    name: str
    run_scores: dict[int, str]
    cautions: list[str]
    _table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """For each `n`, the rates of `probe`, `random` and `oracle`, and the `gain` over random."""
        return self._table.copy()

    def plot(self) -> "Figure":
        """Tasks solved by n, for the probe's choice, a random one and the oracle's."""
        from latentprog.plots.interventions import plot_best_of_n

        return plot_best_of_n(self)

    def _summary(self) -> Summary:
        columns = {name: column_texts(self._table, name) for name in CHOOSERS}
        columns["gain"] = column_texts(self._table, "gain", "+.3f")
        title = f"Best of n on {self.name}: test tasks solved, 95% intervals over tasks"
        return Summary([title, *self.cautions], self._table[["n", "tasks"]].assign(**columns))


def best_of_n(result: HorizonResult, name: str = "full_correctness") -> BestOfN:
    """Choose one of n rollouts by probe score, at random, or knowing the outcome.

    Each rate is the exact mean over all subsets of n of a task's rollouts, for the test tasks that
    have at least n. Ties are broken at random.

    Args:
        result: A sweep's.
        name: The property whose probe is read. A run is solved if it ends with the label 1.
    """
    by_run = held_out_steps(result, name).groupby(["fold", "part", "task", "run"])
    runs = by_run["probability"].agg(list(RUN_SCORES)).assign(outcome=by_run["outcome"].first())
    runs = runs.reset_index()
    run_scores, frames = {}, []
    for fold in runs.loc[runs["part"] == "test", "fold"].unique().tolist():
        own = runs[runs["fold"] == fold]
        validation, test = (own[own["part"] == part] for part in ("validation", "test"))
        gains = {score: _rates(validation, score)["probe"].sum() for score in RUN_SCORES}
        run_scores[fold] = max(gains, key=gains.__getitem__)
        frames.append(_rates(test, run_scores[fold]))
    rates = pd.concat(frames)
    if rates["n"].max() < 2:
        raise ValueError("Best-of-n needs several rollouts of a task, and no test task has two.")

    rows = []
    for n, own in rates.groupby("n"):
        resamples = bootstrap_of(result, own.index)
        row: dict[str, Any] = {"n": n, "tasks": len(own)}
        for chooser in CHOOSERS:
            row |= resamples.mean(own[chooser]).columns(chooser)
        rows.append(row | resamples.mean(own["probe"] - own["random"]).columns("gain", -1))
    return BestOfN(name, run_scores, result.source.cautions(), pd.DataFrame(rows))


def _rates(runs: pd.DataFrame, score: str) -> pd.DataFrame:
    """Each chooser's chance of a solved run, for each task and n."""
    tasks, rows = [], []
    for task, own in runs.groupby("task"):
        outcomes = own["outcome"].to_numpy()
        # Runs with equal scores are equally likely to be chosen.
        by_score = own.groupby(score)["outcome"].transform("mean").to_numpy()[own[score].argsort()]
        for n in range(1, len(own) + 1):
            weights = _chance_of_being_best(len(own), n)
            tasks.append(task)
            rows.append((n, weights @ by_score, outcomes.mean(), weights @ np.sort(outcomes)))
    return pd.DataFrame(rows, index=tasks, columns=["n", *CHOOSERS])


def _chance_of_being_best(count: int, n: int) -> Float[np.ndarray, " rank"]:
    """For each rank from the lowest, the chance that it is the highest of n drawn from `count`."""
    above = np.arange(count - 1)
    none_above = np.cumprod(np.append(1, (count - n - above).clip(0) / (count - 1 - above)))
    return np.asarray(none_above[::-1] * n / count)
