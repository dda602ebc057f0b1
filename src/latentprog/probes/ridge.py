"""The probe of real-valued targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.base import RegressorMixin
from torch import Tensor

from latentprog._files import StoredFormat
from latentprog._progress import delayed_bar
from latentprog.metrics.cases import ratio
from latentprog.metrics.inputs import Values, checked_weights, widest_float
from latentprog.probes.fits import Candidates, Fit, l2_path
from latentprog.probes.labels import distinct, report_unfittable, varies
from latentprog.probes.moments import CONSTANT_VARIANCE
from latentprog.probes.precision import full_precision
from latentprog.probes.probe import Probe, by_target, check_same_targets
from latentprog.probes.rows import Rows, refuse_non_finite
from latentprog.probes.spectrum import add_lower_gram


@dataclass(eq=False, repr=False)
class RidgeProbe(RegressorMixin, Probe):
    """Ridge regression for one or many real-valued targets, solved exactly.

    Each target minimises its mean squared error + `l2` · ‖w‖², on features standardised over its
    own training rows. The intercept is free. One pass over the rows serves every penalty, and all
    the targets that are known on the same rows.

    Args:
        l2: The penalty, or several to choose from by validation error, for each target. The other
            arguments are those of `LinearProbe`.

    Attributes:
        coef_: [target, d], in the units of `x` and `y`.
        intercept_: [target].
        l2_: [target], the penalty used.
        validation_score_: [target], the validation R², or in a sweep the concordance.
        score_std_: [target], the standard deviation of the prediction on training rows.
    """

    _format = StoredFormat("latentprog.probe.ridge", 1)
    _LEARNT: ClassVar = Probe._LEARNT | {"validation_score": "validation_score_"}

    validation_score_: ClassVar[Float[np.ndarray, " target"]]

    l2: float | Sequence[float] = 1e-3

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
            y: [row] or [row, target]. NaN leaves a row out of that target.
            sample_weight: [row].
            validation: Held-out `(x, y)`, which a choice between several `l2` needs.
            progress: Count the passes over the rows if the fit takes long.
        """
        rows, held_out = self._training_rows(x, validation and validation[0])
        values = _checked_values(y, rows)
        weights = None if sample_weight is None else checked_weights(sample_weight, rows.count)
        report_unfittable(varies(values, weights), "a constant value", "at least two values")
        if validation and held_out:
            check_same_targets(values, truth := _checked_values(validation[1], held_out))
        candidates = self._candidates(rows, values, weights, progress=progress)
        if held_out:
            spread = np.square(_centred(truth, np.ones(held_out.count))[0]).sum(axis=1)
            for fit in candidates.fits:
                errors = np.nansum(np.square(fit.logits(held_out) - truth), axis=1)
                fit.validation_score[:] = 1 - ratio(errors, spread) + 0 * fit.intercept
        return self._adopt(candidates.best(), np.ndim(y) == 1, rows.read_from)

    def predict(self, x: Values | Rows) -> Float[np.ndarray, "row *target"]:
        """The predicted values: [row] if `y` was [row], else [row, target]."""
        return self._scores(x)

    def _penalties(self) -> Float[np.ndarray, " path"]:
        return l2_path(self.l2)

    @full_precision()
    def _candidates(
        self,
        rows: Rows,
        labels: Float[np.ndarray, "target row"],
        weights: Float[np.ndarray, " row"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        path = np.broadcast_to(path := self._path(l2), (len(path), len(labels)))
        weights = np.ones(rows.count) if weights is None else weights / weights.mean()
        fits, sums = [Fit.unfitted(len(labels), rows.width) for _ in path], _Sums(rows)
        groups = list(_groups(labels, varies(labels, weights)))
        for targets in delayed_bar("Fitting", "passes", progress, groups):
            own_weights = weights * ~np.isnan(labels[targets[0]])
            centred, means = _centred(labels[targets], own_weights)
            correlations, cross, mean, scale = sums.over(own_weights, centred)
            for fit, l2s in zip(fits, path[:, targets], strict=True):
                solved = _solve(correlations, cross, l2s)
                coef = (solved * scale).cpu().double().numpy()
                fit.coef[targets], fit.l2[targets] = coef, l2s
                fit.intercept[targets] = means - coef @ mean
                # wᵀCw, since (C + l2)·w is `cross`.
                spread = (solved * cross).sum(1).cpu().numpy() - l2s * solved.square().sum(
                    1
                ).cpu().numpy()
                fit.score_std[targets] = np.sqrt(spread.clip(0))
        return Candidates(fits)


class _Sums:
    """The sums of weighted rows and of their products, which follow the weights as they change.

    Targets that are known on nearly the same rows, as those of one quantity at each k are, then
    pay only for the rows in which they differ.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows, self._weights = rows, np.zeros(rows.count)
        zeros = torch.zeros(rows.width, dtype=widest_float(rows.device), device=rows.device)
        self._gram, self._sum, self._size = zeros.diag(), zeros.clone(), zeros

    def over(
        self, weights: Float[np.ndarray, " row"], centred: Float[np.ndarray, "target row"]
    ) -> tuple[Float[Tensor, "d d"], Float[Tensor, "target d"], np.ndarray, Float[Tensor, " d"]]:
        """The lower correlations, the standardised xᵀy, the mean row, and each feature's scale."""
        rows, change = self._rows, weights - self._weights
        if np.count_nonzero(change) >= np.count_nonzero(weights):
            change = weights
            for each in (self._gram, self._sum, self._size):
                each.zero_()
        self._weights, total = weights, weights.sum()
        changes = torch.from_numpy(change).float().to(rows.device)
        # Each target is brought to a size of 1, so that float32 holds it whatever its unit.
        sizes = np.abs(centred).max(axis=1, keepdims=True)
        y = (
            torch.from_numpy(centred / sizes * weights.astype(centred.dtype))
            .float()
            .to(rows.device)
        )
        cross = self._gram.new_zeros(len(y), rows.width)
        for place, block in rows.blocks():
            cross += y[:, place] @ block
            own = changes[place]
            if not change[place].all():
                changed = np.flatnonzero(change[place])
                block, own = block[changed], own[changed]
            if len(own):
                add_lower_gram(self._gram, block, own)
                self._sum += own @ block
                self._size += own.abs() @ block.square()
        refuse_non_finite(self._size)
        mean = self._sum / total
        covariance = torch.addr(self._gram / total, mean, mean, alpha=-1)
        variance = covariance.diagonal()
        scale = torch.where(variance > CONSTANT_VARIANCE * self._size / total, variance.rsqrt(), 0)
        cross -= y.sum(dim=1, dtype=mean.dtype)[:, None] * mean
        cross *= torch.from_numpy(sizes / total).to(cross) * scale
        mean_row = mean.cpu().double() + rows.origin.cpu().double()
        return covariance.mul_(scale).mul_(scale[:, None]), cross, mean_row.numpy(), scale


def _solve(
    correlations: Float[Tensor, "d d"],
    cross: Float[Tensor, "target d"],
    l2s: Float[np.ndarray, " target"],
) -> Float[Tensor, "target d"]:
    """A few Cholesky factors, one a penalty, cost less than one eigendecomposition for all."""
    solved = torch.empty_like(cross)
    for l2 in np.unique(l2s):
        ridged, own = correlations.clone(), torch.from_numpy(l2s == l2)
        ridged.diagonal().add_(l2)
        factor, fault = torch.linalg.cholesky_ex(ridged)
        if fault:
            raise ValueError(f"l2={l2} is lost in the rounding of these rows. Raise it.")
        solved[own] = torch.cholesky_solve(cross[own].T, factor).T
    return solved


def _groups(
    values: Float[np.ndarray, "target row"], is_fittable: Bool[np.ndarray, " target"]
) -> Iterator[np.ndarray]:
    """The targets that are known on the same rows, from those with the fewest rows."""
    targets = np.flatnonzero(is_fittable)
    first, group = distinct(np.isnan(values[target]) for target in targets)
    unknown = [np.isnan(values[target]).sum() for target in targets[first]]
    return (targets[group == number] for number in np.argsort(unknown)[::-1])


def _centred(
    values: Float[np.ndarray, "target row"], weights: Float[np.ndarray, " row"]
) -> tuple[Float[np.ndarray, "target row"], Float[np.ndarray, " target"]]:
    """Each target less its mean, with 0 where it is unknown, and that mean."""
    is_known = ~np.isnan(values)
    known = np.where(is_known, values, 0)
    means = np.nan_to_num(ratio(known @ weights, is_known @ weights))
    return (known - means[:, None].astype(known.dtype)) * is_known, means


def _checked_values(y: Values, rows: Rows) -> Float[np.ndarray, "target row"]:
    values = by_target(y, rows.count)
    if np.isinf(values).any():
        raise ValueError("y must hold finite numbers, or NaN for unknown, but it holds infinity.")
    return np.ascontiguousarray(values, np.promote_types(values.dtype, np.float32))
