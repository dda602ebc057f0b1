"""The coordinates in which a contrastive probe trains, and the weights from which it starts."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


class Whitening:
    """Centred rows on their principal axes, with every variance above a floor brought to 1."""

    def __init__(self, rows: Float[Tensor, "row d"], groups: Int[Tensor, " row"]) -> None:
        is_wide = len(rows) < rows.shape[1]
        values, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        kept = values > 1e-12 * values[-1]
        values, vectors = values[kept], vectors[:, kept]
        components = vectors * values.sqrt() if is_wide else rows @ vectors

        # Axes below the floor are mostly noise, and whitening them would overfit. It follows the
        # quieter axes' variance within groups, so that loud nuisance cannot bury a clean signal.
        within = (values - _between(components, groups).square().sum(0)).clamp(min=0)
        floor = min(2 * within.mean(), 10 * within.quantile(0.25)) if len(values) else 0
        scale = (values + floor).rsqrt()
        self.coordinates = (components * scale).float()
        # Wide rows' axes are rowsᵀ · vectors / √values. Only W is ever mapped through them.
        self._span = rows if is_wide else None
        self._axes = vectors * (scale / values.sqrt() if is_wide else scale)

    def undo(self, weights: Float[Tensor, "dim rank"]) -> Float[Tensor, "dim d"]:
        """The map on the original features that equals `weights` on the coordinates."""
        mapped: Tensor = weights[:, : self._axes.shape[1]].double() @ self._axes.T
        return mapped if self._span is None else mapped @ self._span


def discriminants(
    x: Float[Tensor, "probe row rank"], groups: Int[Tensor, " row"], dim: int, seed: int
) -> Float[Tensor, "probe dim rank"]:
    """The leading linear discriminants of whitened rows, scaled so that a weight is about 1."""
    between = _between(x, groups)
    # The rows are whitened, so an eigenvalue is the share of variance that lies between groups.
    shares, vectors = torch.linalg.eigh(between @ between.mT)
    shares, vectors = shares[:, -dim:], vectors[..., -dim:]
    vectors = vectors.where(vectors[:, :1] >= 0, -vectors)  # signs are otherwise arbitrary
    within = (1 - shares).clamp(min=1e-3)
    # Adam steps each weight equally, so spread the discriminants evenly over the rows of W.
    turn = torch.empty(dim, shares.shape[1])
    torch.nn.init.orthogonal_(turn, generator=torch.Generator().manual_seed(seed))
    start: Tensor = turn.to(x) @ (vectors * within[:, None].rsqrt()).mT @ between
    return start * start.square().mean((1, 2), keepdim=True).clamp(min=1e-30).rsqrt()


def _between(
    x: Float[Tensor, "*probe row rank"], groups: Int[Tensor, " row"]
) -> Float[Tensor, "*probe group rank"]:
    """Each group's mean times the root of its size: a factor of the scatter between groups."""
    groups = groups.to(x.device)
    sizes = groups.bincount()
    sums = x.new_zeros(*x.shape[:-2], len(sizes), x.shape[-1]).index_add_(-2, groups, x)
    return sums / sizes[:, None].sqrt()
