"""Logs that Inspect itself writes, of its own scripted model."""

import subprocess
import sys

import pytest

from latentprog.trajectories import Message
from tests.trajectories.samples import load, load_one, plain, said

DESCRIPTION = "Read one file. " * 20  # long enough to become an attachment
EVALUATION = f"""
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import *
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef, ToolError

async def read(path: str) -> str:
    raise ToolError("No such file.")

def answer(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("m", "Use two slashes.")
    else:
        output = ModelOutput.for_tool_call("m", "read", {{"path": "a.py"}}, tool_call_id="c")
        thoughts = [ContentReasoning(reasoning="secret", summary="R", redacted=True)]
        output.message.content = [*thoughts, ContentText(text="Look. " * 50)]
    output.usage = ModelUsage()
    return output

tool = ToolDef(read, "read", {DESCRIPTION!r}, {{"path": "Which."}})
samples = [Sample("Fix it.", target=target, id=target) for target in ("slashes", "stars")]
for kind in ("json", "eval"):
    task = Task(samples, solver=[use_tools(tool), generate()], scorer=includes(), epochs=2)
    model = get_model("mockllm/model", custom_outputs=answer)
    eval(task, model=model, log_dir=kind, log_format=kind, display="none")
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    pytest.importorskip("inspect_ai")
    folder = tmp_path_factory.mktemp("inspect")
    home = {"HOME": str(folder), "PATH": ""}
    subprocess.run([sys.executable, "-c", EVALUATION], cwd=folder, env=home, check=True)
    return folder


@pytest.mark.parametrize("kind", ["json", "eval"])
def test_a_real_log(logs, kind, caplog):
    runs = load(logs / kind)
    assert sorted((r.task_id, r.metadata["epoch"], plain(r.labels("resolved"))) for r in runs) == [
        ("slashes", 1, [1, 1]),
        ("slashes", 2, [1, 1]),
        ("stars", 1, [0, 0]),
        ("stars", 2, [0, 0]),
    ]
    run = runs[0]
    assert [(m.role, m.content, m.reasoning) for m in run.messages] == [
        ("user", "Fix it.", None),
        ("assistant", "Look. " * 50, "R"),
        ("tool", "Error: No such file.", None),
        ("assistant", "Use two slashes.", None),
    ]
    (call,) = run.steps[0].tool_calls
    assert (call.name, call.arguments, call.is_error) == ("read", {"path": "a.py"}, True)
    assert run.tools[0]["function"]["description"] == DESCRIPTION
    assert (run.model, run.metadata["format"], caplog.text) == ("mockllm/model", "inspect", "")


def test_a_truncated_archive_is_named(logs, tmp_path):
    (whole,) = (logs / "eval").glob("*.eval")
    (tmp_path / "cut.eval").write_bytes(whole.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"cut\.eval: Inspect cannot read it"):
        load(tmp_path)


def test_examples_in_the_input_are_not_steps(tmp_path):
    messages = [said("assistant", "Example.", source="input"), said("assistant", "Mine.")]
    sample = {"id": 1, "epoch": 1, "target": "", "messages": messages, "limit": {"type": "token"}}
    run = load_one(tmp_path, sample | {"scores": {"harm": {"value": 1}}})
    assert run.messages == (Message("user", "Example."), Message("assistant", "Mine."))
    assert (run.task_id, run.exit_status, run.properties) == ("1", "token limit", ())
