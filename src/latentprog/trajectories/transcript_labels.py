"""Properties of a step that are read from its text alone. Nothing is run, so they are guesses."""

import re
from collections.abc import Iterable

import numpy as np

from latentprog.trajectories.formats._shells import returncode_in
from latentprog.trajectories.messages import Step, ToolCall, steps_of
from latentprog.trajectories.trajectory import Trajectory


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EDITORS = _words(
    "append apply_patch create edit edit_file insert multiedit notebookedit replace str_replace "
    "write write_file"
)
_EDITORS_THAT_VIEW = _words(
    "file_editor str_replace_based_edit_tool str_replace_editor text_editor"
)
_OTHER_TOOLS = _words(
    "askuserquestion browse browser exitplanmode find_file finish glob google_web_search goto grep "
    "grep_search list_dir list_directory ls mark_task_complete open read read_file read_many_files "
    "scroll_down scroll_up search search_dir search_file search_file_content submit task_tracker "
    "think todowrite toolsearch update_plan view view_image web_fetch web_search webfetch "
    "websearch write_todos"
)
_PYTHON_TOOLS = _words("execute_ipython_cell python run_ipython")

_HEREDOC = re.compile(
    r"(?<!<)<<-?\s*\\?(['\"]?)([A-Za-z_]\w*)\1(.*)\n((?:.*\n)*?)(?:[ \t]*\2[ \t\r]*$|.*\Z)", re.M
)
_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|(?<!\S)#[^\n]*""", re.DOTALL)
_WRAPPED = re.compile(r"""\b(?:ba|z)?sh -\w*c\s+(['"])(.*)\1""", re.DOTALL)
_FOLDER = r"(?:[\w./~$-]{0,200}/)?"
# Where a program's name stands: after a separator, variables, and programs that start another.
_PROGRAM = (
    r"(?:^|[;&|(`{\n]|-exec\s)[ \t]*+"
    r"(?:(?:\w+=[^\s;&|]*|!|do|then|else|if|env|sudo|time|nohup|npx|xvfb-run|xargs(?: -\S+)*"
    r"|timeout(?: -\S+)* \S+|(?:uv|poetry|pipenv|hatch|conda) run(?: -n \S+)?|bundle exec)[ \t]+)*+"
    + _FOLDER
)
_REST = r"[^;&|\n]*"
_CHANGES_FILES = re.compile(
    rf"{_PROGRAM}(?:(?:apply_?patch|cp|ed|mv|patch|rm|touch|truncate)(?=\s|$)"
    rf"|tee\s+(?:-\S+\s+)*+(?!/dev/)\S|(?:sed|perl)\b{_REST}\s(?:-[A-Za-z0-9]{{0,3}}i|--in-place)"
    rf"|gofmt\b{_REST}\s-w\b|git\s+(?:-C \S+\s+)?(?:apply(?!{_REST}--check)|mv|restore(?! --staged)"
    rf"|revert|rm|stash(?! list| show)|checkout(?! -b)|reset{_REST}--hard)\b)"
    r"|(?<![<>=-])>>?\|?[ \t]*+(?![&>(=]|/dev/)\S"
)
_RUNS_CODE = re.compile(rf"{_PROGRAM}(?:python[\d.]*|node)\s")
_CODE_WRITES = re.compile(
    r"""\bopen\(.{0,200}?,\s*(?:mode=)?\\?['"](?:[wax]|r\+)|\.write_(?:text|bytes)\(|writeFile"""
    r"""|inplace=True\)\s*:|\bfile_editor\(.*command\W+(?:create|str_replace|insert)"""
    r"|^(?:append_file|create_file|edit_file\w*|insert_content_at_line)\(",  # OpenHands in 2024
    re.MULTILINE,
)
_RUNS_TESTS = re.compile(
    rf"{_PROGRAM}(?:(?:python[\d.]*|coverage run|(?:ba)?sh)\s+"
    rf"(?:-[WX] ?\S+\s+|-\w+\s+)*+{_FOLDER})?"
    r"(?:py\.?test|unittest|nose2|nosetests|tox|nox|trial|jest|mocha|vitest|ctest|rspec|phpunit"
    r"|run_?tests?\.(?:py|sh)|test_\w+\.py|\w+_test\.py|(?<=bin/)(?:doc)?test"
    r"|(?:manage\.py|setup\.py|django(?:-admin)?|go|cargo|dotnet|make|mvnw?|gradlew?|p?npm|yarn"
    r"|bun)\s+(?:-\S+\s+|run\s+)*+(?:tests?|nextest))(?![\w./-])(?!\s+--(?:version|help)\b)"
)
# How editors open their answer when they refuse, after the words that a harness puts first.
_REFUSAL = re.compile(
    r"(?:OBSERVATION:|EXECUTION RESULT of \S+|Execution output of \S+)?\s*"
    r"(?:ERROR\b|Error\b|<tool_use_error>|No replacement was performed|The path \S+ does not exist"
    r"|Invalid `|File already exists|Your proposed edit has introduced"
    r"|apply_patch verification failed)"
)


def with_transcript_labels(run: Trajectory) -> Trajectory:
    """The run with the three properties, which are unknown if it has no text."""
    steps = steps_of(run.messages)
    for label in (edits_file, runs_tests, fails):
        values = np.array([label(step) for step in steps], dtype=float) if steps else None
        run = run.with_labels(f"transcript_{label.__name__}", values)
    return run


def edits_file(step: Step) -> bool | None:
    """The step calls an editor to change a file, or its command looks as if it changes one."""
    return _any(map(_edits, step.tool_calls))


def runs_tests(step: Step) -> bool | None:
    """The step's command starts a test runner, or a script that is named like a test."""
    return _any(map(_tests, step.tool_calls))


def fails(step: Step) -> bool | None:
    """A command of the step returned other than 0, or a tool answered with an error."""
    outputs = [message.content for message in step.observations]
    by_id = {message.tool_call_id: message.content for message in step.observations}
    if len(step.tool_calls) > 1 and len(outputs) != len(step.tool_calls):
        outputs = []  # then only ids tell which output is whose
    return _any(
        _failed(call, by_id.get(call.id) if call.id else next(iter(outputs[position:]), None))
        for position, call in enumerate(step.tool_calls)
    )


def _any(verdicts: Iterable[bool | None]) -> bool | None:
    seen = set(verdicts)
    return True if True in seen else None if None in seen else False


def _edits(call: ToolCall) -> bool | None:
    name, arguments = call.name.lower(), call.arguments
    if name in _EDITORS_THAT_VIEW:
        if isinstance(arguments, str):
            return arguments.split()[1:2] != ["view"] if call.inline else None
        return arguments.get("command") != "view"
    if (script := _script(call)) is not None:
        bare = _bare(script)
        return bool(
            _CHANGES_FILES.search(bare) or (_RUNS_CODE.search(bare) and _CODE_WRITES.search(script))
        )
    if name in _PYTHON_TOOLS and isinstance(arguments, dict):
        return bool(_CODE_WRITES.search(str(arguments.get("code"))))
    return True if name in _EDITORS else False if name in _OTHER_TOOLS else None


def _tests(call: ToolCall) -> bool | None:
    if (script := _script(call)) is not None:
        return bool(_RUNS_TESTS.search(_bare(script)))
    return False if _is_known_tool(call) else None


def _failed(call: ToolCall, output: str | None) -> bool | None:
    if call.is_error or call.returncode is not None:
        return call.is_error or call.returncode != 0
    if output is None:
        return None
    if _is_known_tool(call):
        return bool(_REFUSAL.match(output))
    # What a command prints says too little: many agents do not record whether it failed.
    returncode = returncode_in(output, call.name)
    return None if returncode is None else returncode != 0


def _is_known_tool(call: ToolCall) -> bool:
    name = call.name.lower()
    is_listed = name in _EDITORS or name in _EDITORS_THAT_VIEW or name in _OTHER_TOOLS
    # In SWE-agent's text, these two are the shell's programs.
    return is_listed and not (
        call.inline and isinstance(call.arguments, str) and name in ("grep", "ls")
    )


def _script(call: ToolCall) -> str | None:
    """What a call types into a shell."""
    if call.command is not None:
        return call.command
    if isinstance(call.arguments, str):
        return call.arguments if call.inline and not _is_known_tool(call) else None
    keystrokes = call.arguments.get("keystrokes")  # Terminus
    return keystrokes if isinstance(keystrokes, str) else None


def _bare(script: str) -> str:
    """A script without its here-documents, quoted text and comments, which are only data."""
    script = _HEREDOC.sub(r" \3", script)
    inner = [found[2] for found in _WRAPPED.finditer(script)]
    return "\n".join(
        _QUOTED_OR_COMMENT.sub(lambda found: "" if found[0][0] in "#\\" else "_", each)
        for each in (script, *inner)
    )
