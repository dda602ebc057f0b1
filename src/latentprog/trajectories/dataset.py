"""A collection of runs."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from numpy.typing import ArrayLike

from latentprog._arguments import as_tuple, check_type
from latentprog._files import PathLike, as_path
from latentprog.cluster.shards import Shard, check_shard, share_of
from latentprog.trajectories.formats import native
from latentprog.trajectories.loading import Loading
from latentprog.trajectories.offloading import release
from latentprog.trajectories.own_readers import OwnReader, Reader
from latentprog.trajectories.properties import Property, Timing
from latentprog.trajectories.reports import outcomes_of
from latentprog.trajectories.trajectory import Trajectory
from latentprog.trajectories.transcript_labels import with_transcript_labels

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger("latentprog")
StepValues = Mapping[str, ArrayLike | None] | Callable[[Trajectory], ArrayLike | None]
_RUNS = "Trajectory objects, such as `TrajectoryDataset.load(path)` gives"


class TrajectoryDataset(Sequence[Trajectory]):
    """Runs with distinct ids. Index it by position, slice or run id.

    Methods that change it return a new data set.

    Attributes:
        passed_over: The files that `load` found to hold no runs, such as reports and logs.
        skipped: The files that `load(skip_invalid=True)` could not read, each with the cause.
        shard: The `(index, count)` of the call that returned these runs, if it had one. A later
            call with that shard takes all of them, and does not divide them again.
    """

    def __init__(self, runs: Iterable[Trajectory], *, shard: Shard | None = None) -> None:
        self.shard: Shard | None = runs.shard if isinstance(runs, TrajectoryDataset) else None
        if shard is not None:
            self.shard = check_shard(shard)
        self._runs = as_tuple("runs", runs, Trajectory, _RUNS)
        self._by_id = {run.id: run for run in self._runs}
        if len(self._by_id) < len(self._runs):
            counts = Counter(run.id for run in self._runs)
            repeated = [run_id for run_id, count in counts.items() if count > 1]
            raise ValueError(f"Run ids must be unique, but these are duplicates: {repeated[:5]}.")
        self.passed_over: list[Path] = []
        self.skipped: dict[Path, str] = {}

    @classmethod
    def load(
        cls,
        path: PathLike | Iterable[Any],
        *,
        readers: Iterable[Reader | Callable[..., Any]] = (),
        skip_invalid: bool = False,
        progress: bool = True,
    ) -> Self:
        """Read runs in any supported format, from a file, a folder tree, or rows in memory.

        The content decides the format. Hidden files are ignored, and nothing is executed. Past
        32 MiB, transcripts stay on disk and are read on demand, so leave the files in place.
        What a run cannot hold, such as an image, is counted in its `metadata["omitted"]`.

        Args:
            path: A file or a folder, in which case a run's id is its path from there, without the
                suffixes. Or rows: a `datasets.Dataset`, a DataFrame, or any iterable of dicts.
            readers: Your own readers, which are tried first. Each is a function of a parsed JSON
                value that returns a `Trajectory`, a chat row, a list of these, or None if the
                value is not its own. It gets the run's id if it has a parameter `id`, and whole
                files if its first parameter is `path`. A `Reader` will do too.
            skip_invalid: Leave out truncated or malformed files and list them in `skipped`,
                rather than stop at the first.
            progress: Show a progress bar if loading takes long.
        """
        if isinstance(path, Mapping):
            raise TypeError(
                f"path must be rows, or one file or folder, not a mapping with the keys "
                f"{list(path)[:5]}. Choose a split, or put a single row in a list."
            )
        if not hasattr(path, "to_batches"):  # Arrow's tables are not iterable
            check_type("path", path, os.PathLike | Iterable, "rows, or one file or folder")
        source = as_path(path) if isinstance(path, str | os.PathLike) else path
        own = [
            OwnReader(each) for each in (readers if isinstance(readers, Iterable) else [readers])
        ]
        loading = Loading(source, own, skip_invalid=skip_invalid, progress=progress)
        runs = cls(loading.runs)
        runs.passed_over, runs.skipped = loading.passed_over, loading.skipped
        return runs

    def save(self, path: PathLike, *, progress: bool = True) -> None:
        """Write everything to one JSON Lines file, atomically. A name in ".gz" is gzipped."""
        target = as_path(path).resolve()
        if target.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Name a file, such as runs.jsonl.gz.")
        release(target)
        native.write(self, target, packed=str(path).lower().endswith(".gz"), progress=progress)

    @property
    def properties(self) -> tuple[str, ...]:
        """The names that any run has labels for."""
        return tuple(dict.fromkeys(name for run in self for name in run.properties))

    @property
    def quantities(self) -> tuple[str, ...]:
        """Those of `properties` whose values are real numbers."""
        return tuple(dict.fromkeys(name for run in self for name in run.quantities))

    def by_task(self) -> dict[str, list[Trajectory]]:
        """The rollouts of each task. Every run needs a task id, since a guess could leak."""
        tasks: dict[str, list[Trajectory]] = {}
        for run in self:
            if run.task_id is None:
                count = sum(other.task_id is None for other in self)
                raise ValueError(
                    f"Run {run.id!r} has no task id ({count} of {len(self)} runs have none). "
                    "Splits keep a task's rollouts together, and a guess could leak. Give task ids "
                    "with runs.with_task_ids({run_id: task_id}), or, if no two runs share a task, "
                    "with runs.with_task_ids(lambda run: run.id)."
                )
            tasks.setdefault(run.task_id, []).append(run)
        return tasks

    def filter(self, keep: Callable[[Trajectory], bool]) -> Self:
        """The runs for which `keep(run)` is true."""
        return self._with_runs(run for run in self if keep(run))

    def for_shard(self, shard: Shard | None) -> Self:
        """The runs of the tasks that fall to `(index, count)`, or all of them for None."""
        if shard is None or self.shard == (shard := check_shard(shard)):
            return self
        if self.shard:
            raise ValueError(f"These runs are shard {self.shard}, so they have no shard {shard}.")
        tasks = share_of((run.task_id or run.id for run in self), shard)
        own = self.filter(lambda run: (run.task_id or run.id) in tasks)
        own.shard = shard
        return own

    def with_property(self, name: str, function: Property) -> Self:
        """Add a property from `function(version, e0)`, which returns True, False or None."""
        if self and not any(run.versions for run in self):
            _log.warning(
                f"No run holds program versions, so {name!r} is unknown everywhere. Get them with "
                "`replay_runs`, or label steps with `with_labels`."
            )
        return self._with_runs(run.with_property(name, function) for run in self)

    def with_labels(self, name: str, labels: StepValues) -> Self:
        """Add a property from one value a step, or one value a run.

        Args:
            name: The property.
            labels: A function of a run, or a mapping from run ids. Values are 0, 1, or NaN or None
                for unknown. A run that the mapping leaves out keeps what it has, or is unknown.
        """
        return self._with_values(Trajectory.with_labels, name, labels, "labels")

    def with_quantity(self, name: str, values: StepValues) -> Self:
        """Add a real-valued target, which a sweep probes with ridge regression.

        The share of passing tests is built in, as "passing_share".

        Args:
            name: The quantity.
            values: A function of a run, or a mapping from run ids, that gives one number a step or
                one for the run. NaN or None is unknown, as is a run that the mapping leaves out.
        """
        return self._with_values(Trajectory.with_quantity, name, values, "values")

    def with_task_ids(self, task_ids: Mapping[str, str] | Callable[[Trajectory], str]) -> Self:
        """Set task ids from a function of a run, or from a mapping from some or all run ids."""
        given = self._for_each_run("task_ids", task_ids)
        return self._with_runs(run.with_task_id(given.get(run.id, run.task_id)) for run in self)

    def with_outcomes(
        self, outcomes: "PathLike | Iterable[PathLike] | Mapping[str, Any] | pd.DataFrame"
    ) -> Self:
        """Add the property `resolved`, which has one value a run. A run without one is unknown.

        Args:
            outcomes: A SWE-bench report; a mapping from run ids, task ids or files to True or
                False; or a CSV file or DataFrame with a column `resolved` and a column `file`,
                `run_id` or `instance_id`. Or a folder tree or a list of such files, each of which
                is paired with the runs that it lies with. A task id that still fits several
                rollouts is refused.
        """
        given, notes = outcomes_of(self, outcomes)
        missing = [r.id for r in self if r.id not in given and "resolved" not in r.properties]
        if missing:
            notes.insert(
                0,
                f"{len(missing)} of {len(self)} runs have no outcome, such as {missing[0]!r}. "
                "Their `resolved` is unknown.",
            )
        if notes:
            more = [f"There are {len(notes) - 5} more such problems."] * (len(notes) > 5)
            _log.warning("\n".join(notes[:5] + more))
        return self.with_labels("resolved", given)

    def with_transcript_labels(self) -> Self:
        """Add three properties that are read from each step's text, with no sandbox or image.

        They are "transcript_edits_file", "transcript_runs_tests" and "transcript_fails". Nothing
        is run, so they say what a step seems to do, and nothing about whether its program works.
        """
        return self._with_runs(map(with_transcript_labels, self))

    def summary(
        self,
        by: str | Callable[[Trajectory], Hashable] | None = None,
        timing: Timing = "next_step",
    ) -> "pd.DataFrame":
        """Counts of runs, tasks, steps and edits, and the prevalence of each property.

        A property's column is its mean over the steps whose label is known, and
        `<property>_known` is the share of steps whose label is known. Edits are counted in the
        runs that hold program versions, and are NaN if none does.

        Args:
            by: Gives one row a group: "model", "task_id", "exit_status", a key of the runs'
                metadata, or a function of a run.
            timing: See `Trajectory.labels`.
        """
        from latentprog.trajectories.summary import summarise  # pandas is slow to import

        if by is None:
            return summarise({"all": self}, self.properties, timing)
        group_of = by if callable(by) else self._field(by)
        groups: dict[Hashable, list[Trajectory]] = {}
        for run in self:
            groups.setdefault(group_of(run), []).append(run)
        return summarise(groups, self.properties, timing)

    def _field(self, name: str) -> Callable[[Trajectory], Any]:
        attributes = ["model", "task_id", "exit_status"]
        if name in attributes:
            return lambda run: getattr(run, name)
        keys = sorted({key for run in self for key in run.metadata})
        if name not in keys:
            choices = list(dict.fromkeys(attributes + keys))
            raise ValueError(f"Cannot group runs by {name!r}. Choose from {choices}.")
        return lambda run: run.metadata.get(name)

    def _with_values(
        self, add: Callable[..., Trajectory], name: str, values: StepValues, argument: str
    ) -> Self:
        given = self._for_each_run(argument, values)
        runs = self._with_runs(
            add(run, name, given.get(run.id))
            if run.id in given or name not in run.properties
            else run
            for run in self
        )
        if callable(values):
            for run in runs:
                run._recipes = run._recipes | {name: lambda run: add(run, name, values(run))}
        return runs

    def _for_each_run(
        self, name: str, values: Mapping[str, Any] | Callable[[Trajectory], Any]
    ) -> dict[str, Any]:
        if callable(values):
            return {run.id: values(run) for run in self}
        if not hasattr(values, "keys"):  # a pandas Series is no Mapping
            check_type(name, values, Mapping, "a function of a run, or a mapping from run ids")
        given = dict(values)
        if unknown := [run_id for run_id in given if run_id not in self._by_id]:
            raise ValueError(
                f"These are not ids of runs in this data set: {unknown[:5]}. "
                f"Its ids start with {list(self._by_id)[:3]}."
            )
        return given

    def _with_runs(self, runs: Iterable[Trajectory]) -> Self:
        changed = type(self)(runs, shard=self.shard)
        changed.passed_over, changed.skipped = self.passed_over, self.skipped
        return changed

    @overload
    def __getitem__(self, key: int | str) -> Trajectory: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: int | str | slice) -> Trajectory | Self:
        if isinstance(key, slice):
            return self._with_runs(self._runs[key])
        if not isinstance(key, str):
            return self._runs[key]
        if key not in self._by_id:
            raise KeyError(f"No run has the id {key!r}. Ids start with {list(self._by_id)[:3]}.")
        return self._by_id[key]

    def __contains__(self, item: object) -> bool:
        """Whether a run, or a run id, is in the data set."""
        return item in self._by_id if isinstance(item, str) else item in self._runs

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        tasks = len({run.task_id for run in self} - {None})
        steps = sum(run.n_steps for run in self)
        skipped = f", skipped_files={len(self.skipped)}" if self.skipped else ""
        return (
            f"TrajectoryDataset(runs={len(self)}, tasks={tasks}, steps={steps}, "
            f"properties={list(self.properties)}{skipped})"
        )
