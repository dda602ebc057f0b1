"""Well-formedness, decided by parsers. Nothing here runs the code."""

import importlib
import threading
import warnings
from collections.abc import Iterable
from pathlib import PurePosixPath

from latentprog._extras import needs_extra
from latentprog.labeling.patches import Change

PYTHON = (".py", ".pyi")

GRAMMARS = {
    suffix: (f"tree_sitter_{package}", function)
    for package, function, suffixes in (
        ("javascript", "language", ".js .jsx .mjs .cjs"),
        ("typescript", "language_typescript", ".ts .mts .cts"),
        ("typescript", "language_tsx", ".tsx"),
        ("go", "language", ".go"),
        ("cpp", "language", ".cpp .cc .cxx .hpp .hh .hxx .h"),
        ("rust", "language", ".rs"),
    )
    for suffix in suffixes.split()
}

UNPARSED_SOURCE = frozenset(
    {".c", ".cs", ".cu", ".dart", ".ex", ".f90", ".hs", ".java", ".jl", ".kt", ".lua", ".m"}
    | {".ml", ".php", ".pl", ".pxd", ".pyx", ".r", ".rb", ".scala", ".swift", ".vue", ".zig"}
)
"""Program text that we have no parser for. An edit to it leaves well-formedness unknown."""

_warnings_lock = threading.Lock()  # The warning filters are shared between threads.


def well_formed(changes: Iterable[Change]) -> bool | None:
    """Whether every file that changed parses.

    A file that was already rejected at e0 is no evidence: it may be a template, a fixture or in a
    dialect that the parser lacks.
    """
    verdict: bool | None = True
    for change in changes:
        if change.after is None or change.after.is_link:
            continue
        suffix = PurePosixPath(change.path).suffix.lower()
        if suffix in UNPARSED_SOURCE:
            verdict = None
        elif not parses(change.after.content, suffix) and (
            change.before is None or parses(change.before.content, suffix)
        ):
            return False
    return verdict


def parses(source: bytes, suffix: str) -> bool:
    """Whether the parser for this file suffix, if there is one, accepts the source."""
    if suffix in PYTHON:
        return _compiles(source)
    if suffix not in GRAMMARS:
        return True
    package, function = GRAMMARS[suffix]
    with needs_extra("agents"):
        import tree_sitter

        grammar = getattr(importlib.import_module(package), function)()
    return not tree_sitter.Parser(tree_sitter.Language(grammar)).parse(source).root_node.has_error


def _compiles(source: bytes) -> bool:
    """`compile` also finds what `ast.parse` lets through, such as `return` outside a function."""
    with _warnings_lock, warnings.catch_warnings(action="ignore"):
        try:
            compile(source, "<version>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    return True
