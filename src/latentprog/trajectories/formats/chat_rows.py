"""Rows of chat data sets, such as SWE-smith, SWE-Gym, SWE-Master and Nebius's."""

import dataclasses
import re
from contextlib import suppress
from typing import Any

from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import (
    action_calls,
    decoded,
    observation,
    openai_calls,
    reasoning_of,
    role_of,
    split_parts,
    split_reasoning,
    text_of,
    tool_call,
    without_nulls,
)
from latentprog.trajectories.formats._rows import run_of_row
from latentprog.trajectories.formats._tools import as_functions, tools_of
from latentprog.trajectories.formats.mini_swe_agent import v1_messages, v2_messages
from latentprog.trajectories.messages import Message, ToolCall
from latentprog.trajectories.trajectory import Trajectory

NAME = "messages"

_CHAT_KEYS = ("messages", "input", "trajectory")
_ROLE_FIELD = re.compile(r'\s*\[\s*\{.*?"role"', re.DOTALL)
# The fields of a message that are read, then those that repeat its content or describe it.
_FIELDS = (
    "role content text system_prompt refusal tool_calls function_call tool_call_id reasoning "
    "reasoning_content reasoning_details thinking thinking_blocks from value "
    "action agent annotations cache_control created_at cutoff_date extra finish_reason id "
    "message_type metadata model name phase provider_specific_fields source status stop_reason "
    "thought timestamp tool_call_ids type usage"
)
_KNOWN_FIELDS = frozenset(_FIELDS.split())


def matches(data: Any) -> bool:
    return _chat(data) is not None


@counts_omissions
def to_trajectory(data: dict[str, Any] | list[Any], *, id: str) -> Trajectory:
    """A row with a chat, or the bare chat."""
    row = data if isinstance(data, dict) else {}
    tools = tools_of(row.get("tools")) or as_functions(tools_of(row.get("functions")))
    return run_of_row(row, id, messages_of(decoded(_chat(data))), tools, {"format": NAME})


def _chat(data: Any) -> Any:
    """The list of messages, or its JSON text."""
    for chat in [data.get(key) for key in _CHAT_KEYS] if isinstance(data, dict) else [data]:
        if isinstance(chat, list) and chat and isinstance(chat[0], dict) and "role" in chat[0]:
            return chat
        if isinstance(chat, str) and _ROLE_FIELD.match(chat):
            return chat
    return [] if isinstance(data, dict) and data.get("messages") == [] else None


def messages_of(entries: list[dict[str, Any]]) -> list[Message]:
    """A chat as OpenAI's or Anthropic's API writes it."""
    # mini-swe-agent's chats are also published without their envelope.
    if entries and entries[-1].get("role") == "exit":
        return v2_messages(entries)
    if any(map(_has_returncode, entries[2:8])):
        return v1_messages(entries)
    messages: list[Message] = []
    failed = set()
    for entry in entries:
        content = entry.get("content") or entry.get("text") or entry.get("system_prompt")
        role = role_of(entry["role"])
        if not _KNOWN_FIELDS.issuperset(entry):
            for key in entry.keys() - _KNOWN_FIELDS:
                omit(
                    f"field {key!r}", isinstance(entry[key], str | list | dict) and bool(entry[key])
                )
        if role == "assistant":
            messages.append(_turn(entry, content or entry.get("refusal")))
        elif isinstance(content, list) and (results := list(filter(_is_result, content))):
            messages += [observation("tool", r.get("content"), r["tool_use_id"]) for r in results]
            failed |= {result["tool_use_id"] for result in results if result.get("is_error")}
            if text := text_of([part for part in content if not _is_result(part)]):
                messages.append(Message("user", text))
        else:
            messages.append(Message(role, text_of(content), None, (), entry.get("tool_call_id")))
    is_padded = _is_padded(entries, messages)
    return [_tidied(m, failed, is_padded) for m in messages] if failed or is_padded else messages


def _has_returncode(entry: dict[str, Any]) -> bool:
    content = entry.get("content")
    text = content[0] if isinstance(content, list) and content else content
    text = text.get("text") if isinstance(text, dict) else text
    return entry["role"] == "user" and isinstance(text, str) and text.startswith("<returncode>")


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _turn(entry: dict[str, Any], content: Any) -> Message:
    text, thinking, uses = split_parts(content)
    calls = openai_calls(entry) or uses
    if entry["role"] == "ai" and text.count("```") >= 2:  # Nebius's rows end in a fenced action
        calls = calls or action_calls(text.rsplit("```", 2)[1])
    text, reasoning = split_reasoning(text, reasoning_of(entry) or thinking)
    return Message("assistant", text, reasoning, calls or _written_calls(text))


def _is_padded(entries: list[dict[str, Any]], messages: list[Message]) -> bool:
    """A table store gives all messages the same fields, and all calls the same arguments."""
    first = entries[0] if entries else {}
    content = first.get("content")
    part = content[0] if isinstance(content, list) and content else None
    if None not in first.values() and not (isinstance(part, dict) and None in part.values()):
        return False
    given = [c.arguments for m in messages for c in m.tool_calls if isinstance(c.arguments, dict)]
    return bool(given) and all(each.keys() == given[0].keys() for each in given)


def _tidied(message: Message, failed: set[str], is_padded: bool) -> Message:
    calls = tuple(
        tool_call(
            call.name,
            without_nulls(call.arguments) if is_padded else call.arguments,
            call.id,
            call.inline,
            is_error=call.id in failed,
        )
        for call in message.tool_calls
    )
    return dataclasses.replace(message, tool_calls=calls) if calls else message


def _written_calls(text: str) -> tuple[ToolCall, ...]:
    """Calls as `<function=name><parameter=key>value...` text, or as JSON in `<tool_call>` tags."""
    if "<" not in text:
        return ()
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
    for call in () if calls else text.split("<tool_call>")[1:]:
        with suppress(ValueError, KeyError, TypeError):  # a malformed call stays as text
            written = decoded(call.partition("</tool_call>")[0])
            calls.append(tool_call(written["name"], written.get("arguments"), None, True))
    return tuple(calls)
