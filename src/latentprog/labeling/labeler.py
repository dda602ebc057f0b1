"""Labelling runs: each distinct tree of a task is evaluated once."""

import dataclasses
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from latentprog._files import PathLike
from latentprog._jobs import map_jobs
from latentprog.labeling.cache import Cache, key_of
from latentprog.labeling.environments import EnvironmentChoice
from latentprog.labeling.evaluation import Evaluation, judge, observe
from latentprog.labeling.patches import apply_patch, tree_id
from latentprog.labeling.pool import WorkspacePool
from latentprog.labeling.tasks import Task, tasks_of
from latentprog.labeling.workspace import WorkspaceError
from latentprog.trajectories import E0_STEP, ProgramVersion, Trajectory, TrajectoryDataset

# Each worker may use a task's whole memory limit, so more is for the user to choose.
DEFAULT_WORKERS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class Savings:
    """How many versions were labelled, and for how many of them the tests had to run."""

    versions: int
    evaluations: int

    @property
    def share(self) -> float:
        """The share of test runs that equal trees and the cache made needless."""
        return 1 - self.evaluations / self.versions if self.versions else 0.0

    def __str__(self) -> str:
        return f"{self.versions:,} versions, {self.evaluations:,} test runs: {self.share:.0%} saved"


class Labeler:
    """Evaluates program versions in sandboxes, from any number of threads. Use it in `with`.

    Args:
        cache: A folder that keeps each result as soon as it is known.
        environment: See `open_workspace`.

    Attributes:
        savings: What the latest call of `label` saved.
    """

    def __init__(
        self, *, cache: PathLike | None = None, environment: EnvironmentChoice = "bubblewrap"
    ) -> None:
        self._exits = ExitStack()
        self._folder = Path(cache or self._exits.enter_context(tempfile.TemporaryDirectory()))
        self._pool = WorkspacePool(environment)
        self._exits.callback(self._pool.close)
        self._trees = Cache(self._folder, "patches", str)
        self._settled = Cache(self._folder, "trees", Evaluation)
        # What may be the set-up's fault is not stored, so that the next labeler tries again.
        self._doubtful: dict[str, Evaluation] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._evaluated: list[str] = []
        self.savings = Savings(0, 0)

    def evaluate(self, task: Task, patch: str = "") -> Evaluation:
        """Evaluate the task's e0 with a git diff applied to it."""
        try:
            e0 = self._observe(task, "", None)
            if objection := _objection(task, e0):
                return Evaluation(error=objection, output=e0.output)
            return judge(task, self._observe(task, patch, e0) if patch.strip() else e0, e0)
        except WorkspaceError as error:
            return Evaluation(error=str(error))

    def label(
        self,
        runs: Iterable[Trajectory],
        tasks: Iterable[Task],
        *,
        workers: int = DEFAULT_WORKERS,
        progress: bool = True,
    ) -> TrajectoryDataset:
        """Evaluate every version of some runs. See `label_runs`."""
        runs = TrajectoryDataset(runs)
        task_of = tasks_of(runs, tasks)
        versions = {run.id: _versions(run) for run in runs}
        # A task's jobs lie together, so that workspaces are used again.
        jobs = {
            _job_name(run, version): (task_of[run.id], version.patch)
            for rollouts in runs.by_task().values()
            for run in rollouts
            for version in versions[run.id]
            if version.patch is not None
        }
        before = len(self._evaluated)
        found: dict[str, Evaluation] = {}
        # Every version is read against its e0, so workers would otherwise wait for it.
        for description, edited in (("Testing e0", False), ("Testing versions", True)):
            batch = {name: job for name, job in jobs.items() if bool(job[1]) == edited}
            found |= map_jobs(
                lambda job: _compact(self.evaluate(*job)),
                batch,
                description=description,
                workers=workers,
                progress=progress,
            )
        count = sum(version.patch is not None for made in versions.values() for version in made)
        self.savings = Savings(count, len(self._evaluated) - before)
        if progress:
            print(self.savings, file=sys.stderr)
        _warn_of_unknowns(found)
        return TrajectoryDataset(
            run.replace(versions=[_labelled(run, version, found) for version in versions[run.id]])
            for run in runs
        )

    def _observe(self, task: Task, patch: str, e0: Evaluation | None) -> Evaluation:
        """What a patch's tree does, from the cache if any patch has led to that tree before."""
        task_key = self._pool.key(task)
        patch_key = key_of(task_key, "patch", patch)
        with self._lock(patch_key):
            if (tree := self._trees.get(patch_key)) and (known := self._known(tree)):
                return known
            with self._pool.borrow(task) as workspace:
                changes = apply_patch(workspace, patch)
                tree = key_of(task_key, "tree", tree_id(changes))
                self._trees.put(patch_key, tree)
                with self._lock(tree):
                    if known := self._known(tree):
                        return known
                    evaluation = observe(workspace, changes)
                    self._evaluated.append(tree)
                    e0 = e0 or evaluation
                    if (evaluation.tests or e0.tests) and not _objection(task, e0):
                        self._settled.put(tree, evaluation)
                    else:
                        self._doubtful[tree] = evaluation
                    return evaluation

    def _known(self, tree: str) -> Evaluation | None:
        return self._doubtful.get(tree) or self._settled.get(tree)

    def _lock(self, key: str) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def __repr__(self) -> str:
        return f"Labeler(cache={str(self._folder)!r}, evaluations={len(self._evaluated)})"


def label_runs(
    runs: Iterable[Trajectory],
    tasks: Iterable[Task],
    *,
    cache: PathLike | None = None,
    environment: EnvironmentChoice = "bubblewrap",
    workers: int = DEFAULT_WORKERS,
    progress: bool = True,
) -> TrajectoryDataset:
    """Parse and test every program version of some runs, in a sandbox.

    Args:
        runs: Their versions need only `step` and `patch`. One without a patch is left as it is.
        tasks: They include the task of each run.
        cache: A folder that keeps each result as soon as it is known, so that the job resumes.
        environment: See `open_workspace`.
        workers: How many trees are evaluated at once.
        progress: Show progress, and the share of test runs that was saved.

    Returns:
        The runs with their labels. A version that could not be evaluated has unknown labels, and
        the reason as its `error`.
    """
    with Labeler(cache=cache, environment=environment) as labeler:
        return labeler.label(runs, tasks, workers=workers, progress=progress)


def _objection(task: Task, e0: Evaluation) -> str | None:
    return task.report.objection(e0.tests, task.deciding_tests) if e0.tests else None


def _versions(run: Trajectory) -> list[ProgramVersion]:
    """A run's versions, from an e0 with an empty patch."""
    versions = list(run.versions)
    if not versions and run.n_steps:
        raise ValueError(
            f"Run {run.id!r} holds no program versions. Get them from its commands with "
            "`replay_runs`, or from recorded diffs with `with_diffs`."
        )
    e0 = versions.pop(0) if versions and versions[0].step == E0_STEP else ProgramVersion(E0_STEP)
    if e0.patch:
        raise ValueError(f"e0 of run {run.id!r} has a patch. Put that change in the task's source.")
    return [dataclasses.replace(e0, patch=""), *versions]


def _job_name(run: Trajectory, version: ProgramVersion) -> str:
    return f"{run.task_id} at {f'patch {key_of(version.patch)[:16]}' if version.patch else 'e0'}"


def _compact(evaluation: Evaluation) -> Evaluation:
    """Drop the log, and share the tests' names between what may be 100,000 versions."""
    tests = evaluation.tests
    if tests:
        passed, failed = (tuple(map(sys.intern, names)) for names in (tests.passed, tests.failed))
        tests = dataclasses.replace(tests, passed=passed, failed=failed)
    return dataclasses.replace(evaluation, tests=tests, output="")


def _labelled(
    run: Trajectory, version: ProgramVersion, found: dict[str, Evaluation]
) -> ProgramVersion:
    if version.patch is None:
        return version
    result = found[_job_name(run, version)]
    return dataclasses.replace(
        version, well_formed=result.well_formed, tests=result.tests, error=result.error
    )


def _warn_of_unknowns(found: dict[str, Evaluation]) -> None:
    if errors := [f"{name}: {result.error}" for name, result in found.items() if result.error]:
        warnings.warn(
            f"{len(errors)} of {len(found)} distinct versions have unknown test results; see each "
            f"version's `error`. The first is {errors[0]}",
            stacklevel=4,
        )
