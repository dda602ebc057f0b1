"""Reading many token sequences, with each prefix that they share computed once.

Rollouts of a task share its prompt, and the steps of a run share all that the template did not
rewrite. Both are branches of one tree, walked depth first with a copy of the cache at each fork.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from latentprog.recording.forward import Forward
from latentprog.trajectories.tokens import common_prefix_length

# A pass of its own costs as much as computing this many tokens again.
FEWEST_TOKENS_TO_SHARE = 16
# To continue from a cache, attention needs a mask, which costs more than a small prefix saves.
SMALLEST_SHARE = 0.1


@dataclass(frozen=True)
class Context:
    """A token sequence, and the positions wanted from it: sorted, distinct and at least one."""

    ids: Int[np.ndarray, " token"]
    positions: Int[np.ndarray, " row"]


@dataclass(frozen=True)
class _Branch:
    """Sorted contexts `low` to `high`, whose first `start` tokens are in `cache`."""

    low: int
    high: int
    start: int = 0
    cache: Any = None
    owns_cache: bool = True


def read_contexts(
    forward: Forward, contexts: Sequence[Context]
) -> Iterator[tuple[int, Float[torch.Tensor, "layer row d"]]]:
    """Yield each context's index and rows, as soon as they are complete."""
    if not forward.depends_on_length:
        contexts = [Context(c.ids[: c.positions[-1] + 1], c.positions) for c in contexts]
    if forward.why_not_continue or len(contexts) < 2:
        for index, context in enumerate(contexts):
            yield index, forward.rows(context.ids, 0, context.positions, None)
        return

    # Sorting makes neighbours of the contexts that share a prefix, the shortest first.
    order = sorted(range(len(contexts)), key=lambda index: contexts[index].ids.tobytes())
    ids = [contexts[index].ids for index in order]
    positions = [contexts[index].positions for index in order]
    shared = [common_prefix_length(a, b) for a, b in pairwise(ids)]
    parts: list[list[torch.Tensor]] = [[] for _ in order]
    pending = [_Branch(0, len(order))]
    while pending:
        branch = pending.pop()
        low, high, start = branch.low, branch.high, branch.start
        cache = branch.cache if branch.owns_cache else copy.deepcopy(branch.cache)
        end = min(shared[low : high - 1], default=len(ids[low]))
        unfinished = low + sum(len(sequence) == end for sequence in ids[low:high])
        if unfinished > low or _worth_sharing(forward, start, end, min(map(len, ids[low:high]))):
            if cache is None and unfinished < high:
                cache = forward.new_cache()
            wanted = [p[(start <= p) & (p < end)] for p in positions[low:high]]
            union = np.unique(np.concatenate(wanted))
            rows = forward.rows(ids[low][:end], start, union, cache)
            for part, own in zip(parts[low:high], wanted, strict=True):
                part.append(rows[:, np.searchsorted(union, own)])
            start = end
        for i in range(low, unfinished):
            yield order[i], torch.cat(parts[i], dim=1)
            parts[i].clear()
        forks = [i for i in range(unfinished, high) if i == unfinished or shared[i - 1] == end]
        # The largest branch goes last and inherits the cache, so few copies are alive at once.
        children = sorted(pairwise([*forks, high]), key=lambda span: span[0] - span[1])
        pending += [_Branch(*span, start, cache, not rank) for rank, span in enumerate(children)]


def _worth_sharing(forward: Forward, start: int, end: int, shortest: int) -> bool:
    if start == 0 and forward.prefers_one_pass and end < SMALLEST_SHARE * shortest:
        return False
    return end - start >= FEWEST_TOKENS_TO_SHARE
