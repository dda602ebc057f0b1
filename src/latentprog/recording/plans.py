"""A run as the recorder will read it: its contexts, and how what is found there becomes rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int, Int8

from latentprog.recording.contexts import Context, Found
from latentprog.recording.run_files import RunInfo
from latentprog.recording.tokenizing import NOTHING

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
class PlannedStep:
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
    steps: list[PlannedStep]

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
        groups: list[tuple[np.ndarray, list[PlannedStep]]] = []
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


def _joined(parts: Sequence[np.ndarray]) -> Int[np.ndarray, " n"]:
    return np.concatenate([np.empty(0, np.int64), *parts])
