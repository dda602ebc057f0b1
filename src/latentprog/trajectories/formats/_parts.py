"""What the readers share: chat messages as OpenAI's API writes them, and tool calls."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from latentprog.trajectories.formats._omitted import omit
from latentprog.trajectories.formats._shells import SHELLS, command_of
from latentprog.trajectories.json_files import parse
from latentprog.trajectories.messages import Message, Role, ToolCall

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MEDIA = {"image": "images", "screenshot": "images", "audio": "audio", "video": "video"}


def role_of(name: str) -> Role:
    if name not in _ROLES:
        raise ValueError(f"a message has the role {name!r}, not one of {', '.join(_ROLES)}")
    return _ROLES[name]


def text_of(content: Any) -> str:
    """The text of a string, of null, or of a list of parts. Other parts are counted as omitted."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise ValueError(f"a message's content is not text or a list of parts: {content!r:.60}")
    texts = []
    for part in content:
        text = part if isinstance(part, str) else part.get("text", part.get("refusal"))
        if text is not None:
            texts.append(text)
        elif part.get("type") != "text":
            kind = str(part.get("type") or next(iter(part), "empty"))
            omit(next((_MEDIA[word] for word in _MEDIA if word in kind), f"{kind} parts"))
    return "".join(texts)


def split_parts(content: Any) -> tuple[str, str | None, tuple[ToolCall, ...]]:
    """The text, reasoning and calls of a reply, where an API keeps them all among its parts."""
    if not isinstance(content, list):
        return text_of(content), None, ()
    said, reasoning, calls = [], "", []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "redacted_thinking", "reasoning"):
            reasoning += thought_of(part)
        elif kind == "tool_use" and not part.get("tool_type"):  # with one, the server ran it
            calls.append(tool_call(part["name"], part["input"], part["id"]))
        else:
            said.append(part)
    return text_of(said), reasoning or None, tuple(calls)


def thought_of(part: Mapping[str, Any] | str) -> str:
    """The readable text of one block of reasoning, under any provider's name for it."""
    if isinstance(part, str):
        return part
    keys = ("summary",) if part.get("redacted") else ("thinking", "reasoning", "text", "summary")
    thought = text_of(next(filter(None, map(part.get, keys)), None))
    if not thought and (part.get("signature") or part.get("data") or part.get("redacted")):
        omit("encrypted reasoning")
    return thought


def as_context(message: Message) -> Message:
    """A message that the model saw but did not write here, so that it must not be a step."""
    if message.role in ("system", "user"):
        return message
    calls = [
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for call in message.tool_calls
        if not call.inline
    ]
    return Message("user", "\n".join(filter(None, [message.reasoning, message.content, *calls])))


def optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


def reasoning_of(message: Mapping[str, Any]) -> str | None:
    """The reasoning that a provider returned beside a reply's content."""
    reasoning = (
        message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    )
    if isinstance(reasoning, str):
        return reasoning
    blocks = message.get("thinking_blocks") or message.get("reasoning_details") or reasoning
    if not isinstance(blocks, list | dict):
        return None
    return "".join(map(thought_of, blocks if isinstance(blocks, list) else [blocks])) or None


def split_reasoning(text: str, reasoning: str | None) -> tuple[str, str | None]:
    """The visible text and the reasoning of a reply that may open with a `<think>` block."""
    if text.startswith("<think>") and (end := text.find("</think>")) > 0:
        return text[end + len("</think>") :].lstrip("\n"), reasoning or text[len("<think>") : end]
    return text, reasoning


def decoded(value: Any) -> Any:
    """A field that some writers store as JSON text."""
    return parse(value.encode()) if isinstance(value, str) and value else value


def without_nulls(value: Any) -> Any:
    """A value without the null fields that a table store pads its objects with, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | np.ndarray):  # pandas keeps lists as arrays
        return [without_nulls(each) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def tool_call(
    name: str,
    arguments: Any,
    id: str | None = None,
    inline: bool = False,
    returncode: int | None = None,
    is_error: bool = False,
) -> ToolCall:
    """A call whose arguments are an object, or the JSON text of one."""
    returncode = None if returncode is None else int(returncode)
    if isinstance(arguments, str):
        try:
            parsed = parse(arguments.encode())
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            return ToolCall(name, arguments, id, inline, None, returncode, is_error)
        arguments = parsed
    arguments = arguments or {}
    if not isinstance(arguments, dict):
        return ToolCall(name, json.dumps(arguments), id, inline, None, returncode, is_error)
    command = command_of(arguments) if name in SHELLS else None
    return ToolCall(name, arguments, id, inline, command, returncode, is_error)


def openai_calls(
    message: Mapping[str, Any], returncodes: Mapping[str | None, int | None] = {}
) -> tuple[ToolCall, ...]:
    """A message's `tool_calls` or older `function_call`, with the return codes known by id."""
    given = message.get("tool_calls") or message.get("function_call")
    if not given:
        return ()
    given, calls = decoded(given) or (), []
    for call in [given] if isinstance(given, dict) else given:
        function, id = call.get("function") or call, call.get("id")
        if isinstance(function, str):  # Inspect's way
            function = call | {"name": function}
        function = call.get("custom") or function
        arguments = function.get("arguments")
        if arguments is None:
            arguments = function.get("args") or function.get("input") or function.get("parameters")
        calls.append(tool_call(function["name"], arguments, id, False, returncodes.get(id)))
    return tuple(calls)


def action_calls(action: str) -> tuple[ToolCall, ...]:
    """SWE-agent's action as text. It is no shell command, since it may be the agent's `edit`."""
    action = action.strip()
    return (ToolCall(action.split(maxsplit=1)[0], action, inline=True),) if action else ()


def observation(role: str, content: Any, call_id: str | None = None) -> Message:
    """A message that the model did not write."""
    return Message(role_of(role), text_of(content), None, (), call_id)


def small_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers, flags and short strings of an object, which are cheap to keep as metadata."""
    return {
        key: value
        for key, value in row.items()
        if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 200)
    }
