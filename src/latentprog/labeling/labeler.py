"""Labelling runs: each distinct tree of a task is evaluated once."""

import dataclasses
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from latentprog._files import PathLike
from latentprog._jobs import map_jobs
from latentprog.labeling.cache import Cache, key_of, task_key
from latentprog.labeling.environments import EnvironmentChoice, open_workspace
from latentprog.labeling.evaluation import Evaluation, judge, observe
from latentprog.labeling.patches import apply_patch
from latentprog.labeling.tasks import Task, tasks_of
from latentprog.labeling.workspace import Workspace, WorkspaceError
from latentprog.trajectories import E0_STEP, ProgramVersion, Trajectory, TrajectoryDataset


class Labeler:
    """Evaluates program versions in sandboxes, from any number of threads. Use it in `with`."""

    def __init__(
        self, *, cache: PathLike | None = None, environment: EnvironmentChoice = "bubblewrap"
    ) -> None:
        self._exits = ExitStack()
        folder = cache or self._exits.enter_context(tempfile.TemporaryDirectory())
        self._cache = Cache(folder, Evaluation)
        self._environment = environment
        self._unsettled: dict[str, Evaluation] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._task_keys: dict[int, tuple[Task, str]] = {}
        self._idle: list[Workspace] = []
        self._pool_lock = threading.Lock()
        self.versions = 0
        self.evaluated = 0

    def evaluate(self, task: Task, patch: str = "") -> Evaluation:
        """Evaluate e0 with a git diff applied to it."""
        try:
            version = self._observed(task, patch)
            return judge(
                task, version, version if version.tests and not patch else self._observed(task, "")
            )
        except WorkspaceError as error:
            return Evaluation(error=str(error))

    def _observed(self, task: Task, patch: str) -> Evaluation:
        key = key_of(self._task_key(task), "patch", patch)
        with self._locks.setdefault(key, threading.Lock()):
            if found := self._unsettled.get(key) or self._cache.get(key):
                return found
            with self._workspace(task) as workspace:
                evaluation = observe(workspace, apply_patch(workspace, patch))
            if evaluation.tests or (patch and self._observed(task, "").tests):
                self._cache.put(key, evaluation)
            else:
                self._unsettled[key] = evaluation
            return evaluation

    def _task_key(self, task: Task) -> str:
        if id(task) not in self._task_keys:
            self._task_keys[id(task)] = task, task_key(task, self._environment)
        return self._task_keys[id(task)][1]

    @contextmanager
    def _workspace(self, task: Task) -> Iterator[Workspace]:
        with self._pool_lock:
            self._idle.sort(key=lambda workspace: workspace.task is task)
            workspace = self._idle.pop() if self._idle else None
        if workspace and workspace.task is task:
            workspace.reset()
        else:
            if workspace:
                workspace.cleanup()
            workspace = open_workspace(task, self._environment)
        yield workspace
        with self._pool_lock:
            self._idle.append(workspace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._idle:
            self._idle.pop().cleanup()
        self._exits.close()


def label_runs(
    runs: Iterable[Trajectory],
    tasks: Iterable[Task],
    *,
    cache: PathLike | None = None,
    environment: EnvironmentChoice = "bubblewrap",
    workers: int = 1,
    progress: bool = True,
) -> TrajectoryDataset:
    """Evaluate every version of some runs."""
    runs = TrajectoryDataset(runs)
    task_of = tasks_of(runs, tasks)
    jobs = {
        key_of(run.task_id, version.patch or ""): (task_of[run.id], version.patch or "")
        for run in sorted(runs, key=lambda run: run.task_id or "")
        for version in run.versions
    }
    with Labeler(cache=cache, environment=environment) as labeler:
        found = map_jobs(
            lambda job: labeler.evaluate(*job),
            jobs,
            description="Labelling",
            workers=workers,
            progress=progress,
        )

    def labelled(run: Trajectory, version: ProgramVersion) -> ProgramVersion:
        if version.patch is None and version.step != E0_STEP:
            return version
        result = found[key_of(run.task_id, version.patch or "")]
        return dataclasses.replace(
            version, well_formed=result.well_formed, tests=result.tests, error=result.error
        )

    return TrajectoryDataset(
        run.replace(versions=[labelled(run, v) for v in run.versions]) for run in runs
    )
