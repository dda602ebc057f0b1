import random
import re

import pytest

from latentprog.trajectories.formats.mini_swe_agent import to_trajectory, v1_messages
from tests.trajectories.samples import load, load_one, said


def commands(run):
    return [[(call.command, call.returncode) for call in step.tool_calls] for step in run.steps]


def v1(messages, **agent):
    env = {"A": "1", "GITHUB_TOKEN": "not for sharing"}
    environment = {"image": "i", "cwd": "/testbed", "env": env, "timeout": 9, "run_args": []}
    config = {"agent": agent, "environment": environment}
    info = {"exit_status": "Submitted", "submission": "the patch", "config": config}
    return {"trajectory_format": "mini-swe-agent-1", "info": info, "messages": messages}


V1_CHAT = [
    said("user", [{"type": "text", "text": "Fix it."}]),
    said("assistant", "```bash\nls\n```\n```bash\npwd\n```"),
    said("user", "Please always provide EXACTLY ONE action"),
    said("assistant", "So:\n```bash\nfalse\n```"),
    said("user", "<returncode>1</returncode>"),
    said("assistant", "```bash\nsleep 99\n```"),
    said("user", "The last command timed out"),
    said("assistant", "```bash\nsubmit\n```"),
    said("user", "the patch"),
]


def test_v1_keeps_what_replay_needs(tmp_path):
    run = load_one(tmp_path, v1(V1_CHAT))
    assert commands(run) == [[], [("false", 1)], [("sleep 99", None)], [("submit", None)]]
    assert run.metadata["environment"] == {
        "image": "i",
        "cwd": "/testbed",
        "env": {"A": "1"},
        "timeout": 9,
    }
    assert (run.prompt, run.steps[-1].output, run.tools) == ("Fix it.", "", ())
    assert commands(load_one(tmp_path, V1_CHAT)) == commands(run)


def test_v1_uses_the_pattern_in_the_file_unless_it_could_hang(tmp_path):
    messages = [said("assistant", "<run>ls</run>")]
    assert commands(load_one(tmp_path, v1(messages, action_regex="<run>(.*?)</run>"))) == [
        [("ls", None)]
    ]
    with pytest.raises(ValueError, match="nested repeats"):
        load_one(tmp_path, v1(messages, action_regex="(a+)+b"))


def test_fences_are_found_as_the_agent_finds_them():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(["```bash", "```", "\n", "\n", " ", "ls", "\r"], k=14))
        found = re.findall(r"```bash\s*\n(.*?)\n```", text, re.DOTALL)
        (message,) = v1_messages([said("assistant", text)])
        expected = [found[0].strip()] if len(found) == 1 else []
        assert [call.command for call in message.tool_calls] == expected


def test_v2_pairs_results_with_calls_turn_by_turn():
    def call(id, command):
        return {"id": id, "function": {"name": "bash", "arguments": f'{{"command": "{command}"}}'}}

    messages = [
        said(
            "assistant",
            None,
            tool_calls=[call("a", "ls"), call("b", "false")],
            reasoning_content="R",
        ),
        said("tool", "", tool_call_id="b", extra={"returncode": 1}),
        said("tool", "", tool_call_id="a", extra={"returncode": 0}),
        said("assistant", "", tool_calls=[call("a", "submit")]),
        said("exit", "the patch"),
    ]
    data = {"trajectory_format": "mini-swe-agent-1.1", "messages": messages, "instance_id": "t"}
    run = to_trajectory(data, id="r", task_id="other")
    assert commands(run) == [[("ls", 0), ("false", 1)], [("submit", None)]]
    assert (run.task_id, run.steps[0].reasoning, len(run.messages)) == ("other", "R", 4)
    assert run.tools[0]["function"]["name"] == "bash"


def test_the_responses_api(shared):
    (run,) = load(shared / "trajectories/mini-swe-agent-v2/responses-api-go-embed.traj.json")
    assert run.steps[0].content
    for step in run.steps:
        assert [call.id for call in step.tool_calls] == [m.tool_call_id for m in step.observations]
        for call, result in zip(step.tool_calls, step.observations, strict=True):
            assert call.command and f"<returncode>{call.returncode}<" in result.content
