"""Keeping attention's memory linear in a sequence's length, whichever kernel a device picks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from latentprog.recording.models import ResidualStream

WIDEST_FLASH_HEAD = 256


def has_flash_kernel(stream: ResidualStream) -> bool:
    """Whether one pass over a long sequence builds no token × token matrix on any of its devices.

    In float32, or on cards before Ampere, grouped queries send SDPA to the kernel that does.
    """
    if getattr(stream.config, "_attn_implementation", None) != "sdpa":
        return True
    widths = (getattr(stream.config, name, None) or 0 for name in ("head_dim", "global_head_dim"))
    dtype = getattr(stream.model, "dtype", torch.float32)
    is_served = dtype.itemsize == 2 and max(widths) <= WIDEST_FLASH_HEAD
    devices = {stream.device, *(next(block.parameters()).device for block in stream.blocks)}
    return all(
        device.type in ("cpu", "meta")
        or (
            is_served
            and device.type == "cuda"
            and torch.cuda.get_device_capability(device) >= (8, 0)
        )
        for device in devices
    )


class QueryBlocks(TorchFunctionMode):
    """Makes SDPA take so many queries at a time, for a model that cannot be read in chunks."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attention = getattr(func, "__name__", "") == "scaled_dot_product_attention"
        if not is_attention or len(args) != 3 or args[0].shape[-2] <= self._size:
            return func(*args, **kwargs)
        query, key, value = args
        mask: Tensor | None = kwargs.get("attn_mask")
        parts = []
        for start in range(0, query.shape[-2], self._size):
            own = query[..., start : start + self._size, :]
            end = start + own.shape[-2]
            seen, allowed = slice(None), mask
            if kwargs.get("is_causal"):
                columns = torch.arange(end, device=query.device)
                seen, allowed = slice(end), columns <= columns[start:, None]
            elif mask is not None and mask.shape[-2] > 1:
                allowed = mask[..., start:end, :]
            options = kwargs | {"attn_mask": allowed, "is_causal": False}
            parts.append(func(own, key[..., seen, :], value[..., seen, :], **options))
        return torch.cat(parts, dim=-2)
