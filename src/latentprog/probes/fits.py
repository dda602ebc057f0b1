"""Fitted probes as plain arrays, one for each target, and the choice between penalties."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.exceptions import ConvergenceWarning

from latentprog.probes.attending import step_logits
from latentprog.probes.lbfgs import Batch
from latentprog.probes.precision import full_precision
from latentprog.probes.rows import Rows

L2_PATH = (1.0, 0.1, 0.01, 0.001)


@dataclass
class Fit(Batch):
    """One probe a target. A target without both classes has NaN weights.

    Attributes:
        validation_score: The score that chose `l2`. Where it is NaN, `l2` is the path's first.
        score_std: The standard deviation of the logit on training rows.
    """

    coef: Float[np.ndarray, "target d"]
    intercept: Float[np.ndarray, " target"]
    l2: Float[np.ndarray, " target"]
    converged: Bool[np.ndarray, " target"]
    n_iter: Int[np.ndarray, " target"]
    validation_score: Float[np.ndarray, " target"]
    score_std: Float[np.ndarray, " target"]

    @classmethod
    def unfitted(cls, targets: int, width: int) -> Self:
        coef, nan = np.full((targets, width), np.nan), np.full(targets, np.nan)
        converged, n_iter = np.ones(targets, bool), np.zeros(targets, np.int64)
        return cls(coef, nan.copy(), nan.copy(), converged, n_iter, nan.copy(), nan.copy())

    def logits(self, rows: Rows) -> Float[np.ndarray, "target row"]:
        """Every row's scores: logits, or a quantity's values. NaN for a target with no probe."""
        return rows.logits(self.coef, self.intercept)

    def numbers(self) -> "Fit":
        """The part of this fit that can be stored."""
        return self

    def blank(self, targets: int) -> Self:
        """A fit of the same kind for so many targets, with no probe yet."""
        return self.unfitted(targets, self.coef.shape[1])


@dataclass
class AttentionFit(Fit):
    """A step's logit is the mean of its rows' logits, weighted by the softmax of `query` · row.

    Attributes:
        window: Over how many steps, up to this one, that mean is taken.
    """

    query: Float[np.ndarray, "target d"]
    window: Int[np.ndarray, " target"]

    @classmethod
    def unfitted(cls, targets: int, width: int) -> Self:
        query, window = np.full((targets, width), np.nan), np.ones(targets, np.int64)
        return cls(**vars(Fit.unfitted(targets, width)), query=query, window=window)

    def logits(self, rows: Rows) -> Float[np.ndarray, "target step"]:
        return step_logits(rows, self.query, self.coef, self.intercept, int(self.window.max()))


def fit_from(arrays: Mapping[str, np.ndarray]) -> Fit:
    """The fit whose `vars` these are."""
    return (AttentionFit if "query" in arrays else Fit)(**arrays)


@dataclass(frozen=True)
class Candidates:
    """A fit of every target for each l2. The caller gives each its `validation_score`.

    Attributes:
        score_std: Measures that of some coefficients, which is worth doing only for the chosen.
    """

    fits: list[Fit]
    score_std: Callable[[Float[np.ndarray, "target d"]], Float[np.ndarray, " target"]] | None = None

    @full_precision()
    def best(self) -> Fit:
        """Each target's fit with the highest score. Where that is NaN, it is the first."""
        best, *others = self.fits
        for fit in others:
            is_better = fit.validation_score > best.validation_score
            best[is_better] = fit[is_better]
        if self.score_std:
            is_fitted = ~np.isnan(best.intercept)
            best.score_std[is_fitted] = self.score_std(best.coef[is_fitted])
        if not best.converged.all():
            warnings.warn(
                f"{(~best.converged).sum()} of {len(best.converged)} probes did not converge, and "
                "are flagged in the result. Raise max_iter or the penalty.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return best


def l2_path(l2: float | Sequence[float]) -> Float[np.ndarray, " path"]:
    """The values to try, strongest first: each optimum is then a good start for the next."""
    path = np.unique(np.asarray(l2, dtype=float))[::-1]
    if not (path.size and np.isfinite(path).all() and (path > 0).all()):
        raise ValueError(f"l2 must be a positive number or a sequence of them, not {l2!r}.")
    return path
