"""What a probe, a baseline or the observer reads: rows, position, or numbers for each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int
from sklearn.preprocessing import SplineTransformer
from torch import Tensor

from latentprog.horizon.row_choice import ChosenRows
from latentprog.horizon.timeline import Part, Timeline
from latentprog.probes.rows import Reader, Rows

SPLINE_KNOTS = 8
PIECE_ROWS = 2048
# Another tokenizer may leave a very short reply without a row. More than this is truncation.
MAX_UNREAD_SHARE = 0.05


@dataclass(frozen=True)
class Units:
    """What gets one score: a row, or a step that stands for all its rows."""

    steps: Int[np.ndarray, " unit"]
    weights: Float[np.ndarray, " unit"]

    @classmethod
    def rows_of(cls, part: Part) -> "Units":
        return cls(part.step_of_row, np.ones(len(part.step_of_row)))

    @classmethod
    def steps_of(cls, part: Part, timeline: Timeline) -> "Units":
        return cls(part.steps, timeline.n_rows[part.steps].astype(float))


@dataclass(frozen=True)
class Inputs:
    """The features of a part's units, in pieces.

    Attributes:
        steps: For a probe that attends, whose units are steps: the step of each run's rows.
    """

    units: Units
    readers: Sequence[Reader]
    width: int
    steps: Sequence[Int[np.ndarray, " row"]] | None = None

    def rows(self, device: torch.device, memory_gb: float) -> Rows:
        count = len(self.units.steps) if self.steps is None else sum(map(len, self.steps))
        shape = (count, self.width)
        return Rows(self.readers, shape, device=device, memory_gb=memory_gb, steps=self.steps)


Features = Callable[[Part], Inputs]
ReadRun = Callable[[str, int], Float[Tensor, "row d"]]
"""Gives a run's rows at a layer, as `ActivationStore.rows` does."""


class StepTable(NamedTuple):
    """Features that belong to whole steps. `look_up` takes places in the timeline."""

    look_up: Callable[[Int[np.ndarray, " step"]], Float[Tensor, "step d"]]
    width: int

    def beside(self, other: "StepTable") -> "StepTable":
        """Both tables' columns."""
        return StepTable(
            lambda steps: torch.cat([self.look_up(steps), other.look_up(steps)], dim=1),
            self.width + other.width,
        )

    def features(self, timeline: Timeline) -> Features:
        return lambda part: Inputs(
            Units.steps_of(part, timeline), _pieces(self.look_up, part.steps), self.width
        )


class FeatureSource(ABC):
    """A baseline's features for all the runs. Any scaling is learnt from a fold's training part.

    Attributes:
        l2: The baseline's penalty, or None if validation should choose it.
    """

    l2: float | None = None

    @abstractmethod
    def tables(self, timeline: Timeline, training: Part) -> list[StepTable]:
        """What validation may choose from, such as layers. It is empty if the input is absent."""

    def features(self, timeline: Timeline, training: Part) -> list[Features]:
        """As `tables`, but row by row where the source has rows."""
        return [table.features(timeline) for table in self.tables(timeline, training)]

    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the features do."""


@dataclass(frozen=True)
class Numbers(FeatureSource):
    values: Float[np.ndarray, "step d"]

    def table(self) -> StepTable:
        return StepTable(lambda steps: torch.from_numpy(self.values[steps]), self.values.shape[1])

    def tables(self, timeline: Timeline, training: Part) -> list[StepTable]:
        return [self.table()]

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(self.values).data)


class Position(FeatureSource):
    """Cubic splines of each row's step, and of its place among its run's and its step's tokens."""

    l2 = 1e-3  # thirty features need no search

    def tables(self, timeline: Timeline, training: Part) -> list[StepTable]:
        """There are none, since position differs between the rows of a step."""
        return []

    def features(self, timeline: Timeline, training: Part) -> list[Features]:
        tokens, before = timeline.sizes.tokens, timeline.tokens_before

        def coordinates(part: Part) -> Int[np.ndarray, "row 3"]:
            step, place = part.step_of_row, np.arange(len(part.step_of_row))
            # A step that has one score has it at its last token.
            in_step = tokens[step] - (np.searchsorted(step, step, "right") - place)
            return np.column_stack([timeline.t[step], before[step] + in_step, in_step])

        limits = (timeline.lengths.max(), (before + tokens).max(), tokens.max())
        tables = [_splines(*axis) for axis in zip(coordinates(training).T, limits, strict=True)]

        def look_up(rows: np.ndarray) -> Tensor:
            return torch.cat([own[axis] for own, axis in zip(tables, rows.T, strict=True)], dim=1)

        width = sum(table.shape[1] for table in tables)
        return [
            lambda part: Inputs(Units.rows_of(part), _pieces(look_up, coordinates(part)), width)
        ]

    def digest(self) -> str:
        return ""


class OtherStore(FeatureSource):
    """Another store's rows for the same runs, which may come from another tokenizer or stride.

    A step that it has no row for takes the nearest of its run's rows, an earlier one if it can.
    """

    def __init__(self, rows: ChosenRows, timeline: Timeline) -> None:
        self._chosen, self._store, store = rows, rows.store, rows.store
        store.check_matches(timeline.runs)
        self._run_ids = [run.id for run in timeline.runs]
        self._n_rows = rows.sizes(timeline.runs).rows
        is_unread = (timeline.n_rows > 0) & (self._n_rows == 0)
        is_in_empty_run = (np.bincount(timeline.run, self._n_rows) == 0)[timeline.run]
        share = timeline.n_rows[is_unread].sum() / timeline.n_rows.sum()
        if share > MAX_UNREAD_SHARE or (is_unread & is_in_empty_run).any():
            raise ValueError(
                f"{store.path} has no rows for {is_unread.sum():,} of the "
                f"{np.count_nonzero(timeline.n_rows):,} steps that the probe reads, such as in run "
                f"{self._run_ids[timeline.run[is_unread][0]]!r}. Record more of each run."
            )

    def tables(self, timeline: Timeline, training: Part) -> list[StepTable]:
        def means(layer: int, steps: Int[np.ndarray, " step"]) -> Float[Tensor, "step d"]:
            pieces = []
            for run, own in _by_run(timeline, steps):
                rows, counts = self._rows(timeline, layer, run, own), self._counts(own)
                lengths = torch.from_numpy(counts)
                pieces.append(torch.segment_reduce(rows.float(), "mean", lengths=lengths))
            return torch.cat(pieces)

        return [StepTable(partial(means, n), self._store.width) for n in self._store.layers]

    def features(self, timeline: Timeline, training: Part) -> list[Features]:
        def inputs(layer: int, part: Part) -> Inputs:
            # Each step weighs what it does for the probe, so that both are scored alike.
            counts = self._counts(part.steps)
            weights = np.repeat(timeline.n_rows[part.steps] / counts, counts)
            runs = _by_run(timeline, part.steps)
            readers = [partial(self._rows, timeline, layer, *run) for run in runs]
            return Inputs(Units(np.repeat(part.steps, counts), weights), readers, self._store.width)

        return [partial(inputs, layer) for layer in self._store.layers]

    def digest(self) -> str:
        return self._store.fingerprint(self._run_ids)

    def _counts(self, steps: Int[np.ndarray, " step"]) -> Int[np.ndarray, " step"]:
        return np.asarray(self._n_rows[steps].clip(1))

    def _rows(
        self, timeline: Timeline, layer: int, run: int, steps: Int[np.ndarray, " step"]
    ) -> Float[Tensor, "row d"]:
        start, end = timeline.first_step[run : run + 2]
        counts, ends = self._counts(steps), np.cumsum(self._n_rows[start:end])[steps - start]
        places = np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum())
        return self._chosen.read(self._run_ids[run], layer)[places.clip(0)]


def activations(read: ReadRun, width: int, timeline: Timeline, layer: int) -> Features:
    def inputs(part: Part) -> Inputs:
        readers = [partial(read, timeline.runs[run].id, layer) for run in part.runs]
        steps = None
        if timeline.attends:
            by_run = _by_run(timeline, part.steps)
            steps = [timeline.t[own].repeat(timeline.sizes.rows[own]) for _, own in by_run]
        return Inputs(Units.rows_of(part), readers, width, steps)

    return inputs


def first_rows(read: ReadRun, width: int, timeline: Timeline, layer: int) -> Features:
    """Each run's first row, for all its steps."""

    def inputs(part: Part) -> Inputs:
        firsts = [read(timeline.runs[run].id, layer)[:1].clone() for run in part.runs]
        table = torch.cat(firsts) if firsts else torch.empty(0, width)
        places = np.searchsorted(part.runs, timeline.run[part.steps])
        return Inputs(Units.steps_of(part, timeline), _pieces(table.__getitem__, places), width)

    return inputs


def ramps(counts: Float[np.ndarray, "step column"]) -> Float[np.ndarray, "step ramp"]:
    """Each count's logarithm, and a ramp over each of its doublings, so that a fit can bend."""
    logs = np.log2(1 + counts, dtype=np.float32)
    bent = [
        (column - knot).clip(0, 1)
        for column in logs.T
        for knot in range(int(column.max(initial=0)) + 1)
    ]
    return np.column_stack([logs, *bent])


def _splines(seen: Int[np.ndarray, " row"], limit: int) -> Float[Tensor, "value spline"]:
    knots = np.unique(np.quantile(np.log1p(seen), np.linspace(0, 1, SPLINE_KNOTS)))
    if len(knots) < 2:
        return torch.zeros(limit, 1)
    splines = SplineTransformer(knots=knots[:, None])
    return torch.from_numpy(splines.fit_transform(np.log1p(np.arange(limit))[:, None])).float()


def _by_run(
    timeline: Timeline, steps: Int[np.ndarray, " step"]
) -> list[tuple[int, Int[np.ndarray, " step"]]]:
    runs, starts = np.unique(timeline.run[steps], return_index=True)
    return list(zip(runs.tolist(), np.split(steps, starts[1:]), strict=False))


def _pieces(look_up: Callable[[np.ndarray], Tensor], keys: np.ndarray) -> list[Reader]:
    return [partial(look_up, keys[i : i + PIECE_ROWS]) for i in range(0, len(keys), PIECE_ROWS)]
