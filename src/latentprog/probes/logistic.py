"""The penalised log-loss of many targets on shared rows, and a model of its Hessian.

Where bfloat16 is fast, most passes round their products to it. That blurs a logit by a share of
its size, so such a pass computes only the change since an anchor: a point whose logits and
gradient are known exactly. The nearer the anchor, the smaller the blur.
"""

import numpy as np
import torch
from jaxtyping import Float, Int, Int8
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad, softplus

from latentprog.probes.lbfgs import Point
from latentprog.probes.moments import measure
from latentprog.probes.precision import has_fast_bfloat16
from latentprog.probes.rows import Rows, default_memory_gb
from latentprog.probes.spectrum import Spectrum

# Targets share one scaling, except for a feature whose spread in a target's rows is this far off.
SHARED_SCALE_RANGE = 10
MIN_UNEXPLAINED_VARIANCE = 0.1
MIN_CURVATURE = 1e-12
SAMPLE_ROWS = 16_384
MASSIVE_SIZE = 10  # times the median row's squared norm
MAX_MASSIVE_ROWS = 512
LEAST_L2_TO_ROUND = 1e-4
# Rounding pays once the products, and not the reading of the rows, are most of a pass.
FEWEST_TARGETS_TO_ROUND, FEWEST_VALUES_TO_ROUND = 8, 2**18


class LogisticObjective:
    """Mean log-loss + l2/2 · ‖w‖² for each target, on features standardised over its own rows.

    A target's parameters are its weights, in units that all targets share as far as they can,
    followed by its logit at the mean of its rows. Every target needs both classes. The Hessian is
    modelled on the covariance of every `gram_stride`-th row, or for None on a sketch of it.
    """

    def __init__(
        self,
        rows: Rows,
        signs: Int8[Tensor, "target row"],
        weights: Float[Tensor, " row"],
        *,
        gram_stride: int | None,
    ) -> None:
        self._rows, self._signs, self._weights = rows, signs, weights
        moments = measure(rows, signs, weights, SAMPLE_ROWS, gram_stride)
        self._total, self._mean, self._prevalence = moments.total, moments.mean, moments.prevalence
        self._l2 = torch.zeros_like(self._total)
        varies = moments.std > 0
        shared = moments.std.where(varies, torch.nan).nanmedian(dim=0).values.nan_to_num(torch.inf)
        is_typical = (moments.std / shared).log().abs() < np.log(SHARED_SCALE_RANGE)
        self._scale = torch.where(varies, 1 / shared.where(is_typical, moments.std), 0)
        self._penalty = torch.where(varies, (moments.std * self._scale).square(), 1)
        # Rounding must be small beside each feature's spread, and not be all that l2 holds back.
        is_near = (moments.mean.abs() <= SHARED_SCALE_RANGE * moments.std) | ~varies
        self._may_round = (
            has_fast_bfloat16(rows.device)
            and len(signs) >= FEWEST_TARGETS_TO_ROUND
            and rows.count * rows.width >= FEWEST_VALUES_TO_ROUND
            and 4 * signs.numel() <= 1e9 * default_memory_gb(rows.device) / 2
            and bool(is_near.all())
        )
        self.is_rounding = False
        self._label_covariance = moments.label_covariance * self._scale

        # The first anchor is at no weights, where every logit is 0 and the gradient is known.
        off_half = (0.5 - moments.prevalence).float()[:, None]
        mean_gradient = off_half * self._mean - moments.label_covariance
        self._anchor_gradient = mean_gradient * self._total[:, None]

        sample, usage = moments.sample, moments.sample_weights
        sample -= usage @ sample
        sample *= usage.sqrt()[:, None]
        self._spread, sample = sample, sample / shared
        if moments.covariance is None:
            self._spectrum = Spectrum.sketched(sample)
        else:
            self._spectrum = Spectrum.of(moments.covariance.div_(shared).div_(shared[:, None]))
        sizes = torch.linalg.vector_norm(sample, dim=1).square() / usage
        largest = sizes.topk(min(MAX_MASSIVE_ROWS, len(sizes)))
        massive = largest.indices[largest.values > MASSIVE_SIZE * sizes.median()]
        self._massive = pad(sample[massive] / usage[massive, None].sqrt(), (0, 1), value=1)
        self._massive_usage = usage[massive]

    def discriminant(self, l2: Float[Tensor, " target"]) -> Float[Tensor, "target parameter"]:
        """Ridge regression, scaled to logits: the optimum, if each class's rows were Gaussian."""
        prevalence = self._prevalence.float()
        label_variance = prevalence * (1 - prevalence)
        covariance = self._spectrum.rotate(self._label_covariance)
        # The log-loss curves by about the label variance that the fit leaves unexplained.
        unexplained = torch.ones_like(prevalence)
        for _ in range(6):
            curvature = label_variance * unexplained.clamp(min=MIN_UNEXPLAINED_VARIANCE)
            weights = covariance / (curvature[:, None] * self._spectrum.eigenvalues + l2[:, None])
            separation = vecdot(weights, covariance) / label_variance
            unexplained = 1 / (1 + label_variance * separation)
        bias = self._prevalence.logit().float() - (0.5 - prevalence) * separation
        return torch.cat([self._spectrum.rotate_back(weights), bias[:, None]], dim=1)

    def start(self, l2: Float[Tensor, " target"], least_l2: float) -> Point:
        """The discriminant, or no weights at all for a target where that is better."""
        self.is_rounding = self._may_round and least_l2 >= LEAST_L2_TO_ROUND
        if self.is_rounding:
            self._anchor_logits = torch.zeros_like(self._signs, dtype=torch.float32)
            self._anchor_coef = torch.zeros_like(self._mean)
            self._anchor_bias = torch.zeros_like(self._total)[:, None]
        self._l2 = l2
        point = self.evaluate(torch.arange(len(l2), device=l2.device), self.discriminant(l2))
        p = self._prevalence
        constant = Point(
            parameters=pad(p.logit().float()[:, None], (self._rows.width, 0)),
            value=-(p * p.log() + (1 - p) * (1 - p).log()),
            gradient=pad(-self._label_covariance, (0, 1)),
            curvature=(p * (1 - p)).float(),
        )
        is_worse = ~(point.value < constant.value)
        point[is_worse] = constant[is_worse]
        return point

    def change_l2(self, point: Point, l2: Float[Tensor, " target"]) -> None:
        """Change the penalty, and update `point` to match without a pass over the rows."""
        _add_penalty(point, (l2 - self._l2)[:, None] * self._penalty)
        self._l2 = l2

    def evaluate(
        self,
        targets: Int[Tensor, " target"],
        parameters: Float[Tensor, "target parameter"],
        anchors: bool = False,
    ) -> Point:
        """One pass over the rows: two matrix products a block, while it is in cache.

        With `anchors`, the pass is exact, and its point becomes these targets' anchor.
        """
        mean, scale, total = self._mean[targets], self._scale[targets], self._total[targets]
        coef = parameters[:, :-1] * scale
        bias = (parameters[:, -1] - vecdot(coef, mean))[:, None]
        if is_rounded := self.is_rounding and not anchors:
            factor = (coef - self._anchor_coef[targets]).bfloat16()
            shift, gradient = bias - self._anchor_bias[targets], self._anchor_gradient[targets]
        else:
            # MKL multiplies a few rows several times slower than it does one row, or sixteen.
            factor = pad(coef, (0, 0, 0, max(16 - len(coef), 0))) if len(coef) > 1 else coef
            shift, gradient = bias, torch.zeros_like(coef)
        sums = torch.zeros(3, len(targets), dtype=self._prevalence.dtype, device=coef.device)
        for place, block in self._rows.blocks(
            factor.dtype, keeps=is_rounded or not self.is_rounding
        ):
            logits = (factor @ block.T)[: len(coef)].float().add_(shift)
            against = self._signs[:, place].index_select(0, targets).neg_().float()
            if is_rounded:
                logits += (known := self._anchor_logits[:, place].index_select(0, targets))
                known = known.mul_(against).sigmoid_()
            elif anchors:
                self._anchor_logits[:, place].index_copy_(0, targets, logits)
            margin = logits.mul_(against)
            error = margin.sigmoid()
            residual = against.mul_(self._weights[place]) * error
            change = torch.addcmul(residual, against, known, value=-1) if is_rounded else residual
            gradient += change.to(block.dtype) @ block
            weights = against.abs_()
            loss = softplus(margin).mul_(weights)
            curvature = error.addcmul_(error, error, value=-1).mul_(weights)
            sums += torch.stack([loss.sum(dim=1), residual.sum(dim=1), curvature.sum(dim=1)])
        if anchors:
            self._anchor_coef[targets], self._anchor_bias[targets] = coef, bias
            self._anchor_gradient[targets] = gradient
        value, slope, curvature = sums / total
        slope = slope.float()[:, None]
        gradient = torch.cat([(gradient / total[:, None] - slope * mean) * scale, slope], dim=1)
        point = Point(parameters, value, gradient, curvature.float().clamp(min=MIN_CURVATURE))
        _add_penalty(point, self._l2[targets, None] * self._penalty[targets])
        return point

    def precondition(
        self,
        targets: Int[Tensor, " target"],
        point: Point,
        vectors: Float[Tensor, "*any target parameter"],
    ) -> Float[Tensor, "*any target parameter"]:
        """Solve with the Hessian that a target would have if p(1-p) were the same on every row."""
        curvature = point.curvature[:, None]
        diagonal = curvature * self._spectrum.eigenvalues + self._l2[targets, None]
        weights = self._spectrum.rotate_back(self._spectrum.rotate(vectors[..., :-1]) / diagonal)
        return torch.cat([weights, vectors[..., -1:] / curvature], dim=-1)

    def hidden_gap(
        self, point: Point, direction: Float[Tensor, "target parameter"]
    ) -> Float[Tensor, " target"]:
        """What may still be gained on massive rows, beyond what a quadratic model promises.

        Once the probe is sure of such rows, their loss is a flat exponential tail that the
        preconditioner takes for a steep bowl. So the gain is estimated with their own curvature.
        """
        p = (point.parameters @ self._massive.T).sigmoid()
        slope = point.curvature[:, None] * (direction @ self._massive.T).abs()
        curvature = (p * (1 - p)).clamp(min=slope + MIN_CURVATURE)
        return (slope.square() / (2 * curvature)) @ self._massive_usage

    def in_row_units(
        self, parameters: Float[Tensor, "target parameter"]
    ) -> tuple[Float[np.ndarray, "target d"], Float[np.ndarray, " target"]]:
        """The coefficients and intercepts that apply to the rows as they were given."""
        parts = (parameters[:, :-1] * self._scale, parameters[:, -1], self._mean, self._rows.origin)
        coef, at_mean, mean, origin = (part.cpu().double() for part in parts)
        return coef.numpy(), (at_mean - vecdot(coef, mean + origin)).numpy()

    def score_std(self, coef: Float[np.ndarray, "target d"]) -> Float[np.ndarray, " target"]:
        """The standard deviation of each logit, on a sample of the rows."""
        logits = torch.from_numpy(coef).float().to(self._spread.device) @ self._spread.T
        return np.asarray(torch.linalg.vector_norm(logits, dim=1).cpu())


def _add_penalty(point: Point, strength: Float[Tensor, "target d"]) -> None:
    weights = point.parameters[:, :-1]
    point.value += vecdot(weights, strength * weights) / 2
    point.gradient[:, :-1] += strength * weights
