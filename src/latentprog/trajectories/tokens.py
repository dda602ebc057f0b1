"""The token ids that a run kept."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class StepTokens:
    """One step's ids, as a change to the previous step's prompt and reply.

    Attributes:
        kept: How many ids of that sequence this step's prompt starts with. It is all of them
            unless the chat template rewrote history.
        added: The rest of the prompt.
        generated: The reply.
        logprobs: The log-probability of each of its tokens, as the writer gave them, or None.
        entropies: The entropy, in nats, of the model's distribution at each of them, or None.
    """

    kept: int
    added: list[int]
    generated: list[int]
    logprobs: list[float | None] | None = None
    entropies: list[float] | None = None

    def __repr__(self) -> str:
        added, generated = len(self.added), len(self.generated)
        return f"StepTokens({self.kept} kept, {added} added, {generated} generated)"


@dataclass(frozen=True, slots=True)
class RecordedTokens:
    """The ids of every step of a run.

    Attributes:
        steps: One entry a step.
        tokenizer: The name of the tokenizer that the ids belong to.
        vocabulary_hash: See `vocabulary_hash`. It identifies the tokenizer better than a name.
        source: "sampled" if the model really saw and wrote these ids; "rendered" if they were
            made afterwards from the finished conversation.
    """

    steps: tuple[StepTokens, ...]
    tokenizer: str | None = None
    vocabulary_hash: str | None = None
    source: Literal["sampled", "rendered"] = "sampled"

    def turns(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the whole prompt and the reply of each step."""
        sequence: list[int] = []
        for step in self.steps:
            prompt = sequence[: step.kept] + step.added
            sequence = prompt + step.generated
            yield prompt, step.generated

    def __repr__(self) -> str:
        generated = sum(len(step.generated) for step in self.steps)
        return (
            f"RecordedTokens(steps={len(self.steps)}, generated={generated}, "
            f"tokenizer={self.tokenizer!r}, source={self.source!r})"
        )


def common_prefix_length(first: list[int] | np.ndarray, second: list[int] | np.ndarray) -> int:
    """How many ids two sequences start with in common."""
    length = min(len(first), len(second))
    differs = np.not_equal(first[:length], second[:length])
    return int(differs.argmax()) if differs.any() else length


def vocabulary_hash(vocabulary: Mapping[str, int]) -> str:
    """A digest of `tokenizer.get_vocab()`: equal where ids mean the same tokens."""
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]
