"""Items of OpenAI's Responses API, as a row's `input` and `output` or as a bare list."""

import json
from typing import Any, TypeGuard

from latentprog.trajectories.formats._conversation import Conversation, Reply
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import decoded, observation, text_of
from latentprog.trajectories.formats._rows import run_of_row
from latentprog.trajectories.formats._shells import SHELLS, returncode_in
from latentprog.trajectories.formats._tools import as_functions, tools_of
from latentprog.trajectories.trajectory import Trajectory

NAME = "responses"

_ITEM_KEYS = ("input", "items", "messages")
_WITHOUT_IDS = ("reasoning", "web_search_call")
_ARGUMENT_KEYS = ("arguments", "input", "action", "operation")

Item = dict[str, Any]


def matches(data: Any) -> bool:
    output = data.get("output") if isinstance(data, dict) and data.get("input") else None
    if _are_items(output) and output[0].get("type"):
        return True
    # A chat gives every entry a role, and mini-swe-agent ends its items with one of its own.
    items = _input(data)
    if not _are_items(items) or items[-1].get("role") == "exit":
        return False
    return any(not item.get("role") and item.get("type") for item in items)


@counts_omissions
def to_trajectory(data: dict[str, Any] | list[Item], *, id: str) -> Trajectory:
    """Adjacent items of the model's are one step."""
    row = data if isinstance(data, dict) else {}
    given, output = _input(data), row.get("output")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    conversation = Conversation()
    for item in [*items, *output] if isinstance(output, list) else items:
        add_item(conversation, item)
    # The output is read by now, and the instructions are what other rows call the system prompt.
    row = row | {"system": row.get("instructions") or row.get("system")}
    if isinstance(output, list):
        del row["output"]
    tools = as_functions(tools_of(row.get("tools")))
    return run_of_row(row, id, conversation.messages(), tools, conversation.metadata(format=NAME))


def _input(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    items: Any = next(filter(None, map(data.get, _ITEM_KEYS)), [])
    is_json = isinstance(items, str) and items.startswith('[{"') and '"call_id"' in items
    return decoded(items) if is_json else items


def _are_items(items: Any) -> TypeGuard[list[Item]]:
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return False
    first = items[0]
    is_item = first.get("role") or first.get("call_id") or first.get("type") in _WITHOUT_IDS
    return bool(is_item) and isinstance(items[-1], dict)


def add_item(conversation: Conversation, item: Item) -> None:
    """Add a message, a piece of a reply, or a result."""
    kind = item.get("type") or ("response" if item.get("object") == "response" else "message")
    if kind == "message" and item["role"] != "assistant":
        conversation.entries.append(observation(item["role"], item.get("content")))
    elif kind.endswith("_output"):
        _add_result(conversation, item)
    elif kind in ("message", "reasoning") or kind.endswith("_call"):
        last = conversation.entries[-1] if conversation.entries else None
        reply = last if isinstance(last, Reply) else conversation.new_reply()
        _add_to_reply(conversation, reply, item, kind)
    elif kind == "response":
        for part in item["output"]:
            add_item(conversation, part)
    else:
        omit(f"{kind} items")
        if kind.startswith("compaction"):
            conversation.compact()


def _add_to_reply(conversation: Conversation, reply: Reply, item: Item, kind: str) -> None:
    if kind == "message":
        reply.content += text_of(item.get("content"))
        omit("field 'tool_calls'", bool(item.get("tool_calls")))
    elif kind == "reasoning":
        if parts := item.get("content") or item.get("summary"):
            reply.thoughts += [parts] if isinstance(parts, str) else [text_of([p]) for p in parts]
        elif item.get("encrypted_content"):
            omit("encrypted reasoning")
    else:
        arguments = next(filter(None, map(item.get, _ARGUMENT_KEYS)), None)
        name = item.get("name") or kind.removesuffix("_call")
        conversation.add_call(reply, name, arguments, item.get("call_id") or item.get("id"))
        if not item.get("call_id"):  # the server ran it, in the middle of the reply
            omit("results of the server's tools")


def _add_result(conversation: Conversation, item: Item) -> None:
    output: Any = item.get("output")
    returncode = None
    if item["type"] == "shell_call_output":
        returncode = output[-1]["outcome"].get("exit_code") if output else None
        output = [stream for each in output for stream in (each["stdout"], each["stderr"])]
    elif output is None and item.get("tools"):
        output = json.dumps(item["tools"])
    elif isinstance(output, dict):  # a screenshot, or early Codex's text with its `success`
        output = output.get("content", [output])
    text = text_of(output)
    if call := conversation.add_result(item.get("call_id") or item.get("id"), text):
        if returncode is None and (call.name in SHELLS or call.name == "apply_patch"):
            returncode = returncode_in(text, call.name)
        call.returncode, call.is_error = returncode, item.get("status") == "failed"
