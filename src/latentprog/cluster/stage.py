"""The shape that every long stage has, so that the same code runs here or on a cluster."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentprog._extras import needs_extra
from latentprog.cluster.jobs import Job, Pool, Result, map_jobs
from latentprog.cluster.settings import RayCluster


@dataclass(frozen=True)
class Workers:
    """Threads of this process, or a cluster's workers, that hold a started `Stage`."""

    pool: int | Pool
    progress: bool

    def map(
        self,
        method: Callable[[Job], Result],
        jobs: Mapping[str, Job],
        description: str,
        **options: Any,
    ) -> dict[str, Result]:
        """Run a method of the stage on each job. The options are those of `map_jobs`."""
        options |= {"workers": self.pool, "progress": self.progress}
        return map_jobs(method, jobs, description=description, **options)

    def ask(self, method: Callable[[None], Result]) -> Result:
        """Learn from one worker something that needs the model, which only workers load."""
        jobs = {"model": None}
        found = map_jobs(method, jobs, description="Loading", workers=self.pool, progress=False)
        return found["model"]


class Stage:
    """What a worker keeps between jobs, such as a model.

    A subclass has a method for each kind of job, and a method `run` that deals the jobs out from
    the calling process. Each worker of a cluster gets a pickled copy, made before `start`.
    """

    def start(self) -> None:
        """Load what the jobs need."""

    def stop(self) -> None:
        """Let go of what `start` took."""

    @contextmanager
    def on_workers(
        self,
        cluster: RayCluster | None,
        *,
        most: int,
        threads: int = 1,
        uses_gpu: bool = False,
        writes: Iterable[Path | None] = (),
        progress: bool = True,
    ) -> Iterator[Workers]:
        """Start this stage on a cluster's workers, or here if there is no cluster.

        Args:
            cluster: Where to start them.
            most: How many workers the jobs can keep busy.
            threads: How many jobs each runs at once.
            uses_gpu: Whether each should have a GPU, if the cluster has any.
            writes: Folders that they must all share with this process. None is passed over.
            progress: Say what is started, and show progress bars.
        """
        if cluster is None:
            self.start()
            try:
                yield Workers(threads, progress)
            finally:
                self.stop()
            return
        if not isinstance(cluster, RayCluster):
            raise TypeError(
                f"cluster must be a latentprog.RayCluster(...) or None, not {cluster!r}."
            )
        with needs_extra("ray"):
            from latentprog.cluster.workers import ray_workers

        shared = [folder for folder in writes if folder]
        with ray_workers(self, cluster, most, threads, uses_gpu, shared, progress) as pool:
            yield Workers(pool, progress)
