"""Reading a model's residual stream over token sequences and whole runs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import nn

from latentprog._arguments import as_int, check_id, check_type
from latentprog._files import PathLike, as_path
from latentprog._sites import Site, check_site
from latentprog.cluster import RayCluster, Shard
from latentprog.recording.checks import as_indices, check_finite, check_vocabulary
from latentprog.recording.confidence import check_has_head
from latentprog.recording.contexts import Context
from latentprog.recording.forward import ChunkSize, Forward
from latentprog.recording.handle import ModelHandle
from latentprog.recording.loading import Tokenizer
from latentprog.recording.models import Model, ResidualStream
from latentprog.recording.origin import Origin
from latentprog.recording.planning import Planner
from latentprog.recording.plans import Pool, RowRule, TokenSource
from latentprog.recording.pooling import span_means
from latentprog.recording.prefixes import read_contexts
from latentprog.recording.stage import RecordingStage, TooLong
from latentprog.recording.store import ActivationStore
from latentprog.recording.vllm import ServerReader, VllmServer
from latentprog.trajectories import Trajectory, TrajectoryDataset

if TYPE_CHECKING:
    from latentprog.equivalence import Embeddings, ProgramCorpus

N_DEFAULT_LAYERS = 5
DEFAULT_STRIDE = 5


class Captured(dict[int, Float[torch.Tensor, "position d"]]):
    """States by layer, which tell `patch` the site that they came from."""

    site: Site = "residual"


class ActivationRecorder:
    """Reads a model's residual stream, and leaves the model as it found it.

    Layer n is the output of block n, counted from 1, before any final norm. Layer 0 is the input
    of block 1. Every pass stops after the deepest wanted layer.

    Args:
        model: A name on the Hugging Face Hub, a folder, a transformers model, a TransformerLens
            `TransformerBridge` or an nnsight model. A name's weights load on first use. Or a
            `VllmServer`, which can `record` and `capture`, by default at the layers that it gives.
        tokenizer: A tokenizer or its name. By default, the model's own.
        layers: By default, `record` and `capture` take five evenly spaced layers from the first
            block to the last, and `pool` and `embed` take every layer.
        site: "attention" or "mlp" reads the output of that module of block n in place of the
            stream. Those sites have no layer 0.
        blocks: The blocks, or the dotted path of their list, for an unknown architecture.
        chunk_size: The most tokens in one forward pass. "auto" chunks only where that saves time
            or memory; None never does.
        chat_template: A Jinja template to use in place of the tokenizer's.
        template_options: The template's variables, such as `{"preserve_thinking": True}`.
        dtype: For a model given by name. By default, the checkpoint's dtype on a GPU and float32
            on a CPU.
        device_map: For a model given by name. By default, it is spread over the GPUs, if any.
        revision: For a model given by name: a branch, tag or commit.

    Attributes:
        layers: The layers that were asked for, sorted, or None.
        site: Where in each of them it reads.
    """

    def __init__(
        self,
        model: PathLike | Model | VllmServer,
        tokenizer: PathLike | Tokenizer | None = None,
        layers: Iterable[int] | None = None,
        *,
        site: Site = "residual",
        blocks: str | Sequence[nn.Module] | None = None,
        chunk_size: ChunkSize = "auto",
        chat_template: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        revision: str | None = None,
    ) -> None:
        if isinstance(tokenizer, int | list | tuple | range | np.ndarray):
            raise TypeError(f"The second argument is the tokenizer. Pass layers={tokenizer!r}.")
        check_site(site)
        self.site, self._server = site, None
        if isinstance(model, VllmServer):
            if (blocks, dtype, device_map, revision, chunk_size) != (None,) * 4 + ("auto",):
                raise ValueError(
                    "blocks, chunk_size, dtype, device_map and revision do not apply to a server."
                )
            if site != "residual":
                raise ValueError(f"A server gives only the residual stream, and not site={site!r}.")
            self._server = ServerReader(model, layers)
            self._handle, layers = self._server.handle, self._server.layers
        else:
            self._handle = ModelHandle(
                model, blocks, dtype=dtype, device_map=device_map, revision=revision
            )
        outline = self._handle.outline
        self.layers = None if layers is None else outline.checked_layers(layers, site)
        self._tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        self._template = chat_template, dict(template_options or {})
        depth = outline.n_blocks
        # 1, 11, 21, 31 and 40 of 40 blocks, as in the paper.
        spaced = {
            min(1 + i * depth // (N_DEFAULT_LAYERS - 1), depth) for i in range(N_DEFAULT_LAYERS)
        }
        self._row_layers = self.layers or outline.checked_layers(spaced, site)
        self._chunk_size = chunk_size
        Forward(outline, self._row_layers, chunk_size)  # refuses a chunk size that cannot be used

    @property
    def stream(self) -> ResidualStream:
        """The model's `ResidualStream`, with its `name` and `fingerprint`."""
        return self._handle.stream

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that was given, or else the one stored with the model."""
        return self._handle.tokenizer(self._tokenizer)

    @property
    def pooled_layers(self) -> tuple[int, ...]:
        """The layers that `pool` and `embed` read."""
        outline, first = self._handle.outline, int(self.site != "residual")
        return self.layers or tuple(range(first, outline.n_blocks + 1))

    def capture(
        self, token_ids: torch.Tensor | ArrayLike, positions: torch.Tensor | ArrayLike | None = None
    ) -> dict[int, Float[torch.Tensor, "position d"]]:
        """Each layer's state at some positions of one sequence, on the CPU, in the model's dtype.

        Args:
            token_ids: One sequence, of shape [token] or [1, token].
            positions: In any order. Negative ones count from the end. By default, all of them.
        """
        ids = self._checked_ids(token_ids, "token_ids")
        if positions is None:
            positions = np.arange(len(ids))
        asked = as_indices([positions] if isinstance(positions, int) else positions, "positions")
        if (outside := asked[(asked < -len(ids)) | (asked >= len(ids))]).size:
            raise ValueError(f"Position {outside[0]} is outside a sequence of {len(ids)} tokens.")
        distinct, order = np.unique(asked % len(ids), return_inverse=True)
        context = Context(ids, distinct if len(distinct) else np.zeros(1, int))
        read = self._server.read if self._server else partial(read_contexts, self._forward)
        ((_, (rows, _)),) = read([context])
        check_finite(rows, "The model's activations")
        states = Captured({layer: rows[i, order] for i, layer in enumerate(self._row_layers)})
        states.site = self.site
        return states

    def pool(
        self,
        sequences: Sequence[torch.Tensor | ArrayLike],
        spans: ArrayLike,
        *,
        progress: bool = True,
    ) -> Float[torch.Tensor, "sequence span layer d"]:
        """The mean state over token spans of many short sequences, in float32 on the CPU.

        Args:
            sequences: The token ids of each sequence.
            spans: Shape [sequence, span, 2]: each span's first position, and the one after its
                last. A single token is `(i, i + 1)`.
            progress: Show a progress bar.

        Returns:
            The means at `pooled_layers`, in the order of `sequences`.
        """
        self._refuse_server("pool or embed")
        ids = [self._checked_ids(tokens, f"Sequence {i}") for i, tokens in enumerate(sequences)]
        shape = np.shape(spans)
        if len(shape) != 3 or shape[::2] != (len(ids), 2) or 0 in shape:
            raise ValueError(f"spans must have shape ({len(ids)} sequences, span, 2), not {shape}.")
        bounds = as_indices(np.ravel(spans), "spans").reshape(shape)
        for i, (tokens, own) in enumerate(zip(ids, bounds.tolist(), strict=True)):
            if not all(0 <= start < end <= len(tokens) for start, end in own):
                raise ValueError(
                    f"Sequence {i} has {len(tokens)} tokens, so its spans {own} must each have "
                    f"0 <= start < end <= {len(tokens)}."
                )
        forward = Forward(self.stream, self.pooled_layers, self._chunk_size, self.site)
        means = span_means(forward, ids, bounds, progress)
        check_finite(means, "The model's activations")
        return means

    def embed(
        self,
        corpus: "ProgramCorpus",
        path: PathLike | None = None,
        *,
        template: str | None = None,
        progress: bool = True,
    ) -> "Embeddings":
        """Four readouts of each program at `pooled_layers`. See `latentprog.equivalence.embed`."""
        from latentprog.equivalence import embed  # that package builds on this one

        if template is None:
            return embed(self, corpus, path, progress=progress)
        return embed(self, corpus, path, template=template, progress=progress)

    def record(
        self,
        runs: Iterable[Trajectory],
        path: PathLike,
        stride: int | None = None,
        *,
        pool: Pool = None,
        logprobs: bool = False,
        tokens: TokenSource = "auto",
        visible_only: bool = False,
        drop_reasoning: bool = False,
        max_tokens: int | None = None,
        too_long: TooLong = "error",
        cluster: RayCluster | None = None,
        shard: Shard | None = None,
        progress: bool = True,
    ) -> ActivationStore:
        """Store every `stride`-th generated token's state, in the context it was written in.

        Every run is rendered and checked before the first is recorded. Call it again to resume.
        With `cluster` or `shard`, a run that fails those checks is reported after the others
        are recorded.

        Args:
            runs: The runs to record.
            path: The store's folder.
            stride: The default is 5. Tokens are counted across a run's steps.
            pool: With "step", store the mean over all of a step's tokens of each kind instead.
            logprobs: Also keep each generated token's log-probability and entropy. The pass then
                runs through every block.
            tokens: "auto" uses the ids that the model sampled, where the run kept them and they
                are this tokenizer's, and else the chat template. "recorded" insists on the run's
                ids, even those that were rendered afterwards. "template" ignores them.
            visible_only: Take rows only from the content, not from reasoning and tool calls.
            drop_reasoning: Render the runs as if they had no reasoning.
            max_tokens: A limit below the model's own context length.
            too_long: What to do with a run that passes the limit.
            cluster: Record on Ray's workers. The model must have been given by name.
            shard: Record only the tasks that fall to `(index, count)`.
            progress: State the disk space needed, and show progress bars.
        """
        runs = TrajectoryDataset(runs)
        if not (runs or runs.shard):
            raise ValueError("There are no runs to record: the data set is empty.")
        for run in runs:
            check_id("run", run.id)
            check_id("task", run.task_id)
        if too_long not in get_args(TooLong):
            raise ValueError(f"too_long must be one of {get_args(TooLong)}, not {too_long!r}.")
        stride = (1 if pool else DEFAULT_STRIDE) if stride is None else as_int("stride", stride, 1)
        if pool and stride > 1:
            raise ValueError(f"pool={pool!r} takes every token, so leave out stride={stride}.")
        check_type("logprobs", logprobs, int | np.bool, "True or False")
        if logprobs:
            self._refuse_server("keep log-probabilities, but served runs bring their own")
            check_has_head(self._handle.outline)
        if max_tokens is not None:
            max_tokens = as_int("max_tokens", max_tokens, 1)
        if cluster:
            self._refuse_server("use a cluster")
        served = self._server.max_tokens if self._server else None
        limits = (max_tokens, self._handle.outline.context_length, served)
        limit = min(filter(None, limits), default=None)
        stage = RecordingStage(
            self._handle.for_workers() if cluster else self._handle,
            self._row_layers,
            self.site,
            self._chunk_size,
            Planner(self.tokenizer, *self._template),
            RowRule(stride, tokens, visible_only, drop_reasoning, limit, pool, bool(logprobs)),
            as_path(path),
            self._server,
        )
        return stage.run(runs.for_shard(shard), too_long, cluster, progress)

    @cached_property
    def _forward(self) -> Forward:
        return Forward(self.stream, self._row_layers, self._chunk_size, self.site)

    def _refuse_server(self, what: str) -> None:
        if self._server:
            raise ValueError(f"A recorder on a server cannot {what}. Give it the model itself.")

    def _origin(self, layers: Sequence[int]) -> Origin:
        """What the model computes at these layers now."""
        self._refuse_server("pool or embed")
        if self.site != "residual":
            raise ValueError(
                f"Embeddings are of the residual stream. Leave out site={self.site!r}."
            )
        return Origin.of(self.stream, self.tokenizer, Forward(self.stream, layers, None).states)

    def _checked_ids(self, token_ids: Any, what: str) -> Int[np.ndarray, " token"]:
        if isinstance(token_ids, str | Mapping):
            raise ValueError(
                f"{what} must be a flat sequence of integers, as `tokenizer.encode(text)` gives."
            )
        is_batch_of_one = np.ndim(token_ids) == 2 and len(token_ids) == 1
        ids = as_indices(token_ids[0] if is_batch_of_one else token_ids, what)
        limit = self._handle.outline.context_length
        if not 0 < len(ids) <= (limit or len(ids)):
            raise ValueError(f"{what} has {len(ids)} tokens; the model's context is 1 to {limit}.")
        check_vocabulary(ids, self._handle.outline.config, what)
        return ids

    def __repr__(self) -> str:
        site = f", site={self.site!r}" * (self.site != "residual")
        return f"ActivationRecorder({self._handle.outline.name!r}, layers={self.layers}{site})"
