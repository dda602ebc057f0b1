"""The shared inputs that were once refused or misread, against their expected values."""

import json

import pytest
from jinja2 import Environment

from tests.trajectories.samples import load

CASES = (
    "arrow-null-padding atif-copied-context atif-token-ids claude-code codex-rollout "
    "conversations-rows gemini-cli inspect-log inspect-reasoning-part legacy-function-call "
    "responses-items-row top-level-system"
)


def calls(run):
    return [call for step in run.steps for call in step.tool_calls]


FACTS = {
    "assistant_steps": lambda run: run.n_steps,
    "tool_calls": lambda run: len(calls(run)),
    "call_arguments": lambda run: [call.arguments for call in calls(run)],
    "tool_properties": lambda run: {
        tool["function"]["name"]: list(tool["function"]["parameters"]["properties"])
        for tool in run.tools
    },
    "step_contents": lambda run: [step.content for step in run.steps],
    "step_0_content": lambda run: run.steps[0].content,
    "step_0_reasoning": lambda run: run.steps[0].reasoning,
    "step_0_output": lambda run: run.steps[0].output,
    "step_0_call": lambda run: {"name": calls(run)[0].name, "arguments": calls(run)[0].arguments},
    "step_0_prompt_ids": lambda run: next(run.tokens.turns())[0],
    "step_0_generated_ids": lambda run: next(run.tokens.turns())[1],
    "tokens_source": lambda run: run.tokens.source,
    "system": lambda run: run.messages[0].role == "system" and run.messages[0].content,
    "first_message": lambda run: {"role": run.messages[0].role, "content": run.messages[0].content},
    "task_id": lambda run: run.task_id,
}


@pytest.mark.parametrize("case", CASES.split())
def test_a_case_gives_its_right_value(shared, case, caplog):
    folder = shared / "cases" / "runs" / case
    expected = json.loads((folder / "expected.json").read_text())
    for path in set(folder.iterdir()) - {folder / "expected.json"}:
        (run,) = load(path)
        for name, value in expected.get(path.name, expected).items():
            if str(value).startswith("holds "):
                assert json.loads(value.removeprefix("holds ")) in FACTS[name](run)
            elif name not in ("note", "runs"):
                assert FACTS[name](run) == value, (path.name, name)
    assert not caplog.text


def test_a_harness_event_is_no_message(shared):
    folder = shared / "cases" / "runs" / "atif-system-event"
    (run,) = load(folder / "trajectory.json")
    assert [message.role for message in run.messages] == ["user", "assistant"] * 2
    template = Environment().from_string((folder / "template.jinja").read_text())
    assert "condensed" not in template.render(messages=run.messages)
