from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import load_one


def test_text_that_a_converter_made_up_is_dropped(tmp_path):
    call = {"tool_call_id": "c", "function_name": "Bash", "arguments": {"command": "ls"}}
    steps = [
        {"source": "user", "message": "Fix it."},
        {"source": "agent", "message": "Look.", "reasoning_content": "R"},
        {"source": "agent", "message": "Executed Bash c", "reasoning_content": "R"}
        | {"tool_calls": [call], "observation": {"results": [{"content": "a.py"}]}},
    ]
    run = load_one(tmp_path, {"schema_version": "ATIF-v1.2", "steps": steps})
    assert run.messages[1:] == (
        Message("assistant", "Look.", "R"),
        Message("assistant", tool_calls=(ToolCall("Bash", {"command": "ls"}, "c", command="ls"),)),
        Message("tool", "a.py", tool_call_id="c"),
    )
