"""The library's own format: JSON Lines with a header, then one run a line."""

import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from latentprog._files import StoredFormat, atomic_path
from latentprog._progress import delayed_bar
from latentprog.trajectories.json_files import Record, parse
from latentprog.trajectories.messages import Message
from latentprog.trajectories.tokens import RecordedTokens
from latentprog.trajectories.trajectory import Trajectory
from latentprog.trajectories.versions import ProgramVersion

FORMAT = StoredFormat("latentprog-runs", 1)


@with_config(ConfigDict(extra="forbid"))
@dataclass(kw_only=True)
class _Row:
    """One line: the arguments of `Trajectory`, less those that are at their default."""

    id: str
    task_id: str | None = None
    n_steps: int
    exit_status: str | None = None
    model: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, list[Literal[0, 1] | None]] = field(default_factory=dict)
    quantities: dict[str, list[float | None]] = field(default_factory=dict)
    versions: tuple[ProgramVersion, ...] = ()
    submission: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    messages: tuple[Message, ...] = ()
    tokens: RecordedTokens | None = None


_ROW = TypeAdapter(_Row)


def is_header(value: Any) -> bool:
    return isinstance(value, dict) and value.get("format") == FORMAT.name


def rows(records: Iterable[Record], path: Path) -> Iterator[Record]:
    """The lines that are runs. Files joined with `cat` have several headers."""
    promised = found = 0
    for record in records:
        if is_header(record.value):
            FORMAT.check(record.value, path)
            if not str(count := record.value.get("runs")).isdecimal():
                raise ValueError(f"its header's count of runs is {count!r}, not a whole number")
            promised += int(count)
        else:
            found += 1
            yield record
    if found != promised:
        raise ValueError(
            f"it is truncated or was edited: its header counts {promised} runs, but it has {found}"
        )


def to_trajectory(row: Any) -> Trajectory:
    return Trajectory(**vars(_validated(row)))


def _validated(row: Any) -> _Row:
    try:
        return _ROW.validate_python(row)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def write(runs: Sequence[Trajectory], path: Path, *, packed: bool, progress: bool = True) -> None:
    """Write runs atomically. Equal runs give equal bytes."""
    with (
        atomic_path(path) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) if packed else nullcontext(file) as stream,
        delayed_bar("Saving", "runs", progress, runs) as bar,
    ):
        stream.write(_line(FORMAT.tag | {"runs": len(runs)}))
        for run in bar:
            stream.write(_run_line(run))


def _run_line(run: Trajectory) -> bytes:
    contents, given = run.contents, run._given()
    row = _Row(
        id=run.id,
        task_id=run.task_id,
        n_steps=run.n_steps,
        exit_status=run.exit_status,
        model=run.model,
        metadata=run.metadata,
        labels={
            name: [None if value != value else 1 if value else 0 for value in values.tolist()]
            for name, values in given["labels"].items()
        },
        quantities={
            name: [None if value != value else value for value in values.tolist()]
            for name, values in given["quantities"].items()
        },
        versions=contents.versions,
        submission=contents.submission,
        tools=contents.tools,
        messages=contents.messages,
        tokens=contents.tokens,
    )
    try:
        line = _line(_ROW.dump_python(row, exclude_defaults=True, warnings=False))
        _validated(parse(line))  # never write what would not load
    except (TypeError, ValueError) as error:
        raise ValueError(f"Run {run.id!r} cannot be saved: {error}") from error
    return line


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=_from_numpy).encode() + b"\n"


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{value!r} is not a JSON value.")
