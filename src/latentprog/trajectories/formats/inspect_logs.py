"""Inspect's logs, as JSON or as `.eval`, and samples that were taken out of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latentprog._extras import needs_extra
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import (
    as_context,
    decoded,
    optional_text,
    role_of,
    small_fields,
    split_parts,
    text_of,
    tool_call,
)
from latentprog.trajectories.formats._tools import as_functions
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory

NAME = "inspect"

_ATTACHMENT = "attachment://"
_SCHEMA_KEYS = ("name", "description", "parameters")
_VERDICTS = {"C": True, "I": False}


def is_log(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("eval"), dict) and "version" in data


def samples(log: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A log's samples, each with what it needs of the header and of its bulky events."""
    header = {key: log["eval"].get(key) for key in ("task", "model")}
    for sample in log.get("samples") or ():
        events = sample.get("events") or ()
        kept = [event for event in events if event.get("event") == "compaction"]
        kept += [{"tools": event["tools"]} for event in events if event.get("tools")][:1]
        yield sample | {"eval": header, "events": kept, "events_data": None, "store": None}


def archived_samples(path: Path) -> Iterator[dict[str, Any]]:
    """The samples of an `.eval` file, whose layout is Inspect's to change."""
    with needs_extra("inspect"):
        from inspect_ai.log import read_eval_log
    try:
        log = read_eval_log(path, format="eval", exclude_fields={"store", "events_data"})
    except Exception as error:  # it lets the errors of zip, zstd and pydantic through
        raise ValueError(f"Inspect cannot read it ({error!s:.200})") from error
    header = {"task": log.eval.task, "model": log.eval.model}
    events = {"__all__": {"event", "tools"}}
    fields = dict.fromkeys(
        ["id", "epoch", "messages", "scores", "metadata", "error", "limit"], True
    )
    for sample in log.samples or ():
        row = sample.model_dump(
            mode="json", exclude_none=True, include=fields | {"attachments": True, "events": events}
        )
        yield from samples({"eval": header, "samples": [row]})


def matches(data: Any) -> bool:
    if not isinstance(data, dict) or "epoch" not in data:
        return False
    return {"id", "messages"} <= data.keys() and ("target" in data or "eval" in data)


@counts_omissions
def to_trajectory(sample: dict[str, Any], *, id: str) -> Trajectory:
    """A sample is a task, and each of its epochs is a rollout."""
    attachments, header = sample.get("attachments") or {}, sample.get("eval") or {}
    events = sample.get("events") or ()
    offered: Any = next((event["tools"] for event in events if event.get("tools")), [])
    tools = [{key: tool[key] for key in _SCHEMA_KEYS if key in tool} for tool in offered]
    omit("compactions", sum(event.get("event") == "compaction" for event in events))
    scores = {name: score["value"] for name, score in (sample.get("scores") or {}).items()}
    # A number may score anything, so only a single scorer's "correct" or "incorrect" is an outcome.
    verdict = _VERDICTS.get(str(*scores.values())) if len(scores) == 1 else None
    limit = (sample.get("limit") or {}).get("type")
    return Trajectory(
        id,
        task_id=sample["id"],
        messages=_messages(decoded(sample["messages"]) or [], attachments),
        tools=as_functions(_resolved(tools, attachments)),
        labels={} if verdict is None else {"resolved": verdict},
        exit_status="error" if sample.get("error") else limit and f"{limit} limit",
        model=optional_text(header.get("model") or (sample.get("output") or {}).get("model")),
        metadata=small_fields(sample.get("metadata") or {})
        | small_fields({"task": header.get("task"), "epoch": sample["epoch"]})
        | {"format": NAME, "scores": scores},
    )


def _messages(entries: list[dict[str, Any]], attachments: dict[str, str]) -> list[Message]:
    failed = {entry.get("tool_call_id") for entry in entries if entry.get("error")}
    messages = []
    for entry in entries:
        content = _resolved(entry.get("content"), attachments)
        if entry["role"] == "assistant":
            calls = tuple(
                tool_call(
                    call["function"],
                    _resolved(call.get("arguments"), attachments),
                    call.get("id"),
                    is_error=call.get("id") in failed,
                )
                for call in entry.get("tool_calls") or ()
            )
            text, reasoning, _ = split_parts(content)
            message = Message("assistant", text, reasoning, calls)
        elif entry["role"] == "tool":
            error = entry.get("error")  # which Inspect sends in place of the content
            text = f"Error: {error['message']}" if error else text_of(content)
            message = Message("tool", text, None, (), entry.get("tool_call_id"))
        else:
            message = Message(role_of(entry["role"]), text_of(content))
        # The data set's own assistant messages are examples, which the model did not write.
        messages.append(as_context(message) if entry.get("source") == "input" else message)
    return messages


def _resolved(value: Any, attachments: dict[str, str]) -> Any:
    """A value with the long texts that Inspect keeps apart put back."""
    if isinstance(value, str):
        if not value.startswith(_ATTACHMENT):
            return value
        if (text := attachments.get(value.removeprefix(_ATTACHMENT))) is None:
            omit("attachments")
        return text or value
    if isinstance(value, list):
        return [_resolved(each, attachments) for each in value]
    if isinstance(value, dict):
        return {key: _resolved(each, attachments) for key, each in value.items()}
    return value
