"""A collection of runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self, overload

from latentprog.trajectories.trajectory import Trajectory


class TrajectoryDataset(Sequence[Trajectory]):
    """Runs with distinct ids. Index it by position, slice or run id."""

    def __init__(self, runs: Iterable[Trajectory]) -> None:
        self._runs = tuple(runs)
        self._by_id = {run.id: run for run in self._runs}
        if len(self._by_id) < len(self._runs):
            counts = Counter(run.id for run in self._runs)
            repeated = [run_id for run_id, count in counts.items() if count > 1]
            raise ValueError(f"Run ids must be unique, but these are duplicates: {repeated[:5]}.")

    @property
    def properties(self) -> tuple[str, ...]:
        """The names that any run has labels for."""
        return tuple(dict.fromkeys(name for run in self for name in run.properties))

    def by_task(self) -> dict[str, list[Trajectory]]:
        """The rollouts of each task. Every run needs a task id, since a guess could leak."""
        tasks: dict[str, list[Trajectory]] = {}
        for run in self:
            if run.task_id is None:
                raise ValueError(f"Run {run.id!r} has no task id.")
            tasks.setdefault(run.task_id, []).append(run)
        return tasks

    def filter(self, keep: Callable[[Trajectory], bool]) -> Self:
        """The runs for which `keep(run)` is true."""
        return type(self)(run for run in self if keep(run))

    @overload
    def __getitem__(self, key: int | str) -> Trajectory: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: int | str | slice) -> Trajectory | Self:
        if isinstance(key, slice):
            return type(self)(self._runs[key])
        return self._by_id[key] if isinstance(key, str) else self._runs[key]

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)
