"""Well-formedness, decided by parsers. Nothing here runs the code."""

import ast
import importlib
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from latentprog._extras import needs_extra
from latentprog.labeling.patches import Change, read_files
from latentprog.labeling.workspace import STATE, Workspace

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

OTHER_SOURCE = frozenset({".sh", ".bash", ".sql", ".html", ".css", ".scss", ".cmake", ".proto"})

# In a larger tree, only the files that the tests' output names are parsed at e0.
MOST_FILES_PARSED = 200
_SYNTAX_ERROR = re.compile(r"(Syntax|Indentation|Tab)Error|syntax error|error: (expected|unclosed)")

_warnings_lock = threading.Lock()  # The warning filters are shared between threads.

Parser = Callable[[bytes, str], bool]


def is_source(path: str) -> bool:
    """Whether a file is program text, rather than prose or data."""
    suffix = _suffix(path)
    return suffix in PYTHON or suffix in GRAMMARS or suffix in UNPARSED_SOURCE | OTHER_SOURCE


def well_formed(
    changes: Iterable[Change],
    broken: Mapping[str, bool | None] | None = None,
    accepts: Parser | None = None,
) -> bool | None:
    """Whether every file that changed parses, and those that were `broken_at_e0` are mended.

    Any other file that was already rejected at e0 may be a template, a fixture or in a dialect that
    the parser lacks. So an edit that leaves it rejected leaves the verdict unknown.
    """
    verdicts, accepts = dict(broken or {}), accepts or parses
    for change in changes:
        at_e0, suffix = verdicts.pop(change.path, None), _suffix(change.path)
        if change.after is None or change.after.is_link:
            continue
        if suffix in UNPARSED_SOURCE:
            verdicts[change.path] = None
        elif not accepts(change.after.content, suffix):
            did_parse = change.before is None or accepts(change.before.content, suffix)
            verdicts[change.path] = False if did_parse else at_e0
    return False if False in verdicts.values() else None if verdicts else True


def broken_at_e0(workspace: Workspace, output: str) -> dict[str, bool | None]:
    """The program's files that do not parse: False if the tests trip on them, None if they may."""
    paths = [
        path
        for path in workspace.search("^")
        if (path.endswith(".py") or _suffix(path) in GRAMMARS)
        and not workspace.task.is_test_file(path)
    ]
    words = set(re.findall(r"[\w.-]+", output)) if _SYNTAX_ERROR.search(output) else set()
    named = {path for path in paths if PurePosixPath(path).name in words}
    python = [path for path in paths if path.endswith(".py") and len(paths) <= MOST_FILES_PARSED]
    broken: dict[str, bool | None] = {}
    accepts = parser_for(workspace)
    for path, file in read_files(workspace, sorted({*named, *python})).items():
        if file.is_link or accepts(file.content, _suffix(path)):
            continue
        stem = re.escape(PurePosixPath(path).stem)
        if path in named:
            broken[path] = False
        elif workspace.search(rf"\b(import|from)\b.*\b{stem}\b|[\"']{stem}\.py"):
            broken[path] = False if words else None
    return broken


def parser_for(workspace: Workspace) -> Parser:
    """`parses`, with a second opinion from the task's own Python, which may be newer than ours."""

    def accepts(source: bytes, suffix: str) -> bool:
        if parses(source, suffix):
            return True
        if suffix not in PYTHON:
            return False
        workspace.script(f"cat > {STATE}/source", source)
        code = f"compile(open('{STATE}/source', 'rb').read(), 'source', 'exec')"
        return workspace.run(f'python -IS -c "{code}"', seconds=60, state=True).returncode == 0

    return accepts


def parses(source: bytes, suffix: str) -> bool:
    """Whether the parser for this file suffix, if there is one, accepts the source."""
    if suffix in PYTHON:
        return _compiled(source) is not None
    if suffix not in GRAMMARS:
        return True
    package, function = GRAMMARS[suffix]
    with needs_extra("agents"):
        import tree_sitter

        grammar = getattr(importlib.import_module(package), function)()
    return not tree_sitter.Parser(tree_sitter.Language(grammar)).parse(source).root_node.has_error


def python_tree(source: bytes) -> ast.Module | None:
    """The syntax tree of a Python file, or None if it has none."""
    tree: ast.Module | None = _compiled(source, ast.PyCF_ONLY_AST)
    return tree


def _compiled(source: bytes, flags: int = 0) -> Any:
    """`compile` also finds what `ast.parse` lets through, such as `return` outside a function."""
    with _warnings_lock, warnings.catch_warnings(action="ignore"):
        try:
            return compile(source, "<version>", "exec", flags, dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()
