"""Leaving the contents of runs on disk, and reading them again on demand."""

import gzip
import json
import marshal
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from latentprog.trajectories.json_files import Record, parse, parse_lines, unpacked
from latentprog.trajectories.trajectory import Contents, Trajectory

# Seeking in gzip means unpacking all that comes before, so beyond this a file is unpacked once.
_MAX_GZIP_SEEK = 2**20


class Span(NamedTuple):
    """Some bytes of an unpacked source file, or of the shelf's own file if `path` is None."""

    path: Path | None
    offset: int
    size: int
    checksum: int
    decode: Callable[[bytes], Any]


class Shelf:
    """Finds the bytes of one load's runs again, in their source files wherever it can.

    What cannot be read in place is copied to one nameless temporary file.
    """

    def __init__(self) -> None:
        self._real_paths: dict[Path, Path] = {}
        self._sources: set[Path] = set()
        self._copied_to: dict[Path, int] = {}
        self._lock = threading.Lock()
        self._recent = lru_cache(maxsize=4)(_read_contents)
        _SHELVES.add(self)

    def offload(
        self, run: Trajectory, build: Callable[..., Trajectory], records: dict[Path, Record]
    ) -> Trajectory:
        """The run without its contents, which `build(*values of the records)` makes again."""
        spans = tuple(self._span(path, record) for path, record in records.items())
        return run.offloaded(_Reread(self, run.id, build, spans))

    def keep(self, path: Path) -> None:
        """Read a source from a private copy from now on."""
        with self._lock:
            if path in self._sources and path not in self._copied_to:
                start = self._file.seek(0, os.SEEK_END)
                with unpacked(path) as stream:
                    shutil.copyfileobj(stream, self._file, 2**20)
                self._file.flush()
                self._copied_to[path] = start

    def read(self, span: Span) -> bytes:
        """The bytes that now lie where a span was."""
        if span.path and span.path not in self._copied_to:
            with unpacked(span.path) as stream:
                if span.offset <= _MAX_GZIP_SEEK or not isinstance(stream, gzip.GzipFile):
                    stream.seek(span.offset)
                    return stream.read(span.size)
            self.keep(span.path)
        start = self._copied_to[span.path] if span.path else 0
        return os.pread(self._file.fileno(), span.size, start + span.offset)

    def _span(self, path: Path, record: Record) -> Span:
        if record.raw is not None:
            path = self._real_paths[path] = self._real_paths.get(path) or path.resolve()
            self._sources.add(path)
            decode = parse_lines if record.is_lines else parse
            return Span(path, record.offset, len(record.raw), zlib.crc32(record.raw), decode)
        try:
            raw = marshal.dumps(
                record.value
            )  # far faster than JSON, and never outlives the process
        except ValueError:  # A table may hold dates, which are no part of a run's contents.
            raw = marshal.dumps(json.loads(json.dumps(record.value, default=str)))
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(raw)
        self._file.flush()
        return Span(None, start, len(raw), zlib.crc32(raw), marshal.loads)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the runs do)
        weakref.finalize(self, file.close)
        return file


_SHELVES: weakref.WeakSet[Shelf] = weakref.WeakSet()


def release(path: Path) -> None:
    """Let a file be replaced without harm to the runs that were loaded from it."""
    if path.exists():
        for shelf in list(_SHELVES):
            shelf.keep(path.resolve())


@dataclass(frozen=True, slots=True, eq=False)
class _Reread:
    shelf: Shelf
    run_id: str
    build: Callable[..., Trajectory]
    spans: tuple[Span, ...]

    def __call__(self) -> Contents:
        return self.shelf._recent(self)


def _read_contents(reread: _Reread) -> Contents:
    values = []
    for span in reread.spans:
        problem = (
            f"{span.path} has changed or gone since run {reread.run_id!r} was loaded from it. "
            "A large data set reads transcripts on demand, so load it again."
        )
        try:
            raw = reread.shelf.read(span)
        except (FileNotFoundError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(problem) from error
        if zlib.crc32(raw) != span.checksum:
            raise ValueError(problem)
        values.append(span.decode(raw))
    return reread.build(*values).contents
