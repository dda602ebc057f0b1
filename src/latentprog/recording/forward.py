"""Forward passes that stop at the deepest wanted layer, unless log-probabilities are wanted."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int

from latentprog._sites import Site
from latentprog.recording.attention import QueryBlocks, has_flash_kernel
from latentprog.recording.confidence import confidence
from latentprog.recording.contexts import Collector, Found, covered, span_sums
from latentprog.recording.feed_forward import sliced_mlps
from latentprog.recording.models import Hidden, ResidualStream, cache_argument

ChunkSize = int | Literal["auto"] | None

# The small one suits a CPU's caches and eager attention's score matrix; the large one fills a GPU.
SMALL_CHUNK, LARGE_CHUNK = 512, 4096
LEAST_CHUNK = 32
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
# Other recurrent layers may ignore their cached state when given several tokens, with no error.
RECURRENT_FAMILIES_THAT_CONTINUE = ("qwen3_5", "qwen3_next")


class _Done(BaseException):
    """Ends a forward pass. It is no Exception, so that no wrapper on the way can swallow it."""


class Forward:
    """Reads some layers of a model, in one pass or chunk by chunk through a cache.

    With `logprobs`, `collect` runs every block, whatever the layers are.
    """

    def __init__(
        self,
        stream: ResidualStream,
        layers: Sequence[int],
        chunk_size: ChunkSize,
        site: Site = "residual",
        logprobs: bool = False,
    ):
        self.stream = stream
        self.layers = layers
        self.chunk_size = chunk_size
        self.site = site
        self.logprobs = logprobs
        self._accepts = inspect.signature(type(stream.decoder).forward).parameters
        self._cache_argument = cache_argument(stream.decoder)
        if chunk_size in ("auto", None):
            return
        if not isinstance(chunk_size, int) or chunk_size < 1:
            raise ValueError(f'chunk_size must be "auto", None or at least 1, not {chunk_size!r}.')
        if self.why_not_continue:
            raise ValueError(
                f"{stream.name} cannot be read in chunks: {self.why_not_continue}. "
                "Leave chunk_size out, and it is read in single passes."
            )

    @property
    def depends_on_length(self) -> bool:
        """Whether a token's state changes with the tokens after it."""
        return self._why_later_tokens_matter is not None

    @cached_property
    def _why_later_tokens_matter(self) -> str | None:
        rope = getattr(self.stream.config, "rope_parameters", None) or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        if any(p.get("rope_type") in LENGTH_DEPENDENT_ROPE for p in (rope, *by_layer_type)):
            return "its RoPE depends on the sequence's length"
        if any(map(_quantises_across_tokens, self.stream.decoder.modules())):
            return "it quantises each token by the others in its pass"
        return None

    @cached_property
    def why_not_continue(self) -> str | None:
        """Why a pass that continues from a cache might not equal a single pass, if it might."""
        if self.depends_on_length:
            return self._why_later_tokens_matter
        if not (
            isinstance(self.stream.config, transformers.PreTrainedConfig)
            and {self._cache_argument, "position_ids"} <= self._accepts.keys()
        ):
            return "it takes no standard cache"
        if self.stream.config.model_type.startswith(RECURRENT_FAMILIES_THAT_CONTINUE):
            return None
        plain = {"DynamicLayer", "DynamicSlidingWindowLayer"}
        if getattr(self.stream.decoder, "_is_stateful", False) or not self._cache_kinds <= plain:
            return "its kind of cache is not known to continue exactly"
        return None

    @property
    def prefers_one_pass(self) -> bool:
        """Whether a sequence that starts from nothing is better left whole.

        Fused, full attention then needs no mask and no cache. Sliding windows and eager attention
        would build a token × token matrix, and linear attention a state for every few tokens.
        """
        if self.chunk_size is None or self.why_not_continue:
            return True
        is_full = self._fused and self._cache_kinds == {"DynamicLayer"}
        return self.chunk_size == "auto" and is_full and has_flash_kernel(self.stream)

    @property
    def tokens_per_pass(self) -> int:
        if isinstance(self.chunk_size, int):
            return self.chunk_size
        return LARGE_CHUNK if self._fused and self.stream.device.type == "cuda" else SMALL_CHUNK

    def smaller(self) -> "Forward | None":
        """The same reading in less memory at a time, if there is a way."""
        if self.chunk_size is None or self.why_not_continue or self.tokens_per_pass <= LEAST_CHUNK:
            return None
        size = self.tokens_per_pass if self.prefers_one_pass else self.tokens_per_pass // 4
        return Forward(self.stream, self.layers, max(size, LEAST_CHUNK), self.site, self.logprobs)

    def new_cache(self) -> Any:
        # The decoder would make its own, but an early exit never gets it back.
        return transformers.DynamicCache(config=self.stream.config)

    def read(
        self,
        ids: Int[np.ndarray, "batch token"],
        reduce: Callable[[Hidden], torch.Tensor],
        start: int = 0,
        cache: Any = None,
        finish: Callable[[Any], torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        """One pass over `ids`, which begin at position `start`: `reduce` of each layer's state.

        With `finish`, the pass runs to its end, and `finish` of the decoder's output comes last.
        """
        finished = []
        results: dict[int, torch.Tensor] = {}

        def keep(layer: int, hidden: Hidden) -> None:
            if hidden.shape[:2] != ids.shape:
                raise ValueError(
                    f"Layer {layer} has shape {tuple(hidden.shape)} for ids of shape {ids.shape}, "
                    "but must be [batch, token, d]."
                )
            results[layer] = reduce(hidden)
            if layer == self.layers[-1] and not finish:
                raise _Done

        self._check_model()
        device = self.stream.device
        options: dict[str, Any] = {"use_cache": cache is not None}
        if cache is not None:
            # Counted here: after an early exit, a cache may not know its own length.
            positions = torch.arange(start, start + ids.shape[1], device=device)
            options |= {self._cache_argument: cache, "position_ids": positions[None]}
        hooks = {layer: partial(keep, layer) for layer in self.layers}
        # Kernels such as flex attention must stay compiled, or they build a token × token matrix.
        eager = self.stream.has_compiled_decoder
        is_safe = ids.shape[1] <= self.tokens_per_pass or has_flash_kernel(self.stream)
        attention = nullcontext() if is_safe else QueryBlocks(SMALL_CHUNK)
        with (
            self.stream.evaluating(),
            self.stream.hooks(hooks, site=self.site, eager=eager),
            attention,
            suppress(_Done),
        ):
            decoded = self.stream.decoder(
                torch.tensor(ids, dtype=torch.long, device=device),
                **{name: value for name, value in options.items() if name in self._accepts},
            )
            finished += [finish(decoded)] if finish else []
        if missed := [layer for layer in self.layers if layer not in results]:
            raise ValueError(f"The model never ran layers {missed}. Check `blocks` and its order.")
        return [results[layer] for layer in self.layers] + finished

    def states(self, ids: Int[np.ndarray, "1 token"]) -> Float[torch.Tensor, "layer token d"]:
        """Every state of one short sequence, on the CPU."""
        return torch.stack(self.read(ids, lambda hidden: hidden[0].to("cpu", copy=True)))

    def collect(
        self,
        ids: Int[np.ndarray, " token"],
        start: int,
        collectors: Sequence[Collector],
        cache: Any,
    ) -> None:
        """Give each collector what it wants of `ids[start:]`. `cache`, if any, holds the rest."""
        self._check_model()  # now, since its passes must not meet the slices
        whole = self.chunk_size is None or (start == 0 and self.prefers_one_pass)
        n_chunks = 1 if whole else -(-(len(ids) - start) // self.tokens_per_pass)
        if n_chunks > 1 and cache is None:
            cache = self.new_cache()
        for low, high in pairwise(np.linspace(start, len(ids), n_chunks + 1).astype(int).tolist()):
            stretch = range(low, high)
            spans, own_spans = _merged([each.spans(stretch) for each in collectors])
            predictions, own_predictions = _merged([c.predictions(stretch) for c in collectors])
            found = self._find(
                ids[low:high], low, cache, spans, predictions, collectors[0].is_pooled
            )
            for collector, rows, sure in zip(collectors, own_spans, own_predictions, strict=True):
                collector.add(stretch, Found(found.rows[:, rows], found.confidence[sure]))

    def _find(
        self,
        ids: Int[np.ndarray, " token"],
        start: int,
        cache: Any,
        spans: Int[np.ndarray, "span 2"],
        predictions: Int[np.ndarray, "predicted 2"],
        is_pooled: bool,
    ) -> Found:
        wanted = torch.from_numpy(np.union1d(covered(spans), predictions[:, 0]))
        depth = None if self.logprobs else self.layers[-1]
        blocks = self.stream.blocks[:depth] if self._fused and not self.why_not_continue else []
        reduce = (
            partial(span_sums, spans) if is_pooled else partial(_pick, torch.tensor(spans[:, 0]))
        )
        finish = (
            partial(confidence, self.stream, predictions=predictions) if self.logprobs else None
        )
        with sliced_mlps(blocks, len(ids), wanted, 2 * self.tokens_per_pass):
            found = self.read(ids[None], reduce, start, cache, finish)
        sure = found.pop() if self.logprobs else torch.empty(0, 2, dtype=torch.float32)
        return Found(torch.stack([layer.cpu() for layer in found]), sure)

    def _check_model(self) -> None:
        self.stream._check_adapters()
        self.stream._check_runs_plainly()

    @property
    def _fused(self) -> bool:
        # A TransformerBridge computes the scores itself, whatever the config says.
        bridged = hasattr(self.stream.blocks[0], "original_component")
        return not bridged and getattr(self.stream.config, "_attn_implementation", "") != "eager"

    @cached_property
    def _cache_kinds(self) -> set[str]:
        return {type(layer).__name__ for layer in self.new_cache().layers}


def _quantises_across_tokens(module: Any) -> bool:
    # bitsandbytes' 8 bits set apart each feature that is large in any token. Some schemes of
    # compressed-tensors and torchao give all of a pass's tokens one scale.
    if type(module).__name__ == "Linear8bitLt":
        return bool(module.state.threshold)
    inputs = getattr(getattr(module, "quantization_scheme", None), "input_activations", None)
    if inputs is not None:
        return inputs.dynamic is True and inputs.strategy == "tensor"
    return "PerTensor" in str(getattr(module._parameters.get("weight"), "act_quant_kwargs", ""))


def _pick(index: Int[torch.Tensor, " row"], hidden: Hidden) -> Float[torch.Tensor, "row d"]:
    return hidden[0].index_select(0, index.to(hidden.device))


def _merged(
    lists: Sequence[Int[np.ndarray, "own 2"]],
) -> tuple[Int[np.ndarray, "distinct 2"], list[Int[np.ndarray, " own"]]]:
    """The distinct pairs of several lists, and where each list's own are among them."""
    distinct, places = np.unique(np.concatenate(lists), axis=0, return_inverse=True)
    return distinct, np.split(places, np.cumsum([len(own) for own in lists[:-1]], dtype=int))
