"""Reading many token sequences, with each prefix that they share computed once.

Rollouts of a task share its prompt, and the steps of a run share all that the template did not
rewrite. Both are branches of one tree, walked depth first with a copy of the cache at each fork.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from latentprog.recording.contexts import Collector, Context, Found
from latentprog.recording.forward import Forward
from latentprog.trajectories.tokens import common_prefix_length

# A pass of its own costs as much as computing this many tokens again.
FEWEST_TOKENS_TO_SHARE = 16
# To continue from a cache, attention needs a mask, which costs more than a small prefix saves.
SMALLEST_SHARE = 0.1


@dataclass(frozen=True)
class _Branch:
    """Sorted contexts `low` to `high`, whose first `start` tokens are in `cache`."""

    low: int
    high: int
    start: int = 0
    cache: Any = None
    owns_cache: bool = True


def read_contexts(forward: Forward, contexts: Sequence[Context]) -> Iterator[tuple[int, Found]]:
    """Yield each context's index and what was wanted of it, as soon as that is complete."""
    ids = [c.ids if forward.depends_on_length else c.ids[: c.last + 1] for c in contexts]
    if forward.why_not_continue or len(contexts) < 2:
        for index, collector in enumerate(map(Collector, contexts)):
            forward.collect(ids[index], 0, [collector], None)
            yield index, collector.take()
        return

    # Sorting makes neighbours of the contexts that share a prefix, the shortest first.
    order = sorted(range(len(ids)), key=lambda index: ids[index].tobytes())
    ids, collectors = [ids[index] for index in order], [Collector(contexts[i]) for i in order]
    shared = [common_prefix_length(a, b) for a, b in pairwise(ids)]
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
            forward.collect(ids[low][:end], start, collectors[low:high], cache)
            start = end
        for i in range(low, unfinished):
            yield order[i], collectors[i].take()
        forks = [i for i in range(unfinished, high) if i == unfinished or shared[i - 1] == end]
        # The largest branch goes last and inherits the cache, so few copies are alive at once.
        children = sorted(pairwise([*forks, high]), key=lambda span: span[0] - span[1])
        pending += [_Branch(*span, start, cache, not rank) for rank, span in enumerate(children)]


def _worth_sharing(forward: Forward, start: int, end: int, shortest: int) -> bool:
    if start == 0 and forward.prefers_one_pass and end < SMALLEST_SHARE * shortest:
        return False
    return end - start >= FEWEST_TOKENS_TO_SHARE
