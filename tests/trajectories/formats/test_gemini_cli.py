import pytest

from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import load, load_one, write

HEADER = {"sessionId": "s", "projectHash": "0"}


def user(id, *parts):
    return {
        "id": id,
        "type": "user",
        "content": [{"text": p} if isinstance(p, str) else p for p in parts],
    }


def reply(id, content, **fields):
    return {"id": id, "type": "gemini", "content": content, "model": "m", **fields}


def response(id, **body):
    return {"functionResponse": {"id": id, "name": "tool", "response": body}}


def shell(id, *results):
    return {"id": id, "name": "run_shell_command", "args": {"command": "ls"}, "result": results}


def read(tmp_path, *lines):
    (run,) = load(write(tmp_path / "session.jsonl", HEADER, *lines))
    return run


@pytest.mark.parametrize(
    ("output", "returncode"),
    [
        ("Output: a\nProcess Group PGID: 5", 0),
        (
            "<untrusted_context>\nOutput: a\nExit Code: 2\nProcess Group PGID: 5\n"
            "</untrusted_context>",
            2,
        ),
        (
            "Error: (none)\nExit Code: 1\nSignal: (none)\nBackground PIDs: (none)\n"
            "Process Group PGID: 5",
            1,
        ),
        ("Output: a\nSignal: 9\nProcess Group PGID: 5", None),
        ("Command moved to background (PID: 5).", None),
    ],
)
def test_return_codes(tmp_path, output, returncode):
    record = reply("1", "", toolCalls=[shell("c", response("c", output=output))])
    (step,) = load_one(tmp_path, HEADER | {"messages": [record]}).steps
    assert step.tool_calls == (
        ToolCall("run_shell_command", {"command": "ls"}, "c", False, "ls", returncode),
    )


def test_a_log_of_changes_reads_as_its_final_document(tmp_path):
    results = [response("a", output="A"), response("b", error="B")]
    final = reply("2", "Look.", toolCalls=[shell("a", *results), shell("b", *results)])
    records = [user("1", "Fix it."), final, user("3", *results), reply("4", "Done.")]
    run = read(
        tmp_path,
        {"id": "0", "type": "user", "content": "/stats"},
        {"id": "i", "type": "info", "content": "Update available."},
        records[0],
        reply("2", "Look."),
        {"$set": {"lastUpdated": "now"}},
        *records[1:],
        user("5", "More."),
        reply("6", "No."),
        {"$rewindTo": "5"},
        {"$set": {"messages": records}},
    )
    assert run.messages == load_one(tmp_path, HEADER | {"messages": records}).messages
    assert [m.content for m in run.messages] == ["Fix it.", "Look.", "A", "B", "Done."]
    assert [call.is_error for call in run.steps[0].tool_calls] == [False, True]
    assert run.metadata["omitted"] == {"rewound steps": 1}


def test_the_copies_that_compaction_makes_are_not_steps(tmp_path):
    copies = [user("3", "Summary"), {"id": "4", "type": "gemini", "content": [{"text": "a"}]}]
    picture = {"inlineData": {"mimeType": "image/png", "data": ""}}
    run = read(
        tmp_path,
        user("1", "A", picture),
        reply("2", "a"),
        *copies,
        {"$set": {"messages": copies}},
        reply("5", [{"text": "R", "thought": True}, {"functionCall": {"name": "glob", "id": "c"}}]),
    )
    assert run.messages[1:] == (
        Message("assistant", "a"),
        Message("user", "Summary"),
        Message("assistant", "", "R", (ToolCall("glob", {}, "c"),)),
    )
    assert (run.metadata["compactions"], run.metadata["omitted"]) == ([1], {"inlineData parts": 1})
