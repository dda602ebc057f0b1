"""The places in a block that can be read."""

from typing import Literal, get_args

Site = Literal["residual", "attention", "mlp"]
"""The stream after a block, or the output of that block's attention module or of its MLP."""


def check_site(site: object) -> None:
    if site not in get_args(Site):
        raise ValueError(f"site must be one of {get_args(Site)}, not {site!r}.")
