"""Agents' shell tools: the command in a call, and the return code in its result."""

import re
import shlex
from typing import Any

_NAMES = (
    "bash Bash container.exec exec_command execute_bash local_shell run run_shell_command shell "
    "shell_command terminal"
)
SHELLS = frozenset(_NAMES.split())
_INTERPRETER = re.compile(r"(.*/)?(ba|z|da)?sh -l?c")
_LEADING_CODE = re.compile(r"(?:Error: )?Exit code:? (-?\d+)")
_CODEX_CODE = re.compile(r"Wall time: .*\nProcess exited with code (-?\d+)\n")
_TRAILING_CODE = re.compile(
    r'(?:"metadata": ?\{"exit_code": ?(-?\d+),[^{}]*\}\}'  # Codex, until late 2025
    r"|\[Command finished with exit code (-?\d+)\])\s*$"  # OpenHands
)
_FOOTER_LENGTH = 200


def command_of(arguments: dict[str, Any]) -> str | None:
    """A shell tool's command as one script, whether it came as text or as a list of words."""
    command = arguments.get("command", arguments.get("cmd"))
    if isinstance(command, str):
        return command
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        is_script = len(command) == 3 and _INTERPRETER.fullmatch(" ".join(command[:2]))
        return command[2] if is_script else shlex.join(command)
    commands = arguments.get("commands")
    return "\n".join(commands) if isinstance(commands, list) else None


def returncode_in(output: str, tool: str) -> int | None:
    """The return code that a harness wrote around a command's output."""
    if tool == "run_shell_command":
        return _gemini_returncode(output)
    if found := _LEADING_CODE.match(output):
        return int(found[1])
    if tool == "exec_command":
        found = _CODEX_CODE.search(output, 0, output.find("\nOutput:") + 1)
        return int(found[1]) if found else None
    found = _TRAILING_CODE.search(output[-_FOOTER_LENGTH:])
    return int(found[1] or found[2]) if found else None


def _gemini_returncode(output: str) -> int | None:
    """Gemini CLI names a code only if it is not 0, and once wrote "(none)" for what was absent."""
    rest, finished, _ = output[-_FOOTER_LENGTH:].rpartition("\nProcess Group PGID: ")
    for line in reversed(rest.rsplit("\n", 3)) if finished else ():
        name, _, value = line.partition(": ")
        if name == "Exit Code":
            return int(value) if value.isdecimal() else None
        if name == "Signal" and value != "(none)":
            return None
        if name not in ("Signal", "Background PIDs"):
            return 0
    return None
