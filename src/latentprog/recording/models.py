"""Where a model keeps its blocks, and the hooks that read or change its residual stream."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial
from numbers import Integral
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from jaxtyping import Float
from torch import nn

from latentprog._sites import Site, check_site
from latentprog.recording.fingerprints import fingerprint
from latentprog.recording.parts import part_of

Hidden = Float[torch.Tensor, "batch token d"]
Hook = Callable[[Hidden], Hidden | None]
"""Reads a layer's hidden state. It returns a replacement, or None to leave the state alone."""

_is_examining = ContextVar("is_examining", default=False)
_edits: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
_unpacked: WeakSet[nn.Module] = WeakSet()


@contextmanager
def examining() -> Iterator[None]:
    """Make passes that our own edits and monitors neither change nor see."""
    token = _is_examining.set(True)
    try:
        yield
    finally:
        _is_examining.reset(token)


@dataclass(frozen=True)
class OwnHook:
    """A hook of one of our edits or monitors. It sits out `examining`."""

    hook: Callable[[Any], Any]

    def __call__(self, seen: Any) -> Any:
        return None if _is_examining.get() else self.hook(seen)


class NnsightModel(Protocol):
    """Wraps a module without being one."""

    def trace(self, *args: Any, **kwargs: Any) -> Any: ...


Model = nn.Module | NnsightModel
"""A transformers model, a TransformerLens `TransformerBridge`, an nnsight model, or any module."""


class Writer(ABC):
    """Drives a model for several runs at once, and tells hooks whose tokens a pass holds."""

    @property
    @abstractmethod
    def model(self) -> Any:
        """The transformers model."""

    @property
    @abstractmethod
    def written(self) -> tuple[int, ...]:
        """The length so far of each row's reply, or () while a prompt is being read."""


class ResidualStream:
    """A model's residual stream, addressed by layer.

    Layer n is the output of block n, counted from 1, before any final norm. Layer 0 is the input
    of block 1.

    Args:
        model: A transformers model, a TransformerLens `TransformerBridge`, an nnsight model, or
            any module that takes a [batch, token] tensor of ids.
        blocks: The blocks, or the dotted path of their list, where they cannot be found.

    Attributes:
        model: The module inside any wrapper.
        decoder: The part of it that holds the blocks: no vision tower and no LM head.
        config: The decoder's transformers config, if it has one.
    """

    def __init__(self, model: Model, blocks: str | Sequence[nn.Module] | None = None) -> None:
        self.model = unwrap(model)
        get_decoder = getattr(self.model, "get_decoder", None)
        self.decoder: nn.Module = get_decoder() if get_decoder else self.model
        self.config: Any = getattr(self.decoder, "config", None)
        self.blocks = self._find_blocks() if blocks is None else self._named_blocks(blocks)
        if self.blocks[0] not in self.decoder.modules():
            self.decoder = self.model
        causal = [m.is_causal for m in self.blocks[0].modules() if hasattr(m, "is_causal")]
        if getattr(self.config, "is_encoder_decoder", False) or (causal and not any(causal)):
            raise ValueError(f"{type(self.model).__name__} is not a causal, decoder-only model.")
        self._held_fingerprint: Callable[[], str] | None = None
        # Where transformers' own list has as many blocks as the config says, each runs once.
        is_standard = blocks is None and type(self.decoder).__module__.startswith("transformers.")
        self._runs_plainly = is_standard and len(set(self.blocks)) == len(self.blocks)

    @property
    def n_blocks(self) -> int:
        """The number of blocks, which is also the deepest layer."""
        return len(self.blocks)

    @property
    def width(self) -> int | None:
        """The width of the stream, if the model's config states it."""
        return getattr(self.config, "hidden_size", None)

    @property
    def context_length(self) -> int | None:
        """How many tokens the model can read, if its config states it."""
        length: int | None = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
            # Users turn YaRN on without raising max_position_embeddings.
            original = rope.get("original_max_position_embeddings", length)
            return max(length, int(original * rope["factor"]))
        return length

    @property
    def device(self) -> torch.device:
        """Where token ids go. A sharded or offloaded model moves them on by itself."""
        device = next(self.decoder.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def name(self) -> str:
        """The name or folder that the model was loaded from, or else its class."""
        return str(getattr(self.model, "name_or_path", "") or type(self.model).__name__)

    @property
    def is_hooked(self) -> bool:
        """Whether the model has forward hooks, other than those that transformers adds itself."""
        return any(self._added_hooks())

    @property
    def _foreign_hooks(self) -> list[Any]:
        """Those of them that are not of our own edits and monitors."""
        hooks = (hook.args[0] if _is_ours(hook) else hook for hook in self._added_hooks())
        return [hook for hook in hooks if not isinstance(hook, OwnHook)]

    def _added_hooks(self) -> Iterator[Any]:
        for module in self.model.modules():
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                if not getattr(hook, "__module__", "").startswith("transformers."):
                    yield hook

    @property
    def has_compiled_decoder(self) -> bool:
        """Whether `torch.compile` was applied to the decoder or to a module in it."""
        return any(
            module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable")
            for module in self.decoder.modules()
        )

    @property
    def fingerprint(self) -> str:
        """A digest of the decoder as it is now, which reads every weight.

        It covers each weight and its place, the activation functions, the adapters that are on,
        and which modules are the blocks. It is the same on any device, through any wrapper, and in
        bfloat16 or float32.
        """
        return self._held_fingerprint() if self._held_fingerprint else self._read_fingerprint()

    @contextmanager
    def _unchanging(self) -> Iterator[None]:
        """Read the weights at most once, however many probes are checked inside the block."""
        self._held_fingerprint = cache(self._read_fingerprint)
        try:
            yield
        finally:
            self._held_fingerprint = None

    def _read_fingerprint(self) -> str:
        self._unpack()
        return fingerprint(self.decoder, self.blocks)

    def _unpack(self) -> None:
        """Let a quantised model make its first whole pass, in which it may rewrite its weights."""
        config = getattr(self.model, "config", None)
        if getattr(config, "quantization_config", None) and self.decoder not in _unpacked:
            self._visits(self.model)
            _unpacked.add(self.decoder)

    @property
    def edits(self) -> list[str]:
        """A description of each `steer`, `ablate` or `patch` that is on, in order."""
        return list(_edits.get(self.decoder, ()))

    @contextmanager
    def _edited(self, description: str) -> Iterator[None]:
        _edits.setdefault(self.decoder, []).append(description)
        try:
            yield
        finally:
            _edits[self.decoder].remove(description)

    def checked_layers(self, layers: Iterable[int], site: Site = "residual") -> tuple[int, ...]:
        """The layers, sorted and without repeats, or a ValueError if the model lacks one."""
        check_site(site)
        is_several = isinstance(layers, Iterable) and not isinstance(layers, str)
        asked: list[Any] = list(layers) if is_several else [layers]
        valid = range(site != "residual", self.n_blocks + 1)
        if not asked or not all(isinstance(n, Integral) and n in valid for n in asked):
            first = f"1 (the first {site})" if valid.start else "0 (the input of block 1)"
            raise ValueError(
                f"Layers {asked} are out of range: give at least one layer, each an integer from "
                f"{first} to {self.n_blocks} (the last block of {self.name})."
            )
        for layer in asked if valid.start else ():
            self._module_at(layer, site)
        return tuple(sorted({int(layer) for layer in asked}))

    def _module_at(self, layer: int, site: Site) -> nn.Module:
        """The module whose output is a layer's state at a site."""
        block = self.blocks[layer - 1]
        return (
            block if site == "residual" else part_of(block, site, f"Block {layer} of {self.name}")
        )

    @contextmanager
    def hooks(
        self, hooks: Mapping[int, Hook], *, site: Site = "residual", eager: bool = True
    ) -> Iterator[None]:
        """Call each hook with its layer's state at `site`, in every pass made inside the block.

        Hooks run in the order in which they were attached, so an inner `with` sees what an outer
        one changed. On leaving, by whatever route, exactly these hooks are removed. A hook must
        copy what it keeps, and move its own tensors to the state's device.

        A compiled graph ignores hooks that are attached later, so all compiled code runs eagerly
        inside the block. `eager=False` is for a caller that knows that no graph holds the blocks.
        """
        self.checked_layers(hooks, site)
        self._check_runs_plainly()
        with ExitStack() as attached:
            if eager:
                attached.enter_context(torch.compiler.set_stance("force_eager"))
            for layer, hook in hooks.items():
                if layer == 0:
                    before = partial(_before_block, hook)
                    handle = self.blocks[0].register_forward_pre_hook(before, with_kwargs=True)
                else:
                    after = partial(_after_block, hook)
                    handle = self._module_at(layer, site).register_forward_hook(after)
                attached.enter_context(handle)
            yield

    @contextmanager
    def inputs(self, hook: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        """Call `hook` before every forward pass, with the decoder's arguments by name."""
        self._check_adapters()
        _, *names = inspect.signature(type(self.decoder).forward).parameters

        def before(hook: Any, decoder: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
            hook(dict(zip(names, args, strict=False)) | kwargs)

        with self.decoder.register_forward_pre_hook(partial(before, hook), with_kwargs=True):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn off dropout and gradients, and give each module its own mode back afterwards."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def _check_adapters(self) -> None:
        """Refuse an adapter or wrapper that works on the input, since our passes go around it."""
        if self._wrapper_matters:
            raise ValueError(
                f"{self.name} gives other states than the decoder inside it does alone. Pass the "
                "inner model, and make the wrapper's changes with hooks."
            )
        configs = getattr(self.model, "peft_config", None) or {}
        active = getattr(self.model, "active_adapters", ()) if configs else ()
        for name in active() if callable(active) else active:
            config = configs.get(name)
            if getattr(config, "alora_invocation_tokens", None):
                cause = "activated LoRA, which acts only after its invocation tokens"
            elif getattr(config, "is_prompt_learning", False):
                kind = str(configs[name].peft_type.value).lower().replace("_", " ")
                cause = f"{kind}, which puts virtual tokens before the text"
            else:
                continue
            raise ValueError(
                f"{self.name} has a PEFT adapter for {cause}. That is not supported: the states "
                "would be those of the bare model. Plain LoRA adapters work."
            )

    def _check_runs_plainly(self) -> None:
        """See, in a pass over one token, that no block runs twice."""
        self._unpack()
        if self._runs_plainly:
            return
        visits = [block for block, _ in self._visits(self.decoder)]
        for number, block in enumerate(self.blocks, 1):
            if (count := visits.count(block)) > 1:
                raise ValueError(
                    f"Block {number} of {self.name} runs {count} times in one pass, so its layer "
                    "has no single state. Models that loop over their blocks are not supported."
                )
        self._runs_plainly = True

    @cached_property
    def _wrapper_matters(self) -> bool:
        """Whether a wrapper of unknown kind does more than hand its input to the decoder."""
        inner = getattr(self.model, "_orig_mod", self.model)
        if inner is self.decoder or type(inner).__module__.startswith(("transformers", "peft.")):
            return False
        through, past = (self._visits(module)[-1][1] for module in (self.model, self.decoder))
        return through.shape != past.shape or not torch.allclose(through, past, 1e-2, 1e-3)

    def _visits(self, module: nn.Module) -> list[tuple[nn.Module, torch.Tensor]]:
        """Each block that runs when a module reads one token, and the state that it leaves."""
        visits = []

        def keep(block: nn.Module, args: object, output: Any) -> None:
            visits.append((block, output[0] if isinstance(output, tuple | list) else output))

        with ExitStack() as stack, self.evaluating(), examining():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for block in set(self.blocks):
                stack.enter_context(block.register_forward_hook(keep))
            module(torch.zeros(1, 1, dtype=torch.long, device=self.device))
        return visits

    def _find_blocks(self) -> list[nn.Module]:
        count = getattr(self.config, "num_hidden_layers", None)
        lists = [
            module
            for name, module in self.decoder.named_modules()
            # Deeper lists lie inside a block, and hold its experts.
            if name.count(".") < 2 and isinstance(module, nn.ModuleList) and len(module) == count
        ]
        if len(lists) != 1:
            raise ValueError(
                f"Cannot tell where {type(self.model).__name__} keeps its blocks. Name them, as in "
                'blocks="model.layers", or pass a list of the modules.'
            )
        return list(lists[0])

    def _named_blocks(self, blocks: str | Sequence[nn.Module]) -> list[nn.Module]:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        found: Any = modules.get(blocks) if isinstance(blocks, str) else blocks
        found = list(found) if isinstance(found, Iterable) else []
        if not found or not set(found) <= set(modules.values()):
            lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
            raise ValueError(
                f"`blocks` must be modules of the model, or the path of their list: {lists[:5]}."
            )
        return list(found)

    def __repr__(self) -> str:
        return f"ResidualStream({self.name!r}, blocks={self.n_blocks}, width={self.width})"


def _is_ours(hook: Any) -> bool:
    """Whether it is what `hooks` or `inputs` puts around a function."""
    return isinstance(hook, partial) and getattr(hook.func, "__module__", None) == __name__


def cache_argument(module: nn.Module) -> str:
    """The keyword by which a module takes its key-value cache. transformers has renamed it."""
    accepted = inspect.signature(type(module).forward).parameters
    return "cache" if "cache" in accepted else "past_key_values"


def unwrap(model: Any) -> nn.Module:
    """The module inside a wrapper, found by attribute: importing nnsight patches torch."""
    if not isinstance(model, nn.Module) and hasattr(model, "_module"):
        if not getattr(model, "dispatched", True):
            model.dispatch()  # nnsight has not loaded the weights yet
        model = model._module
    model = getattr(model, "original_model", model)
    if not isinstance(model, nn.Module):
        hint = " `latentprog.recording.load_model` loads one." if isinstance(model, str) else ""
        raise TypeError(
            "The model must be a transformers model, a local TransformerBridge or an nnsight "
            f"model, not {type(model).__name__}.{hint}"
        )
    return model


def _apply(hook: Hook, hidden: Any) -> Hidden:
    if isinstance(hidden, torch.Tensor) and hidden.ndim == 4:
        raise ValueError(
            f"The blocks pass on several residual streams, as a tensor of shape "
            f"{tuple(hidden.shape)}. Models with more than one stream are not supported."
        )
    if not isinstance(hidden, torch.Tensor) or hidden.ndim != 3:
        found = tuple(hidden.shape) if isinstance(hidden, torch.Tensor) else type(hidden).__name__
        raise ValueError(
            f"A block's state must be one [batch, token, d] tensor, not {found}. Check `blocks`."
        )
    replacement = hook(hidden)
    return hidden if replacement is None else replacement


def _before_block(
    hook: Hook, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (_apply(hook, args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _apply(hook, kwargs.get("hidden_states"))}


def _after_block(hook: Hook, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if isinstance(output, tuple | list):
        return type(output)([_apply(hook, output[0]), *output[1:]])
    return _apply(hook, output)
