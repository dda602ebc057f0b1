"""ATIF, the Agent Trajectory Interchange Format that Harbor and Terminal-Bench write."""

from typing import Any

from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import (
    as_context,
    observation,
    optional_text,
    text_of,
    tool_call,
)
from latentprog.trajectories.formats._served import TokenLog, Turn, fits_usage
from latentprog.trajectories.messages import Message, ToolCall
from latentprog.trajectories.tokens import RecordedTokens
from latentprog.trajectories.trajectory import Trajectory

NAME = "atif"

Entry = dict[str, Any]


def matches(data: Any) -> bool:
    return isinstance(data, dict) and str(data.get("schema_version")).startswith("ATIF-")


@counts_omissions
def to_trajectory(data: dict[str, Any], *, id: str) -> Trajectory:
    """Each entry that the model wrote here is a step. The file has no task id or exit status."""
    entries = [entry for entry in data["steps"] if not _extra(entry).get("is_sidechain")]
    entries = entries or data["steps"]
    omit("messages of subagents", len(data["steps"]) - len(entries))
    omit("runs of subagents", len(data.get("subagent_trajectories") or ()))
    messages: list[Message] = []
    turns: list[Entry] = []
    compactions, last_reasoning = [], None
    for entry in entries:
        start = len(messages)
        calls: tuple[ToolCall, ...] = ()
        if entry["source"] == "agent":
            messages.append(turn := _turn(entry, last_reasoning))
            calls, last_reasoning = turn.tool_calls, entry.get("reasoning_content")
        elif entry["source"] == "system" and _is_event(entry):
            compactions.append(len(turns))
        else:
            # Many chat templates allow only one system message, at the start.
            is_late = entry["source"] == "system" and bool(messages)
            messages.append(
                observation("user" if is_late else entry["source"], entry.get("message"))
            )
        if results := (entry.get("observation") or {}).get("results"):
            messages += _results(results, calls)
        if entry["source"] == "agent" and _is_own(entry):
            turns.append(entry)
        elif entry["source"] == "agent":
            messages[start:] = map(as_context, messages[start:])
    agent = data.get("agent") or {}
    model = optional_text(agent.get("model_name"))
    metadata = {"format": NAME, "agent": agent.get("name"), "session_id": data.get("session_id")}
    return Trajectory(
        id,
        messages=messages,
        tools=agent.get("tool_definitions") or (),
        tokens=_tokens(turns, model),
        model=model,
        metadata=metadata | ({"compactions": compactions} if compactions else {}),
    )


def _extra(entry: Entry) -> dict[str, Any]:
    return entry.get("extra") or {}


def _is_own(entry: Entry) -> bool:
    """Whether a model wrote it in this run, and not in an earlier file, or the harness did."""
    is_made_up = entry.get("llm_call_count") == 0 or entry.get("model_name") == "<synthetic>"
    return not (is_made_up or entry.get("is_copied_context"))


def _is_event(entry: Entry) -> bool:
    """The harness's note that it shortened the history, which no model read."""
    results = (entry.get("observation") or {}).get("results") or ()
    has_helpers = any(result.get("subagent_trajectory_ref") for result in results)
    return has_helpers or "context_management" in _extra(entry)


def _turn(entry: Entry, last_reasoning: Any) -> Message:
    calls = tuple(
        [
            tool_call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
            for call in entry.get("tool_calls") or ()
        ]
    )
    content, reasoning = text_of(entry.get("message")), entry.get("reasoning_content")
    # The claude-code converter cuts a reply into a step a call. It makes up a text for each, and
    # repeats the reply's reasoning: the model wrote neither of those.
    if calls and content == f"Executed {calls[0].name} {calls[0].id}":
        content, reasoning = "", None if reasoning == last_reasoning else reasoning
    return Message("assistant", content, text_of(reasoning) or None, calls)


def _results(results: list[Entry], calls: tuple[ToolCall, ...]) -> list[Message]:
    """A result that does not name its call answers the call in the same position."""
    messages = []
    for position, result in enumerate(results):
        call_id = result.get("source_call_id") or (
            calls[position].id if position < len(calls) else None
        )
        content = result.get("content")
        if calls or content is not None:
            messages.append(
                Message("tool" if calls else "user", text_of(content), None, (), call_id)
            )
    return messages


def _tokens(turns: list[Entry], model: str | None) -> RecordedTokens | None:
    """The ids, if every step has them, and as many as its own counts say."""
    stored = [turn.get("metrics") or {} for turn in turns]
    if not any(metrics.get("completion_token_ids") for metrics in stored):
        return None
    log = TokenLog(model)
    for metrics in stored:
        prompt, generated = metrics.get("prompt_token_ids"), metrics.get("completion_token_ids")
        if not (prompt and generated and fits_usage({"usage": metrics}, prompt, generated)):
            omit("incomplete token ids")
            return None
        logprobs = metrics.get("logprobs") or []
        log.add(Turn(prompt, generated, logprobs if len(logprobs) == len(generated) else None))
    return log.tokens
