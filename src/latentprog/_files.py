"""Atomic writes and format tags, shared by everything that the library stores."""

import hashlib
import json
import os
import platform
import re
import stat
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

PathLike = str | os.PathLike[str]

# Process ids mean the same to all who share this: one host, and on Linux one namespace.
_PROCESS_TABLE = hashlib.sha256(
    ascii([platform.node(), Path("/proc/self/ns/pid").resolve().name]).encode()
).hexdigest()[:8]
LONGEST_WRITE_SECONDS = 3600
_next_sweep: dict[Path, float] = {}


def as_path(path: PathLike) -> Path:
    """A user's path with `~` expanded. It is absolute, so it outlasts a change of directory."""
    return Path(path).expanduser().absolute()


def owned_name() -> str:
    """A unique name for a temporary file, from which `is_orphaned` can tell its process."""
    return f"{_PROCESS_TABLE}-{os.getpid()}-{uuid.uuid4().hex[:16]}"


def is_orphaned(name: str) -> bool:
    """Whether a name holds the `owned_name` of a process that is known to have ended."""
    owner = re.search(rf"{_PROCESS_TABLE}-(\d+)-", name)
    return owner is not None and not psutil.pid_exists(int(owner[1]))


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path to write to, which replaces `path` only if the block succeeds.

    A file that is replaced keeps its permissions, and a link to it stays a link.
    """
    target = as_path(path).resolve()
    partial = target.with_name(f".{owned_name()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_writes(target.parent)
        mode = stat.S_IMODE(target.stat().st_mode) if target.is_file() else None
        partial.touch(0o666 if mode is None else 0o600)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            if mode is not None:
                partial.chmod(mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial), partial):
            raise
        cause = f"{error.strerror}. What was stored before is intact"
        raise OSError(error.errno, cause, str(as_path(path))) from error


def _remove_abandoned_writes(folder: Path) -> None:
    """Delete what killed processes left half written, without listing a folder for each file."""
    started = time.monotonic()
    if started < _next_sweep.get(folder, 0):
        return
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            age = time.time() - path.stat().st_mtime
            is_ours = re.fullmatch(r"\.[0-9a-f-]+\.partial", path.name)
            if is_ours and (is_orphaned(path.name) or age > LONGEST_WRITE_SECONDS):
                path.unlink()
    _next_sweep[folder] = started + 100 * (time.monotonic() - started)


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
