"""mini-swe-agent: v1's fenced commands, and v2's text, tool calls and Responses API."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from latentprog.trajectories.formats._conversation import Conversation
from latentprog.trajectories.formats._diffs import submitted_diff
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import (
    observation,
    openai_calls,
    optional_text,
    reasoning_of,
    role_of,
    split_parts,
    text_of,
    tool_call,
)
from latentprog.trajectories.formats._served import TokenLog, turn_of
from latentprog.trajectories.formats.responses import add_item
from latentprog.trajectories.messages import Message, ToolCall
from latentprog.trajectories.trajectory import Trajectory

NAME = "mini-swe-agent"

# What v2 offers a model that calls tools. Its files do not hold it, but the model saw it.
BASH_TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Execute a bash command",
        "parameters": {
            "type": "object",
            "properties": {
                "command": {"type": "string", "description": "The bash command to execute"}
            },
            "required": ["command"],
        },
    },
}

_V1_ACTION = r"```bash\s*\n(.*?)\n```"
# The same matches, found a line at a time rather than a character at a time.
_FAST_V1_ACTION = re.compile(r"```bash\s*\n(.*+(?:\n(?!```).*+)*+)\n```")
_V1_REFUSAL = "Please always provide EXACTLY ONE"
_RETURNCODE = re.compile(r"<returncode>(-?\d+)</returncode>")
_SECRET = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS)($|_)", re.IGNORECASE)
_FOR_REPLAY = ("image", "cwd", "env", "timeout", "interpreter")


def matches(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    if str(data.get("trajectory_format")).startswith(NAME):
        return True
    # The earliest files have no format tag.
    return (
        "messages" in data and isinstance(data.get("info"), dict) and "submission" in data["info"]
    )


@counts_omissions
def to_trajectory(data: Mapping[str, Any], *, id: str, task_id: str | None = None) -> Trajectory:
    """Turn what `agent.serialize()` returns, or a saved file holds, into a run.

    Args:
        data: It is not changed.
        id: The run's id.
        task_id: By default, the `instance_id` that a batch runner adds.
    """
    info = data.get("info") or {}
    config = info.get("config") or {}
    is_v1 = data.get("trajectory_format") in (None, "mini-swe-agent-1")
    entries = data["messages"]
    if is_v1:
        # The agent ends the chat with its result as a user message, which no model saw.
        ends_in_result = (
            entries
            and entries[-1]["role"] == "user"
            and (text_of(entries[-1].get("content")) == info.get("submission"))
        )
        pattern = (config.get("agent") or {}).get("action_regex")
        messages = v1_messages(entries[:-1] if ends_in_result else entries, pattern)
        errors = sum(m.role == "assistant" and not m.tool_calls for m in messages)
    else:
        messages = v2_messages(entries)
        errors = [(e.get("extra") or {}).get("interrupt_type") for e in entries].count(
            "FormatError"
        )
    model = optional_text((config.get("model") or {}).get("model_name"))
    log = TokenLog(model)
    for entry in filter(_is_turn, entries):
        log.add(turn_of((entry.get("extra") or {}).get("response")))
    status = optional_text(info.get("exit_status"))
    calls_tools = any(not call.inline for message in messages for call in message.tool_calls)
    return Trajectory(
        id,
        task_id=data.get("instance_id") if task_id is None else task_id,
        messages=messages,
        tools=[BASH_TOOL] if calls_tools else [],
        # After a crash, the field holds the error, which may quote a diff.
        submission=submitted_diff(info.get("submission")) if status == "Submitted" else None,
        exit_status=status,
        tokens=log.tokens,
        model=model,
        metadata={
            "format": f"{NAME}-v{1 if is_v1 else 2}",
            "format_errors": errors,
            "environment": _for_replay(config.get("environment") or {}),
        },
    )


def _for_replay(environment: Mapping[str, Any]) -> dict[str, Any]:
    """Saved data sets get shared, so variables that are named like secrets are left out."""
    kept = {key: environment[key] for key in _FOR_REPLAY if key in environment}
    if kept.get("env"):
        kept["env"] = {name: text for name, text in kept["env"].items() if not _SECRET.search(name)}
    return kept


def v1_messages(entries: Sequence[Mapping[str, Any]], pattern: str | None = None) -> list[Message]:
    """A turn with exactly one fence ran it. Any other turn stays in the run, without a call."""
    find_commands = _action_pattern(pattern).findall
    texts = [*(text_of(entry.get("content")) for entry in entries), ""]
    messages = []
    for entry, (text, answer) in zip(entries, pairwise(texts), strict=True):
        if entry["role"] != "assistant":
            messages.append(Message(role_of(entry["role"]), text))
            continue
        commands = find_commands(text)
        calls: tuple[ToolCall, ...] = ()
        if len(commands) == 1 and not answer.startswith(_V1_REFUSAL):
            returned = _RETURNCODE.match(answer)
            calls = (_inline_call(commands[0].strip(), int(returned[1]) if returned else None),)
        messages.append(Message("assistant", text, _reasoning(entry), calls))
    return messages


def _action_pattern(pattern: str | None) -> re.Pattern[str]:
    if pattern is None or pattern == _V1_ACTION:
        return _FAST_V1_ACTION
    # A file must not be able to hang its reader with a pattern that backtracks without end.
    if re.search(r"\)[*+{]", pattern) or sum(map(pattern.count, "*+{")) > 4:
        raise ValueError(f"its action_regex {pattern!r:.80} has too many or nested repeats")
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"its action_regex is not valid ({error})") from error


def v2_messages(entries: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The conversation, without the closing "exit" entry, which no model saw."""
    messages = []
    for index, entry in enumerate(entries):
        if _is_turn(entry):
            messages.append(_v2_turn(entry, _results(entries, index + 1)))
        elif entry.get("type") == "function_call_output":
            messages.append(observation("tool", entry["output"], entry["call_id"]))
        elif entry["role"] != "exit":
            call_id = entry.get("tool_call_id")
            messages.append(observation(entry["role"], entry.get("content"), call_id))
    return messages


def _is_turn(entry: Mapping[str, Any]) -> bool:
    return entry.get("role") == "assistant" or entry.get("object") == "response"


def _results(entries: Sequence[Mapping[str, Any]], start: int) -> list[tuple[str | None, int]]:
    """The call id and return code of each result up to the next turn."""
    results = []
    for index in range(start, len(entries)):
        entry = entries[index]
        if _is_turn(entry):
            break
        extra = entry.get("extra")
        if extra and "returncode" in extra:
            results.append((entry.get("tool_call_id") or entry.get("call_id"), extra["returncode"]))
    return results


def _v2_turn(entry: Mapping[str, Any], results: list[tuple[str | None, int]]) -> Message:
    if entry.get("object") == "response":
        return _responses_turn(entry["output"], dict(results))
    calls = openai_calls(entry, dict(results))
    if not calls:
        returncodes = (returncode for _, returncode in results)
        actions = (entry.get("extra") or {}).get("actions") or ()
        calls = tuple(
            _inline_call(action["command"], next(returncodes, None)) for action in actions
        )
    text, thinking, _ = split_parts(entry.get("content"))
    return Message("assistant", text, _reasoning(entry) or thinking, calls)


def _responses_turn(items: list[dict[str, Any]], returncodes: dict[str | None, int]) -> Message:
    conversation = Conversation()
    reply = conversation.new_reply()
    for item in items:
        add_item(conversation, item)
    omit("results of the server's tools", len(conversation.entries) - 1)
    for call in reply.calls:
        call.returncode = returncodes.get(call.id)
    return reply.message(between_thoughts="")  # stores hold a digest of this text


def _inline_call(command: str, returncode: int | None) -> ToolCall:
    return tool_call("bash", {"command": command}, None, True, returncode)


def _reasoning(entry: Mapping[str, Any]) -> str | None:
    """Some runs keep it only in their copy of the provider's whole response."""
    response = (entry.get("extra") or {}).get("response")
    choices = response.get("choices") if isinstance(response, dict) else None
    return reasoning_of(entry) or (
        reasoning_of(choices[0].get("message") or {}) if choices else None
    )
