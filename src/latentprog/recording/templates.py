"""Each step's prompt and reply, as the model's chat template writes them."""

import os
import re
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from latentprog.recording.tokenizing import NOTHING, Codec, Tokenized
from latentprog.trajectories import Message, ToolCall
from latentprog.trajectories.tokens import common_prefix_length
from latentprog.trajectories.trajectory import Contents

Chat = list[dict[str, Any]]

MARKER = "latentprog0marker"
FIRST_STRETCH, WINDOW_STEPS = 32, 3
OTHER_TEMPLATE = "Use the model that made the run, or pass a template that can, as chat_template=."


class TemplateRendering:
    """One run, rendered step by step: a template may rewrite earlier turns at any step."""

    def __init__(
        self, codec: Codec, contents: Contents, template: str | None, options: Mapping[str, Any]
    ) -> None:
        if not (template or codec.tokenizer.chat_template):
            raise ValueError(
                "the tokenizer has no chat template, and the run has no token ids to use in its "
                "place. Pass a Jinja template to the recorder, as chat_template=."
            )
        self.codec = codec
        self.messages = contents.messages
        self.chat = list(_as_dicts(self.messages))
        self.steps = [i for i, message in enumerate(self.messages) if message.role == "assistant"]
        self.options: dict[str, Any] = {
            "chat_template": template,
            "tools": list(contents.tools) or None,
        }
        if any(message.reasoning for message in self.messages):
            self.options["enable_thinking"] = True
        self.options |= options

    def turns(self, limit: int | None = None) -> Iterator[tuple[np.ndarray, Tokenized]]:
        """Yield the ids of each step's prompt, and its reply up to the end-of-turn token.

        Only the first `limit` ids of a step's context are sure to be there.
        """
        after_turn = self._after_turn(self.chat[: self.steps[0]])
        encode = partial(self.codec.encode, limit=limit)
        latest, seen = NOTHING, 0
        for step, (before, text) in enumerate(self._texts()):
            index, prompt = self.steps[step], encode(before, latest)
            if limit and len(prompt.ids) > limit:
                yield prompt.ids, NOTHING
                return
            text = text.removesuffix(after_turn)
            if dropped := _dropped(self.messages[seen : index + 1], prompt.text, text):
                raise ValueError(f"at step {step}, the chat template drops {dropped}")
            latest, seen = encode(prompt.text + text, prompt), index + 1
            length = len(prompt.ids)
            if common_prefix_length(prompt.ids, latest.ids) == length:
                offsets = latest.offsets[length:] - len(prompt.text)
                yield prompt.ids, Tokenized(text, latest.ids[length:], offsets)
            else:  # The reply's start merged with the prompt's end, which no model can write.
                yield prompt.ids, encode(text)

    def _texts(self) -> Iterator[tuple[str, str]]:
        """Each step's prompt and reply, in time that grows only with their number.

        To render the whole history at every step is quadratic. So after the first steps, each
        stretch is pieced together from short windows, and is kept if it ends on the true text.
        """
        prompt, start = "", 0
        while start < len(self.steps):
            stretch = range(start, min(max(2 * start, FIRST_STRETCH), len(self.steps)))
            changes = self._changes(prompt, stretch) if start else None
            for step in stretch:
                if changes:
                    kept, added, reply = changes[step - start]
                    prompt = prompt[:kept] + added
                else:
                    prompt, reply = self._turn(self.chat[: self.steps[step]], step)
                yield prompt, reply
            start = stretch.stop

    def _changes(self, prompt: str, stretch: range) -> list[tuple[int, str, str]] | None:
        """How much each prompt keeps of the last, what it adds, and its reply; None if unsure."""
        changes, opening = [], self.chat[: self.steps[0]]
        try:
            for step in stretch:
                first = self._window_start(step)
                old = self._render(opening + self.chat[first : self.steps[step - 1]], prompt=True)
                new, reply = self._turn(opening + self.chat[first : self.steps[step]], step)
                shared = _shared_length(old, new)
                if not prompt.endswith(old[shared:]):
                    return None
                changes.append((len(prompt) - len(old) + shared, new[shared:], reply))
                prompt = prompt[: changes[-1][0]] + new[shared:]
            true = self._turn(self.chat[: self.steps[stretch[-1]]], stretch[-1])
        except ValueError:
            return None
        return changes if (prompt, reply) == true else None

    def _window_start(self, step: int) -> int:
        """The first message that a step's prompt may write anew."""
        first = step
        # When a user speaks, templates drop the reasoning of all turns since a user last did.
        if self._follows_user(step):
            first = next((s for s in range(step - 1, 0, -1) if self._follows_user(s)), 0)
        return self.steps[max(min(first, step - WINDOW_STEPS), 0)]

    def _follows_user(self, step: int) -> bool:
        return any(m["role"] == "user" for m in self.chat[self.steps[step - 1] : self.steps[step]])

    def _turn(self, history: Chat, step: int) -> tuple[str, str]:
        prompt = self._render(history, prompt=True)
        return prompt, self._reply(history, self.steps[step], prompt)

    def _reply(self, history: Chat, index: int, prompt: str) -> str:
        """What the template writes for a message after the generation prompt."""
        whole = self._render([*history, self.chat[index]])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The reply changed how the history is written. A marker shows where the history ends.
        marked = [*history[:-1], history[-1] | {"content": MARKER}]
        _, found, opening = self._render(marked, prompt=True).rpartition(MARKER)
        turn = self._render([*marked, self.chat[index]]).rpartition(MARKER)[2]
        if found and turn.startswith(opening):
            return turn[len(opening) :]
        # The generation prompt holds something, such as an empty thought, that a turn omits.
        cue = self.codec.encode(opening)
        written = self.codec.encode(turn, limit=len(cue.ids))
        shared = common_prefix_length(cue.ids, written.ids)
        reply = turn[written.offsets[shared - 1, 1] if shared else 0 :]
        thought, content = locate(self.messages[index], reply)
        if found and not thought:
            # Content that begins as the omitted part does has lost its first tokens.
            in_turn = locate(self.messages[index], turn)[1] if content is None else None
            return turn[in_turn.start :] if in_turn else reply
        if found and thought and thought.start and opening.endswith(reply[: thought.start]):
            return reply[thought.start :]
        raise ValueError(
            f"the chat template's generation prompt ends in {prompt[-60:]!r}, which the reply "
            "cannot follow. Give the recorder the template_options= that the run was made with."
        )

    def _after_turn(self, opening: Chat) -> str:
        """What the template writes after the end-of-turn token, where the model has stopped."""
        rendered = self._render([*opening, {"role": "assistant", "content": MARKER}])
        closing = self.codec.encode(rendered.rpartition(MARKER)[2])
        ends = closing.offsets[np.isin(closing.ids, self.codec.separators), 1]
        return closing.text[ends[0] if len(ends) else len(closing.text.rstrip()) :]

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        try:
            text: str = self.codec.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=prompt, **self.options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"the chat template cannot render the first {len(chat)} messages "
                f"({type(error).__name__}: {error}). {OTHER_TEMPLATE}"
            ) from error
        return text


def stopped_clock(date: datetime) -> str:
    """Jinja to put before a template, for which it then always is `date`.

    It is a macro, since transformers hands a template no function of ours.
    """
    codes = [f"%{letter}" for letter in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"]
    codes += [f"%-{letter}" for letter in "dHIjmMS" if os.name == "posix"]
    replacements = "".join(f" | replace('{code}', {date.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(form) %}{{ form" + replacements + " }}{% endmacro %}\n"


def locate(message: Message, reply: str) -> tuple[range | None, range | None]:
    """The characters of a message's reasoning and content in its reply; None if not there."""
    reasoning, content = message.reasoning or "", message.content
    if not reasoning and "</think>" in content and content.strip() not in reply:
        # Templates for reasoning models take such content apart, and space it their own way.
        reasoning = content.partition("</think>")[0].rpartition("<think>")[2]
        content = content.rpartition("</think>")[2]
    thought = _find(reasoning, reply, 0)
    after_thought = _find(content, reply, thought.stop if thought else 0)
    return thought, _find(content, reply, 0) if after_thought is None else after_thought


def _find(part: str, text: str, start: int) -> range | None:
    if not part.strip():
        return range(0)
    for form in (part, part.strip()):
        if (at := text.find(form, start)) >= 0:
            return range(at, at + len(form))
    return None


def _dropped(messages: Sequence[Message], prompt: str, reply: str) -> str | None:
    """What is missing of a reply and of the tool results before it, with the remedy."""
    *observations, message = messages
    thought, content = locate(message, reply)
    markup = reply
    for span in filter(None, (thought, content)):
        markup = markup[: span.start] + " " * len(span) + markup[span.stop :]
    calls = [call for call in message.tool_calls if not call.inline]
    for call in calls:
        n_alike = sum(other.name == call.name for other in calls)
        keys = call.arguments if isinstance(call.arguments, dict) else ()
        if markup.count(call.name) < n_alike or not all(_trace_of(key) in markup for key in keys):
            return f"the tool call {call.name!r}: it cannot render tool calls. {OTHER_TEMPLATE}"
    if any(m.role == "tool" and prompt.rfind(_trace_of(m.content)) < 0 for m in observations):
        return f"a tool's result: it cannot render tool messages. {OTHER_TEMPLATE}"
    if content is None:
        return f"the reply's content: it cannot render such a turn. {OTHER_TEMPLATE}"
    if thought is None:
        return (
            f"the reasoning: it cannot render it. {OTHER_TEMPLATE} "
            "To record the runs as if they had no reasoning, pass drop_reasoning=True."
        )
    return None


def _shared_length(one: str, other: str) -> int:
    return bisect(range(len(one)), False, key=lambda last: not other.startswith(one[: last + 1]))


def _trace_of(text: str) -> str:
    """A part of a text that survives any quoting or escaping."""
    return max(re.findall("[A-Za-z0-9]+", text[:200]), key=len, default="")


def _as_dicts(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    unanswered: list[ToolCall] = []
    for message in messages:
        fields = _as_dict(message)
        if message.role == "assistant":
            unanswered = list(message.tool_calls)
        elif message.role == "tool" and unanswered:  # some templates name the tool that answers
            call = next((c for c in unanswered if c.id == message.tool_call_id), unanswered[0])
            unanswered.remove(call)
            fields["name"] = call.name
        yield fields


def _as_dict(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:  # each family of templates has its own name for it
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if calls := [call for call in message.tool_calls if not call.inline]:
        fields["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"id": call.id} if call.id else {})
            for call in calls
        ]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields
