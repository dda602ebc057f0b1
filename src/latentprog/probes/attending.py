"""The attention probe's arithmetic: from the rows of whole runs to one logit a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from latentprog.probes.precision import full_precision
from latentprog.probes.rows import Rows, refuse_non_finite

# Runs are taken together until they hold this many values, or fill a GPU's block.
BATCH_VALUES = 2**24


class Layout(NamedTuple):
    """How some rows fall into steps.

    Attributes:
        step_of_row: Each row's step, counted among the steps that have rows.
        run: Each of those steps' run.
        t: Its number in that run.
    """

    step_of_row: Int[Tensor, " row"]
    run: Int[Tensor, " step"]
    t: Int[Tensor, " step"]


class Attended(NamedTuple):
    """Each step's weighted mean of its own rows' values, and the logarithm of their weight."""

    mean: Float[Tensor, "step target"]
    log_weight: Float[Tensor, "step target"]


@dataclass(frozen=True)
class Runs:
    """Rows whose pieces are whole runs, which are read a few at a time and in any order."""

    rows: Rows
    numbers: list[Int[np.ndarray, " step"]]
    lengths: list[Int[np.ndarray, " step"]]
    first_step: Int[np.ndarray, " run_plus_1"]

    @classmethod
    def of(cls, rows: Rows) -> "Runs":
        if rows.steps is None:
            raise ValueError(
                "An attention probe must know each row's step. Give it Rows.from_store(...), or an "
                "array of shape [step, token, d]."
            )
        found = [np.unique(own, return_counts=True) for own in rows.steps]
        numbers, lengths = [own for own, _ in found], [own for _, own in found]
        return cls(rows, numbers, lengths, np.cumsum([0, *map(len, numbers)]))

    @property
    def n_steps(self) -> int:
        return int(self.first_step[-1])

    def batches(self, order: Sequence[int], most_steps: float = np.inf) -> Iterator[list[int]]:
        batch, steps, rows = [], 0, 0
        most_rows = max(BATCH_VALUES // self.rows.width, self.rows.block_rows)
        for run in order:
            batch.append(run)
            steps, rows = steps + len(self.lengths[run]), rows + self.lengths[run].sum()
            if steps >= most_steps or rows >= most_rows:
                yield batch
                batch, steps, rows = [], 0, 0
        if batch:
            yield batch

    def read(self, batch: Sequence[int]) -> tuple[Float[Tensor, "row d"], Layout, np.ndarray]:
        """Some runs' rows relative to the origin, their layout, and their steps' places."""
        lengths, rows = [self.lengths[run] for run in batch], self.rows
        x = torch.empty(
            sum(map(np.sum, lengths)), rows.width, dtype=torch.float32, device=rows.device
        )
        for run, own in zip(batch, x.split([int(each.sum()) for each in lengths]), strict=True):
            torch.sub(rows._piece(run), rows.origin, out=own)
        places = np.concatenate([np.arange(*self.first_step[run : run + 2]) for run in batch])
        layout = (
            np.repeat(np.arange(len(places)), np.concatenate(lengths)),
            np.repeat(batch, list(map(len, lengths))),
            np.concatenate([self.numbers[run] for run in batch]),
        )
        return x, Layout(*(torch.from_numpy(each).to(rows.device) for each in layout)), places


def attend(
    keys: Float[Tensor, "row target"], values: Float[Tensor, "row target"], layout: Layout
) -> Attended:
    """Weigh each step's values by the softmax of its keys."""
    step, zeros = layout.step_of_row, keys.new_zeros(len(layout.t), keys.shape[1])
    top = zeros.scatter_reduce(
        0, step[:, None].expand_as(keys), keys.detach(), "amax", include_self=False
    )
    weights = (keys - top[step]).exp()
    total = zeros.index_add(0, step, weights)
    return Attended(zeros.index_add(0, step, weights * values) / total, top + total.log())


def over_window(steps: Attended, layout: Layout, window: int) -> Float[Tensor, "step target"]:
    """Each step's mean over the rows of its run's last `window` steps."""
    if window == 1:
        return steps.mean
    places = torch.arange(len(layout.t), device=layout.t.device)
    earlier = places - torch.arange(min(window, len(places)), device=places.device)[:, None]
    is_inside = (earlier >= 0) & (layout.run[earlier] == layout.run)
    is_inside &= layout.t - layout.t[earlier] < window
    shares = steps.log_weight[earlier].where(is_inside[..., None], -torch.inf).softmax(dim=0)
    return (shares * steps.mean[earlier]).sum(dim=0)


@full_precision()
def step_logits(
    rows: Rows,
    query: Float[np.ndarray, "target d"],
    coef: Float[np.ndarray, "target d"],
    intercept: Float[np.ndarray, " target"],
    window: int,
) -> Float[np.ndarray, "target step"]:
    """The scores of every step that has rows, under probes given in the rows' own units."""
    runs = Runs.of(rows)
    scores = torch.empty(runs.n_steps, len(coef), dtype=torch.float32)
    if rows.count:
        bias = torch.from_numpy(intercept + coef @ rows.origin.cpu().double().numpy()).float()
        both = torch.from_numpy(np.concatenate([query, coef]).T).float().to(rows.device)
        for batch in runs.batches(range(len(runs.lengths))):
            x, layout, places = runs.read(batch)
            refuse_non_finite(x.sum(dim=0))
            keys, values = (x @ both).chunk(2, dim=1)
            attended = attend(keys, values, layout)
            scores[places] = over_window(attended, layout, window).cpu() + bias
    return scores.T.contiguous().numpy()


def row_shares(rows: Rows, query: Float[np.ndarray, "target d"]) -> Float[np.ndarray, "target row"]:
    """Each row's share of the attention that its step's rows get."""
    lengths = np.concatenate([np.empty(0, int), *Runs.of(rows).lengths])
    keys, starts = rows.logits(query, np.zeros(len(query))), lengths.cumsum() - lengths
    weights = np.exp(keys - np.maximum.reduceat(keys, starts, axis=1).repeat(lengths, axis=1))
    return np.asarray(weights / np.add.reduceat(weights, starts, axis=1).repeat(lengths, axis=1))
