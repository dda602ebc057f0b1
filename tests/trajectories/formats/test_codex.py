import json

import pytest

from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import load, write

SESSION = {"type": "session_meta", "payload": {"id": "s", "base_instructions": {"text": "S"}}}


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def item(payload):
    return {"type": "response_item", "payload": payload}


def read(tmp_path, *lines):
    (run,) = load(write(tmp_path / "rollout.jsonl", *lines))
    return run


def roles_and_texts(run):
    return [(message.role, message.content) for message in run.messages]


@pytest.mark.parametrize(
    ("name", "arguments", "output", "command", "returncode"),
    [
        (
            "shell",
            {"command": ["bash", "-lc", "ls > a"]},
            json.dumps({"output": "", "metadata": {"exit_code": 2, "duration_seconds": 0.1}}),
            "ls > a",
            2,
        ),
        ("shell", {"command": ["cat", "a b"]}, "aborted", "cat 'a b'", None),
        ("shell_command", {"command": "ls"}, "Exit code: 1\nWall time: 0 s\nOutput:\n", "ls", 1),
        (
            "exec_command",
            {"cmd": "ls"},
            "Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\na",
            "ls",
            0,
        ),
        (
            "exec_command",
            {"cmd": "cat log"},
            "Wall time: 9 s\nProcess running with session ID 1\nOutput:\n"
            "Wall time: 1 s\nProcess exited with code 0\n",
            "cat log",
            None,
        ),
    ],
)
def test_each_shell_tool(tmp_path, name, arguments, output, command, returncode):
    call = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
    answer = {"type": "function_call_output", "output": output}
    run = read(tmp_path, SESSION, *(item(each | {"call_id": "c"}) for each in (call, answer)))
    assert run.steps[0].tool_calls == (ToolCall(name, arguments, "c", False, command, returncode),)
    assert run.steps[0].output == output


def test_a_patch_stays_the_text_that_the_model_wrote(tmp_path):
    patch = "*** Begin Patch\n*** Delete File: a\n*** End Patch"
    summary = [{"type": "summary_text", "text": text} for text in "PQ"]
    items = [
        message("developer", "D"),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"type": "reasoning", "summary": summary},
        {"type": "ghost_snapshot"},
        {"type": "custom_tool_call", "name": "apply_patch", "input": patch, "call_id": "c"},
    ]
    run = read(tmp_path, SESSION, *map(item, items), {"type": "novelty", "payload": {}})
    assert run.messages == (
        Message("system", "S"),
        Message("user", "D"),
        Message("assistant", "", "P\n\nQ", (ToolCall("apply_patch", patch, "c"),)),
    )
    assert run.metadata["omitted"] == {"encrypted reasoning": 1, "novelty lines": 1}


def test_rolling_back_and_compacting(tmp_path):
    turns = [[item(message("user", t.upper())), item(message("assistant", t))] for t in "abc"]
    back = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    compacted = {"type": "compacted", "payload": {"message": "So far", "replacement_history": []}}
    run = read(tmp_path, SESSION, *turns[0], *turns[1], back, compacted, *turns[2])
    assert [m.content for m in run.messages] == ["S", "A", "a", "So far", "C", "c"]
    assert (run.metadata["compactions"], run.metadata["omitted"]) == ([1], {"rewound steps": 1})


def test_a_subagents_copy_of_its_parents_history_is_context(tmp_path):
    session = {"type": "session_meta", "payload": {"subagent_history_start_ordinal": 2}}
    lines = [session, item(message("assistant", "old")), item(message("assistant", "new"))]
    run = read(tmp_path, *(line | {"ordinal": number} for number, line in enumerate(lines)))
    assert roles_and_texts(run) == [("user", "old"), ("assistant", "new")]


def test_the_earliest_rollouts_have_bare_items(tmp_path):
    header = {"id": "s", "timestamp": "2025-08-01", "instructions": None}
    lines = [{"record_type": "state"}, message("user", "A"), message("assistant", "a")]
    run = read(tmp_path, header, *lines)
    assert roles_and_texts(run) == [("user", "A"), ("assistant", "a")]
