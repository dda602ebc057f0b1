"""Probes and subspaces as directions in one model's residual stream."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg
import torch
from jaxtyping import Float
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from latentprog._provenance import is_same_model
from latentprog._sites import Site, check_site
from latentprog.metrics.inputs import Values, as_numpy
from latentprog.probes import ContrastivePCA, ContrastiveProbe
from latentprog.probes.probe import Probe
from latentprog.recording.models import Model, ResidualStream, Writer

AnyModel = Model | ResidualStream
Subspace = Probe | ContrastivePCA | ContrastiveProbe | Values
Layers = int | Iterable[int] | None
# Float32 directions that repeat one another differ by about a tenth of this.
RANK_TOLERANCE = 1e-6


class Constant:
    """An array that hooks use, copied once to each device on which they meet a state."""

    def __init__(self, values: np.ndarray) -> None:
        @cache
        @torch.inference_mode(False)  # or a later pass with gradients could not use the copy
        def on(device: torch.device, dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, device=device, dtype=dtype)

        self._on = on

    def like(self, state: Tensor) -> Tensor:
        return self._on(state.device, state.dtype)


def widened(state: Tensor) -> Tensor:
    """The state in float32 at least: half precision would round a projection badly."""
    return state.to(torch.promote_types(state.dtype, torch.float32))


def stream_of(model: AnyModel | Writer) -> ResidualStream:
    if isinstance(model, ResidualStream):
        return model
    return ResidualStream(model.model if isinstance(model, Writer) else model)


def check_model(
    stream: ResidualStream, name: str | None, fingerprint: str | None, what: str
) -> None:
    """Refuse what came from another model."""
    own = fingerprint and stream.fingerprint
    if is_same_model((name, fingerprint), (stream.name, own)):
        return
    if fingerprint:
        raise ValueError(
            f"{what} came from another model: {name or 'one'} with the weights {fingerprint}, "
            f"where {stream.name} has {own}. Record this model and fit again."
        )
    raise ValueError(
        f"{what} came from another model: {name}, not {stream.name}. If these are two names "
        "of the same weights, correct its `model`."
    )


def site_for(asked: Site | None, *sources: object) -> Site:
    """The site that was asked for, or that of some probes or captured states, which must agree."""
    if asked is not None:
        check_site(asked)
    for source in sources:
        own = (
            source._read_from().site if isinstance(source, Probe) else getattr(source, "site", None)
        )
        if None not in (asked, own) and asked != own:
            raise ValueError(
                f"This {type(source).__name__} belongs to the site {own!r}, and not to {asked!r}. "
                "To use its numbers there all the same, pass them as an array."
            )
        asked = asked or own
    return asked or "residual"


def layers_for(
    stream: ResidualStream, source: object, layer: Layers, site: Site
) -> tuple[int, ...]:
    """The layers that were asked for, or else the probe's own."""
    own = source._read_from().layer if isinstance(source, Probe) else None
    asked: Any = own if layer is None else layer
    if asked is None:
        raise ValueError(
            f"This {type(source).__name__} does not say which layer it belongs to. Pass layer=."
        )
    return stream.checked_layers(asked, site)


def layer_for(stream: ResidualStream, probe: Probe, layer: int | None, site: Site) -> int:
    """As `layers_for`, where there can be only one."""
    return layers_for(stream, probe, None if layer is None else [layer], site)[0]


def vectors_of(stream: ResidualStream, source: Any, what: str) -> Float[np.ndarray, "*row d"]:
    """A probe's weights, an estimator's components or an array, checked against the model."""
    if isinstance(source, BaseEstimator):
        check_is_fitted(source)
    if isinstance(source, Probe):
        check_model(stream, *source._read_from()[:2], "The probe")
        what, source = "The probe", source.coef_
    try:
        vectors = as_numpy(getattr(source, "components_", source))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{what} must be a fitted probe or an array of numbers, not a {type(source).__name__}. "
            "For a sweep's probe, use result.probe(name)."
        ) from error
    if not vectors.ndim or not vectors.size or stream.width not in (None, vectors.shape[-1]):
        raise ValueError(
            f"{what} has shape {vectors.shape}, but the width of {stream.name} is {stream.width}. "
            "Is it from another model?"
        )
    if not np.isfinite(vectors).all():
        raise ValueError(
            f"{what} has values that are not finite, as a target with only one class does."
        )
    return vectors.astype(float)


def basis_of(stream: ResidualStream, subspace: Subspace) -> Float[np.ndarray, "rank d"]:
    """Orthonormal rows with the span of some directions, whatever their lengths and angles."""
    vectors = np.atleast_2d(vectors_of(stream, subspace, "The subspace"))
    if vectors.ndim != 2 or not vectors.any():
        raise ValueError(f"A subspace is [d] or [rank, d], and not all 0; got {vectors.shape}.")
    vectors = vectors[vectors.any(axis=1)]
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(scipy.linalg.orth(units.T, RANK_TOLERANCE).T)


def standard_step(
    stream: ResidualStream, direction: Subspace, target: int | None = None
) -> Float[np.ndarray, " d"]:
    """The move along a probe's weights that is one standard deviation of its training rows."""
    vectors = np.atleast_2d(vectors_of(stream, direction, "The direction"))
    choices = range(len(vectors)) if len(vectors) > 1 else (None, 0)
    if vectors.ndim != 2 or target not in choices:
        raise ValueError(f"There are {len(vectors)} directions. Choose one with target=, from 0.")
    weights: np.ndarray = vectors[target or 0]
    if not weights.any():
        raise ValueError("The direction is 0, so there is nothing to steer along.")
    if not isinstance(direction, Probe):
        return weights
    # Along w / ‖w‖, the rows' standard deviation is that of the logit over ‖w‖.
    return np.asarray(weights * direction.score_std_[target or 0] / (weights @ weights))


def random_basis(
    generator: np.random.Generator, rank: int, width: int
) -> Float[np.ndarray, "rank d"]:
    """Orthonormal rows, drawn uniformly."""
    gaussian = generator.normal(size=(width, rank))
    basis, triangle = np.linalg.qr(gaussian)
    return np.asarray((basis * np.sign(np.diag(triangle))).T)
