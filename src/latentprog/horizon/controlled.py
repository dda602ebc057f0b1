"""The controlled analysis: what a probe adds to the observer, between matched steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from scipy.special import expit

from latentprog.horizon.features import FeatureSource
from latentprog.horizon.fold import FoldTrainer
from latentprog.horizon.observer import (
    PROGRAM,
    Member,
    MemberFitter,
    members_of,
    within_strata,
)
from latentprog.horizon.outcome import StepTallies
from latentprog.horizon.readings import targets_of
from latentprog.horizon.timeline import earlier_mean
from latentprog.metrics.cases import Cases, is_paired
from latentprog.metrics.ranking import SINGLE_ROUNDING, matched_wins

ANALYSES = ("controlled", "news")
PROBE, OBSERVER, BOTH = "probe", "observer", "observer and probe"
MAX_PAIRS = 50_000
ECHO_PENALTY = 1e-3
# A few validation tasks cannot fix a dozen weights, so each is drawn towards what is expected of
# it: 1 for the probe and its echo, and 0 for the others.
PRIOR_PRECISION = 4.0
NEWTON_STEPS = 50


@dataclass(frozen=True)
class Controls:
    """One fold's tallies of matched steps, for each of `ANALYSES` and each matched target.

    Attributes:
        predictors: The probe, the observer, both together, and then each member.
        pairs: They are 0 for a predictor that could not be fitted.
        steps: How many test steps are in a pair.
        weights: The combinations', by `(analysis, target, predictor)` and then by column.
        outcomes: The same step by step, for each property that is constant over a run.
    """

    predictors: tuple[str, ...]
    wins: Float[np.ndarray, "analysis target predictor task"]
    pairs: Float[np.ndarray, "analysis target predictor task"]
    steps: Int[np.ndarray, "analysis target"]
    weights: dict[tuple[int, int, str], dict[str, float]]
    outcomes: dict[str, StepTallies]

    @classmethod
    def of(
        cls,
        trainer: FoldTrainer,
        step_logits: Float[np.ndarray, "target step"],
        sources: Mapping[str, FeatureSource],
    ) -> Self:
        study, timeline, draws = trainer.study, trainer.study.timeline, trainer.grader.draws
        matched = targets_of(study, "matched")
        fitter = MemberFitter(trainer, matched, step_logits)
        tables = members_of(trainer, sources, step_logits)
        members = {name: fitter.fit(own) for name, own in tables.items()}
        predictors = (PROBE, OBSERVER, BOTH, *members)
        wins, pairs = np.zeros((2, len(ANALYSES), len(matched), len(predictors), draws.shape[1]))
        self = cls(predictors, wins, pairs, np.zeros(wins.shape[:2], np.int64), {}, {})
        held_out, outcomes = fitter.held_out, timeline.outcomes(timeline.tasks)
        runs, truth = timeline.run[held_out], trainer.truth
        is_test, tasks = np.isin(held_out, trainer.test.steps), trainer.grader.task_column[held_out]

        for place, index in enumerate(matched):
            target, labels = study.targets[index], truth.labels(index)[held_out]
            is_known, strata = truth.is_known(index)[held_out], truth.strata(index)[held_out]
            if np.isnan(probe := step_logits[place, held_out]).any():
                continue
            known = {n: m for n, m in members.items() if m and (target.k or n != PROGRAM)}
            views = [_View.of(probe, known, place)]
            views += [views[0].news(runs)] if target.k else []
            for analysis, view in enumerate(views):
                is_counted = view.is_scored & is_known
                is_counted[is_counted] = is_paired(labels[is_counted], strata[is_counted])
                scores, weights = view.predictions(labels, strata, ~is_test, is_counted)
                self.weights.update({(analysis, place, n): own for n, own in weights.items()})
                own = np.flatnonzero(is_counted & is_test)
                cases = Cases(labels[own], probe[own], np.ones(len(own)), tasks[own], strata[own])
                self.steps[analysis, place] = len(own)
                for name, score in scores.items():
                    cell = analysis, place, predictors.index(name)
                    scored = cases._replace(scores=score[own].astype(np.float32))
                    wins[cell], pairs[cell] = matched_wins(scored, draws.shape[1])
                if not target.k and target.property in outcomes:
                    tested = [scores.get(name) for name in (PROBE, OBSERVER, BOTH)]
                    self.outcomes[target.property] = StepTallies.of(
                        trainer, target.property, [s if s is None else s[is_test] for s in tested]
                    )
        return self


class _View(NamedTuple):
    """One target's scores on the held-out steps: the probe's, and the observer's columns."""

    probe: Float[np.ndarray, " step"]
    members: dict[str, Float[np.ndarray, " step"]]
    earlier: dict[str, Float[np.ndarray, " step"]]
    echoes: Float[np.ndarray, "step column"]
    is_scored: Bool[np.ndarray, " step"]

    @classmethod
    def of(cls, probe: np.ndarray, members: Mapping[str, Member], place: int) -> "_View":
        scores = {name: member.score[place] for name, member in members.items()}
        echoes = np.reshape([member.echo[place] for member in members.values()], (-1, len(probe)))
        return cls(probe.astype(float), scores, {}, echoes.T, np.ones(len(probe), bool))

    def news(self, runs: Int[np.ndarray, " step"]) -> "_View":
        """The probe less its run's earlier mean, beside the earlier mean of every member."""
        news = self.probe - earlier_mean(self.probe, runs)
        news[np.abs(news) < SINGLE_ROUNDING * np.abs(self.probe)] = 0
        earlier = {f"{n}, earlier": earlier_mean(score, runs) for n, score in self.members.items()}
        echoes = np.hstack([self.echoes, earlier_mean(self.echoes, runs)])
        return _View(news, self.members, earlier, echoes, np.diff(runs, prepend=-1) == 0)

    def predictions(
        self,
        labels: Shaped[np.ndarray, " step"],
        strata: Int[np.ndarray, " step"],
        is_validation: Bool[np.ndarray, " step"],
        is_counted: Bool[np.ndarray, " step"],
    ) -> tuple[dict[str, Float[np.ndarray, " step"]], dict[str, dict[str, float]]]:
        """Each predictor's scores, and the weights of the two that validation pairs combine."""
        scores = {PROBE: self.probe, **self.members}
        positive, negative = _pairs(labels, strata, np.flatnonzero(is_validation & is_counted))
        if not positive.size:
            return scores, {}
        echo = self._echo(np.flatnonzero(is_validation & self.is_scored), strata)
        # The probe enters as what its echo misses. Entering whole, it would count twice whatever
        # the two share, and so gain from the prior alone.
        named = self.members | self.earlier
        names = [*named, "echo of the probe", "probe less its echo"]
        columns = np.column_stack([*named.values(), echo, self.probe - echo])
        differences = columns[positive] - columns[negative]
        scale = _inverse_size(differences, columns[positive])
        scale[-2:] = _inverse_size(differences[:, -2:].sum(axis=1), self.probe[positive])
        pairs_a_step = len(positive) / min(len(set(positive)), len(set(negative)))
        expected, weights = np.append(np.zeros(len(named)), [1, 1]), {}
        for name, width in ((OBSERVER, len(names) - 1), (BOTH, len(names))):
            found = _combine((differences * scale)[:, :width], expected[:width], pairs_a_step)
            scores[name] = columns[:, :width] @ (found * scale[:width])
            weights[name] = dict(zip(names, found.tolist(), strict=False))
        return scores, weights

    def _echo(
        self, steps: Int[np.ndarray, " fitted"], strata: Int[np.ndarray, " step"]
    ) -> Float[np.ndarray, " step"]:
        """The sum of the members' echoes that comes closest to the probe on these steps."""
        values = np.column_stack([self.echoes, self.probe])[steps]
        centred = within_strata(torch.from_numpy(values), strata[steps]).numpy()
        scale = _inverse_size(centred[:, :-1], values[:, :-1])
        x, y = centred[:, :-1] * scale, centred[:, -1]
        ridge = ECHO_PENALTY * len(x) * np.eye(x.shape[1])
        return np.asarray(self.echoes @ (scale * np.linalg.solve(x.T @ x + ridge, x.T @ y)))


def _combine(
    differences: Float[np.ndarray, "pair column"],
    expected: Float[np.ndarray, " column"],
    pairs_a_step: float,
) -> Float[np.ndarray, " column"]:
    """Logistic regression without an intercept, on each pair's positive step less its negative.

    Pairs share steps, so the prior counts `pairs_a_step` times.
    """
    prior = PRIOR_PRECISION * pairs_a_step * np.eye(len(expected))
    weights = np.zeros(len(expected))
    for _ in range(NEWTON_STEPS):
        error = expit(-differences @ weights)
        hessian = (differences.T * error * (1 - error)) @ differences + prior
        step = np.linalg.solve(hessian, error @ differences - prior @ (weights - expected))
        weights += step
        if np.abs(step).max() < 1e-6:
            break
    return weights


def _inverse_size(differences: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What brings each column of differences to a size of 1, or 0 if they are only rounding."""
    size, level = (np.sqrt(np.square(each).mean(axis=0)) for each in (differences, values))
    return 1 / np.where(size > SINGLE_ROUNDING * level, size, np.inf)


def _pairs(
    labels: Shaped[np.ndarray, " step"],
    strata: Int[np.ndarray, " step"],
    steps: Int[np.ndarray, " n"],
) -> tuple[Int[np.ndarray, " pair"], Int[np.ndarray, " pair"]]:
    """The higher and the lower step of each pair in a stratum, or of an even sample of them."""
    first = strata[steps] * len(steps)
    keys = first + np.unique(labels[steps], return_inverse=True)[1]
    order = np.argsort(keys, kind="stable")
    low, high = (np.searchsorted(keys[order], bound) for bound in (first, keys))
    ends, total = np.cumsum(high - low), int(np.sum(high - low))
    kept = min(total, MAX_PAIRS)
    numbers: np.ndarray = np.arange(kept) * total // max(kept, 1)
    owner: np.ndarray = np.searchsorted(ends, numbers, "right")
    return steps[owner], steps[order[high[owner] - (ends[owner] - numbers)]]
