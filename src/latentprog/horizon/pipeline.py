"""The order of a sweep's work: every layer, then the baselines at the chosen ones, then tables."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import pandas as pd

from latentprog._files import PathLike
from latentprog.cluster import RayCluster, Shard
from latentprog.cluster.jobs import Result, map_jobs
from latentprog.horizon import features
from latentprog.horizon.baselines import BASELINES, FROM_TEXT
from latentprog.horizon.checkpoints import Checkpoints
from latentprog.horizon.fold import Study
from latentprog.horizon.readings import choose_examples
from latentprog.horizon.result import HorizonResult
from latentprog.horizon.selection import choose_layers
from latentprog.horizon.settings import Source
from latentprog.horizon.splits import variance_factor
from latentprog.horizon.table import FoldOutcome, Tables
from latentprog.horizon.targets import list_targets
from latentprog.horizon.work import BaselineJob, LayerJob, ReadingJob, SweepWork

Piece = TypeVar("Piece", bound=LayerJob | BaselineJob)


def run_study(
    study: Study,
    folder: PathLike | None,
    cluster: RayCluster | None,
    shard: Shard | None,
    progress: bool,
) -> HorizonResult:
    settings, timeline, store = study.settings, study.timeline, study.store
    targets = list_targets(settings.properties, settings.k_max, settings.matched)
    folds = range(len(study.split))
    texts = {}
    if settings.baselines:
        texts = dict(zip(FROM_TEXT, features.read_texts(timeline, progress), strict=True))
    # The matched horizon must beat position, so that one is fitted even without the others.
    baselines = BASELINES if settings.baselines else ("position",) * settings.matched
    checkpoints = Checkpoints(folder, study, texts.values())
    work = SweepWork(study, checkpoints)
    wanted = choose_examples(study)

    with work.on_workers(
        cluster,
        most=len(folds) * max(len(settings.layers), len(baselines)),
        uses_gpu=True,
        writes=[checkpoints.folder] if checkpoints.folder else [],
        progress=progress,
    ) as workers:

        def each(do: Callable[[Piece], Result], jobs: Sequence[Piece], title: str) -> list[Result]:
            # A shard starts at its own place, and then takes whatever no other has taken.
            first = shard[0] * len(jobs) // shard[1] if shard else 0
            done = map_jobs(
                do,
                {job.name: job for job in (*jobs[first:], *jobs[:first])},
                description=title,
                workers=workers.pool,
                progress=progress,
                claims=checkpoints.folder / "locks" if shard and checkpoints.folder else None,
            )
            return [done[job.name] for job in jobs]

        layer_jobs = [LayerJob(fold, layer) for fold in folds for layer in settings.layers]
        probed = dict(zip(layer_jobs, each(work.probe, layer_jobs, "Probing layers"), strict=True))
        outcomes = []
        for fold in folds:
            fits = {layer: probed[LayerJob(fold, layer)][0] for layer in settings.layers}
            grades = {layer: probed[LayerJob(fold, layer)][1] for layer in settings.layers}
            outcomes.append(FoldOutcome(fits, grades, choose_layers(targets, fits), baselines={}))

        jobs = [
            BaselineJob(fold, name, outcome.fits, outcome.layers, texts.get(name))
            for fold, outcome in enumerate(outcomes)
            for name in baselines
        ]
        for job, graded in zip(jobs, each(work.baseline, jobs, "Fitting baselines"), strict=True):
            outcomes[job.fold].baselines[job.baseline] = graded

        reading_jobs = {}
        for fold, outcome in enumerate(outcomes):
            tested = study.split[fold].test
            runs = {n: timeline.runs[n] for n in wanted if timeline.runs[n].task_id in tested}
            reading_jobs[f"fold {fold}"] = ReadingJob(fold, outcome.fits, outcome.layers, runs)
        readings = map_jobs(
            work.read,
            reading_jobs,
            description="Scoring runs",
            workers=workers.pool,
            progress=progress,
        ).values()

    examples = {number: run for reading in readings for number, run in reading.examples.items()}
    tables = Tables(targets, outcomes, variance_factor(study.split))
    sizes = (len(timeline.runs), len(timeline.tasks), int(timeline.n_rows.sum()))
    return HorizonResult(
        settings=settings,
        source=Source(store.model, store.model_fingerprint, store.stride, *sizes),
        split=study.split,
        scores=tables.scores(),
        reliability=tables.reliability(),
        step_scores=pd.concat([reading.step_scores for reading in readings], ignore_index=True),
        examples=[examples[run] for run in wanted],
        fold_probes=[reading.probes for reading in readings],
    )
