"""Program versions for runs that stored none: from recorded diffs, or by running the commands."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from latentprog._arguments import as_int
from latentprog._files import PathLike, as_path
from latentprog.cluster import RayCluster, Shard
from latentprog.cluster.stage import Stage
from latentprog.labeling.cache import Cache, key_of
from latentprog.labeling.calls import Repeater, only_reads
from latentprog.labeling.environments import EnvironmentChoice
from latentprog.labeling.labeler import DEFAULT_WORKERS
from latentprog.labeling.mini import Submitted
from latentprog.labeling.pool import WorkspacePool, machine_faults
from latentprog.labeling.shells import Shell, agent_of, shells_of
from latentprog.labeling.snapshots import Snapshotter
from latentprog.labeling.submissions import differences
from latentprog.labeling.tasks import Task, tasks_of
from latentprog.labeling.workspace import WorkspaceError
from latentprog.trajectories import (
    E0_STEP,
    ProgramVersion,
    Step,
    Trajectory,
    TrajectoryDataset,
)

DIVERGED = "replay_diverged_at"
"""The key in a replayed run's metadata that lists the steps that went otherwise than recorded."""

_RULES = 1
"""Raise this whenever the same run could be replayed otherwise, so that no old replay is used."""


@dataclass(frozen=True)
class Replay:
    """The versions that a run's commands made, and how each step that diverged did so."""

    versions: list[ProgramVersion]
    divergences: list[tuple[int, str]]


def with_diffs(run: Trajectory, diffs: Sequence[str | None]) -> Trajectory:
    """Give a run its versions from the cumulative `git diff` after each step (None if unknown)."""
    if isinstance(diffs, str) or len(diffs) != run.n_steps:
        raise ValueError(f"Run {run.id!r} needs a list of {run.n_steps} diffs, one for each step.")
    patches = ["", *diffs]
    edits = [ProgramVersion(step, diff) for step, diff in enumerate(diffs) if diff != patches[step]]
    return run.replace(versions=[ProgramVersion(E0_STEP, ""), *edits])


def replay_runs(
    runs: Iterable[Trajectory],
    tasks: Iterable[Task],
    *,
    cache: PathLike | None = None,
    environment: EnvironmentChoice = "bubblewrap",
    trust_diverged: bool = False,
    workers: int = DEFAULT_WORKERS,
    cluster: RayCluster | None = None,
    shard: Shard | None = None,
    progress: bool = True,
) -> TrajectoryDataset:
    """Get the runs' program versions by making their commands and edits again, in a sandbox.

    A step diverges if a command returns another code than the run recorded, if it fails where the
    recorded output shows no failure, if an edit that the run made cannot be made, or if it calls an
    unknown tool. If the last tree is not that of `run.submission`, the first step that may have
    changed the tree diverges. `run.metadata["replay_diverged_at"]` lists those steps.

    Args:
        runs: Any versions that they hold are replaced.
        tasks: They include the task of each run.
        cache: A folder that keeps each replay, so that the job resumes.
        environment: See `open_workspace`.
        trust_diverged: Keep the versions from the first divergence on. By default they are
            unknown, since the tree may no longer be the one that the agent had.
        workers: How many runs are replayed at once, here or by each worker of a cluster.
        cluster: Replay on Ray's workers. A task's runs go to one of them.
        shard: Replay, and return, only the runs of the tasks that fall to `(index, count)`.
        progress: Show progress.

    Returns:
        The runs with their versions, ready for `label_runs`.
    """
    runs = TrajectoryDataset(runs).for_shard(shard)
    stage = _ReplayStage(tasks_of(runs, tasks), as_path(cache) if cache else None, environment)
    replays = stage.run(runs, as_int("workers", workers, 1), cluster, progress)
    if diverged := [run_id for run_id, (replay, _) in replays.items() if replay.divergences]:
        warnings.warn(
            f"{len(diverged)} of {len(runs)} runs diverged from their record, such as "
            f"{diverged[0]!r}. See `run.metadata[{DIVERGED!r}]`.",
            stacklevel=2,
        )

    def replayed(run: Trajectory) -> Trajectory:
        replay, has_run = replays[run.id]
        return _replayed(run, replay, trust_diverged and has_run)

    return TrajectoryDataset(map(replayed, runs), shard=runs.shard)


@dataclass
class _ReplayStage(Stage):
    task_of: dict[str, Task]
    cache: Path | None
    environment: EnvironmentChoice

    def run(
        self, runs: TrajectoryDataset, threads: int, cluster: RayCluster | None, progress: bool
    ) -> dict[str, tuple[Replay, bool]]:
        by_task = runs.by_task()
        jobs = {run.id: run for rollouts in by_task.values() for run in rollouts}
        groups = {run_id: task.id for run_id, task in self.task_of.items()}
        with self.on_workers(
            cluster, most=len(by_task), threads=threads, writes=[self.cache], progress=progress
        ) as workers:
            return workers.map(self.replay, jobs, "Replaying", groups=groups)

    def start(self) -> None:
        self._pool = WorkspacePool(self.environment)
        self._stored = Cache(self.cache, "replays", Replay) if self.cache else None

    def stop(self) -> None:
        self._pool.close()

    def replay(self, run: Trajectory) -> tuple[Replay, bool]:
        """A run's replay, and whether its commands could be run at all."""
        if run.n_steps and not run.messages:
            raise ValueError(f"Run {run.id!r} holds no messages, so it has no commands to replay.")
        task, steps, submission = self.task_of[run.id], run.steps, run.submission
        if obstacle := _obstacle(run, task):
            return Replay([ProgramVersion(E0_STEP, "")], [(0, obstacle)] if steps else []), False
        agent = agent_of(run)
        shells = shells_of(agent)
        try:
            with machine_faults():
                record = [(step.tool_calls, step.observations) for step in steps]
                key = key_of(self._pool.key(task), record, submission, agent, _RULES)
                if self._stored and (replay := self._stored.get(key)):
                    return replay, True
                replays = []
                for kept in shells:
                    with self._pool.borrow(task) as workspace:
                        shell = Shell(workspace, kept)
                        replays.append(_replay(shell, steps, agent, submission))
                    if not shell.needed_more_than(shells[-1]):
                        break
        except WorkspaceError as error:
            return Replay([ProgramVersion(E0_STEP, "")], [(0, str(error))] if steps else []), False
        replay = _likelier(replays[0], replays[-1])
        if self._stored and all(version.patch is not None for version in replay.versions):
            self._stored.put(key, replay)
        return replay, True


def _obstacle(run: Trajectory, task: Task) -> str | None:
    """Why the run's calls could all succeed, and still not give its trees."""
    if "rewound steps" in run.metadata.get("omitted", ()):
        return "The user undid some steps, whose edits may have stayed in the tree."
    folder = str(run.metadata.get("cwd") or task.workdir)
    if not PurePosixPath(folder).is_relative_to(task.workdir) and any(
        folder in str(call.arguments) for step in run.steps for call in step.tool_calls
    ):
        return f"The run names files in {folder}, so its task needs workdir={folder!r}."
    return None


def _replay(
    shell: Shell, steps: Sequence[Step], agent: str | None, submission: str | None
) -> Replay:
    snapshots, repeater = Snapshotter(shell.workspace), Repeater(shell, agent)
    divergences: dict[int, str] = {}
    acting = [step for step in steps if not all(map(only_reads, step.tool_calls))]
    for step in acting:
        try:
            for call in step.tool_calls:
                if how := repeater.repeat(step, call):
                    divergences.setdefault(step.index, how)
        except Submitted:
            pass  # The agent did not run the rest of this step's calls either.
        snapshots.record(step.index)
    if submission and steps and not divergences and snapshots.versions[-1].patch is not None:
        # mini-swe-agent's model writes the diff itself, of the files that it chooses.
        is_whole = agent != "mini-swe-agent"
        if paths := differences(shell.workspace, snapshots.e0, submission, is_whole):
            divergences[(acting or steps)[0].index] = (
                f"The last tree differs from the submitted diff in {paths[:5]}, and any step from "
                "this one on may be the cause."
            )
    return Replay(snapshots.versions, list(divergences.items()))


def _likelier(one: Replay, other: Replay) -> Replay:
    """The replay that follows the record for longer. Where neither does, what they agree on."""
    ends = [replay.divergences[0][0] if replay.divergences else math.inf for replay in (one, other)]
    if ends[0] != ends[1]:
        return one if ends[0] > ends[1] else other
    made = [{(version.step, version.patch) for version in r.versions} for r in (one, other)]
    first = min((step for step, _ in made[0] ^ made[1]), default=None)
    if first is None or first >= ends[0]:
        return other
    how = "The tree depends on what the agent's shell kept, which the run does not show."
    return Replay(other.versions, [(first, how), *other.divergences])


def _replayed(run: Trajectory, replay: Replay, trust_diverged: bool) -> Trajectory:
    versions = replay.versions
    if replay.divergences and not trust_diverged:
        first, how = replay.divergences[0]
        unknown = ProgramVersion(first, error=f"The replay diverged at step {first}. {how}")
        versions = [*(version for version in versions if version.step < first), unknown]
    diverged = [step for step, _ in replay.divergences]
    return run.replace(versions=versions, metadata=run.metadata | {DIVERGED: diverged})
