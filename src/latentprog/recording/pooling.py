"""Means over token spans of many short sequences, batched by length and pooled on the device."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from latentprog.recording.forward import Forward
from latentprog.recording.models import Hidden

CHUNKS_PER_BATCH = 4  # short sequences have no long attention rows to hold
MOST_PADDING = 0.1


def span_means(
    forward: Forward,
    sequences: Sequence[Int[np.ndarray, " token"]],
    spans: Int[np.ndarray, "sequence span 2"],
    progress: bool,
) -> Float[torch.Tensor, "sequence span layer d"]:
    if forward.depends_on_length:
        lengths, budget = np.array([len(ids) for ids in sequences]), 0
    else:
        lengths, budget = spans[..., 1].max(axis=1), CHUNKS_PER_BATCH * forward.tokens_per_pass
    # Longest first, so that a lack of memory shows at once.
    waiting = np.argsort(-lengths, kind="stable")
    means = torch.empty(0)
    with tqdm(total=len(sequences), desc="Pooling", disable=not progress) as bar:
        while len(waiting):
            longest = lengths[waiting[0]]
            fitting = lengths[waiting[: max(1, budget // longest)]]
            batch, waiting = np.split(waiting, [np.sum(fitting >= (1 - MOST_PADDING) * longest)])
            # Padding on the right needs no mask or shifted positions: no real token can see it.
            ids = np.stack([np.resize(sequences[i], longest) for i in batch])
            pool = partial(_pool, torch.from_numpy(spans[batch]).to(forward.stream.device))
            pooled = torch.stack([layer.cpu() for layer in forward.read(ids, pool)], dim=2)
            if not means.numel():
                means = pooled.new_empty(len(sequences), *pooled.shape[1:])
            means[batch] = pooled
            bar.update(len(batch))
    return means


def _pool(
    spans: Int[torch.Tensor, "batch span 2"], hidden: Hidden
) -> Float[torch.Tensor, "batch span d"]:
    start, end = spans.to(hidden.device).split(1, dim=-1)
    position = torch.arange(hidden.shape[1], device=hidden.device)
    inside = (start <= position) & (position < end)
    return torch.bmm(inside.float(), hidden.float()).div(end - start)
