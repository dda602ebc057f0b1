"""A digest of a model that is the same on any device and through any wrapper."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
import xxhash
from accelerate.utils import align_module_device
from jaxtyping import Int
from torch import Tensor, nn

WEIGHTS_SAMPLED_PER_TENSOR = 64
# Weights are summed where they lie, in groups of ROWS that stand LANES apart, so that few bytes
# leave a GPU. LANES is prime, so moved rows or columns meet other partners. ROWS is odd, so
# flipped signs do not cancel.
ROWS, LANES = 1023, 257
PIECE = 128 * ROWS * LANES

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_ACTIVATION = re.compile(r"act(ivation)?(_fn|_func)?")


def fingerprint(decoder: nn.Module, blocks: Sequence[nn.Module]) -> str:
    """See `ResidualStream.fingerprint`. Release 0.2 stored only the part before the dash."""
    samples: set[bytes] = set()
    for module in _all_modules(decoder):
        with align_module_device(module):  # fetches offloaded weights
            weights = module.parameters(recurse=False)
            samples.update(_sample(plain) for weight in weights for plain in _plain(weight))
    inside = {module for block in blocks for module in _all_modules(block)}
    # Outside the blocks, names depend on the wrapper.
    parts = [{value for _, value in _described(decoder, "", inside)}]
    parts += [{f"{name} {value}" for name, value in _described(b, "", set())} for b in blocks]
    whole = repr([sorted(part) for part in parts]).encode()
    return "-".join(hashlib.sha256(x).hexdigest()[:16] for x in (b"".join(sorted(samples)), whole))


def _original(module: nn.Module) -> nn.Module:
    """A TransformerBridge's own modules hold copies of split weights."""
    while (inner := getattr(module, "original_component", None)) is not None:
        module = inner
    return module


def _all_modules(module: nn.Module) -> Iterator[nn.Module]:
    yield (module := _original(module))
    for child in module.children():
        yield from _all_modules(child)


def _described(module: Any, path: str, skipped: set[nn.Module]) -> Iterator[tuple[str, str]]:
    """The name and digest of each weight, activation function and adapter that is in use."""
    if (module := _original(module)) in skipped:
        return
    children = dict(module._modules)
    if "base_layer" in children and hasattr(module, "adapter_layer_names"):  # PEFT
        yield from _described(module.base_layer, path, skipped)
        is_off = module.disable_adapters or module.merged
        for adapter in () if is_off else module.active_adapters:
            for kind in (*module.adapter_layer_names, "scaling"):
                if adapter in (held := getattr(module, kind, {})):
                    yield from _described_value(held[adapter], f"{path}.{kind}", skipped)
        return
    if "original_module" in children and hasattr(module, "disable_adapters"):
        if module.disable_adapters:
            yield from _described(module.original_module, path, skipped)
            return
        yield path, repr(module.active_adapters)
    with align_module_device(module):
        own = {**module._parameters, **module._buffers}
        for name in own.keys() - module._non_persistent_buffers_set:
            if own[name] is not None:
                yield f"{path}.{name}", _digest(own[name])
    for name, function in (vars(module) | children).items():
        if _ACTIVATION.fullmatch(name) and callable(function):
            yield "activation", _curve(function)
    for name, child in children.items():
        if child is not None:
            yield from _described(child, path if name in _WRAPPED else f"{path}.{name}", skipped)


def _described_value(value: Any, path: str, skipped: set[nn.Module]) -> Iterator[tuple[str, str]]:
    if isinstance(value, nn.Module):
        yield from _described(value, path, skipped)
    else:
        yield path, _digest(value) if isinstance(value, Tensor) else repr(value)


def _curve(function: Any) -> str:
    """A function by its values, since transformers renames its classes."""
    points = torch.linspace(-3.5, 3.5, 8, dtype=torch.float64, device="cpu")
    if isinstance(function, nn.Module):
        function = _original(function)
        if function.state_dict():
            return "learnt"
        function = type(function).forward.__get__(function)  # without hooks or a GPU's kernel
    with suppress(TypeError, RuntimeError, AttributeError):
        return repr([round(value, 2) + 0.0 for value in function(points).tolist()])
    return "not elementwise"


def _plain(weight: Any) -> Iterator[Tensor]:
    """A tensor, or the values and scales inside a quantised one, such as torchao's."""
    if hasattr(weight, "__tensor_flatten__"):
        for name in weight.__tensor_flatten__()[0]:
            yield from _plain(getattr(weight, name))
    else:
        yield weight


def _digest(weight: Tensor) -> str:
    digest = xxhash.xxh3_128(f"{tuple(weight.shape)}".encode())
    for plain in _plain(weight):
        for piece in plain.detach().flatten().split(PIECE):
            digest.update(_bfloat16_sums(piece).cpu().numpy().data)
    return digest.hexdigest()


def _bfloat16_sums(values: Tensor) -> Int[Tensor, " lane"]:
    """The sums of the values' bits in bfloat16, or of their bytes if they are quantised."""
    if not values.is_floating_point() or values.itemsize == 1:
        return _sums(values.view(torch.uint8).to(torch.int16))
    if values.dtype == torch.float32:
        # Widened from bfloat16, as on a CPU, their upper halves are those bits: no copy is needed.
        sums = _sums(values.view(torch.int32))
        if not (sums & 0xFFFF).any():
            return (sums >> 16).to(torch.int16)
    return _sums(values.to(torch.bfloat16).view(torch.int16))


def _sums(bits: Int[Tensor, " n"]) -> Int[Tensor, " lane"]:
    n_grouped = len(bits) - len(bits) % (ROWS * LANES)
    n_in_rows = len(bits) - len(bits) % LANES
    groups = bits[:n_grouped].view(-1, ROWS, LANES).sum(1, dtype=bits.dtype)
    rest = bits[n_grouped:n_in_rows].view(-1, LANES).sum(0, dtype=bits.dtype)
    return torch.cat([groups.flatten(), rest, bits[n_in_rows:]])


def _sample(weight: Tensor) -> bytes:
    stride = weight.numel() // WEIGHTS_SAMPLED_PER_TENSOR | 1  # odd, so that the column varies
    values = weight.detach().flatten()[::stride].cpu().to(torch.bfloat16).float()
    return f"{tuple(weight.shape)}".encode() + values.numpy().tobytes()
