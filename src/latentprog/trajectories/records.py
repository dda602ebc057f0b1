"""Cutting a file into the values that are runs, and finding the reader of each."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from latentprog.trajectories import tables
from latentprog.trajectories.formats import (
    atif,
    chat_rows,
    claude_code,
    codex,
    conversations,
    gemini_cli,
    inspect_logs,
    mini_swe_agent,
    openhands,
    program_probes,
    responses,
    swe_agent,
)
from latentprog.trajectories.json_files import Record, read_lines, read_records
from latentprog.trajectories.own_readers import OwnReader

# Rows come last, because several other formats also have a list of messages.
READERS = (
    *(program_probes, mini_swe_agent, atif, swe_agent, openhands),
    *(claude_code, codex, gemini_cli, inspect_logs),
    *(responses, chat_rows, conversations),
)
_ARCHIVES = {".7z", ".arrow", ".bz2", ".db", ".gz", ".pkl", ".tar", ".tgz", ".xz", ".zip", ".zst"}


def reader_of(value: Any) -> ModuleType | None:
    # OpenHands logs each request to its model, chat and all, beside the runs.
    if isinstance(value, dict) and "response" in value and "kwargs" in value:
        return None
    for reader in READERS:
        if reader.matches(value):
            return reader
    return None


def records_in(path: Path) -> Generator[Record, None, None]:
    """A file's document, lines, rows or samples."""
    if tables.is_parquet(path):
        return numbered(tables.parquet_rows(path), "row")
    if path.suffix.lower() == ".eval":
        return numbered(inspect_logs.archived_samples(path), "sample")
    return read_records(path)


def numbered(values: Iterable[Any], unit: str) -> Generator[Record, None, None]:
    return (Record(value, None, f"{unit} {number}") for number, value in enumerate(values, 1))


def rows(
    first: Record, rest: Iterable[Record], path: Path, own: Sequence[OwnReader]
) -> Iterator[Record]:
    """A file's runs: its lines, the items of its array, or all its lines as one run's events."""
    is_array = not first.place and isinstance(first.value, list) and bool(first.value)
    head = first.value[0] if is_array else first.value
    if any(reader.claims(head) for reader in own):
        return _items(first) if is_array else chain([first], rest)
    if own and (is_array or first.place) and reader_of(head) is None:
        rest = list(rest)
        whole = first if is_array else _joined([first, *rest])
        if any(reader.claims(whole.value) for reader in own):
            return iter([whole])
    if not first.place and inspect_logs.is_log(first.value):
        return numbered(inspect_logs.samples(first.value), "sample")
    if first.place and reader_of(head) is None and reader_of([head]):
        return iter([(first.raw and read_lines(path)) or _joined([first, *rest])])
    return _items(first) if is_array and reader_of(first.value) is None else chain([first], rest)


def _items(array: Record) -> Iterator[Record]:
    size = array.size and array.size // len(array.value)
    return (Record(item, size, f"item {number}") for number, item in enumerate(array.value, 1))


def _joined(lines: list[Record]) -> Record:
    return Record([line.value for line in lines], sum(line.size or 0 for line in lines) or None)


def may_hold_runs(path: Path, first: Record | None) -> bool:
    """Whether a file that no reader takes could be runs in another format, unlike a report."""
    if first is None:
        return path.suffix.lower() in _ARCHIVES and not path.name.endswith((".log.gz", ".txt.gz"))
    return _lists_objects([first.value] if first.place else first.value)


def _lists_objects(value: Any) -> bool:
    """Every transcript is a list of objects. Of other files, only predictions commonly are."""
    if isinstance(value, dict):
        return any(map(_lists_objects, value.values()))
    is_list = isinstance(value, list) and bool(value)
    return is_list and isinstance(value[0], dict | list) and "model_patch" not in value[0]
