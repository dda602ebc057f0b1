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
    for step in data["steps"]:
        if step["source"] == "agent":
            calls = tuple(
                tool_call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
                for call in step.get("tool_calls") or ()
            )
            reasoning = text_of(step.get("reasoning_content")) or None
            messages.append(Message("assistant", text_of(step.get("message")), reasoning, calls))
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
