import pytest

from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import IMAGE, load, write


def line(uuid, parent, kind, **fields):
    return {"type": kind, "uuid": uuid, "parentUuid": parent, "sessionId": "s", **fields}


def user(uuid, parent, content, **fields):
    return line(uuid, parent, "user", message={"role": "user", "content": content}, **fields)


def reply(uuid, parent, id, part, model="m", **fields):
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    message = {"role": "assistant", "id": id, "model": model, "content": [part]}
    return line(uuid, parent, "assistant", message=message, **fields)


def use(id, name="Bash", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result(id, content, **fields):
    return [{"type": "tool_result", "tool_use_id": id, "content": content, **fields}]


def read(tmp_path, *lines):
    (run,) = load(write(tmp_path / "log.jsonl", *lines))
    return run


def contents(run):
    return [message.content for message in run.messages]


def test_parallel_calls_with_results_between_them_are_one_step(tmp_path):
    edit = use("b", "Edit", file_path="a.py", old_string="x", new_string="y")
    lines = [
        {"type": "file-history-snapshot", "messageId": "1", "snapshot": {}},
        user("1", None, "Fix it.", cwd="/app"),
        reply("2", "1", "m1", {"type": "thinking", "thinking": "R", "signature": "x"}),
        reply("3", "2", "m1", use("a", command="false")),
        user("4", "3", result("a", "Exit code 2\nno", is_error=True)),
        reply("5", "3", "m1", edit),
        user("6", "5", result("b", [{"type": "text", "text": "Refused."}], is_error=True)),
        reply("7", "4", "m2", "Done."),
    ]
    run = read(tmp_path, *lines, *lines[1:4])
    first = ToolCall("Bash", {"command": "false"}, "a", False, "false", 2, True)
    assert run.messages[1:] == (
        Message("assistant", "", "R", (first, ToolCall("Edit", edit["input"], "b", is_error=True))),
        Message("tool", "Exit code 2\nno", tool_call_id="a"),
        Message("tool", "Refused.", tool_call_id="b"),
        Message("assistant", "Done."),
    )
    load(tmp_path).save(tmp_path / "saved.jsonl")
    assert load(tmp_path / "saved.jsonl")[0].messages == run.messages
    assert (run.id, run.model) == ("log", "m")
    assert run.metadata == {"format": "claude-code", "session_id": "s", "cwd": "/app"} | {
        "file": "log.jsonl"
    }


@pytest.mark.parametrize(
    ("details", "returncode"),
    [({}, 0), ({"backgroundTaskId": "b"}, None), ({"returnCodeInterpretation": "None"}, None)],
)
def test_no_error_is_not_always_a_return_code_of_0(tmp_path, details, returncode):
    answer = user("2", "1", result("a", "Exit code 3", is_error=False), toolUseResult=details)
    run = read(tmp_path, reply("1", None, "m1", use("a", command="x")), answer)
    assert run.steps[0].tool_calls[0].returncode == returncode


def test_a_branch_that_the_user_left_is_reported_and_not_read(tmp_path):
    run = read(
        tmp_path,
        user("1", None, "A"),
        reply("2", "1", "m1", "a"),
        line("3", "2", "system", subtype="turn_duration"),
        user("4", "3", "B"),
        reply("5", "4", "m2", "b"),
        user("6", "3", "C"),
        reply("7", "6", "m3", "c"),
        user("8", "7", "D"),
    )
    assert contents(run) == ["A", "a", "C", "c", "D"]
    assert run.metadata["omitted"] == {"rewound steps": 1}


def test_compaction_keeps_every_step_and_the_summary(tmp_path):
    run = read(
        tmp_path,
        user("1", None, "A"),
        reply("2", "1", "m1", "a"),
        line("3", None, "system", subtype="compact_boundary", logicalParentUuid="2"),
        user("4", "3", "Summary", isCompactSummary=True),
        reply("5", "4", "m2", "b"),
    )
    assert (contents(run), run.metadata["compactions"]) == (["A", "a", "Summary", "b"], [1])


def test_what_is_not_the_models_conversation_is_kept_out_and_counted(tmp_path, caplog):
    side = [
        user("3", None, "Look.", isSidechain=True),
        reply("4", "3", "s1", "x", isSidechain=True),
    ]
    run = read(
        tmp_path,
        user("1", None, [{"type": "text", "text": "A"}, IMAGE]),
        reply("2", "1", "m1", {"type": "redacted_thinking", "data": "x"}),
        *side,
        reply("5", "2", "e", "API Error: 529", "<synthetic>", isApiErrorMessage=True),
        line("6", "5", "attachment", attachment={"type": "queued_command", "prompt": "B"}),
        line("7", "6", "attachment", attachment={"type": "date"}, rendered=[{"content": "C"}]),
        line("8", "7", "attachment", attachment={"type": "todo_reminder"}),
    )
    assert contents(run) == ["A", "", "B", "C"]
    kinds = {"images": 1, "encrypted reasoning": 1, "messages of subagents": 2, "attachments": 1}
    assert run.metadata["omitted"] == kinds
    assert "1 of 1 runs lack something" in caplog.text
    own = read(tmp_path, *side)
    assert (contents(own), own.metadata["subagent"]) == (["Look.", "x"], True)


def test_streamed_output(tmp_path):
    run = read(
        tmp_path,
        {"type": "system", "subtype": "init", "session_id": "s", "cwd": "/app"},
        reply("1", None, "m1", "a"),
        reply("2", None, "m1", "a"),
        reply("3", None, "s1", "x", parent_tool_use_id="t"),
        {"type": "result", "subtype": "success", "result": "a"},
    )
    assert (contents(run), run.exit_status) == (["a"], "success")


def test_harbors_copies_of_a_trial_are_one_run(tmp_path):
    steps = [{"source": "agent", "message": "a"}]
    converted = {"schema_version": "ATIF-v1.7", "session_id": "s", "steps": steps}
    write(tmp_path / "trial" / "trajectory.json", converted)
    for name in ("trial/sessions/s.jsonl", "other/s.jsonl"):
        write(tmp_path / name, user("1", None, "A"), reply("2", "1", "m1", "a"))
    write(tmp_path / "titles.jsonl", *[{"type": "summary", "leafUuid": "2"}] * 2)
    runs = load(tmp_path)
    assert [run.id for run in runs] == ["other/s", "trial/trajectory"]
    assert {path.name for path in runs.passed_over} == {"s.jsonl", "titles.jsonl"}
