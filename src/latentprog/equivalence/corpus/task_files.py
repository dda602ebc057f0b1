"""Read the TOML files of the built-in corpus: one task, its cases and its programs a file."""

import json
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentprog.equivalence.corpus.languages import LANGUAGES
from latentprog.equivalence.corpus.programs import Algorithm, CorpusTask, Program

ValueType = Literal["int", "bool", "str", "int[]", "str[]", "int[][]"]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Implementation(_Table):
    structure: str
    python: str | None = None
    javascript: str | None = None
    cpp: str | None = None
    rust: str | None = None


class _Algorithm(_Table):
    name: str
    complexity: str
    naive: bool
    implementations: list[_Implementation] = Field(min_length=1)


class _TaskFile(_Table):
    description: str
    category: str
    parameters: list[ValueType]
    returns: ValueType
    call: list[Any]
    cases: list[tuple[list[Any], Any]]
    algorithms: list[_Algorithm] = Field(min_length=1)

    @model_validator(mode="after")
    def _values_have_their_types(self) -> Self:
        rows = [(self.call, self.parameters)]
        rows += [
            ([*given, wanted], [*self.parameters, self.returns]) for given, wanted in self.cases
        ]
        for values, types in rows:
            if len(values) != len(types) or not all(map(_has_type, values, types)):
                raise ValueError(f"{values} should have the types {types}")
        return self


def read_task_files(paths: Sequence[Path]) -> tuple[list[CorpusTask], list[Program]]:
    """Read tasks in order of name, with the naive algorithm first in half of each category."""
    files: dict[str, _TaskFile] = {}
    for path in sorted(paths):
        if path.stem.strip() in files:
            raise ValueError(f"{path} is a second file for the task {path.stem.strip()!r}.")
        files[path.stem.strip()] = _read(path)
    by_category = defaultdict(list)
    for task_id, file in files.items():
        by_category[file.category.strip()].append(task_id)
    naive_first = [task_id for ids in by_category.values() for task_id in ids][::2]

    tasks, programs = [], []
    for task_id, file in files.items():
        ordered = sorted(file.algorithms, key=lambda a: a.naive, reverse=task_id in naive_first)
        algorithms = tuple(Algorithm(a.name.strip(), a.complexity, a.naive) for a in ordered)
        parameters, cases = tuple(file.parameters), tuple(file.cases)
        tasks.append(
            CorpusTask(
                task_id, file.description, file.category.strip(), algorithms, parameters, cases
            )
        )
        calls = {name: call_expression(file.call, file.parameters, name) for name in LANGUAGES}
        programs += [
            Program(task_id, algorithm.name, str(number), language, source, calls[language])
            for algorithm in ordered
            for number, implementation in enumerate(algorithm.implementations, 1)
            for language in LANGUAGES
            if (source := getattr(implementation, language)) is not None
        ]
    return tasks, programs


def call_expression(arguments: Sequence[Any], types: Sequence[str], language: str) -> str:
    """A call of `solve` with literal arguments."""
    literals = [
        ("&" if language == "rust" and kind.endswith("[]") else "") + _literal(value, language)
        for value, kind in zip(arguments, types, strict=True)
    ]
    return f"solve({', '.join(literals)})"


def _literal(value: Any, language: str, nested: bool = False) -> str:
    if isinstance(value, list):
        items = ", ".join(_literal(item, language, nested=True) for item in value)
        if language == "cpp":
            return f"{{{items}}}"
        return f"vec![{items}]" if language == "rust" and nested else f"[{items}]"
    return repr(value) if language == "python" and isinstance(value, bool) else json.dumps(value)


def _has_type(value: Any, kind: str) -> bool:
    if kind.endswith("[]"):
        return isinstance(value, list) and all(_has_type(item, kind[:-2]) for item in value)
    return type(value).__name__ == kind


def _read(path: Path) -> _TaskFile:
    try:
        return _TaskFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{path} is not a valid task file: {error}") from error
