"""Labelling runs: finding their distinct versions, and giving each run its results."""

import dataclasses
import logging
import os
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from latentprog._arguments import as_int
from latentprog._files import PathLike, as_path
from latentprog.cluster import RayCluster, Shard
from latentprog.labeling.cache import key_of
from latentprog.labeling.environments import EnvironmentChoice
from latentprog.labeling.evaluation import Evaluation
from latentprog.labeling.evaluator import Evaluator
from latentprog.labeling.stage import LabelingStage
from latentprog.labeling.tasks import Task, tasks_of
from latentprog.trajectories import E0_STEP, ProgramVersion, Trajectory, TrajectoryDataset
from latentprog.trajectories.properties import TOUCHES_ORACLE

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
        self._evaluator = Evaluator(as_path(cache) if cache else None, environment)
        self.savings = Savings(0, 0)

    def evaluate(self, task: Task, patch: str = "") -> Evaluation:
        """Evaluate the task's e0 with a git diff applied to it."""
        self._evaluator.pool.look_again()
        return self._evaluator.evaluate(task, patch)[0]

    def label(
        self,
        runs: Iterable[Trajectory],
        tasks: Iterable[Task],
        *,
        workers: int = DEFAULT_WORKERS,
        cluster: RayCluster | None = None,
        shard: Shard | None = None,
        progress: bool = True,
    ) -> TrajectoryDataset:
        """Evaluate every version of some runs. See `label_runs`."""
        runs = TrajectoryDataset(runs).for_shard(shard)
        task_of = tasks_of(runs, tasks)
        self._evaluator.pool.look_again()
        versions = {run.id: _versions(run) for run in runs}
        # A task's jobs lie together, so that workspaces are used again.
        jobs = {
            _job_name(run, version): (task_id, version.patch)
            for task_id, rollouts in runs.by_task().items()
            for run in rollouts
            for version in versions[run.id]
            if version.patch is not None
        }
        by_id = {task.id: task for task in task_of.values()}
        stage = LabelingStage(self._evaluator, by_id, is_copy=cluster is not None)
        verdicts = stage.run(jobs, as_int("workers", workers, 1), cluster, progress)
        count = sum(version.patch is not None for made in versions.values() for version in made)
        self.savings = Savings(count, sum(verdict.test_runs for verdict in verdicts.values()))
        if progress:
            print(self.savings, file=sys.stderr)
        found = {name: verdict.evaluation for name, verdict in verdicts.items()}
        _warn_of_unknowns(found)
        labelled = [
            run._relabelled([_labelled(run, version, found) for version in versions[run.id]])
            for run in runs
        ]
        _warn_of_solved_tasks(labelled)
        return TrajectoryDataset(labelled, shard=runs.shard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._evaluator.close()

    def __repr__(self) -> str:
        cache = self._evaluator.cache
        return f"Labeler(cache={cache and str(cache)!r})"


def label_runs(
    runs: Iterable[Trajectory],
    tasks: Iterable[Task],
    *,
    cache: PathLike | None = None,
    environment: EnvironmentChoice = "bubblewrap",
    workers: int = DEFAULT_WORKERS,
    cluster: RayCluster | None = None,
    shard: Shard | None = None,
    progress: bool = True,
) -> TrajectoryDataset:
    """Parse and test every program version of some runs, in a sandbox.

    Args:
        runs: Their versions need only `step` and `patch`. One without a patch is left as it is.
        tasks: They include the task of each run.
        cache: A folder that keeps each result as soon as it is known, so that the job resumes.
        environment: See `open_workspace`.
        workers: How many trees are evaluated at once, here or by each worker of a cluster.
        cluster: Evaluate on Ray's workers. A task's versions go to one of them.
        shard: Label, and return, only the runs of the tasks that fall to `(index, count)`.
        progress: Show progress, and the share of test runs that was saved.

    Returns:
        The runs with their labels. A version that could not be evaluated has unknown labels, and
        the reason as its `error`.
    """
    with Labeler(cache=cache, environment=environment) as labeler:
        return labeler.label(
            runs, tasks, workers=workers, cluster=cluster, shard=shard, progress=progress
        )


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


def _labelled(
    run: Trajectory, version: ProgramVersion, found: dict[str, Evaluation]
) -> ProgramVersion:
    if version.patch is None:
        return version
    result = found[_job_name(run, version)]
    return dataclasses.replace(
        version,
        well_formed=result.well_formed,
        tests=result.tests,
        error=result.error,
        properties=version.properties | {TOUCHES_ORACLE: result.touches_oracle},
    )


def _warn_of_unknowns(found: dict[str, Evaluation]) -> None:
    if errors := [f"{name}: {result.error}" for name, result in found.items() if result.error]:
        warnings.warn(
            f"{len(errors)} of {len(found)} distinct versions have unknown test results; see each "
            f"version's `error`. The first is {errors[0]}",
            stacklevel=4,
        )


def _warn_of_solved_tasks(runs: list[Trajectory]) -> None:
    solved = {str(run.task_id) for run in runs if run.initial_label("full_correctness") == 1}
    if solved:
        logging.getLogger("latentprog").warning(
            f"The tests of {sorted(solved)[:5]} pass before any edit ({len(solved)} in all), so "
            "doing nothing counts as fully correct. If such a task has a fault, add a test that "
            "shows it."
        )
