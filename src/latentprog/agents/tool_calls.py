"""A local model's own way of calling tools: offering it a shell, and reading what it wrote."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from latentprog.agents.mini import BASH_TOOL, ChatMessage
from latentprog.agents.responses import RESPONSE_TEMPLATES
from latentprog.recording.dialects import THOUGHT, Chat, Dialect
from latentprog.trajectories import Message, ToolCall
from latentprog.trajectories.formats.mini_swe_agent import v2_messages

_REQUEST = "Try it."
_TRIAL = ToolCall("bash", {"command": "echo \"a\\b\" 'é'\n  ls"}, id="trial0000")


class ToolCalling:
    """Renders a conversation that has tool calls, and parses the replies.

    Attributes:
        tools: The definitions that the model is given.
        response_template: What parses its replies, or None if nothing can.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = {"tools": [BASH_TOOL]} | dict(options)
        self.tools: list[dict[str, Any]] = self._options["tools"] or []
        calling = Message("assistant", reasoning=THOUGHT, tool_calls=(_TRIAL,))
        self._dialect = Dialect.of(self._trial, [calling])
        own = getattr(tokenizer, "response_template", None)
        self._is_own = bool(own and "tool_calls" in own["fields"])
        self.response_template = own if self._is_own else self._fitting_template()

    @property
    def is_offered(self) -> bool:
        """Whether the tokenizer expects calls, or its template tells the model of its tools."""
        return self._is_own or "bash" in self._trial([], prompt=True)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The prompt that follows some of mini-swe-agent's messages."""
        return self._render(list(self._dialect.as_dicts(v2_messages(messages))), prompt=True)

    def parse(self, prompt: str, reply: str, step: int) -> ChatMessage:
        """A reply as OpenAI's API would give it, or a ValueError if a call is malformed."""
        parsed = self._tokenizer.parse_response(reply, self.response_template, prefix=prompt)
        # Mistral's templates insist on an id of nine letters and digits.
        calls = [
            {"id": f"c{step:05}{index:03}", "type": "function", "function": _function(call)}
            for index, call in enumerate(parsed.get("tool_calls") or ())
        ]
        content = parsed.get("content") or ""
        if not isinstance(content, str):
            # A message has one text, before its calls. The token ids keep any that follows them.
            texts = list(filter(None, content))
            content = "\n".join(texts[:1] if calls else texts)
        return {
            "role": "assistant",
            "content": content,
            "reasoning_content": parsed.get("reasoning_content") or parsed.get("thinking"),
            "tool_calls": calls,
        }

    def _fitting_template(self) -> dict[str, Any] | None:
        """The first that reads back a call as the chat template writes it."""
        turn = self._dialect.as_dict(Message("assistant", tool_calls=(_TRIAL,)))
        written = self._trial([turn]).rpartition(_REQUEST)[2]
        wanted = [{"type": "function", "function": {"name": "bash", "arguments": _TRIAL.arguments}}]
        for template in RESPONSE_TEMPLATES:
            with suppress(ValueError):
                parsed = self._tokenizer.parse_response(written, template, prefix="")
                if parsed.get("tool_calls") == wanted:
                    return template
        return None

    def _trial(self, turn: Chat, prompt: bool = False) -> str:
        with suppress(Exception):  # a template is a program, and may raise anything
            return self._render([{"role": "user", "content": _REQUEST}, *turn], prompt)
        return ""

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        text: str = self._tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=prompt, **self._options
        )
        return text


def _function(call: dict[str, Any]) -> dict[str, str]:
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it must be an object with a name and arguments.")
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict) or not isinstance(arguments.get("command", ""), str):
        raise ValueError("its arguments must be an object, with the command as a string.")
    return {"name": function["name"], "arguments": json.dumps(arguments)}
