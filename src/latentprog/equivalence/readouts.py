"""The prompt of a program, and the characters whose tokens each readout averages."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentprog.equivalence.corpus.anonymizing import ENTRY_POINT
from latentprog.equivalence.corpus.languages import LANGUAGES, RUST, Language
from latentprog.equivalence.corpus.names import captured
from latentprog.equivalence.corpus.programs import Program

if TYPE_CHECKING:
    from tree_sitter import Node

READOUTS = ("mean", "code_end", "return_end", "query")
DEFAULT_TEMPLATE = "{source}\n\n{call} {comment} =>"

_BRANCHING = {"block", "expression_statement", "if_expression", "else_clause", "match_expression"}
_BRANCHING |= {"match_block", "match_arm", "unsafe_block"}
_WITHOUT_VALUE = {"while_expression", "for_expression", "let_declaration"}


@dataclass(frozen=True)
class Prompt:
    """What the model reads for one program.

    Attributes:
        text: The filled template.
        spans: For each readout, the start and end of its characters in `text`.
    """

    text: str
    spans: dict[str, tuple[int, int]]


def build_prompt(program: Program, template: str = DEFAULT_TEMPLATE) -> Prompt:
    """Fill `template`'s `{source}`, `{call}` and `{comment}`, and find the readouts in it.

    `mean` covers the source and `code_end` its last character. `return_end` is the last character
    of the last returned expression, or of the source if it returns none. `query` is the prompt's
    last character.
    """
    language = LANGUAGES[program.language]
    fields = {"call": program.call or f"{ENTRY_POINT}(...)", "comment": language.comment_marker}
    try:
        before, after = (part.format(**fields) for part in template.split("{source}"))
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError(
            "A template holds {source} once, and may hold {call} and {comment}; write other "
            f"braces twice. Got {template!r}."
        ) from error
    text = before + program.source + after
    start, end = len(before), len(before) + len(program.source)
    returned = start + _return_end(program.source, language)
    last_characters = [(stop - 1, stop) for stop in (end, returned, len(text))]
    return Prompt(text, dict(zip(READOUTS, [(start, end), *last_characters], strict=True)))


def _return_end(source: str, language: Language) -> int:
    code = source.encode()
    values = captured(language.matches(language.returns_query, language.parse(code)), "value")
    tails = [_tail(value) for value in values] if language is RUST else values
    ends = [node.end_byte for node in tails if node and "comment" not in node.type]
    return len(code[: max(ends, default=len(code))].decode())


def _tail(node: "Node") -> "Node | None":
    """The last expression that gives a Rust block its value, even in `if`, `match` or `loop`."""
    while node.type in _BRANCHING:
        parts = [child for child in node.named_children if "comment" not in child.type]
        if not parts or node.children[-1].type == ";":
            return None
        node = parts[-1]
    if node.type == "loop_expression":
        values = captured(RUST.matches("(break_expression (_expression) @value)", node), "value")
        return max(values, key=lambda value: value.end_byte, default=None)
    return None if node.type in _WITHOUT_VALUE or node.type.endswith("_item") else node
