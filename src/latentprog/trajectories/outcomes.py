"""Whether each run resolved its task, from a SWE-bench report, a CSV file or a mapping."""

import csv
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from latentprog._arguments import check_type
from latentprog._files import as_path
from latentprog.trajectories.json_files import (
    MAX_VALUE_BYTES,
    parse,
    read_rest,
    unpacked,
    without_suffixes,
)
from latentprog.trajectories.records import reader_of
from latentprog.trajectories.trajectory import Trajectory

Key = Literal["file", "run", "task"]

# Column names, from the most specific to the least. An "id" may be any of the three.
_KEY_COLUMNS: dict[str, Key | None] = {
    **dict.fromkeys(["file", "file_name", "filename", "path"], "file"),
    "run_id": "run",
    **dict.fromkeys(["instance_id", "task_id", "instance", "task"], "task"),
    "id": None,
}
_WANTED = "a folder, a list of paths, a file, a DataFrame or a mapping from ids"
_OUTCOME_COLUMNS = ("resolved", "outcome")
# Spreadsheets write TRUE and FALSE in their user's language.
_TRUE = "true t yes y resolved pass passed wahr vrai verdadero verdadeiro vero waar"
_FALSE = "false f no n unresolved fail failed falsch faux falso onwaar"
_UNKNOWN = "na n/a #n/a <na> nan none null unknown - – —"
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(_TRUE.split(), True),
    **dict.fromkeys(_FALSE.split(), False),
    **dict.fromkeys(["", *_UNKNOWN.split()], None),
}


class _Entry(NamedTuple):
    name: str
    outcome: Any
    place: str
    task_id: str | None = None


class Outcomes(NamedTuple):
    """What one source says.

    Attributes:
        key: What the entries' names stand for, if the source tells.
        is_report: It has the form of a SWE-bench report, and is not just any mapping.
        alone: It is one task's own report.
    """

    key: Key | None
    entries: list[_Entry]
    is_report: bool = False
    alone: bool = False


def outcomes_by_run(runs: Sequence[Trajectory], source: Any) -> dict[str, bool | None]:
    """The outcome of each run that one source names, by run id."""
    outcomes = read_outcomes(source)
    with _naming(source):
        if not outcomes.entries:
            raise ValueError("it has no entries")
        if given := assign(runs, outcomes):
            return given
        raise ValueError(
            f"none of its names, such as {[entry.name for entry in outcomes.entries[:3]]}, fits a "
            f"run. The first runs' ids and task ids are {[(r.id, r.task_id) for r in runs[:3]]}"
        )


def read_outcomes(source: Any) -> Outcomes:
    """The entries of a file, a DataFrame or a mapping."""
    with _naming(source):
        if hasattr(source, "columns"):  # a DataFrame, whose index may name the runs
            return _from_table(source.to_csv())
        if hasattr(source, "items"):  # a pandas Series is no Mapping
            return _from_mapping(dict(source.items()))
        check_type("outcomes", source, str | os.PathLike, _WANTED)
        path = as_path(source)
        text = read_text(path)
        if text.lstrip()[:1] != "{":
            return _from_table(text)
        return _from_mapping(parse(text.encode()), path.absolute().parent.name)


def read_text(path: Path) -> str:
    with unpacked(path) as stream:
        raw = read_rest(stream)
    if len(raw) > MAX_VALUE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_VALUE_BYTES >> 20} MiB")
    return raw.decode(json.detect_encoding(raw), errors="replace")


@contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error, EOFError, zlib.error) as error:
        origin = source if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
        raise ValueError(f"Cannot take outcomes from {origin}: {error}.") from error


def _from_mapping(data: Mapping[str, Any], folder: str | None = None) -> Outcomes:
    if "resolved_ids" in data:
        # A task in "error_ids" was not evaluated, so it stays unknown.
        lists = {"resolved_ids": True, "unresolved_ids": False, "empty_patch_ids": False}
        broken = set(data.get("infra_failure_ids") or ())
        entries = [
            _Entry(str(task_id), None if task_id in broken else outcome, name)
            for name, outcome in lists.items()
            for task_id in data.get(name) or ()
        ]
        return Outcomes("task", entries, is_report=True)
    if folder and isinstance(data.get("resolved"), bool) and reader_of(data) is None:
        # A flat report may be named only by its folder.
        entry = _Entry(str(data.get("instance_id") or folder), _verdict(data), "its only task")
        return Outcomes("task", [entry], is_report=True, alone=True)
    entries = [_Entry(str(name), value, f"the key {name!r}") for name, value in data.items()]
    if entries and all(isinstance(e.outcome, dict) and "resolved" in e.outcome for e in entries):
        entries = [entry._replace(outcome=_verdict(entry.outcome)) for entry in entries]
        return Outcomes(None, entries, is_report=True, alone=[e.name for e in entries] == [folder])
    return Outcomes(None, entries)


def _verdict(report: Mapping[str, Any]) -> Any:
    """A task whose tests could not start, through no fault of the patch, is unknown."""
    return None if report.get("infra_failure") else report["resolved"]


def _from_table(text: str) -> Outcomes:
    """The header is the first row, under any usual delimiter, that has the columns we need."""
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for header in rows:
            names = ["_".join(cell.lower().replace("-", " ").split()) for cell in header]
            keys = [name for name in _KEY_COLUMNS if name in names]
            outcome = next((name for name in _OUTCOME_COLUMNS if name in names), None)
            if keys and outcome:
                break
        else:
            continue
        if names.count(outcome) > 1 or names.count(keys[0]) > 1:
            raise ValueError(f"its header repeats the column {outcome!r} or {keys[0]!r}")
        task = next((name for name in keys if _KEY_COLUMNS[name] == "task"), "")
        entries = []
        for row in rows:
            cells = dict(zip(names, map(str.strip, row), strict=False))
            if name := cells.get(keys[0]):
                place = f"line {rows.line_num}"
                entries.append(_Entry(name, cells.get(outcome), place, cells.get(task)))
        return Outcomes(_KEY_COLUMNS[keys[0]], entries)
    raise ValueError(
        f"it is not a SWE-bench report, and has no header row with a column "
        f"{' or '.join(_OUTCOME_COLUMNS)} and one of {', '.join(_KEY_COLUMNS)}"
    )


def _key_of(runs: Sequence[Trajectory], entries: list[_Entry]) -> Key:
    """What bare names stand for. A task's first rollout often has the task's id as its own."""
    names = {entry.name for entry in entries}
    task_ids = {run.task_id for run in runs}
    if any(run.id in names and run.id not in task_ids for run in runs):
        return "run"
    return "task" if names & task_ids else "file"


def _names(run: Trajectory, key: Key) -> Iterable[str | None]:
    if key != "file":
        return [run.id if key == "run" else run.task_id]
    # Paths in a table may start at any folder above the file.
    paths = [_plain_path(str(path)) for path in (run.source, run.metadata.get("file")) if path]
    splits = [path.split("/") for path in paths]
    return {"/".join(parts[start:]) for parts in splits for start in range(len(parts))}


def _plain_path(path: str) -> str:
    return without_suffixes(path.replace("\\", "/")).removeprefix("./")


def assign(runs: Sequence[Trajectory], source: Outcomes) -> dict[str, bool | None]:
    """The outcome of each run that an entry names. An entry that fits several runs is an error."""
    entries = source.entries
    key = source.key or _key_of(runs, entries)
    named: dict[str | None, list[Trajectory]] = {}
    for run in runs:
        for name in _names(run, key):
            named.setdefault(name, []).append(run)
    outcomes: dict[str, bool | None] = {}
    for entry in entries:
        found = named.get(_plain_path(entry.name) if key == "file" else entry.name, [])
        if len(found) > 1:
            raise ValueError(
                f"the {key} {entry.name!r} ({entry.place}) is ambiguous: it has {len(found)} "
                f"rollouts, such as {found[0].id!r} and {found[1].id!r}. Name each by its run id "
                "or its file's path, or put each report with its own rollouts and pass their folder"
            )
        for run in found:
            if entry.task_id and run.task_id not in (None, entry.task_id):
                raise ValueError(
                    f"{entry.place} puts {entry.name!r} on task {entry.task_id!r}, "
                    f"but that run is on {run.task_id!r}"
                )
            outcome = _outcome(entry)
            if outcomes.setdefault(run.id, outcome) != outcome:
                raise ValueError(f"{entry.place} gives {entry.name!r} a second, different outcome")
    return outcomes


def _outcome(entry: _Entry) -> bool | None:
    word = str(entry.outcome).strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    whole, _, decimals = word.replace(",", ".").partition(".")
    if whole in ("0", "1") and not decimals.strip("0"):
        return whole == "1"
    raise ValueError(
        f"{entry.place} has the outcome {entry.outcome!r:.60}. "
        "Write true or false (or 1 or 0), or leave it empty if it is unknown"
    )
