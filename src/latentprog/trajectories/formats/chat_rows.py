"""Rows of chat data sets, such as SWE-smith, SWE-Gym, SWE-Master and Nebius's."""

import re
from typing import Any

from latentprog.trajectories.formats._diffs import submitted_diff
from latentprog.trajectories.formats._parts import (
    action_calls,
    decoded,
    observation,
    openai_calls,
    optional_text,
    reasoning_of,
    role_of,
    small_fields,
    split_reasoning,
    text_of,
    tool_call,
)
from latentprog.trajectories.formats.mini_swe_agent import v1_messages, v2_messages
from latentprog.trajectories.messages import Message, ToolCall
from latentprog.trajectories.trajectory import Trajectory

NAME = "messages"

_CHAT_KEYS = ("messages", "input", "trajectory")
_SUBMISSION_KEYS = ("submission", "model_patch", "git_patch", "generated_patch")
_NUMBERED_ROLLOUT = re.compile(r"([\w.-]{1,99}__[\w.-]{1,99}-\d+)_\d+")
_ROLE_FIELD = re.compile(r'\s*\[\s*\{.*?"role"', re.DOTALL)


def matches(data: Any) -> bool:
    # OpenHands logs each request to its model, chat and all, beside the runs.
    is_log = isinstance(data, dict) and "response" in data and "kwargs" in data
    return not is_log and _chat(data) is not None


def to_trajectory(data: dict[str, Any] | list[Any], *, id: str) -> Trajectory:
    """A row with a chat, or the bare chat. A `patch` field is dropped, since many are wrong."""
    row = data if isinstance(data, dict) else {}
    resolved = row.get("resolved", row.get("target"))
    return Trajectory(
        id,
        task_id=_task_id(row),
        messages=_messages(decoded(_chat(data))),
        tools=decoded(row.get("tools")) or (),
        submission=_submission(row),
        labels={"resolved": resolved} if resolved in (True, False) else {},
        exit_status=optional_text(row.get("exit_status")),
        model=optional_text(row.get("model") or row.get("model_name")),
        metadata=small_fields(row) | {"format": NAME},
    )


def _task_id(row: dict[str, Any]) -> Any:
    """SWE-Gym numbers a task's rollouts in their ids, which would split the task."""
    task_id = row.get("instance_id", row.get("task_id"))
    numbered = _NUMBERED_ROLLOUT.fullmatch(str(task_id))
    return numbered[1] if numbered else task_id


def _submission(row: dict[str, Any]) -> str | None:
    result = row.get("test_result")
    fields = row | result if isinstance(result, dict) else row
    return next(filter(None, (submitted_diff(fields.get(key)) for key in _SUBMISSION_KEYS)), None)


def _chat(data: Any) -> Any:
    """The list of messages, or its JSON text."""
    for chat in [data.get(key) for key in _CHAT_KEYS] if isinstance(data, dict) else [data]:
        if isinstance(chat, list) and chat and isinstance(chat[0], dict) and "role" in chat[0]:
            return chat
        if isinstance(chat, str) and _ROLE_FIELD.match(chat):
            return chat
    return [] if isinstance(data, dict) and data.get("messages") == [] else None


def _messages(entries: list[dict[str, Any]]) -> list[Message]:
    # mini-swe-agent's chats are also published without their envelope.
    if entries and entries[-1].get("role") == "exit":
        return v2_messages(entries)
    if any(
        e["role"] == "user" and text_of(e.get("content")).startswith("<returncode>")
        for e in entries[2:8]
    ):
        return v1_messages(entries)
    messages = []
    for entry in entries:
        content = entry.get("content") or entry.get("text") or entry.get("system_prompt")
        role = role_of(entry["role"])
        if role == "assistant":
            messages.append(_turn(entry, content))
        elif isinstance(content, list) and (results := _parts(content, "tool_result")):
            messages += [observation("tool", r.get("content"), r["tool_use_id"]) for r in results]
            if text := text_of(content):
                messages.append(Message("user", text))
        else:
            messages.append(Message(role, text_of(content), None, (), entry.get("tool_call_id")))
    return messages


def _turn(entry: dict[str, Any], content: Any) -> Message:
    text, reasoning, calls = text_of(content), reasoning_of(entry), openai_calls(entry)
    if isinstance(content, list):  # Anthropic's API keeps reasoning and calls among the parts
        thinking = "".join(part["thinking"] for part in _parts(content, "thinking"))
        reasoning = reasoning or thinking or None
        uses = _parts(content, "tool_use")
        calls = calls or tuple(tool_call(use["name"], use["input"], use["id"]) for use in uses)
    if entry["role"] == "ai" and text.count("```") >= 2:  # Nebius's rows end in a fenced action
        calls = calls or action_calls(text.rsplit("```", 2)[1])
    text, reasoning = split_reasoning(text, reasoning)
    return Message("assistant", text, reasoning, calls or _written_calls(text))


def _parts(content: list[Any], kind: str) -> list[dict[str, Any]]:
    return [part for part in content if isinstance(part, dict) and part.get("type") == kind]


def _written_calls(text: str) -> tuple[ToolCall, ...]:
    """Calls of the form `<function=name><parameter=key>value</parameter></function>`."""
    calls = []
    for call in text.split("<function=")[1:]:
        body, closed, _ = call.partition("</function>")
        if closed:
            name, *parameters = body.split("<parameter=")
            arguments = {}
            for parameter in parameters:
                key, _, value = parameter.partition(">")
                arguments[key] = value.rpartition("</parameter>")[0]
            calls.append(tool_call(name.partition(">")[0], arguments, None, True))
    return tuple(calls)
