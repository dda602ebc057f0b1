"""What a run recorded of a call, and whether a command that is run again went that way."""

import re
from typing import Literal

from latentprog.trajectories import Step, ToolCall

# Agents cut outputs that are longer than about this, so the record may lack any part of one.
LONGEST_WHOLE_OUTPUT = 2000

_STATED_CODE = re.compile(r"(?i)(?:exit|return)[ _]?code\W{1,4}?(-?\d+)")
_TROUBLES = (
    "No such file or directory",
    "command not found",
    "Permission denied",
    "Read-only file system",
    "Could not resolve",
    "No module named",
    "Traceback (most recent call last)",
    "patch does not apply",
    "FAILED at",
)
_READERS = re.compile(
    r"\s*(xargs +)?([ef]?grep|rg|ls|cat|head|tail|wc|sort|diff|cmp|which|test|\[|cd|echo|true|false"
    r"|git (diff|grep)|find(?!.* -(exec|delete)))(\s|$)"
)
# What harnesses answer in place of a call that they did not make.
_REFUSAL = re.compile(
    r"\s*(<tool_use_error>(InputValidationError|Blocked|Sibling tool call|Error: No such tool)"
    r"|The user doesn't want to |Permission to use \w+ .*has been denied"
    r"|Claude requested permission|This command requires approval|\[Operation Cancelled\]"
    r"|(exec command|patch) rejected|failed to parse function arguments"
    r"|(ERROR: )?Cannot execute multiple commands at once)",
    re.DOTALL,
)
# Of these two, the first in an editor's answer decides. What follows may be the file's own text.
_EDIT_OUTCOME = re.compile(
    r"(?i)(?P<made>\bsuccess|(has been|is) (edited|updated|created)|file created|^--- |^@@ )"
    r"|(?P<failed>error\b(?!\.\w)|\bfailed|\binvalid\b|no replacement|no edit history"
    r"|no changes to|does not exist|not found|already exists|is required for|not an absolute path"
    r"|is a directory|ran into|has not been read|has been modified since|matches of the string"
    r"|unrecognized|\bdenied|\brejected)",
    re.MULTILINE,
)
_PREAMBLE = re.compile(r"(?i)\A(\s*(observation|execution (output|result) of \[\w+\]):)*\s*")
_ANSWER_HEAD = 1000


def answer_to(step: Step, call: ToolCall) -> str | None:
    """What a call returned, or None if the step's observations do not tell its calls apart."""
    if answers := [m.content for m in step.observations if call.id and m.tool_call_id == call.id]:
        return "\n".join(answers)
    return step.output if len(step.tool_calls) == 1 else None


def was_refused(step: Step, call: ToolCall) -> bool:
    """Whether the harness or the user kept a call from being made."""
    return bool(_REFUSAL.match(answer_to(step, call) or ""))


def edit_outcome(step: Step, call: ToolCall) -> Literal["made", "failed", "unclear"]:
    """What the run says of an edit. One of which it says nothing was made."""
    answer = answer_to(step, call)
    if answer is None:
        said = {found.lastgroup for found in _EDIT_OUTCOME.finditer(step.output)}
        return "unclear" if "failed" in said else "made"
    # Without its paths, which may be named like an error.
    head = re.sub(r"[\w.-]*/[\w./-]*", "", _PREAMBLE.sub("", answer[:_ANSWER_HEAD]))
    found = _EDIT_OUTCOME.search(head)
    opens_with_failure = found and found["failed"] and "\n" not in head[: found.start()]
    if call.returncode or call.is_error or opens_with_failure:
        return "failed"
    is_altered = re.search("[Uu]ser modified (your|the)", head)
    return "unclear" if is_altered or (found and found["failed"]) else "made"


def difference(step: Step, call: ToolCall, returned: int, output: str) -> str | None:
    """How a repeated command differs from its record, if it does."""
    answer = answer_to(step, call)
    recorded, is_own = answer or step.output, answer is not None
    expected = call.returncode
    if expected is None and is_own:
        stated = _STATED_CODE.findall(recorded)
        if len(stated) == len(_STATED_CODE.findall(output)) + 1 and len(set(stated)) == 1:
            expected = int(stated[0])
    if expected is not None:
        # Python reports a signal n as -n, and a shell as 128 + n. -1 stands for a timeout.
        expected = 128 - expected if expected < -1 else expected
        if returned != expected:
            return f"A command returned {returned}, not {expected}."
        if not step.observations:
            return None
    # A command in the middle of a script can fail without changing what the script returns.
    for trouble in _TROUBLES:
        if trouble in output and trouble not in recorded and len(output) < LONGEST_WHOLE_OUTPUT:
            return f"A command printed {trouble!r}, which the run did not record."
        if trouble in recorded and trouble not in output and is_own:
            return f"A command did not print {trouble!r}, which the run recorded."
    if expected is None and returned and not _failed_alike(str(call.command), output, recorded):
        return f"A command returned {returned}, and the run shows no such failure."
    return None


def _failed_alike(command: str, output: str, recorded: str) -> bool:
    """Whether a failure is in the record too, or cannot have mattered."""
    if lines := [letters for line in output.splitlines() if (letters := _letters(line))]:
        return lines[-1] in _letters(recorded)
    bare = re.sub(r"'[^']*'|\"[^\"]*\"|\d?>\s*(/dev/null|&\d)", "", command)
    return ">" not in bare and all(map(_READERS.match, re.split(r"[;&|\n]+", bare.strip())))


def _letters(text: str) -> str:
    """What stays of a text when times, addresses, padding and quoting change."""
    return re.sub(r"0x\w+|[^A-Za-z]", "", text)
