"""What is wanted from a token sequence, and what has been read of it so far."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from latentprog.recording.models import Hidden

Spans = Int[np.ndarray, "span 2"]
"""Each span's first position, and the one after its last."""


@dataclass(frozen=True)
class Context:
    """A token sequence, and what is wanted from it. Positions are sorted and distinct.

    Attributes:
        positions: Those of the wanted states.
        starts: If given, a row is the sum of the states from here up to its position, in float32.
        predicted: The positions of the tokens whose log-probability and entropy are wanted.
    """

    ids: Int[np.ndarray, " token"]
    positions: Int[np.ndarray, " row"]
    starts: Int[np.ndarray, " row"] | None = None
    predicted: Int[np.ndarray, " predicted"] = field(default_factory=lambda: np.empty(0, int))

    @property
    def spans(self) -> Spans:
        first = self.positions if self.starts is None else self.starts
        return np.column_stack([first, self.positions + 1])

    @property
    def last(self) -> int:
        """The last position that anything is wanted of."""
        return int(max(self.positions.max(initial=0), self.predicted.max(initial=0)))


class Found(NamedTuple):
    """What was wanted of a context, on the CPU."""

    rows: Float[torch.Tensor, "layer row d"]
    confidence: Float[torch.Tensor, "predicted 2"]


class Collector:
    """Gathers what is wanted of a context from passes that each cover a stretch of its tokens."""

    def __init__(self, context: Context) -> None:
        self.is_pooled = context.starts is not None
        self._spans, self._predicted = context.spans, context.predicted
        self._predicted_ids = context.ids[context.predicted]
        self._rows: torch.Tensor | None = None
        self._confidence = [torch.empty(0, 2, dtype=torch.float32)]

    def spans(self, stretch: range) -> Spans:
        """The wanted spans, cut to a stretch and counted from its start."""
        spans: Spans = self._spans[self._within(stretch)]
        return np.asarray((spans - stretch.start).clip(0, len(stretch)))

    def predictions(self, stretch: range) -> Int[np.ndarray, "predicted 2"]:
        """The place in a stretch of each state that predicts a wanted token, and that token."""
        first, end = np.searchsorted(self._predicted - 1, [stretch.start, stretch.stop])
        places = self._predicted[first:end] - 1 - stretch.start
        return np.column_stack([places, self._predicted_ids[first:end]])

    def add(self, stretch: range, found: Found) -> None:
        """Take what a pass found for this stretch's `spans` and `predictions`."""
        if self._rows is None:
            new = found.rows.new_zeros if self.is_pooled else found.rows.new_empty
            self._rows = new(len(found.rows), len(self._spans), found.rows.shape[2])
        own = self._rows[:, self._within(stretch)]
        own.copy_(own + found.rows if self.is_pooled else found.rows)
        self._confidence.append(found.confidence)

    def take(self) -> Found:
        """All that was gathered, which is then let go."""
        assert self._rows is not None
        rows, self._rows = self._rows, None
        return Found(rows, torch.cat(self._confidence))

    def _within(self, stretch: range) -> slice:
        first, end = self._spans.T
        return slice(
            np.searchsorted(end, stretch.start, "right"), np.searchsorted(first, stretch.stop)
        )


def span_sums(spans: Spans, hidden: Hidden) -> Float[torch.Tensor, "span d"]:
    """The sums over some spans of the first sequence, where its states are."""
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    sums = [hidden[0, first:end].sum(dim=0, dtype=dtype) for first, end in spans.tolist()]
    return torch.stack(sums) if sums else hidden.new_empty(0, hidden.shape[2], dtype=dtype)


def covered(spans: Spans) -> Int[np.ndarray, " position"]:
    """Every position of each span, in their order."""
    lengths = spans[:, 1] - spans[:, 0]
    return np.asarray(np.repeat(spans[:, 1] - lengths.cumsum(), lengths) + np.arange(lengths.sum()))
