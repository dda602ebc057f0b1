"""Find every mention of a name that a program defines, and none of a library name or a member."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentprog.equivalence.corpus.languages import CPP, PYTHON, RUST, Captures, Language

if TYPE_CHECKING:
    from tree_sitter import Node

_IDENTIFIERS = {
    "identifier",
    "type_identifier",
    "statement_identifier",
    "shorthand_property_identifier_pattern",
    "shorthand_field_identifier",
}
# Parts of a pattern that define nothing: defaults, types, guards, indices and paths.
_SKIPPED_FIELDS = {"type", "right", "size", "key", "parameters", "condition"}
_SKIPPED_NODES = {
    "attribute",
    "subscript",
    "member_expression",
    "subscript_expression",
    "qualified_identifier",
    "scoped_identifier",
    "range_pattern",
    "trailing_return_type",
}
_MEMBER_SCOPES = {"class_definition", "field_declaration_list", "declaration_list"}
_NEVER_RENAMED = {"_", "main", "__all__"}

# In Rust's format strings, `{x}` and `{:width$}` are code. `{{` is an escaped brace.
_FORMAT_FIELD = re.compile(rb"\{\{|\{[^{}]*\}")
_FORMAT_NAME = re.compile(rb"(?<=\{)[^\W\d]\w*|[^\W\d]\w*(?=\$)")
_FORMAT_MACRO = re.compile(r"format|e?print(ln)?|write(ln)?|panic|unreachable|(debug_)?assert\w*")


@dataclass(frozen=True, order=True)
class Mention:
    """One occurrence of a name, in byte offsets."""

    start: int
    end: int
    name: str
    is_shorthand: bool = False


def text_of(node: "Node") -> str:
    return (node.text or b"").decode()


def captured(matches: list[Captures], capture: str) -> list["Node"]:
    return [node for match in matches for node in match.get(capture, [])]


def find_mentions(source: bytes, language: Language) -> list[Mention]:
    """The mentions of the program's own names, in order."""
    root, format_names = _open_macros(source) if language is RUST else (language.parse(source), [])
    matches = language.matches(language.names_query, root)
    kept = {node.start_byte for node in captured(matches, "keep")}
    visible: dict[str, list[range]] = defaultdict(list)
    for match in matches:
        for node, scope in _definitions(match, language, root):
            if scope.type in _MEMBER_SCOPES:
                # A C++ constructor is defined among the members, yet follows its class's name.
                kept.update([] if language is CPP else [node.start_byte])
                continue
            start = match["after"][0].end_byte if "after" in match else scope.start_byte
            if language is CPP and scope != root:
                start = node.start_byte
            visible[text_of(node)] += [range(start, scope.end_byte), range(*node.byte_range)]

    fixed = _NEVER_RENAMED | (_names_in_macros(root) if language is CPP else set())
    shorthands = {node.start_byte for node in captured(matches, "shorthand")}
    uses = [
        Mention(*node.byte_range, text_of(node), node.start_byte in shorthands)
        for node in captured(matches, "use")
        if node.start_byte not in kept
    ]
    mentions = {
        use for use in uses + format_names if any(use.start in span for span in visible[use.name])
    }
    if language is PYTHON:
        mentions.update(_own_keywords(root))
    return sorted(mention for mention in mentions if mention.name not in fixed)


def _definitions(
    match: Captures, language: Language, root: "Node"
) -> Iterator[tuple["Node", "Node"]]:
    """Each identifier that a match defines, with its scope."""
    for kind in ("name", "item", "global"):
        for pattern in match.get(kind, []):
            scope = root if kind == "global" else pattern.parent
            if kind == "item" and scope:
                scope = scope.parent
            while scope and scope.type not in language.scopes:
                scope = scope.parent
            for node in _identifiers(pattern):
                # A capitalised name in a Rust pattern is a variant or a constant, such as None.
                if not (language is RUST and kind == "name" and text_of(node)[0].isupper()):
                    yield node, match["scope"][0] if "scope" in match else scope or root


def _identifiers(pattern: "Node") -> Iterator["Node"]:
    if pattern.type in _IDENTIFIERS:
        yield pattern
    elif pattern.type not in _SKIPPED_NODES:
        for index, child in enumerate(pattern.children):
            field = pattern.field_name_for_child(index)
            is_default = field == "value" and pattern.type != "pair_pattern"
            if field not in _SKIPPED_FIELDS and not is_default:
                yield from _identifiers(child)


def _own_keywords(root: "Node") -> Iterator[Mention]:
    """Python's keyword arguments that name a parameter of one of the program's own functions."""
    definitions = """
    (function_definition name: (_) @callee parameters: (_) @parameters)
    (assignment left: (identifier) @callee right: (lambda parameters: (_) @parameters))
    (class_definition name: (_) @callee body: (block (function_definition
      name: (_) @method parameters: (_) @parameters (#eq? @method "__init__"))))
    """
    calls = """
    (call function: [(identifier) @callee (attribute attribute: (_) @callee)]
      arguments: (argument_list (keyword_argument name: (_) @keyword)))
    """
    parameters = {
        (text_of(match["callee"][0]), text_of(parameter))
        for match in PYTHON.matches(definitions, root)
        for parameter in _identifiers(match["parameters"][0])
    }
    for match in PYTHON.matches(calls, root):
        keyword = match["keyword"][0]
        if (text_of(match["callee"][0]), text_of(keyword)) in parameters:
            yield Mention(*keyword.byte_range, text_of(keyword))


def _names_in_macros(root: "Node") -> set[str]:
    """The words in C++ `#define` bodies, which have no syntax tree and so cannot be renamed."""
    bodies = captured(CPP.matches("(preproc_arg) @body", root), "body")
    return {word for body in bodies for word in re.findall(r"\w+", text_of(body))}


def _open_macros(source: bytes) -> tuple["Node", list[Mention]]:
    """Parse Rust with macro names blanked out, and list the names in its format strings.

    A macro's arguments are bare tokens, but `[0; n]` and `("{}", n)` parse as expressions.
    """
    opened = bytearray(source)
    format_names = []
    query = '(macro_invocation macro: (_) @name "!" @bang (token_tree) @arguments)'
    while macros := RUST.matches(query, root := RUST.parse(bytes(opened))):
        for macro in macros:
            start, end = macro["name"][0].start_byte, macro["bang"][0].end_byte
            opened[start:end] = b" " * (end - start)
            if _FORMAT_MACRO.fullmatch(text_of(macro["name"][0])):
                format_names += _format_names(macro["arguments"][0], source)
    return root, format_names


def _format_names(arguments: "Node", source: bytes) -> list[Mention]:
    templates = [child for child in arguments.children if child.type.endswith("string_literal")]
    return [
        Mention(*name.span(), name.group().decode())
        for template in templates[:1]
        for field in _FORMAT_FIELD.finditer(source, *template.byte_range)
        for name in _FORMAT_NAME.finditer(source, *field.span())
    ]
