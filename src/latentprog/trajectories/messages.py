"""The conversation of a run: messages, tool calls, and the steps that they form."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]

_SHORT = reprlib.Repr()
_SHORT.maxstring = 70


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call that a step made.

    Attributes:
        name: The tool.
        arguments: Its arguments, or the raw text where that was not a JSON object.
        id: The id that the call's result refers to.
        inline: The call is written out in the message's content (a fenced command, say), so a
            chat template must not render it again.
        command: The shell command, if the tool is a shell.
        returncode: What that command returned, if the run recorded it.
        is_error: The run marks the call's result as an error, as it does a refused edit.
    """

    name: str
    arguments: dict[str, Any] | str
    id: str | None = None
    inline: bool = False
    command: str | None = None
    returncode: int | None = None
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class Message:
    """One message, as the model saw or wrote it."""

    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """One assistant turn, counted from 0, with the messages that answered it."""

    index: int
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    observations: tuple[Message, ...] = ()

    @property
    def output(self) -> str:
        """The text of all the observations."""
        return "\n".join(message.content for message in self.observations)

    def __repr__(self) -> str:
        calls = [call.name for call in self.tool_calls]
        content, output = map(_SHORT.repr, (self.content, self.output))
        return f"Step({self.index}, content={content}, tool_calls={calls}, output={output})"


def steps_of(messages: Sequence[Message]) -> tuple[Step, ...]:
    """Group a conversation into steps. What precedes the first step is the prompt."""
    starts = [i for i, message in enumerate(messages) if message.role == "assistant"]
    ends = [*starts[1:], len(messages)]
    return tuple(
        Step(
            index,
            messages[start].content,
            messages[start].reasoning,
            messages[start].tool_calls,
            tuple(messages[start + 1 : ends[index]]),
        )
        for index, start in enumerate(starts)
    )
