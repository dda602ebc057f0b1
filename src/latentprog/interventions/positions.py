"""Which tokens of a forward pass an edit applies to."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from transformers import Cache

from latentprog.interventions.generation import Generations
from latentprog.recording.checks import as_indices
from latentprog.recording.models import OwnHook, ResidualStream, Writer

Positions = int | Sequence[int] | np.ndarray | Tensor | slice | Literal["generated"] | None
Places = Int[Tensor, "#batch #token"]
"""For each token, its place in the list of chosen positions (0 without a list), or -1."""


class Chooser:
    """Follows a model's passes, and says which tokens of the current one are at `positions`.

    A position is a column of the token ids, continued through whatever is generated. A negative
    one counts from the end of each row's prompt. With `skips_padding`, 0 is each row's first token.

    Attributes:
        count: How many positions were listed, or None if they are no list.
        needs_all: Whether none of them may fall on padding, as when each has a donor of its own.
    """

    def __init__(
        self, model: Any, stream: ResidualStream, positions: Positions, skips_padding: bool = False
    ) -> None:
        self._stream, self._skips_padding = stream, skips_padding
        self._agent = model if isinstance(model, Writer) else None
        self._positions = chosen = _checked(positions)
        self.count = len(chosen) if isinstance(chosen, list) else None
        self.needs_all = False
        bounds = [chosen.start, chosen.stop] if isinstance(chosen, slice) else chosen
        self._from_end = isinstance(bounds, list) and any(n and n < 0 for n in bounds)
        if self._from_end and self._agent:
            raise ValueError('An agent has many prompts to count back from. Use "generated".')
        user = 'positions="generated"' if chosen == "generated" else "A negative position"
        self._generations = Generations(model, stream, user)
        self._reset()
        self.places: Places | None = None

    def _reset(self) -> None:
        self._prompt_ends: Int[Tensor, "#batch 1"] | None = None
        self._table: Tensor | None = None
        self._reached: Tensor | None = None
        self._n_read: int | Tensor = 0

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep `places` current. It stays None if all positions are chosen."""
        self._reset()
        with ExitStack() as stack:
            if self._positions is not None:
                stack.enter_context(self._stream.inputs(OwnHook(self._before_pass)))
            if self._from_end or (self._positions == "generated" and not self._agent):
                stack.enter_context(self._generations.followed())
            yield
        if self._reached is not None and not self._reached:
            raise ValueError(
                f"The model never read a token at positions {self._positions}, so nothing changed."
            )

    def _before_pass(self, inputs: Mapping[str, Any]) -> None:
        if self._positions == "generated" and self._agent:
            self.places = torch.tensor([[0 if n else -1] for n in self._agent.written] or [[-1]])
            return
        columns = _columns(inputs, self._n_read)
        self._n_read = columns[:1, -1:] + 1
        if isinstance(self._positions, str):
            self.places = self._generated(columns)
            return
        starts, is_text = _text_of(inputs, columns)
        if self._from_end:
            self._note_prompt(columns, is_text)
        if self._skips_padding:
            self.places = torch.where(is_text, self._listed((columns - starts).clamp(min=0)), -1)
        else:
            self.places = self._places(columns)
            if columns.shape[1] > 1 and inputs.get("attention_mask") is not None:
                self._refuse_padding(padding_mask(inputs), starts, int(columns[0, -1]) + 1)
        reached = (self.places >= 0).any()
        self._reached = reached if self._reached is None else self._reached | reached

    def _places(self, columns: Tensor) -> Places:
        return self._listed(columns) if self.count else self._sliced(columns)

    def _refuse_padding(self, mask: Tensor | None, starts: Tensor, width: int) -> None:
        """Refuse a prompt in which a row would miss the edit, or one of a donor's states."""
        listed = 0 if self._table is None else self._table.shape[1]
        columns = torch.arange(max(width + 1, listed), device=starts.device)[None]
        is_text = columns >= starts
        if mask is not None:  # What comes after the mask is text, unless the row has ended.
            mask = mask.to(starts.device) != 0
            is_text[:, :width] = mask
            is_text[:, width:] = mask[:, -1:] | ~mask.any(1, keepdim=True)
        chosen = self._places(columns) >= 0
        missed = (chosen & ~is_text).any(1)
        if not self.needs_all:
            missed &= ~(chosen & is_text).any(1)
        if missed.any():
            raise ValueError(
                f"Positions {self._positions} fall on padding in row {int(missed.nonzero()[0])}, "
                "where an edit does nothing. Give negative positions within each row's own "
                "prompt, or read the rows one at a time."
            )

    def _generated(self, columns: Tensor) -> Places:
        generation = self._generations.current
        if generation is None:
            raise ValueError(
                'positions="generated" needs `model.generate`, or a LocalModel as the model. '
                "For other passes, give a slice such as slice(prompt_length, None)."
            )
        # Without a cache, a pass reads all the earlier tokens again.
        return (columns > columns[:, -1:] - generation.n_tokens).long() - 1

    def _note_prompt(self, columns: Tensor, is_text: Tensor) -> None:
        generation = self._generations.current
        if generation and generation.n_tokens:
            return
        if columns[0, 0] == 0 and is_text.any(1).all():
            numbers = torch.arange(1, columns.shape[1] + 1, device=columns.device)
            self._prompt_ends, self._table = (numbers * is_text).amax(1, keepdim=True), None
        elif generation or columns.shape[1] > 1 or self._prompt_ends is None:
            raise ValueError(
                "The prompt comes in pieces, so its end is not known in time. Count positions "
                "from the start instead of giving negative ones."
            )

    def _listed(self, columns: Tensor) -> Places:
        if self._table is None:
            ends = [[0]] if self._prompt_ends is None else self._prompt_ends.tolist()
            listed = np.array(self._positions)
            listed = listed + np.array(ends) * (listed < 0)
            if listed.min() < 0 or (np.diff(np.sort(listed)) == 0).any():
                raise ValueError(
                    f"Positions {self._positions} repeat one, or lie before the prompt's start."
                )
            table = np.full((len(listed), listed.max() + 2), -1)
            np.put_along_axis(table, listed, np.arange(listed.shape[1]), axis=1)
            self._table = torch.tensor(table, device=columns.device)
        return self._table.take_along_dim(columns.clamp(max=self._table.shape[1] - 1), dim=1)

    def _sliced(self, columns: Tensor) -> Places:
        span: Any = self._positions
        start, stop = (n + self._prompt_ends if n and n < 0 else n for n in (span.start, span.stop))
        inside = columns >= (0 if start is None else start)
        return (inside if stop is None else inside & (columns < stop)).long() - 1

    def __str__(self) -> str:
        positions = str(self._positions)
        digest = hashlib.sha256(positions.encode()).hexdigest()[:16]
        return f"positions {positions if len(positions) < 80 else digest}"


def _checked(positions: Positions) -> list[int] | slice | str | None:
    if positions is None or (isinstance(positions, str) and positions == "generated"):
        return positions
    if isinstance(positions, slice):
        bounds = (positions.start, positions.stop)
        if positions.step is None and all(n is None or isinstance(n, Integral) for n in bounds):
            return positions
    elif not isinstance(positions, str):
        indices: Any = positions if np.ndim(positions) else [positions]
        if listed := as_indices(indices, "positions").tolist():
            return list(listed)
    raise ValueError(
        'positions must be None (all), "generated", one or more integers, or a slice without a '
        f"step, not {positions!r}."
    )


def tokens_of(inputs: Mapping[str, Any]) -> Tensor:
    """A pass's token ids, or the embeddings that stand for them: [batch, token, ...]."""
    candidates = (inputs.get("input_ids"), inputs.get("inputs_embeds"), *inputs.values())
    return next(value for value in candidates if isinstance(value, Tensor))


def padding_mask(inputs: Mapping[str, Any]) -> Int[Tensor, "batch column"] | None:
    mask = inputs.get("attention_mask")
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _text_of(
    inputs: Mapping[str, Any], columns: Int[Tensor, "#batch token"]
) -> tuple[Int[Tensor, "#batch 1"], Bool[Tensor, "#batch token"]]:
    """The column at which each row's text starts, and which of the pass's tokens are no padding."""
    if (mask := padding_mask(inputs)) is not None:
        is_text = mask.to(columns.device) != 0
        return is_text.byte().argmax(1, keepdim=True), is_text[:, -columns.shape[1] :]
    # A static cache gets a mask for each query, but `generate` numbers only the text.
    numbers = inputs.get("position_ids")
    numbers = columns if numbers is None else numbers[0] if numbers.ndim == 3 else numbers
    starts = columns[:, -1:] - numbers[:, -1:].to(columns.device)
    return starts, columns >= starts


def _columns(inputs: Mapping[str, Any], n_read: int | Tensor) -> Int[Tensor, "#batch token"]:
    tokens, mask = tokens_of(inputs), padding_mask(inputs)
    position_ids = inputs.get("position_ids")
    start: int | Tensor
    if mask is not None:
        start = mask.shape[1] - tokens.shape[1]
    elif position_ids is not None and inputs.get("attention_mask") is None:
        # They skip padding, but there is none. Multimodal RoPE repeats them on a first axis.
        columns: Tensor = position_ids[0] if position_ids.ndim == 3 else position_ids
        return columns.to(tokens.device)
    else:
        cache = next((value for value in inputs.values() if isinstance(value, Cache)), None)
        try:
            start = 0 if cache is None else cache.get_seq_length()
        except ValueError:  # Recurrent layers, as in Mamba, keep no length.
            start = n_read if cache and cache.has_previous_state() else 0
    return start + torch.arange(tokens.shape[1], device=tokens.device)[None]
