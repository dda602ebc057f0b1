"""Counting what a model saw or wrote, but a run cannot hold: images, say."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from latentprog.trajectories.trajectory import Trajectory

Arguments = ParamSpec("Arguments")
Run = TypeVar("Run", bound=Trajectory | None)

_COUNTS: ContextVar[dict[str, int]] = ContextVar("omitted")


def omit(kind: str, count: int = 1) -> None:
    """Note that the run that is being read has to do without something."""
    if count:
        counts = _COUNTS.get({})
        counts[kind] = counts.get(kind, 0) + count


def counts_omissions(read: Callable[Arguments, Run]) -> Callable[Arguments, Run]:
    """Put what a reader and its helpers `omit` into its run's `metadata["omitted"]`."""

    @wraps(read)
    def counting(*arguments: Arguments.args, **options: Arguments.kwargs) -> Run:
        counts: dict[str, int] = {}
        before = _COUNTS.set(counts)
        try:
            run = read(*arguments, **options)
        finally:
            _COUNTS.reset(before)
        if counts and run is not None:
            run.metadata["omitted"] = counts
        return run

    return counting
