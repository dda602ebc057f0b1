"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing module in the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name!r}, which comes with latentprog's extra {extra!r}. "
            f'In a clone of latentprog, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
