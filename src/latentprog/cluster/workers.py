"""Dealing jobs to Ray actors, and replacing those that die."""

import sys
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, exceptions

from latentprog import __version__
from latentprog.cluster.actor import Actor
from latentprog.cluster.jobs import Job, Outcomes, Result
from latentprog.cluster.settings import Layout, RayCluster, lay_out

# A job that has lost all but the last of these runs alone, so that it takes no other down with it.
MAX_ATTEMPTS = 3
STOP_SECONDS = 60
WORKER_LOST = (
    exceptions.RayActorError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
)


@dataclass(eq=False)
class _Worker:
    """An actor, with its call of `start` until that returns, and the jobs that it was dealt."""

    actor: Any
    starting: Any
    failed_starts: int
    running: dict[Any, str] = field(default_factory=dict)
    waiting: deque[str] = field(default_factory=deque)


class RayWorkers:
    """Actors that each hold a copy of one `Stage`. One gets jobs as soon as it has started."""

    def __init__(self, stage: bytes, layout: Layout, threads: int, markers: list[Path]) -> None:
        self._threads = threads
        self._start_arguments = ray.put(stage), __version__, markers
        self._actor_class: Any = ray.remote(Actor).options(
            num_gpus=layout.gpus, num_cpus=layout.cpus, max_concurrency=threads
        )
        self._workers = [self._start() for _ in range(layout.workers)]

    def outcomes(
        self, work: Callable[[Job], Result], jobs: Mapping[str, Job], groups: Mapping[str, str]
    ) -> Outcomes[Result]:
        """Yield each job once, as it ends. A worker takes the next group when it has room."""
        by_group: dict[str, deque[str]] = {}
        for name in jobs:
            by_group.setdefault(groups[name], deque()).append(name)
        undealt = deque(by_group.values())
        deaths: Counter[str] = Counter()
        while True:
            yield from self._deal(work.__name__, jobs, undealt, deaths)
            if not (undealt or any(worker.running for worker in self._workers)):
                return
            yield from self._collect(undealt, deaths)

    def close(self) -> None:
        """Let idle workers clean up, and end them all."""
        try:
            stops = [w.actor.stop.remote() for w in self._workers if not (w.starting or w.running)]
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        finally:
            for worker in self._workers:
                ray.kill(worker.actor)

    def _deal(
        self,
        method: str,
        jobs: Mapping[str, object],
        undealt: deque[deque[str]],
        deaths: Counter[str],
    ) -> Outcomes[Any]:
        """Fill every worker's room, and yield the jobs that could not be sent."""
        for worker in self._workers:
            for name in self._next_jobs(worker, undealt, deaths):
                try:
                    job = cloudpickle.dumps(jobs[name])
                except Exception as error:  # a run is read from its file here
                    yield name, _outcome(error)
                else:
                    worker.running[worker.actor.run.remote(method, job)] = name

    def _collect(self, undealt: deque[deque[str]], deaths: Counter[str]) -> Outcomes[Any]:
        """Wait for one call to end, and yield the jobs that it settles."""
        calls = {call: w for w in self._workers for call in (w.starting, *w.running) if call}
        (call,), _ = ray.wait(list(calls))
        worker = calls[call]
        try:
            result = ray.get(call)
        except exceptions.RayError as error:
            if isinstance(error, WORKER_LOST):
                deaths.update(lost := self._replace(worker, error))
                if again := [n for n in (*lost, *worker.waiting) if deaths[n] < MAX_ATTEMPTS]:
                    undealt.appendleft(deque(again))
                yield from ((n, _outcome(_deadly(error))) for n in lost if n not in again)
            elif worker.starting:
                raise _own_error(error)  # noqa: B904  (it has its cause)
            else:
                yield worker.running.pop(call), _outcome(_own_error(error))
            return
        if worker.starting:
            worker.starting, worker.failed_starts = None, 0
        else:
            yield worker.running.pop(call), _outcome(cloudpickle.loads(result))

    def _next_jobs(
        self, worker: _Worker, undealt: deque[deque[str]], deaths: Counter[str]
    ) -> Iterator[str]:
        """Jobs for a worker, for as long as it has room."""
        while not worker.starting and len(worker.running) < self._threads:
            if undealt and not worker.waiting:
                worker.waiting = undealt.popleft()
            if not worker.waiting:
                return
            together = [worker.waiting[0], *worker.running.values()]
            if worker.running and any(deaths[name] == MAX_ATTEMPTS - 1 for name in together):
                return
            yield worker.waiting.popleft()

    def _start(self, failed_starts: int = 0) -> _Worker:
        actor = self._actor_class.remote()
        return _Worker(actor, actor.start.remote(*self._start_arguments), failed_starts)

    def _replace(self, worker: _Worker, error: Exception) -> list[str]:
        """Start another in a lost worker's place, and return the jobs that it was running."""
        ray.kill(worker.actor)  # one that is only out of reach must not go on writing
        failed_starts = worker.failed_starts + bool(worker.starting)
        if failed_starts == MAX_ATTEMPTS:
            raise RuntimeError(
                f"A Ray worker died {MAX_ATTEMPTS} times while it started. If it ran out of "
                f"memory, raise gpus_per_worker or cpus_per_worker. Ray said: {error}"
            ) from error
        lost = list(worker.running.values())
        warnings.warn(f"A Ray worker died while running {lost}, and is replaced.", stacklevel=1)
        self._workers[self._workers.index(worker)] = self._start(failed_starts)
        return lost


@contextmanager
def ray_workers(
    stage: object,
    cluster: RayCluster,
    most: int,
    threads: int,
    uses_gpu: bool,
    writes: Iterable[Path],
    progress: bool,
) -> Iterator[RayWorkers]:
    """See `Stage.on_workers`. Ray is left as it was found: connected or not."""
    pickled = cloudpickle.dumps(stage)
    with ExitStack() as exits:
        if not ray.is_initialized():
            _connect(cluster.address)
            exits.callback(ray.shutdown)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        layout = lay_out(cluster, nodes, threads, uses_gpu)
        layout = layout._replace(workers=min(layout.workers, max(most, 1)))
        markers = [folder / f".{uuid.uuid4().hex}.shared" for folder in writes]
        for marker in markers:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
            exits.callback(marker.unlink, missing_ok=True)
        if progress:
            print(
                f"Starting {layout.workers} Ray workers, each with {layout.gpus:g} GPUs and "
                f"{layout.cpus:g} CPUs. They wait while other jobs hold those.",
                file=sys.stderr,
            )
        workers = RayWorkers(pickled, layout, threads, markers)
        exits.callback(workers.close)
        yield workers


def _connect(address: str) -> None:
    try:
        ray.init(address=address)
    except ConnectionError as error:
        raise ConnectionError(
            f"There is no Ray cluster at {address!r}. Start one with `ray start --head`, or call "
            f"`ray.init()` first to use this machine alone. Ray said: {error}"
        ) from error


def _own_error(error: Exception) -> BaseException:
    """The error as the job raised it, caused by Ray's copy, which has the worker's traceback."""
    own: BaseException = getattr(error, "cause", error)
    if own is not error:
        own.__cause__ = error
    return own


def _deadly(error: Exception) -> RuntimeError:
    return RuntimeError(
        f"This job's worker died {MAX_ATTEMPTS} times, the last time running it alone. It may need "
        f"more memory than a worker has. Ray said: {error}"
    )


def _outcome(value: Any) -> Callable[[], Any]:
    """A call that returns a job's result, or raises its error."""
    future: Future[Any] = Future()
    (future.set_exception if isinstance(value, BaseException) else future.set_result)(value)
    return future.result
