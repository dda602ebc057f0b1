"""The first pass over the rows: each target's scaling, the rows' covariance, and a sample."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int8
from torch import Tensor

from latentprog.metrics.inputs import widest_float
from latentprog.probes.labels import distinct
from latentprog.probes.rows import Rows, refuse_non_finite
from latentprog.probes.spectrum import add_lower_gram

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
        covariance: The lower triangle of that of the rows, weighted likewise, if it was asked for.
    """

    total: Float[Tensor, " target"]
    prevalence: Float[Tensor, " target"]
    mean: Float[Tensor, "target d"]
    std: Float[Tensor, "target d"]
    label_covariance: Float[Tensor, "target d"]
    sample: Float[Tensor, "sample d"]
    sample_weights: Float[Tensor, " sample"]
    covariance: Float[Tensor, "d d"] | None


def measure(
    rows: Rows,
    signs: Int8[Tensor, "target row"],
    weights: Float[Tensor, " row"],
    sample_size: int,
    gram_stride: int | None = None,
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

    total, signed_total = (
        torch.stack([(weights * mask).sum(dtype=widest_float(device)) for mask in masks]),
        zeros(len(signs)),
    )
    shares = (torch.from_numpy(np.bincount(mask_of)).to(device) / total).float()
    gram = torch.zeros((rows.width,) * 2 if gram_stride else 0, device=device)
    gram_total, gram_sum = zeros(), zeros(rows.width)
    sums, squares = zeros(len(masks), rows.width), zeros(len(masks), rows.width)
    signed_sums = zeros(len(signs), rows.width)
    low, drawn_here = 0, drawn.cpu()
    for place, block in rows.blocks():
        high = int(torch.searchsorted(drawn_here, place.stop))
        torch.index_select(block, 0, drawn[low:high] - place.start, out=sample[low:high])
        low = high
        masked, signed = masks[:, place] * weights[place], signs[:, place] * weights[place]
        signed_total += signed.sum(dim=1)
        signed_sums += signed @ block
        sums += masked @ block
        squares += masked @ block.square()
        if gram_stride:
            some, usage = block[::gram_stride], (shares @ masked)[::gram_stride]
            add_lower_gram(gram, some, usage)
            gram_total += usage.sum()
            gram_sum += usage @ some
    refuse_non_finite(squares)

    centre = (gram_sum / gram_total).nan_to_num().float()
    usage = shares @ masks[:, drawn].float() * weights[drawn]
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
        covariance=gram.div_(gram_total.clamp(min=1e-30)).addr_(centre, centre, alpha=-1)
        if gram_stride
        else None,
    )
