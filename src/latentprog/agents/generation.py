"""Generating many runs, each stored as soon as it ends."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from latentprog._arguments import as_int, check_id, check_number, check_type
from latentprog._files import PathLike, as_path
from latentprog.agents.actions import Actions, Shell
from latentprog.agents.local_model import LocalModel
from latentprog.agents.resuming import calls_tools
from latentprog.agents.rollout import StepCallback
from latentprog.agents.stage import GenerationStage
from latentprog.cluster import RayCluster, Shard
from latentprog.cluster.shards import share_of
from latentprog.labeling import EnvironmentChoice, Task
from latentprog.labeling.tasks import as_tasks
from latentprog.trajectories import TrajectoryDataset


def generate_runs(
    model: Any,
    tasks: Iterable[Task],
    out: PathLike,
    *,
    n_rollouts: int = 1,
    actions: Actions = Shell(),  # noqa: B008  (frozen)
    max_steps: int = 100,
    cost_limit: float = 3.0,
    on_step: StepCallback | None = None,
    environment: EnvironmentChoice = "bubblewrap",
    workers: int = 8,
    cluster: RayCluster | None = None,
    shard: Shard | None = None,
    progress: bool = True,
) -> TrajectoryDataset:
    """Run a model as an agent on each task, in a sandbox, and keep every version of the program.

    Calling it again makes only the runs that `out` lacks, so it resumes, and `tasks` and
    `n_rollouts` may grow. A run that fails is not stored, and does not stop the others.

    Args:
        model: A `LocalModel`, or any mini-swe-agent model, such as a `LitellmModel`.
        tasks: Each needs a prompt.
        out: The folder that gets one file a run.
        n_rollouts: Runs of each task. Run n has the id "<task id>/<n>", counted from 0.
        actions: `Shell()` or `Rewrite(path)`, with their prompts.
        max_steps: How many replies a run may take.
        cost_limit: A run ends once it has cost this many dollars; 0 is no limit.
        on_step: Called with the run so far after each step, in that run's thread. It may add to
            `run.metadata`, and ends the run by returning an exit status.
        environment: The sandbox, as for `label_runs`.
        workers: How many runs go on at once. A `LocalModel` samples for them in one batch.
            On a cluster, each worker runs this many.
        cluster: Generate on Ray's workers, where `on_step` is then called. A task's rollouts go
            to one of them. A `LocalModel` must have been given by name.
        shard: Generate, and return, only the runs of the tasks that fall to `(index, count)`.
        progress: Show a progress bar.

    Returns:
        The runs asked for, by task. Their versions have patches, ready for `label_runs`.
    """
    tasks = list(as_tasks(tasks))
    _check(model, tasks)
    n_rollouts, max_steps = as_int("n_rollouts", n_rollouts, 1), as_int("max_steps", max_steps, 1)
    check_type("actions", actions, Actions, "Shell() or Rewrite()")
    check_number("cost_limit", cost_limit)
    own = share_of((task.id for task in tasks), shard)
    stage = GenerationStage(
        model.for_workers() if cluster and isinstance(model, LocalModel) else model,
        {task.id: task for task in tasks if task.id in own},
        actions,
        calls_tools(model, actions, as_path(out)),
        max_steps,
        cost_limit,
        on_step,
        environment,
    )
    runs = stage.run(as_path(out), n_rollouts, as_int("workers", workers, 1), cluster, progress)
    return TrajectoryDataset(runs, shard=shard)


def _check(model: Any, tasks: list[Task]) -> None:
    if not isinstance(model, LocalModel) and not hasattr(model, "format_observation_messages"):
        raise TypeError(
            f"model must be a LocalModel or a mini-swe-agent model, not {type(model).__name__}. "
            "Use LocalModel(...) for a transformers model, or minisweagent.models.get_model(name) "
            "for one behind an API."
        )
    if not tasks:
        raise ValueError("There are no tasks to generate runs for.")
    for task in tasks:
        check_id("task", task.id)
    if repeated := [name for name, n in Counter(task.id for task in tasks).items() if n > 1]:
        raise ValueError(f"Task ids must be unique, but these are duplicates: {repeated[:5]}.")
    if silent := [task.id for task in tasks if not task.prompt.strip()]:
        raise ValueError(f"An agent needs to be told its task, but {silent[:5]} have no prompt.")
