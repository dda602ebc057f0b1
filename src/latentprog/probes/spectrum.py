"""One eigendecomposition of the rows' covariance, which preconditions every target and l2."""

import torch
from jaxtyping import Float
from torch import Tensor

GRAM_PANEL = 256


class Spectrum:
    """The leading `rank` eigenpairs of `sample.T @ sample`, with the rest taken as equal.

    `rotate` gives coordinates in which that matrix is the diagonal `eigenvalues`, and
    `rotate_back` undoes it.
    """

    def __init__(self, sample: Float[Tensor, "sample d"], rank: int) -> None:
        count, width = sample.shape
        self._complete = rank >= width
        self._vectors: Tensor
        if self._complete:
            values, self._vectors = torch.linalg.eigh(lower_gram(sample))
        else:
            sketch = torch.randn(count, rank, generator=torch.Generator().manual_seed(0))
            basis = torch.linalg.qr(sample.T @ sketch.to(sample.device)).Q
            basis = torch.linalg.qr(sample.T @ (sample @ basis)).Q
            values, vectors = torch.linalg.eigh(lower_gram(sample @ basis))
            self._vectors = basis @ vectors
            tail = (torch.linalg.vector_norm(sample).square() - values.sum()) / (width - rank)
            values = torch.cat([values, tail.expand(width)])
        self.eigenvalues = values.clamp(min=0)

    def rotate(self, vectors: Float[Tensor, "target d"]) -> Float[Tensor, "target coordinate"]:
        leading = vectors @ self._vectors
        if self._complete:
            return leading
        return torch.cat([leading, vectors - leading @ self._vectors.T], dim=1)

    def rotate_back(self, rotated: Float[Tensor, "target coordinate"]) -> Float[Tensor, "target d"]:
        rank = self._vectors.shape[1]
        vectors = rotated[:, :rank] @ self._vectors.T
        return vectors if self._complete else vectors + rotated[:, rank:]


def lower_gram(
    x: Float[Tensor, "row d"], weights: Float[Tensor, " row"] | None = None
) -> Float[Tensor, "d d"]:
    """The lower triangle of xᵀ·diag(weights)·x: all that a solver reads, for half the work."""
    gram = x.new_zeros(x.shape[1], x.shape[1])
    for start in range(0, x.shape[1], GRAM_PANEL):
        panel = slice(start, start + GRAM_PANEL)
        right = x[:, panel] if weights is None else x[:, panel] * weights[:, None]
        gram[start:, panel] = x[:, start:].T @ right
    return gram
