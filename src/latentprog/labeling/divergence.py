"""Whether a command that is run again went as the run recorded."""

import re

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


def difference(step: Step, call: ToolCall, returned: int, output: str) -> str | None:
    """How a repeated command differs from its record, if it does."""
    answers = [m.content for m in step.observations if call.id and m.tool_call_id == call.id]
    recorded = "\n".join(answers) or step.output
    is_own = bool(answers) or len(step.tool_calls) == 1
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
