"""Contrastive PCA: the directions along which a foreground varies and a background does not."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.linalg
import torch
from jaxtyping import Float
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from latentprog._files import StoredFormat
from latentprog.metrics.inputs import Values, finite_rows
from latentprog.probes.estimator import Estimator


class ContrastivePCA(Estimator):
    """The top eigenvectors of C_foreground − alpha · C_background.

    Each covariance is taken about its own mean and divided by its rows minus one. With fewer rows
    than features, the eigenproblem is solved in the span of the rows, with the same result.

    Args:
        n_components: How many eigenvectors to keep.
        alpha: The weight of the background. 0 gives ordinary PCA of the foreground.

    Attributes:
        components_: [component, d], orthonormal, by falling eigenvalue.
        eigenvalues_: [component].
        mean_: [d], the foreground's mean.
    """

    _format = StoredFormat("latentprog.contrastive-pca", 1)

    components_: Float[np.ndarray, "component d"]
    eigenvalues_: Float[np.ndarray, " component"]
    mean_: Float[np.ndarray, " d"]

    def __init__(self, n_components: int = 32, alpha: float = 1.0) -> None:
        self.n_components = n_components
        self.alpha = alpha

    def fit(self, foreground: Values, background: Values) -> Self:
        """Fit on two [row, d] matrices, which may differ in their rows."""
        (fit,) = self.path(foreground, background, [self.alpha])
        self.components_, self.eigenvalues_ = fit.components_, fit.eigenvalues_
        self.mean_ = fit.mean_
        return self

    def path(
        self,
        foreground: Values,
        background: Values,
        alphas: Sequence[float],
    ) -> list[Self]:
        """A fitted copy for each alpha. They share the span and both covariances."""
        front, back = finite_rows(foreground, "foreground"), finite_rows(background, "background")
        self._check(front, back, alphas)
        mean = front.mean(0)
        sides = [(rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (front, back.to(mean))]
        # Directions outside the span have eigenvalue 0, which can be among the largest.
        basis = _span_basis(torch.cat(sides), spare=self.n_components)
        sides = sides if basis is None else [rows @ basis for rows in sides]
        wanted, unwanted = ((rows.T @ rows).cpu().numpy() for rows in sides)

        fits = []
        for alpha in alphas:
            values, vectors = scipy.linalg.eigh(
                (wanted - alpha * unwanted).T,
                subset_by_index=(len(wanted) - self.n_components, len(wanted) - 1),
                overwrite_a=True,
                check_finite=False,
            )
            components = torch.from_numpy(vectors.T[::-1].copy()).to(mean)
            components = components if basis is None else components @ basis.T
            # Signs are arbitrary; making the largest entry positive keeps fits comparable.
            components *= components.gather(1, components.abs().argmax(1, keepdim=True)).sign()
            fit = type(self)(self.n_components, alpha)
            fit.components_, fit.eigenvalues_ = components.cpu().numpy(), values[::-1].copy()
            fit.mean_ = mean.cpu().numpy()
            fits.append(fit)
        return fits

    def transform(self, x: Values) -> Float[np.ndarray, "row component"]:
        """The coordinates of `x − mean_` along the components."""
        check_is_fitted(self)
        return project(x, self.mean_, self.components_).cpu().numpy()

    def _check(self, front: Tensor, back: Tensor, alphas: Sequence[float]) -> None:
        if front.shape[1] != back.shape[1] or min(len(front), len(back)) < 2:
            raise ValueError(
                "foreground and background need the same width and at least 2 rows each; "
                f"got shapes {tuple(front.shape)} and {tuple(back.shape)}."
            )
        if not 1 <= self.n_components <= front.shape[1]:
            raise ValueError(
                f"n_components must be from 1 to the width, {front.shape[1]}; "
                f"got {self.n_components}."
            )
        if not all(0 <= alpha < np.inf for alpha in alphas):
            raise ValueError(f"alpha must be finite and at least 0; got {list(alphas)}.")


def project(
    x: Values, mean: Float[np.ndarray, " d"], components: Float[np.ndarray, "out d"]
) -> Float[Tensor, "row out"]:
    """`(x − mean) · componentsᵀ`, on the device of `x`."""
    rows = finite_rows(x, "x")
    if rows.shape[1] != len(mean):
        raise ValueError(f"x has {rows.shape[1]} features, and the fit had {len(mean)}.")
    return (rows - torch.tensor(mean).to(rows)) @ torch.tensor(components).to(rows).T


def _span_basis(rows: Float[Tensor, "row d"], spare: int = 0) -> Float[Tensor, "d span"] | None:
    """An orthonormal basis of the rows' span and of `spare` directions outside it.

    None where there are too many rows for that to save anything.
    """
    if len(rows) + spare >= rows.shape[1]:
        return None
    # A pivoted Cholesky factorisation is the cheapest way to pick the independent rows.
    _, pivots, rank, _ = scipy.linalg.lapack.dpstrf((rows @ rows.T).cpu().numpy())
    independent = rows[torch.from_numpy(pivots[:rank].astype(np.int64) - 1)]
    # Householder QR completes zero columns with orthonormal ones.
    basis: Tensor = torch.linalg.qr(
        torch.cat([independent, rows.new_zeros(spare, rows.shape[1])]).T
    ).Q
    return basis
