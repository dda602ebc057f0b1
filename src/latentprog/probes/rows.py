"""A matrix of rows that is read in blocks, from memory or from disk, onto a CPU or a GPU."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from operator import call
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Int8
from torch import Tensor

from latentprog._provenance import is_same_model
from latentprog._sites import Site
from latentprog.metrics.inputs import widest_float
from latentprog.probes.labels import Signs
from latentprog.probes.precision import full_precision

if TYPE_CHECKING:
    from latentprog.recording import ActivationStore

Reader = Callable[[], Float[Tensor, "row d"]]
Block = tuple[slice, Float[Tensor, "row d"]]
"""A place among the rows, and the rows there, relative to `Rows.origin`."""

# On a CPU a block stays in cache between the two products of a pass. On a GPU it fills the cores.
CPU_BLOCK_VALUES = 2**21
GPU_BLOCK_VALUES = 2**27
MIN_BLOCK_WIDTH = 512  # narrow rows still bring a [target, row] block of logits
READ_AHEAD = 4
CPU_MEMORY_GB = 3.0
GPU_MEMORY_SHARE = 0.6
VALIDATION_MEMORY_SHARE = 0.2


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, else a GPU if there is one, with its index."""
    return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device


class ReadFrom(NamedTuple):
    """Where some rows came from, as far as that is known.

    Attributes:
        rows: "step_mean" or "step_last" if each row stands for a step.
        kinds: The kinds of token that they were chosen from, if not all.
    """

    model: str | None = None
    model_fingerprint: str | None = None
    layer: int | None = None
    site: Site | None = None
    rows: str | None = None
    kinds: Sequence[str] | None = None

    def check(self, other: "ReadFrom") -> None:
        """Refuse rows that a probe of this model, layer and site does not read."""
        places = ((self.layer, other.layer), (self.site, other.site))
        is_elsewhere = any(None not in pair and pair[0] != pair[1] for pair in places)
        if is_elsewhere or not is_same_model(self[:2], other[:2]):
            raise ValueError(
                f"The probe reads {self}, but the rows are from {other}. To try it on them all "
                "the same, pass them as an array."
            )

    def filled_by(self, other: "ReadFrom") -> "ReadFrom":
        known: Any = (b if a is None else a for a, b in zip(self, other, strict=True))
        return ReadFrom(*known)

    def __str__(self) -> str:
        site = f", at the site {self.site!r}" if self.site else ""
        return f"layer {self.layer} of {self.model or 'a model'} ({self.model_fingerprint}){site}"


class Rows:
    """Rows in pieces, which stay resident in their own dtype as far as the memory budget goes.

    Args:
        readers: Each returns one piece. Pieces past the budget are read again on every pass.
        shape: The shape of all the pieces together.
        device: Where the arithmetic runs.
        memory_gb: The budget for resident pieces. A CPU keeps either all of them or none.
        steps: If each piece is a run, the step of each of its rows, for a probe that reads steps.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        shape: tuple[int, int],
        *,
        device: str | torch.device | None = None,
        memory_gb: float | None = None,
        steps: Sequence[Int[np.ndarray, " row"]] | None = None,
    ) -> None:
        self.steps = steps
        self.count, self.width = shape
        self.device = choose_device(device)
        self.block_rows = _block_rows(self.width, self.device)
        self.read_from = ReadFrom()
        self._readers = readers
        self._resident: list[Tensor] = []
        self._unfilled: Tensor | None = None
        self._memory_gb = memory_gb
        self._origin: Tensor | None = None
        self._converted: dict[torch.dtype, list[Block]] = {}

    @classmethod
    def from_array(
        cls,
        x: Float[np.ndarray | Tensor, "row d"],
        *,
        device: str | torch.device | None = None,
        memory_gb: float | None = None,
        steps: Int[np.ndarray, " row_of_a_run"] | None = None,
    ) -> Self:
        """View an array, a memory map or a tensor as rows, without copying it.

        With `steps`, it holds runs of one length end to end, and their rows have these steps.
        """
        if not isinstance(x, Tensor):
            with warnings.catch_warnings(action="ignore"):  # read-only is fine: we never write
                x = torch.from_numpy(x if min(x.strides) >= 0 else x.copy())
        if device is None and x.device.type != "cpu":
            device = x.device
        size = _block_rows(x.shape[1], choose_device(device)) if steps is None else len(steps)
        pieces = x.detach().split(size)
        readers = [piece.detach for piece in pieces]
        rows = cls(readers, (len(x), x.shape[1]), device=device, memory_gb=memory_gb)
        rows.steps = None if steps is None else [steps[: len(piece)] for piece in pieces]
        if x.device == rows.device:
            rows._resident = list(pieces)
        return rows

    @classmethod
    def from_store(
        cls,
        store: "ActivationStore",
        layer: int,
        run_ids: Sequence[str] | None = None,
        *,
        device: str | torch.device | None = None,
        memory_gb: float | None = None,
    ) -> Self:
        """Stream one layer of these runs, in this order. The default is `store.run_ids`."""
        run_ids = store.run_ids if run_ids is None else run_ids
        steps = [(run_id, own) for run_id in run_ids if len(own := store.steps(run_id))]
        readers = [partial(store.rows, run_id, layer) for run_id, _ in steps]
        shape = (sum(len(own) for _, own in steps), store.width)
        by_run = [own for _, own in steps]
        rows = cls(readers, shape, device=device, memory_gb=memory_gb, steps=by_run)
        pooled = "step_mean" if store.is_pooled else None
        rows.read_from = ReadFrom(
            store.model, store.model_fingerprint, int(layer), store.site, pooled
        )
        return rows

    @cached_property
    def _free_bytes(self) -> float:
        """Taken at the first pass, by when other rows, such as training's, have had their share."""
        return 1e9 * (
            default_memory_gb(self.device) if self._memory_gb is None else self._memory_gb
        )

    @property
    def origin(self) -> Float[Tensor, " d"]:
        """A typical row. Blocks are given relative to it, so that float32 keeps their detail."""
        if self._origin is None:
            head = self._moved(self._readers[0]()[:64])
            self._origin = head.to(torch.promote_types(head.dtype, torch.float32)).median(0).values
        return self._origin

    def blocks(self, dtype: torch.dtype = torch.float32, keeps: bool = False) -> Iterator[Block]:
        """One pass. Each block is read-only, and valid until the next.

        With `keeps`, many passes in this dtype are to come, so it converts only once if that fits.
        """
        size = dtype.itemsize * self.count * self.width
        if keeps and dtype not in self._converted and size <= self._free_bytes:
            room = self._room(dtype)
            self._converted[dtype] = [(at, room[at].copy_(each)) for at, each in self._convert()]
            self._free_bytes -= size
        return iter(
            self._converted.get(dtype)
            or ((place, each.to(dtype)) for place, each in self._convert())
        )

    @full_precision()
    def logits(
        self, coef: Float[np.ndarray, "target d"], intercept: Float[np.ndarray, " target"]
    ) -> Float[np.ndarray, "target row"]:
        """The scores of every row under probes given in the rows' own units."""
        scores = torch.empty(len(coef), self.count, dtype=torch.float32)
        if self.count:
            exact = torch.tensor(coef, dtype=torch.float64)
            at_origin = torch.tensor(intercept) + exact @ self.origin.cpu().double()
            weights, bias = (part.float().to(self.device) for part in (exact, at_origin[:, None]))
            for place, block in self.blocks():
                refuse_non_finite(block.sum(dim=0))
                scores[:, place] = torch.addmm(bias, weights, block.T)
        return scores.numpy()

    def _labelled(
        self, signs: Signs, weights: Float[np.ndarray, " row"] | None
    ) -> tuple[Int8[Tensor, "target row"], Float[Tensor, " row"]]:
        """Labels and weights on the rows' device. The weights get a mean of 1."""
        scaled = np.ones(self.count) if weights is None else weights / weights.mean()
        return torch.from_numpy(signs).to(self.device), torch.tensor(scaled).float().to(self.device)

    def _to_numpy(self, kept: Bool[np.ndarray, " row"]) -> Float[np.ndarray, "kept d"]:
        """A float32 copy of some of the rows, as they were given."""
        copy, start, filled = torch.empty(int(kept.sum()), self.width, dtype=torch.float32), 0, 0
        for piece in self._pieces():
            own = piece.cpu()[torch.from_numpy(kept[start : start + len(piece)])]
            copy[filled : filled + len(own)] = own
            start, filled = start + len(piece), filled + len(own)
        return copy.numpy()

    def __repr__(self) -> str:
        return f"Rows(count={self.count}, width={self.width}, device={str(self.device)!r})"

    def _moved(self, piece: Tensor) -> Tensor:
        if piece.dtype == torch.float64:
            piece = piece.to(widest_float(self.device))
        return piece.to(self.device)

    def _room(self, dtype: torch.dtype) -> Tensor:
        """One allocation for all the rows. The system never gets thousands of small ones back."""
        return torch.empty(self.count, self.width, dtype=dtype, device=self.device)

    def _keep(self, piece: Tensor, budget: float) -> None:
        is_whole = piece.itemsize * self.count * self.width <= budget
        if is_whole and not self._resident:
            self._unfilled = self._room(piece.dtype)
        if self._unfilled is not None and self._unfilled.dtype == piece.dtype:
            self._resident.append(self._unfilled[: len(piece)].copy_(piece))
            self._unfilled = self._unfilled[len(piece) :]
        # The page cache holds what a CPU cannot, so there a part gains little.
        elif is_whole or self.device.type != "cpu":
            self._resident.append(piece)
        else:
            self._free_bytes = -1  # the resident pieces must be the first ones

    def _convert(self) -> Iterator[Block]:
        if not self.count:
            return
        buffer = torch.empty(min(self.block_rows, self.count), self.width, device=self.device)
        origin, start, filled = self.origin, 0, 0
        for piece in self._pieces():
            while len(piece):
                taken = min(len(piece), len(buffer) - filled)
                torch.sub(piece[:taken], origin, out=buffer[filled : filled + taken])
                piece, filled = piece[taken:], filled + taken
                if filled == len(buffer) or start + filled == self.count:
                    yield slice(start, start + filled), buffer[:filled]
                    start, filled = start + filled, 0

    def _piece(self, index: int) -> Tensor:
        """One piece, out of turn."""
        is_resident = index < len(self._resident)
        return self._resident[index] if is_resident else self._moved(self._readers[index]())

    def _pieces(self) -> Iterator[Tensor]:
        """The resident pieces, then the others, read by a thread while the caller computes."""
        waiting, budget = self._readers[len(self._resident) :], self._free_bytes
        yield from self._resident
        if not waiting:
            return
        # Short pieces are read about a block at a time, since handing one over takes as long.
        size = max(self.block_rows * len(self._readers) // max(self.count, 1), 1)
        groups = deque(waiting[start : start + size] for start in range(0, len(waiting), size))
        ahead: deque[Future[list[Tensor]]] = deque()
        with ThreadPoolExecutor(1) as reader:
            while groups or ahead:
                while groups and len(ahead) < READ_AHEAD:
                    ahead.append(reader.submit(list, map(call, groups.popleft())))
                for piece in map(self._moved, ahead.popleft().result()):
                    self._free_bytes -= piece.nbytes
                    if self._free_bytes >= 0:
                        self._keep(piece, budget)
                    yield piece


def refuse_non_finite(sums: Tensor) -> None:
    """Check sums over rows, which is cheaper than checking the rows and finds the same."""
    if not sums.isfinite().all():
        raise ValueError(
            "The rows hold NaN, infinity or values too large for float32. "
            "Drop those rows, or record them again in bfloat16 or float32."
        )


def _block_rows(width: int, device: torch.device) -> int:
    values = CPU_BLOCK_VALUES if device.type == "cpu" else GPU_BLOCK_VALUES
    return max(values // max(width, MIN_BLOCK_WIDTH), 256)


def default_memory_gb(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_MEMORY_GB
    torch.cuda.empty_cache()  # what an earlier layer's rows held counts as free
    return GPU_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0] / 1e9
