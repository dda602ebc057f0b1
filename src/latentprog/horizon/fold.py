"""Fitting on one fold of the split: penalties and layers chosen on validation tasks alone."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int

from latentprog.horizon.features import Features, ReadRun, Units, activations
from latentprog.horizon.grading import Grader, Grades
from latentprog.horizon.row_choice import ChosenRows
from latentprog.horizon.settings import Settings
from latentprog.horizon.splits import Fold, variance_factor
from latentprog.horizon.targets import Target, Truth, list_targets, usual_initial_labels
from latentprog.horizon.timeline import Timeline
from latentprog.metrics import TaskBootstrap
from latentprog.metrics.cases import ratio
from latentprog.probes.fits import Fit
from latentprog.probes.learners import Learner, OwnLearner, Targets, even_batches
from latentprog.probes.linear import LinearProbe
from latentprog.probes.ridge import RidgeProbe
from latentprog.probes.rows import VALIDATION_MEMORY_SHARE, choose_device, default_memory_gb
from latentprog.recording import ActivationStore

SMALL_STORE_GB = 0.25

TrainingLabels = Callable[[Targets, Units], np.ndarray]
"""The labels to train on, for some targets on some units."""


@dataclass(frozen=True)
class Study:
    """What all the folds of a sweep share. Each worker of a cluster gets a copy."""

    rows: ChosenRows
    timeline: Timeline
    split: tuple[Fold, ...]
    settings: Settings
    learner: Learner
    asked_device: str | torch.device | None
    memory_gb: float | None

    @property
    def store(self) -> ActivationStore:
        return self.rows.store

    @property
    def device(self) -> torch.device:
        """Chosen where the work runs, which may have a GPU although the caller has none."""
        return choose_device(self.asked_device)

    @cached_property
    def read(self) -> ReadRun:
        """Reads the store. A small one is kept, since opening files is much of its sweep's time."""
        values = self.timeline.sizes.rows.sum() * len(self.settings.layers) * self.store.width
        most = SMALL_STORE_GB if self.memory_gb is None else min(self.memory_gb, SMALL_STORE_GB)
        is_small = values * self.store.dtype.itemsize <= 1e9 * most
        return cache(self.rows.read) if is_small else self.rows.read

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "read"}

    @cached_property
    def targets(self) -> list[Target]:
        return list_targets(self.settings.properties, self.settings.k_max, self.settings.matched)

    @cached_property
    def tested(self) -> list[Int[np.ndarray, " task"]]:
        """Each fold's test tasks, as places in `timeline.tasks`."""
        return [self.timeline.task_numbers(fold.test) for fold in self.split]

    @cached_property
    def bootstrap(self) -> TaskBootstrap:
        """One resample of all the folds' test tasks, end to end, so that folds can be averaged."""
        places, settings = np.arange(sum(map(len, self.tested))), self.settings
        factor = variance_factor(self.split)
        return TaskBootstrap(places, settings.resamples, settings.seed, variance_factor=factor)

    def at_risk(self, fold: int) -> dict[str, int]:
        """For each property, the label whose end a fold's matched probes predict."""
        training = self.timeline.part(self.split[fold].train)
        return usual_initial_labels(self.timeline, training) | self.settings.at_risk

    def outcomes(self, fold: int) -> list[str]:
        """The properties that are constant over a run, as far as a fold may know."""
        train, validation, _ = self.split[fold]
        return self.timeline.outcomes([*train, *validation])


@dataclass(frozen=True)
class FoldProbes:
    """One fold's probes by layer, each target's chosen layer, and each property's label at risk."""

    fits: dict[int, Fit]
    layers: Int[np.ndarray, " target"]
    at_risk: dict[str, int]

    @classmethod
    def of(cls, study: Study, fold: int, fits: dict[int, Fit]) -> Self:
        return cls(
            fits, choose_layers(study.targets, fits, study.outcomes(fold)), study.at_risk(fold)
        )

    def chosen(self) -> Fit:
        """Each target's probe at its chosen layer."""
        merged = next(iter(self.fits.values())).blank(len(self.layers))
        for layer, fit in self.fits.items():
            merged[self.layers == layer] = fit[self.layers == layer]
        return merged

    def by_layer(self, targets: Targets) -> Iterator[tuple[int, Targets]]:
        for layer in np.unique(self.layers[targets]):
            yield int(layer), targets[self.layers[targets] == layer]


class FoldTrainer:
    """Fits on a fold's training tasks, chooses on its validation tasks, and grades on its test.

    Attributes:
        logistic: The learner of the baselines, whatever the probe is.
        ridge: The learner of every quantity.
    """

    def __init__(self, study: Study, number: int) -> None:
        self.study, self.number, self.targets = study, number, study.targets
        timeline, settings, tested = study.timeline, study.settings, study.tested[number]
        self.train, self.validation, self.test = map(timeline.part, study.split[number])
        self.at_risk = study.at_risk(number)
        self.truth = Truth(timeline, timeline.labels, self.targets, self.at_risk)
        start = sum(map(len, study.tested[:number]))
        draws = np.ascontiguousarray(study.bootstrap.draws[:, start : start + len(tested)])
        self.grader = Grader(timeline, self.targets, self.truth, tested, draws)
        self.logistic = OwnLearner(
            LinearProbe(settings.l2, solver=settings.solver, max_iter=settings.max_iter)
        )
        self.ridge = OwnLearner(RidgeProbe(settings.l2))

    def activations(self, layer: int) -> Features:
        return activations(self.study.read, self.study.store.width, self.study.timeline, layer)

    def fit(
        self,
        learner: Learner,
        features: Features,
        targets: Targets,
        *,
        labels: TrainingLabels | None = None,
        l2: Float[np.ndarray, " target"] | None = None,
    ) -> Iterator[tuple[Targets, Fit]]:
        """Yield batches of these targets with their probes.

        `labels` replaces the true ones in training. `l2` is given for every target of the sweep,
        and without it validation chooses.
        """
        device, asked = self.study.device, self.study.memory_gb
        memory_gb = default_memory_gb(device) if asked is None else asked
        inputs = features(self.train)
        rows = inputs.rows(device, (1 - VALIDATION_MEMORY_SHARE) * memory_gb)
        if l2 is None:
            held_out = features(self.validation)
            held_out_rows = held_out.rows(device, VALIDATION_MEMORY_SHARE * memory_gb)
        is_real, labels = self.truth.is_real[targets], labels or labels_from(self.truth)
        batches = [
            (own_learner, own[places])
            for own_learner, own in ((learner, targets[~is_real]), (self.ridge, targets[is_real]))
            if own.size
            for places in own_learner.batches(self.truth[own], len(inputs.units.steps))
        ]
        for own_learner, batch in batches:
            penalties = None if l2 is None else l2[batch]
            candidates = own_learner.candidates(
                rows, labels(batch, inputs.units), inputs.units.weights, penalties
            )
            for fit in candidates.fits if l2 is None else ():
                scores = fit.logits(held_out_rows)
                fit.validation_score[:] = self.grader.validate(batch, scores, held_out.units)
            best = candidates.best()
            del candidates  # it holds as much as the next batch needs
            yield batch, best

    def evaluate(
        self, grades: Grades, learner: Learner, features: Features, targets: Targets, **options: Any
    ) -> Fit:
        """Fit these targets as `fit` does, fill in their grades, and return what can be stored."""
        kept = None
        for batch, fit in self.fit(learner, features, targets, **options):
            self.grade(grades, features, batch, fit)
            kept = kept or fit.numbers().blank(len(self.targets))
            kept[batch] = fit.numbers()
        assert kept
        return kept

    def grade(self, grades: Grades, features: Features, targets: Targets, fit: Fit) -> None:
        """Test `fit`, which has one probe for each of `targets`."""
        inputs = features(self.test)
        rows = inputs.rows(self.study.device, memory_gb=0)
        for batch in even_batches(len(targets), 4 * len(inputs.units.steps)):
            scores = fit[batch].logits(rows)
            self.grader.test(grades, targets[batch], scores, inputs.units, fit.converged[batch])

    def probes_at(self, layer: int, kept: Fit, targets: Targets) -> Iterator[tuple[Targets, Fit]]:
        """Probes that can score rows: from what was `kept` of a layer, or else fitted again."""
        if self.study.learner.is_storable:
            return iter([(targets, kept[targets])])
        return self.fit(self.study.learner, self.activations(layer), targets, l2=kept.l2)


def labels_from(truth: Truth) -> TrainingLabels:
    """Train each unit on its step's label."""
    return lambda targets, units: truth[targets].take(units.steps, axis=1)


def choose_layers(
    targets: Sequence[Target], fits: Mapping[int, Fit], outcomes: Collection[str]
) -> Int[np.ndarray, " target"]:
    """The layer that each target is reported at.

    The present need not be clearest where the future is, so a property has two. Its current and
    pooled probes take the layer with the best AUC now. Its matched probes take the one with the
    best matched AUC, weighted by 1/k because a horizon is built from k=1 up. An outcome has
    matched pairs only at k=0. Where validation cannot tell, the first layer is the middle one, and
    the second is the first.
    """
    layers = np.array(list(fits))
    scores = np.stack([fit.validation_score for fit in fits.values()])
    k = np.array([target.k for target in targets])
    is_matched = np.array([target.is_matched() for target in targets])

    def best(weights: np.ndarray, default: int) -> int:
        means = ratio(
            np.nansum(scores * weights, axis=1), (weights * ~np.isnan(scores)).sum(axis=1)
        )
        return default if np.isnan(means).all() else int(layers[np.nanargmax(means)])

    chosen = np.empty(len(targets), np.int64)
    for index, target in enumerate(targets):
        if target.analysis == "current":
            is_own = np.array([other.property == target.property for other in targets])
            chosen[is_own] = layer = best(np.arange(len(k)) == index, layers[len(layers) // 2])
            weights = k == 0 if target.property in outcomes else (k > 0) / k.clip(1)
            chosen[is_own & is_matched] = best(is_own * is_matched * weights, layer)
    return chosen
