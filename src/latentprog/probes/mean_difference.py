"""The probe whose direction is the difference between the classes' means."""

import numpy as np
import torch
from jaxtyping import Float

from latentprog.probes.fits import Candidates, Fit
from latentprog.probes.labels import Signs, has_both_classes
from latentprog.probes.linear import LinearProbe
from latentprog.probes.moments import measure
from latentprog.probes.precision import full_precision
from latentprog.probes.probe import Probe
from latentprog.probes.rows import Rows

# As a share of all the variance along the direction, so that separable classes get finite logits.
MIN_VARIANCE_WITHIN = 1e-4


class MeanDifferenceProbe(LinearProbe):
    """A probe along μ₁ − μ₀, the mean positive row less the mean negative one.

    It has no penalty to choose. `coef_` is that difference, scaled so that the scores are logits
    if each class is Gaussian along it. So it has probabilities, and works wherever a `LinearProbe`
    does. Its arguments, methods and attributes are those of `LinearProbe`, and `l2_` is NaN.
    """

    __init__ = Probe.__init__  # which has no penalty and no solver

    def _penalties(self) -> Float[np.ndarray, " path"]:
        return np.array([np.nan])

    def _candidates(
        self,
        rows: Rows,
        labels: Signs,
        weights: Float[np.ndarray, " row"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        fit = Fit.unfitted(len(labels), rows.width)
        if (fittable := has_both_classes(labels, weights)).any():
            found = _solve(rows, labels[fittable], weights)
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
