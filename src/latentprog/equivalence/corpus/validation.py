"""Find the shortcuts by which a corpus could signal equivalence without any algorithm."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from latentprog.equivalence.corpus.anonymizing import ENTRY_POINT
from latentprog.equivalence.corpus.languages import LANGUAGES
from latentprog.equivalence.corpus.names import captured, find_mentions, text_of
from latentprog.equivalence.corpus.programs import Program, ProgramKey

_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
_COMMON_WORDS = {"and", "the", "for", "with", "from", ENTRY_POINT}
_CALL_VALUE = re.compile(r"""["']((?:\\.|[^"'\\])*)["']|(-?\b\d+|\b[Tt]rue|\b[Ff]alse)""")
_STRINGS = {"python": "(string_content)", "javascript": "(string_fragment)"}


@dataclass(frozen=True)
class Finding:
    """One shortcut, and the programs that have it."""

    kind: Literal["shared name", "label leak", "comment", "unequal calls", "copy"]
    detail: str
    programs: tuple[ProgramKey, ...]

    def __str__(self) -> str:
        others = f" and {len(self.programs) - 1} more" if len(self.programs) > 1 else ""
        return f"{self.kind}: {self.detail} ({self.programs[0]}{others})"

    def __repr__(self) -> str:
        return f"Finding({self})"


def find_leaks(programs: Iterable[Program]) -> list[Finding]:
    """Every finding, with those of single programs first."""
    findings: list[Finding] = []
    by_name: dict[str, list[ProgramKey]] = defaultdict(list)
    by_shape: dict[tuple[str, ...], list[ProgramKey]] = defaultdict(list)
    by_task: dict[str, list[Program]] = defaultdict(list)
    for program in programs:
        mentions = find_mentions(program.source.encode(), LANGUAGES[program.language])
        names = list(dict.fromkeys(m.name for m in mentions if m.name != ENTRY_POINT))
        findings += _own_leaks(program, names)
        for name in names:
            by_name[name].append(program.key)
        numbered = {name: f"<{number}>" for number, name in enumerate(names)}
        tokens = (numbered.get(token, token) for token in re.findall(r"\w+|\S", program.source))
        by_shape[(program.language, *tokens)].append(program.key)
        by_task[program.task].append(program)

    for name, keys in by_name.items():
        if len(keys) > 1:
            findings.append(Finding("shared name", repr(name), tuple(keys)))
    for keys in by_shape.values():
        if len(keys) > 1:
            findings.append(Finding("copy", "the same tokens, apart from names", tuple(keys)))
    for members in by_task.values():
        calls = {_call_values(program.call): program.call for program in members}
        if len(calls) > 1:
            detail = " against ".join(map(str, calls.values()))
            findings.append(Finding("unequal calls", detail, tuple(p.key for p in members)))
    return findings


def _own_leaks(program: Program, names: list[str]) -> Iterator[Finding]:
    """Comments, and words of the labels in text that the author chose: library names are code."""
    language = LANGUAGES[program.language]
    root = language.parse(program.source.encode())
    comments = captured(language.matches(language.names_query, root), "comment")
    if comments:
        yield Finding("comment", text_of(comments[0]).strip(), (program.key,))
    query = f"{_STRINGS.get(language.name, '(string_content)')} @text"
    strings = captured(language.matches(query, root), "text")
    chosen = " ".join([*names, *map(text_of, comments + strings)])
    for word in sorted(_words(f"{program.task} {program.algorithm}") & _words(chosen)):
        yield Finding("label leak", repr(word), (program.key,))


def _words(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)} - _COMMON_WORDS


def _call_values(call: str | None) -> tuple[str, ...] | None:
    """A call's literal values, which do not depend on its language."""
    if call is None:
        return None
    return tuple(text or atom.lower() for text, atom in _CALL_VALUE.findall(call))
