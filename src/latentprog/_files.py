"""Atomic writes and format tags, shared by everything that the library stores."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """A user's path with `~` expanded. It is absolute, so it outlasts a change of directory."""
    return Path(path).expanduser().absolute()


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path to write to, which replaces `path` only if the block succeeds."""
    target = as_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class StoredFormat:
    """The name and current version of one kind of stored file."""

    name: str
    version: int

    @property
    def tag(self) -> dict[str, str]:
        """The header fields to write. They are strings so that safetensors metadata takes them."""
        return {"format": self.name, "format_version": str(self.version)}

    def check(self, header: Mapping[str, Any] | None, path: PathLike) -> None:
        """Refuse a header of another kind of file, or of a version that this release predates."""
        if not isinstance(header, Mapping) or header.get("format") != self.name:
            raise ValueError(f"{path} is not a {self.name} file.")
        found = str(header.get("format_version"))
        if not found.isdecimal() or int(found) > self.version:
            raise ValueError(
                f"{path} has version {found} of the {self.name} format, and this release reads "
                f"up to version {self.version}. Upgrade latentprog."
            )


def read_json(path: Path, kind: StoredFormat) -> dict[str, Any]:
    """A JSON file of ours, with its format and version checked."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    kind.check(content, path)
    return content
