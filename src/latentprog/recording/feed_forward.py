"""Running a block's MLP on a few tokens at a time, or on the wanted tokens alone.

An MLP's inner activations are the largest tensors of a long pass. One that is handed no cache must
treat each token on its own, or the model could not generate, so slicing it changes no value.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import nn

Tokens = slice | Int[torch.Tensor, " token"]


@contextmanager
def sliced_mlps(
    blocks: Sequence[nn.Module], length: int, wanted: Int[torch.Tensor, " row"], size: int
) -> Iterator[None]:
    """Slice each MLP's work into `size` tokens. Only `wanted` tokens leave the last block whole."""
    everything = [slice(start, start + size) for start in range(0, length, size)]
    with ExitStack() as attached:
        for block in blocks:
            mlp = getattr(block, "mlp", None)
            # Someone else's hooks must see every token.
            if not isinstance(mlp, nn.Module) or mlp._forward_hooks or mlp._forward_pre_hooks:
                continue
            if block is blocks[-1] and not block._forward_hooks:
                slicer = _Slicer(wanted.split(size) if len(wanted) else [slice(1)])
            elif length > size:
                slicer = _Slicer(everything)
            else:
                continue
            attached.enter_context(mlp.register_forward_pre_hook(slicer.before, with_kwargs=True))
            attached.enter_context(mlp.register_forward_hook(slicer.after))
        yield


class _Slicer:
    """Gives the model's own call the first slice, then adds the others to its result."""

    def __init__(self, slices: Sequence[Tokens]) -> None:
        self.slices = slices
        self.whole: torch.Tensor | None = None

    def before(self, mlp: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or args[0].ndim != 3:
            return None
        self.whole = args[0]
        return (args[0][:, self.slices[0]],), kwargs

    def after(self, mlp: nn.Module, args: tuple[Any, ...], first: Any) -> Any:
        whole, self.whole = self.whole, None
        if whole is None:
            return None
        if not isinstance(first, torch.Tensor) or first.ndim != 3:  # router scores too, say
            return mlp.forward(whole)
        output = first.new_zeros(*whole.shape[:2], first.shape[2])
        output[:, self.slices[0]] = first
        for tokens in self.slices[1:]:
            output[:, tokens] = mlp.forward(whole[:, tokens])
        return output
