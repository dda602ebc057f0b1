"""The linear probe."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Shaped
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from latentprog._bundles import Arrays
from latentprog._files import StoredFormat
from latentprog.metrics.inputs import Values, as_numpy, check_binary, checked_weights
from latentprog.metrics.ranking import auc
from latentprog.probes.estimator import Estimator
from latentprog.probes.labels import Signs, to_signs
from latentprog.probes.rows import VALIDATION_MEMORY_SHARE, ReadFrom, Rows
from latentprog.probes.solver import (
    MAX_ITER,
    TOL,
    Candidates,
    Fit,
    Solver,
    check_solver,
    has_both_classes,
    l2_path,
    logistic_path,
)


class LinearProbe(ClassifierMixin, Estimator):
    """Logistic regression for one or many binary targets, solved to convergence.

    Each target minimises mean log-loss + `l2`/2 · ‖w‖², on features standardised over its own
    training rows. The intercept is free. All targets share each pass over the rows, so fitting
    hundreds together costs little more than the matrix products.

    Args:
        l2: The penalty, or several to choose from by validation AUC, for each target.
        solver: "ridge" screens in one pass, with ridge regression scaled to logits.
        tol: A fit stops when it estimates its objective to be this close to the optimum.
        max_iter: The most passes over the rows for each `l2`.
        device: Where to compute. The default is a GPU if there is one.
        memory_gb: The budget for copies of `x` on that device; the rest is streamed.
        model: The name of the model whose rows the probe reads.
        model_fingerprint: Identifies that model's weights.
        layer: The layer that it reads.
        property: The property that it predicts.
        k: How many steps ahead it predicts.

    Attributes:
        coef_: [target, d], in the units of `x`.
        intercept_: [target].
        l2_: [target], the penalty used.
        converged_: [target].
        n_iter_: [target].
        validation_auc_: [target], NaN without validation rows of both classes.
        score_std_: [target], the standard deviation of the logit on training rows.
    """

    _format = StoredFormat("latentprog.probe", 1)

    def __init__(
        self,
        l2: float | Sequence[float] = 1e-3,
        *,
        solver: Solver = "logistic",
        tol: float = TOL,
        max_iter: int = MAX_ITER,
        device: str | torch.device | None = None,
        memory_gb: float | None = None,
        model: str | None = None,
        model_fingerprint: str | None = None,
        layer: int | None = None,
        property: str | None = None,
        k: int | None = None,
    ) -> None:
        self.l2 = l2
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.device = device
        self.memory_gb = memory_gb
        self.model = model
        self.model_fingerprint = model_fingerprint
        self.layer = layer
        self.property = property
        self.k = k

    def fit(
        self,
        x: Values | Rows,
        y: Values,
        sample_weight: Values | None = None,
        *,
        validation: tuple[Values | Rows, Values] | None = None,
        progress: bool = True,
    ) -> Self:
        """Fit one probe for each column of `y`.

        Args:
            x: [row, d]: an array, a memory map, a tensor, or `Rows.from_store(...)`.
            y: [row] or [row, target], of 0 and 1. NaN leaves a row out of that target.
            sample_weight: [row].
            validation: Held-out `(x, y)`, which a choice between several `l2` needs.
            progress: Count the passes over the rows if the fit takes long.
        """
        if len(self._penalties()) > 1 and validation is None:
            raise ValueError("To choose between several l2, pass validation=(x, y) to fit.")
        share = 0 if validation is None else VALIDATION_MEMORY_SHARE
        rows, labels = self._rows(x, share=1 - share), as_numpy(y)
        self._stated().check(rows.read_from)
        signs = _checked_signs(labels, rows.count)
        weights = None if sample_weight is None else checked_weights(sample_weight, rows.count)
        _report_one_class(has_both_classes(signs, weights))

        if validation is not None:
            held_out = self._rows(validation[0], rows.width, share)
            self._stated().filled_by(rows.read_from).check(held_out.read_from)
            truth = _checked_signs(as_numpy(validation[1]), held_out.count)
            if len(truth) != len(signs):
                raise ValueError(f"y has {len(signs)} targets, but validation has {len(truth)}.")
            truth_or_nan = np.array([np.nan, 1, 0], np.float32)[truth]

        candidates = self._candidates(rows, signs, weights, progress=progress)
        if validation is not None:
            for fit in candidates.fits:
                fit.validation_score[:] = auc(truth_or_nan.T, fit.logits(held_out).T)
        return self._adopt(candidates.best(), labels.ndim == 1, rows.read_from)

    def decision_function(self, x: Values | Rows) -> Float[np.ndarray, "row *target"]:
        """The logits: [row] if `y` was [row], else [row, target]."""
        check_is_fitted(self)
        rows = self._rows(x, self.n_features_in_)
        self._read_from().check(rows.read_from)
        logits = rows.logits(self.coef_, self.intercept_)
        return logits[0] if self._single_target else logits.T

    def predict_proba(self, x: Values | Rows) -> Float[np.ndarray, "row column"]:
        """As in scikit-learn: P(0) and P(1) if `y` was [row], else each target's P(1)."""
        logits = self.decision_function(x).astype(float)
        return np.asarray(expit(np.stack([-logits, logits], 1) if self._single_target else logits))

    def predict(self, x: Values | Rows) -> Shaped[np.ndarray, "row *target"]:
        """The likelier class, 0 or 1."""
        return (self.decision_function(x) > 0).astype(np.int64)

    def _penalties(self) -> Float[np.ndarray, " path"]:
        """The values of l2 to choose from, or an error if the settings are bad."""
        check_solver(self.solver)
        return l2_path(self.l2)

    def _candidates(
        self,
        rows: Rows,
        signs: Signs,
        weights: Float[np.ndarray, " row"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        """A fit for each penalty. `l2` fixes each target's, or with NaN leaves it the first."""
        path = self._penalties()
        return logistic_path(
            rows,
            signs,
            path if l2 is None else np.nan_to_num(l2, nan=path[0])[None],
            weights=weights,
            solver=self.solver,
            tol=self.tol,
            max_iter=self.max_iter,
            progress=progress,
        )

    def _learnt(self) -> tuple[dict[str, Any], Arrays]:
        fit = Fit(
            self.coef_,
            self.intercept_,
            self.l2_,
            self.converged_,
            self.n_iter_,
            self.validation_auc_,
            self.score_std_,
        )
        return {"single_target": self._single_target, "fitted_on": self._fitted_on}, vars(fit)

    def _restore(self, header: Mapping[str, Any], arrays: Arrays) -> Self:
        fitted_on = ReadFrom(*header.get("fitted_on", ()))
        return self._adopt(Fit(**arrays), header["single_target"], fitted_on)

    @classmethod
    def from_fit(cls, fit: Fit, **settings: Any) -> Self:
        """Wrap the solver's result for one target. `settings` go to the constructor."""
        if not np.isnan(fit.l2[0]):
            settings["l2"] = float(fit.l2[0])
        return cls(**settings)._adopt(fit, single_target=True)

    def _stated(self) -> ReadFrom:
        return ReadFrom(self.model, self.model_fingerprint, self.layer)

    def _read_from(self) -> ReadFrom:
        """The model and layer as stated, or else those of the store that it was fitted on."""
        return self._stated().filled_by(getattr(self, "_fitted_on", ReadFrom()))

    def _adopt(self, fit: Fit, single_target: bool, fitted_on: ReadFrom = ReadFrom()) -> Self:  # noqa: B008
        self._fitted_on = fitted_on
        self.coef_, self.intercept_, self.l2_ = fit.coef, fit.intercept, fit.l2
        self.converged_, self.n_iter_ = fit.converged, fit.n_iter
        self.validation_auc_, self.score_std_ = fit.validation_score, fit.score_std
        self.classes_ = np.array([0, 1])
        self.n_features_in_: int = fit.coef.shape[1]
        self._single_target = single_target
        return self

    def _rows(self, x: Values | Rows, width: int | None = None, share: float = 1) -> Rows:
        if not isinstance(x, Rows):
            x = x if isinstance(x, torch.Tensor) else as_numpy(x)
            if x.ndim != 2 or not x.shape[1]:
                raise ValueError(f"x must have shape [row, d], not {tuple(x.shape)}.")
            memory_gb = None if self.memory_gb is None else share * self.memory_gb
            x = Rows.from_array(x, device=self.device, memory_gb=memory_gb)
        if width is not None and x.width != width:
            raise ValueError(f"The probe reads {width} features, but x has {x.width}.")
        return x


def _checked_signs(y: Float[np.ndarray, "row *target"], n_rows: int) -> Signs:
    if y.ndim not in (1, 2) or len(y) != n_rows or not y.size:
        raise ValueError(
            f"x has {n_rows} rows and y has shape {y.shape}. "
            "y must be [row] or [row, target], and neither may be empty."
        )
    check_binary(y)
    return np.ascontiguousarray(to_signs(y).reshape(n_rows, -1).T)


def _report_one_class(is_fittable: np.ndarray) -> None:
    if not is_fittable.any():
        raise ValueError("y has only one class among its known rows. A probe needs both 0 and 1.")
    if not is_fittable.all():
        warnings.warn(
            f"Targets {np.flatnonzero(~is_fittable).tolist()} have only one class among their "
            "known rows, so their coefficients and scores are NaN.",
            stacklevel=3,
        )
