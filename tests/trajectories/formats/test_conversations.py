import json

from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import load_one, said

CALL = {"name": "bash", "arguments": {"command": "ls"}}


def test_sharegpt(tmp_path):
    turns = {
        "human": "A",
        "function_call": "<think>R</think>\n" + json.dumps([CALL, CALL]),
        "observation": "a.py",
        "gpt": "Done.",
    }
    row = {"system": "S", "conversations": [{"from": k, "value": v} for k, v in turns.items()]}
    assert load_one(tmp_path, row).messages == (
        Message("system", "S"),
        Message("user", "A"),
        Message("assistant", "", "R", (ToolCall("bash", {"command": "ls"}, command="ls"),) * 2),
        Message("tool", "a.py"),
        Message("assistant", "Done."),
    )


def test_harbor_writes_calls_into_the_text(tmp_path):
    text = f"Look.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n<tool_call>{{</tool_call>"
    turns = [said("user", "A"), said("assistant", f"<think>R</think>\n{text}")]
    run = load_one(tmp_path, {"conversations": turns, "task": "half", "episode": "episode-0"})
    call = ToolCall("bash", {"command": "ls"}, inline=True, command="ls")
    assert (run.task_id, run.messages[1]) == ("half", Message("assistant", text, "R", (call,)))
