"""Intervals from resampling tasks, since the rows of one task are not independent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import maximum, minimum
from scipy.special import ndtri, stdtrit

from latentprog.metrics.calibration import resampled_brier, resampled_ece
from latentprog.metrics.cases import Cases, is_paired, ratio, score_targets
from latentprog.metrics.inputs import Values, as_numpy, on_host
from latentprog.metrics.ranking import resampled_auc

# With fewer tasks, all of them fall on one side by chance more than 5% of the time.
MIN_TASKS = 5
UNDERPOWERED_TASKS = 20


@dataclass(frozen=True)
class Estimate:
    """A statistic with its 95% interval. Subtract two from one bootstrap for a paired difference.

    The interval is the percentile interval, stretched by Student's t for the number of tasks:
    unstretched, it is too narrow for a few dozen tasks or fewer. Under five tasks it is NaN.

    Attributes:
        samples: The statistic on the data, then on each resample. NaN where it is undefined.
        n_tasks: How many tasks bear on it.
        variance_factor: How far the true variance may exceed that of the resamples.
    """

    samples: Float[np.ndarray, "*target sample"]
    n_tasks: Int[np.ndarray, "*target"] | int
    variance_factor: float = 1.0

    @property
    def value(self) -> Float[np.ndarray, "*target"]:
        """The statistic on the data itself."""
        return self.samples[..., 0][()]

    @property
    def low(self) -> Float[np.ndarray, "*target"]:
        """The lower end of the interval."""
        return self._bounds[0]

    @property
    def high(self) -> Float[np.ndarray, "*target"]:
        """The upper end of the interval."""
        return self._bounds[1]

    def columns(self, name: str, lowest: float = 0, highest: float = 1) -> dict[str, np.ndarray]:
        """The value and its interval, cut to the statistic's range, as columns of a table."""
        low, high = (bound.clip(lowest, highest) for bound in self._bounds)
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        n = np.where(np.asarray(self.n_tasks) >= MIN_TASKS, self.n_tasks, np.nan)
        stretch = stdtrit(n - 1, 0.975) / ndtri(0.975) * np.sqrt(self.variance_factor * n / (n - 1))
        ordered = np.sort(self.samples[..., 1:])  # NaN sorts last
        last = np.maximum(np.isfinite(ordered).sum(axis=-1, keepdims=True) - 1, 0)
        low, high = (
            np.take_along_axis(ordered, np.rint(share * last).astype(int), -1)[..., 0]
            for share in (0.025, 0.975)
        )
        return self.value + stretch * (low - self.value), self.value + stretch * (high - self.value)

    def __sub__(self, other: Self) -> Self:
        n_tasks = np.minimum(self.n_tasks, other.n_tasks)
        return type(self)(self.samples - other.samples, n_tasks, self.variance_factor)

    def __repr__(self) -> str:
        value, low, high = (np.round(part, 3) for part in (self.value, self.low, self.high))
        with np.printoptions(threshold=6):
            return f"Estimate(value={value}, low={low}, high={high})"


class TaskBootstrap:
    """Statistics with intervals over tasks. All share the resamples, so differences are paired.

    Args:
        tasks: [row], the task of each row.
        resamples: How many times the tasks are drawn.
        seed: Decides the draws.
        variance_factor: How far the true variance may exceed that of the resamples, as it does
            when scores were cross-fitted.

    Attributes:
        tasks: [task], the distinct tasks, sorted.
        draws: [sample, task], how often each counts: once in row 0, and as drawn in the others.
    """

    def __init__(
        self, tasks: Values, resamples: int = 1000, seed: int = 0, *, variance_factor: float = 1.0
    ) -> None:
        labels = np.asarray(on_host(tasks))
        if labels.ndim != 1 or not labels.size or resamples < 1:
            raise ValueError(
                "tasks must hold one label for each row, and resamples must be at least 1; "
                f"got shape {labels.shape} and {resamples=}."
            )
        self.tasks, self._task_of_row = np.unique(labels, return_inverse=True)
        self._variance_factor = variance_factor
        n_tasks = len(self.tasks)
        drawn = np.random.default_rng(seed).integers(n_tasks, size=(resamples, n_tasks))
        cells = (drawn + n_tasks * np.arange(resamples)[:, None]).ravel()
        counts = np.bincount(cells, minlength=resamples * n_tasks).reshape(resamples, n_tasks)
        self.draws = np.vstack([np.ones(n_tasks), counts])

    def auc(self, y: Values, scores: Values, *, strata: Values | None = None) -> Estimate:
        """`latentprog.metrics.auc` with its interval. Each of the `strata` lies within a task."""
        return self._of_targets(resampled_auc, y, scores, strata)

    def concordance(self, y: Values, scores: Values, *, strata: Values | None = None) -> Estimate:
        """`latentprog.metrics.concordance` with its interval. See `auc` for the `strata`."""
        return self._of_targets(resampled_auc, y, scores, strata, is_binary=False)

    def brier(self, y: Values, probabilities: Values) -> Estimate:
        """`latentprog.metrics.brier` with its interval."""
        return self._of_targets(resampled_brier, y, probabilities)

    def ece(self, y: Values, probabilities: Values) -> Estimate:
        """`latentprog.metrics.ece` with its interval."""
        return self._of_targets(resampled_ece, y, probabilities)

    def share(self, parts: Values, wholes: Values, tasks: Values | None = None) -> Estimate:
        """The sum of `parts` over the sum of `wholes`, which are both [row].

        `tasks` gives each row's task, if these are other rows than the bootstrap was made for.
        """
        part, whole = (self._by_task(values, tasks) for values in (parts, wholes))
        return self.estimate(ratio(self.draws @ part, self.draws @ whole), np.count_nonzero(whole))

    def mean(self, values: Values, tasks: Values | None = None) -> Estimate:
        """The mean over tasks of each task's mean. NaN is left out. See `share` for `tasks`."""
        known = ~np.isnan(as_numpy(values))
        sums = self._by_task(np.where(known, as_numpy(values), 0), tasks)
        counts = self._by_task(known, tasks)
        return self.share(sums / counts.clip(1), counts > 0, self.tasks)

    def estimate(self, samples: Float[np.ndarray, "*target sample"], n_tasks: Values) -> Estimate:
        """Your own statistic, from its value under each row of `draws`, and the tasks behind it."""
        return Estimate(samples, np.asarray(n_tasks)[()], self._variance_factor)

    def places(self, tasks: Values) -> Int[np.ndarray, " row"]:
        """The column of `draws` for each of some tasks."""
        labels = np.asarray(on_host(tasks))
        places = np.searchsorted(self.tasks, labels).clip(max=len(self.tasks) - 1)
        if (unknown := labels[self.tasks[places] != labels]).size:
            raise ValueError(f"The bootstrap has no task {unknown[0]!r}.")
        return places

    def _by_task(self, values: Values, tasks: Values | None) -> Float[np.ndarray, " task"]:
        places, numbers = (
            self._task_of_row if tasks is None else self.places(tasks),
            as_numpy(values),
        )
        if numbers.shape != places.shape:
            raise ValueError(f"The values have shape {numbers.shape}, but tasks has {len(places)}.")
        return np.bincount(places, numbers, len(self.tasks))

    def _of_targets(
        self,
        metric: Callable[[Cases, np.ndarray], np.ndarray],
        y: Values,
        scores: Values,
        strata: Values | None = None,
        is_binary: bool = True,
    ) -> Estimate:
        def tasks_and_samples(cases: Cases) -> np.ndarray:
            return np.append(min(tasks_by_class(cases)), metric(cases, self.draws))

        found = score_targets(
            tasks_and_samples, y, scores, None, self._task_of_row, strata, is_binary
        )
        return self.estimate(found[..., 1:], found[..., 0].astype(int))

    def __repr__(self) -> str:
        samples, tasks = self.draws.shape
        rows = len(self._task_of_row)
        return f"TaskBootstrap(rows={rows}, tasks={tasks}, resamples={samples - 1})"


def tasks_by_class(cases: Cases) -> tuple[int, int]:
    """How many tasks hold a positive, and how many a negative. With strata, only pairs count.

    A quantity is cut in two where that leaves the most tasks on its scarcer side.
    """
    if cases.strata is not None:
        count = np.count_nonzero(np.bincount(cases.tasks, is_paired(cases.labels, cases.strata)))
        return int(count), int(count)
    if cases.labels.dtype == bool:
        holds = np.bincount(2 * cases.tasks + cases.labels) > 0
        return int(holds[1::2].sum()), int(holds[::2].sum())
    if not len(cases.tasks):
        return 0, 0
    tasks = np.unique(cases.tasks)
    lowest, highest = (np.sort(end(cases.labels, cases.tasks, tasks)) for end in (minimum, maximum))
    above = len(tasks) - np.searchsorted(highest, lowest, "right")
    below = np.searchsorted(lowest, lowest, "right")
    best = np.minimum(above, below).argmax()
    return int(above[best]), int(below[best])
