"""Steering, ablation and patching: changing the residual stream inside a `with` block."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from types import TracebackType

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from latentprog._arguments import check_number
from latentprog._sites import Site
from latentprog.interventions.directions import (
    AnyModel,
    Constant,
    Layers,
    Subspace,
    basis_of,
    layers_for,
    site_for,
    standard_step,
    stream_of,
    vectors_of,
    widened,
)
from latentprog.interventions.positions import Chooser, Positions
from latentprog.metrics.inputs import Values
from latentprog.recording.models import Hidden, OwnHook, ResidualStream, Writer

Change = Callable[[Hidden], Hidden]


class Edit:
    """What `steer`, `ablate` and `patch` return. It acts only inside `with`, and can be reused.

    Each layer's change applies at the chosen tokens, and every other bit stays as it is.
    """

    def __init__(
        self,
        name: str,
        stream: ResidualStream,
        chooser: Chooser,
        changes: Mapping[int, Change],
        values: Iterable[np.ndarray | None],
        site: Site,
    ) -> None:
        self._name, self._stream, self._chooser, self._site = name, stream, chooser, site
        self._hooks = {
            layer: OwnHook(partial(self._apply, change)) for layer, change in changes.items()
        }
        digest = xxhash.xxh3_64()
        for array in values:
            digest.update(b"" if array is None else array.astype(np.float32).tobytes())
        self._description = f"{name} {digest.hexdigest()} at layers {list(changes)}, {chooser}"
        self._description += f", on the {site}" * (site != "residual")
        self._attached: ExitStack | None = None

    def __enter__(self) -> None:
        if self._attached:
            raise RuntimeError(f"This edit is already on. Call {self._name} again to nest them.")
        with ExitStack() as stack:
            if self._hooks:
                stack.enter_context(self._stream._edited(self._description))
                stack.enter_context(self._chooser.following())
                stack.enter_context(self._stream.hooks(self._hooks, site=self._site))
            self._attached = stack.pop_all()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        attached, self._attached = self._attached, None
        if attached:
            attached.__exit__(kind, error, traceback)

    def _apply(self, change: Change, hidden: Hidden) -> Hidden:
        changed = change(widened(hidden)).to(hidden.dtype)
        if (places := self._chooser.places) is None:
            return changed
        return torch.where(places.to(hidden.device)[..., None] >= 0, changed, hidden)

    def __repr__(self) -> str:
        state = "on" if self._attached else "off: it acts only inside `with`"
        return f"Edit({self._name} {self._stream.name!r}, layers={tuple(self._hooks)}, {state})"


def steer(
    model: AnyModel | Writer,
    probe: Subspace,
    strength: float,
    *,
    layer: Layers = None,
    site: Site | None = None,
    positions: Positions = None,
    target: int | None = None,
) -> Edit:
    """Add a probe's direction to the residual stream, in every pass inside the `with` block.

    The state moves along the probe's weights, in the model's own units, by `strength` standard
    deviations of the training rows along them. So the logit rises by `strength · score_std_`.

    Args:
        model: A transformers, TransformerLens or nnsight model, a `LocalModel`, or a
            `ResidualStream`.
        probe: A probe of this model, or a vector [d], which is added `strength` times.
        strength: Negative lowers the logit. 0 changes nothing, to the bit.
        layer: One or several. By default, the probe's.
        site: Where in the layer. By default the probe's, or else the residual stream.
        positions: By default all. Columns of the token ids, as integers or a slice, where negative
            ones count from the end of each row's prompt; or "generated".
        target: Which direction, if there are several.
    """
    stream = stream_of(model)
    check_number("strength", strength)
    if not math.isfinite(strength):
        raise ValueError(f"strength must be finite, not {strength}.")
    step = float(strength) * standard_step(stream, probe, target)
    shift, site = Constant(step), site_for(site, probe)
    layers, chooser = layers_for(stream, probe, layer, site), Chooser(model, stream, positions)
    changes = dict.fromkeys(layers if strength else (), lambda state: state + shift.like(state))
    return Edit("steer", stream, chooser, changes, [step], site)


def ablate(
    model: AnyModel | Writer,
    subspace: Subspace,
    *,
    layer: Layers = None,
    site: Site | None = None,
    positions: Positions = None,
    mean: Values | None = None,
) -> Edit:
    """Project a direction or subspace out of the residual stream, inside the `with` block.

    Args:
        model: As for `steer`.
        subspace: A probe (the span of its targets), a `ContrastivePCA`, a
            `ContrastiveProbe`, or directions [d] or [rank, d], which need not be orthonormal.
        layer: One or several. By default, the probe's.
        site: As for `steer`.
        positions: As for `steer`.
        mean: A state [d] whose coordinates in the subspace stand in for 0. The mean of typical
            states removes the information without moving the stream somewhere unusual.
    """
    stream = stream_of(model)
    basis, site = basis_of(stream, subspace), site_for(site, subspace)
    centre = np.zeros(basis.shape[1]) if mean is None else vectors_of(stream, mean, "mean")
    if centre.ndim != 1:
        raise ValueError(f"mean must have shape [d], not {centre.shape}.")
    layers = dict.fromkeys(layers_for(stream, subspace, layer, site), centre)
    return _replacing("ablate", stream, Chooser(model, stream, positions), layers, basis, site)


def patch(
    model: AnyModel | Writer,
    donor: Values | Mapping[int, Values],
    *,
    layer: Layers = None,
    site: Site | None = None,
    positions: Positions = None,
    subspace: Subspace | None = None,
) -> Edit:
    """Copy a donor's activations into whatever the model reads inside the `with` block.

    Args:
        model: As for `steer`.
        donor: One state [d] for all `positions`, or one for each, as [position, d] or
            [batch, position, d]; or such states by layer, as `recorder.capture` gives them.
        layer: By default, every layer of a donor that has layers, or else that of the subspace.
        site: By default, that of the donor or the subspace, or else the residual stream.
        positions: The recipient's, as for `steer`. By default, n states go to each row's first n
            tokens that are no padding.
        subspace: Copy only the coordinates in this subspace. It takes the forms that `ablate` does.
    """
    stream, site = stream_of(model), site_for(site, donor, subspace)
    if isinstance(donor, Mapping):
        layers = (
            stream.checked_layers(donor, site)
            if layer is None
            else layers_for(stream, None, layer, site)
        )
        if not set(layers) <= set(donor):
            raise ValueError(f"The donor has layers {list(donor)}, but not all of {list(layers)}.")
        states = {n: vectors_of(stream, donor[n], "The donor") for n in layers}
    else:
        layers = layers_for(stream, donor if subspace is None else subspace, layer, site)
        states = dict.fromkeys(layers, vectors_of(stream, donor, "The donor"))
    first = states[layers[0]]
    if positions is None and first.ndim > 1:
        chooser = Chooser(model, stream, range(first.shape[-2]), skips_padding=True)
    else:
        chooser = Chooser(model, stream, positions)
        chooser.needs_all = first.ndim > 1
    for own in states.values():
        if own.ndim > 3 or (own.ndim > 1 and own.shape[-2] != chooser.count):
            raise ValueError(
                f"The donor has shape {own.shape}. Give one state [d], or as many states as there "
                "are listed positions: [position, d] or [batch, position, d]."
            )
    basis = None if subspace is None else basis_of(stream, subspace)
    return _replacing("patch", stream, chooser, states, basis, site)


def inside(
    state: Float[Tensor, "*any d"], basis: Float[Tensor, "rank d"]
) -> Float[Tensor, "*any d"]:
    """The part of a state that lies in the span of orthonormal rows."""
    with torch.autocast(state.device.type, enabled=False):
        return state @ basis.mT @ basis


def _replacing(
    name: str,
    stream: ResidualStream,
    chooser: Chooser,
    donors: Mapping[int, np.ndarray],
    basis: Float[np.ndarray, "rank d"] | None,
    site: Site,
) -> Edit:
    span = None if basis is None else Constant(basis)

    def replace(donor: Constant, state: Hidden) -> Hidden:
        new = donor.like(state)
        if new.ndim == 3 and len(new) not in (1, len(state)):
            raise ValueError(
                f"The donor is a batch of {len(new)}, and the model reads {len(state)}."
            )
        if new.ndim > 1 and chooser.places is not None:
            index = chooser.places.to(state.device).clamp(min=0)[..., None]
            new = new.view(-1, *new.shape[-2:]).take_along_dim(index, dim=1)
        if span is None:
            return new.expand_as(state).clone()
        return state + inside(new - state, span.like(state))

    changes = {layer: partial(replace, Constant(donor)) for layer, donor in donors.items()}
    return Edit(name, stream, chooser, changes, [*donors.values(), basis], site)
