"""A store as a sweep reads it: its rows of some kinds, one by one or one a step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from latentprog.recording import ActivationStore
from latentprog.recording.kinds import KINDS, kind_numbers
from latentprog.trajectories import Trajectory

RowChoice = Literal["tokens", "step_mean", "step_last"]


class Sizes(NamedTuple):
    """How much there is at each step. A token here is one that the store has read.

    Attributes:
        rows: The rows of the chosen kinds.
        tokens: The tokens behind them.
        written: The tokens of every kind.
    """

    rows: Int[np.ndarray, " step"]
    tokens: Int[np.ndarray, " step"]
    written: Int[np.ndarray, " step"]


@dataclass(frozen=True)
class ChosenRows:
    """The rows that a sweep's `rows` and `kinds` choose. No kinds means all of them."""

    store: ActivationStore
    choice: RowChoice = "tokens"
    kinds: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.store.is_pooled and self.choice == "tokens":
            # Its tokens are there only as means, and a step's two or three must not weigh alike.
            object.__setattr__(self, "choice", "step_mean")

    @property
    def is_whole(self) -> bool:
        """Whether they are just the stored rows."""
        return self.choice == "tokens" and not self.kinds

    def read(self, run_id: str, layer: int) -> Float[Tensor, "row d"]:
        rows = self.store.rows(run_id, layer)
        if self.is_whole:
            return rows
        steps, counts, kept = self._index(run_id)
        is_last = np.diff(steps[kept], append=-1) != 0
        if self.choice != "step_mean" or is_last.all():
            return rows[kept if self.choice == "tokens" else kept[is_last]]
        step = np.cumsum(is_last) - is_last
        dtype = torch.promote_types(rows.dtype, torch.float32)
        shares = torch.from_numpy(counts[kept] / np.bincount(step, counts[kept])[step]).to(dtype)
        starts = torch.from_numpy(np.flatnonzero(np.diff(step, prepend=-1)))
        means = torch.nn.functional.embedding_bag(
            torch.from_numpy(kept), rows.to(dtype), starts, mode="sum", per_sample_weights=shares
        )
        return means.to(rows.dtype)

    def sizes(self, runs: Iterable[Trajectory]) -> Sizes:
        """Those of the runs' steps, end to end."""
        return Sizes(*map(np.concatenate, zip(*map(self._sizes, runs), strict=True)))

    def pieces(self, run: Trajectory) -> list[list[str]]:
        """Each step's reply, cut after each of its rows, or whole if the store lacks the text."""
        texts, read = self.store.row_texts(run.id), self.store._characters_read(run.id)
        steps, _, kept = self._index(run.id)
        pieces = []
        for step in run.steps:
            own = np.flatnonzero(steps == step.index)
            if not (texts and (is_kept := np.isin(own, kept)).any()):
                pieces.append([step.content])
                continue
            reply = "".join(texts[row] for row in own)
            starts = np.cumsum([0, *(len(texts[row]) for row in own[:-1])])
            cuts = np.maximum.accumulate(starts + np.take(read, own))[is_kept].tolist()
            cuts = cuts if self.choice == "tokens" else cuts[-1:]
            pieces.append([reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        return pieces

    def check_kinds(self, run_ids: list[str]) -> None:
        """Refuse a kind that no row of these runs has."""
        found: set[str] = set()
        for run_id in (run_id for run_id in run_ids if self.kinds and run_id in self.store):
            found.update(KINDS[kind] for kind in np.unique(self._kinds(run_id)))
        if missing := [kind for kind in self.kinds if kind not in found]:
            raise ValueError(
                f"No row of these runs in {self.store.path} has the kind {missing[0]!r}. Their "
                f"kinds are {[kind for kind in KINDS if kind in found]}."
            )

    def _sizes(self, run: Trajectory) -> Sizes:
        """A run that the recorder skipped has nothing."""
        none = np.empty(0, np.int64)
        steps, counts, kept = self._index(run.id) if run.id in self.store else (none, none, none)
        rows, tokens, written = (
            np.bincount(own, weights, run.n_steps).astype(np.int64)
            for own, weights in ((steps[kept], None), (steps[kept], counts[kept]), (steps, counts))
        )
        return Sizes(rows if self.choice == "tokens" else rows.clip(max=1), tokens, written)

    def _index(self, run_id: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each stored row's step and count of tokens, and the places of those that are chosen."""
        tensors = self.store._read(run_id, "steps", "counts")[1]
        steps = tensors["steps"].numpy()
        counts = tensors["counts"].numpy() if "counts" in tensors else np.ones_like(steps)
        if not self.kinds:
            return steps, counts, np.arange(len(steps))
        is_chosen = np.isin(self._kinds(run_id), kind_numbers(self.kinds, "kinds"))
        return steps, counts, np.flatnonzero(is_chosen)

    def _kinds(self, run_id: str) -> Int[np.ndarray, " row"]:
        if (kinds := self.store._read(run_id, "kinds")[1].get("kinds")) is None:
            raise ValueError(
                f"The store at {self.store.path} has no kinds for run {run_id!r}: an earlier "
                "release recorded it, or `add` was given none. Record it again, or leave "
                "out kinds=."
            )
        return kinds.numpy()
