"""OpenHands: event lists of 0.x and of the SDK, bare or in an evaluation's `output.jsonl`."""

from dataclasses import dataclass, field
from typing import Any

from latentprog.trajectories.formats._diffs import submitted_diff
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import (
    observation,
    openai_calls,
    optional_text,
    reasoning_of,
    small_fields,
    split_reasoning,
    text_of,
    tool_call,
)
from latentprog.trajectories.messages import Message, ToolCall
from latentprog.trajectories.trajectory import Trajectory

NAME = "openhands"

# Events that the harness makes for itself.
_BOOKKEEPING = {
    "agent_state_changed",
    "change_agent_state",
    "condensation",
    "condensation_request",
    "null",
    "recall",
}
_SDK_BOOKKEEPING = {
    "CondensationRequest",
    "ConversationErrorEvent",
    "ConversationStateUpdateEvent",
    "LLMCompletionLogEvent",
    "PauseEvent",
    "TokenEvent",
}
_NOT_ARGUMENTS = {"action", "action_risk", "is_confirmed", "kernel_init_code", "thought"}

Event = dict[str, Any]


@dataclass
class _Turn:
    """One model response, gathered from the events of its calls."""

    content: str
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)


def matches(data: Any) -> bool:
    if isinstance(data, dict):
        # An evaluation writes a null history for a run that crashed.
        return "history" in data and ("instruction" in data or matches(data["history"]))
    event = data[0] if isinstance(data, list) and data else None
    if not isinstance(event, dict) or "role" in event:
        return False
    if str(event.get("kind")).endswith("Event"):
        return "source" in event
    is_event = isinstance(event.get("action") or event.get("observation"), str)
    return is_event and ("args" in event or "content" in event)


@counts_omissions
def to_trajectory(data: dict[str, Any] | list[Event], *, id: str) -> Trajectory:
    """Actions that came from one model response are one step. No exit status is recorded."""
    row: dict[str, Any] = data if isinstance(data, dict) else {"history": data}
    # Evaluations before late 2024 wrote pairs of an action and its observation.
    events = [
        e for item in row["history"] or () for e in (item if isinstance(item, list) else [item])
    ]
    items = _sdk_items(events) if events and "kind" in events[0] else _legacy_items(events)
    messages = [
        Message("assistant", item.content, item.reasoning, tuple(item.calls))
        if isinstance(item, _Turn)
        else item
        for item in items
    ]
    settings = (row.get("metadata") or {}).get("llm_config") or {}
    return Trajectory(
        id,
        task_id=row.get("instance_id"),
        messages=messages,
        tools=_tools(events),
        submission=submitted_diff((row.get("test_result") or row).get("git_patch")),
        model=optional_text(settings.get("model")),
        metadata=small_fields(row) | {"format": NAME},
    )


def _tools(events: list[Event]) -> list[dict[str, Any]]:
    """The schemas in the system event, where they are in the form that the model was sent."""
    for event in events[:5]:
        if event.get("action") == "system" or event.get("kind") == "SystemPromptEvent":
            return [t for t in event.get("args", event).get("tools") or () if "function" in t]
    return []


def _legacy_items(events: list[Event]) -> list[Message | _Turn]:
    items: list[Message | _Turn] = []
    turns: dict[str, _Turn] = {}
    returncodes, written = _legacy_returncodes(events), 0
    for index, event in enumerate(events):
        kind = event.get("action") or event["observation"]
        if kind in _BOOKKEEPING:
            if kind == "condensation" or event.get("observation") == "recall":
                omit(f"{kind} events")  # the agent makes a message of it only when it is sent
            continue
        metadata = event.get("tool_call_metadata") or {}
        call_id = metadata.get("tool_call_id")
        arguments = event.get("args", event)
        if kind == "message":
            omit("images", len(arguments.get("image_urls") or ()))
        elif kind == "browse":
            omit("images", bool((event.get("extras") or {}).get("screenshot")))
        if "action" not in event:
            items.append(observation("tool" if call_id else "user", event.get("content"), call_id))
        elif kind == "system":
            items.append(observation("system", arguments["content"]))
        elif response := metadata.get("model_response"):
            reply = response["choices"][0]["message"]
            if response["id"] not in turns:
                turns[response["id"]] = _Turn(text_of(reply.get("content")), reasoning_of(reply))
                items.append(turns[response["id"]])
                written += len(reply.get("tool_calls") or ())
            calls = openai_calls(reply, {call_id: returncodes.get(index)})
            turns[response["id"]].calls += [call for call in calls if call.id == call_id]
        elif _is_from_user(event, index):
            items.append(observation("user", arguments.get("content")))
        elif kind == "message":
            items.append(_Turn(text_of(arguments["content"])))
        else:
            given = {key: value for key, value in arguments.items() if key not in _NOT_ARGUMENTS}
            call = tool_call(kind, given, None, False, returncodes.get(index))
            items.append(_Turn(text_of(arguments.get("thought")), calls=[call]))
    omit("calls that never ran", max(written - sum(len(turn.calls) for turn in turns.values()), 0))
    return items


def _is_from_user(event: Event, index: int) -> bool:
    if "source" in event:
        return bool(event["source"] != "agent")
    # The 2024 resolver names no source, but there only the agent waits for a response.
    return event["action"] == "message" and (index == 0 or not event.get("wait_for_response"))


def _legacy_returncodes(events: list[Event]) -> dict[int, int | None]:
    """Each shell command's return code, by the position of its action."""
    positions = {event["id"]: index for index, event in enumerate(events) if "id" in event}
    returncodes = {}
    for index, event in enumerate(events):
        if event.get("observation") == "run":
            extras = event.get("extras", event)
            action = positions.get(event.get("cause"), index - 1)
            returncodes[action] = (extras.get("metadata") or extras).get("exit_code")
    return returncodes


def _sdk_items(events: list[Event]) -> list[Message | _Turn]:
    items: list[Message | _Turn] = []
    turns: dict[str, _Turn] = {}
    results = {e["action_id"]: e["observation"] for e in events if e["kind"] == "ObservationEvent"}
    for event in events:
        match event["kind"]:
            case "SystemPromptEvent":
                parts = filter(None, [event["system_prompt"], event.get("dynamic_context")])
                items.append(observation("system", list(parts)))
            case "MessageEvent" if event["source"] == "agent":
                reply = event["llm_message"]
                items.append(_sdk_turn(reply.get("content"), reply))
            case "MessageEvent":
                text = text_of(event["llm_message"].get("content"))
                items.append(Message("user", text + text_of(event.get("extended_content"))))
            case "ActionEvent":
                response = event.get("llm_response_id") or event["id"]
                if response not in turns:
                    turns[response] = _sdk_turn(event.get("thought"), event)
                    items.append(turns[response])
                returncode = results.get(event["id"], {}).get("exit_code")
                calls = {"tool_calls": [event["tool_call"]]}
                turns[response].calls += openai_calls(calls, {event["tool_call_id"]: returncode})
            case "ObservationEvent":
                result = event["observation"]
                content = result.get("content", result.get("output"))
                items.append(observation("tool", content, event["tool_call_id"]))
            case "AgentErrorEvent" | "UserRejectObservation":
                content = event.get("error") or event.get("rejection_reason")
                items.append(observation("tool", content, event.get("tool_call_id")))
            case kind if kind not in _SDK_BOOKKEEPING:
                omit(f"{kind} events")
    return items


def _sdk_turn(content: Any, reply: Event) -> _Turn:
    item = reply.get("responses_reasoning_item") or {}
    reasoning = reasoning_of(reply) or text_of(item.get("content") or item.get("summary")) or None
    return _Turn(*split_reasoning(text_of(content), reasoning))
