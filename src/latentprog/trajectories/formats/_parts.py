"""What the readers share: chat messages as OpenAI's API writes them, and tool calls."""

import json
from collections.abc import Mapping
from typing import Any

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
_SHELLS = {"bash", "Bash", "execute_bash", "run", "run_shell_command", "shell", "terminal"}


def role_of(name: str) -> Role:
    if name not in _ROLES:
        raise ValueError(f"a message has the role {name!r}, not one of {', '.join(_ROLES)}")
    return _ROLES[name]


def text_of(content: Any) -> str:
    """The text of a string, of null, or of a list of parts. Images have none."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise ValueError(f"a message's content is not text or a list of parts: {content!r:.60}")
    return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)


def optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


def reasoning_of(message: Mapping[str, Any]) -> str | None:
    """The reasoning that a provider returned beside a reply's content."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        return reasoning
    blocks = message.get("thinking_blocks")
    return "".join(block.get("thinking") or "" for block in blocks) or None if blocks else None


def split_reasoning(text: str, reasoning: str | None) -> tuple[str, str | None]:
    """The visible text and the reasoning of a reply that may open with a `<think>` block."""
    if text.startswith("<think>") and (end := text.find("</think>")) > 0:
        return text[end + len("</think>") :].lstrip("\n"), reasoning or text[len("<think>") : end]
    return text, reasoning


def decoded(value: Any) -> Any:
    """A field that some writers store as JSON text."""
    return parse(value.encode()) if isinstance(value, str) and value else value


def tool_call(
    name: str,
    arguments: Any,
    id: str | None = None,
    inline: bool = False,
    returncode: int | None = None,
) -> ToolCall:
    """A call whose arguments are an object, or the JSON text of one."""
    if isinstance(arguments, str):
        try:
            parsed = parse(arguments.encode())
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            return ToolCall(name, arguments, id, inline)
        arguments = parsed
    arguments = arguments or {}
    if not isinstance(arguments, dict):
        return ToolCall(name, json.dumps(arguments), id, inline)
    command = arguments.get("command") if name in _SHELLS else None
    returncode = None if returncode is None else int(returncode)
    return ToolCall(
        name, arguments, id, inline, command if isinstance(command, str) else None, returncode
    )


def openai_calls(
    message: Mapping[str, Any], returncodes: Mapping[str | None, int | None] = {}
) -> tuple[ToolCall, ...]:
    """A message's `tool_calls`, with the return codes that are known by call id."""
    if not message.get("tool_calls"):
        return ()
    calls = []
    for call in message["tool_calls"]:
        function, id = call.get("function") or call, call.get("id")
        arguments = function.get("arguments")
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
