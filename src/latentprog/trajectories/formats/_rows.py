"""The columns that data sets keep beside a conversation."""

import re
from typing import Any

from latentprog.trajectories.formats._diffs import submitted_diff
from latentprog.trajectories.formats._omitted import omit
from latentprog.trajectories.formats._parts import optional_text, small_fields, text_of
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory

_SYSTEM_KEYS = ("system", "system_prompt")
_REPLY_KEYS = ("output", "completion", "response", "choices", "chosen")
# A `patch` is left out, since many are the task's own solution, or another task's.
_SUBMISSION_KEYS = ("submission", "model_patch", "git_patch", "generated_patch")
_NUMBERED_ROLLOUT = re.compile(r"([\w.-]{1,99}__[\w.-]{1,99}-\d+)_\d+")


def run_of_row(
    row: dict[str, Any],
    id: str,
    messages: list[Message],
    tools: list[dict[str, Any]],
    metadata: dict[str, Any],
) -> Trajectory:
    """A conversation as a run, with its row's system prompt, task, outcome and submission."""
    if messages and messages[-1].role != "assistant":
        for key in filter(row.get, _REPLY_KEYS):
            omit(f"column {key!r}")
    resolved = row.get("target") if row.get("resolved") is None else row["resolved"]
    return Trajectory(
        id,
        task_id=_task_id(row),
        messages=_with_system(row, messages),
        tools=tools,
        submission=_submission(row),
        labels={"resolved": resolved} if resolved in (True, False) else {},
        exit_status=optional_text(row.get("exit_status")),
        model=optional_text(row.get("model") or row.get("model_name")),
        metadata=small_fields(row) | metadata,
    )


def _with_system(row: dict[str, Any], messages: list[Message]) -> list[Message]:
    key = next(filter(row.get, _SYSTEM_KEYS), None)
    if key is None or not isinstance(row[key], str | list):
        return messages
    system = text_of(row[key])
    if not messages or messages[0].role != "system":
        return [Message("system", system), *messages]
    omit(f"column {key!r}", system not in messages[0].content)
    return messages


def _task_id(row: dict[str, Any]) -> Any:
    """SWE-Gym numbers a task's rollouts in their ids, which would split the task."""
    task_id = row.get("task_id") if row.get("instance_id") is None else row["instance_id"]
    numbered = _NUMBERED_ROLLOUT.fullmatch(str(task_id))
    return numbered[1] if numbered else task_id


def _submission(row: dict[str, Any]) -> str | None:
    result = row.get("test_result")
    fields = row | result if isinstance(result, dict) else row
    diffs = (submitted_diff(fields[key]) for key in _SUBMISSION_KEYS if key in fields)
    return next(filter(None, diffs), None)
