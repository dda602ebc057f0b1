"""Remove what would give a program's labels away: its comments and the names that it defines."""

import random
import re
import string
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from latentprog.equivalence.corpus.languages import Language, find_language
from latentprog.equivalence.corpus.names import captured, find_mentions, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

ENTRY_POINT = "solve"
NAME_LENGTH = 9
# In a call: a string, or a word that is neither a member nor a key.
_CALL_WORD = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?<![\w.])(?<!::)\w+\b(?!:[^:])""")


def anonymize(source: str, language: str, *, seed: int | str = 0) -> str:
    """Strip a program's comments, and give the names that it defines random nine-letter ones.

    The main function becomes `solve`. Library names, members and strings stay as they are.

    Args:
        source: A program that parses.
        language: "python", "javascript", "cpp" or "rust".
        seed: Programs get the same new names if, and only if, they have the same seed.
    """
    return anonymize_with_call(source, None, find_language(language), seed)[0]


def anonymize_with_call(
    source: str, call: str | None, language: Language, seed: int | str
) -> tuple[str, str | None]:
    """Anonymise a program together with an expression that calls it."""
    root = parse_strictly(source, language)
    matches = language.matches(language.names_query, root)
    entry = _entry_point([text_of(node) for node in captured(matches, "function")], call)
    code = _without_comments(source.encode(), captured(matches, "comment"))

    generator = random.Random(f"{seed}")
    aliases = {entry: ENTRY_POINT}
    edits = []
    for mention in find_mentions(code, language):
        if mention.name not in aliases:
            # `random()` is the one method whose sequence Python keeps the same across releases.
            letters = (int(generator.random() * 26) for _ in range(NAME_LENGTH))
            aliases[mention.name] = "".join(string.ascii_lowercase[index] for index in letters)
        member = f"{mention.name}: " if mention.is_shorthand else ""
        edits.append((mention.start, mention.end, (member + aliases[mention.name]).encode()))
    if call is not None:
        call = _CALL_WORD.sub(lambda word: aliases.get(word.group(), word.group()), call)
    return _apply(code, edits).decode().lstrip("\n").rstrip(), call


def parse_strictly(source: str, language: Language) -> "Node":
    """The syntax tree, or an error that names the first line that does not parse."""
    root = language.parse(source.encode())
    for node in _errors(root):
        row = node.start_point.row
        line = source.split("\n")[row].strip()
        raise ValueError(
            f"The source does not parse as {language.name} at its line {row + 1}: {line}"
        )
    return root


def _errors(node: "Node") -> Iterator["Node"]:
    broken = [child for child in node.children if child.has_error]
    for child in broken:
        # tree-sitter's C++ grammar wants a type before the braces of a default argument `= {}`.
        if not (child.is_missing and node.type == "compound_literal_expression"):
            yield from _errors(child)
    if node.has_error and not broken:
        yield node


def _entry_point(functions: list[str], call: str | None) -> str:
    """The function that the call names, else `solve`, else the last one."""
    called: list[str] = [word for word in _CALL_WORD.findall(call or "") if word in functions]
    if called:
        return called[0]
    others = [name for name in functions if name != "main"]
    return others[-1] if others and ENTRY_POINT not in others else ENTRY_POINT


def _without_comments(code: bytes, comments: list["Node"]) -> bytes:
    """Mark each comment with a byte that UTF-8 lacks, then drop marks with the space they leave."""
    edits = [
        (
            node.start_byte,
            node.start_byte + len((node.text or b"").rstrip(b"\n")),
            b"pass" if _must_leave_a_statement(node) else b"\xff",
        )
        for node in sorted(comments, key=lambda node: node.start_byte)
    ]
    marked = re.sub(rb"\xff[\xff \t]*", b"\xff", _apply(code, edits))
    lines = []
    for line in marked.split(b"\n"):
        if line.strip() != b"\xff":
            first, *others = line.split(b"\xff")
            indent = first if others and not first.strip() else b""
            parts = [part.rstrip() for part in (first, *others) if part.strip()]
            lines.append(indent + b" ".join(parts) if others else line)
    return b"\n".join(lines)


def _must_leave_a_statement(comment: "Node") -> bool:
    """Whether this is a Python docstring whose removal would leave broken syntax."""
    if comment.type != "expression_statement" or comment.parent is None:
        return False
    statements = [node for node in comment.parent.named_children if node.type != "comment"]
    before_semicolon = comment.next_sibling is not None and comment.next_sibling.type == ";"
    return before_semicolon or (comment.parent.type == "block" and comment == statements[-1])


def _apply(code: bytes, edits: Iterable[tuple[int, int, bytes]]) -> bytes:
    pieces = []
    done = 0
    for start, end, replacement in edits:
        pieces += [code[done:start], replacement]
        done = end
    return b"".join([*pieces, code[done:]])
