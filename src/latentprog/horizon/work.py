"""The jobs of a sweep, as each worker does them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from latentprog._bundles import pop_prefixed, with_prefix
from latentprog.cluster.stage import Stage
from latentprog.horizon import features
from latentprog.horizon.baselines import Baselines
from latentprog.horizon.checkpoints import Arrays, Checkpoints
from latentprog.horizon.features import Documents
from latentprog.horizon.fold import FoldTrainer, Study
from latentprog.horizon.grading import Grades
from latentprog.horizon.readings import ExampleRun, read_fold
from latentprog.horizon.result import FoldProbes
from latentprog.horizon.selection import chosen_fit
from latentprog.probes.solver import Fit
from latentprog.trajectories import Trajectory


class LayerJob(NamedTuple):
    fold: int
    layer: int

    @property
    def name(self) -> str:
        return f"fold {self.fold}, layer {self.layer}"


class BaselineJob(NamedTuple):
    fold: int
    baseline: str
    fits: dict[int, Fit]
    layers: Int[np.ndarray, " target"]
    documents: Documents | None

    @property
    def name(self) -> str:
        return f"fold {self.fold}, {self.baseline}"


class ReadingJob(NamedTuple):
    fold: int
    fits: dict[int, Fit]
    layers: Int[np.ndarray, " target"]
    examples: dict[int, Trajectory]


class Reading(NamedTuple):
    probes: FoldProbes
    step_scores: pd.DataFrame
    examples: dict[int, ExampleRun]


class SweepWork(Stage):
    """A study, and the trainer of the fold that was last worked on."""

    def __init__(self, study: Study, checkpoints: Checkpoints) -> None:
        self._study, self._checkpoints = study, checkpoints
        self._latest: FoldTrainer | None = None

    def start(self) -> None:
        path = self._study.store.path
        if not path.is_dir():
            raise FileNotFoundError(f"A worker cannot see {path}. Every node must mount the store.")

    def probe(self, job: LayerJob) -> tuple[Fit, Grades]:
        arrays = self._checkpoints.get(job.name, lambda: self._probe(job))
        return Fit(**pop_prefixed("fit", arrays)), arrays

    def baseline(self, job: BaselineJob) -> Grades:
        def compute() -> Grades:
            trainer = self._trainer(job.fold)
            return Baselines(trainer, job.fits, job.layers, job.documents).grades(job.baseline)

        return self._checkpoints.get(job.name, compute)

    def read(self, job: ReadingJob) -> Reading:
        trainer, fit = self._trainer(job.fold), chosen_fit(job.fits, job.layers)
        probes = FoldProbes(job.fits, job.layers, trainer.at_risk)
        return Reading(probes, *read_fold(trainer, fit, job.layers, job.examples))

    def _probe(self, job: LayerJob) -> Arrays:
        trainer = self._trainer(job.fold)
        rows = features.activations(self._study.store, self._study.timeline, job.layer)
        targets = np.arange(len(trainer.targets))
        fit = trainer.fit(rows, targets)
        grades = trainer.grader.blank(calibration=True)
        trainer.grade(grades, rows, targets, fit)
        return grades | with_prefix("fit", vars(fit))

    def _trainer(self, fold: int) -> FoldTrainer:
        if self._latest is None or self._latest.number != fold:
            self._latest = FoldTrainer(self._study, fold)
        return self._latest
