import json

import pytest

from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import chat, load, load_one, plain, said, write


def test_calls_and_reasoning_written_as_text(tmp_path):
    call = "<function=bash>\n<parameter=command>ls > a</parameter>\n</function>"
    (step,) = load_one(tmp_path, chat(f"<think>Use <function=x></function></think>\n{call}")).steps
    assert (step.reasoning, step.content) == ("Use <function=x></function>", call)
    assert step.tool_calls == (ToolCall("bash", {"command": "ls > a"}, None, True, "ls > a"),)


def test_swe_gym_rows(tmp_path):
    calls = [{"id": "c", "function": {"name": "execute_bash", "arguments": '{"comm'}}]
    messages = [said("user", "T", tool_calls=None), said("assistant", None, tool_calls=calls)]
    row = {
        "instance_id": "getmoto__moto-7365_0",
        "resolved": False,
        "messages": json.dumps(messages),
    }
    run = load_one(tmp_path, row)
    assert (run.task_id, run.metadata["instance_id"]) == ("getmoto__moto-7365", row["instance_id"])
    assert plain(run.labels("resolved")) == [0]
    assert run.steps[0].tool_calls == (ToolCall("execute_bash", '{"comm', "c"),)


@pytest.mark.parametrize("task", ["pandas-dev__pandas.95280573.pr_53652", "task_1", "a__b-1"])
def test_other_task_ids_are_kept_as_they_are(tmp_path, task):
    assert load_one(tmp_path, chat(task=task)).task_id == task


def test_nebius_rows(tmp_path):
    entries = [{"role": "system", "text": None, "system_prompt": "S"}]
    entries += [{"role": "ai", "text": "Look.\n```\nopen a.py\n```"}]
    run = load_one(tmp_path, {"trajectory": entries, "target": True})
    assert run.messages[0] == Message("system", "S")
    assert run.steps[0].tool_calls == (ToolCall("open", "open a.py", inline=True),)
    assert plain(run.labels("resolved")) == [1]


def test_anthropic_parts_one_message_a_line(tmp_path):
    reply = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "Look."}]
    reply += [{"type": "tool_use", "id": "c", "name": "view", "input": {"path": "a"}}]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": "text"}]
    (run,) = load(write(tmp_path / "run.jsonl", said("assistant", reply), said("user", result)))
    assert run.messages == (
        Message("assistant", "Look.", "R", (ToolCall("view", {"path": "a"}, "c"),)),
        Message("tool", "text", tool_call_id="c"),
    )
