"""How early a run's outcome can be read: a label that is constant over a run has no horizon."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from latentprog._results import Result, Summary, cell_text, column_texts
from latentprog.horizon.fold import FoldTrainer
from latentprog.metrics.bootstrap import (
    MIN_TASKS,
    UNDERPOWERED_TASKS,
    TaskBootstrap,
    tasks_by_class,
)
from latentprog.metrics.cases import Cases, ratio, weighted_mean
from latentprog.metrics.ranking import matched_wins, resampled_auc

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_STEPS = 12


@dataclass(frozen=True, repr=False, eq=False)
class ByStep(Result):
    """How well the probe tells a run's outcome at each step. Print it for a summary.

    Attributes:
        name: The property.
        cautions: What the sweep did not see.
    """

    _file_name = "by_step.safetensors"

    name: str
    cautions: list[str]
    _table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """One row for each `step`, among the test runs that have rows there.

        `auc` counts pairs of runs of one task that agree in `match_on`, and `tasks` is how many
        tasks have such a pair. `observer` is the observer's AUC on them, and `gain` is what the
        probe adds to it. `all_pairs` is the AUC between any two of the `runs`, which the tasks'
        difficulty inflates. Each has its interval in `_low` and `_high`.
        """
        return self._table.copy()

    def plot(self) -> "Figure":
        """The AUC within tasks and over all pairs, and the gain over the observer, by step."""
        from latentprog.plots import auc_by_step

        return auc_by_step(self)

    def _summary(self) -> Summary:
        table = self._table
        measured = table.dropna(subset="auc_low")
        above = measured[measured["auc_low"] > 0.5]
        if measured.empty:
            finding = (
                f"No step has matched pairs in {MIN_TASKS} test tasks, so nothing can be said."
            )
        elif above.empty:
            finding = f"At none of {len(measured)} steps does the probe tell a task's runs apart."
        else:
            finding = (
                f"The probe tells a task's runs apart at {len(above)} of {len(measured)} steps, "
                f"first at step {above['step'].iloc[0]} (AUC {cell_text(above.iloc[0], 'auc')}), "
                f"and adds to the observer at {(above['gain_low'] > 0).sum()} of those."
            )
        last = measured["step"].max() if len(measured) else table["step"].max()
        shown = table[table["step"].isin(np.linspace(0, last, SHOWN_STEPS).round())]
        columns = {
            "AUC within a task": column_texts(shown, "auc"),
            "gain over the observer": column_texts(shown, "gain", "+z.2f"),
            "AUC over all pairs": column_texts(shown, "all_pairs"),
        }
        notes = [
            "Brackets are 95% intervals over test tasks, for each step on its own. The tasks' "
            "difficulty inflates the AUC over all pairs."
            + " to_frame() has every step."
            * (len(shown) < len(table))
        ]
        lead = [f"{self.name}: {finding}", *self.cautions]
        return Summary(lead, shown[["step", "tasks"]].assign(**columns), notes)


@dataclass(frozen=True)
class StepTallies:
    """One fold's test of an outcome at each step: the probe, the observer, and both together.

    Attributes:
        all_pairs: The probe's AUC over all pairs of runs.
        counts: The runs, the tasks with a 1, and those with a 0.
    """

    wins: Float[np.ndarray, "3 step task"]
    pairs: Float[np.ndarray, "3 step task"]
    all_pairs: Float[np.ndarray, "step sample"]
    counts: Int[np.ndarray, "step 3"]

    @classmethod
    def of(
        cls, trainer: FoldTrainer, name: str, scores: Sequence[Float[np.ndarray, " step"] | None]
    ) -> Self:
        """`scores` are given for the steps of the test part, by each predictor that was fitted."""
        timeline, steps, draws = trainer.study.timeline, trainer.test.steps, trainer.grader.draws
        labels, n_steps = timeline.labels[name][steps], timeline.t[timeline.n_rows > 0].max() + 1
        wins, pairs = np.zeros((2, len(scores), n_steps, draws.shape[1]))
        self = cls(wins, pairs, np.full((n_steps, len(draws)), np.nan), np.zeros((n_steps, 3), int))
        for t in np.unique(timeline.t[steps]):
            own = np.flatnonzero((timeline.t[steps] == t) & ~np.isnan(labels))
            tasks = trainer.grader.task_column[steps[own]]
            groups = timeline.group_of_run[timeline.run[steps[own]]]
            for place, score in enumerate(scores):
                if score is None:
                    continue
                cases = Cases(
                    timeline.comparable(name, labels[own]),
                    score[own].astype("f4"),
                    np.ones(len(own)),
                    tasks,
                )
                found = matched_wins(cases._replace(strata=groups), draws.shape[1])
                wins[place, t], pairs[place, t] = found
                if not place:
                    self.all_pairs[t] = resampled_auc(cases, draws)
                    self.counts[t] = len(own), *tasks_by_class(cases)
        return self


def step_table(
    folds: Sequence[StepTallies], places: Int[np.ndarray, " task"], bootstrap: TaskBootstrap
) -> pd.DataFrame:
    """The table of `ByStep`. `places` are the columns of the folds' tasks in the bootstrap."""
    draws = bootstrap.draws[:, places].T
    wins, pairs = (np.concatenate([vars(f)[name] for f in folds], -1) for name in ("wins", "pairs"))
    samples, tasks = ratio(wins @ draws, pairs @ draws), np.count_nonzero(pairs, axis=-1)
    probe, observer, both = map(bootstrap.estimate, samples, tasks)
    by_fold = np.stack([fold.all_pairs for fold in folds])
    counts = np.stack([fold.counts for fold in folds])
    holding = (counts[..., 1:] * ~np.isnan(by_fold[..., :1])).sum(axis=0).min(axis=1)
    return pd.DataFrame(
        {"step": np.arange(len(holding))}
        | probe.columns("auc")
        | observer.columns("observer")
        | (both - observer).columns("gain", lowest=-1)
        | bootstrap.estimate(weighted_mean(by_fold), holding).columns("all_pairs")
        | {"tasks": tasks[0], "runs": counts[..., 0].sum(axis=0)}
        | {"underpowered": tasks[0] < UNDERPOWERED_TASKS}
    )
