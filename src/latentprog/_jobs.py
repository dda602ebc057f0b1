"""The one function that maps jobs over workers."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from typing import TypeVar

from tqdm.auto import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")

# So many failures in a row have a common cause, such as a full disk.
MAX_FAILURES_IN_A_ROW = 10


def map_jobs(
    work: Callable[[Job], Result],
    jobs: Mapping[str, Job],
    *,
    description: str,
    workers: int = 1,
    progress: bool = True,
) -> dict[str, Result]:
    """Run `work` on each named job, and return the results by name, in the jobs' order.

    A job that fails does not stop the others. The first error is raised at the end, with a note
    on each job that failed, so `work` should store whatever must outlive it.
    """
    results: dict[str, Result] = {}
    failures: dict[str, Exception] = {}
    in_a_row = 0
    with (
        closing(_outcomes(work, jobs, workers)) as outcomes,
        tqdm(total=len(jobs), desc=description, disable=not (progress and jobs)) as bar,
    ):
        for name, outcome in outcomes:
            try:
                results[name] = outcome()
                in_a_row = 0
            except Exception as error:
                failures[name] = error
                in_a_row += 1
                if in_a_row == MAX_FAILURES_IN_A_ROW:
                    break
            bar.update()
    if failures:
        first = next(iter(failures.values()))
        listing = "".join(f"\n  {name}: {error!r}" for name, error in failures.items())
        first.add_note(f"{description}: {len(results)} of {len(jobs)} finished. Failed:{listing}")
        raise first
    return {name: results[name] for name in jobs}


def _outcomes(
    work: Callable[[Job], Result], jobs: Mapping[str, Job], workers: int
) -> Generator[tuple[str, Callable[[], Result]], None, None]:
    """Yield each job's name with a call that returns its result or raises its error."""
    if workers == 1:
        # In the caller's thread, where Ctrl-C and torch's thread-local modes reach the work.
        yield from ((name, partial(work, job)) for name, job in jobs.items())
        return
    pool = ThreadPoolExecutor(workers)
    try:
        names = {pool.submit(work, job): name for name, job in jobs.items()}
        yield from ((names[future], future.result) for future in as_completed(names))
    finally:
        pool.shutdown(cancel_futures=True)
