"""Labels as the solver takes them: one byte each, with a target's rows side by side."""

from collections.abc import Iterable

import numpy as np
import xxhash
from jaxtyping import Float, Int, Int8, Shaped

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
