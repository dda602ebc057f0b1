"""Sampling for many conversations at once, each with its own key-value cache.

Conversations join and leave the batch between any two tokens. Nothing is padded: the batch shares
the model's matrix products, and each row attends to its own cache.
"""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AttentionInterface, DynamicCache, TopKLogitsWarper, TopPLogitsWarper
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from latentprog._arguments import check_number
from latentprog.recording.confidence import logprobs_and_entropies
from latentprog.recording.models import cache_argument
from latentprog.trajectories.tokens import common_prefix_length

ROW_ATTENTION = "latentprog_by_row"
PREFILL_CHUNK = 2048
DECIMALS = 4
# Settings under which a layer's attention is more than a look at its own cached keys and values.
IRREGULAR_ATTENTION = ("attention_chunk_size", "kv_lora_rank", "num_kv_shared_layers")


@dataclass
class RunCache:
    """The ids that the model has read in one conversation, and its cache of them.

    `logprobs` and `entropies` are of the latest reply's tokens, before temperature or truncation.
    """

    run_id: str
    ids: list[int] = field(default_factory=list)
    cache: Any = None
    logprobs: list[float | None] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@dataclass
class _Request:
    context: RunCache
    prompt: list[int]
    rng: random.Random
    is_complete: Callable[[list[int]], bool]
    generated: list[int] = field(default_factory=list)
    reply: Future[list[int]] = field(default_factory=Future)


def sampling_filters(temperature: float, top_k: int | None, top_p: float) -> list[Any]:
    """What keeps the likeliest tokens, or a ValueError for settings that cannot sample."""
    check_number("temperature", temperature)
    if temperature < 0:
        raise ValueError(f"temperature must be 0 (greedy) or more, not {temperature}.")
    filters: list[Any] = [] if top_k is None else [TopKLogitsWarper(top_k)]
    return filters + ([] if top_p == 1 else [TopPLogitsWarper(top_p)])


class Sampler:
    """Samples replies for any number of threads, and batches those that overlap in time."""

    def __init__(self, model: Any, temperature: float, top_k: int | None, top_p: float) -> None:
        AttentionInterface.register(ROW_ATTENTION, _attend_by_row)
        self.model = model
        self.temperature = temperature
        self._filters = sampling_filters(temperature, top_k, top_p)
        self._config = model.config.get_text_config(decoder=True)
        self._cache_argument = cache_argument(model)
        layers = DynamicCache(config=model.config).layers
        kinds = {type(layer) for layer in layers}
        # Recurrent and sliding layers have overwritten what a rewind would need.
        self._can_rewind = kinds == {DynamicLayer}
        self.can_batch: bool = (
            kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
            and model.is_backend_compatible()
            and self._config._attn_implementation == "sdpa"
            and not any(getattr(self._config, name, None) for name in IRREGULAR_ATTENTION)
        )
        self.writing: tuple[str, ...] = ()
        self.written: tuple[int, ...] = ()
        self._waiting: SimpleQueue[_Request] = SimpleQueue()
        # One thread makes every forward pass, so users' hooks need no locks.
        self._thread = ThreadPoolExecutor(1)

    def sample(
        self,
        context: RunCache,
        prompt: list[int],
        rng: random.Random,
        is_complete: Callable[[list[int]], bool],
    ) -> list[int]:
        """Continue `prompt` until `is_complete(reply)`, reusing and updating `context`."""
        context.logprobs, context.entropies = [], []
        request = _Request(context, prompt, rng, is_complete)
        self._waiting.put(request)
        self._thread.submit(self._serve)
        return request.reply.result()

    @torch.no_grad()
    def _serve(self) -> None:
        active: list[_Request] = []
        while active or not self._waiting.empty():
            try:
                while not self._waiting.empty() and (self.can_batch or not active):
                    active.append(self._waiting.get())
                    self._prefill(active[-1].context, active[-1].prompt[:-1])
                self.writing = tuple(request.context.run_id for request in active)
                self.written = tuple(len(request.generated) for request in active)
                self._advance(active)
            except BaseException as error:  # their threads would otherwise wait for ever
                for request in active:
                    if not request.reply.done():
                        request.context.ids, request.context.cache = [], None
                        request.reply.set_exception(error)
            self.writing = self.written = ()
            active = [request for request in active if not request.reply.done()]

    def _prefill(self, context: RunCache, ids: list[int]) -> None:
        """Make the context hold exactly `ids`, reading only those that it lacks."""
        kept = common_prefix_length(context.ids, ids)
        stale = len(context.ids) - kept
        if not kept or (stale and not self._can_rewind):
            kept, context.cache = 0, DynamicCache(config=self.model.config)
        elif stale:
            context.cache.crop(-stale)
        for start in range(kept, len(ids), PREFILL_CHUNK):
            chunk = ids[start : start + PREFILL_CHUNK]
            self._forward([chunk], [start], context.cache)
        context.ids = ids

    def _advance(self, requests: Sequence[_Request]) -> None:
        """Give each request one more token."""
        unread = [(request.generated or request.prompt)[-1:] for request in requests]
        starts = [len(request.context.ids) for request in requests]
        caches = [request.context.cache for request in requests]
        if len(requests) == 1:
            logits = self._forward(unread, starts, caches[0])
        else:
            self._config._attn_implementation = ROW_ATTENTION
            try:
                logits = self._forward(unread, starts, None, row_caches=caches)
            finally:
                self._config._attn_implementation = "sdpa"
            if any(layer.get_seq_length() != starts[0] + 1 for layer in caches[0].layers):
                raise RuntimeError(
                    f"{type(self.model).__name__} computes attention in a way of its own, so its "
                    "rollouts cannot share a batch. Pass workers=1."
                )
        tokens = self._choose(logits, [request.rng.random() for request in requests])
        confidence = logprobs_and_entropies(logits, torch.tensor(tokens)).tolist()
        for request, read, token, (logprob, entropy) in zip(
            requests, unread, tokens, confidence, strict=True
        ):
            request.context.ids += read
            request.context.logprobs.append(round(logprob, DECIMALS))
            request.context.entropies.append(round(entropy, DECIMALS))
            request.generated.append(token)
            if request.is_complete(request.generated):
                request.reply.set_result(request.generated)

    def _forward(
        self, ids: list[list[int]], starts: list[int], cache: Any, **options: Any
    ) -> Float[Tensor, "row vocabulary"]:
        device = self.model.get_input_embeddings().weight.device
        positions = torch.tensor(starts)[:, None] + torch.arange(len(ids[0]))
        options[self._cache_argument] = cache
        output = self.model(
            input_ids=torch.tensor(ids, device=device),
            position_ids=positions.to(device),
            logits_to_keep=1,
            use_cache=cache is not None,
            **options,
        )
        logits: Tensor = output.logits[:, -1]
        return logits

    def _choose(self, logits: Float[Tensor, "row vocabulary"], draws: list[float]) -> list[int]:
        """Invert each row's distribution at its own draw, so that its batch does not matter."""
        if not logits.amax(-1).isfinite().all():
            raise FloatingPointError(
                f"The model gave logits that are not finite in {logits.dtype}. Use bfloat16 or "
                "float32, or weaken any steering."
            )
        if self.temperature == 0:
            return logits.argmax(-1).tolist()
        scores = logits.float() / self.temperature
        for keep_likeliest in self._filters:
            scores = keep_likeliest(None, scores)
        cumulative = scores.softmax(-1).cumsum(-1)
        # In (0, total], so that the search never lands on a token without probability.
        thresholds = cumulative.new_tensor([[1 - draw] for draw in draws]) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds)[:, 0].tolist()


def _attend_by_row(
    module: Any,
    query: Float[Tensor, "row head 1 d"],
    key: Float[Tensor, "row kv_head 1 d"],
    value: Float[Tensor, "row kv_head 1 d"],
    attention_mask: None,
    *,
    row_caches: list[DynamicCache],
    **options: Any,
) -> tuple[Float[Tensor, "row 1 head d"], None]:
    """One new token may see all that its cache returns, sliding or not, so it needs no mask."""
    outputs = [
        sdpa_attention_forward(module, q, *cache.update(k, v, module.layer_idx), None, **options)[0]
        for q, k, v, cache in zip(
            query.split(1), key.split(1), value.split(1), row_caches, strict=True
        )
    ]
    return torch.cat(outputs), None
