"""Scores against true labels: the AUC that validates a probe, and the statistics of its test."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int, Int8
from scipy.special import expit

from latentprog.horizon.features import Units
from latentprog.horizon.targets import Target, list_cells
from latentprog.horizon.timeline import Timeline
from latentprog.metrics.bootstrap import tasks_by_class
from latentprog.metrics.calibration import BINS, reliability_bins, resampled_brier, resampled_ece
from latentprog.metrics.cases import Cases, map_targets, ratio
from latentprog.metrics.ranking import auc_of, matched_wins, resampled_auc

Grades = dict[str, np.ndarray]
"""Arrays with one entry a cell. See `Grader.blank`."""


class Grader:
    """Grades scores on one fold.

    Args:
        signs: Each target's true labels.
        test_tasks: The fold's test tasks, as places in `timeline.tasks`.
        draws: How often each of those counts, in the data and then in each resample.
    """

    def __init__(
        self,
        timeline: Timeline,
        targets: Sequence[Target],
        signs: Int8[np.ndarray, "target step"],
        test_tasks: Int[np.ndarray, " task"],
        draws: Float[np.ndarray, "sample task"],
    ) -> None:
        self._timeline, self._signs, self._draws = timeline, signs, draws
        self._cells = list_cells(targets)
        column = np.zeros(len(timeline.tasks), np.int64)
        column[test_tasks] = np.arange(len(test_tasks))
        self._task_column = column[timeline.task]
        moments = timeline.task * timeline.lengths.max() + timeline.t
        self._task_and_step = np.unique(moments, return_inverse=True)[1]

    def validate(
        self, targets: Int[np.ndarray, " n"], scores: Float[np.ndarray, "n unit"], units: Units
    ) -> Float[np.ndarray, " n"]:
        """Each target's AUC, over the pairs that its test will count."""

        def auc(place: int) -> float:
            return auc_of(*self._cases(targets[place], scores[place], units))

        return np.array(map_targets(auc, range(len(targets)), len(units.steps)))

    def blank(self, calibration: bool = False) -> Grades:
        """Grades with no cell filled in."""
        cells, samples = len(self._cells), len(self._draws)
        sampled = ("auc", "brier", "ece") if calibration else ("auc",)
        grades: Grades = {name: np.full((cells, samples), np.nan, np.float32) for name in sampled}
        # What the cell weighs against the same cell of other folds.
        grades["weight"] = np.ones((cells, samples), np.float32)
        grades["counts"] = np.zeros((cells, 4), np.int64)  # rows, tasks, with a 1, with a 0
        grades["is_graded"] = np.zeros(cells, bool)
        grades["converged"] = np.ones(cells, bool)
        if calibration:
            grades["bins"] = np.zeros((cells, 3, BINS))
        return grades

    def test(
        self,
        grades: Grades,
        targets: Int[np.ndarray, " n"],
        scores: Float[np.ndarray, "n unit"],
        units: Units,
        converged: Bool[np.ndarray, " n"] | None = None,
    ) -> None:
        """Fill in the cells of these targets, other than those whose probe could not be fitted."""
        place_of = {
            t: place for place, t in enumerate(targets) if not np.isnan(scores[place]).any()
        }

        def grade(cell: int) -> None:
            place = place_of[self._cells[cell][1]]
            cases, strata = self._cases(cell, scores[place], units)
            n_tasks = np.count_nonzero(np.bincount(cases.tasks))
            grades["counts"][cell] = (cases.weights.sum(), n_tasks, *tasks_by_class(cases))
            grades["is_graded"][cell] = True
            grades["converged"][cell] = converged is None or converged[place]
            if strata is not None:
                wins, pairs = matched_wins(cases, strata, self._draws.shape[1])
                grades["weight"][cell] = self._draws @ pairs
                grades["auc"][cell] = ratio(self._draws @ wins, self._draws @ pairs)
                return
            grades["auc"][cell] = resampled_auc(cases, self._draws)
            if "bins" in grades:
                cases = cases._replace(scores=expit(cases.scores))
                grades["brier"][cell] = resampled_brier(cases, self._draws)
                grades["ece"][cell] = resampled_ece(cases, self._draws)
                grades["bins"][cell] = reliability_bins(cases, self._draws.shape[1]).sum(axis=1)

        cells = [cell for cell, (_, target) in enumerate(self._cells) if target in place_of]
        map_targets(grade, cells, len(units.steps))

    def _cases(
        self, cell: int, scores: Float[np.ndarray, " unit"], units: Units
    ) -> tuple[Cases, Int[np.ndarray, " row"] | None]:
        """The units that a cell counts and, if it is matched, the stratum of each."""
        target, index = self._cells[cell]
        signs, strata = self._signs[index], None
        if target.is_matched():
            signs, strata = signs * (self._timeline.n_rows > 0), self._task_and_step
            if target.analysis == "same outcome":
                final = self._timeline.final_label(target.property)
                signs, strata = signs * ~np.isnan(final), 2 * strata + (final == 1)
            is_paired = (np.bincount(strata, signs > 0) > 0) & (np.bincount(strata, signs < 0) > 0)
            signs = signs * is_paired[strata]
        kept = np.flatnonzero(signs[units.steps])
        steps = units.steps[kept]
        cases = Cases(signs[steps] > 0, scores[kept], units.weights[kept], self._task_column[steps])
        return cases, None if strata is None else strata[steps]
