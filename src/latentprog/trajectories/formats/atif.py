"""ATIF, the Agent Trajectory Interchange Format that Harbor and Terminal-Bench write."""

from typing import Any

from latentprog.trajectories.formats._parts import observation, optional_text, text_of, tool_call
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory

NAME = "atif"


def matches(data: Any) -> bool:
    return isinstance(data, dict) and str(data.get("schema_version")).startswith("ATIF-")


def to_trajectory(data: dict[str, Any], *, id: str) -> Trajectory:
    """Each entry whose source is the agent is a step. The file has no task id or exit status."""
    messages = []
    last_reasoning = None
    for step in data["steps"]:
        if step["source"] == "agent":
            calls = tuple(
                tool_call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
                for call in step.get("tool_calls") or ()
            )
            content = text_of(step.get("message"))
            reasoning = text_of(step.get("reasoning_content")) or None
            # The claude-code converter cuts a reply into a step a call. It makes up a text for
            # each, and repeats the reply's reasoning: the model wrote neither of those.
            is_cut = bool(calls) and content == f"Executed {calls[0].name} {calls[0].id}"
            is_repeat = is_cut and reasoning == last_reasoning
            last_reasoning = reasoning
            messages.append(
                Message(
                    "assistant", "" if is_cut else content, None if is_repeat else reasoning, calls
                )
            )
        else:
            calls = ()
            messages.append(observation(step["source"], step.get("message")))
        # A result that does not name its call answers the call in the same position.
        ids = (call.id for call in calls)
        for result in (step.get("observation") or {}).get("results") or ():
            in_position = next(ids, None)
            call_id = result.get("source_call_id") or in_position
            messages.append(
                observation("tool" if calls else "user", result.get("content"), call_id)
            )
    agent = data.get("agent") or {}
    return Trajectory(
        id,
        messages=messages,
        tools=agent.get("tool_definitions") or (),
        model=optional_text(agent.get("model_name")),
        metadata={"format": NAME, "agent": agent.get("name"), "session_id": data.get("session_id")},
    )
