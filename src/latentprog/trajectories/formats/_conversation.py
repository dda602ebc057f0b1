"""Putting a conversation together from a log, in which a reply and its results come in pieces."""

from dataclasses import dataclass, field
from typing import Any

from latentprog.trajectories.formats._omitted import omit
from latentprog.trajectories.formats._parts import as_context, tool_call
from latentprog.trajectories.messages import Message


@dataclass(slots=True)
class Call:
    """A tool call, whose result may be still to come."""

    name: str
    arguments: Any
    id: str | None
    returncode: int | None = None
    is_error: bool = False


@dataclass(slots=True)
class Reply:
    """One response of the model."""

    content: str = ""
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def message(self, between_thoughts: str = "\n\n") -> Message:
        calls = [
            tool_call(call.name, call.arguments, call.id, False, call.returncode, call.is_error)
            for call in self.calls
        ]
        reasoning = between_thoughts.join(self.thoughts) or None
        return Message("assistant", self.content, reasoning, tuple(calls))


class Conversation:
    """The messages of a log so far.

    Attributes:
        calls: The latest call that has each id.
        compactions: The first step after each time that the agent shortened its history.
    """

    def __init__(self) -> None:
        self.entries: list[Message | Reply] = []
        self.calls: dict[str | None, Call] = {}
        self.compactions: list[int] = []
        self.n_steps = 0

    def new_reply(self) -> Reply:
        self.entries.append(reply := Reply())
        self.n_steps += 1
        return reply

    def add_call(self, reply: Reply, name: str, arguments: Any, id: str | None) -> Call:
        self.calls[id] = call = Call(name, arguments, id)
        reply.calls.append(call)
        return call

    def add_result(self, id: str | None, output: str) -> Call | None:
        """Add a tool's output, and return the call that it answers."""
        self.entries.append(Message("tool", output, None, (), id))
        return self.calls.get(id)

    def compact(self) -> None:
        if self.n_steps not in self.compactions:
            self.compactions.append(self.n_steps)

    def rewind(self, length: int) -> None:
        """Go back to the first `length` entries, as the user did."""
        undone = sum(isinstance(entry, Reply) for entry in self.entries[length:])
        omit("rewound steps", undone)
        del self.entries[length:]
        self.n_steps -= undone
        self.compactions = [step for step in self.compactions if step < self.n_steps]

    def make_context(self) -> None:
        """Turn all that came so far into the prompt: it was copied from another run."""
        self.entries = [as_context(message) for message in self.messages()]
        self.compactions, self.n_steps = [], 0

    def messages(self) -> list[Message]:
        return [entry.message() if isinstance(entry, Reply) else entry for entry in self.entries]

    def metadata(self, **facts: Any) -> dict[str, Any]:
        """The facts that the log had, with its compactions."""
        facts["compactions"] = self.compactions
        return {name: value for name, value in facts.items() if value}
