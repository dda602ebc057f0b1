"""Agents' editor tools, made again on a sandbox's files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from latentprog.labeling.codex_patches import apply_codex_patch
from latentprog.labeling.files import EditError, SandboxFiles
from latentprog.trajectories import ToolCall

# Anthropic's text editor, of which SWE-agent, OpenHands and Inspect each have their own.
TEXT_EDITORS = {
    "edit",
    "str_replace_editor",
    "str_replace_based_edit_tool",
    "file_editor",
    "text_editor",
}
_WRITERS = {"Write", "write_file"}  # Claude Code's, and Gemini CLI's
_REPLACERS = {"Edit", "MultiEdit", "replace"}
EDITORS = {*TEXT_EDITORS, *_WRITERS, *_REPLACERS, "apply_patch"}

_NUMBERED_LINE = re.compile(r"^ *\d+\t(.*)", re.MULTILINE)


class Editor:
    """Makes one run's edits. It raises an `EditError` for one that the tree does not allow."""

    def __init__(self, files: SandboxFiles, is_swe_agent: bool = False) -> None:
        self._files, self._is_swe_agent = files, is_swe_agent
        self._history: dict[str, list[str]] = defaultdict(list)

    def edit(self, call: ToolCall, recorded: str) -> None:
        """Make an edit. `recorded` is the tool's answer, which may show how the file came out."""
        arguments = call.arguments
        if call.name == "apply_patch":
            apply_codex_patch(self._files, _patch_of(arguments))
        elif isinstance(arguments, str):
            raise EditError("Its arguments are not a JSON object.")
        elif call.name in TEXT_EDITORS:
            self._edit_text(arguments, call.inline, recorded)
        elif call.name in _WRITERS:
            self._files.write(_text(arguments, "file_path", "path"), _text(arguments, "content"))
        else:
            path = _text(arguments, "file_path", "path")
            edits = arguments.get("edits") if call.name == "MultiEdit" else [arguments]
            if not (isinstance(edits, list) and all(isinstance(edit, dict) for edit in edits)):
                raise EditError("Its edits are not a list of objects.")
            text = self._files.read(path)
            for edit in edits:
                text = _replaced(text, edit, is_gemini=call.name == "replace")
            self._files.write(path, text or "")

    def _edit_text(self, arguments: Mapping[str, Any], is_inline: bool, recorded: str) -> None:
        command, path = arguments.get("command"), _text(arguments, "path")
        if not path.startswith("/"):
            raise EditError(f"The path {path} is not absolute.")
        history = self._history[path]
        if command == "undo_edit":
            if not history:
                raise EditError(f"{path} has no edit to undo.")
            self._files.write(path, history.pop())
            return
        if command == "create":
            if "created" not in recorded and self._files.read(path) is not None:
                raise EditError(f"{path} exists already.")
            before = None
        else:
            before = self._files.existing(path).replace("\r\n", "\n")
        # Only SWE-agent's answers come through a terminal, whichever format holds them.
        expands_tabs = self._is_swe_agent or bool(re.search(r"`cat -n` on .*:\r\n", recorded))
        results = [
            result
            for reading in _readings(arguments, is_inline)
            for result in _results(before, reading, expands_tabs)
        ]
        if not results:
            raise EditError(f"{path} does not have exactly one place for the edit.")
        after = next((result for result in results if _fits_excerpt(result, recorded)), None)
        if after is None:
            raise EditError(f"{path} does not come out as the run shows it.")
        self._files.write(path, after)
        history.append(after if before is None else before)


def _readings(arguments: Mapping[str, Any], is_inline: bool) -> Iterator[Mapping[str, Any]]:
    """A call that is written as text may have its values on lines of their own."""
    if is_inline:
        yield {
            name: value[1:].removesuffix("\n") if str(value).startswith("\n") else value
            for name, value in arguments.items()
        }
    yield arguments


def _results(before: str | None, arguments: Mapping[str, Any], expands_tabs: bool) -> Iterator[str]:
    """What the text editor's implementations make of a file, the likeliest first."""
    if before is None:
        yield _text(arguments, "file_text")
        return
    command = arguments.get("command")
    new = _text({"": ""} | dict(arguments), "new_str", "insert_text", "")
    if expands_tabs:
        before, new = before.expandtabs(), new.expandtabs()
    if command == "str_replace":
        old = _text(arguments, "old_str")
        old = old.expandtabs() if expands_tabs else old
        # OpenHands tries again without the outer spaces; its SDK keeps those of the new text.
        pairs = [(old, new)] if old in before else [(old.strip(), new.strip()), (old.strip(), new)]
        yield from (before.replace(*pair) for pair in pairs if before.count(pair[0]) == 1)
    elif command == "insert" and (line := str(arguments.get("insert_line")).strip()).isdecimal():
        lines, at = before.split("\n"), int(line)
        if at > len(lines):
            return
        inserted = "\n".join([*lines[:at], new, *lines[at:]])
        if at < len(lines) or expands_tabs:
            yield inserted
        else:  # After a last line that has no newline, OpenHands long added none.
            yield from (f"{before}{new}\n", f"{inserted}\n")
    else:
        raise EditError(f"The command {command!r} is unknown, or lacks an argument.")


def _fits_excerpt(text: str, recorded: str) -> bool:
    """Whether a file has the numbered lines with which the editor answered."""
    lines = {line.expandtabs().rstrip() for line in text.split("\n")} | {""}
    return all(
        shown.expandtabs().rstrip() in lines
        for shown in _NUMBERED_LINE.findall(recorded)
        # A terminal may have escaped a line, and a harness may have cut it.
        if shown.isascii()
        and not re.search(r"\\[xuU]|clipped|truncated|[\0-\10\13\14\16-\37]", shown)
    )


def _replaced(text: str | None, edit: Mapping[str, Any], is_gemini: bool) -> str:
    """Claude Code's `Edit`, or Gemini CLI's `replace`. Both keep a file's kind of line ends."""
    old, new = _text(edit, "old_string"), _text(edit, "new_string")
    if not old and not (text or "").strip():
        return new
    if text is None:
        raise EditError("Its file does not exist.")
    line_end = "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
    text, old, new = (each.replace("\r\n", "\n") for each in (text, old, new))
    found, expected = text.count(old), str(edit.get("expected_replacements") or 1)
    takes_all = any(
        str(edit.get(key)).lower() == "true" for key in ("replace_all", "allow_multiple")
    )
    if not (old and found and (takes_all or str(found) == expected)):
        raise EditError(f"Its file has {found} places for the edit.")
    # Where Claude Code deletes up to the end of a line, the newline goes too.
    if not (new or is_gemini or old.endswith("\n")) and f"{old}\n" in text:
        old += "\n"
    return text.replace(old, new).replace("\n", line_end)


def _patch_of(arguments: Mapping[str, Any] | str) -> str:
    if isinstance(arguments, str):
        return arguments
    return _text(arguments, "input", "patch")


def _text(arguments: Mapping[str, Any], *names: str) -> str:
    """An argument that goes by any of some names."""
    for name in names:
        if isinstance(value := arguments.get(name), str):
            return value
    raise EditError(f"It lacks the text {names[0]!r}.")
