"""Program versions for runs that stored none: from recorded diffs, or by running the commands."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

from latentprog._files import PathLike
from latentprog._jobs import map_jobs
from latentprog.labeling.cache import Cache, key_of
from latentprog.labeling.environments import EnvironmentChoice
from latentprog.labeling.labeler import DEFAULT_WORKERS
from latentprog.labeling.mini import Submitted
from latentprog.labeling.pool import WorkspacePool
from latentprog.labeling.snapshots import Snapshotter
from latentprog.labeling.tasks import Task, tasks_of
from latentprog.labeling.workspace import Workspace, WorkspaceError
from latentprog.trajectories import (
    E0_STEP,
    ProgramVersion,
    ToolCall,
    Trajectory,
    TrajectoryDataset,
)

DIVERGED = "replay_diverged_at"
"""The key in a replayed run's metadata that lists the steps that went otherwise than recorded."""

_READ_ONLY_TOOLS = {"finish", "submit", "think", "view"}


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
    progress: bool = True,
) -> TrajectoryDataset:
    """Get the runs' program versions by running their commands again, in a sandbox.

    A step diverges if a command returns another code than the run recorded, or if it calls a tool
    that is no shell. `run.metadata["replay_diverged_at"]` lists those steps.

    Args:
        runs: Any versions that they hold are replaced.
        tasks: They include the task of each run.
        cache: A folder that keeps each replay, so that the job resumes.
        environment: See `open_workspace`.
        trust_diverged: Keep the versions from the first divergence on. By default they are
            unknown, since the tree may no longer be the one that the agent had.
        workers: How many runs are replayed at once.
        progress: Show progress.

    Returns:
        The runs with their versions, ready for `label_runs`.
    """
    runs = TrajectoryDataset(runs)
    task_of = tasks_of(runs, tasks)
    stored = Cache(cache, "replays", Replay) if cache else None

    def work(run: Trajectory) -> Trajectory:
        if run.n_steps and not run.messages:
            raise ValueError(f"Run {run.id!r} holds no messages, so it has no commands to replay.")
        task, steps = task_of[run.id], [step.tool_calls for step in run.steps]
        key = key_of(pool.key(task), steps)
        replay = stored.get(key) if stored else None
        if replay is None:
            try:
                with pool.borrow(task) as workspace:
                    replay = _replay(workspace, steps)
            except WorkspaceError as error:
                failure = Replay([ProgramVersion(E0_STEP, "")], [(0, str(error))] if steps else [])
                return _replayed(run, failure, trust_diverged=False)
            if stored and all(version.patch is not None for version in replay.versions):
                stored.put(key, replay)
        return _replayed(run, replay, trust_diverged)

    jobs = {run.id: run for rollouts in runs.by_task().values() for run in rollouts}
    with closing(WorkspacePool(environment)) as pool:
        done = map_jobs(work, jobs, description="Replaying", workers=workers, progress=progress)
    if diverged := [run.id for run in done.values() if run.metadata[DIVERGED]]:
        warnings.warn(
            f"{len(diverged)} of {len(runs)} runs diverged from their record, such as "
            f"{diverged[0]!r}. See `run.metadata[{DIVERGED!r}]`.",
            stacklevel=2,
        )
    return TrajectoryDataset(done[run.id] for run in runs)


def _replay(workspace: Workspace, steps: Sequence[Sequence[ToolCall]]) -> Replay:
    snapshots = Snapshotter(workspace)
    divergences: dict[int, str] = {}
    for step, calls in enumerate(steps):
        try:
            for call in calls:
                if difference := _run_again(workspace, call):
                    divergences.setdefault(step, difference)
        except Submitted:
            pass  # The agent did not run the rest of this step's calls either.
        if calls:
            snapshots.record(step)
    return Replay(snapshots.versions, list(divergences.items()))


def _run_again(workspace: Workspace, call: ToolCall) -> str | None:
    """Repeat a call, and say how it differed from the record, if it did."""
    if call.command is None:
        mode = call.arguments.get("command") if isinstance(call.arguments, dict) else None
        if call.name in _READ_ONLY_TOOLS or mode == "view":
            return None
        return f"The tool {call.name!r} is no shell, so its call could not be repeated."
    returned = workspace.execute({"command": call.command})["returncode"]
    if call.returncode is None:
        return None
    # Python reports a signal n as -n, and a shell as 128 + n. -1 stands for a timeout.
    recorded = 128 - call.returncode if call.returncode < -1 else call.returncode
    return None if returned == recorded else f"A command returned {returned}, not {recorded}."


def _replayed(run: Trajectory, replay: Replay, trust_diverged: bool) -> Trajectory:
    versions = replay.versions
    if replay.divergences and not trust_diverged:
        first, how = replay.divergences[0]
        unknown = ProgramVersion(first, error=f"The replay diverged at step {first}. {how}")
        versions = [*(version for version in versions if version.step < first), unknown]
    diverged = [step for step, _ in replay.divergences]
    return run.replace(versions=versions, metadata=run.metadata | {DIVERGED: diverged})
