"""The Brier score and the expected calibration error, and their task resamples."""

import numpy as np
from jaxtyping import Float

from latentprog.metrics.cases import Cases, ratio, score_targets
from latentprog.metrics.inputs import Values

BINS = 10
_ONE_TASK = np.ones((1, 1))


def brier(y: Values, probabilities: Values, sample_weight: Values | None = None) -> np.ndarray:
    """The mean squared error of P(1). The shapes are those of `auc`."""
    return score_targets(
        lambda cases: resampled_brier(cases, _ONE_TASK)[0], y, probabilities, sample_weight
    )


def ece(y: Values, probabilities: Values, sample_weight: Values | None = None) -> np.ndarray:
    """The mean gap between P(1) and the share of positives, over 10 bins of equal width."""
    return score_targets(
        lambda cases: resampled_ece(cases, _ONE_TASK)[0], y, probabilities, sample_weight
    )


def resampled_brier(cases: Cases, draws: Float[np.ndarray, "resample task"]) -> np.ndarray:
    _check_probabilities(cases)
    errors = cases.weights * np.square(cases.scores - cases.labels)
    by_task = [np.bincount(cases.tasks, part, draws.shape[1]) for part in (errors, cases.weights)]
    return ratio(draws @ by_task[0], draws @ by_task[1])


def resampled_ece(cases: Cases, draws: Float[np.ndarray, "resample task"]) -> np.ndarray:
    rows, predicted, positive = draws @ reliability_bins(cases, draws.shape[1])
    return ratio(np.abs(predicted - positive).sum(axis=1), rows.sum(axis=1))


def reliability_bins(cases: Cases, n_tasks: int) -> Float[np.ndarray, "3 task bin"]:
    """The rows, the sum of their probabilities, and the positives, in each task and bin."""
    _check_probabilities(cases)
    cells = cases.tasks * BINS + np.minimum((cases.scores * BINS).astype(np.int64), BINS - 1)
    parts = (cases.weights, cases.weights * cases.scores, cases.weights * cases.labels)
    return np.stack([np.bincount(cells, part, n_tasks * BINS) for part in parts]).reshape(
        3, -1, BINS
    )


def _check_probabilities(cases: Cases) -> None:
    if cases.scores.min(initial=0) < 0 or cases.scores.max(initial=0) > 1:
        raise ValueError("Probabilities must lie between 0 and 1. Are these logits?")
