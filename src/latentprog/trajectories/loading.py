"""Finding the runs in a file, a folder tree or a table."""

import gzip
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from latentprog._progress import delayed_bar
from latentprog.trajectories import records
from latentprog.trajectories.formats import (
    atif,
    claude_code,
    codex,
    gemini_cli,
    native,
    program_probes,
)
from latentprog.trajectories.json_files import Record, read_records, without_suffixes
from latentprog.trajectories.offloading import Shelf
from latentprog.trajectories.own_readers import OwnReader
from latentprog.trajectories.tables import rows_of
from latentprog.trajectories.trajectory import Trajectory

MAX_RESIDENT_BYTES = 32 * 2**20
"""Runs stay in memory until their JSON adds up to this. Later ones are read again on demand."""

_KNOWN = ", ".join([native.FORMAT.name, *(reader.NAME for reader in records.READERS)])
_AGENT_LOGS = (claude_code.NAME, codex.NAME, gemini_cli.NAME)
_UNREADABLE = (ValueError, OSError, EOFError, zlib.error)
# What a reader's look-ups raise where a value does not have its format's shape.
_MISSHAPEN = (KeyError, IndexError, TypeError, AttributeError)
_IN_MEMORY = "rows"

# Release 0.2 hid the runs of a task such as ".NET-3". macOS keeps its own notes in "._" files.
_HIDDEN_RUN = re.compile(r"\.(?!_).*%2F\d+\.jsonl\.gz")

_log = logging.getLogger("latentprog")


class Loading:
    """One reading of a file, a folder, or rows in memory.

    Attributes:
        runs: In the order of their files' paths.
        passed_over: The files that hold no run, such as reports and logs.
        skipped: Why each file that `skip_invalid` left out could not be read.
    """

    def __init__(
        self,
        source: Path | Iterable[Any],
        readers: Sequence[OwnReader],
        *,
        skip_invalid: bool,
        progress: bool,
    ) -> None:
        self.runs: list[Trajectory] = []
        self.passed_over: list[Path] = []
        self.skipped: dict[Path, str] = {}
        self._skip_invalid = skip_invalid
        self._file_readers = [reader for reader in readers if reader.reads_files]
        self._value_readers = [reader for reader in readers if not reader.reads_files]
        self._shelf = Shelf()
        self._bytes = 0
        self._file_of_run: list[Path] = []
        self._used_files: set[Path] = set()
        self._native_files: set[Path] = set()
        self._doubtful_files: list[str] = []
        with delayed_bar("Loading", "runs", progress) as self._bar:
            if isinstance(source, Path):
                self._add_files(source)
            else:
                self._add_rows(source)
        if notes := list(self._notes()):
            _log.warning("\n".join(notes))

    def _add_files(self, root: Path) -> None:
        if not root.exists():
            raise FileNotFoundError(f"There is no file or folder {root} to load runs from.")
        is_folder = root.is_dir()
        files = files_under(root) if is_folder else [root.name]
        # Label files come last, by when their runs have used them.
        for name in sorted(files, key=program_probes.is_label_file):
            self._add_file(root / name if is_folder else root, name)
        advice = "Pass `readers=` for a format of your own."
        if self.passed_over and not is_folder:
            raise ValueError(
                f"{root} holds no runs in a format that latentprog reads ({_KNOWN}). {advice}"
            )
        if not (self.runs or self.skipped or self._native_files):
            raise ValueError(
                f"Found no runs in the {len(files)} files under {root}. Known formats: {_KNOWN}. "
                + advice
            )
        self._drop_converted_logs()
        self._separate_ids()

    def _add_file(self, path: Path, name: str) -> None:
        source = path.absolute()
        if source in self._used_files:
            return
        try:
            runs = self._own_runs(self._file_readers, source, without_suffixes(name))
            runs = runs or self._runs_in(source, name)
        except (*_UNREADABLE, *_MISSHAPEN, ModuleNotFoundError) as error:
            self._skip_or_raise(path, error, "Repair or remove the file")
            return
        if source not in self._native_files:
            for run in runs:
                run.metadata["file"], run.source = name, source
            if not runs:
                self.passed_over.append(path)
        self.runs += runs
        self._file_of_run += [path] * len(runs)

    def _add_rows(self, table: Iterable[Any]) -> None:
        is_one_run = isinstance(table, list) and bool(table) and not records.reader_of(table[0])
        rows = [table] if is_one_run and records.reader_of(table) else rows_of(table)
        for number, row in enumerate(rows):
            if isinstance(row, str | os.PathLike | Trajectory):
                raise TypeError(
                    "path must be rows such as dicts, or one file or folder, not of type "
                    f"{type(table).__name__} with items of type {type(row).__name__}. To join "
                    "runs, pass them to `TrajectoryDataset(...)`."
                )
            id = f"{_IN_MEMORY}#{number}"
            try:
                if not (runs := self._runs_of(Record(row, None), id, Path(id))):
                    raise ValueError(f"it is no run in a format that latentprog reads ({_KNOWN})")
                self.runs += runs
            except (ValueError, *_MISSHAPEN) as error:
                self._skip_or_raise(Path(id), error, "Repair or remove the row")

    def _skip_or_raise(self, path: Path, error: Exception, advice: str) -> None:
        if self._skip_invalid:
            self.skipped[path] = _cause(error)
        elif isinstance(error, ModuleNotFoundError):
            raise ModuleNotFoundError(f"Cannot read {path}. {error}", name=error.name) from error
        else:
            raise ValueError(
                f"Cannot read {path}: {_cause(error)}. "
                f"{advice}, or pass skip_invalid=True to leave it out."
            ) from error

    def _runs_in(self, path: Path, name: str) -> list[Trajectory]:
        runs: list[Trajectory] = []
        with closing(records.records_in(path)) as found:
            first = next(found, None)
            if first and native.is_header(first.value):
                self._native_files.add(path)
                rows = native.rows(chain([first], found), path)
                return [
                    run for row in rows for run in self._built(native.to_trajectory, {path: row})
                ]
            rows = records.rows(first, found, path, self._value_readers) if first else iter(())
            for number, row in enumerate(rows):
                # JSON Lines may grow, so the first run is numbered even while it is alone.
                numbered = row.place or (row.raw and not row.is_lines and ".jsonl" in path.name)
                id = without_suffixes(name) + (f"#{number}" if numbered else "")
                made = self._runs_of(row, id, path)
                if not made and number:
                    raise ValueError(f"{row.place} is not a run, though those before it are")
                if not made:
                    break
                runs += made
        if not runs and records.may_hold_runs(path, first):
            self._doubtful_files.append(name)
        return runs

    def _runs_of(self, row: Record, id: str, path: Path) -> list[Trajectory]:
        """What the first reader that takes a value makes of it. The user's readers come first."""
        own = self._value_readers
        if own and isinstance(row.value, list):
            own = [reader for reader in own if reader.claims(row.value)]
        try:
            if runs := self._own_runs(own, row.value, id):
                return runs
        except (ValueError, *_MISSHAPEN) as error:
            raise _placed(error, row) from error
        reader = records.reader_of(row.value)
        if reader is None:
            return []
        sources = {path: row}
        if reader is program_probes and not row.place and row.raw:
            sources |= self._labels_of(path)
        return self._built(partial(reader.to_trajectory, id=id), sources)

    def _own_runs(self, readers: list[OwnReader], value: Any, id: str) -> list[Trajectory]:
        """These stay in memory, since a user's reader need not give the same run twice."""
        for reader in readers:
            runs = []
            for number, made in enumerate(results := reader.read(value, id) or []):
                if isinstance(made, dict):
                    built_in = records.reader_of(made)
                    if built_in is None:
                        raise ValueError(f"the reader {reader.name} returned a row without a chat")
                    made = built_in.to_trajectory(made, id=f"{id}#{number}" if results[1:] else id)
                made.metadata.setdefault("format", reader.name)
                runs.append(made)
            if runs:
                self._bar.update(len(runs))
                return runs
        return []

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

    def _built(self, build: Callable[..., Any], sources: dict[Path, Record]) -> list[Trajectory]:
        """The run that `build` makes of the records' values, if they hold one."""
        try:
            run = build(*(record.value for record in sources.values()))
        except (ValueError, *_MISSHAPEN) as error:
            raise _placed(error, next(iter(sources.values()))) from error
        if run is None:
            return []
        self._bar.update()
        self._bytes += sum(record.size or _text_size(run) for record in sources.values())
        is_resident = self._bytes <= MAX_RESIDENT_BYTES
        return [run if is_resident else self._shelf.offload(run, build, sources)]

    def _drop_converted_logs(self) -> None:
        """Harbor keeps an agent's own log beside the ATIF file that it made of it."""
        converted = {
            (run.source.parent, run.metadata.get("session_id"))
            for run in self.runs
            if run.source and run.metadata["format"] == atif.NAME
        }
        if not converted:
            return
        found = list(zip(self.runs, self._file_of_run, strict=True))
        self.runs, self._file_of_run = [], []
        for run, file in found:
            is_log = run.metadata.get("format") in _AGENT_LOGS
            folders = run.source.parents if run.source and is_log else ()
            session = run.metadata.get("session_id") if is_log else None
            if session and any((folder, session) in converted for folder in folders):
                self.passed_over.append(file)
            else:
                self.runs.append(run)
                self._file_of_run.append(file)

    def _separate_ids(self) -> None:
        """Give the runs of files that differ only in their suffixes the files' whole names."""
        counts = Counter(run.id for run in self.runs)
        saved = {run.id for run in self.runs if run.source is None}
        files: dict[str, Path] = {}
        for run, file in zip(self.runs, self._file_of_run, strict=True):
            if counts[run.id] > 1 and run.id not in saved:
                name = run.metadata["file"]
                if run.id.startswith(stem := without_suffixes(name)):  # or a user's reader chose it
                    run.id = name + run.id.removeprefix(stem)
            if run.id in files:
                raise ValueError(
                    f"Run ids must be unique, but {run.id!r} in {file} is a duplicate of one in "
                    f"{files[run.id]}. Keep saved data sets apart from the files they came from."
                )
            files[run.id] = file

    def _notes(self) -> Iterator[str]:
        """All that the user should know was left out, for one warning."""
        if self._doubtful_files:
            yield (
                f"Loaded {len(self.runs)} runs, and passed over {len(self.passed_over)} files (see "
                f"`passed_over`). {len(self._doubtful_files)} of them, such as "
                f"{self._doubtful_files[0]}, could hold runs in a format that is not read."
            )
        # Saved runs were warned about when they were first read.
        read_now = (run for run in self.runs if run.source or not self._native_files)
        if losses := [lost for run in read_now if (lost := run.metadata.get("omitted"))]:
            totals = sum(map(Counter, losses), Counter[str]())
            listing = ", ".join(f"{kind} ({count})" for kind, count in totals.most_common(8))
            yield (
                f"{len(losses)} of {len(self.runs)} runs lack something that the model saw or "
                f'wrote: {listing}. See each run\'s `metadata["omitted"]`.'
            )
        if self.skipped:
            listing = "".join(f"\n  {path}: {cause}" for path, cause in self.skipped.items())
            yield f"Skipped {len(self.skipped)} files that could not be read:{listing}"


def _text_size(run: Trajectory) -> int:
    return sum(len(message.content) + len(message.reasoning or "") for message in run.messages)


def _placed(error: Exception, record: Record) -> ValueError:
    return ValueError(f"{record.place}: {_cause(error)}" if record.place else _cause(error))


def files_under(root: Path) -> list[str]:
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
