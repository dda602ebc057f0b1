"""Replayed edits against those of the real editors, on seeded random calls."""

import importlib
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from latentprog.labeling import open_workspace
from latentprog.labeling.calls import Repeater
from latentprog.labeling.shells import Shell
from latentprog.trajectories import Message, Step, ToolCall
from tests.components import EDITORS, need
from tests.labeling.toy import toy_task, write_tree

LINES = ["a = 1", "    b = 2", "\tc = 'é'", "", "a = 1 ", "d = “x”", "e = 1 # error", "def f():"]


def random_text(rng, most=8):
    return "\n".join(rng.choices(LINES, k=rng.randrange(most))) + rng.choice(["\n", "\n", ""])


def tree_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_replayed_alike(folder, files, exchanges):
    """`exchanges` makes each call for real in `folder`, and yields it with its answer."""
    write_tree(folder, files)
    with open_workspace(toy_task(files, workdir=str(folder))) as workspace:
        repeater = Repeater(Shell(workspace, "nothing"), None)
        copy = workspace.working_dir / "copy/tree"
        for call, answer in exchanges:
            step = Step(0, tool_calls=(call,), observations=(Message("tool", answer),))
            assert repeater.repeat(step, call) is None, (call, answer)
            replayed = {p: text for p, text in tree_of(copy).items() if not p.startswith(".git")}
            assert replayed == tree_of(folder), (call, answer)


@pytest.fixture
def openhands(monkeypatch):
    need(EDITORS.exists(), "real editors")
    monkeypatch.setattr(sys, "path", [*sys.path, str(EDITORS)])
    # These only lint and view documents, with libraries that are not installed.
    unused = SimpleNamespace(DefaultLinter=object, MarkdownConverter=object)
    for name in ("openhands_aci.linter", "openhands_aci.editor.md_converter"):
        monkeypatch.setitem(sys.modules, name, unused)
    return importlib.import_module("openhands_aci.editor")


@pytest.mark.parametrize("seed", range(2))
def test_the_text_editor_edits_as_that_of_openhands(openhands, tmp_path, seed):
    rng, editor = random.Random(seed), openhands.OHEditor()
    # It guesses each file's encoding, so these are plain ASCII.
    text = lambda most=8: random_text(rng, most).encode("ascii", "ignore").decode()  # noqa: E731
    files = {"a.py": text(), "error.py": text(), "dos.py": "x = 1\r\ny = 2\r\n"}

    def exchanges():
        for _ in range(60):
            path = tmp_path / rng.choice([*files, "new.py", "no/folder.py"])
            now = path.read_text() if path.exists() else "a"
            start = rng.randrange(len(now) + 1)
            old = rng.choice(["", "", " ", "\n"]) + now[start : start + rng.randrange(1, 25)]
            arguments = rng.choice(
                [
                    {"command": "create", "file_text": text()},
                    {"command": "insert", "insert_line": rng.randrange(9), "new_str": text(3)},
                    *[{"command": "str_replace", "old_str": old, "new_str": text(3)}] * 3,
                    {"command": "str_replace", "old_str": old},
                    {"command": "undo_edit"},
                ]
            ) | {"path": str(path)}
            try:
                answer = editor(**arguments).output
            except openhands.ToolError as error:
                answer = error.message
            yield ToolCall("str_replace_editor", arguments), answer

    assert_replayed_alike(tmp_path, files, exchanges())


def random_section(rng, folder):
    path = rng.choice(["a.py", "b.py", "sub/c.py"])
    if not (folder / path).exists() or rng.random() < 0.15:
        return [f"*** Add File: {path}", *(f"+{line}" for line in rng.choices(LINES, k=9))]
    if rng.random() < 0.1:
        return [f"*** Delete File: {path}"]
    lines, at = (folder / path).read_text().splitlines(), 0
    section = [f"*** Update File: {path}", *["*** Move to: moved/d.py"] * (rng.random() < 0.1)]
    for _ in range(rng.choice([1, 1, 2])):
        at += rng.randrange(3)
        section.append(rng.choice(["@@", *(f"@@ {line}" for line in lines[at - 1 : at])]))
        for line in lines[at : (at := at + rng.randrange(4))]:
            written = rng.choice([line, line, line.rstrip(), line.replace("“", '"')])
            section.append(rng.choice([f" {written}", f"-{written}", f"-{line.strip()}"]))
        section += [f"+{line}" for line in rng.choices(LINES, k=rng.randrange(3))]
    return section + ["*** End of File"] * (rng.random() < 0.15)


@pytest.mark.parametrize("seed", range(2))
def test_patches_apply_as_those_of_codex(tmp_path, seed):
    need(EDITORS.exists(), "real editors")
    rng, folder = random.Random(seed), tmp_path / "tree"
    files = {"a.py": random_text(rng, 12), "b.py": random_text(rng, 12).replace("\n", "\r\n")}
    program = [EDITORS / "codex_cli_bin/bin/codex", "--codex-run-as-apply-patch"]

    def exchanges():
        for _ in range(40):
            patch = "\n".join(["*** Begin Patch", *random_section(rng, folder), "*** End Patch"])
            done = subprocess.run(
                [*program, patch],
                cwd=folder,
                env={"HOME": tmp_path},
                capture_output=True,
                text=True,
            )
            command = f"apply_patch <<'END'\n{patch}\nEND\n"
            calls = [
                ToolCall("apply_patch", patch),
                ToolCall("apply_patch", {"input": patch}),
                ToolCall("shell", {"command": command}, command=command),
            ]
            yield rng.choice(calls), done.stdout + done.stderr

    assert_replayed_alike(folder, files, exchanges())
