"""The first pass over the rows: each target's scaling, and a sample for the covariance."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int8
from torch import Tensor

from latentprog.metrics.inputs import widest_float
from latentprog.probes.labels import distinct
from latentprog.probes.rows import Rows, refuse_non_finite

# Below this share of the mean square, a variance from float32 sums is rounding error.
CONSTANT_VARIANCE = 1e-6


@dataclass(frozen=True)
class Moments:
    """Weighted statistics of each target's own rows, relative to the rows' origin.

    Attributes:
        total: The weight of the target's rows.
        prevalence: The share of that weight on positives.
        std: Zero for a constant feature.
        label_covariance: The covariance of each feature with the 0/1 label.
        sample: Rows drawn at random from those that some target uses.
        sample_weights: How much the targets use each of those, summing to 1.
    """

    total: Float[Tensor, " target"]
    prevalence: Float[Tensor, " target"]
    mean: Float[Tensor, "target d"]
    std: Float[Tensor, "target d"]
    label_covariance: Float[Tensor, "target d"]
    sample: Float[Tensor, "sample d"]
    sample_weights: Float[Tensor, " sample"]


def measure(
    rows: Rows,
    signs: Int8[Tensor, "target row"],
    weights: Float[Tensor, " row"],
    sample_size: int,
) -> Moments:
    """Take the moments of all targets in one pass. Targets with the same rows share the work."""
    device = rows.device
    first, mask_of = distinct(np.packbits((target != 0).cpu().numpy()) for target in signs)
    masks = signs[first].abs_().view(torch.bool)
    used = (masks.any(dim=0) & (weights > 0)).nonzero()[:, 0]
    order = torch.randperm(len(used), generator=torch.Generator().manual_seed(0))
    drawn = used[order[:sample_size].sort().values.to(device)]
    sample = torch.empty(len(drawn), rows.width, device=device)

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=widest_float(device), device=device)

    total, signed_total = zeros(len(masks)), zeros(len(signs))
    sums, squares = zeros(len(masks), rows.width), zeros(len(masks), rows.width)
    signed_sums = zeros(len(signs), rows.width)
    low, drawn_here = 0, drawn.cpu()
    for place, block in rows.blocks():
        high = int(torch.searchsorted(drawn_here, place.stop))
        torch.index_select(block, 0, drawn[low:high] - place.start, out=sample[low:high])
        low = high
        masked, signed = masks[:, place] * weights[place], signs[:, place] * weights[place]
        total += masked.sum(dim=1)
        signed_total += signed.sum(dim=1)
        signed_sums += signed @ block
        sums += masked @ block
        squares += masked @ block.square()
    refuse_non_finite(squares)

    shares = torch.from_numpy(np.bincount(mask_of)).to(device) / total
    usage = shares.float() @ masks[:, drawn].float() * weights[drawn]
    mean, mean_square = (sums / total[:, None])[mask_of], (squares / total[:, None])[mask_of]
    variance = mean_square - mean.square()
    variance[variance <= CONSTANT_VARIANCE * mean_square] = 0
    total = total[mask_of]
    mean_sign = signed_total / total
    label_covariance = (signed_sums / total[:, None] - mean_sign[:, None] * mean) / 2
    return Moments(
        total=total.float(),
        prevalence=(mean_sign + 1) / 2,
        mean=mean.float(),
        std=variance.sqrt().float(),
        label_covariance=label_covariance.float(),
        sample=sample,
        sample_weights=usage / usage.sum(),
    )
