"""Finding the runs in a file or a folder tree."""

import gzip
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from latentprog._progress import delayed_bar
from latentprog.trajectories.formats import (
    atif,
    chat_rows,
    mini_swe_agent,
    native,
    openhands,
    program_probes,
    swe_agent,
)
from latentprog.trajectories.json_files import Record, read_records, without_suffixes
from latentprog.trajectories.offloading import Shelf
from latentprog.trajectories.trajectory import Trajectory

MAX_RESIDENT_BYTES = 32 * 2**20
"""Runs stay in memory until their JSON adds up to this. Later ones are read again on demand."""

# Chat rows come last, because several other formats also have a list of messages.
_READERS = (program_probes, mini_swe_agent, atif, swe_agent, openhands, chat_rows)
_KNOWN = ", ".join([native.FORMAT.name, *(reader.NAME for reader in _READERS)])
_UNREADABLE = (ValueError, OSError, EOFError, zlib.error)
# What a reader's look-ups raise where a value does not have its format's shape.
_MISSHAPEN = (KeyError, IndexError, TypeError, AttributeError)

# Release 0.2 hid the runs of a task such as ".NET-3". macOS keeps its own notes in "._" files.
_HIDDEN_RUN = re.compile(r"\.(?!_).*%2F\d+\.jsonl\.gz")

_log = logging.getLogger("latentprog")

_Job = tuple[Callable[..., Trajectory], dict[Path, Record]]
"""A function that makes one run, and the records whose values it takes."""


class Loading:
    """One reading of a file or folder.

    Attributes:
        runs: In the order of their files' paths.
        passed_over: The files that hold no run, such as reports and logs.
        skipped: Why each file that `skip_invalid` left out could not be read.
    """

    def __init__(self, root: Path, *, skip_invalid: bool, progress: bool) -> None:
        if not root.exists():
            raise FileNotFoundError(f"There is no file or folder {root} to load runs from.")
        self.runs: list[Trajectory] = []
        self.passed_over: list[Path] = []
        self.skipped: dict[Path, str] = {}
        self._shelf = Shelf()
        self._bytes = 0
        self._file_of_run: list[Path] = []
        self._used_files: set[Path] = set()
        self._native_files: set[Path] = set()
        is_folder = root.is_dir()
        files = _files_under(root) if is_folder else [root.name]
        with delayed_bar("Loading", "runs", progress) as self._bar:
            # Label files come last, by when their runs have used them.
            for name in sorted(files, key=program_probes.is_label_file):
                self._add(root / name if is_folder else root, name, skip_invalid)
        if self.passed_over and not is_folder:
            raise ValueError(f"{root} holds no runs in a format that latentprog reads ({_KNOWN}).")
        if not (self.runs or self.skipped or self._native_files):
            raise ValueError(
                f"Found no runs in the {len(files)} files under {root}. Known formats: {_KNOWN}."
            )
        self._separate_ids()
        if self.passed_over:
            _log.warning(
                f"Loaded {len(self.runs)} runs from {root}, and passed over "
                f"{len(self.passed_over)} files that hold none (see `passed_over`)."
            )
        if self.skipped:
            listing = "".join(f"\n  {path}: {cause}" for path, cause in self.skipped.items())
            _log.warning(f"Skipped {len(self.skipped)} files that could not be read:{listing}")

    def _add(self, path: Path, name: str, skip_invalid: bool) -> None:
        source = path.absolute()
        if source in self._used_files:
            return
        try:
            with closing(read_records(source)) as records:
                runs = [self._run(job, source, name) for job in self._jobs(records, source, name)]
        except (*_UNREADABLE, *_MISSHAPEN) as error:
            if not skip_invalid:
                raise ValueError(
                    f"Cannot read {path}: {_cause(error)}. "
                    "Repair or remove the file, or pass skip_invalid=True to leave it out."
                ) from error
            self.skipped[path] = _cause(error)
            return
        self.runs += runs
        self._file_of_run += [path] * len(runs)
        if not runs and source not in self._native_files:
            self.passed_over.append(path)

    def _jobs(self, records: Iterator[Record], path: Path, name: str) -> Iterator[_Job]:
        first = next(records, None)
        if first is None:
            return
        if native.is_header(first.value):
            self._native_files.add(path)
            for row in native.rows(chain([first], records), path):
                yield native.to_trajectory, {path: row}
            return
        for number, row in enumerate(_rows(first, records)):
            reader = _reader(row.value)
            if reader is None and number == 0:
                return
            if reader is None:
                raise ValueError(f"{row.place} is not a run, though those before it are")
            # A file of JSON Lines may grow, so its first run is numbered even while it is alone.
            numbered = row.place or (row.raw and ".jsonl" in path.name)
            id = without_suffixes(name) + (f"#{number}" if numbered else "")
            sources = {path: row}
            if reader is program_probes and not row.place:
                sources |= self._labels_of(path)
            yield partial(reader.to_trajectory, id=id), sources

    def _labels_of(self, path: Path) -> dict[Path, Record]:
        labels = program_probes.label_file(path)
        if labels is None:
            return {}
        self._used_files.add(labels)
        try:
            (record,) = read_records(labels)
        except _UNREADABLE as error:
            raise ValueError(f"its label file {labels}: {_cause(error)}") from error
        return {labels: record}

    def _run(self, job: _Job, path: Path, name: str) -> Trajectory:
        build, records = job
        try:
            run = build(*(record.value for record in records.values()))
        except (ValueError, *_MISSHAPEN) as error:
            place = records[path].place
            raise ValueError(f"{place}: {_cause(error)}" if place else _cause(error)) from error
        if path not in self._native_files:
            run.metadata["file"] = name
            run.source = path
        self._bar.update()
        self._bytes += sum(record.size for record in records.values())
        return (
            run if self._bytes <= MAX_RESIDENT_BYTES else self._shelf.offload(run, build, records)
        )

    def _separate_ids(self) -> None:
        """Give the runs of files that differ only in their suffixes the files' whole names."""
        counts = Counter(run.id for run in self.runs)
        saved = {run.id for run in self.runs if run.source is None}
        files: dict[str, Path] = {}
        for run, file in zip(self.runs, self._file_of_run, strict=True):
            if counts[run.id] > 1 and run.id not in saved:
                name = run.metadata["file"]
                run.id = name + run.id.removeprefix(without_suffixes(name))
            if run.id in files:
                raise ValueError(
                    f"Run ids must be unique, but {run.id!r} in {file} is a duplicate of one in "
                    f"{files[run.id]}. Keep saved data sets apart from the files they came from."
                )
            files[run.id] = file


def _rows(first: Record, rest: Iterator[Record]) -> Iterator[Record]:
    """A file's runs: its lines, the items of its array, or all its lines as one run's events."""
    if first.place and _reader(first.value) is None and _reader([first.value]):
        lines = [first, *rest]
        yield Record([line.value for line in lines], sum(line.size for line in lines))
    elif not first.place and isinstance(first.value, list) and _reader(first.value) is None:
        for number, item in enumerate(first.value, 1):
            yield Record(item, first.size // len(first.value), f"item {number}")
    else:
        yield first
        yield from rest


def _reader(value: Any) -> ModuleType | None:
    return next((reader for reader in _READERS if reader.matches(value)), None)


def _files_under(root: Path) -> list[str]:
    """The sorted relative paths of a tree's visible files. A linked folder is entered once."""
    names = []
    entered = {os.path.realpath(root)}
    folders = [(str(root), "")]
    while folders:
        folder, prefix = folders.pop()
        for entry in sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name)):
            if entry.name.startswith(".") and not _HIDDEN_RUN.fullmatch(entry.name):
                continue
            if entry.is_dir():
                if (real := os.path.realpath(entry)) not in entered:
                    entered.add(real)
                    folders.append((entry.path, f"{prefix}{entry.name}/"))
            elif entry.is_file() or without_suffixes(entry.name) != entry.name:
                names.append(prefix + entry.name)
    return sorted(names)


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError | zlib.error | gzip.BadGzipFile):
        return f"its gzip data is truncated or damaged ({error})"
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    if isinstance(error, _MISSHAPEN):
        return f"a field does not have its format's type ({error})"
    return str(error).rstrip(".")
