"""Generating runs: check those that are stored, and make the others."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from latentprog._provenance import as_stored, check_resumable
from latentprog.agents.actions import Actions
from latentprog.agents.local_model import LocalModel
from latentprog.agents.rollout import Rollout, StepCallback, templates_for
from latentprog.cluster import RayCluster
from latentprog.cluster.stage import Stage
from latentprog.labeling import EnvironmentChoice, Task, open_workspace
from latentprog.labeling.cache import key_of
from latentprog.trajectories import Trajectory, TrajectoryDataset

# Only these of a served model's arguments are stored: the others may hold credentials.
SAMPLING_ARGUMENTS = ("temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "seed")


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
        paths = {run_id: folder / f"{quote(run_id, safe='')}.jsonl.gz" for run_id in task_of}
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
                task.id: as_stored(shared | {"task": _digest(task)}) for task in self.tasks.values()
            }
            for run_id, run in runs.items():
                refusal = f"{paths[run_id]} was generated with other settings"
                stored = run.metadata.get("generation", {})
                check_resumable(stored, settings[task_of[run_id]], refusal)
            folder.mkdir(parents=True, exist_ok=True)
            jobs = {
                run_id: RunJob(run_id, task, paths[run_id], settings[task])
                for run_id, task in missing.items()
            }
            runs |= workers.map(self.generate, jobs, "Generating", groups=task_of)
        return [runs[f"{task}/{n}"] for task in self.tasks for n in range(n_rollouts)]

    def start(self) -> None:
        if isinstance(self.model, LocalModel):
            _ = self.model.sampler  # loads the weights once, before threads ask for them

    def settings(self, _: None) -> dict[str, Any]:
        """What a resumed job must share with the stored runs, besides their tasks."""
        model, actions = self.model, self.actions
        if isinstance(model, LocalModel):
            settings = model.settings
        else:
            arguments = getattr(model.config, "model_kwargs", {})
            sampling = {name: arguments[name] for name in SAMPLING_ARGUMENTS if name in arguments}
            settings = {"model": model.config.model_name, **sampling}
        return settings | {
            "actions": type(actions).__name__,
            "prompts": key_of(dataclasses.asdict(actions), templates_for(model, actions))[:16],
            "max_steps": self.max_steps,
        }

    def generate(self, job: RunJob) -> Trajectory:
        if not job.path.exists():  # a worker may have died just after it stored the run
            with open_workspace(self.tasks[job.task_id], self.environment) as workspace:
                run = Rollout(
                    job.run_id,
                    self.model,
                    workspace,
                    self.actions,
                    {"generation": job.settings},
                    self.on_step,
                    step_limit=self.max_steps,
                    cost_limit=self.cost_limit,
                ).complete()
            TrajectoryDataset([run]).save(job.path, progress=False)
        return _load_run(job.path, job.run_id)


def _load_run(path: Path, run_id: str) -> Trajectory:
    return TrajectoryDataset.load(path, progress=False)[run_id]


def _digest(task: Task) -> str:
    """Of what the agent starts from. How a task is graded may change after its runs are made."""
    return key_of(task.prompt, task.source.fingerprint())[:16]
