"""One program of a corpus, and the task that it solves."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ProgramKey(NamedTuple):
    """The four labels that tell a program from every other of its corpus."""

    task: str
    algorithm: str
    implementation: str
    language: str

    def __str__(self) -> str:
        return " / ".join(self)


@dataclass(frozen=True)
class Program:
    """A program's labels, its source, and an expression that calls it, if it has one."""

    task: str
    algorithm: str
    implementation: str
    language: str
    source: str = field(repr=False)
    call: str | None = field(default=None, repr=False)

    @property
    def key(self) -> ProgramKey:
        """The four labels."""
        return ProgramKey(self.task, self.algorithm, self.implementation, self.language)


@dataclass(frozen=True)
class Algorithm:
    """One way to solve a task. `naive` marks the more obvious of the task's two."""

    name: str
    complexity: str
    naive: bool


@dataclass(frozen=True)
class CorpusTask:
    """A task's contract and algorithms. Each case is (arguments, expected result)."""

    id: str
    description: str
    category: str
    algorithms: tuple[Algorithm, ...]
    parameters: tuple[str, ...] = field(repr=False)
    cases: tuple[tuple[list[Any], Any], ...] = field(repr=False)
