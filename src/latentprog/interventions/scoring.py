"""Several probes as one matrix product for each layer."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from latentprog.interventions.directions import Constant, layer_for, vectors_of, widened
from latentprog.probes.linear import LinearProbe
from latentprog.recording.models import Hidden, Hook, OwnHook, ResidualStream

Probes = LinearProbe | Iterable[LinearProbe] | Mapping[str, LinearProbe]
Scores = Float[Tensor, "batch token probe"]


class ProbeStack:
    """The logits of some probes, computed on the device as a pass goes by.

    Attributes:
        names: One for each target of each probe.
    """

    def __init__(self, stream: ResidualStream, probes: Probes, layer: int | None) -> None:
        layers: list[int] = []
        names, weights, intercepts = [], [], []
        with stream._unchanging():
            checked = [(name, p, vectors_of(stream, p, name)) for name, p in _named(probes)]
        for name, probe, own in checked:
            if layer is not None and (its := probe._read_from().layer) not in (None, layer):
                raise ValueError(f"The probe {name!r} reads layer {its}, not {layer}.")
            names += [name] if len(own) == 1 else [f"{name}[{i}]" for i in range(len(own))]
            layers += [layer_for(stream, probe, layer)] * len(own)
            weights += list(own)
            intercepts += list(probe.intercept_)
        if len(set(names)) < len(names):
            raise ValueError(f"Probes share a name: {names}. Pass a dict that names each.")
        self.names = tuple(names)
        # Each layer's matrix has a row for every probe, so that the layers' scores simply add up.
        reads = {n: np.equal(layers, n) for n in sorted(set(layers))}
        self._maps = {
            n: (Constant(np.array(weights) * own[:, None]), Constant(np.array(intercepts) * own))
            for n, own in reads.items()
        }

    def hooks(
        self, select: Callable[[Hidden], Hidden | None], report: Callable[[Scores], None]
    ) -> dict[int, Hook]:
        """Hooks that report the scores of each pass's `select`ed tokens, if there are any."""
        first, last = min(self._maps), max(self._maps)
        total = torch.empty(0)

        def score(layer: int, hidden: Hidden) -> None:
            nonlocal total
            if (state := select(hidden)) is None:
                return
            state = widened(state.detach())
            weights, intercepts = self._maps[layer]
            with torch.autocast(state.device.type, enabled=False):
                own = torch.nn.functional.linear(state, weights.like(state), intercepts.like(state))
            total = own if layer == first else own + total.to(own.device)
            if layer == last:
                report(total)

        return {layer: OwnHook(partial(score, layer)) for layer in self._maps}

    def column(self, probe: int | str) -> int:
        if probe not in (*self.names, *range(len(self.names))):
            raise ValueError(f"There is no probe {probe!r}. Give an index or one of {self.names}.")
        return self.names.index(probe) if isinstance(probe, str) else probe


def _named(probes: Probes) -> list[tuple[str, LinearProbe]]:
    listed = probes.values() if isinstance(probes, Mapping) else probes
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not listed or not all(isinstance(probe, LinearProbe) for probe in listed):
        kinds = [type(probe).__name__ for probe in listed]
        raise TypeError(f"A monitor needs one or more LinearProbes, not {kinds}.")
    if isinstance(probes, Mapping):
        return list(probes.items())
    names = [
        (probe.property or f"probe {i}") + (f"+{probe.k}" if probe.k else "")
        for i, probe in enumerate(listed)
    ]
    return [
        (f"{name} (layer {probe.layer})" if names.count(name) > 1 else name, probe)
        for name, probe in zip(names, listed, strict=True)
    ]
