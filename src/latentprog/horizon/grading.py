"""Scores against true labels: the AUC that validates a probe, and the statistics of its test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from latentprog._bundles import Arrays
from latentprog.horizon.features import Units
from latentprog.horizon.targets import Target, Truth, list_cells
from latentprog.horizon.timeline import Timeline
from latentprog.metrics.bootstrap import tasks_by_class
from latentprog.metrics.calibration import BINS, reliability_bins, resampled_brier, resampled_ece
from latentprog.metrics.cases import Cases, is_paired, map_targets, ratio
from latentprog.metrics.ranking import auc_of, matched_wins, resampled_auc


@dataclass(frozen=True)
class Grades:
    """How one predictor did in each cell: on the test tasks, and then in each of their resamples.

    Attributes:
        weight: What the cell weighs against the same cell of other folds.
        counts: Its rows, its tasks, the tasks with a 1, and those with a 0.
        brier, ece, bins: The calibration of a probe that gives probabilities.
    """

    auc: Float[np.ndarray, "*fold cell sample"]
    weight: Float[np.ndarray, "*fold cell sample"]
    counts: Int[np.ndarray, "*fold cell 4"]
    is_graded: Bool[np.ndarray, "*fold cell"]
    converged: Bool[np.ndarray, "*fold cell"]
    brier: Float[np.ndarray, "*fold cell sample"] | None = None
    ece: Float[np.ndarray, "*fold cell sample"] | None = None
    bins: Float[np.ndarray, "*fold cell 3 bin"] | None = None

    @classmethod
    def stack(cls, grades: Sequence[Self]) -> Self:
        """The grades of several folds, on a new first axis."""
        arrays = [each.arrays() for each in grades]
        return cls(**{name: np.stack([each[name] for each in arrays]) for name in arrays[0]})

    @classmethod
    def chosen(cls, grades: Sequence[Self], choice: Int[np.ndarray, " cell"]) -> Self:
        """Each cell from the one of `grades` that was chosen for it."""
        stacked = cls.stack(grades).arrays()
        return cls(**{name: each[choice, np.arange(len(choice))] for name, each in stacked.items()})

    def arrays(self) -> Arrays:
        return {name: array for name, array in vars(self).items() if array is not None}


class Grader:
    """Grades scores on one fold. The first cells are the targets themselves.

    Args:
        truth: Each target's true labels.
        test_tasks: The fold's test tasks, as places in `timeline.tasks`.
        draws: How often each of those counts, in the data and then in each resample.
    """

    def __init__(
        self,
        timeline: Timeline,
        targets: Sequence[Target],
        truth: Truth,
        test_tasks: Int[np.ndarray, " task"],
        draws: Float[np.ndarray, "sample task"],
    ) -> None:
        self._timeline, self._truth, self.draws = timeline, truth, draws
        self._cells = list_cells(targets, timeline.quantities)
        self.target_of_cell = np.array([target for _, target in self._cells])
        column = np.zeros(len(timeline.tasks), np.int64)
        column[test_tasks] = np.arange(len(test_tasks))
        self.task_column = column[timeline.task]
        self._paired: dict[int, Bool[np.ndarray, " step"]] = {}

    def validate(
        self, targets: Int[np.ndarray, " n"], scores: Float[np.ndarray, "n unit"], units: Units
    ) -> Float[np.ndarray, " n"]:
        """Each target's AUC, over the pairs that its test will count. NaN if it has no probe."""

        def auc(place: int) -> float:
            if np.isnan(scores[place, :1]).any():
                return np.nan
            return auc_of(self.cases(targets[place], scores[place], units))

        return np.array(map_targets(auc, range(len(targets)), len(units.steps)))

    def blank(self, calibration: bool = False) -> Grades:
        """Grades with no cell filled in."""
        cells = len(self._cells)
        unknown = np.full((cells, len(self.draws)), np.nan, np.float32)
        calibrated = (unknown.copy(), unknown.copy(), np.zeros((cells, 3, BINS)))
        return Grades(
            unknown,
            np.ones_like(unknown),
            np.zeros((cells, 4), np.int64),
            np.zeros(cells, bool),
            np.ones(cells, bool),
            *(calibrated if calibration else ()),
        )

    def test(
        self,
        grades: Grades,
        targets: Int[np.ndarray, " n"],
        scores: Float[np.ndarray, "n unit"],
        units: Units,
        converged: Bool[np.ndarray, " n"] | None = None,
    ) -> None:
        """Fill in the cells of these targets, other than those whose probe could not be fitted."""
        draws = self.draws
        place_of = {
            t: place for place, t in enumerate(targets) if not np.isnan(scores[place]).any()
        }

        def grade(cell: int) -> None:
            place = place_of[self._cells[cell][1]]
            cases = self.cases(cell, scores[place], units)
            n_tasks = np.count_nonzero(np.bincount(cases.tasks))
            grades.counts[cell] = (cases.weights.sum().round(), n_tasks, *tasks_by_class(cases))
            grades.is_graded[cell] = True
            grades.converged[cell] = converged is None or converged[place]
            if cases.strata is not None:
                wins, pairs = matched_wins(cases, draws.shape[1])
                grades.weight[cell] = draws @ pairs
                grades.auc[cell] = ratio(draws @ wins, draws @ pairs)
                return
            grades.auc[cell] = resampled_auc(cases, draws)
            is_real = cases.labels.dtype != bool
            if not (is_real or grades.brier is None or grades.ece is None or grades.bins is None):
                cases = cases._replace(scores=expit(cases.scores))
                grades.brier[cell] = resampled_brier(cases, draws)
                grades.ece[cell] = resampled_ece(cases, draws)
                grades.bins[cell] = reliability_bins(cases, draws.shape[1]).sum(axis=1)

        cells = [cell for cell, (_, target) in enumerate(self._cells) if target in place_of]
        map_targets(grade, cells, len(units.steps))

    def cases(self, cell: int, scores: Float[np.ndarray, " unit"], units: Units) -> Cases:
        """The units that a cell counts. A matched cell counts those that are in a pair."""
        index = self._cells[cell][1]
        kept = np.flatnonzero(self._counted(cell)[units.steps])
        steps = units.steps[kept]
        strata = self._strata(cell)[steps] if self._cells[cell][0].is_matched() else None
        labels = self._truth.labels(index)[steps]
        return Cases(labels, scores[kept], units.weights[kept], self.task_column[steps], strata)

    def _counted(self, cell: int) -> Bool[np.ndarray, " step"]:
        (target, index), timeline = self._cells[cell], self._timeline
        if not target.is_matched():
            return self._truth.is_known(index)
        if cell not in self._paired:
            is_counted = self._truth.is_known(index) & (timeline.n_rows > 0)
            if target.analysis == "same outcome":
                is_counted &= ~np.isnan(timeline.final_label(target.property))
            labels, strata = self._truth.labels(index), self._strata(cell)
            is_counted[is_counted] = is_paired(labels[is_counted], strata[is_counted])
            self._paired[cell] = is_counted
        return self._paired[cell]

    def _strata(self, cell: int) -> Int[np.ndarray, " step"]:
        target, index = self._cells[cell]
        if target.analysis != "same outcome":
            return self._truth.strata(index)
        return np.asarray(
            2 * self._timeline.stratum + (self._timeline.final_label(target.property) == 1)
        )
