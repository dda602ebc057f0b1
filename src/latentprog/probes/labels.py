"""Labels as the solver takes them: one byte each, with a target's rows side by side."""

import warnings
from collections.abc import Iterable

import numpy as np
import xxhash
from jaxtyping import Bool, Float, Int, Int8, Shaped

Signs = Int8[np.ndarray, "target row"]
"""+1 for a positive, -1 for a negative, and 0 for a row that the target leaves out."""


def to_signs(labels: Float[np.ndarray, "*shape"]) -> Int8[np.ndarray, "*shape"]:
    """Turn 1, 0 and NaN into +1, -1 and 0."""
    return np.ascontiguousarray((labels == 1).view(np.int8) - (labels == 0).view(np.int8))


def distinct(
    targets: Iterable[Shaped[np.ndarray, " row"]],
) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " target"]]:
    """The first of each set of equal targets, and which of those each target equals."""
    digests = [xxhash.xxh3_128_hexdigest(np.ascontiguousarray(row).data) for row in targets]
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return first, inverse


def has_both_classes(
    signs: Signs, weights: Float[np.ndarray, " row"] | None = None
) -> Bool[np.ndarray, " target"]:
    counted = signs if weights is None else signs[:, weights > 0]
    return np.asarray((counted.max(axis=1, initial=0) > 0) & (counted.min(axis=1, initial=0) < 0))


def varies(
    values: Float[np.ndarray, "target row"], weights: Float[np.ndarray, " row"] | None = None
) -> Bool[np.ndarray, " target"]:
    """Whether each quantity has two different values among its known rows."""
    counted = values if weights is None else values[:, weights > 0]
    return np.asarray(
        np.fmax.reduce(counted, 1, initial=-np.inf) > np.fmin.reduce(counted, 1, initial=np.inf)
    )


def report_unfittable(is_fittable: Bool[np.ndarray, " target"], fault: str, need: str) -> None:
    """Refuse targets of which none can be fitted, and warn if some cannot."""
    if not is_fittable.any():
        raise ValueError(f"y has {fault} among its known rows. A probe needs {need}.")
    if not is_fittable.all():
        warnings.warn(
            f"Targets {np.flatnonzero(~is_fittable).tolist()} have {fault} among their "
            "known rows, so their coefficients and scores are NaN.",
            stacklevel=3,
        )
