"""SWE-agent's `.traj` files, in the 0.x and 1.x layouts."""

from typing import Any

from latentprog.trajectories.formats._parts import (
    decoded,
    observation,
    openai_calls,
    optional_text,
    reasoning_of,
    text_of,
    versions_from_diffs,
)
from latentprog.trajectories.messages import Message, ToolCall
from latentprog.trajectories.trajectory import Trajectory
from latentprog.trajectories.versions import ProgramVersion

NAME = "swe-agent"


def matches(data: Any) -> bool:
    return isinstance(data, dict) and "trajectory" in data and "history" in data


def to_trajectory(data: dict[str, Any], *, id: str) -> Trajectory:
    """The steps come from `history`, which is the chat. The task id is the file's name."""
    messages = []
    turns = []
    for entry in data["history"]:
        content = text_of(entry["content"])
        if entry.get("is_demo"):
            # The model saw a demonstration but did not write it, so none of it may be a step.
            messages.append(Message("user", content))
        elif entry["role"] == "assistant":
            turns.append(entry)
            messages.append(Message("assistant", content, reasoning_of(entry), _calls(entry)))
        else:
            call_id = next(iter(entry.get("tool_call_ids") or ()), None)
            messages.append(observation(entry["role"], content, call_id))
    config = decoded(data.get("replay_config")) or {}
    return Trajectory(
        id,
        task_id=_task_id(id, config),
        messages=messages,
        versions=_versions(turns, data["trajectory"]),
        exit_status=optional_text((data.get("info") or {}).get("exit_status")),
        model=optional_text(((config.get("agent") or {}).get("model") or {}).get("name")),
        metadata={"format": NAME},
    )


def _task_id(id: str, config: dict[str, Any]) -> str | None:
    """The file's name, unless the run's settings show that it was renamed from the task's id."""
    name = id.rpartition("/")[2]
    stated = (config.get("problem_statement") or {}).get("id")
    if stated and "__" in str(stated):
        return str(stated)
    return None if "#" in name else name


def _calls(turn: dict[str, Any]) -> tuple[ToolCall, ...]:
    if calls := openai_calls(turn):
        return calls
    # An action may be one of the agent's own commands, such as `edit`, so it is no shell command.
    action = text_of(turn.get("action")).strip()
    return (ToolCall(action.split(maxsplit=1)[0], action, inline=True),) if action else ()


def _versions(turns: list[dict[str, Any]], steps: list[dict[str, Any]]) -> list[ProgramVersion]:
    """The `diff_state` tool's diffs. `trajectory` also lists retries, which the chat lacks."""
    diffs: list[str | None] = []
    remaining = iter(steps)
    if any("diff" in (step.get("state") or ()) for step in steps):
        for turn in turns:
            action = text_of(turn.get("action")).strip()
            step = next((s for s in remaining if text_of(s["action"]).strip() == action), None)
            if step is None:
                raise ValueError(f"the action {action!r:.60} is in `history` but not `trajectory`")
            diff = (decoded(step.get("state")) or {}).get("diff")
            # The tool strips the diff's last newline, without which git refuses it.
            diffs.append(diff + "\n" if diff and not diff.endswith("\n") else diff)
    return versions_from_diffs(diffs)
