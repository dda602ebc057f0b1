"""A sweep's work in order: every layer, the baselines at the chosen ones, then the observer."""

import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import numpy as np
import pandas as pd
from jaxtyping import Float

from latentprog._bundles import Arrays, pop_prefixed, with_prefix
from latentprog.cluster import RayCluster, Shard
from latentprog.cluster.jobs import Result
from latentprog.cluster.stage import Stage
from latentprog.horizon.baselines import BASELINES, POSITION, BaselineFitter
from latentprog.horizon.checkpoints import Checkpoints
from latentprog.horizon.controlled import Controls
from latentprog.horizon.features import FeatureSource
from latentprog.horizon.fold import FoldProbes, FoldTrainer, Study, choose_layers
from latentprog.horizon.grading import Grades
from latentprog.horizon.observer import REPLY
from latentprog.horizon.readings import ExampleRun, Readings, choose_examples
from latentprog.horizon.result import HorizonResult
from latentprog.horizon.source import Source
from latentprog.horizon.table import FoldOutcome, Tables
from latentprog.horizon.text import Documents
from latentprog.probes.fits import Fit, fit_from
from latentprog.trajectories import Trajectory


class _LayerJob(NamedTuple):
    name: str
    fold: int
    layer: int


class _BaselineJob(NamedTuple):
    name: str
    fold: int
    baseline: str
    probes: FoldProbes
    source: FeatureSource | None


class _ReadingJob(NamedTuple):
    name: str
    fold: int
    probes: FoldProbes
    sources: Mapping[str, FeatureSource]
    examples: dict[int, Trajectory]


class _FoldReading(NamedTuple):
    step_scores: pd.DataFrame
    test_logits: Float[np.ndarray, "property row"]
    tallies: Float[np.ndarray, "2 target task"]
    examples: dict[int, ExampleRun]
    controls: Controls | None


Piece = TypeVar("Piece", bound=_LayerJob | _BaselineJob | _ReadingJob)


class SweepStage(Stage):
    """A study, its checkpoints, and the trainer of the fold that was last worked on."""

    def __init__(self, study: Study, checkpoints: Checkpoints) -> None:
        self._study, self._checkpoints = study, checkpoints
        self._latest: FoldTrainer | None = None

    def run(
        self,
        sources: Mapping[str, FeatureSource],
        cluster: RayCluster | None,
        shard: Shard | None,
        progress: bool,
    ) -> HorizonResult:
        """See `HorizonSweep.run`. `sources` has the features of the baselines and the observer."""
        study, settings, folder = self._study, self._study.settings, self._checkpoints.folder
        folds, wanted = range(len(study.split)), choose_examples(study)
        # The matched horizon must beat position, so that one is fitted even without the others.
        built_in = BASELINES if settings.baselines else (POSITION.name,) * settings.matched
        baselines = (*built_in, *settings.own_baselines)
        most = len(folds) * max(len(settings.layers), len(baselines))
        with self.on_workers(
            cluster, most=most, uses_gpu=True, writes=[folder], progress=progress
        ) as workers:

            def each(
                do: Callable[[Piece], Result], jobs: list[Piece], title: str, is_kept: bool = True
            ) -> list[Result]:
                # A shard starts at its own place, and then takes whatever no other has taken.
                first = shard[0] * len(jobs) // shard[1] if shard else 0
                ordered = {job.name: job for job in (*jobs[first:], *jobs[:first])}
                claims = folder / "locks" if shard and folder and is_kept else None
                done = workers.map(do, ordered, title, claims=claims)
                return [done[job.name] for job in jobs]

            layer_jobs = [
                _LayerJob(f"fold {fold}, layer {layer}", fold, layer)
                for fold in folds
                for layer in settings.layers
            ]
            fits: list[dict[int, Fit]] = [{} for _ in folds]
            grades: list[dict[int, Grades]] = [{} for _ in folds]
            probed = each(self.probe, layer_jobs, "Probing layers")
            for (_, fold, layer), found in zip(layer_jobs, probed, strict=True):
                fits[fold][layer], grades[fold][layer] = found
            probes = [FoldProbes.of(study, fold, fits[fold]) for fold in folds]

            jobs = [
                self._baseline_job(fold, name, probes[fold], sources.get(name))
                for fold in folds
                for name in baselines
            ]
            graded = iter(each(self.baseline, jobs, "Fitting baselines"))
            rivals = [{name: next(graded) for name in baselines} for _ in folds]

            runs, reading_jobs = study.timeline.runs, []
            for fold in folds:
                own = {n: runs[n] for n in wanted if runs[n].task_id in study.split[fold].test}
                name = f"fold {fold}, readings"
                reading_jobs.append(_ReadingJob(name, fold, probes[fold], sources, own))
            readings = each(self.read, reading_jobs, "Scoring runs", not study.learner.is_storable)

        outcomes = [
            FoldOutcome(*found, reading.tallies, reading.controls)
            for found, reading in zip(
                zip(probes, grades, rivals, strict=True), readings, strict=True
            )
        ]
        examples = {number: run for reading in readings for number, run in reading.examples.items()}
        tables, replies = Tables(study, outcomes), sources.get(REPLY)
        has_text = isinstance(replies, Documents) and bool(replies.terms.counts.nnz)
        return HorizonResult(
            settings=settings,
            source=Source._of(study.store, study.timeline, has_text),
            split=study.split,
            scores=tables.scores(),
            reliability=tables.reliability(),
            step_scores=pd.concat([reading.step_scores for reading in readings], ignore_index=True),
            examples=[examples[run] for run in wanted],
            fold_probes=probes,
            observer_weights=tables.observer_weights(),
            _task_scores=tables.task_scores(),
            _outcome_steps=tables.outcome_steps(),
            _test_logits=np.hstack([reading.test_logits for reading in readings]),
            _study=None if study.learner.is_storable else study,
        )

    def start(self) -> None:
        path = self._study.store.path
        if not path.is_dir():
            raise FileNotFoundError(f"A worker cannot see {path}. Every node must mount the store.")

    def probe(self, job: _LayerJob) -> tuple[Fit, Grades]:
        def compute() -> Arrays:
            trainer, learner = self._trainer(job.fold), self._study.learner
            rows, targets = trainer.activations(job.layer), np.arange(len(trainer.targets))
            grades = trainer.grader.blank(calibration=learner.gives_logits)
            fit = trainer.evaluate(grades, learner, rows, targets)
            return grades.arrays() | with_prefix("fit", vars(fit))

        arrays = self._checkpoints.get(job.name, compute)
        return fit_from(pop_prefixed("fit", arrays)), Grades(**arrays)

    def baseline(self, job: _BaselineJob) -> Grades:
        def compute() -> Arrays:
            fitter = BaselineFitter(self._trainer(job.fold), job.probes)
            grades = (
                fitter.of_features(job.source) if job.source else fitter.of_control(job.baseline)
            )
            return grades.arrays()

        return Grades(**self._checkpoints.get(job.name, compute))

    def read(self, job: _ReadingJob) -> _FoldReading:
        study, trainer = self._study, self._trainer(job.fold)

        def compute() -> Arrays:
            return vars(Readings.of(trainer, job.probes))

        # Our own probes are read again in one pass. Any other would have to be fitted again.
        arrays = (
            compute() if study.learner.is_storable else self._checkpoints.get(job.name, compute)
        )
        readings, is_matched = Readings(**arrays), study.settings.matched
        return _FoldReading(
            readings.step_scores(trainer),
            readings.test_logits,
            np.stack([readings.wins, readings.pairs]),
            {n: readings.example(trainer, job.probes, n, run) for n, run in job.examples.items()},
            Controls.of(trainer, readings.step_logits, job.sources) if is_matched else None,
        )

    def _baseline_job(
        self, fold: int, baseline: str, probes: FoldProbes, source: FeatureSource | None
    ) -> _BaselineJob:
        """The job's name is that of its checkpoint, so it holds all that the folder's does not."""
        name, study = f"fold {fold}, {baseline}", self._study
        if baseline in study.settings.own_baselines and source:
            # A user's name may be no file name, and its features may change under it.
            digest = hashlib.sha256(ascii([baseline, source.digest()]).encode()).hexdigest()
            name = f"fold {fold}, {quote(baseline, safe=' ', errors='replace')[:60]} {digest[:16]}"
        elif not source and (probes.layers != choose_layers(study.targets, probes.fits, ())).any():
            name += " at the outcomes' layers"
        return _BaselineJob(name, fold, baseline, probes, source)

    def _trainer(self, fold: int) -> FoldTrainer:
        if self._latest is None or self._latest.number != fold:
            self._latest = FoldTrainer(self._study, fold)
        return self._latest
