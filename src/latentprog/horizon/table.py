"""A result's tidy tables: each cell's grades, joined over folds, with intervals and reasons."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import mode

from latentprog.horizon.baselines import FORECASTS
from latentprog.horizon.controlled import ANALYSES, BOTH, OBSERVER, PROBE, Controls
from latentprog.horizon.fold import FoldProbes, Study
from latentprog.horizon.grading import Grades
from latentprog.horizon.observer import PROGRAM
from latentprog.horizon.outcome import step_table
from latentprog.horizon.readings import targets_of
from latentprog.horizon.targets import list_cells
from latentprog.metrics.bootstrap import MIN_TASKS, UNDERPOWERED_TASKS, Estimate
from latentprog.metrics.calibration import BINS
from latentprog.metrics.cases import ratio, weighted_mean
from latentprog.probes.fits import Fit

BY_LAYER = "probe by layer"
COLUMNS = [
    *("property", "analysis", "k", "predictor", "layer"),
    *(n + end for n in ("auc", "lead", "gain", "brier", "ece") for end in ("", "_low", "_high")),
    *("l2", "validation_auc", "rows", "tasks", "positive_tasks", "negative_tasks"),
    *("underpowered", "converged", "reason"),
]
ONE_CLASS = "the training rows have one class, or none"
NO_INTERVAL = f"no interval: fewer than {MIN_TASKS} test tasks hold each class"


@dataclass(frozen=True)
class FoldOutcome:
    """Everything that one fold found.

    Attributes:
        grades: The probes', by layer.
        tallies: The matched probes' wins and pairs of rows.
        controls: None if the sweep has no matched analysis.
    """

    probes: FoldProbes
    grades: dict[int, Grades]
    baselines: dict[str, Grades]
    tallies: Float[np.ndarray, "2 target task"]
    controls: Controls | None


class Tables:
    """Builds a result's tables from its folds."""

    def __init__(self, study: Study, folds: Sequence[FoldOutcome]) -> None:
        cells = list_cells(study.targets, study.timeline.quantities)
        self._study, self._folds = study, folds
        self._cells = pd.DataFrame([cell for cell, _ in cells])
        self._is_matched = np.array([cell.is_matched() for cell, _ in cells])
        self._target = np.array([target for _, target in cells])
        self._layers = mode([fold.probes.layers for fold in folds]).mode
        self._probe = Grades.stack([self._chosen_grades(fold) for fold in folds])
        self._controls = [fold.controls for fold in folds if fold.controls]
        self._matched = targets_of(study, "matched")

    def scores(self) -> pd.DataFrame:
        folds, chosen = self._folds, [fold.probes.chosen() for fold in self._folds]
        frames = [self._probe_rows(PROBE, self._probe, chosen, self._layers[self._target])]
        for layer in folds[0].grades:
            grades = Grades.stack([fold.grades[layer] for fold in folds])
            fits = [fold.probes.fits[layer] for fold in folds]
            frames.append(self._probe_rows(BY_LAYER, grades, fits, layer))
        for name in folds[0].baselines:
            grades = Grades.stack([fold.baselines[name] for fold in folds])
            frames.append(self._baseline_rows(name, grades))
        for analysis in range(len(ANALYSES)) if self._controls else ():
            frames += self._controlled_rows(analysis)
        table = pd.concat(frames, ignore_index=True).astype({"layer": "Int64"})
        return table.reindex(columns=COLUMNS)

    def reliability(self) -> pd.DataFrame:
        """For each probability bin of the chosen probes, what they said and what happened."""
        bins = np.zeros((1, 0, 3, BINS)) if self._probe.bins is None else self._probe.bins
        rows, predicted, positive = np.moveaxis(bins.sum(axis=0), 1, 0)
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

    def task_scores(self) -> pd.DataFrame:
        """Each test task's matched pairs, the probe's wins, and what it gained the observer."""
        study = self._study
        wins, pairs = np.concatenate([fold.tallies for fold in self._folds], axis=-1)
        tallies = {("matched", "auc"): (wins, pairs)}
        for number, analysis in enumerate(ANALYSES if self._controls else ()):
            wins, pairs = self._tallies(number)
            tallies[analysis, "auc"] = wins[:, 0], pairs[:, 0]
            tallies[analysis, "gain"] = wins[:, 2] - wins[:, 1], pairs[:, 1]
        tasks, frames = np.array(study.timeline.tasks)[np.concatenate(study.tested)], []
        for (analysis, statistic), (wins, pairs) in tallies.items():
            own = target, task = np.nonzero(pairs)
            cells = self._cells.iloc[self._matched[target]].assign(analysis=analysis)
            frames.append(
                cells.assign(
                    statistic=statistic, task=tasks[task], wins=wins[own], pairs=pairs[own]
                )
            )
        return pd.concat(frames, ignore_index=True)

    def outcome_steps(self) -> pd.DataFrame:
        """For each outcome, the table of `ByStep`."""
        study, frames = self._study, []
        fold_of_task = np.repeat(np.arange(len(study.tested)), list(map(len, study.tested)))
        for name in study.settings.properties:
            tested = {
                n: c.outcomes[name] for n, c in enumerate(self._controls) if name in c.outcomes
            }
            if tested:
                places = np.flatnonzero(np.isin(fold_of_task, list(tested)))
                table = step_table(list(tested.values()), places, study.bootstrap)
                frames.append(table.assign(property=name))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    def observer_weights(self) -> pd.DataFrame:
        """The weight of each standardised column in each fold's two combinations."""
        rows = [
            (fold, target.property, ANALYSES[analysis], target.k, predictor, column, weight)
            for fold, controls in enumerate(self._controls)
            for (analysis, place, predictor), weights in controls.weights.items()
            for target in [self._study.targets[self._matched[place]]]
            for column, weight in weights.items()
        ]
        names = ["fold", "property", "analysis", "k", "predictor", "column", "weight"]
        return pd.DataFrame(rows, columns=names)

    def _chosen_grades(self, fold: FoldOutcome) -> Grades:
        choice = np.searchsorted(list(fold.grades), fold.probes.layers[self._target])
        return Grades.chosen(list(fold.grades.values()), choice)

    def _probe_rows(
        self, name: str, grades: Grades, fits: Sequence[Fit], layer: int | np.ndarray
    ) -> pd.DataFrame:
        rows = self._rows(name, grades, ONE_CLASS)
        validation = np.array([fit.validation_score for fit in fits])[:, self._target]
        is_unvalidated = (np.isnan(validation) & ~np.isnan(grades.auc[..., 0])).any(axis=0)
        rows.loc[is_unvalidated & (rows["reason"] == ""), "reason"] = (
            "a validation set has one class or no matched pair, so it chose no l2"
        )
        if grades.brier is not None and grades.ece is not None:
            rows = rows.assign(**self._estimate(grades.brier, grades).columns("brier"))
            rows = rows.assign(**self._estimate(grades.ece, grades).columns("ece"))
        l2 = 10 ** weighted_mean(np.log10([fit.l2 for fit in fits])[:, self._target])
        return rows.assign(layer=layer, l2=l2, validation_auc=weighted_mean(validation))

    def _baseline_rows(self, name: str, grades: Grades) -> pd.DataFrame:
        reason = ONE_CLASS if grades.is_graded.any() else "its input is absent"
        # A fold without a probe is left out of the probe's mean, and so of the baseline's.
        has_probe = self._probe.is_graded
        grades = replace(
            grades,
            auc=np.where(has_probe[..., None], grades.auc, np.nan),
            counts=grades.counts * has_probe[..., None],
            is_graded=grades.is_graded & has_probe,
        )
        lead = self._estimate(self._probe.auc - grades.auc, grades).columns("lead", lowest=-1)
        rows = self._rows(name, grades, f"not available: {reason}").assign(**lead)
        return rows[rows["k"] > 0] if name in FORECASTS else rows

    def _rows(self, name: str, grades: Grades, reason_if_ungraded: str) -> pd.DataFrame:
        counts = grades.counts.sum(axis=0).T
        columns = self._estimate(grades.auc, grades).columns("auc")
        is_undefined = np.isnan(columns["auc"])
        reasons = {
            reason_if_ungraded: is_undefined & ~grades.is_graded.all(axis=0),
            self._no_pairs(): self._is_matched & (counts[0] == 0),
            "no test row has a known label": counts[0] == 0,
            "the test rows have one class": is_undefined,
            NO_INTERVAL: np.isnan(columns["auc_low"]),
        }
        converged = np.asarray(grades.converged.all(axis=0))
        return _described(
            self._cells, counts, reasons, predictor=name, converged=converged, **columns
        )

    def _controlled_rows(self, analysis: int) -> list[pd.DataFrame]:
        """The rows of the probe, of the observer and of each member, on matched steps."""
        bootstrap, matched = self._study.bootstrap, self._matched
        wins, pairs = self._tallies(analysis)
        tasks = np.count_nonzero(pairs, axis=-1).T
        samples = ratio(wins @ bootstrap.draws.T, pairs @ bootstrap.draws.T).swapaxes(0, 1)
        names = self._controls[0].predictors
        estimates = dict(zip(names, map(bootstrap.estimate, samples, tasks), strict=True))
        cells = self._cells.iloc[matched].assign(analysis=ANALYSES[analysis], converged=True)
        steps = sum(controls.steps[analysis] for controls in self._controls)
        gain = (estimates[BOTH] - estimates[OBSERVER]).columns("gain", lowest=-1)
        unvalidated = "no validation task has a matched pair to fit the observer on"
        frames = []
        for (name, estimate), own in zip(estimates.items(), tasks, strict=True):
            absent = "not available: its input is absent, or is the same in matched runs"
            reasons = {
                ONE_CLASS: (tasks[0] == 0) & ~self._probe.is_graded[:, matched].all(axis=0),
                self._no_pairs(" after step 0" * analysis): tasks[0] == 0,
                unvalidated if name in (OBSERVER, BOTH) else absent: own == 0,
                NO_INTERVAL: np.isnan(estimate.low),
            }
            columns = estimate.columns("auc")
            if name == PROBE:
                reasons |= {unvalidated: tasks[1] == 0, NO_INTERVAL: np.isnan(gain["gain_low"])}
                columns |= gain | {"layer": self._layers[matched]}
            else:
                columns |= (estimates[PROBE] - estimate).columns("lead", lowest=-1)
            rows = _described(
                cells, (steps * (own > 0), own, own, own), reasons, predictor=name, **columns
            )
            frames.append(rows[rows["k"] > 0] if analysis or name == PROGRAM else rows)
        return frames

    def _tallies(self, analysis: int) -> Float[np.ndarray, "2 target predictor task"]:
        by_fold = [(each.wins[analysis], each.pairs[analysis]) for each in self._controls]
        return np.concatenate(by_fold, axis=-1)

    def _no_pairs(self, when: str = "") -> str:
        timeline, match_on = self._study.timeline, self._study.settings.match_on
        sizes = np.bincount(timeline.group_of_run)
        counts = (
            f"no matched pair{when}: matched on {' and '.join(['task', *match_on])}, the "
            f"{len(timeline.runs):,} runs form {len(sizes):,} groups"
        )
        if sizes.max() > 1:
            return f"{counts}, and no two test runs of one are at risk at one step and then differ"
        remedy = ", or pass match_on=[]" * (len(sizes) > len(timeline.tasks))
        return f"{counts} of one run each. Sample more rollouts{remedy}"

    def _estimate(self, samples: Float[np.ndarray, "fold cell sample"], grades: Grades) -> Estimate:
        # A fold in which the statistic is undefined adds no tasks to it.
        tasks = (grades.counts[..., 2:] * ~np.isnan(samples[..., :1])).sum(axis=0).min(axis=1)
        return self._study.bootstrap.estimate(weighted_mean(samples, grades.weight), tasks)


def _described(
    cells: pd.DataFrame, counts: Iterable[np.ndarray], reasons: Mapping[str, Any], **columns: Any
) -> pd.DataFrame:
    """Cells with their statistics, what those counted, and the first reason that holds."""
    rows, tasks, positive, negative = counts
    return cells.assign(
        **columns,
        rows=rows,
        tasks=tasks,
        positive_tasks=positive,
        negative_tasks=negative,
        underpowered=np.minimum(positive, negative) < UNDERPOWERED_TASKS,
        reason=np.select(list(reasons.values()), list(reasons), default=""),
    )
