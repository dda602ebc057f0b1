"""Several probes as one matrix product for each layer and site."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int8
from torch import Tensor

from latentprog._sites import Site
from latentprog.interventions.directions import Constant, layer_for, site_for, vectors_of, widened
from latentprog.metrics.inputs import widest_float
from latentprog.probes import RidgeProbe
from latentprog.probes.fits import AttentionFit
from latentprog.probes.probe import Probe
from latentprog.recording.kinds import KINDS
from latentprog.recording.models import Hidden, OwnHook, ResidualStream

Probes = Probe | Iterable[Probe] | Mapping[str, Probe]
Scores = Float[Tensor, "batch token probe"]
Products = Float[Tensor, "batch token column"]
"""A token's value under each probe, and then its key under each attention probe.

A key of minus infinity leaves the token out. A weighted mean of values, with the logarithm of its
total weight as its key, counts just as all its tokens do. So it can stand for a whole step.
"""


class ProbeStack:
    """The scores of some probes, computed on the device as a pass goes by.

    Attributes:
        names: One for each target of each probe.
        is_real: Whether each predicts a quantity, so that its score is no logit.
        reach: How many earlier steps any of them reads.
    """

    def __init__(
        self, stream: ResidualStream, probes: Probes, layer: int | None, site: Site | None
    ) -> None:
        self._stream, self._owners = stream, list[Probe]()
        places: list[tuple[Site, int]] = []
        names: list[str] = []
        queries: dict[int, np.ndarray] = {}
        weights, intercepts, windows = [], [], []
        with stream._unchanging():
            checked = [(name, p, vectors_of(stream, p, name)) for name, p in _named(probes)]
        for name, probe, own in checked:
            if layer is not None and (its := probe._read_from().layer) not in (None, layer):
                raise ValueError(f"The probe {name!r} reads layer {its}, not {layer}.")
            if isinstance(fit := probe._fit(), AttentionFit):
                queries |= dict(enumerate(fit.query, len(names)))
                windows += list(fit.window)
            names += [name] if len(own) == 1 else [f"{name}[{i}]" for i in range(len(own))]
            own_site = site_for(site, probe)
            places += [(own_site, layer_for(stream, probe, layer, own_site))] * len(own)
            self._owners += [probe] * len(own)
            weights += list(own)
            intercepts += list(probe.intercept_)
        if len(set(names)) < len(names):
            raise ValueError(f"Probes share a name: {names}. Pass a dict that names each.")
        self.names, self.reach = tuple(names), max(windows, default=1) - 1
        self.is_real = np.array([isinstance(probe, RidgeProbe) for probe in self._owners])
        self._attending, self._windows = list(queries), np.array(windows)
        places += [places[column] for column in queries]
        matrix, bias = (
            np.array([*weights, *queries.values()]),
            np.pad(intercepts, (0, len(queries))),
        )
        self.n_columns = len(places)
        # Each place's matrix has a row for every column, so that their products simply add up.
        reads = {place: np.array([own == place for own in places]) for place in sorted(set(places))}
        self._maps = {
            place: (Constant(matrix * own[:, None]), Constant(bias * own))
            for place, own in reads.items()
        }

    @contextmanager
    def reading(
        self, select: Callable[[Hidden], Hidden | None], report: Callable[[Products], None]
    ) -> Iterator[None]:
        """Report the products of each pass's `select`ed tokens, if there are any."""
        parts: dict[tuple[Site, int], Products] = {}

        def multiply(place: tuple[Site, int], hidden: Hidden) -> None:
            if place in parts:  # The last pass ended early.
                parts.clear()
            if (state := select(hidden)) is None:
                return
            state = widened(state.detach())
            weights, intercepts = self._maps[place]
            with torch.autocast(state.device.type, enabled=False):
                own = torch.nn.functional.linear(state, weights.like(state), intercepts.like(state))
            if len(parts) + 1 < len(self._maps):
                parts[place] = own
            else:
                report(sum((parts.pop(other).to(own.device) for other in list(parts)), own))

        with ExitStack() as stack:
            for site, layer in self._maps:
                hook = OwnHook(partial(multiply, (site, layer)))
                stack.enter_context(self._stream.hooks({layer: hook}, site=site))
            yield

    def running(
        self,
        products: Products,
        earlier: Sequence[Products] = (),
        is_counted: Bool[Tensor, "batch token #probe"] | None = None,
    ) -> Products:
        """Make each attention probe's columns stand for the counted tokens up to each one.

        `earlier` holds single tokens that stand for what came before.
        """
        if not self._attending:
            return products
        n_probes, count = len(self.names), products.shape[1]
        whole = torch.cat([*(each.to(products.device) for each in earlier), products], dim=1)
        wide = whole.to(widest_float(whole.device), copy=True)
        values, keys = wide[..., self._attending], wide[..., n_probes:]
        if is_counted is not None:
            own = is_counted.to(keys.device).expand(-1, -1, n_probes)[..., self._attending]
            keys[:, -count:].masked_fill_(~own, -torch.inf)
        values = values.where(keys > -torch.inf, 0)
        floor, totals = values.amin(dim=1, keepdim=True) - 1, keys.logcumsumexp(dim=1)
        means = ((keys + (values - floor).log()).logcumsumexp(dim=1) - totals).exp() + floor
        whole[..., self._attending], whole[..., n_probes:] = means.to(whole), totals.to(whole)
        return whole[:, -count:]

    def in_window(self, steps: Sequence[Products]) -> list[Products]:
        """The `earlier` of a new step, from a token that stands for each step before it."""
        kept = []
        for age, step in enumerate(steps[: -self.reach - 1 : -1], 1):
            kept.append(step.clone())
            kept[-1][..., len(self.names) + np.flatnonzero(self._windows <= age)] = -torch.inf
        return kept

    def probabilities(self, products: Products) -> Scores:
        """Those of the probes of quantities are their values."""
        scores = products[..., : len(self.names)]
        if not self.is_real.any():
            return scores.sigmoid()
        return scores.where(torch.tensor(self.is_real, device=scores.device), scores.sigmoid())

    def of_step(
        self, reply: Products, kinds: Int8[np.ndarray, " token"], steps: list[Products]
    ) -> list[float | None]:
        """Each probe's probability for one reply, formed as it was in the probe's sweep.

        `steps` stand for the run's earlier replies, and this one is added to them.
        """
        read = [probe._read_from() for probe in self._owners]
        counted = np.array([np.isin(np.take(KINDS, kinds), each.kinds or KINDS) for each in read])
        if not counted.size:
            reply, counted = torch.zeros(1, 1, self.n_columns), np.zeros((len(read), 1), bool)
        reply, is_counted = reply.cpu(), torch.from_numpy(counted.T[None])
        step = self.running(reply, self.in_window(steps), is_counted)[:, -1:].clone()
        steps.append(self.running(reply, (), is_counted)[:, -1:])
        by_token, found = self.probabilities(reply)[0], list[float | None]()
        for column, (own, source) in enumerate(zip(counted, read, strict=True)):
            if own.any() and source.rows:
                values = reply[0, own, column]
                step[..., column] = values.mean() if source.rows == "step_mean" else values[-1]
            is_pooled = source.rows or column in self._attending
            mean = (
                self.probabilities(step)[0, 0, column]
                if is_pooled
                else by_token[own, column].mean()
            )
            found.append(float(mean) if own.any() else None)
        return found

    def column(self, probe: int | str) -> int:
        if probe not in (*self.names, *range(len(self.names))):
            raise ValueError(f"There is no probe {probe!r}. Give an index or one of {self.names}.")
        return self.names.index(probe) if isinstance(probe, str) else probe


def _named(probes: Probes) -> list[tuple[str, Probe]]:
    listed = probes.values() if isinstance(probes, Mapping) else probes
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not listed or not all(isinstance(probe, Probe) for probe in listed):
        kinds = [type(probe).__name__ for probe in listed]
        raise TypeError(f"A monitor needs one or more probes, such as LinearProbes, not {kinds}.")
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
