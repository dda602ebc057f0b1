"""The penalised log-loss of many targets on shared rows, and a model of its Hessian."""

from contextlib import nullcontext

import numpy as np
import torch
from jaxtyping import Float, Int, Int8
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad, softplus

from latentprog.probes.lbfgs import Point
from latentprog.probes.moments import measure
from latentprog.probes.precision import has_tensor_cores, in_two_parts, tensor_cores
from latentprog.probes.rows import Rows
from latentprog.probes.spectrum import Spectrum

# Targets share one scaling, except for a feature whose spread in a target's rows is this far off.
SHARED_SCALE_RANGE = 10
MIN_UNEXPLAINED_VARIANCE = 0.1
MIN_CURVATURE = 1e-12
SCORE_STD_ROWS = 16_384
MASSIVE_SIZE = 10  # times the median row's squared norm
MAX_MASSIVE_ROWS = 512
LEAST_L2_TO_ROUND = 1e-4


class LogisticObjective:
    """Mean log-loss + l2/2 · ‖w‖² for each target, on features standardised over its own rows.

    A target's parameters are its weights, in units that all targets share as far as they can,
    followed by its logit at the mean of its rows. Every target needs both classes.
    """

    def __init__(
        self,
        rows: Rows,
        signs: Int8[Tensor, "target row"],
        weights: Float[Tensor, " row"],
        *,
        sample_size: int,
        rank: int,
    ) -> None:
        self._rows, self._signs, self._weights = rows, signs, weights
        moments = measure(rows, signs, weights, sample_size)
        self._total, self._mean, self._prevalence = moments.total, moments.mean, moments.prevalence
        self._l2 = torch.zeros_like(self._total)
        varies = moments.std > 0
        shared = moments.std.where(varies, torch.nan).nanmedian(dim=0).values.nan_to_num(torch.inf)
        is_typical = (moments.std / shared).log().abs() < np.log(SHARED_SCALE_RANGE)
        self._scale = torch.where(varies, 1 / shared.where(is_typical, moments.std), 0)
        self._penalty = torch.where(varies, (moments.std * self._scale).square(), 1)
        # Rounding must be small beside each feature's spread, and not be all that l2 holds back.
        is_near = (moments.mean.abs() <= SHARED_SCALE_RANGE * moments.std) | ~varies
        self._may_round = has_tensor_cores(rows.device) and bool(is_near.all())
        self.uses_tensor_cores = False
        self._label_covariance = moments.label_covariance * self._scale

        sample, usage = moments.sample, moments.sample_weights
        sample -= usage @ sample
        sample *= usage.sqrt()[:, None]
        stride = -(-len(sample) // SCORE_STD_ROWS)
        self._spread = sample[::stride] / usage[::stride].sum().sqrt()
        self._spectrum = Spectrum(sample.div_(shared), rank)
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
        self.uses_tensor_cores = self._may_round and least_l2 >= LEAST_L2_TO_ROUND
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
        self, targets: Int[Tensor, " target"], parameters: Float[Tensor, "target parameter"]
    ) -> Point:
        """One pass over the rows: two matrix products a block, while it is in cache."""
        mean, scale, total = self._mean[targets], self._scale[targets], self._total[targets]
        coef = parameters[:, :-1] * scale
        bias = (parameters[:, -1] - vecdot(coef, mean))[:, None]
        # MKL multiplies a few rows several times slower than it does one row, or sixteen.
        padded = pad(coef, (0, 0, 0, max(16 - len(coef), 0))) if len(coef) > 1 else coef
        gradient = torch.zeros_like(coef)
        sums = torch.zeros(3, len(targets), dtype=self._prevalence.dtype, device=coef.device)
        # Tensor cores round the rows alike in every pass, which only blurs them a little. Rounded
        # coefficients would make the objective jump.
        products = tensor_cores if self.uses_tensor_cores else nullcontext
        padded = in_two_parts(coef) if self.uses_tensor_cores else padded
        for place, block in self._rows.blocks():
            with products():
                logits = padded @ block.T
            if self.uses_tensor_cores:
                logits[: len(coef)] += logits[len(coef) :]
            against = self._signs[:, place].index_select(0, targets).neg_().float()
            margin = logits[: len(coef)].add_(bias).mul_(against)
            error = margin.sigmoid()
            residual = against.mul_(self._weights[place]) * error
            weights = against.abs_()
            loss = softplus(margin).mul_(weights)
            curvature = error.addcmul_(error, error, value=-1).mul_(weights)
            sums += torch.stack([loss.sum(dim=1), residual.sum(dim=1), curvature.sum(dim=1)])
            with products():
                gradient.addmm_(residual, block)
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
        vectors: Float[Tensor, "target parameter"],
    ) -> Float[Tensor, "target parameter"]:
        """Solve with the Hessian that a target would have if p(1-p) were the same on every row."""
        curvature = point.curvature[:, None]
        diagonal = curvature * self._spectrum.eigenvalues + self._l2[targets, None]
        weights = self._spectrum.rotate_back(self._spectrum.rotate(vectors[:, :-1]) / diagonal)
        return torch.cat([weights, vectors[:, -1:] / curvature], dim=1)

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
