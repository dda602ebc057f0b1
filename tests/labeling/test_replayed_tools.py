"""Runs of agents that edit through tools, and the diffs that they submitted."""

import shlex

import pytest

from latentprog.labeling import Limits, replay_runs
from latentprog.labeling.calls import only_reads
from latentprog.labeling.editors import EDITORS
from latentprog.labeling.workspace import STATE
from latentprog.trajectories import Message, ToolCall, Trajectory, TrajectoryDataset
from tests.labeling.toy import FILES, FIX, patch_of, toy_task

pytestmark = pytest.mark.filterwarnings("ignore:.*diverged")

TASK = toy_task(FILES | {"tabs.py": "if a:\n\tb\n", "dos.txt": "a\r\nb\r\n"}, workdir="/repo")
CALC = "/repo/calc.py"
HUNK = "@@\n-    return x + 2\n+    return x * 2"
PATCH = f"*** Begin Patch\n*** Update File: calc.py\n{HUNK}\n*** End Patch"
HEREDOC = f"apply_patch <<'EOF'\n{PATCH}\nEOF"
SWAP = {"old_string": "x + 2", "new_string": "x * 2"}
FIXED = FILES["calc.py"].replace("x + 2", "x * 2")


def tool(name, inline=False, **arguments):
    return ToolCall(name, arguments, inline=inline)


def shell(command, **arguments):
    return ToolCall("shell", {"command": command} | arguments, command=command)


def editor(command, path=CALC, **arguments):
    return tool("str_replace_editor", command=command, path=path, **arguments)


def action(text):
    return ToolCall(text.split()[0], text, inline=True)


REPLACE = editor("str_replace", old_str="x + 2", new_str="x * 2")


def replayed(*steps, submission=None, format=None, **options):
    """Each step is a call, or a call and its answer."""
    messages = []
    for step in steps:
        call, answer = step if isinstance(step, tuple) else (step, "")
        messages += [Message("assistant", tool_calls=(call,)), Message("tool", answer)]
    run = Trajectory("run", task_id="toy", messages=messages, metadata={"format": format})
    return replay_runs([run.replace(submission=submission)], [TASK], progress=False, **options)[0]


@pytest.fixture(scope="module")
def fix():
    return patch_of(TASK, FIX)


FIXES = {
    "str_replace": [REPLACE],
    "undone": [REPLACE, editor("insert", insert_line=0, new_str="no"), editor("undo_edit")],
    "written as text": [
        (
            editor("str_replace", inline=True, old_str="\n+ 2\n", new_str="\n* 2\n"),
            f"The file {CALC} has been edited.\n     2\t    return x * 2\n",
        )
    ],
    "an error in the file": [(REPLACE, "[File /error is edited with 1 changes.]\nraise error")],
    "Edit": [tool("Read", file_path=CALC), tool("Edit", file_path=CALC, **SWAP)],
    "Edit everywhere": [
        tool("Write", file_path=CALC, content=FIXED.replace("x", "y")),
        tool("Edit", file_path=CALC, old_string="y", new_string="x", replace_all=True),
    ],
    "Edit to delete a line": [
        tool("Write", file_path=CALC, content=f"gone\n{FIXED}"),
        tool("Edit", file_path=CALC, old_string="gone", new_string=""),
    ],
    "MultiEdit": [
        tool(
            "MultiEdit",
            file_path=CALC,
            edits=[SWAP | {"new_string": "?"}, SWAP | {"old_string": "?"}],
        )
    ],
    "write_file": [tool("write_file", file_path="calc.py", content=FIXED)],
    "replace": [tool("replace", file_path="calc.py", expected_replacements=1, **SWAP)],
    "apply_patch": [ToolCall("apply_patch", PATCH), tool("write_stdin", chars="")],
    "as an argument": [shell(shlex.join(["apply_patch", PATCH]))],
    "in a folder": [shell("cd .. && " + HEREDOC.replace("calc", "repo/calc"))],
    "in a workdir": [shell(HEREDOC.replace("calc", "../calc"), workdir="tests")],
    "before a command": [shell(HEREDOC.replace("x * 2", "x ? 2") + "\nsed -i 's/?/*/' calc.py")],
    "a command in a workdir": [shell(FIX.replace("calc", "../calc"), workdir="/repo/tests")],
}


@pytest.mark.parametrize("steps", FIXES.values(), ids=FIXES)
def test_each_editor_makes_the_tree_that_sed_makes(steps, fix):
    assert replayed(*steps, format="codex").versions[-1].patch == fix


def test_editors_work_in_every_sandbox(environment, fix):
    big = tool("Write", file_path="/repo/new/big", content="é'\0\n" * 50_000)
    steps = [big, REPLACE, shell("test $(wc -c < new/big) = 250000 && rm -r new")]
    run = replayed(*steps, submission=fix, environment=environment)
    assert (run.versions[-1].patch, run.edit_steps) == (fix, (0, 1, 2))


def test_swe_agents_actions_as_text_and_its_tabs():
    run = replayed(
        action("open calc.py 1"),
        action("cd tests"),
        action("grep -c zzz test_calc.py > ../count; true"),
        action("str_replace_editor str_replace /repo/tabs.py --old_str b --new_str 'c d'"),
        action("edit 1:1\ntouch no\nend_of_edit"),
        format="swe-agent",
    )
    assert "b/count" in run.versions[-2].patch
    assert "-\tb\n+        c d\n" in run.versions[-2].patch
    assert run.metadata["replay_diverged_at"] == [4]


def test_an_edit_keeps_line_ends_and_bytes_that_are_not_utf_8():
    start = shell(r"printf '\xe9\r\n' >> dos.txt")
    edit = tool("Edit", file_path="/repo/dos.txt", old_string="a\nb", new_string="c\nd")
    check = shell(r"printf 'c\r\nd\r\n\xe9\r\n' | cmp - dos.txt")
    assert not replayed(start, edit, check).metadata["replay_diverged_at"]


NOT_MADE = [
    (
        REPLACE,
        "OBSERVATION:\nERROR:\nNo replacement was performed, old_str `success` did not appear.",
    ),
    (tool("Edit", file_path=CALC, **SWAP), "<tool_use_error>File has not been read yet."),
    (tool("Write", file_path=CALC, content=""), "The user doesn't want to proceed with this."),
    (tool("replace", file_path=CALC, **SWAP), "Failed to edit, 0 occurrences found."),
    (ToolCall("apply_patch", PATCH), "apply_patch verification failed: Failed to find lines"),
    (shell(HEREDOC), "apply_patch verification failed: Failed to find lines"),
    (shell(HEREDOC), "bash: line 1: apply_patch: command not found"),
    (shell(FIX), "The user doesn't want to proceed with this tool use."),
    (shell(FIX), "Cannot execute multiple commands at once."),
    (tool("Bash"), "<tool_use_error>InputValidationError: Bash failed"),
    (shell("C-c", is_input="true"), "^C"),
]


def test_a_call_that_failed_or_was_refused_changes_nothing():
    run = replayed(*NOT_MADE)
    assert (run.edit_steps, run.metadata["replay_diverged_at"]) == ((), [])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (editor("str_replace", old_str="x", new_str="y"), "exactly one place"),
        (editor("str_replace", "/testbed/calc.py", old_str="x"), "no file /testbed/calc.py"),
        (editor("create", file_text=""), "exists already"),
        ((REPLACE, "It has been edited.\n     1\tdef triple(x):\n"), "as the run shows it"),
        (tool("MultiEdit", file_path=CALC, edits=[SWAP, SWAP]), "has 0 places"),
        (tool("Edit", file_path=CALC, old_string=None), "lacks the text 'old_string'"),
        (
            (tool("Edit", file_path=CALC, **SWAP), "The user modified your changes."),
            "does not show",
        ),
        (ToolCall("apply_patch", PATCH.replace("@@", "@@\n   def double(x):")), "releases differ"),
        (ToolCall("apply_patch", PATCH.replace("x + 2", "y")), "does not have the lines"),
        ((REPLACE, "Here is the file:\nraise error"), "does not show"),
        (tool("Task", prompt="Fix it."), "no shell or known editor"),
        (tool("write_stdin", chars="y\n"), "no shell or known editor"),
        (shell("y", is_input=True), "no shell or known editor"),
    ],
)
def test_an_edit_that_cannot_be_made_again_is_unknown_with_a_reason(step, reason):
    [_, version] = replayed(step).versions
    assert version.patch is None
    assert reason in version.error


def test_edits_reach_neither_the_host_nor_the_snapshots(tmp_path, fix):
    secret = tmp_path / "secret"
    secret.write_text("x + 2")
    for target in (secret, f"{STATE}/git/HEAD"):
        for path in (str(target), f"/repo/../{target}", "/repo/link"):
            link = shell(f"ln -s {target} link")
            edit = tool("Edit", file_path=path, old_string="x", new_string="y")
            write = tool("Write", file_path=path, content="y")
            run = replayed(link, edit, write, shell(f"rm link; {FIX}"), trust_diverged=True)
            assert 1 in run.metadata["replay_diverged_at"]
            assert run.versions[-1].patch == fix
    assert secret.read_text() == "x + 2"


@pytest.mark.parametrize(
    ("format", "in_folder", "by_variable"),
    [("openhands", "tests/a", "b"), ("claude-code", "tests/a", None), ("codex", "a", "c")],
)
def test_each_agent_has_its_own_kind_of_shell(format, in_folder, by_variable):
    steps = ["cd tests", "touch a", "export NAME=b", "touch /repo/${NAME:-c}"]
    first, last = replayed(*map(shell, steps), format=format).versions[1:]
    assert first.patch.startswith(f"diff --git a/{in_folder} ")
    assert f"a/{by_variable} " in last.patch if by_variable else "what the agent's" in last.error


SUBMITTED = {
    # What the replay does besides the fix, what the submitted tree had besides it, and the misfit.
    "the same": ("touch empty; rm tabs.py", "touch empty; rm tabs.py", None),
    "scratch": ("touch notes", "true", None),
    "blank lines and line ends": ("echo >> calc.py; sed -i 's/\\r//' dos.txt", "true", None),
    "a binary file": ("true", "head -c 9 /dev/zero > data", None),
    "more in the same file": ("echo 'x = 1' >> calc.py", "true", "calc.py"),
    "less in the same file": ("true", "echo 'x = 1' >> calc.py", "calc.py"),
    "another file": ("echo c >> tabs.py", "true", "tabs.py"),
    "a missing file": ("true", "touch 'é mpty'", "é mpty"),
    "a file that is left": ("true", "rm tabs.py", "tabs.py"),
}


@pytest.mark.parametrize(("here", "there", "misfit"), SUBMITTED.values(), ids=SUBMITTED)
def test_the_last_tree_is_held_to_the_submission(here, there, misfit):
    submission = patch_of(TASK, f"{FIX}; {there}")
    run = replayed(editor("view"), REPLACE, shell(here), submission=submission)
    assert run.metadata["replay_diverged_at"] == ([1] if misfit else [])
    if misfit:
        assert f"differs from the submitted diff in [{misfit!r}]" in run.versions[1].error


def test_a_submission_may_hold_what_e0_came_with_or_only_chosen_files(fix):
    def diverged(submission, *more, **options):
        return replayed(REPLACE, *more, submission=submission, **options).metadata[
            "replay_diverged_at"
        ]

    part = "diff --git a/tabs.py b/tabs.py\n--- a/tabs.py\n+++ b/tabs.py\n@@ -1,2 +1,2 @@\n"
    assert not diverged(f"{fix}{part}-if z:\n+if a:\n \tb\n")
    assert diverged(f"{fix}{part}-if z:\n+if y:\n \tb\n")
    assert diverged(f"{fix}{part}-if a:\n")
    assert not diverged(fix, shell("echo c >> tabs.py"), format="mini-swe-agent-v2")


def test_a_cached_replay_is_not_used_for_another_submission(tmp_path, fix):
    assert replayed(REPLACE, submission=fix, cache=tmp_path).versions[1].patch == fix
    other = fix.replace("* 2", "* 3")
    assert replayed(REPLACE, submission=other, cache=tmp_path).versions[1].patch is None


@pytest.mark.parametrize(
    "name", ["openhands/events-2048-game.json", "openhands/events-todo-app.json"]
)
def test_real_runs_of_openhands_are_replayed(shared, name):
    [run] = TrajectoryDataset.load(shared / "trajectories" / name, progress=False)
    task = toy_task(workdir="/workspace", limits=Limits(command_seconds=1))  # one starts a server
    [run] = replay_runs([run.replace(task_id="toy")], [task], progress=False)
    edits = [
        s for s in run.steps if any(c.name in EDITORS and not only_reads(c) for c in s.tool_calls)
    ]
    assert run.edit_steps == tuple(step.index for step in edits)
    assert not run.metadata["replay_diverged_at"]


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [({"cwd": "/tmp/own"}, "workdir='/tmp/own'"), ({"omitted": {"rewound steps": 1}}, "undid")],
)
def test_a_run_whose_edits_would_miss_the_tree_is_unknown(metadata, reason):
    write = tool("Write", file_path="/tmp/own/calc.py", content=FIXED)
    messages = [Message("assistant", tool_calls=(write,)), Message("tool", "")]
    run = Trajectory("run", task_id="toy", messages=messages, metadata=metadata)
    [run] = replay_runs([run], [TASK], progress=False)
    assert run.metadata["replay_diverged_at"] == [0] and reason in run.versions[-1].error


def test_an_edit_that_the_run_marks_as_an_error_is_not_made():
    refused = ToolCall("Edit", {"file_path": CALC} | SWAP, is_error=True)
    assert replayed((refused, "Not now.")).edit_steps == ()
