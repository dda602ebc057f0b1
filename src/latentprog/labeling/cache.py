"""Finished work, kept as one small file an entry, so that a kill loses only what was under way."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from latentprog._files import PathLike, StoredFormat, as_path, write_text
from latentprog.labeling.tasks import Task

Entry = TypeVar("Entry")

FORMAT = StoredFormat("latentprog.labeling-cache", 1)
RULES = 2
"""Raise this whenever the same tree could get another label, so that no old entry is used."""


class Cache(Generic[Entry]):
    """Entries of one type by key. Threads and processes may share a folder."""

    def __init__(self, folder: PathLike, kind: str, entry_type: type[Entry]) -> None:
        self._folder = as_path(folder) / kind
        self._folder.mkdir(parents=True, exist_ok=True)
        self._adapter = TypeAdapter(entry_type)

    def get(self, key: str) -> Entry | None:
        path = self._path(key)
        try:
            stored = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):  # A damaged entry is simply made again.
            return None
        FORMAT.check(stored, path)
        return self._adapter.validate_python(stored["entry"])

    def put(self, key: str, entry: Entry) -> None:
        stored = {**FORMAT.tag, "entry": self._adapter.dump_python(entry)}
        write_text(self._path(key), json.dumps(stored))

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.json"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def task_key(task: Task, source: str, runs_on: object) -> str:
    """A digest of all that a result depends on, other than the version itself."""
    settings = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    return key_of(settings | {"source": source, "id": None, "prompt": None}, runs_on, RULES)
