"""The diffs that agents store: after each step, and as their submission."""

import re
from collections.abc import Iterable
from typing import Any

from latentprog.trajectories.formats._parts import text_of
from latentprog.trajectories.versions import E0_STEP, ProgramVersion

_CONTEXT_LINES = 3  # git's default
_FIRST_HEADER = re.compile(r"^(?:diff --git .*|--- .*(?=\n\+\+\+ ))", re.MULTILINE)


def submitted_diff(text: Any) -> str | None:
    """A submission as git wrote it, or None if it holds no diff.

    An empty one says nothing about the work tree: the agent may not have been asked for a diff.
    """
    header = _FIRST_HEADER.search(text) if isinstance(text, str) else None
    if header is None:
        return None
    diff = text[header.start() :]
    # A terminal ends every line in CRLF, even git's own.
    return unstripped(diff.replace("\r\n", "\n") if header[0].endswith("\r") else diff)


def unstripped(diff: str) -> str:
    """Put back the last newline and blank context lines, which agents strip and git needs."""
    diff = diff.removesuffix("\n") + "\n"
    header, *lines = diff.rpartition("\ndiff --git ")[2].rpartition("\n@@ ")[2].split("\n")
    hunk = re.match(r"-\d+,(\d+) ", header)
    missing = int(hunk[1]) - sum(line.startswith((" ", "-")) for line in lines) if hunk else 0
    return diff + " \n" * min(missing, _CONTEXT_LINES)


def versions_from_diffs(diffs: Iterable[str | None]) -> list[ProgramVersion]:
    """e0 and a version at each change of the cumulative diff. None means that a step has none."""
    versions: list[ProgramVersion] = []
    for step, diff in enumerate(diffs):
        if diff is not None:
            versions = versions or [ProgramVersion(E0_STEP, "")]
            if diff != versions[-1].patch:
                versions.append(ProgramVersion(step, text_of(diff)))
    return versions
