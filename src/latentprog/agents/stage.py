"""Generating runs: check those that are stored, and make the others."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from latentprog._provenance import as_stored
from latentprog.agents.actions import Actions
from latentprog.agents.local_model import LocalModel
from latentprog.agents.resuming import (
    check_stored,
    has_commands_of,
    is_in_doubt,
    model_settings,
    starts_alike,
    task_settings,
)
from latentprog.agents.rollout import Rollout, StepCallback
from latentprog.cluster import RayCluster
from latentprog.cluster.stage import Stage, Workers
from latentprog.labeling import EnvironmentChoice, Task, open_workspace
from latentprog.labeling.cache import key_of
from latentprog.trajectories import Trajectory, TrajectoryDataset

LONGEST_NAME = 246  # With its suffix, that is the most that file systems take.
RUNS_WRITTEN_AGAIN = 4


class RunJob(NamedTuple):
    run_id: str
    task_id: str
    path: Path
    settings: dict[str, Any]


@dataclass
class GenerationStage(Stage):
    """A model, the tasks by id, and the arguments of `generate_runs` that every run shares."""

    model: Any
    tasks: dict[str, Task]
    actions: Actions
    calls_tools: bool
    max_steps: int
    cost_limit: float
    on_step: StepCallback | None
    environment: EnvironmentChoice

    def run(
        self,
        folder: Path,
        n_rollouts: int,
        threads: int,
        cluster: RayCluster | None,
        progress: bool,
    ) -> list[Trajectory]:
        """See `generate_runs`."""
        # A first rollout of every task comes before any second, so that a partial job is balanced.
        task_of = {f"{task}/{n}": task for n in range(n_rollouts) for task in self.tasks}
        paths = {run_id: _path(folder, run_id) for run_id in task_of}
        runs = {run_id: _load_run(path, run_id) for run_id, path in paths.items() if path.exists()}
        missing = {run_id: task for run_id, task in task_of.items() if run_id not in runs}
        with self.on_workers(
            cluster,
            most=len(set(missing.values())),
            threads=threads,
            uses_gpu=isinstance(self.model, LocalModel),
            writes=[folder],
            progress=progress,
        ) as workers:
            shared = workers.ask(self.settings)
            settings = {
                task.id: as_stored(shared | task_settings(task, self.actions, self.environment))
                for task in self.tasks.values()
            }
            for run_id, run in runs.items():
                check_stored(run, settings[task_of[run_id]], paths[run_id])
            self._check_contents(
                workers, [run for run in runs.values() if is_in_doubt(run, shared)], folder
            )
            folder.mkdir(parents=True, exist_ok=True)
            jobs = {
                run_id: RunJob(run_id, task, paths[run_id], settings[task])
                for run_id, task in missing.items()
            }
            runs |= workers.map(self.generate, jobs, "Generating", groups=task_of)
        return [runs[f"{task}/{n}"] for task in self.tasks for n in range(n_rollouts)]

    def _check_contents(self, workers: Workers, runs: list[Trajectory], folder: Path) -> None:
        """Refuse runs that only their own contents can show to be another job's."""
        cause = None
        if not all(
            has_commands_of(run, self.tasks[str(run.task_id)], self.actions) for run in runs
        ):
            cause = "they show the output of another test command"
        elif runs and isinstance(self.model, LocalModel):
            # One is enough, since on another device rounding changes some draws.
            sample = {run.id: run for run in runs[:RUNS_WRITTEN_AGAIN]}
            if not any(workers.map(self.write_again, sample, "Comparing").values()):
                cause = "the model no longer writes them, as with another template, head or hook"
        if cause:
            raise ValueError(
                f"The runs in {folder} were generated with other settings: {cause}. Use the same "
                "settings to resume, or another folder."
            )

    def start(self) -> None:
        if isinstance(self.model, LocalModel):
            _ = self.model.sampler  # loads the weights once, before threads ask for them

    def settings(self, _: None) -> dict[str, Any]:
        """What a resumed job must share with the stored runs, besides their tasks."""
        return model_settings(
            self.model, self.actions, self.calls_tools, self.max_steps, self.cost_limit
        )

    def write_again(self, run: Trajectory) -> bool:
        return starts_alike(self.model, run)

    def generate(self, job: RunJob) -> Trajectory:
        if not job.path.exists():  # a worker may have died just after it stored the run
            with open_workspace(self.tasks[job.task_id], self.environment) as workspace:
                run = Rollout(
                    job.run_id,
                    self.model,
                    workspace,
                    self.actions,
                    self.calls_tools,
                    {"generation": job.settings},
                    self.on_step,
                    step_limit=self.max_steps,
                    cost_limit=self.cost_limit,
                ).complete()
            TrajectoryDataset([run]).save(job.path, progress=False)
        return _load_run(job.path, job.run_id)


def _load_run(path: Path, run_id: str) -> Trajectory:
    return TrajectoryDataset.load(path, progress=False)[run_id]


def _path(folder: Path, run_id: str) -> Path:
    """A visible file, unless release 0.2 has made a hidden one."""
    name = quote(run_id, safe="")
    if len(name) > LONGEST_NAME:
        name = f"{name[:200]}.{key_of(run_id)[:16]}"
    path = folder / f"{name}.jsonl.gz"
    return path if path.exists() else folder / re.sub(r"^\.", "%2E", path.name)
