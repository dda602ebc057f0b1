"""Reading a model's residual stream over token sequences and whole runs."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import nn

from latentprog._files import PathLike
from latentprog._jobs import map_jobs
from latentprog.recording import jobs
from latentprog.recording.checks import as_indices, check_finite, dtype_name
from latentprog.recording.forward import ChunkSize, Forward
from latentprog.recording.jobs import TooLong
from latentprog.recording.loading import cached_commit, load_model, load_tokenizer
from latentprog.recording.models import ResidualStream
from latentprog.recording.planning import Plan, Planner, RowRule, TokenSource
from latentprog.recording.pooling import span_means
from latentprog.recording.prefixes import Context, read_contexts
from latentprog.recording.settings import SETTINGS_FILE, StoreSettings
from latentprog.recording.store import ActivationStore
from latentprog.trajectories import Trajectory, TrajectoryDataset

if TYPE_CHECKING:
    from latentprog.equivalence import Embeddings, ProgramCorpus

N_DEFAULT_LAYERS = 5


class ActivationRecorder:
    """Reads a model's residual stream, and leaves the model as it found it.

    Layer n is the output of block n, counted from 1, before any final norm. Layer 0 is the input
    of block 1. Every pass stops after the deepest wanted layer.

    Args:
        model: A name on the Hugging Face Hub, a folder, a transformers model, a TransformerLens
            `TransformerBridge` or an nnsight model.
        tokenizer: A tokenizer or its name. By default, the model's own.
        layers: By default, `record` and `capture` take five evenly spaced layers from the first
            block to the last, and `pool` and `embed` take every layer.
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
        stream: The model's `ResidualStream`, with its `name` and `fingerprint`.
        layers: The layers that were asked for, sorted, or None.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        layers: Iterable[int] | None = None,
        *,
        blocks: str | Sequence[nn.Module] | None = None,
        chunk_size: ChunkSize = "auto",
        chat_template: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        revision: str | None = None,
    ) -> None:
        self._revision = None
        if isinstance(name := model, str | os.PathLike):
            model = load_model(name, dtype=dtype, device_map=device_map, revision=revision)
            self._revision = cached_commit(name, revision)
        elif (dtype, device_map, revision) != (None, None, None):
            raise ValueError("dtype, device_map and revision apply only to a model given by name.")
        self.stream = ResidualStream(model, blocks)
        self.layers = None if layers is None else self.stream.checked_layers(layers)
        self._tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        self._template = chat_template, dict(template_options or {})
        depth = self.stream.n_blocks
        # 1, 11, 21, 31 and 40 of 40 blocks, as in the paper.
        spaced = {
            min(1 + i * depth // (N_DEFAULT_LAYERS - 1), depth) for i in range(N_DEFAULT_LAYERS)
        }
        self._forward = Forward(self.stream, self.layers or sorted(spaced), chunk_size)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that was given, or else the one stored with the model."""
        if isinstance(self._tokenizer, str | os.PathLike):
            return load_tokenizer(self._tokenizer)
        if self._tokenizer is not None:
            return self._tokenizer
        if not getattr(self.stream.model, "name_or_path", None):
            raise ValueError("This needs a tokenizer: use ActivationRecorder(model, tokenizer).")
        return load_tokenizer(self.stream.name, revision=self._revision)

    @property
    def pooled_layers(self) -> tuple[int, ...]:
        """The layers that `pool` and `embed` read."""
        return self.layers or tuple(range(self.stream.n_blocks + 1))

    def capture(
        self, token_ids: torch.Tensor | ArrayLike, positions: torch.Tensor | ArrayLike | None = None
    ) -> dict[int, Float[torch.Tensor, "position d"]]:
        """Each layer's state at some positions of one sequence, on the CPU, in the model's dtype.

        Args:
            token_ids: One sequence, of shape [token] or [1, token].
            positions: In any order. Negative ones count from the end. By default, all of them.
        """
        ids = self._checked_ids(token_ids, "token_ids")
        asked = np.arange(len(ids)) if positions is None else as_indices(positions, "positions")
        if (outside := asked[(asked < -len(ids)) | (asked >= len(ids))]).size:
            raise ValueError(f"Position {outside[0]} is outside a sequence of {len(ids)} tokens.")
        distinct, order = np.unique(asked % len(ids), return_inverse=True)
        context = Context(ids, distinct if len(distinct) else np.zeros(1, int))
        ((_, rows),) = read_contexts(self._forward, [context])
        check_finite(rows, "The model's activations")
        return {layer: rows[i, order] for i, layer in enumerate(self._forward.layers)}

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
        forward = Forward(self.stream, self.pooled_layers, self._forward.chunk_size)
        means = span_means(forward, ids, bounds, progress)
        check_finite(means, "The model's activations")
        return means

    def embed(
        self, corpus: "ProgramCorpus", path: PathLike | None = None, **options: Any
    ) -> "Embeddings":
        """Four readouts of each program at `pooled_layers`. See `latentprog.equivalence.embed`."""
        from latentprog.equivalence import embed  # that package builds on this one

        return embed(self, corpus, path, **options)

    def record(
        self,
        runs: Iterable[Trajectory],
        path: PathLike,
        stride: int = 5,
        *,
        tokens: TokenSource = "auto",
        visible_only: bool = False,
        drop_reasoning: bool = False,
        max_tokens: int | None = None,
        too_long: TooLong = "error",
        progress: bool = True,
    ) -> ActivationStore:
        """Store every `stride`-th generated token's state, in the context it was written in.

        Every run is rendered and checked before the first is recorded. Call it again to resume.

        Args:
            runs: The runs to record.
            path: The store's folder.
            stride: Tokens are counted across a run's steps.
            tokens: "auto" uses the ids that the model sampled, where the run kept them and they
                are this tokenizer's, and else the chat template. "recorded" insists on the run's
                ids, even those that were rendered afterwards. "template" ignores them.
            visible_only: Take rows only from the content, not from reasoning and tool calls.
            drop_reasoning: Render the runs as if they had no reasoning.
            max_tokens: A limit below the model's own context length.
            too_long: What to do with a run that passes the limit.
            progress: State the disk space needed, and show progress bars.
        """
        runs = TrajectoryDataset(runs)
        if not runs:
            raise ValueError("There are no runs to record: the data set is empty.")
        if too_long not in get_args(TooLong):
            raise ValueError(f"too_long must be one of {get_args(TooLong)}, not {too_long!r}.")
        limits = [limit for limit in (max_tokens, self.stream.context_length) if limit is not None]
        rule = RowRule(stride, tokens, visible_only, drop_reasoning, min(limits, default=None))
        settings = self._settings(rule)
        todo = list(runs)
        if (Path(path).expanduser() / SETTINGS_FILE).exists():
            store = ActivationStore.open(path)
            if store.settings.options is None and len(store):
                raise ValueError(f"{store.path} holds rows made elsewhere. Use another folder.")
            store.settings.check_agrees(settings, store.path)
            if not (todo := jobs.unrecorded(store, runs, too_long)):
                return store

        by_id = {run.id: run for run in todo}
        plan_run = partial(self._plan, rule)
        plans = map_jobs(plan_run, by_id, description="Rendering", progress=progress)
        if too_long == "error":
            jobs.refuse_too_long(plans.values(), rule.max_tokens)
        store = ActivationStore.create(path, exist_ok=True, **settings.known())
        tasks: dict[str, list[Plan]] = {}
        for run in todo:
            if plans[run.id].info.cut_at and too_long == "skip":
                store.skip(plans.pop(run.id).info)
            else:
                tasks.setdefault(run.task_id or run.id, []).append(plans[run.id])
        jobs.state_needs(store, list(plans.values()), progress)
        jobs.record_tasks(self._forward, store, tasks, progress)
        return store

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.tokenizer, *self._template)

    def _plan(self, rule: RowRule, run: Trajectory) -> Plan:
        plan = self._planner.plan(run, rule)
        for step in plan.steps:
            self._check_vocabulary(step.added, f"Run {run.id!r}")
        return plan

    def _settings(self, rule: RowRule) -> StoreSettings:
        # A pass over one token: the stream's dtype need not be that of the weights.
        sample = self._forward.read(np.zeros((1, 1), int), torch.clone)[-1]
        options: dict[str, Any] = dataclasses.asdict(rule) | {
            "chat_template": self._planner.template_hash,
            "rope": getattr(self.stream.config, "rope_parameters", None),
        }
        return StoreSettings(
            model=self.stream.name,
            revision=self._revision,
            model_fingerprint=self.stream.fingerprint,
            tokenizer=self.tokenizer.name_or_path or None,
            vocabulary_hash=self._planner.vocabulary_hash,
            layers=tuple(self._forward.layers),
            width=sample.shape[-1],
            dtype=dtype_name(sample.dtype),
            stride=options.pop("stride"),
            options=json.loads(json.dumps(options)),
        )

    def _checked_ids(self, token_ids: Any, what: str) -> Int[np.ndarray, " token"]:
        is_batch_of_one = np.ndim(token_ids) == 2 and len(token_ids) == 1
        ids = as_indices(token_ids[0] if is_batch_of_one else token_ids, what)
        limit = self.stream.context_length
        if not 0 < len(ids) <= (limit or len(ids)):
            raise ValueError(f"{what} has {len(ids)} tokens; the model's context is 1 to {limit}.")
        self._check_vocabulary(ids, what)
        return ids

    def _check_vocabulary(self, ids: np.ndarray, what: str) -> None:
        # On a GPU, an id out of range is an assertion that ends the process's use of the device.
        size = getattr(self.stream.config, "vocab_size", np.inf)
        if (unknown := ids[(ids < 0) | (ids >= size)]).size:
            raise ValueError(
                f"{what} has the token id {unknown[0]}, outside the model's vocabulary of {size}. "
                "Is the tokenizer this model's?"
            )

    def __repr__(self) -> str:
        return f"ActivationRecorder({self.stream.name!r}, layers={self.layers})"
