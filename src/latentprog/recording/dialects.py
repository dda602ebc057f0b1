"""The form in which a chat template wants its messages, found by trying it on small ones."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from latentprog.trajectories import Message, ToolCall

Chat = list[dict[str, Any]]

MARKER, THOUGHT = "latentprog0marker", "latentprog0thought"
# Mistral's templates insist on an id of nine letters and digits.
TRIAL_CALL = ToolCall("trial", {"text": MARKER}, id="trial0000")
# How gpt-oss goes on from its reasoning to what it tells the user before a call.
HARMONY_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"


@dataclass(frozen=True)
class Dialect:
    """How messages differ from the usual form of transformers.

    Attributes:
        text_arguments: A call's arguments are JSON text, and no mapping.
        thinking_parts: Reasoning is a part of the content, and no field beside it.
        joiner: A calling turn cannot have both reasoning and content, so its content follows its
            reasoning, after this text.
    """

    text_arguments: bool = False
    thinking_parts: bool = False
    joiner: str | None = None

    @classmethod
    def of(cls, write: Callable[[Chat], str], messages: Sequence[Message]) -> Self:
        """The form for some messages. `write` renders a turn, and gives "" where it cannot."""

        def written(dialect: Self, message: Message) -> str:
            return write([dialect.as_dict(message)])

        def writes_calls(dialect: Self) -> bool:
            text = written(dialect, calling)
            # A template that expects text may print a mapping, as Python does.
            return MARKER in text and str(TRIAL_CALL.arguments) not in text

        dialect = cls()
        calling = Message("assistant", tool_calls=(TRIAL_CALL,))
        has_calls = any(native_calls(message) for message in messages)
        if has_calls and not writes_calls(dialect) and writes_calls(cls(text_arguments=True)):
            dialect = cls(text_arguments=True)
        if not any(message.reasoning for message in messages):
            return dialect
        thinking = Message("assistant", MARKER, THOUGHT)
        if THOUGHT not in written(dialect, thinking):
            text = written(parts := replace(dialect, thinking_parts=True), thinking)
            # One that knows no parts may print them, in quotes.
            if THOUGHT in text and not re.search(f"['\"]{THOUGHT}", text):
                dialect = parts
        if has_calls and not written(dialect, replace(thinking, tool_calls=(TRIAL_CALL,))):
            before, found, _ = written(dialect, replace(calling, reasoning=THOUGHT)).partition(
                THOUGHT
            )
            if found:
                is_harmony = before.endswith("<|channel|>analysis<|message|>")
                dialect = replace(dialect, joiner=HARMONY_PREAMBLE if is_harmony else "\n\n")
        return dialect

    def as_dicts(self, messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
        unanswered: list[ToolCall] = []
        for message in messages:
            fields = self.as_dict(message)
            if message.role == "assistant":
                unanswered = list(message.tool_calls)
            elif message.role == "tool" and unanswered:  # some templates name the tool that answers
                call = next((c for c in unanswered if c.id == message.tool_call_id), unanswered[0])
                unanswered.remove(call)
                fields["name"] = call.name
            yield fields

    def as_dict(self, message: Message) -> dict[str, Any]:
        content, reasoning, calls = message.content, message.reasoning, native_calls(message)
        if self.joiner and calls and reasoning and content:
            content, reasoning = "", reasoning + (self.joiner + content) * bool(content.strip())
        fields: dict[str, Any] = {"role": message.role, "content": content}
        if reasoning and self.thinking_parts:
            parts = {"thinking": reasoning, "text": content}
            fields["content"] = [{"type": kind, kind: text} for kind, text in parts.items() if text]
        elif reasoning:  # each family of templates has its own name for it
            fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        if calls:
            fields["tool_calls"] = list(map(self._as_call, calls))
        if message.tool_call_id:
            fields["tool_call_id"] = message.tool_call_id
        return fields

    def _as_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments
        if self.text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def native_calls(message: Message) -> list[ToolCall]:
    """The calls that a template has to write, since the message's content does not hold them."""
    return [call for call in message.tool_calls if not call.inline]
