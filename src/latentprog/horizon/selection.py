"""Choosing each property's layer, on validation tasks alone."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from latentprog.horizon.targets import Target
from latentprog.metrics.cases import ratio
from latentprog.probes.solver import Fit


def choose_layers(targets: Sequence[Target], fits: Mapping[int, Fit]) -> Int[np.ndarray, " target"]:
    """The layer that each target is reported at.

    The present need not be clearest where the future is, so a property has two. Its current and
    pooled probes take the layer with the best AUC now. Its matched probes take the one with the
    best matched AUC, weighted by 1/k because a horizon is built from k=1 up. Where validation
    cannot tell, the first is the middle layer, and the second is the first.
    """
    layers = np.array(list(fits))
    scores = np.stack([fit.validation_score for fit in fits.values()])
    k = np.array([target.k for target in targets])
    is_matched = np.array([target.is_matched() for target in targets])

    def best(weights: np.ndarray, default: int) -> int:
        means = ratio(
            np.nansum(scores * weights, axis=1), (weights * ~np.isnan(scores)).sum(axis=1)
        )
        return default if np.isnan(means).all() else int(layers[np.nanargmax(means)])

    chosen = np.empty(len(targets), np.int64)
    for index, target in enumerate(targets):
        if target.analysis == "current":
            is_own = np.array([other.property == target.property for other in targets])
            chosen[is_own] = layer = best(np.arange(len(k)) == index, layers[len(layers) // 2])
            chosen[is_own & is_matched] = best(is_own * is_matched * (k > 0) / k.clip(1), layer)
    return chosen


def chosen_fit(fits: Mapping[int, Fit], chosen: Int[np.ndarray, " target"]) -> Fit:
    """Each target's probe at its chosen layer."""
    merged = Fit.unfitted(*next(iter(fits.values())).coef.shape)
    for layer, fit in fits.items():
        merged[chosen == layer] = fit[chosen == layer]
    return merged
