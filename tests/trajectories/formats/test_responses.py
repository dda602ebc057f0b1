"""Items that OpenAI's own types have checked and written."""

import pytest

from latentprog.trajectories import Message
from tests.trajectories.samples import load_one, said


def test_a_request_with_its_output(tmp_path):
    types = pytest.importorskip("openai.types.responses")
    action = {"commands": ["cd a", "ls"], "max_output_length": None, "timeout_ms": None}
    done = {"status": "completed"}
    shell = types.ResponseFunctionShellToolCall(
        id="1", call_id="a", type="shell_call", action=action, **done
    )
    streams = [{"stdout": "out", "stderr": "err", "outcome": {"type": "exit", "exit_code": 3}}]
    result = types.ResponseFunctionShellToolCallOutput(
        id="2", call_id="a", type="shell_call_output", output=streams, **done
    )
    operation = {"type": "delete_file", "path": "a"}
    patch = types.ResponseApplyPatchToolCall(
        id="3", call_id="b", type="apply_patch_call", operation=operation, **done
    )
    refused = {"type": "apply_patch_call_output", "call_id": "b", "status": "failed"}
    refusal = [{"type": "refusal", "refusal": "No."}]
    last = types.ResponseOutputMessage(
        id="4", type="message", role="assistant", content=refusal, **done
    )
    items = [each.model_dump() for each in (shell, result, patch)]
    row = {
        "instructions": "S",
        "input": [said("user", "A"), {"type": "item_reference", "id": "0"}, *items, refused],
        "output": [last.model_dump()],
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
    }
    run = load_one(tmp_path, row)
    (first,), (second,), _ = (step.tool_calls for step in run.steps)
    assert (first.command, first.returncode, run.steps[0].output) == ("cd a\nls", 3, "outerr")
    assert (second.name, second.arguments, second.is_error) == ("apply_patch", operation, True)
    assert (run.messages[0], run.messages[-1]) == (
        Message("system", "S"),
        Message("assistant", "No."),
    )
    assert run.tools == ({"type": "function", "function": {"name": "f", "parameters": {}}},)
    assert run.metadata["omitted"] == {"item_reference items": 1}


def test_a_prompt_as_text(tmp_path):
    run = load_one(tmp_path, {"input": "A", "output": [said("assistant", "a", type="message")]})
    assert run.messages == (Message("user", "A"), Message("assistant", "a"))
