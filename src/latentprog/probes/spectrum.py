"""One eigendecomposition of the rows' covariance, which preconditions every target and l2."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

GRAM_PANEL = 256
SKETCH_RANK = 128


@dataclass(frozen=True)
class Spectrum:
    """A covariance's leading eigenvectors, with any other directions taken as alike.

    `rotate` gives coordinates in which that matrix is the diagonal `eigenvalues`, and
    `rotate_back` undoes it.
    """

    eigenvalues: Float[Tensor, " coordinate"]
    _vectors: Float[Tensor, "d rank"]

    @classmethod
    def of(cls, lower: Float[Tensor, "d d"]) -> "Spectrum":
        values, vectors = torch.linalg.eigh(lower)
        return cls(values.clamp(min=0), vectors)

    @classmethod
    def sketched(cls, sample: Float[Tensor, "sample d"]) -> "Spectrum":
        """That of `sample.T @ sample`, from a few passes over it."""
        count, width = sample.shape
        sketch = torch.randn(count, SKETCH_RANK, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(sample.T @ sketch.to(sample.device)).Q
        basis = torch.linalg.qr(sample.T @ (sample @ basis)).Q
        values, vectors = torch.linalg.eigh((within := sample @ basis).T @ within)
        tail = (torch.linalg.vector_norm(sample).square() - values.sum()) / (width - SKETCH_RANK)
        return cls(torch.cat([values, tail.expand(width)]).clamp(min=0), basis @ vectors)

    @property
    def _complete(self) -> bool:
        return len(self.eigenvalues) == len(self._vectors)

    def rotate(self, vectors: Float[Tensor, "*any d"]) -> Float[Tensor, "*any coordinate"]:
        leading = vectors @ self._vectors
        if self._complete:
            return leading
        return torch.cat([leading, vectors - leading @ self._vectors.T], dim=-1)

    def rotate_back(self, rotated: Float[Tensor, "*any coordinate"]) -> Float[Tensor, "*any d"]:
        rank = self._vectors.shape[1]
        vectors = rotated[..., :rank] @ self._vectors.T
        return vectors if self._complete else vectors + rotated[..., rank:]


def add_lower_gram(
    gram: Float[Tensor, "d d"], x: Float[Tensor, "row d"], weights: Float[Tensor, " row"]
) -> None:
    """Add the lower triangle of xᵀ·diag(weights)·x: all that a solver reads, for half the work."""
    for start in range(0, x.shape[1], GRAM_PANEL):
        panel = slice(start, start + GRAM_PANEL)
        gram[start:, panel] += x[:, start:].T @ (x[:, panel] * weights[:, None])
