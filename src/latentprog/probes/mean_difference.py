"""The probe whose direction is the difference between the classes' means."""

import numpy as np
import torch
from jaxtyping import Float

from latentprog.probes.labels import Signs
from latentprog.probes.linear import LinearProbe
from latentprog.probes.moments import measure
from latentprog.probes.precision import full_precision
from latentprog.probes.rows import Rows
from latentprog.probes.solver import Candidates, Fit, has_both_classes

# As a share of all the variance along the direction, so that separable classes get finite logits.
MIN_VARIANCE_WITHIN = 1e-4


class MeanDifferenceProbe(LinearProbe):
    """A probe along μ₁ − μ₀, the mean positive row less the mean negative one.

    It has no penalty to choose. `coef_` is that difference, scaled so that the scores are logits
    if each class is Gaussian along it. So it has probabilities, and works wherever a `LinearProbe`
    does. Its arguments, methods and attributes are those of `LinearProbe`, and `l2_` is NaN.
    """

    def __init__(
        self,
        *,
        device: str | torch.device | None = None,
        memory_gb: float | None = None,
        model: str | None = None,
        model_fingerprint: str | None = None,
        layer: int | None = None,
        property: str | None = None,
        k: int | None = None,
    ) -> None:
        self.device, self.memory_gb = device, memory_gb
        self.model, self.model_fingerprint = model, model_fingerprint
        self.layer, self.property, self.k = layer, property, k

    def _penalties(self) -> Float[np.ndarray, " path"]:
        return np.array([np.nan])

    def _candidates(
        self,
        rows: Rows,
        signs: Signs,
        weights: Float[np.ndarray, " row"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        fit = Fit.unfitted(len(signs), rows.width)
        if (fittable := has_both_classes(signs, weights)).any():
            found = _solve(rows, signs[fittable], weights)
            fit.coef[fittable], fit.intercept[fittable], fit.score_std[fittable] = found
        return Candidates([fit])


@full_precision()
def _solve(
    rows: Rows, signs: Signs, weights: Float[np.ndarray, " row"] | None
) -> list[Float[np.ndarray, "target *d"]]:
    """Each target's coefficients, its intercept, and the standard deviation of its logit."""
    labels, row_weights = rows._labelled(signs, weights)
    moments = measure(rows, labels, row_weights, sample_size=1)
    share = moments.prevalence
    balance = share * (1 - share)
    difference = moments.label_covariance / balance.float()[:, None]
    centre = torch.linalg.vecdot(difference, moments.mean)
    variance = torch.zeros_like(share)
    for place, block in rows.blocks():
        squares = (difference @ block.T - centre[:, None]).square()
        variance += (squares * labels[:, place].abs()) @ row_weights[place] / moments.total

    gap = difference.to(share.dtype).square().sum(dim=1)  # between the classes' mean scores
    within = (variance - balance * gap**2).maximum(MIN_VARIANCE_WITHIN * variance)
    scale = torch.where(within > 0, gap / within, 0)
    coef = difference * scale[:, None]
    midpoint = centre + (0.5 - share) * gap
    parts = (coef, share.logit() - scale * midpoint, scale * variance.sqrt(), rows.origin)
    coef, at_origin, score_std, origin = (part.cpu().double() for part in parts)
    return [part.numpy() for part in (coef, at_origin - coef @ origin, score_std)]
