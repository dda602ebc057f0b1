"""One target's known rows, and the loop that scores many targets."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from latentprog.metrics.inputs import Values, as_numpy, check_binary, checked_weights, label_codes

Result = TypeVar("Result")

# With fewer rows than this, NumPy holds the interpreter lock too long for threads to help.
MIN_ROWS_FOR_THREADS = 20_000


class Cases(NamedTuple):
    """The rows whose label is known. `tasks` and `strata` count from 0.

    With `strata`, an AUC counts only the pairs of rows that share one. `labels` are True
    and False, or else the numbers of a quantity, whose AUC is its concordance.
    """

    labels: Shaped[np.ndarray, " row"]
    scores: Float[np.ndarray, " row"]
    weights: Float[np.ndarray, " row"]
    tasks: Int[np.ndarray, " row"]
    strata: Int[np.ndarray, " row"] | None = None


def map_targets(work: Callable[[int], Result], targets: Sequence[int], rows: int) -> list[Result]:
    """Apply `work` to each target, on all cores if there are enough rows."""
    threads = torch.get_num_threads()
    if rows < MIN_ROWS_FOR_THREADS or min(threads, len(targets)) < 2:
        return [work(target) for target in targets]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, targets))


def score_targets(
    metric: Callable[[Cases], ArrayLike],
    y: Values,
    scores: Values,
    sample_weight: Values | None = None,
    tasks: Int[np.ndarray, " row"] | None = None,
    strata: Values | None = None,
    is_binary: bool = True,
) -> np.ndarray:
    """Apply `metric` to `y` and `scores` of shape [row], or to each column of [row, target].

    It sees no case at all for a target whose scores are all NaN, such as an unfitted probe's.
    """
    y, scores = as_numpy(y), as_numpy(scores)
    if y.shape != scores.shape or y.ndim not in (1, 2):
        raise ValueError(
            f"y has shape {y.shape} and the scores {scores.shape}. "
            "Both must be [row], or both [row, target]."
        )
    n_rows = len(y)
    weights = np.ones(n_rows) if sample_weight is None else checked_weights(sample_weight, n_rows)
    row_tasks = np.zeros(n_rows, np.int64) if tasks is None else tasks
    if len(row_tasks) != n_rows:
        raise ValueError(f"y has {n_rows} rows, but tasks has {len(row_tasks)}.")
    codes = None if strata is None else label_codes(strata, n_rows, "strata").numpy()
    labels, values = np.atleast_2d(y.T), np.atleast_2d(scores.T)

    def score(target: int) -> ArrayLike:
        label, value = np.ascontiguousarray(labels[target]), values[target]
        if is_binary:
            check_binary(label)
        known = np.flatnonzero(~np.isnan(label))
        value = value[known]
        if np.isnan(value).all():
            known, value = known[:0], value[:0]
        if np.isnan(value).any():
            raise ValueError(f"Target {target} has NaN scores on rows whose label is known.")
        own = None if codes is None else codes[known]
        label = label[known] == 1 if is_binary else label[known]
        return metric(Cases(label, value, weights[known], row_tasks[known], own))

    results = np.array(map_targets(score, range(len(labels)), n_rows))
    return results if y.ndim == 2 else results[0]


def is_paired(
    labels: Shaped[np.ndarray, " row"], strata: Int[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """Whether each row's stratum holds different labels."""
    any_one = np.empty(strata.max(initial=0) + 1, labels.dtype)
    any_one[strata] = labels
    return np.asarray(np.bincount(strata, labels != any_one[strata])[strata] > 0)


def weighted_mean(values: np.ndarray, weights: ArrayLike = 1.0) -> np.ndarray:
    """The mean over the first axis, such as that of folds, with NaN left out."""
    counted = np.asarray(weights, float) * ~np.isnan(values)
    return ratio(np.nansum(values * counted, axis=0), counted.sum(axis=0))


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """The quotient, and NaN where there is nothing to divide by."""
    return np.asarray(np.divide(numerator, np.where(np.equal(denominator, 0), np.nan, denominator)))
