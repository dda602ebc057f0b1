"""Recording a data set: find what is left to do, check all of it, then work task by task."""

import hashlib
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import torch
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from latentprog._jobs import map_jobs
from latentprog.recording.forward import Forward
from latentprog.recording.planning import Plan
from latentprog.recording.prefixes import read_contexts
from latentprog.recording.run_files import DamagedFileError, remove_abandoned_writes
from latentprog.recording.store import ActivationStore
from latentprog.trajectories import Trajectory

TooLong = Literal["error", "truncate", "skip"]

INDEX_BYTES_PER_ROW = 48  # its step, its position and its piece of text


def unrecorded(
    store: ActivationStore, runs: Iterable[Trajectory], too_long: TooLong
) -> list[Trajectory]:
    """The runs that a store lacks or holds damaged. Those that it holds must match."""
    missing, held = [], []
    for run in runs:
        if run.id not in store:
            missing.append(run)
            continue
        try:
            info = store.verify(run.id)
        except DamagedFileError as error:
            warnings.warn(f"{error.path} is damaged, so it is recorded again.", stacklevel=2)
            error.path.unlink(missing_ok=True)
            missing.append(run)
            continue
        if info.cut_at and too_long != "truncate":
            raise ValueError(
                f"The store at {store.path} holds run {run.id!r} truncated to {info.cut_at} "
                'tokens. Pass too_long="truncate" again, or use another folder.'
            )
        held.append(run)
    store.check_matches(held)
    return missing


def refuse_too_long(plans: Iterable[Plan], limit: int | None) -> None:
    if ids := [plan.info.run_id for plan in plans if plan.info.cut_at]:
        raise ValueError(
            f"{len(ids)} of the runs are longer than the context of {limit} tokens: {ids[:10]}. "
            'Nothing was recorded. Pass too_long="truncate" to keep the rows that fit, or '
            'too_long="skip" to leave these runs out.'
        )


def state_needs(store: ActivationStore, plans: Sequence[Plan], progress: bool) -> None:
    """Say what is about to be recorded, and refuse if the disk cannot hold it."""
    n_rows = sum(len(plan.texts) for plan in plans)
    needed = n_rows * (len(store.layers) * store.width * store.dtype.itemsize + INDEX_BYTES_PER_ROW)
    free = shutil.disk_usage(store.path).free
    size = partial(tqdm.format_sizeof, suffix="B")
    space = f"{size(needed)} of disk space at {store.path}, where {size(free)} is free"
    if needed > free:
        raise OSError(f"Recording needs {space}. Use another disk, fewer layers or more stride.")
    if progress and plans:
        sources = Counter(plan.info.rendering for plan in plans)
        n_cut = sum(bool(plan.info.cut_at) for plan in plans)
        print(
            f"Recording {len(plans):,} runs ({n_cut:,} truncated; token ids: "
            f"{', '.join(f'{n:,} {source}' for source, n in sources.items())}): {n_rows:,} rows "
            f"× {len(store.layers)} layers in {store.settings.dtype}. This needs {space}.",
            file=sys.stderr,
        )


def record_tasks(
    forward: Forward, store: ActivationStore, tasks: Mapping[str, list[Plan]], progress: bool
) -> None:
    """Record every task. Processes that are given the same tasks divide them between them."""
    remove_abandoned_writes(store.path / "rows")
    work = partial(_record_task, forward, store)
    jobs = {name: (name, plans) for name, plans in tasks.items()}
    done = map_jobs(partial(work, wait=False), jobs, description="Recording", progress=progress)
    # Another process held these. It has finished them, or will, or was killed.
    taken = {name: job for name, job in jobs.items() if not done[name]}
    map_jobs(partial(work, wait=True), taken, description="Waiting for others", progress=progress)


def _record_task(
    forward: Forward, store: ActivationStore, task: tuple[str, list[Plan]], wait: bool
) -> bool:
    name, plans = task
    lock = store.path / "locks" / hashlib.sha256(name.encode()).hexdigest()[:16]
    with suppress(Timeout), FileLock(lock, blocking=wait):
        _record_runs(forward, store, [plan for plan in plans if plan.info.run_id not in store])
        return True
    return False


def _record_runs(forward: Forward, store: ActivationStore, plans: Sequence[Plan]) -> None:
    """Read the runs together, and write each one the moment that its last row is known."""
    contexts = [plan.contexts() for plan in plans]
    owners = [run for run, own in enumerate(contexts) for _ in own]
    parts: list[dict[int, torch.Tensor]] = [{} for _ in plans]

    def write(plan: Plan, rows: torch.Tensor) -> None:
        layers = dict(zip(forward.layers, rows, strict=True))
        store.write(plan.info, layers, plan.row_steps, plan.row_positions, plan.texts)

    for plan in plans:
        if not plan.texts:
            write(plan, torch.empty(len(forward.layers), 0, store.width, dtype=store.dtype))
    for index, rows in read_contexts(forward, [context for own in contexts for context in own]):
        run = owners[index]
        parts[run][index] = rows
        if len(parts[run]) == len(contexts[run]):
            write(plans[run], torch.cat([parts[run].pop(i) for i in sorted(parts[run])], dim=1))
