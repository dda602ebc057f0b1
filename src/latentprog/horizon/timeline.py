"""Every step of every run in one flat table, with its labels and its number of rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from latentprog.recording import ActivationStore
from latentprog.trajectories import Timing, Trajectory
from latentprog.trajectories.properties import BUILT_IN
from latentprog.trajectories.trajectory import Contents

CHUNK_STEPS = 8192

Labels = dict[str, Float[np.ndarray, " step"]]


@dataclass(frozen=True)
class Part:
    """The runs of some tasks that have rows, with places in the timeline.

    Attributes:
        steps: The steps that have rows.
        step_of_row: In the order in which the store gives the runs' rows.
    """

    runs: Int[np.ndarray, " run"]
    steps: Int[np.ndarray, " step"]
    step_of_row: Int[np.ndarray, " row"]


class Timeline:
    """The steps of all runs, end to end. Labels are constant within a step, so they live here.

    Attributes:
        first_step: [run + 1], where each run begins.
        run, task, t: [step], the step's run, task, and number within its run.
        steps_left: [step], how many steps follow it in its run.
        n_rows: [step].
        group_of_run: [run], the same for the runs that may be matched with each other.
        stratum: [step], the same for the steps that may be: one group's, with one number.
        labels: Those of the properties that are probed.
        all_labels: Also those of every other property that the runs have.
    """

    def __init__(
        self,
        store: ActivationStore,
        runs: Sequence[Trajectory],
        properties: Sequence[str],
        timing: Timing,
        groups: Sequence[str] | None = None,
    ) -> None:
        self.runs = list(runs)
        self.tasks = sorted({str(run.task_id) for run in runs})
        self._task_numbers = {task: number for number, task in enumerate(self.tasks)}
        self.task_of_run = self.task_numbers(str(run.task_id) for run in runs)
        self.lengths = np.array([run.n_steps for run in runs])
        self.first_step = np.append(0, np.cumsum(self.lengths))
        self.run = np.repeat(np.arange(len(runs)), self.lengths)
        self.task = self.task_of_run[self.run]
        self.t = np.arange(len(self.run)) - self.first_step[self.run]
        self.steps_left = self.lengths[self.run] - self.t - 1
        self.n_rows = np.concatenate([rows_by_step(store, run) for run in runs])
        self.group_of_run = _numbered(self.task_of_run, _numbered(groups or [""] * len(runs)))
        self.stratum = _numbered(self.group_of_run[self.run], self.t)
        others = sorted({name for run in runs for name in run.properties})
        self.all_labels: Labels = {
            name: np.concatenate([labels_or_unknown(run, name, timing) for run in runs])
            for name in dict.fromkeys([*properties, *others])
        }
        self.labels: Labels = {name: self.all_labels[name] for name in properties}

    def task_numbers(self, tasks: Iterable[str]) -> Int[np.ndarray, " task"]:
        """The places in `self.tasks` of those of the tasks that have runs."""
        known = self._task_numbers
        return np.array([known[task] for task in tasks if task in known], dtype=np.int64)

    def part(self, tasks: Iterable[str]) -> Part:
        is_wanted = np.isin(self.task, self.task_numbers(tasks))
        return self._part_of(np.flatnonzero(is_wanted & (self.n_rows > 0)))

    def chunks(self, part: Part) -> Iterator[Part]:
        """A part in pieces of whole tasks, to bound the memory of what is computed for each."""
        tasks = self.task[part.steps]
        chunk = (np.cumsum(np.bincount(tasks)) // CHUNK_STEPS)[tasks]
        return (self._part_of(part.steps[chunk == number]) for number in np.unique(chunk))

    def outcomes(self, tasks: Iterable[str]) -> list[str]:
        """The properties that differ between the runs of these tasks, but never within one."""
        is_wanted, found = np.isin(self.task, self.task_numbers(tasks)), []
        for name, labels in self.all_labels.items():
            ones, zeros = (np.unique(self.run[is_wanted & (labels == y)]) for y in (1, 0))
            if ones.size and zeros.size and not np.intersect1d(ones, zeros).size:
                found.append(name)
        return found

    def final_label(self, name: str) -> Float[np.ndarray, " step"]:
        """For each step, the label of its run's last step."""
        return np.asarray(self.labels[name][np.arange(len(self.t)) + self.steps_left])

    def labels_of_other_tasks(self, part: Part, generator: np.random.Generator) -> Labels:
        """Give each run of `part` the labels of one from another task, stretched to its length."""
        by_task = part.runs[np.argsort(self.task_of_run[part.runs], kind="stable")]
        tasks = self.task_of_run[by_task]
        start, end = np.searchsorted(tasks, tasks), np.searchsorted(tasks, tasks, "right")
        others = len(tasks) - (end - start)
        if not others.all():
            return {name: np.full_like(labels, np.nan) for name, labels in self.labels.items()}
        donor_of_run = np.arange(len(self.runs))
        donor_of_run[by_task] = by_task[(end + generator.integers(others)) % len(tasks)]
        donor = donor_of_run[self.run]
        source = self.first_step[donor] + self.t * self.lengths[donor] // self.lengths[self.run]
        return {name: labels[source] for name, labels in self.labels.items()}

    def _part_of(self, steps: Int[np.ndarray, " step"]) -> Part:
        return Part(np.unique(self.run[steps]), steps, np.repeat(steps, self.n_rows[steps]))

    def __getstate__(self) -> dict[str, Any]:
        # A worker needs the runs' ids and labels, and not gigabytes of transcripts.
        nothing = Contents((), (), None, ())
        return vars(self) | {"runs": [run.offloaded(lambda: nothing) for run in self.runs]}


def labels_or_unknown(run: Trajectory, name: str, timing: Timing) -> Float[np.ndarray, " step"]:
    is_known = name in BUILT_IN or name in run.properties
    return run.labels(name, timing) if is_known else np.full(run.n_steps, np.nan)


def earlier_mean(
    values: Float[np.ndarray, "step *column"], runs: Int[np.ndarray, " step"]
) -> Float[np.ndarray, "step *column"]:
    """The mean over each step's earlier ones in its run, or 0 at the first. `runs` is sorted."""
    first = np.searchsorted(runs, runs)
    before = np.cumsum(values, axis=0, dtype=float) - values
    return np.asarray(((before - before[first]).T / (np.arange(len(runs)) - first).clip(1)).T)


def _numbered(*keys: ArrayLike) -> Int[np.ndarray, " item"]:
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1]


def rows_by_step(store: ActivationStore, run: Trajectory) -> Int[np.ndarray, " step"]:
    """A run that the recorder skipped has none."""
    steps = store.steps(run.id) if run.id in store else np.empty(0, np.int64)
    return np.bincount(steps, minlength=run.n_steps)
