"""The order of a sweep's work: every layer, then the baselines at the chosen ones, then tables."""

from dataclasses import fields
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from latentprog._files import PathLike
from latentprog._jobs import map_jobs
from latentprog.horizon import features
from latentprog.horizon.baselines import BASELINES, Baselines
from latentprog.horizon.checkpoints import Arrays, Checkpoints
from latentprog.horizon.fold import FoldTrainer, Study
from latentprog.horizon.readings import ExampleRun, choose_examples, read_fold
from latentprog.horizon.result import FoldProbes, HorizonResult
from latentprog.horizon.selection import choose_layers, chosen_fit
from latentprog.horizon.settings import Source
from latentprog.horizon.splits import variance_factor
from latentprog.horizon.table import FoldOutcome, Tables
from latentprog.horizon.targets import list_targets
from latentprog.probes.solver import Fit


def run_study(study: Study, folder: PathLike | None, progress: bool) -> HorizonResult:
    settings, timeline, store = study.settings, study.timeline, study.store
    targets = list_targets(settings.properties, settings.k_max, settings.matched)
    folds = range(len(study.split))
    texts = features.read_texts(timeline) if settings.baselines else ()
    checkpoints = Checkpoints(folder, study, texts)
    trainer = lru_cache(maxsize=1)(partial(FoldTrainer, study))

    def probe(job: tuple[int, int]) -> Arrays:
        fold, layer = job
        return checkpoints.get(_name(*job), lambda: _probe_layer(trainer(fold), layer))

    layer_jobs = {_name(fold, layer): (fold, layer) for fold in folds for layer in settings.layers}
    probed = map_jobs(probe, layer_jobs, description="Probing layers", progress=progress)
    outcomes = []
    for fold in folds:
        grades = {layer: probed[_name(fold, layer)] for layer in settings.layers}
        fits = {layer: _pop_fit(arrays) for layer, arrays in grades.items()}
        outcomes.append(FoldOutcome(fits, grades, choose_layers(targets, fits), baselines={}))

    def baseline(job: tuple[int, str]) -> Arrays:
        fold, name = job
        return checkpoints.get(
            _name(*job), lambda: Baselines(trainer(fold), outcomes[fold].fits, texts).grades(name)
        )

    # The matched horizon must beat position, so that one is fitted even without the others.
    names = BASELINES if settings.baselines else ("position",) * settings.matched
    jobs = {_name(fold, name): (fold, name) for fold in folds for name in names}
    graded = map_jobs(baseline, jobs, description="Fitting baselines", progress=progress)
    for key, (fold, name) in jobs.items():
        outcomes[fold].baselines[name] = graded[key]

    wanted = choose_examples(study)
    step_scores, probes = [], []
    examples: dict[int, ExampleRun] = {}
    for fold, outcome in enumerate(outcomes):
        fit = chosen_fit(outcome.fits, outcome.layers)
        frame, runs = read_fold(trainer(fold), fit, outcome.layers, wanted)
        step_scores.append(frame)
        examples |= runs
        probes.append(FoldProbes(outcome.fits, outcome.layers, trainer(fold).at_risk))
    tables = Tables(targets, outcomes, variance_factor(study.split))
    sizes = (len(timeline.runs), len(timeline.tasks), int(timeline.n_rows.sum()))
    return HorizonResult(
        settings=settings,
        source=Source(store.model, store.model_fingerprint, store.stride, *sizes),
        split=study.split,
        scores=tables.scores(),
        reliability=tables.reliability(),
        step_scores=pd.concat(step_scores, ignore_index=True),
        examples=[examples[run] for run in wanted],
        fold_probes=probes,
    )


def _probe_layer(trainer: FoldTrainer, layer: int) -> Arrays:
    rows = features.activations(trainer.study.store, trainer.study.timeline, layer)
    targets = np.arange(len(trainer.targets))
    fit = trainer.fit(rows, targets)
    grades = trainer.grader.blank(calibration=True)
    trainer.grade(grades, rows, targets, fit)
    return grades | {f"fit/{name}": values for name, values in vars(fit).items()}


def _pop_fit(arrays: Arrays) -> Fit:
    return Fit(*(arrays.pop(f"fit/{field.name}") for field in fields(Fit)))


def _name(fold: int, piece: int | str) -> str:
    return f"fold {fold}, " + (piece if isinstance(piece, str) else f"layer {piece}")
