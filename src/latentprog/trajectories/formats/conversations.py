"""Rows with `conversations`: ShareGPT's `from` and `value`, and Harbor's exported traces."""

import re
from typing import Any

from latentprog.trajectories.formats._omitted import counts_omissions
from latentprog.trajectories.formats._parts import decoded, split_reasoning, text_of
from latentprog.trajectories.formats._rows import run_of_row
from latentprog.trajectories.formats._tools import as_functions, tools_of
from latentprog.trajectories.formats.chat_rows import messages_of
from latentprog.trajectories.trajectory import Trajectory

NAME = "conversations"

_KEYS = ("conversations", "conversation")
_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}
_SPEAKER_FIELD = re.compile(r'\s*\[\s*\{.*?"(from|role)"', re.DOTALL)


def matches(data: Any) -> bool:
    return _turns(data) is not None


@counts_omissions
def to_trajectory(data: dict[str, Any] | list[Any], *, id: str) -> Trajectory:
    """The same as a chat row, under other names. Harbor's `task` is the task id."""
    row = data if isinstance(data, dict) else {}
    entries = [turn if turn.get("role") else _entry(turn) for turn in decoded(_turns(data))]
    tools = as_functions(tools_of(row.get("tools") or row.get("tool_definitions")))
    # Harbor also writes the tools into the first message, and the model saw them only once.
    if str(entries[0].get("content")).startswith("<tools>"):
        tools = []
    run = run_of_row(row, id, messages_of(entries), tools, {"format": NAME})
    return run.with_task_id(run.task_id or run.metadata.get("task"))


def _turns(data: Any) -> Any:
    """The list of turns, or its JSON text."""
    is_row = isinstance(data, dict)
    for turns in [data.get(key) for key in _KEYS] if is_row else [data]:
        if isinstance(turns, list) and turns and isinstance(turns[0], dict):
            if {"from", "value"} <= turns[0].keys() or (
                is_row and turns[0].keys() & {"from", "role"}
            ):
                return turns
        elif isinstance(turns, str) and _SPEAKER_FIELD.match(turns):
            return turns
    return None


def _entry(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn as OpenAI's chat API writes it."""
    speaker, text = turn["from"], turn.get("value")
    entry = {**turn, "role": _ROLES.get(speaker, speaker), "content": text}
    if speaker != "function_call":
        return entry
    calls, reasoning = split_reasoning(text_of(text), None)
    try:
        parsed = decoded(calls)
    except ValueError:  # the calls are in tags, or the model wrote them badly
        return entry
    calls_made = parsed if isinstance(parsed, list) else [parsed]
    return entry | {"content": "", "reasoning": reasoning, "tool_calls": calls_made}
