"""Which tokens of a run become rows, and in which context each of them is read."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Int

from latentprog.recording.kinds import token_kinds
from latentprog.recording.plans import Plan, PlannedStep, RowRule, TokenSource
from latentprog.recording.run_files import Rendering, RunInfo, content_hash
from latentprog.recording.templates import TemplateRendering, amends_replies, locate, stopped_clock
from latentprog.recording.tokenizing import NOTHING, Codec, Tokenized
from latentprog.trajectories import Message, RecordedTokens, Trajectory
from latentprog.trajectories.tokens import common_prefix_length, vocabulary_hash
from latentprog.trajectories.trajectory import Contents


class Planner:
    """Turns runs into plans, with one tokenizer and chat template."""

    def __init__(self, tokenizer: Any, template: str | None, options: Mapping[str, Any]) -> None:
        self.codec = Codec(tokenizer)
        self.template = template
        self.options = options

    @cached_property
    def vocabulary_hash(self) -> str:
        return vocabulary_hash(self.codec.tokenizer.get_vocab())

    @cached_property
    def template_hash(self) -> str:
        template = self.template or self.codec.tokenizer.chat_template
        amended = ["amended"] * amends_replies(self.codec, self.template, self.options)
        described = repr([template, sorted(self.options.items()), *amended])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @property
    def is_dated(self) -> bool:
        """Whether the template asks for the time."""
        return "strftime_now" in str(self.template or self.codec.tokenizer.chat_template)

    def plan(self, run: Trajectory, rule: RowRule, date: datetime | None = None) -> Plan:
        """Plan a run up to the token limit, with a template that is told that it is `date`."""
        contents = run.contents
        try:
            rendering = self._rendering(contents, rule.tokens)
            steps, was_cut = self._rows(contents, rendering, rule, date)
        except ValueError as error:
            raise ValueError(f"Cannot record run {run.id!r}: {error}") from error
        info = RunInfo(
            run_id=run.id,
            content_hash=content_hash(contents),
            n_steps=run.n_steps,
            rendering=rendering,
            cut_at=rule.max_tokens if was_cut else None,
        )
        return Plan(info, rule, steps)

    def _rows(
        self, contents: Contents, rendering: Rendering, rule: RowRule, date: datetime | None
    ) -> tuple[list[PlannedStep], bool]:
        if rule.drop_reasoning and rendering == "template":
            messages = tuple(dataclasses.replace(m, reasoning=None) for m in contents.messages)
            contents = dataclasses.replace(contents, messages=messages)
        replies = _replies(contents)
        steps: list[PlannedStep] = []
        previous, n_counted = NOTHING.ids, 0
        turns = self._turns(contents, rendering, rule.max_tokens, date)
        for step, (prompt, reply) in enumerate(turns):
            whole = np.concatenate([prompt, reply.ids])
            ids = whole[: rule.max_tokens]
            tokens = np.arange(len(ids) - len(prompt))
            if rule.visible_only and len(tokens):
                tokens = tokens[_is_visible(replies, step, reply)[tokens]]
            picked = tokens[-n_counted % rule.stride :: rule.stride]
            n_counted += len(tokens)
            kinds = token_kinds(replies[step] if replies else None, reply)
            spans, row_of_span, last = (_stretches if rule.pool else _singles)(picked, kinds)
            cuts = [0, *reply.offsets[last[1:], 0], len(reply.text)] if len(last) else []
            kept = common_prefix_length(previous, ids)
            steps.append(
                PlannedStep(
                    kept,
                    ids[kept:].copy(),
                    spans + len(prompt),
                    row_of_span,
                    last + len(prompt),
                    kinds[last],
                    [reply.text[start:end] for start, end in pairwise(cuts)],
                    reply.offsets[last, 1] - np.array(cuts[:-1], int),
                    # Nothing predicts a sequence's very first token.
                    range(max(len(prompt), 1), len(ids)) if rule.logprobs else range(0),
                )
            )
            if len(ids) < len(whole):
                return steps, True
            previous = ids
        return steps, False

    def _turns(
        self, contents: Contents, rendering: Rendering, limit: int | None, date: datetime | None
    ) -> Iterator[tuple[np.ndarray, Tokenized]]:
        if rendering != "template" and contents.tokens:
            ids = NOTHING.ids
            for step in contents.tokens.steps:
                prompt = np.concatenate([ids[: step.kept], np.array(step.added, np.int32)])
                reply = self.codec.decode(np.array(step.generated, np.int32))
                ids = np.concatenate([prompt, reply.ids])
                yield prompt, reply
        elif _replies(contents):
            template = self.template
            if date and self.is_dated:
                chosen = self.codec.tokenizer.get_chat_template(
                    template, list(contents.tools) or None
                )
                template = stopped_clock(date) + chosen
            yield from TemplateRendering(self.codec, contents, template, self.options).turns(limit)

    def _rendering(self, contents: Contents, source: TokenSource) -> Rendering:
        tokens = contents.tokens
        if source == "recorded":
            if tokens is None:
                raise ValueError('it has no recorded token ids. Leave out tokens="recorded".')
            if not self._is_own(tokens, contents):
                raise ValueError(
                    f"its token ids belong to another tokenizer ({tokens.tokenizer}). Use that "
                    'tokenizer\'s model, or leave out tokens="recorded".'
                )
            return tokens.source
        sampled = source == "auto" and tokens is not None and tokens.source == "sampled"
        if sampled and tokens and self._is_own(tokens, contents):
            return "sampled"
        if not contents.messages:
            raise ValueError(
                "it has no messages, and no sampled token ids of this tokenizer. Rows that were "
                "made elsewhere go in through ActivationStore.add."
            )
        return "template"

    def _is_own(self, tokens: RecordedTokens, contents: Contents) -> bool:
        """Whether the ids are this tokenizer's: by its digest, or else by what they spell."""
        if tokens.vocabulary_hash:
            return tokens.vocabulary_hash == self.vocabulary_hash
        for step, message in zip(tokens.steps, _replies(contents), strict=False):
            said = (message.content, message.reasoning, *(call.name for call in message.tool_calls))
            if step.generated and (
                content := next((s.strip() for s in said if s and s.strip()), "")
            ):
                text = self.codec.tokenizer.backend_tokenizer.decode(step.generated, False).strip()
                return content in text or (bool(text) and text in content)
        return tokens.tokenizer in (None, self.codec.tokenizer.name_or_path)


def _singles(tokens: Int[np.ndarray, " token"], kinds: np.ndarray) -> tuple[np.ndarray, ...]:
    """A row for each token: the spans to read, the row of each, and each row's last token."""
    return np.column_stack([tokens, tokens + 1]), np.arange(len(tokens)), tokens


def _stretches(tokens: Int[np.ndarray, " token"], kinds: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `_singles`, with a row for each kind, in the order in which the kinds end."""
    if not len(tokens):
        return _singles(tokens, kinds)
    breaks = np.flatnonzero((np.diff(tokens) > 1) | (np.diff(kinds[tokens]) != 0))
    first, last = tokens[np.append(0, breaks + 1)], tokens[np.append(breaks, -1)]
    last_of_kind = np.array([last[kinds[last] == kind][-1] for kind in kinds[last]])
    ends, row_of_span = np.unique(last_of_kind, return_inverse=True)
    return np.column_stack([first, last + 1]), row_of_span, ends


def _replies(contents: Contents) -> list[Message]:
    return [message for message in contents.messages if message.role == "assistant"]


def _is_visible(replies: list[Message], step: int, reply: Tokenized) -> np.ndarray:
    """Which tokens of a step's reply hold some of its content."""
    content = locate(replies[step], reply.text)[1] if replies else None
    if content is None and replies and reply.text.strip() in replies[step].content:
        content = range(len(reply.text))  # ids made afterwards cover only part of the content
    if content is None:
        raise ValueError(
            f"the content of step {step} is not in the text of its token ids, so visible_only "
            'cannot be applied. Leave it out, or pass tokens="template".'
        )
    return (reply.offsets[:, 0] < content.stop) & (reply.offsets[:, 1] > content.start)
