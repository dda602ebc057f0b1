"""Generating many runs, each stored as soon as it ends."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from latentprog._files import PathLike
from latentprog._jobs import map_jobs
from latentprog.agents.actions import Actions, Shell
from latentprog.agents.local_model import LocalModel
from latentprog.agents.rollout import Rollout, StepCallback, templates_for
from latentprog.labeling import EnvironmentChoice, Task, open_workspace
from latentprog.labeling.cache import key_of
from latentprog.trajectories import Trajectory, TrajectoryDataset

# Only these of a served model's arguments are stored: the others may hold credentials.
SAMPLING_ARGUMENTS = ("temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "seed")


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
        progress: Show a progress bar.

    Returns:
        The runs asked for, by task. Their versions have patches, ready for `label_runs`.
    """
    tasks = list(tasks)
    _check(model, tasks, n_rollouts=n_rollouts, max_steps=max_steps, workers=workers)
    settings = _model_settings(model) | {
        "actions": type(actions).__name__,
        "prompts": key_of(dataclasses.asdict(actions), templates_for(model, actions))[:16],
        "max_steps": max_steps,
    }
    settings_of = {task.id: _as_stored(settings | {"task": _digest(task)}) for task in tasks}
    folder = Path(out).expanduser()
    # A first rollout of every task comes before any second, so that a partial job is balanced.
    task_of = {f"{task.id}/{n}": task for n in range(n_rollouts) for task in tasks}
    paths = {run_id: folder / f"{quote(run_id, safe='')}.jsonl.gz" for run_id in task_of}
    runs = {
        run_id: TrajectoryDataset.load(path, progress=False)[run_id]
        for run_id, path in paths.items()
        if path.exists()
    }
    for run_id, run in runs.items():
        _check_same(
            run.metadata.get("generation", {}), settings_of[task_of[run_id].id], paths[run_id]
        )
    folder.mkdir(parents=True, exist_ok=True)

    def generate(run_id: str) -> Trajectory:
        task = task_of[run_id]
        with open_workspace(task, environment) as workspace:
            run = Rollout(
                run_id,
                model,
                workspace,
                actions,
                {"generation": settings_of[task.id]},
                on_step,
                step_limit=max_steps,
                cost_limit=cost_limit,
            ).complete()
        TrajectoryDataset([run]).save(paths[run_id])
        return TrajectoryDataset.load(paths[run_id], progress=False)[run_id]

    missing = {run_id: run_id for run_id in task_of if run_id not in runs}
    runs |= map_jobs(
        generate, missing, description="Generating", workers=workers, progress=progress
    )
    return TrajectoryDataset(runs[f"{task.id}/{n}"] for task in tasks for n in range(n_rollouts))


def _check(model: Any, tasks: list[Task], **counts: int) -> None:
    if not isinstance(model, LocalModel) and not hasattr(model, "format_observation_messages"):
        raise TypeError(
            f"model must be a LocalModel or a mini-swe-agent model, not {type(model).__name__}. "
            "Use LocalModel(...) for a transformers model, or minisweagent.models.get_model(name) "
            "for one behind an API."
        )
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}.")
    if not tasks:
        raise ValueError("There are no tasks to generate runs for.")
    if repeated := [name for name, n in Counter(task.id for task in tasks).items() if n > 1]:
        raise ValueError(f"Task ids must be unique, but these are duplicates: {repeated[:5]}.")
    if silent := [task.id for task in tasks if not task.prompt.strip()]:
        raise ValueError(f"An agent needs to be told its task, but {silent[:5]} have no prompt.")


def _model_settings(model: Any) -> dict[str, Any]:
    if isinstance(model, LocalModel):
        return model.settings
    arguments = getattr(model.config, "model_kwargs", {})
    sampling = {name: arguments[name] for name in SAMPLING_ARGUMENTS if name in arguments}
    return {"model": model.config.model_name, **sampling}


def _digest(task: Task) -> str:
    """Of what the agent starts from. How a task is graded may change after its runs are made."""
    return key_of(task.prompt, task.source.fingerprint())[:16]


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(json.dumps(settings))
    return stored


def _check_same(stored: dict[str, Any], wanted: dict[str, Any], path: Path) -> None:
    changes = [
        f"{name} was {stored.get(name)!r} and is now {wanted.get(name)!r}"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    ]
    if changes:
        raise ValueError(
            f"{path} was generated with other settings: {'; '.join(changes)}. "
            "Use the same settings to resume, or another folder."
        )
