"""The tidy table: each cell's grades, averaged over folds, with intervals and reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.stats import mode

from latentprog.horizon.baselines import FORECASTS
from latentprog.horizon.grading import Grades
from latentprog.horizon.selection import chosen_fit
from latentprog.horizon.targets import Target, list_cells
from latentprog.metrics.bootstrap import MIN_TASKS, Estimate
from latentprog.metrics.cases import ratio
from latentprog.probes.solver import Fit

PROBE = "probe"
BY_LAYER = "probe by layer"
UNDERPOWERED_TASKS = 20
COLUMNS = [
    *("property", "analysis", "k", "predictor", "layer"),
    *(name + end for name in ("auc", "lead", "brier", "ece") for end in ("", "_low", "_high")),
    *("l2", "validation_auc", "rows", "tasks", "positive_tasks", "negative_tasks"),
    *("underpowered", "converged", "reason"),
]
NO_PAIRS = (
    "no matched pair: no two test rollouts of one task are both at risk at the same step and "
    "then differ"
)


@dataclass(frozen=True)
class FoldOutcome:
    """Everything that one fold found. `layers` has each target's chosen layer."""

    fits: dict[int, Fit]
    grades: dict[int, Grades]
    layers: Int[np.ndarray, " target"]
    baselines: dict[str, Grades]


class Tables:
    """Builds a result's tables from its folds."""

    def __init__(
        self, targets: Sequence[Target], folds: Sequence[FoldOutcome], variance_factor: float
    ) -> None:
        cells = list_cells(targets)
        self._cells = pd.DataFrame([cell for cell, _ in cells])
        self._is_matched = np.array([cell.is_matched() for cell, _ in cells])
        self._target = np.array([target for _, target in cells])
        self._folds, self._variance_factor = folds, variance_factor
        self._probe = _stack([self._chosen_grades(fold) for fold in folds])

    def scores(self) -> pd.DataFrame:
        folds = self._folds
        layers = mode([fold.layers for fold in folds]).mode[self._target]
        chosen = [chosen_fit(fold.fits, fold.layers) for fold in folds]
        frames = [self._probe_rows(PROBE, self._probe, chosen, layers)]
        for layer in folds[0].fits:
            grades = _stack([fold.grades[layer] for fold in folds])
            frames.append(self._probe_rows(BY_LAYER, grades, [f.fits[layer] for f in folds], layer))
        for name in folds[0].baselines:
            frames.append(self._baseline_rows(name, _stack([f.baselines[name] for f in folds])))
        table = pd.concat(frames, ignore_index=True).astype({"layer": "Int64"})
        return table.reindex(columns=COLUMNS)

    def reliability(self) -> pd.DataFrame:
        """For each probability bin of the chosen probes, what they said and what happened."""
        rows, predicted, positive = np.moveaxis(self._probe["bins"].sum(axis=0), 1, 0)
        cell, bin_number = np.nonzero(rows)
        count = rows[cell, bin_number]
        return (
            self._cells.iloc[cell]
            .reset_index(drop=True)
            .assign(
                bin=bin_number,
                predicted=predicted[cell, bin_number] / count,
                observed=positive[cell, bin_number] / count,
                rows=count.astype(np.int64),
            )
        )

    def _chosen_grades(self, fold: FoldOutcome) -> Grades:
        place = np.searchsorted(list(fold.grades), fold.layers[self._target])
        by_layer = _stack(list(fold.grades.values()))
        return {name: values[place, np.arange(len(place))] for name, values in by_layer.items()}

    def _probe_rows(
        self, name: str, grades: Grades, fits: Sequence[Fit], layer: int | np.ndarray
    ) -> pd.DataFrame:
        rows = self._rows(name, grades, "the training rows have one class, or none")
        validation = np.array([fit.validation_score for fit in fits])[:, self._target]
        is_unvalidated = (np.isnan(validation) & ~np.isnan(grades["auc"][..., 0])).any(axis=0)
        rows.loc[is_unvalidated & (rows["reason"] == ""), "reason"] = (
            "a validation set has one class or no matched pair, so it chose no l2"
        )
        log_l2 = np.log10([fit.l2 for fit in fits])[:, self._target]
        return rows.assign(
            layer=layer,
            **self._columns("brier", grades["brier"], grades),
            **self._columns("ece", grades["ece"], grades),
            l2=10 ** mean_over_folds(log_l2, np.ones_like(log_l2)),
            validation_auc=mean_over_folds(validation, np.ones_like(validation)),
        )

    def _baseline_rows(self, name: str, grades: Grades) -> pd.DataFrame:
        is_absent = not grades["is_graded"].any()
        reason = "its input is absent" if is_absent else "the training rows have one class, or none"
        # A fold without a probe is left out of the probe's mean, and so of the baseline's.
        has_probe = self._probe["is_graded"]
        grades = grades | {
            "auc": np.where(has_probe[..., None], grades["auc"], np.nan),
            "counts": grades["counts"] * has_probe[..., None],
            "is_graded": grades["is_graded"] & has_probe,
        }
        rows = self._rows(name, grades, f"not available: {reason}")
        lead = self._columns("lead", self._probe["auc"] - grades["auc"], grades, lowest=-1)
        rows = rows.assign(**lead)
        return rows[rows["k"] > 0] if name in FORECASTS else rows

    def _rows(self, name: str, grades: Grades, reason_if_ungraded: str) -> pd.DataFrame:
        rows, tasks, positive, negative = grades["counts"].sum(axis=0).T
        columns = self._columns("auc", grades["auc"], grades)
        reasons = {
            reason_if_ungraded: np.isnan(columns["auc"]) & ~grades["is_graded"].all(axis=0),
            NO_PAIRS: self._is_matched & (rows == 0),
            "no test row has a known label": rows == 0,
            "the test rows have one class": np.isnan(columns["auc"]),
            f"no interval: fewer than {MIN_TASKS} test tasks hold each class": np.isnan(
                columns["auc_low"]
            ),
        }
        return self._cells.assign(
            predictor=name,
            **columns,
            rows=rows,
            tasks=tasks,
            positive_tasks=positive,
            negative_tasks=negative,
            underpowered=np.minimum(positive, negative) < UNDERPOWERED_TASKS,
            converged=np.asarray(grades["converged"].all(axis=0)),
            reason=np.select(list(reasons.values()), list(reasons), default=""),
        )

    def _columns(
        self,
        name: str,
        samples: Float[np.ndarray, "fold cell sample"],
        grades: Grades,
        lowest: float = 0,
    ) -> dict[str, np.ndarray]:
        # A fold in which the statistic is undefined adds no tasks to it.
        tasks = (grades["counts"][..., 2:] * ~np.isnan(samples[..., :1])).sum(axis=0).min(axis=1)
        mean = mean_over_folds(samples, grades["weight"])
        return Estimate(mean, tasks, self._variance_factor).columns(name, lowest)


def _stack(grades: Sequence[Mapping[str, np.ndarray]]) -> Grades:
    return {name: np.stack([each[name] for each in grades]) for name in grades[0]}


def mean_over_folds(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weights = weights.astype(float) * ~np.isnan(values)
    return ratio(np.nansum(values * weights, axis=0), weights.sum(axis=0))
