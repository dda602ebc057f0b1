"""Each step's prompt and reply, as the model's chat template writes them."""

import os
import re
import warnings
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from latentprog.recording.dialects import MARKER, THOUGHT, TRIAL_CALL, Chat, Dialect, native_calls
from latentprog.recording.tokenizing import NOTHING, Codec, Tokenized
from latentprog.trajectories import Message, Trajectory
from latentprog.trajectories.tokens import common_prefix_length
from latentprog.trajectories.trajectory import Contents

FIRST_STRETCH, WINDOW_STEPS = 32, 3
THOUGHT_TAGS = (("<think>", "</think>"), ("<|channel>thought\n", "\n<channel|>"))
OTHER_TEMPLATE = "Use the model that made the run, or pass a template that can, as chat_template=."
IF_IT_WAS_SEEN = "If the model saw more, pass a template that writes it, as chat_template=."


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
        self.has_amended = False  # see `amends_replies`
        self.options: dict[str, Any] = {
            "chat_template": template,
            "tools": list(contents.tools) or None,
        }
        if has_reasoning := any(message.reasoning for message in contents.messages):
            self.options["enable_thinking"] = True
        self.options |= options
        self.messages = self._with_opening(list(contents.messages))
        self.steps = [i for i, message in enumerate(self.messages) if message.role == "assistant"]
        self.opening = list(Dialect().as_dicts(self.messages[: self.steps[0]]))
        is_thinking = has_reasoning and self.options["enable_thinking"]
        if is_thinking and self._try(self.opening, prompt=True).endswith("</think>"):
            self.options.setdefault("thinking", True)  # DeepSeek V3.1's name for it
        self.dialect = Dialect.of(lambda turn: self._try(self.opening + turn), self.messages)
        self.chat = list(self.dialect.as_dicts(self.messages))

    def turns(self, limit: int | None = None) -> Iterator[tuple[np.ndarray, Tokenized]]:
        """Yield the ids of each step's prompt, and its reply up to the end-of-turn token.

        Only the first `limit` ids of a step's context are sure to be there.
        """
        after_turn, stops = self._ending()
        self.has_amended |= any(stops)
        self._report_omissions()
        encode = partial(self.codec.encode, limit=limit)
        latest, seen = NOTHING, 0
        for step, (before, text) in enumerate(self._texts()):
            index, prompt = self.steps[step], encode(before, latest)
            if limit and len(prompt.ids) > limit:
                yield prompt.ids, NOTHING
                return
            text = text.removesuffix(after_turn) + stops[bool(native_calls(self.messages[index]))]
            if dropped := _dropped(self.messages[seen : index + 1], prompt.text, text):
                raise ValueError(f"at step {step}, the chat template drops {dropped}")
            latest, seen = encode(prompt.text + text, prompt), index + 1
            length = len(prompt.ids)
            if common_prefix_length(prompt.ids, latest.ids) == length:
                offsets = latest.offsets[length:] - len(prompt.text)
                yield prompt.ids, Tokenized(text, latest.ids[length:], offsets)
            else:  # The reply's start merged with the prompt's end, which no model can write.
                yield prompt.ids, encode(text)

    def _with_opening(self, messages: list[Message]) -> list[Message]:
        """The messages, with an empty one by the user if the template must have one first."""
        first = [message.role for message in messages].index("assistant")
        if any(message.role == "user" for message in messages[:first]):
            return messages
        opening = list(Dialect().as_dicts(messages[:first]))
        prompt = self._try(opening, prompt=True)
        turn = self._try([*opening, {"role": "assistant", "content": MARKER}])
        if prompt and MARKER in turn and (opening or turn.startswith(prompt)):
            return messages
        self._warn_once(
            "opening",
            "A run starts with an assistant turn, so its prompt may have been lost. The chat "
            "template needs a message by the user first, so such runs get an empty one.",
        )
        return [*messages[:first], Message("user"), *messages[first:]]

    def _report_omissions(self) -> None:
        """Warn of what the run gave its model, and the template leaves out of the context.

        It is no error, since a server that used this template left it out too.
        """
        given = {
            index: f"{MARKER}{index}."
            for index, message in enumerate(self.messages[: self.steps[-1]])
            if message.role in ("system", "user") and message.content.strip()
        }
        marked = [m | {"content": given[i]} if i in given else m for i, m in enumerate(self.chat)]
        first, last = (self._try(marked[: self.steps[step]], prompt=True) for step in (0, -1))
        schemas = [tool for tool in self.options["tools"] or () if isinstance(tool, Mapping)]
        names = [str(schema.get("function", schema).get("name", "")) for schema in schemas]
        if first and (lost := [name for name in names if _trace_of(name) not in first]):
            self._warn_once(
                "tools",
                f"The chat template drops the definitions of the tools {lost[:5]}, so they are "
                f"missing from the context. {IF_IT_WAS_SEEN}",
            )
        kept = set(re.findall(rf"{MARKER}\d+\.", last + first))
        for index in (index for index, mark in given.items() if last and mark not in kept):
            message, step = self.messages[index], bisect(self.steps, index)
            if message.role in self.codec.reported:
                continue
            # A template may also forget a message later, as it does old reasoning.
            if given[index] not in self._try(marked[: self.steps[step]], prompt=True):
                self._warn_once(
                    message.role,
                    f"The chat template drops the {message.role} message {message.content!r:.80}, "
                    f"so it is missing from the context of step {step}. Others like it are not "
                    f"reported. {IF_IT_WAS_SEEN}",
                )

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self.codec.reported:
            self.codec.reported.add(kind)
            warnings.warn(text, stacklevel=2)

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
        changes, opening = [], self.opening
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
        prompt, message = self._render(history, prompt=True), self.messages[self.steps[step]]
        reply = self._as_stored(history, message, prompt)
        if _dropped([message], prompt, reply):
            with suppress(ValueError):  # `turns` names what is missing
                reply = self._pieced_together(history, message, prompt)
        return prompt, reply

    def _pieced_together(self, history: Chat, message: Message, prompt: str) -> str:
        """A reply of which the template stores only a part here, from how it writes the rest."""
        plain = replace(message, reasoning=None)
        reply = self._as_stored(history, plain, prompt)
        if _dropped([plain], prompt, reply):
            # DeepSeek V3's template writes the content beside a call only in a run's first turn.
            reply = self._as_stored(self.opening, plain, self._render(self.opening, prompt=True))
        if not message.reasoning:
            return reply
        # Gemma 4's writes reasoning only in a turn that calls a tool.
        with suppress(ValueError):
            thinking, silent = (
                self._as_stored(history, replace(each, tool_calls=(TRIAL_CALL,)), prompt)
                for each in (message, plain)
            )
            if thought := locate(message, thinking)[0]:
                shared = _shared_length(thinking[thought.stop :][::-1], silent[::-1])
                if reply.startswith(empty_thought := silent[: len(silent) - shared]):
                    return thinking[: len(thinking) - shared] + reply[len(empty_thought) :]
        # Others write none. They open the thought in the prompt, or cut it out of the content.
        for start, end in THOUGHT_TAGS:
            empty = rf"^\s*({re.escape(start)}\s*)?{re.escape(end.strip())}"
            rest = message.reasoning + end + re.sub(empty, "", reply)
            if prompt.rstrip().endswith(start.strip()):
                return rest
            tagged = {"role": "assistant", "content": start + THOUGHT + end + MARKER}
            is_cut = THOUGHT not in self._render([*self.opening, tagged])
            if is_cut and not prompt.rstrip().endswith(end.strip()):
                return start + rest
        return reply

    def _as_stored(self, history: Chat, message: Message, prompt: str) -> str:
        """What the template writes for a message after the generation prompt."""
        fields = self.dialect.as_dict(message)
        whole = self._render([*history, fields])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The reply changed how the history is written. A marker shows where the history ends.
        marked = [*history[:-1], *(last | {"content": MARKER} for last in history[-1:])]
        _, found, opening = self._render(marked, prompt=True).rpartition(MARKER)
        turn = self._render([*marked, fields]).rpartition(MARKER)[2]
        if found and turn.startswith(opening):
            return turn[len(opening) :]
        # The generation prompt holds something, such as an empty thought, that a turn omits.
        cue = self.codec.encode(opening)
        written = self.codec.encode(turn, limit=len(cue.ids))
        shared = common_prefix_length(cue.ids, written.ids)
        reply = turn[written.offsets[shared - 1, 1] if shared else 0 :]
        thought, content = locate(message, reply)
        if found and not thought:
            # Content that begins as the omitted part does has lost its first tokens.
            in_turn = locate(message, turn)[1] if content is None else None
            if in_turn:
                return turn[in_turn.start :]
            echo = _echo(opening, reply, message)
            self.has_amended |= bool(echo)
            return reply.removeprefix(echo)
        if found and thought and thought.start and opening.endswith(reply[: thought.start]):
            return reply[thought.start :]
        raise ValueError(
            f"the chat template's generation prompt ends in {prompt[-60:]!r}, which the reply "
            "cannot follow. Give the recorder the template_options= that the run was made with."
        )

    def _ending(self) -> tuple[str, tuple[str, str]]:
        """What the template writes after the model has stopped, and what it leaves out before.

        GLM has no end-of-turn token, and stops on the marker of the role that is to answer. That
        is the second part: for a turn without calls, and for one with them.
        """
        rendered = self._render([*self.opening, {"role": "assistant", "content": MARKER}])
        closing = self.codec.encode(rendered.rpartition(MARKER)[2])
        if closing.text.strip():
            ends = closing.offsets[np.isin(closing.ids, self.codec.separators), 1]
            return closing.text[ends[0] if len(ends) else len(closing.text.rstrip()) :], ("", "")
        saying = [Message("assistant", MARKER), Message("user", "Go on.")]
        calling = [
            Message("assistant", tool_calls=(TRIAL_CALL,)),
            Message("tool", "Done.", tool_call_id=TRIAL_CALL.id),
        ]
        return closing.text, (self._stop(saying, closing.text), self._stop(calling, closing.text))

    def _stop(self, exchange: list[Message], after_turn: str) -> str:
        """The special token with which the answer to a turn begins, if it does."""
        turn, answer = self.dialect.as_dicts(exchange)
        alone, answered = (
            self._try(self.opening + chat).rpartition(MARKER)[2]
            for chat in ([turn], [turn, answer])
        )
        rest = self.codec.encode(answered.removeprefix(alone.removesuffix(after_turn)))
        for start, end in rest.offsets[np.isin(rest.ids, self.codec.separators)][:1]:
            if not rest.text[:start].strip():
                return rest.text[:end]
        return ""

    def _try(self, chat: Chat, prompt: bool = False) -> str:
        with suppress(ValueError):
            return self._render(chat, prompt)
        return ""

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        try:
            # As a batch of one, since transformers takes an empty chat for an empty batch.
            texts: list[str] = self.codec.tokenizer.apply_chat_template(
                [chat], tokenize=False, add_generation_prompt=prompt, **self.options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"the chat template cannot render the first {len(chat)} messages "
                f"({type(error).__name__}: {error}). {OTHER_TEMPLATE}"
            ) from error
        return texts[0]


def amends_replies(codec: Codec, template: str | None, options: Mapping[str, Any]) -> bool:
    """Whether a template's replies differ from those of release 0.2, so that rows must not mix.

    They do if they gain a stop token, lose repeated markup, or get JSON for Python's own notation.
    """
    messages = (
        Message("user", "Go."),
        Message("assistant", "One."),
        Message("user", "Go on."),
        Message("assistant", tool_calls=(TRIAL_CALL,)),
        Message("tool", "Done.", tool_call_id=TRIAL_CALL.id),
        Message("assistant", "Two."),
    )
    if not (template or codec.tokenizer.chat_template):
        return False
    rendering = TemplateRendering(
        codec, Trajectory("trial", messages=messages).contents, template, options
    )
    with suppress(ValueError):  # A template that knows no calls has shown the rest by then.
        list(rendering.turns())
    as_mappings = rendering._try(list(Dialect().as_dicts(messages)))
    return rendering.has_amended or (rendering.dialect.text_arguments and MARKER in as_mappings)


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
    calls = native_calls(message)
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


def _echo(prompt: str, reply: str, message: Message) -> str:
    """The markup that a prompt ends in and its reply repeats, such as a thought's closing tag."""
    for length in range(min(len(prompt), len(reply)), 0, -1):
        if prompt.endswith(echo := reply[:length]):
            is_content = locate(message, reply[length:])[1] is None
            return "" if is_content or echo.isspace() else echo
    return ""


def _shared_length(one: str, other: str) -> int:
    return bisect(range(len(one)), False, key=lambda last: not other.startswith(one[: last + 1]))


def _trace_of(text: str) -> str:
    """A part of a text that survives any quoting or escaping."""
    return max(re.findall("[A-Za-z0-9]+", text[:200]), key=len, default="")
