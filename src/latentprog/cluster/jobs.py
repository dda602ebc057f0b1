"""The one function that maps jobs over workers: threads of this process, or a Ray cluster's."""

import hashlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path
from traceback import clear_frames, format_exception_only
from typing import Protocol, TypeVar

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")
Outcomes = Generator[tuple[str, Callable[[], Result]], None, None]
"""Each job's name, with a call that returns its result or raises its error."""

# So many failures in a row have a common cause, such as a full disk.
MAX_FAILURES_IN_A_ROW = 10
MAX_FAILURES_LISTED = 100


class Pool(Protocol):
    """Workers in other processes."""

    def outcomes(
        self, work: Callable[[Job], Result], jobs: Mapping[str, Job], groups: Mapping[str, str]
    ) -> Outcomes[Result]: ...


class Failures:
    """The errors of jobs, kept so that the others can go on. Leaving its `with` block raises them.

    The first is raised, with a note on every job that failed.
    """

    def __init__(self) -> None:
        self._first: Exception | None = None
        self._notes: list[str] = []

    def add(self, errors: Mapping[str, Exception], heading: str) -> None:
        if errors:
            listed = [
                f"{name}: {''.join(format_exception_only(error)).strip()}"
                for name, error in errors.items()
            ]
            if (more := len(listed) - MAX_FAILURES_LISTED) > 0:
                listed[MAX_FAILURES_LISTED:] = [f"and {more:,} more"]
            self._first = self._first or next(iter(errors.values()))
            self._notes.append("\n  ".join([f"{heading} Failed:", *listed]))

    def __enter__(self) -> "Failures":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if self._first:
            error = raised or self._first
            for note in self._notes:
                error.add_note(note)
            if raised is None:
                raise error


def released(error: Exception) -> Exception:
    """An error without the variables of its traceback, whose tensors may fill a GPU."""
    seen: list[BaseException] = [error]
    for each in seen:
        clear_frames(each.__traceback__)
        if type(each).__name__.endswith("MemoryError"):  # A frame's closure outlasts even that.
            each.__traceback__ = None
        seen += [e for e in (each.__cause__, each.__context__) if e is not None and e not in seen]
    return error


def map_jobs(
    work: Callable[[Job], Result],
    jobs: Mapping[str, Job],
    *,
    description: str,
    workers: int | Pool = 1,
    progress: bool = True,
    groups: Mapping[str, str] | None = None,
    claims: Path | None = None,
    failures: Failures | None = None,
) -> dict[str, Result]:
    """Run `work` on each named job, and return the results by name, in the jobs' order.

    A job that fails does not stop the others. The first error is raised at the end, so `work`
    should store whatever must outlive it. A job whose worker died runs again.

    Args:
        work: On a cluster, a method of the `Stage` that the workers hold.
        jobs: By a name that tells the user which one failed.
        description: Labels the progress bar.
        workers: A number of threads, or a cluster's workers.
        progress: Show the progress bar.
        groups: Each job's group, such as its task. A group goes to one worker of a cluster.
        claims: A folder of locks, through which single-threaded processes divide the same jobs.
            Each still runs every job, after any other that is at it, so `work` must see what
            is done.
        failures: Gets the errors, and those jobs are left out of the results.
    """
    group_of = groups or {name: name for name in jobs}
    results: dict[str, Result] = {}
    errors: dict[str, Exception] = {}
    streak = _Streak(group_of[name] for name in jobs)
    with (
        closing(_outcomes(work, jobs, workers, group_of, claims)) as outcomes,
        tqdm(total=len(jobs), desc=description, disable=not (progress and jobs)) as bar,
    ):
        for name, outcome in outcomes:
            try:
                results[name] = outcome()
            except Exception as error:
                errors[name] = released(error)
                bar.set_postfix(failed=len(errors), refresh=False)
            streak.count(group_of[name], failed=name in errors)
            if streak.is_hopeless:
                break
            bar.update()
    with Failures() as now:
        if failures is None or streak.is_hopeless:
            failures = now
        failures.add(errors, f"{description}: {len(results)} of {len(jobs)} finished.")
    return {name: results[name] for name in jobs if name in results}


class _Streak:
    """The latest failures in a row. One bad group's must not stop the groups that may succeed."""

    def __init__(self, groups: Iterable[str]) -> None:
        self._unfinished = Counter(groups)
        self._failed: Counter[str] = Counter()

    def count(self, group: str, failed: bool) -> None:
        self._unfinished[group] -= 1
        if not self._unfinished[group]:
            del self._unfinished[group]
        if failed:
            self._failed[group] += 1
        else:
            self._failed.clear()

    @property
    def is_hopeless(self) -> bool:
        failed = self._failed
        if len(failed) >= MAX_FAILURES_IN_A_ROW:
            return True
        is_all_that_is_left = bool(self._unfinished) and self._unfinished.keys() <= failed.keys()
        return is_all_that_is_left and failed.total() >= MAX_FAILURES_IN_A_ROW


def _outcomes(
    work: Callable[[Job], Result],
    jobs: Mapping[str, Job],
    workers: int | Pool,
    groups: Mapping[str, str],
    claims: Path | None,
) -> Outcomes[Result]:
    if not isinstance(workers, int):
        yield from workers.outcomes(work, jobs, groups)
    elif workers != 1:
        pool = ThreadPoolExecutor(workers)
        try:
            names = {pool.submit(work, job): name for name, job in jobs.items()}
            yield from ((names[future], future.result) for future in as_completed(names))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        # In the caller's thread, where Ctrl-C and torch's thread-local modes reach the work.
        for name in jobs if claims is None else _claimed(jobs, claims):
            yield name, partial(work, jobs[name])


def _claimed(names: Iterable[str], folder: Path) -> Iterator[str]:
    """Each name while its lock is held. Those that another process holds come last."""
    for wait in (False, True):
        taken = []
        for name in names:
            path = folder / hashlib.sha256(name.encode()).hexdigest()[:16]
            try:
                with FileLock(path, blocking=wait):
                    yield name
            except Timeout:
                taken.append(name)
        names = taken
