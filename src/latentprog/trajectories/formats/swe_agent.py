"""SWE-agent's `.traj` files, in the 0.x and 1.x layouts."""

from typing import Any

from latentprog.trajectories.formats._diffs import submitted_diff, unstripped, versions_from_diffs
from latentprog.trajectories.formats._omitted import counts_omissions
from latentprog.trajectories.formats._parts import (
    action_calls,
    as_context,
    decoded,
    observation,
    openai_calls,
    optional_text,
    reasoning_of,
    text_of,
)
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory
from latentprog.trajectories.versions import ProgramVersion

NAME = "swe-agent"


def matches(data: Any) -> bool:
    return isinstance(data, dict) and "trajectory" in data and "history" in data


@counts_omissions
def to_trajectory(data: dict[str, Any], *, id: str) -> Trajectory:
    """The steps come from `history`, which is the chat. The task id is the file's name."""
    messages = []
    turns = []
    for entry in data["history"]:
        content = text_of(entry.get("content"))
        if entry.get("is_demo"):
            # The model saw a demonstration but did not write it, so none of it may be a step.
            messages.append(as_context(Message("assistant", content, None, openai_calls(entry))))
        elif entry["role"] == "assistant":
            turns.append(entry)
            calls = openai_calls(entry) or action_calls(text_of(entry.get("action")))
            messages.append(Message("assistant", content, reasoning_of(entry), calls))
        else:
            call_id = next(iter(entry.get("tool_call_ids") or ()), None)
            messages.append(observation(entry["role"], content, call_id))
    config = decoded(data.get("replay_config")) or {}
    info = data.get("info") or {}
    return Trajectory(
        id,
        task_id=_task_id(id, config),
        messages=messages,
        versions=_versions(turns, data["trajectory"]),
        submission=submitted_diff(info.get("submission")),
        exit_status=optional_text(info.get("exit_status")),
        model=optional_text(((config.get("agent") or {}).get("model") or {}).get("name")),
        metadata={"format": NAME},
    )


def _task_id(id: str, config: dict[str, Any]) -> str | None:
    """The benchmark's id if the run's settings have one, or else the name of the run's own file."""
    stated = str((config.get("problem_statement") or {}).get("id"))
    name = id.rpartition("/")[2]
    return stated if "__" in stated else None if "#" in name else name


def _versions(turns: list[dict[str, Any]], steps: list[dict[str, Any]]) -> list[ProgramVersion]:
    """The `diff_state` tool's diffs. `trajectory` also lists retries, which the chat lacks."""
    diffs: list[str | None] = []
    remaining = iter(steps)
    if any(isinstance(step.get("state"), dict) and "diff" in step["state"] for step in steps):
        for turn in turns:
            action = text_of(turn.get("action")).strip()
            step = next((s for s in remaining if text_of(s["action"]).strip() == action), None)
            if step is None:
                raise ValueError(f"the action {action!r:.60} is in `history` but not `trajectory`")
            diff = (step.get("state") or {}).get("diff")
            diffs.append(diff and unstripped(diff))
    return versions_from_diffs(diffs)
