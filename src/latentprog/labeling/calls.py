"""Repeating a run's tool calls, whichever tools they name."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace

from latentprog.labeling.codex_patches import apply_codex_patch
from latentprog.labeling.divergence import answer_to, difference, edit_outcome, was_refused
from latentprog.labeling.editors import EDITORS, TEXT_EDITORS, Editor
from latentprog.labeling.files import EditError, SandboxFiles
from latentprog.labeling.shells import Shell
from latentprog.trajectories import Step, ToolCall

_READ_ONLY_TOOLS = re.compile(
    # SWE-agent and OpenHands
    "filemap|find_file|finish|goto|open|read|scroll_(up|down)|search(_dir|_file)?|submit"
    "|task_tracker|think|view"
    # Claude Code
    "|AskUserQuestion|BashOutput|(Enter|Exit)PlanMode|Glob|Grep|LS|(Notebook)?Read"
    "|Task(Create|Get|List|Output|Update)|Todo(Read|Write)|ToolSearch|Web(Fetch|Search)"
    # Codex
    "|grep_files|list_dir|request_user_input|update_plan|view_image|web_search"
    # Gemini CLI
    "|glob|google_web_search|grep(_search)?|list_directory|read_file|read_many_files"
    "|search_file_content|web_fetch|write_todos"
)
# SWE-agent's older editor, which works on whichever file is open.
_WINDOW_EDITORS = {"append", "create", "edit", "insert"}
_FOLDER_ARGUMENTS = ("workdir", "working_directory", "directory", "dir_path")
_PATCH_COMMAND = re.compile(
    r"""\s*(?P<cd>cd +(?P<folder>'[^']*'|"[^"$`]*"|[^\s;&|$`~]+) *&& *)?apply_?patch +"""
    r"""<<-? *(?P<quote>['"]?)(?P<end>\w+)(?P=quote) *\n(?P<patch>.*?)\n(?P=end) *"""
    r"(\n(?P<rest>.*))?",
    re.DOTALL,
)


def only_reads(call: ToolCall) -> bool:
    """Whether a call is known to leave the tree as it is."""
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    if call.name == "write_stdin":  # Without input, Codex only waits for more output.
        return not arguments.get("chars")
    if _is_keystrokes(call):
        return call.command in ("", "C-c")
    if call.inline and isinstance(call.arguments, str) and re.search(r"[;&|>\n]", call.arguments):
        return False  # On a command line, more may follow the tool.
    is_view = arguments.get("command") == "view"
    return call.command is None and (is_view or bool(_READ_ONLY_TOOLS.fullmatch(call.name)))


class Repeater:
    """Makes a run's calls again, in order."""

    def __init__(self, shell: Shell, agent: str | None) -> None:
        self._shell, self._agent = shell, agent
        self._files = SandboxFiles(shell.workspace)
        self._editor = Editor(self._files, agent == "swe-agent")

    def repeat(self, step: Step, call: ToolCall) -> str | None:
        """Repeat a call, and say how it differed from the record, if it did."""
        if self._agent == "swe-agent":
            call = _from_action(call)
        if only_reads(call) or was_refused(step, call):
            return None
        try:
            if call.command is not None and not _is_keystrokes(call):
                return self._command(step, call, call.command)
            if call.name not in EDITORS:
                return (
                    f"The tool {call.name!r} is no shell or known editor, so it was not repeated."
                )
            if _was_made(step, call):
                self._editor.edit(call, answer_to(step, call) or "")
        except EditError as error:
            return f"A call of {call.name!r} could not be repeated. {error}"
        return None

    def _command(self, step: Step, call: ToolCall, command: str) -> str | None:
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        folder = str(next(filter(None, map(arguments.get, _FOLDER_ARGUMENTS)), ""))
        # Codex makes such a patch itself. Under other agents, the shell may lack the program.
        lacks_program = re.search(r"apply_?patch: (command )?not found", step.output)
        files = self._files.within(folder)
        while not lacks_program and (found := _leading_patch(command)):
            within, patch, command = found
            if not command and not _was_made(step, call):
                return None
            apply_codex_patch(files.within(within), patch)
            if not command:
                return None
        if folder:
            command = f"cd {shlex.quote(files.absolute(''))} || exit\n{command}"
        return difference(step, call, *self._shell.run(command))


def _was_made(step: Step, call: ToolCall) -> bool:
    if (outcome := edit_outcome(step, call)) == "unclear":
        raise EditError("The run does not show whether it was made as it was written.")
    return outcome == "made"


def _leading_patch(command: str) -> tuple[str, str, str] | None:
    """If a command starts with `apply_patch`: its folder, its patch, and the commands after it."""
    if found := _PATCH_COMMAND.fullmatch(command):
        folder, rest = "".join(shlex.split(found["folder"] or "")), (found["rest"] or "").strip()
        # Only a real shell, which a longer script gets, expands an unquoted here-document.
        if rest and not found["quote"] and re.search(r"[$`\\]", found["patch"]):
            return None
        return folder, found["patch"], rest and (found["cd"] or "") + rest
    with suppress(ValueError):
        if re.match(r"\s*apply_?patch ", command) and len(words := shlex.split(command)) == 2:
            return "", words[1], ""
    return None


def _is_keystrokes(call: ToolCall) -> bool:
    """Whether OpenHands typed the command into a program that was still running."""
    return (
        isinstance(call.arguments, dict) and str(call.arguments.get("is_input")).lower() == "true"
    )


def _from_action(call: ToolCall) -> ToolCall:
    """SWE-agent's action as text is a command line, on which its tools are programs."""
    action = call.arguments
    if not (call.inline and isinstance(action, str)) or call.name in _WINDOW_EDITORS:
        return call
    if call.name not in TEXT_EDITORS:
        return call if only_reads(call) else replace(call, command=action)
    try:
        _, command, path, *options = shlex.split(action)
    except ValueError:
        return call
    given = {
        name.lstrip("-"): value for name, value in zip(options[::2], options[1::2], strict=False)
    }
    return replace(call, arguments={"command": command, "path": path} | given, inline=False)
