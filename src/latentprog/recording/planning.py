"""Which tokens of a run become rows, and in which context each of them is read."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int, Int8

from latentprog.recording.contexts import Context, Found
from latentprog.recording.kinds import token_kinds
from latentprog.recording.run_files import Rendering, RunInfo, content_hash
from latentprog.recording.templates import TemplateRendering, amends_replies, locate, stopped_clock
from latentprog.recording.tokenizing import NOTHING, Codec, Tokenized
from latentprog.trajectories import Message, RecordedTokens, Trajectory
from latentprog.trajectories.tokens import common_prefix_length, vocabulary_hash
from latentprog.trajectories.trajectory import Contents

TokenSource = Literal["auto", "recorded", "template"]
Pool = Literal["step"] | None


@dataclass(frozen=True)
class RowRule:
    """The options of `ActivationRecorder.record` that decide which rows there are."""

    stride: int
    tokens: TokenSource
    visible_only: bool
    drop_reasoning: bool
    max_tokens: int | None
    pool: Pool = None
    logprobs: bool = False

    def __post_init__(self) -> None:
        if self.pool not in (None, "step"):
            raise ValueError(f'pool must be "step" or None, not {self.pool!r}.')
        if self.tokens not in get_args(TokenSource):
            raise ValueError(f"tokens must be one of {get_args(TokenSource)}, not {self.tokens!r}.")


@dataclass(frozen=True)
class _PlannedStep:
    """A step's context, as a change to the previous one's: whole contexts grow quadratically.

    Attributes:
        spans: The tokens to read: one each, or if they are pooled, each stretch of one kind.
        row_of_span: The row of this step that each belongs to.
        positions: Of each row's last token.
        texts: A piece of the reply for each row. `characters_read` of it reach the row's end.
        predicted: The positions of the tokens whose log-probability is kept.
    """

    kept: int
    added: Int[np.ndarray, " token"]
    spans: Int[np.ndarray, "span 2"]
    row_of_span: Int[np.ndarray, " span"]
    positions: Int[np.ndarray, " row"]
    kinds: Int8[np.ndarray, " row"]
    texts: list[str]
    characters_read: Int[np.ndarray, " row"]
    predicted: range


@dataclass(frozen=True)
class Plan:
    """All that is needed to record a run, without its messages."""

    info: RunInfo
    rule: RowRule
    steps: list[_PlannedStep]

    @property
    def n_rows(self) -> int:
        return sum(len(step.positions) for step in self.steps)

    @property
    def row_steps(self) -> Int[np.ndarray, " row"]:
        return np.repeat(np.arange(len(self.steps)), [len(s.positions) for s in self.steps] or 0)

    @property
    def row_positions(self) -> Int[np.ndarray, " row"]:
        return _joined([step.positions for step in self.steps])

    def contexts(self) -> list[Context]:
        """The fewest sequences that hold the rows, in order: one, unless history was rewritten."""
        groups: list[tuple[np.ndarray, list[_PlannedStep]]] = []
        ids, intact, last = NOTHING.ids, 0, 0
        for step in self.steps:
            ids = np.concatenate([ids[: step.kept], step.added])
            intact = min(intact, step.kept)
            if ends := [
                *step.spans[:1, 0],
                *step.positions[-1:],
                *step.predicted[:1],
                *step.predicted[-1:],
            ]:
                earlier = groups.pop()[1] if groups and last < min(intact, *ends) else []
                earlier.append(step)
                groups.append((ids, earlier))
                intact, last = len(ids), max(ends)
        contexts = []
        for ids, steps in groups:
            starts, ends = np.concatenate([step.spans for step in steps]).T
            predicted = _joined([np.array(step.predicted, int) for step in steps])
            contexts.append(Context(ids, ends - 1, starts if self.rule.pool else None, predicted))
        return contexts

    def rows(self, found: Sequence[Found]) -> Float[torch.Tensor, "layer row d"]:
        """The rows, from what was found in each of `contexts`."""
        states = torch.cat([each.rows for each in found], dim=1)
        if not self.rule.pool:
            return states
        sums = states.new_zeros(len(states), self.n_rows, states.shape[2])
        sums.index_add_(1, torch.from_numpy(self._row_of_span), states)
        return sums / torch.from_numpy(self._counts)[:, None]

    def details(self, found: Sequence[Found]) -> dict[str, np.ndarray]:
        """What a run's file holds besides its rows and their steps and positions."""
        steps = self.steps
        details = {
            "texts": np.frombuffer(json.dumps([t for s in steps for t in s.texts]).encode(), "u1"),
            "characters_read": _joined([step.characters_read for step in steps]),
            "kinds": _joined([step.kinds for step in steps]).astype(np.int8),
        }
        if self.rule.pool:
            details["counts"] = self._counts
        if self.rule.logprobs:
            details["token_counts"] = np.array([len(step.predicted) for step in steps], np.int64)
            sure = [np.empty((0, 2), np.float32), *(each.confidence.numpy() for each in found)]
            details["confidence"] = np.concatenate(sure)
        return details

    @property
    def _row_of_span(self) -> Int[np.ndarray, " span"]:
        before = np.cumsum([0, *(len(step.positions) for step in self.steps)])
        return _joined([s.row_of_span + n for s, n in zip(self.steps, before, strict=False)])

    @property
    def _counts(self) -> Int[np.ndarray, " row"]:
        lengths = _joined([step.spans[:, 1] - step.spans[:, 0] for step in self.steps])
        return np.bincount(self._row_of_span, lengths).astype(np.int64)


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
    ) -> tuple[list[_PlannedStep], bool]:
        if rule.drop_reasoning and rendering == "template":
            messages = tuple(dataclasses.replace(m, reasoning=None) for m in contents.messages)
            contents = dataclasses.replace(contents, messages=messages)
        replies = _replies(contents)
        steps: list[_PlannedStep] = []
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
                _PlannedStep(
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


def _joined(parts: Sequence[np.ndarray]) -> Int[np.ndarray, " n"]:
    return np.concatenate([np.empty(0, np.int64), *parts])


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
