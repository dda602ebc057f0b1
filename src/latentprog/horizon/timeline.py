"""Every step of every run in one flat table, with its labels and its number of rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from latentprog.horizon.row_choice import ChosenRows
from latentprog.metrics.cases import is_paired
from latentprog.trajectories import Timing, Trajectory
from latentprog.trajectories.properties import BUILT_IN, PASSING_SHARE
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
        sizes: How many rows and tokens each step has.
        n_rows: [step], how many scores it gets: one a row, or one in all if the probe `attends`.
        group_of_run: [run], the same for the runs that may be matched with each other.
        stratum: [step], the same for the steps that may be: one group's, with one number.
        labels: Those of the properties that are probed.
        all_labels: Also those of every other property that the runs have.
        quantities: Those of them that are real numbers.
    """

    def __init__(
        self,
        rows: ChosenRows,
        runs: Sequence[Trajectory],
        properties: Sequence[str],
        timing: Timing,
        groups: Sequence[str] | None = None,
        attends: bool = False,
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
        self.sizes, self.attends = rows.sizes(runs), attends
        self.n_rows = self.sizes.rows.clip(max=1) if attends else self.sizes.rows
        self.group_of_run = numbered(self.task_of_run, numbered(groups or [""] * len(runs)))
        self.stratum = numbered(self.group_of_run[self.run], self.t)
        others = sorted({name for run in runs for name in run.properties})
        self.all_labels: Labels = {
            name: np.concatenate([labels_or_unknown(run, name, timing) for run in runs])
            for name in dict.fromkeys([*properties, *others])
        }
        self.labels: Labels = {name: self.all_labels[name] for name in properties}
        real = {PASSING_SHARE, *(name for run in runs for name in run.quantities)}
        self.quantities = [name for name in self.all_labels if name in real]

    @property
    def tokens_before(self) -> Int[np.ndarray, " step"]:
        """How many of `sizes.tokens` each step's run has had before it."""
        before = np.cumsum(self.sizes.tokens) - self.sizes.tokens
        return np.asarray(before - before[self.first_step[self.run]])

    def task_numbers(self, tasks: Iterable[str]) -> Int[np.ndarray, " task"]:
        """The places in `self.tasks` of those of the tasks that have runs."""
        known = self._task_numbers
        return np.array([known[task] for task in tasks if task in known], dtype=np.int64)

    def part(self, tasks: Iterable[str]) -> Part:
        is_wanted = np.isin(self.task, self.task_numbers(tasks))
        return self.part_of(np.flatnonzero(is_wanted))

    def chunks(self, part: Part) -> Iterator[Part]:
        """A part in pieces of whole tasks, to bound the memory of what is computed for each."""
        tasks = self.task[part.steps]
        chunk = (np.cumsum(np.bincount(tasks)) // CHUNK_STEPS)[tasks]
        return (self.part_of(part.steps[chunk == number]) for number in np.unique(chunk))

    def outcomes(self, tasks: Iterable[str]) -> list[str]:
        """The properties that differ between the runs of these tasks, but never within one."""
        is_wanted, found = np.isin(self.task, self.task_numbers(tasks)), []
        for name, labels in self.all_labels.items():
            is_known = is_wanted & ~np.isnan(labels)
            values = labels[is_known]
            if (values != values[:1]).any() and not is_paired(values, self.run[is_known]).any():
                found.append(name)
        return found

    def comparable(self, name: str, values: Float[np.ndarray, " n"]) -> np.ndarray:
        """Known values of a property, as `Cases` takes them."""
        return values if name in self.quantities else np.asarray(values == 1)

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

    def part_of(self, steps: Int[np.ndarray, " step"]) -> Part:
        steps = steps[self.n_rows[steps] > 0]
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


def numbered(*keys: ArrayLike) -> Int[np.ndarray, " item"]:
    """A number from 0 for each distinct combination of the keys, in their order."""
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1]
