"""Gemini CLI's sessions, in `~/.gemini/tmp/*/chats`: one document, or a log of changes to it."""

import json
from typing import Any

from latentprog.trajectories.formats._conversation import Conversation
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import optional_text, text_of
from latentprog.trajectories.formats._shells import returncode_in
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory

NAME = "gemini-cli"

_NOTICES = ("info", "warning", "error")
# Gemini CLI puts this in the model's mouth after a tool has returned a file.
_MADE_UP = "Binary content received. Proceeding with analysis."

Record = dict[str, Any]


def matches(data: Any) -> bool:
    head = data[0] if isinstance(data, list) and data else data
    if not isinstance(head, dict) or not {"sessionId", "projectHash"} <= head.keys():
        return False
    # A document has its messages. The header of a log has none, unlike the first of many documents.
    return ("messages" in head) == (head is data)


@counts_omissions
def to_trajectory(data: Record | list[Record], *, id: str) -> Trajectory:
    """Each record of the model's is a step, with its thoughts, calls and their results."""
    session = data if isinstance(data, dict) else data[0]
    records = data["messages"] if isinstance(data, dict) else _final_records(data[1:])
    conversation = _Session()
    for index, record in enumerate(records):
        if record["type"] != "user" or not _is_for_the_cli(record, records[index + 1 : index + 2]):
            conversation.add(record)
    model = next((record["model"] for record in records if record.get("model")), None)
    return Trajectory(
        id,
        messages=conversation.messages(),
        model=optional_text(model),
        metadata=conversation.metadata(
            format=NAME, session_id=session["sessionId"], subagent=session.get("kind") == "subagent"
        ),
    )


def _final_records(lines: list[Record]) -> list[Record]:
    """Each record as it was last written, where it was first written."""
    records: dict[str, Record] = {}
    history: set[str] = set()  # the ids of the model's own replies that it can still see
    for line in lines:
        if "id" in line:
            records[line["id"]] = line
            if line.get("model"):
                history.add(line["id"])
        elif (start := line.get("$rewindTo")) is not None:
            ids = list(records)
            undone = [records.pop(id) for id in ids[ids.index(start) if start in records else 0 :]]
            omit("rewound steps", sum(record["type"] == "gemini" for record in undone))
            history &= records.keys()
        elif (replaced := line.get("$set", line).get("messages")) is not None:
            listed = {record["id"]: record for record in replaced}
            records |= {id: record for id, record in listed.items() if id not in records}
            if not history <= listed.keys():
                # It was compacted. The summary, and copies of the last turns, have new ids.
                for id in reversed(records):
                    if id in history or id not in listed:
                        break
                    records[id] = records[id] | {"is_copy": True}
                history &= listed.keys()
    return list(records.values())


def _is_for_the_cli(record: Record, following: list[Record]) -> bool:
    """A command such as "/stats", which no model answered."""
    text = record.get("content")
    is_command = isinstance(text, str) and text.startswith(("/", "?"))
    return is_command and all(each["type"] != "gemini" for each in following)


class _Session(Conversation):
    def __init__(self) -> None:
        super().__init__()
        self._answered: set[str | None] = set()

    def add(self, record: Record) -> None:
        parts = _parts(record.get("content"))
        if record.get("is_copy"):
            self.compact()
            text = "".join(part.get("text") or "" for part in parts if not part.get("thought"))
            if text and all(entry.content != text for entry in self.entries):
                self.entries.append(Message("user", text))
        elif record["type"] == "gemini":
            if not (parts and parts[0].get("text") == _MADE_UP):
                self._add_reply(record, parts)
        elif record["type"] == "user":
            if said := self._take_results(parts):
                self.entries.append(Message("user", text_of(said)))
        elif record["type"] in _NOTICES:  # for the user, unless it holds a file from a tool
            omit("inlineData parts", sum("inlineData" in part for part in parts))
        else:
            omit(f"{record['type']} records")

    def _add_reply(self, record: Record, parts: list[Record]) -> None:
        reply, calls = self.new_reply(), record.get("toolCalls") or ()
        said, called = [], []
        for part in parts:  # once history is saved again, the parts hold thoughts and calls too
            if part.get("thought"):
                reply.thoughts.append(part["text"])
            elif "functionCall" in part:
                called.append(part["functionCall"])
            elif "text" in part or "thoughtSignature" not in part:
                said.append(part)
        reply.content = text_of(said)
        if thoughts := record.get("thoughts"):
            reply.thoughts = [_thought(thought) for thought in thoughts]
        for call in calls or called:
            added = self.add_call(reply, call["name"], call.get("args"), call.get("id"))
            added.is_error = call.get("status") in ("error", "cancelled")
            self._answered.discard(added.id)
        for call in calls:
            id, result = call.get("id"), call.get("result")
            said = [] if id in self._answered else self._take_results(_parts(result), id)
            if said and (text := text_of(said)):
                self.add_result(id, text)

    def _take_results(self, parts: list[Record], call_id: str | None = None) -> list[Record]:
        """Add the results among some parts, each once, and return the other parts."""
        others = []
        for part in parts:
            result = part.get("functionResponse")
            if result is None:
                others.append(part)
            elif (id := result.get("id") or call_id) not in self._answered:
                self._add_response(id, result.get("response") or {})
                omit("inlineData parts", len(result.get("parts") or ()))
        return others

    def _add_response(self, id: str | None, response: Record) -> None:
        if id:
            self._answered.add(id)
        output = response.get("output", response.get("error"))
        output = output if isinstance(output, str) else json.dumps(response)
        if call := self.add_result(id, output):
            call.is_error |= "error" in response
            if call.name == "run_shell_command":
                call.returncode = returncode_in(output, call.name)


def _thought(thought: Record) -> str:
    subject = thought.get("subject")
    return f"**{subject}** {thought['description']}" if subject else str(thought["description"])


def _parts(content: Any) -> list[Record]:
    if isinstance(content, list):
        return [{"text": part} if isinstance(part, str) else part for part in content]
    return [] if not content else [{"text": content}] if isinstance(content, str) else [content]
