"""Does an agent write other programs when it is steered along a probe?"""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from latentprog._files import PathLike, as_path
from latentprog._results import Summary, column_texts
from latentprog._sites import Site
from latentprog.agents.local_model import LocalModel
from latentprog.cluster.jobs import map_jobs
from latentprog.horizon import HorizonResult
from latentprog.interventions.directions import (
    Constant,
    layer_for,
    random_basis,
    site_for,
    standard_step,
    stream_of,
)
from latentprog.interventions.edits import Edit
from latentprog.interventions.experiments.experiment import Experiment, digest, generator_for
from latentprog.interventions.positions import Chooser
from latentprog.metrics import Estimate, TaskBootstrap
from latentprog.probes.probe import Probe
from latentprog.recording.models import Hidden, ResidualStream
from latentprog.trajectories.properties import PROPERTIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from latentprog.labeling import EnvironmentChoice, Task

DIRECTIONS = ("probe", "random")


class SteeringResult(Experiment):
    """The outcome of `steering_experiment`. Print it for a summary.

    Attributes:
        settings: The model, the probes and the seed.
        observations: For each `direction`, `strength`, `task` and `run`, its last program's labels.
    """

    _file_name = "steering.safetensors"

    def to_frame(self) -> pd.DataFrame:
        """One row for each property and strength, with 95% intervals over tasks.

        `unsteered` is the property's rate without steering. `probe` and `random` are the changes
        from it along those directions, and `difference` is the first less the second.
        """
        observed = self.observations
        resamples = TaskBootstrap(observed["task"], seed=self.settings["seed"])

        def mean(by_task: pd.Series) -> Estimate:
            return resamples.mean(by_task, by_task.index)

        rates = observed.groupby(["direction", "strength", "task"])[list(PROPERTIES)].mean()
        rows = []
        for name in PROPERTIES:
            rate: Any = rates[name]
            unsteered = rate["none", 0.0]
            for strength in sorted(set(observed["strength"]) - {0.0}):
                probe, random = (rate[direction, strength] for direction in DIRECTIONS)
                rows.append(
                    {"property": name, "strength": strength}
                    | mean(unsteered).columns("unsteered")
                    | mean(probe - unsteered).columns("probe", -1)
                    | mean(random - unsteered).columns("random", -1)
                    | mean(probe - random).columns("difference", -1)
                )
        return pd.DataFrame(rows)

    def plot(self) -> "Figure":
        """Each property's change by strength, along the probe and along random directions."""
        from latentprog.plots.interventions import plot_steering

        return plot_steering(self)

    def _summary(self) -> Summary:
        table, observed = self.to_frame(), self.observations
        title = (
            f"Steering {self.settings['model']} along {self.settings['property']}: "
            f"{len(observed):,} runs of {observed['task'].nunique()} tasks. "
            "Changes in the last program's properties, with 95% intervals over tasks"
        )
        changes = {name: column_texts(table, name, "+.2f") for name in (*DIRECTIONS, "difference")}
        return Summary(
            [title], table[["property", "strength", "unsteered"]].round(2).assign(**changes)
        )


class _Step(NamedTuple):
    """One standard deviation along a probe."""

    layer: int
    vector: Float[np.ndarray, " d"]
    site: Site


def steering_experiment(
    model: LocalModel,
    probes: HorizonResult | Probe,
    tasks: Iterable["Task"],
    out: PathLike,
    *,
    name: str = "full_correctness",
    strengths: Sequence[float] = (-8.0, -4.0, 4.0, 8.0),
    layer: int | None = None,
    seed: int = 0,
    environment: "EnvironmentChoice" = "bubblewrap",
    label_workers: int = 2,
    progress: bool = True,
    **generation: Any,
) -> SteeringResult:
    """Run an agent unsteered, along a probe and along random directions, and label every run.

    The tokens that it generates are steered, since those are the probe's rows. Each control run
    has a random direction of its own, of the same norm and at the same layer. A run makes the
    same random draws under every condition. Call again to resume, or to add strengths or rollouts.

    Args:
        model: The agent's model.
        probes: A sweep's result: each task then gets the probe of a fold that neither trained nor
            validated on it, and is left out if there is none. Or one probe, and tasks new to it.
        tasks: The tasks to run.
        out: A folder for the runs, their test results and this result.
        name: The property of the result whose current-state probe to steer along.
        strengths: In standard deviations, as for `steer`.
        layer: By default, each probe's own.
        seed: Decides the random directions and the resamples.
        environment: The sandbox.
        label_workers: How many versions are tested at once.
        progress: Show progress bars.
        generation: For `generate_runs`: `n_rollouts`, `actions`, `max_steps`, `workers`, ...
    """
    from latentprog.agents import Rewrite, generate_runs
    from latentprog.labeling import label_runs

    if not isinstance(model, LocalModel):
        raise TypeError(
            f"Only a LocalModel can be steered as an agent, not a {type(model).__name__}."
        )
    parameters = inspect.signature(generate_runs).parameters.values()
    passed_on = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    passed_on -= {"cluster", "shard"}
    if unknown := sorted(generation.keys() - passed_on):
        raise TypeError(
            f"steering_experiment steers and compares all its runs in this process, and takes no "
            f"{unknown[0]!r}. It passes on {', '.join(sorted(passed_on))}."
        )
    if not any(strengths) or not all(map(math.isfinite, strengths)):
        raise ValueError(f"strengths must be finite, and not all 0; got {strengths}.")
    stream, folder, tasks = stream_of(model), as_path(out), list(tasks)
    with stream._unchanging():
        steps = _steps(stream, probes, name, layer, [task.id for task in tasks])
    tasks = [task for task in tasks if task.id in steps]
    settings = {
        "model": stream.name,
        "property": name if isinstance(probes, HorizonResult) else probes.property or "a probe",
        "layers": sorted({step.layer for step in steps.values()}),
        "tasks": sorted(steps),
        "directions": digest(steps[task].vector for task in sorted(steps)),
        "seed": seed,
    }
    if model.calls_tools and not isinstance(generation.get("actions"), Rewrite):
        settings["tool_calls"] = True  # Each condition has a folder, and they must all act alike.
    SteeringResult._claim(folder, settings)
    options: dict[str, Any] = {"environment": environment, "progress": progress}

    def observe(condition: tuple[str, float]) -> list[dict[str, Any]]:
        direction, strength = condition
        path = folder / "runs" / f"{direction}{strength:+}"
        with _steered(model, steps, direction, strength, seed):
            runs = generate_runs(model, tasks, path, **options, **generation)
        runs = label_runs(runs, tasks, cache=folder / "tests", workers=label_workers, **options)
        return [
            {"direction": direction, "strength": strength, "task": run.task_id, "run": run.id}
            | {p: run.labels(p, "same_step")[-1] if run.n_steps else np.nan for p in PROPERTIES}
            for run in runs
        ]

    conditions = [("none", 0.0)] + [(d, float(s)) for s in strengths if s for d in DIRECTIONS]
    jobs = {
        f"{direction} at {strength:+}": (direction, strength) for direction, strength in conditions
    }
    observed = map_jobs(observe, jobs, description="Steering", progress=progress)
    result = SteeringResult(settings, pd.DataFrame([r for rows in observed.values() for r in rows]))
    result.save(folder)
    return result


def _steps(
    stream: ResidualStream,
    probes: HorizonResult | Probe,
    name: str,
    layer: int | None,
    tasks: Sequence[str],
) -> dict[str, _Step]:
    """The step of a probe that never saw the task, for each task that has such a probe."""

    def step_of(probe: Probe) -> _Step:
        site = site_for(None, probe)
        return _Step(layer_for(stream, probe, layer, site), standard_step(stream, probe), site)

    if not isinstance(probes, HorizonResult):
        return dict.fromkeys(tasks, step_of(probes))
    seen = {task for fold in probes.split for part in fold for task in part}
    folds = {task: probes.probe_fold(name) for task in tasks if task not in seen}
    folds |= {task: number for number, fold in enumerate(probes.split) for task in fold.test}
    of_fold = cache(lambda fold: step_of(probes.probe(name, layer=layer, fold=fold)))
    if steps := {task: of_fold(folds[task]) for task in tasks if task in folds}:
        return steps
    raise ValueError(
        "The probe was trained or validated on every one of these tasks. Give its test tasks "
        "(`result.split[0].test`) or new ones."
    )


def _steered(
    model: LocalModel, steps: Mapping[str, _Step], direction: str, strength: float, seed: int
) -> Edit:
    """Give each run in the model's batch its own shift, so that all folds can share the batch."""

    @cache
    def shift(run_id: str, layer: int) -> Constant:
        own, vector, _ = steps[run_id.rpartition("/")[0]]
        if direction == "random":
            unit = random_basis(generator_for(seed, run_id), 1, len(vector))[0]
            vector = np.linalg.norm(vector) * unit
        return Constant(strength * vector * (layer == own))

    def change(layer: int, state: Hidden) -> Hidden:
        if not model.writing:
            return state
        return (
            state + torch.stack([shift(run, layer).like(state) for run in model.writing])[:, None]
        )

    stream, site = stream_of(model), next(iter(steps.values())).site
    changes = {step.layer: partial(change, step.layer) for step in steps.values()}
    # The experiment's own settings cover the directions.
    return Edit(
        f"steer {direction} {strength:+}",
        stream,
        Chooser(model, stream, "generated"),
        changes,
        [],
        site,
    )
