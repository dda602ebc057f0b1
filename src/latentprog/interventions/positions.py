"""Which tokens of a forward pass an edit applies to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from transformers import Cache

from latentprog.interventions.generation import Generations
from latentprog.recording.checks import as_indices
from latentprog.recording.models import ResidualStream, Writer

Positions = int | Sequence[int] | np.ndarray | Tensor | slice | Literal["generated"] | None
Places = Int[Tensor, "#batch #token"]
"""For each token, its place in the list of chosen positions (0 without a list), or -1."""


class Chooser:
    """Follows a model's passes, and says which tokens of the current one are at `positions`.

    A position is a column of the token ids, continued through whatever is generated. A negative
    one counts from the end of the prompt.

    Attributes:
        count: How many positions were listed, or None if they are no list.
    """

    def __init__(self, model: Any, stream: ResidualStream, positions: Positions) -> None:
        self._stream = stream
        self._agent = model if isinstance(model, Writer) else None
        self._positions = chosen = _checked(positions)
        self.count = len(chosen) if isinstance(chosen, list) else None
        bounds = [chosen.start, chosen.stop] if isinstance(chosen, slice) else chosen
        self._from_end = isinstance(bounds, list) and any(n and n < 0 for n in bounds)
        if self._from_end and self._agent:
            raise ValueError('An agent has many prompts to count back from. Use "generated".')
        user = 'positions="generated"' if chosen == "generated" else "A negative position"
        self._generations = Generations(model, stream, user)
        self._prompt_length = 0
        self._table: Tensor | None = None
        self._reached: Tensor | None = None
        self.places: Places | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep `places` current. It stays None if all positions are chosen."""
        self._prompt_length, self._table, self._reached = 0, None, None
        with ExitStack() as stack:
            if self._positions is not None:
                stack.enter_context(self._stream.inputs(self._before_pass))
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
        columns = _columns(inputs)
        if isinstance(self._positions, str):
            self.places = self._generated(columns)
            return
        if self._from_end:
            self._note_prompt(columns)
        self.places = self._listed(columns) if self.count else self._sliced(columns)
        reached = (self.places >= 0).any()
        self._reached = reached if self._reached is None else self._reached | reached

    def _generated(self, columns: Tensor) -> Places:
        generation = self._generations.current
        if generation is None:
            raise ValueError(
                'positions="generated" needs `model.generate`, or a LocalModel as the model. '
                "For other passes, give a slice such as slice(prompt_length, None)."
            )
        # Without a cache, a pass reads all the earlier tokens again.
        return (columns > columns[:, -1:] - generation.n_tokens).long() - 1

    def _note_prompt(self, columns: Tensor) -> None:
        generation = self._generations.current
        if generation and generation.n_tokens:
            return
        if columns[0, 0] == 0:
            self._prompt_length, self._table = columns.shape[1], None
        elif generation or columns.shape[1] > 1 or not self._prompt_length:
            raise ValueError(
                "The prompt comes in pieces, so its end is not known in time. Count positions "
                "from the start instead of giving negative ones."
            )

    def _listed(self, columns: Tensor) -> Places:
        if self._table is None:
            listed = np.array(self._positions)
            listed[listed < 0] += self._prompt_length
            if listed.min() < 0 or len(set(listed)) < len(listed):
                raise ValueError(
                    f"Positions {self._positions} repeat one, or lie before the prompt's start."
                )
            table = np.full(listed.max() + 2, -1)
            table[listed] = np.arange(len(listed))
            self._table = torch.tensor(table, device=columns.device)
        return self._table[columns.clamp(max=len(self._table) - 1)]

    def _sliced(self, columns: Tensor) -> Places:
        span: Any = self._positions
        start, stop = (
            n + self._prompt_length if n and n < 0 else n for n in (span.start, span.stop)
        )
        inside = columns >= (start or 0)
        return (inside if stop is None else inside & (columns < stop)).long() - 1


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


def _columns(inputs: Mapping[str, Any]) -> Int[Tensor, "#batch token"]:
    tokens, mask = tokens_of(inputs), padding_mask(inputs)
    position_ids = inputs.get("position_ids")
    if mask is not None:
        start = mask.shape[1] - tokens.shape[1]
    elif position_ids is not None and inputs.get("attention_mask") is None:
        # They skip padding, but there is none. Multimodal RoPE repeats them on a first axis.
        columns: Tensor = position_ids[0] if position_ids.ndim == 3 else position_ids
        return columns.to(tokens.device)
    else:
        cache = next((value for value in inputs.values() if isinstance(value, Cache)), None)
        start = 0 if cache is None else cache.get_seq_length()
    return start + torch.arange(tokens.shape[1], device=tokens.device)[None]
