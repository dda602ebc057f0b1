"""The patches of Codex's `apply_patch`, which find their place by content and have no numbers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from latentprog.labeling.files import EditError, SandboxFiles

_HEADER = re.compile(r"\*\*\* (Add|Delete|Update) File: (.+)")
_MOVE, _END_OF_FILE = "*** Move to: ", "*** End of File"
_AS_ASCII = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f", '"')
    | dict.fromkeys([*map(chr, range(0x2002, 0x200B)), *"\u00a0\u202f\u205f\u3000"], " ")
)
# Lines are compared ever more loosely, until some match.
_LIKENESSES: tuple[Callable[[str], str], ...] = (
    str,
    str.rstrip,
    str.strip,
    lambda line: line.strip().translate(_AS_ASCII),
)


@dataclass
class _Hunk:
    """Lines to replace, which come after the line `heading`."""

    heading: str | None = None
    old: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    context: list[tuple[int, int]] = field(default_factory=list)  # places in both `old` and `new`
    is_at_end: bool = False


def apply_codex_patch(files: SandboxFiles, patch: str) -> None:
    for action, path, lines in _sections(patch):
        if action == "Add" and all(line.startswith("+") for line in lines):
            files.write(path, "".join(f"{line[1:]}\n" for line in lines))
        elif action == "Delete" and not lines:
            files.remove(path)
        elif action == "Update" and lines:
            target = lines.pop(0).removeprefix(_MOVE) if lines[0].startswith(_MOVE) else path
            files.write(target, _updated(files.existing(path), _hunks(lines), path))
            if target != path:
                files.remove(path)
        else:
            raise EditError(f"The patch of {path} is malformed.")


def _sections(patch: str) -> list[tuple[str, str, list[str]]]:
    """What is done to each file, its path, and the lines that follow its header."""
    lines = re.split(r"\r?\n", patch.strip())
    if lines[0].startswith("<<"):  # a here-document that no shell has unwrapped
        lines = lines[1:-1]
    if [line.strip() for line in lines[:1] + lines[-1:]] != ["*** Begin Patch", "*** End Patch"]:
        raise EditError("The patch lacks its first or last line.")
    sections: list[tuple[str, str, list[str]]] = []
    for line in lines[1:-1]:
        # In an update, a line that starts with a space is context, whatever follows.
        is_updating = sections and sections[-1][0] == "Update"
        if header := _HEADER.fullmatch(line.rstrip() if is_updating else line.strip()):
            sections.append((header[1], header[2], []))
        elif sections:
            sections[-1][2].append(line)
        else:
            raise EditError("The patch does not start with a file.")
    return sections


def _hunks(lines: list[str]) -> Iterator[_Hunk]:
    hunk = None
    for line in lines:
        if line.rstrip() == "@@" or line.startswith("@@ "):
            if hunk:
                yield hunk
            hunk = _Hunk(line[3:].rstrip() or None)
        elif hunk and line.rstrip() == _END_OF_FILE:
            hunk.is_at_end = True
        elif line[:1] not in ("", " ", "-", "+"):
            raise EditError(f"The patch has the stray line {line!r:.80}.")
        elif line or not (hunk and hunk.is_at_end):
            hunk = hunk or _Hunk()
            if not line.startswith(("+", "-")):
                hunk.context.append((len(hunk.old), len(hunk.new)))
            if not line.startswith("+"):
                hunk.old.append(line[1:])
            if not line.startswith("-"):
                hunk.new.append(line[1:])
    if hunk:
        yield hunk


def _updated(text: str, hunks: Iterator[_Hunk], path: str) -> str:
    lines = re.split(r"\r?\n", re.sub(r"\r?\n\Z", "", text)) if text else []
    replacements, start = [], 0
    for hunk in hunks:
        old, new = hunk.old, hunk.new
        if hunk.heading is not None:
            if (at := _find(lines, [hunk.heading], start)) is None:
                raise EditError(f"{path} has no line {hunk.heading!r:.80}.")
            start = at + 1
        if not old:
            replacements.append((len(lines), 0, new))
            continue
        at = _find(lines, old, start, hunk.is_at_end)
        if at is None and not old[-1]:  # It stands for the file's last newline.
            old, new = old[:-1], new[:-1] if new[-1:] == [""] else new
            at = _find(lines, old, start, hunk.is_at_end)
        if at is None:
            raise EditError(f"{path} does not have the lines that the patch replaces.")
        for in_old, in_new in hunk.context:
            if in_old < len(old) and in_new < len(new):
                new[in_new] = _kept(lines[at + in_old], new[in_new], path)
        replacements.append((at, len(old), new))
        start = at + len(old)
    for at, length, new in sorted(replacements, key=lambda each: each[0])[::-1]:
        lines[at : at + length] = new
    line_end = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
    return "".join(line + line_end for line in lines)


def _kept(line: str, quoted: str, path: str) -> str:
    """A line of context. Codex now keeps the file's, but long wrote the patch's in its place."""
    if line.strip() and line.index(line.strip()) != quoted.index(quoted.strip()):
        raise EditError(f"The patch indents a line of {path} otherwise, on which releases differ.")
    return line


def _find(lines: list[str], wanted: list[str], start: int, is_at_end: bool = False) -> int | None:
    if not wanted:
        return start
    last = len(lines) - len(wanted)
    for likeness in _LIKENESSES:
        there, sought = list(map(likeness, lines)), list(map(likeness, wanted))
        for at in range(max(last, 0) if is_at_end else start, last + 1):
            if there[at : at + len(sought)] == sought:
                return at
    return None
