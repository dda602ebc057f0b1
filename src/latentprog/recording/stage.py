"""A recording: find what is left to do, check all of it, then record task by task."""

import dataclasses
import logging
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from filelock import FileLock
from tqdm.auto import tqdm

from latentprog._provenance import as_stored
from latentprog._sites import Site
from latentprog.cluster import RayCluster
from latentprog.cluster.jobs import Failures, map_jobs, released
from latentprog.cluster.stage import Stage, Workers
from latentprog.recording.checks import check_vocabulary, dtype_name
from latentprog.recording.contexts import Context, Found
from latentprog.recording.forward import ChunkSize, Forward
from latentprog.recording.handle import ModelHandle
from latentprog.recording.origin import N_TOKENS, Origin, disagreement
from latentprog.recording.planning import Planner
from latentprog.recording.plans import Plan, RowRule
from latentprog.recording.prefixes import read_contexts
from latentprog.recording.run_files import DamagedFileError, RunInfo
from latentprog.recording.settings import SETTINGS_FILE, StoreSettings
from latentprog.recording.store import ActivationStore
from latentprog.recording.vllm import ServerReader
from latentprog.trajectories import Trajectory, TrajectoryDataset

TooLong = Literal["error", "truncate", "skip"]

INDEX_BYTES_PER_ROW = 57  # its step, position and kind, and its piece of text
LONG_RUN_REMEDY = (
    'Pass too_long="truncate" to keep the rows that fit, or too_long="skip" to leave such runs out.'
)


@dataclass
class RecordingStage(Stage):
    """A model, the rule that picks its rows, and the folder of their store."""

    handle: ModelHandle
    layers: Sequence[int]
    site: Site
    chunk_size: ChunkSize
    planner: Planner
    rule: RowRule
    path: Path
    server: ServerReader | None = None

    def run(
        self,
        runs: TrajectoryDataset,
        too_long: TooLong,
        cluster: RayCluster | None,
        progress: bool,
    ) -> ActivationStore:
        """See `ActivationRecorder.record`."""
        task_of = {run.id: run.task_id or run.id for run in runs}
        with (
            Failures() as failures,
            self.on_workers(
                cluster,
                most=len(set(task_of.values())),
                threads=self.server.server.in_flight if self.server else 1,
                uses_gpu=True,
                writes=[self.path / "rows"],
                progress=progress,
            ) as workers,
        ):
            settings, origin = workers.ask(self.describe)
            origin = origin.model_copy(update={"date": datetime.now()})
            todo = list(runs)
            if (self.path / SETTINGS_FILE).exists():
                store = ActivationStore.open(self.path)
                if store.settings.options is None and len(store):
                    raise ValueError(f"{store.path} holds rows made elsewhere. Use another folder.")
                store.settings.check_agrees(settings, store.path)
                todo = self._unrecorded(workers, store, runs, too_long)
                origin = self._continued(workers, store, runs, origin)
                if not todo:
                    return store

            # Someone is there to mend a local call at once. A job in a queue should do what it can.
            later = failures if cluster or runs.shard else None
            render = partial(workers.map, self.plan, groups=task_of, failures=later)
            plans = render({run.id: (run, origin.date) for run in todo}, "Rendering")
            long = [plan.info for plan in plans.values() if plan.info.cut_at]
            if long and too_long == "error":
                ids, limit = [info.run_id for info in long], self.rule.max_tokens
                problem = f"longer than the context of {limit} tokens"
                if later is None:
                    raise ValueError(
                        f"{len(ids)} of the runs are {problem}: {ids[:10]}. Nothing was recorded. "
                        + LONG_RUN_REMEDY
                    )
                errors = {i: ValueError(f"Run {i!r} is {problem}. {LONG_RUN_REMEDY}") for i in ids}
                later.add(errors, f"{len(ids)} runs are too long.")

            store = ActivationStore.create(self.path, exist_ok=True, **settings.known())
            if (date := self._settled(store, origin).date) != origin.date and self.planner.is_dated:
                # Another shard has started the store meanwhile.
                plans = render(
                    {run.id: (run, date) for run in todo if run.id in plans}, "Rendering"
                )
            for info in long if too_long != "truncate" else ():
                del plans[info.run_id]
                if too_long == "skip":
                    store.skip(info)
            _state_needs(store, list(plans.values()), progress)
            tasks: dict[str, list[Plan]] = {}
            for run_id, plan in plans.items():
                # A server shares prefixes by itself, and wants many requests at once.
                tasks.setdefault(run_id if self.server else task_of[run_id], []).append(plan)
            workers.map(self.record, tasks, "Recording", claims=store.path / "locks")
            return store

    def _unrecorded(
        self,
        workers: Workers,
        store: ActivationStore,
        runs: TrajectoryDataset,
        too_long: TooLong,
    ) -> list[Trajectory]:
        """The runs that a store lacks or holds damaged. Those that it holds must match."""
        held = {run.id: run.id for run in runs if run.id in store}
        found = workers.map(self.verify, held, "Verifying")
        for run_id, info in found.items():
            if isinstance(info, Path):
                warnings.warn(f"{info} is damaged, so it is recorded again.", stacklevel=4)
                info.unlink(missing_ok=True)
                del held[run_id]
            elif info.cut_at and too_long != "truncate":
                raise ValueError(
                    f"The store at {store.path} holds run {run_id!r} truncated to {info.cut_at} "
                    'tokens. Pass too_long="truncate" again, or use another folder.'
                )
        store.check_matches(runs[run_id] for run_id in held)
        return [run for run in runs if run.id not in held]

    def _continued(
        self, workers: Workers, store: ActivationStore, runs: TrajectoryDataset, origin: Origin
    ) -> Origin:
        """Refuse a model that did not make the stored rows. The result has the store's date."""
        stored = Origin.load(self.path)
        if stored:
            origin.check_continues(stored, self._refusal)
            origin = origin.model_copy(update={"date": stored.date})
            if not (stored.hooks or origin.hooks):
                return origin
        elif len(store):
            started = datetime.fromtimestamp((self.path / SETTINGS_FILE).stat().st_mtime)
            origin = origin.model_copy(update={"date": started})
        else:
            return origin
        # Hooks may act on any token, and release 0.2 kept no origin, so a run is recorded again.
        held = (run for run in runs if run.id in store and (run.messages or run.tokens))
        positions = {run.id: store.positions(run.id) for run in islice(held, 20)}
        ends = {run_id: own.max() for run_id, own in positions.items() if len(own)}
        if ends:
            run_id = min(ends, key=ends.__getitem__)
            job = {run_id: (runs[run_id], origin.date)}
            if share := workers.map(self.record_again, job, "Comparing")[run_id]:
                raise ValueError(
                    f"{self._refusal}: the rows of run {run_id!r} now come out {share:.1%} "
                    "different, as other weights, hooks or another date in the chat template make "
                    "them. Use the same model to resume, or another folder."
                )
            with suppress(OSError):  # A finished store may be read-only.
                self._settled(store, origin, is_shown=True)
        elif stored is None:
            doubt = (
                f"The store at {self.path} does not say what computed its rows, and none of its "
                "runs was given, so only a sample of the weights can be compared. Pass one too."
            )
            if origin.hooks:
                raise ValueError(doubt)
            logging.getLogger("latentprog").warning(doubt)
        return origin

    def _settled(self, store: ActivationStore, origin: Origin, is_shown: bool = False) -> Origin:
        """The store's origin. Ours becomes it if there are no rows, or it `is_shown` to fit."""
        with FileLock(self.path / "locks" / "settings"):
            if stored := Origin.load(self.path):
                origin.check_continues(stored, self._refusal)
            elif is_shown or not len(store):
                origin.save(self.path)
        return stored or origin

    @property
    def _refusal(self) -> str:
        return f"The store at {self.path} came from another computation"

    def start(self) -> None:
        has_weights = self.server is None or self.server.server.check
        stream = self.handle.stream if has_weights else self.handle.outline
        self._forward = Forward(stream, self.layers, self.chunk_size, self.site, self.rule.logprobs)
        passes: list[torch.Tensor] = []

        def states(ids: np.ndarray) -> torch.Tensor:
            if has_weights:
                passes.append(self._forward.states(ids))
            else:
                passes.append(next(self._read([Context(ids[0], np.arange(ids.size))]))[1].rows)
            return passes[0]

        self._origin = Origin.of(stream, self.planner.codec.tokenizer, states, has_weights)
        sample = passes[0]  # The stream's dtype need not be that of the weights.
        options: dict[str, Any] = dataclasses.asdict(self.rule) | {
            "chat_template": self.planner.template_hash,
            "rope": getattr(stream.config, "rope_parameters", None),
        }
        self._settings = StoreSettings(
            model=stream.name,
            revision=self.handle.revision,
            model_fingerprint=self._origin.model_fingerprint or None,
            tokenizer=self.planner.codec.tokenizer.name_or_path or None,
            vocabulary_hash=self.planner.vocabulary_hash,
            layers=tuple(self.layers),
            site=self.site,
            width=sample.shape[-1],
            dtype=None if self.server else dtype_name(sample.dtype),  # Its first rows will tell.
            stride=options.pop("stride"),
            options=as_stored(options),
        )

    def describe(self, _: None) -> tuple[StoreSettings, Origin]:
        return self._settings, self._origin

    def record_again(self, job: tuple[Trajectory, datetime | None]) -> float:
        """By what share a stored run's rows come out differently now, beyond rounding."""
        plan, store = self.plan(job), ActivationStore.open(self.path)
        run_id = plan.info.run_id
        if not np.array_equal(plan.row_positions, store.positions(run_id)):
            return 1.0
        parts = dict(self._read(plan.contexts()))
        again = plan.rows([parts[index] for index in sorted(parts)]).to(store.dtype)
        stored = torch.stack([store.rows(run_id, layer) for layer in self.layers])
        return disagreement(stored, again, self._origin.is_half)

    def verify(self, run_id: str) -> RunInfo | Path:
        """How a stored run was recorded, or the path of its file if that is damaged."""
        try:
            return self._store.verify(run_id)
        except DamagedFileError as error:
            return error.path

    def plan(self, job: tuple[Trajectory, datetime | None]) -> Plan:
        run, date = job
        plan = self.planner.plan(run, self.rule, date)
        for step in plan.steps:
            check_vocabulary(step.added, self._forward.stream.config, f"Run {run.id!r}")
        return plan

    def record(self, plans: Sequence[Plan]) -> None:
        """Record those of a task's runs that the store lacks."""
        if len(plans) == 1:
            self._record_alone(plans[0])
            return
        try:
            self._record_together(plans, self._forward)
            return
        except (ValueError, torch.OutOfMemoryError) as error:
            released(error)
        # One run that overflows or does not fit must not cost the task's others.
        alone = {plan.info.run_id: plan for plan in plans}
        map_jobs(self._record_alone, alone, description="The task's runs", progress=False)

    def _record_alone(self, plan: Plan) -> None:
        """Record one run, in ever smaller chunks for as long as memory runs out."""
        forward = self._forward
        while True:
            try:
                return self._record_together([plan], forward)
            except torch.OutOfMemoryError as error:
                if (smaller := forward.smaller()) is None:
                    raise
                released(error)
            forward = smaller

    @cached_property
    def _no_rows(self) -> torch.Tensor:
        store, first = self._store, np.arange(N_TOKENS)
        if store.settings.dtype is None:  # Only a server's answer tells it.
            return next(self._read([Context(first, first)]))[1].rows[:, :0]
        return torch.empty(len(self.layers), 0, store.width, dtype=store.dtype)

    def _read(
        self, contexts: Sequence[Context], forward: Forward | None = None
    ) -> Iterator[tuple[int, Found]]:
        if self.server:
            return self.server.read(contexts)
        return read_contexts(forward or self._forward, contexts)

    @cached_property
    def _store(self) -> ActivationStore:
        store = ActivationStore.open(self.path)
        store.settings.check_agrees(self._settings, self.path)  # nodes may differ
        if stored := Origin.load(self.path):
            self._origin.check_continues(stored, self._refusal)
        return store

    def _record_together(self, plans: Sequence[Plan], forward: Forward) -> None:
        """Read the runs together, and write each one the moment that its last row is known."""
        store = self._store
        plans = [plan for plan in plans if plan.info.run_id not in store]
        contexts = [plan.contexts() for plan in plans]
        owners = [run for run, own in enumerate(contexts) for _ in own]
        parts: list[dict[int, Found]] = [{} for _ in plans]

        def write(plan: Plan, found: Sequence[Found]) -> None:
            rows = plan.rows(found) if found else self._no_rows
            rows = rows.to(self._no_rows.dtype) if self.rule.pool else rows
            layers = dict(zip(self.layers, rows, strict=True))
            store.write(plan.info, layers, plan.row_steps, plan.row_positions, plan.details(found))

        for plan, own in zip(plans, contexts, strict=True):
            if not own:
                write(plan, [])
        for index, found in self._read([c for own in contexts for c in own], forward):
            run = owners[index]
            parts[run][index] = found
            if len(parts[run]) == len(contexts[run]):
                write(plans[run], [parts[run].pop(i) for i in sorted(parts[run])])


def _state_needs(store: ActivationStore, plans: Sequence[Plan], progress: bool) -> None:
    """Say what is about to be recorded, and refuse if the disk cannot hold it."""
    n_rows = sum(plan.n_rows for plan in plans)
    needed = n_rows * (len(store.layers) * store.width * store.dtype.itemsize + INDEX_BYTES_PER_ROW)
    free = shutil.disk_usage(store.path).free
    size = partial(tqdm.format_sizeof, suffix="B")
    space = f"{size(needed)} of disk space at {store.path}, where {size(free)} is free"
    if needed > free:
        raise OSError(f"Recording needs {space}. Use another disk, fewer layers or more stride.")
    if progress and plans:
        sources = Counter(plan.info.rendering for plan in plans)
        dtype = f" in {store.settings.dtype}" if store.settings.dtype else ""
        n_cut = sum(bool(plan.info.cut_at) for plan in plans)
        print(
            f"Recording {len(plans):,} runs ({n_cut:,} truncated; token ids: "
            f"{', '.join(f'{n:,} {source}' for source, n in sources.items())}): {n_rows:,} rows "
            f"× {len(store.layers)} layers{dtype}. This needs {space}.",
            file=sys.stderr,
        )
