"""The baselines: what scores as well as a probe without any look-ahead."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from latentprog._arguments import check_type
from latentprog._progress import delayed_bar
from latentprog.horizon.features import (
    FeatureSource,
    Numbers,
    OtherStore,
    Position,
    Units,
    first_rows,
)
from latentprog.horizon.fold import (
    FoldProbes,
    FoldTrainer,
    TrainingLabels,
    choose_layers,
    labels_from,
)
from latentprog.horizon.grading import Grades
from latentprog.horizon.row_choice import ChosenRows, RowChoice
from latentprog.horizon.targets import Target, Truth, known_in
from latentprog.horizon.text import Documents
from latentprog.horizon.timeline import Timeline
from latentprog.metrics.inputs import Values, as_numpy
from latentprog.probes.learners import Targets
from latentprog.recording import ActivationStore
from latentprog.trajectories import Trajectory

# The observer decomposes a matrix of this width squared.
MAX_WIDTH = 16_384


@dataclass(frozen=True, repr=False)
class Baseline:
    """A rival for the probe: logistic regression on other features, for `HorizonSweep`.

    It is fitted for every property and k, is tested on the probe's own test rows, and joins the
    observer that the controlled horizon must beat.

    Attributes:
        name: Its name in tables and figures.
        features: A function of a run that gives numbers of shape [step, d] or [step], or one text
            a step, which is read by TF-IDF. A step's features should hold only what was known once
            its reply had been written. Or an `ActivationStore` with other rows of the same runs,
            such as another model's, among whose layers validation chooses.
        description: A sentence that explains it in the report.
    """

    name: str
    features: Callable[[Trajectory], Values | Sequence[str]] | ActivationStore | FeatureSource
    description: str = ""

    def __post_init__(self) -> None:
        check_type("A baseline's name", self.name, str, "a string")
        if not self.name.strip():
            raise ValueError("A baseline needs a name.")
        if not callable(self.features):
            kinds, wanted = (
                ActivationStore | FeatureSource,
                "a function of a run, or an ActivationStore",
            )
            check_type(f"The features of baseline {self.name!r}", self.features, kinds, wanted)

    def __repr__(self) -> str:
        return f"Baseline({self.name!r})"


def _last_output(run: Trajectory) -> list[str]:
    latest = [""]
    for step in run.steps:
        latest.append(step.output or latest[-1])
    return latest[:-1]


POSITION = Baseline("position", Position(), "Where a row is in its run and in its reply.")
PROMPT = Baseline(
    "prompt only (text)", lambda run: [run.prompt] * run.n_steps, "TF-IDF of the task prompt."
)
LAST_OUTPUT = Baseline(
    "last output", _last_output, "TF-IDF of the latest tool output that the model had seen."
)
FIRST_ROW = "prompt only (first row)"
FORECASTS = {
    "persistence": "The true label now, as the forecast.",
    "current state": "The probe for the present label, as the forecast.",
}
"""These carry the present forward, so they are no baseline at k=0."""
DESCRIPTIONS = {
    "token shuffle": "The probe, trained on labels that were shuffled among the rows.",
    "run shuffle": "The probe, trained with each run given the labels of another task's run.",
    **FORECASTS,
    POSITION.name: POSITION.description,
    FIRST_ROW: "Logistic regression on each run's first row, at the start of its first reply.",
    PROMPT.name: PROMPT.description,
    LAST_OUTPUT.name: LAST_OUTPUT.description,
}
BASELINES = tuple(DESCRIPTIONS)
"""The built-in baselines' names in the `predictor` column of a result's table."""


def read_sources(
    baselines: Sequence[Baseline], timeline: Timeline, rows: RowChoice, progress: bool
) -> dict[str, FeatureSource]:
    """Every baseline's features, checked. Each transcript is read from disk once.

    Another store is read by the same choice of `rows` as the probe's, but with all its kinds.
    """
    sources: dict[str, FeatureSource] = {}
    collectors: dict[str, _Collector] = {}
    for baseline in baselines:
        if isinstance(baseline.features, ActivationStore):
            try:
                sources[baseline.name] = OtherStore(ChosenRows(baseline.features, rows), timeline)
            except ValueError as error:
                raise ValueError(f"Baseline {baseline.name!r}: {error}") from error
        elif isinstance(baseline.features, FeatureSource):
            sources[baseline.name] = baseline.features
        else:
            collectors[baseline.name] = _Collector(baseline.name, baseline.features)
    runs = [run for run in timeline.runs if run.n_steps and collectors]
    for run in delayed_bar("Reading transcripts", "runs", progress, runs):
        in_memory = run._in_memory()
        for collector in collectors.values():
            collector.add(in_memory)
    return sources | {name: collector.source() for name, collector in collectors.items()}


class _Collector:
    """Gathers what a function gives for each run: all texts, or all numbers of one width."""

    def __init__(self, name: str, function: Callable[[Trajectory], Any]) -> None:
        self._name, self._function = name, function
        self._documents = Documents()
        self._numbers: list[np.ndarray] = []
        self._kind: str | None = None

    def add(self, run: Trajectory) -> None:
        try:
            given = self._function(run)
        except Exception as error:
            error.add_note(f"The features of baseline {self._name!r} failed on run {run.id!r}.")
            raise
        try:
            kind = self._add_texts(given, run) if _is_text(given) else self._add_numbers(given, run)
            self._kind = self._kind or kind
            if kind != self._kind:
                raise ValueError(f"they are {kind}, where those of earlier runs are {self._kind}")
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Baseline {self._name!r} has bad features for run {run.id!r}: {error}. Give "
                "finite numbers of shape [step, d], or one text a step."
            ) from error

    def source(self) -> FeatureSource:
        return Numbers(np.concatenate(self._numbers)) if self._numbers else self._documents

    def _add_texts(self, texts: Sequence[str], run: Trajectory) -> str:
        if len(texts) != run.n_steps:
            raise ValueError(f"there are {len(texts)} texts, but the run has {run.n_steps} steps")
        self._documents.extend(texts)
        return "texts"

    def _add_numbers(self, given: Any, run: Trajectory) -> str:
        if len(shape := np.shape(given)) == 2 and shape[1] > MAX_WIDTH:
            raise ValueError(f"they are {shape[1]:,} wide, and the limit is {MAX_WIDTH:,}")
        values = as_numpy(given.toarray() if issparse(given) else given)
        if values.ndim not in (1, 2) or len(values) != run.n_steps or not values.size:
            raise ValueError(f"their shape is {values.shape}, but the run has {run.n_steps} steps")
        values = np.array(values.reshape(run.n_steps, -1), np.promote_types(values.dtype, "f4"))
        if (faulty := np.flatnonzero(~np.isfinite(values).all(axis=1))).size:
            raise ValueError(f"step {faulty[0]} holds NaN or infinity")
        self._numbers.append(values)
        return f"{values.shape[1]} wide"


def _is_text(given: Any) -> bool:
    is_listed = isinstance(given, list | tuple) or getattr(given, "ndim", None) == 1
    return is_listed and all(isinstance(item, str) for item in given)


class BaselineFitter:
    """Fits and grades one fold's baselines, on the probes' own test rows and chosen layers."""

    def __init__(self, trainer: FoldTrainer, probes: FoldProbes) -> None:
        self._trainer, self._probes = trainer, probes
        self._study, self._timeline = trainer.study, trainer.study.timeline
        self._all = np.arange(len(trainer.targets))
        self._is_ahead = np.array([target.k > 0 for target in trainer.targets])

    def of_features(self, source: FeatureSource) -> Grades:
        """The grades of a baseline that has features of its own."""
        trainer, grader = self._trainer, self._trainer.grader
        l2 = None if source.l2 is None else np.full(len(self._all), source.l2)
        fits, grades = {}, []
        for number, features in enumerate(source.features(self._timeline, trainer.train)):
            grades.append(grader.blank())
            fits[number] = trainer.evaluate(
                grades[-1], trainer.logistic, features, self._all, l2=l2
            )
        if not fits:
            return grader.blank()
        choice = choose_layers(trainer.targets, fits, trainer.study.outcomes(trainer.number))
        return Grades.chosen(grades, choice[grader.target_of_cell])

    def of_control(self, name: str) -> Grades:
        """The grades of a baseline that is made from the probe, its rows or its labels."""
        fillers: Mapping[str, Callable[[Grades], None]] = {
            "token shuffle": self._token_shuffle,
            "run shuffle": self._run_shuffle,
            "persistence": self._persistence,
            "current state": self._current_state,
            FIRST_ROW: self._first_row,
        }
        grades = self._trainer.grader.blank()
        fillers[name](grades)
        return grades

    def _token_shuffle(self, grades: Grades) -> None:
        def permuted(targets: Targets, units: Units) -> np.ndarray:
            by_target = labels_from(self._trainer.truth)(targets, units)
            order = self._generator().permutation(by_target.shape[1])
            for labels in by_target:  # each target keeps its rows, and its labels move among them
                moved = labels[order]
                labels[known_in(labels)] = moved[known_in(moved)]
            return by_target

        self._refit(grades, permuted)

    def _run_shuffle(self, grades: Grades) -> None:
        trainer = self._trainer
        labels = self._timeline.labels_of_other_tasks(trainer.train, self._generator())
        truth = Truth(self._timeline, labels, trainer.targets, trainer.at_risk)
        self._refit(grades, labels_from(truth))

    def _refit(self, grades: Grades, labels: TrainingLabels) -> None:
        trainer, l2 = self._trainer, self._probes.chosen().l2
        for layer, targets in self._probes.by_layer(self._all):
            rows = trainer.activations(layer)
            trainer.evaluate(grades, trainer.study.learner, rows, targets, labels=labels, l2=l2)

    def _persistence(self, grades: Grades) -> None:
        trainer = self._trainer
        units = Units.steps_of(trainer.test, self._timeline)
        for name, labels in self._timeline.labels.items():
            is_own = [target.property == name for target in trainer.targets]
            targets = self._all[self._is_ahead & is_own]
            now, is_real = labels[units.steps], name in self._timeline.quantities
            # An unknown label is neither high nor low.
            usual = np.median(now[~np.isnan(now)]) if is_real and not np.isnan(now).all() else 0.5
            now = np.nan_to_num(now - usual).astype(np.float32)
            trainer.grader.test(
                grades, targets, np.broadcast_to(now, (len(targets), len(now))), units
            )

    def _current_state(self, grades: Grades) -> None:
        trainer, listed = self._trainer, self._trainer.targets
        now = np.array([listed.index(Target(target.property, "current", 0)) for target in listed])
        for layer, ahead in self._probes.by_layer(self._all[self._is_ahead]):
            kept = self._probes.fits[layer]
            for batch, fit in trainer.probes_at(layer, kept, np.unique(now[ahead])):
                own = ahead[np.isin(now[ahead], batch)]
                forecasts = fit[np.searchsorted(batch, now[own])]
                trainer.grade(grades, trainer.activations(layer), own, forecasts)

    def _first_row(self, grades: Grades) -> None:
        study = self._study
        read = study.read if study.rows.is_whole else study.store.rows
        # A pooled store's first row has read a whole reply.
        for layer, targets in () if study.store.is_pooled else self._probes.by_layer(self._all):
            rows = first_rows(read, study.store.width, self._timeline, layer)
            self._trainer.evaluate(grades, self._trainer.logistic, rows, targets)

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng([self._trainer.study.settings.seed, self._trainer.number])
