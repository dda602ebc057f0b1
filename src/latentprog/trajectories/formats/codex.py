"""Codex's rollouts, the session logs in `~/.codex/sessions`."""

from typing import Any

from latentprog.trajectories.formats._conversation import Conversation
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import optional_text
from latentprog.trajectories.formats.responses import add_item
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory

NAME = "codex"

_OPENINGS = ("session_meta", "turn_context", "response_item", "event_msg")
_BOOKKEEPING = {"session_meta", "world_state", "token_usage_record", "ghost_snapshot"}
# Codex writes these itself, so they start no turn.
_CONTEXT = ("<", "# AGENTS.md instructions")


def matches(data: Any) -> bool:
    line = data[0] if isinstance(data, list) and data else None
    if not isinstance(line, dict):
        return False
    if "type" in line:
        return line["type"] in _OPENINGS and "payload" in line
    return {"id", "timestamp"} <= line.keys() <= {"id", "timestamp", "instructions", "git"}


@counts_omissions
def to_trajectory(lines: list[dict[str, Any]], *, id: str) -> Trajectory | None:
    """The steps come from the items that the model was sent. Events only repeat them."""
    session = lines[0].get("payload", lines[0])
    conversation, model = Conversation(), None
    if instructions := (session.get("base_instructions") or {}).get("text"):
        conversation.entries.append(Message("system", instructions))
    own_start = session.get("subagent_history_start_ordinal")
    for line in lines:
        if own_start is not None and line.get("ordinal", -1) >= own_start:
            conversation.make_context()
            own_start = None
        kind, payload = line.get("type"), line.get("payload") or {}
        if kind == "event_msg":
            if payload.get("type") == "thread_rolled_back":
                _roll_back(conversation, payload["num_turns"])
        elif kind == "turn_context":
            model = model or payload.get("model")
        elif kind == "compacted":
            conversation.compact()
            if summary := payload.get("message"):
                conversation.entries.append(Message("user", summary))
            else:
                omit("encrypted summaries")
        elif kind == "response_item":
            _add(conversation, payload)
        elif kind and "payload" not in line:  # until September 2025, items had no wrapper
            _add(conversation, line)
        elif kind and kind not in _BOOKKEEPING:
            omit(f"{kind} lines")
    if not conversation.entries:
        return None
    source = session.get("source")
    metadata = conversation.metadata(
        format=NAME,
        session_id=session.get("id"),
        cwd=session.get("cwd"),
        subagent=isinstance(source, dict) and "subagent" in source,
    )
    return Trajectory(
        id, messages=conversation.messages(), model=optional_text(model), metadata=metadata
    )


def _add(conversation: Conversation, item: dict[str, Any]) -> None:
    if item.get("role") == "developer" and conversation.entries:
        item = item | {"role": "user"}  # many chat templates allow only one system message
    if item.get("type") not in _BOOKKEEPING:
        add_item(conversation, item)


def _roll_back(conversation: Conversation, turns: int) -> None:
    starts = [
        index
        for index, entry in enumerate(conversation.entries)
        if isinstance(entry, Message)
        and entry.role == "user"
        and not entry.content.startswith(_CONTEXT)
    ]
    if starts and turns:
        conversation.rewind(starts[-turns:][0])
