"""Where a model keeps its blocks, and the hooks that read or change its residual stream."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Protocol

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import nn

Hidden = Float[torch.Tensor, "batch token d"]
Hook = Callable[[Hidden], Hidden | None]
"""Reads a layer's hidden state. It returns a replacement, or None to leave the state alone."""

WEIGHTS_SAMPLED_PER_TENSOR = 64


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
        return any(
            not getattr(hook, "__module__", "").startswith("transformers.")
            for module in self.model.modules()
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        )

    @property
    def has_compiled_decoder(self) -> bool:
        """Whether `torch.compile` was applied to the decoder or to a module in it."""
        return any(
            module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable")
            for module in self.decoder.modules()
        )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the shape and a sample of every weight tensor in the decoder.

        It is the same on any device, through any wrapper, and in bfloat16 or float32.
        """
        samples: set[bytes] = set()
        for module in _original_modules(self.decoder):
            with align_module_device(module):  # fetches offloaded weights
                samples.update(map(_sample, module.parameters(recurse=False)))
        digest = hashlib.sha256(b"".join(sorted(samples)))
        return digest.hexdigest()[:16]

    def checked_layers(self, layers: Iterable[int]) -> tuple[int, ...]:
        """The layers, sorted and without repeats, or a ValueError if the model lacks one."""
        is_several = isinstance(layers, Iterable) and not isinstance(layers, str)
        asked: list[Any] = list(layers) if is_several else [layers]
        valid = range(self.n_blocks + 1)
        if not asked or not all(isinstance(n, Integral) and n in valid for n in asked):
            raise ValueError(
                f"Layers {asked} are out of range: give at least one layer, each an integer from 0 "
                f"(the input of block 1) to {self.n_blocks} (the last block of {self.name})."
            )
        return tuple(sorted({int(layer) for layer in asked}))

    @contextmanager
    def hooks(self, hooks: Mapping[int, Hook], *, eager: bool = True) -> Iterator[None]:
        """Call each hook with its layer's state, in every forward pass made inside the block.

        Hooks run in the order in which they were attached, so an inner `with` sees what an outer
        one changed. On leaving, by whatever route, exactly these hooks are removed. A hook must
        copy what it keeps, and move its own tensors to the state's device.

        A compiled graph ignores hooks that are attached later, so all compiled code runs eagerly
        inside the block. `eager=False` is for a caller that knows that no graph holds the blocks.
        """
        self.checked_layers(hooks)
        with ExitStack() as attached:
            if eager:
                attached.enter_context(torch.compiler.set_stance("force_eager"))
            for layer, hook in hooks.items():
                if layer == 0:
                    before = partial(_before_block, hook)
                    handle = self.blocks[0].register_forward_pre_hook(before, with_kwargs=True)
                else:
                    after = partial(_after_block, hook)
                    handle = self.blocks[layer - 1].register_forward_hook(after)
                attached.enter_context(handle)
            yield

    @contextmanager
    def inputs(self, hook: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        """Call `hook` before every forward pass, with the decoder's arguments by name."""
        _, *names = inspect.signature(type(self.decoder).forward).parameters

        def before(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            hook(dict(zip(names, args, strict=False)) | kwargs)

        with self.decoder.register_forward_pre_hook(before, with_kwargs=True):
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


def _original_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Every module but those that a TransformerBridge adds, which hold copies of split weights."""
    while (inner := getattr(module, "original_component", None)) is not None:
        module = inner
    yield module
    for child in module.children():
        yield from _original_modules(child)


def _sample(weight: torch.Tensor) -> bytes:
    stride = weight.numel() // WEIGHTS_SAMPLED_PER_TENSOR | 1  # odd, so that the column varies
    values = weight.detach().flatten()[::stride].to("cpu", torch.bfloat16).float()
    return f"{tuple(weight.shape)}".encode() + values.numpy().tobytes()


def _apply(hook: Hook, hidden: Any) -> Hidden:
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
