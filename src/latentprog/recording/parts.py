"""Finding a block's attention module and its MLP."""

import inspect

from torch import nn

from latentprog._sites import Site

# What transformers' families call a block's parts.
PART_NAMES = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp"),
}


def part_of(block: nn.Module, site: Site, block_name: str) -> nn.Module:
    """The module whose output is a block's state at a site."""
    children = dict(getattr(block, "original_component", block).named_children())  # in a bridge too
    parts: set[nn.Module] = {part for name, part in children.items() if name in PART_NAMES[site]}
    if len(parts) != 1:
        raise ValueError(
            f"{block_name} has no single {site} module among {list(children)}. Choose another "
            "layer or site."
        )
    if "residual" in inspect.signature((part := parts.pop()).forward).parameters:
        raise ValueError(
            f"{block_name} adds the residual stream inside its {site} module, so that site cannot "
            'be read. Use site="residual".'
        )
    return part
