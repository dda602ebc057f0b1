"""Scoring probes on each token while a model generates."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import expit
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from latentprog._sites import Site
from latentprog.interventions.directions import AnyModel, stream_of
from latentprog.interventions.generation import Generation, Generations
from latentprog.interventions.positions import padding_mask, tokens_of
from latentprog.interventions.scoring import Probes, ProbeStack, Products
from latentprog.metrics.cases import ratio
from latentprog.recording.models import Hidden, OwnHook, Writer

TokenCallback = Callable[[Int[np.ndarray, " batch"], Float[np.ndarray, "batch probe"]], object]
"""Gets one token of each row and its probabilities, which are NaN for a row that has ended."""


class Reading:
    """The scores of one call of `generate`, or of one forward pass outside it.

    They stay on the model's device until they are first looked at.

    Attributes:
        names: The probes, in the order of the last axis.
    """

    def __init__(
        self,
        probes: ProbeStack,
        ids: Int[Tensor, "batch token"] | None,
        products: Products,
        has_score: Bool[Tensor, "batch token"] | None,
    ) -> None:
        self.names, self._is_real = probes.names, probes.is_real
        self._ids, self._scores, self._has_score = ids, products[..., : len(self.names)], has_score

    @cached_property
    def ids(self) -> Int[np.ndarray, "batch token"] | None:
        """The tokens that were generated, or that the pass read. None if it got embeddings."""
        return None if self._ids is None else self._ids.cpu().numpy()

    @cached_property
    def scores(self) -> Float[np.ndarray, "batch token probe"]:
        """Each probe's logit at each token's own position. NaN where a token has none."""
        scores = self._scores.cpu()
        if self._has_score is not None:
            scores = scores.where(self._has_score.cpu()[..., None], np.nan)
        return scores.numpy()

    @property
    def probabilities(self) -> Float[np.ndarray, "batch token probe"]:
        """The sigmoid of `scores`. For a `RidgeProbe`, both hold its predicted value."""
        return np.where(self._is_real, self.scores, expit(self.scores))

    @property
    def mean_probabilities(self) -> Float[np.ndarray, "batch probe"]:
        """The mean over each row's tokens that have a score."""
        probabilities = self.probabilities
        return np.asarray(ratio(np.nansum(probabilities, 1), (~np.isnan(probabilities)).sum(1)))

    def __repr__(self) -> str:
        batch, tokens, _ = self._scores.shape
        return f"Reading(batch={batch}, tokens={tokens}, probes={self.names})"


class Monitor:
    """Scores probes on the model's own passes, inside a `with` block.

    A token's score comes from the state at that token's position, as a recorded row does. The
    model computes it when it reads the token back to choose the next one. So every generated
    token has a score except the last of its row, and end and padding tokens.

    An `AttentionProbe`'s score at a token is that of the step so far, so its last is the step's.
    If its window is longer, the monitor's earlier `steps` count as the same runs' earlier ones.

    Args:
        model: A transformers, TransformerLens or nnsight model, or a `ResidualStream`.
        probes: Probes of this model, or a dict that names them.
        layer: The layer of probes that do not know theirs.
        site: Likewise their site, which is otherwise the residual stream.
        callback: Called for each generated token once it has its score. Only this makes the
            monitor wait for the device at every token.

    Attributes:
        steps: A `Reading` for each call of `generate`. A forward pass outside `generate` is a
            step too, with a score for every token but padding.
        names: The probes, in the order of the scores' last axis.
    """

    def __init__(
        self,
        model: AnyModel,
        probes: Probes,
        *,
        layer: int | None = None,
        site: Site | None = None,
        callback: TokenCallback | None = None,
    ) -> None:
        if isinstance(model, Writer):
            raise TypeError("To monitor an agent, use latentprog.interventions.AgentMonitor.")
        self._stream = stream_of(model)
        self._probes = ProbeStack(self._stream, probes, layer, site)
        self._generations = Generations(model, self._stream, "Monitor")
        self._callback = callback
        self.names = self._probes.names
        self.steps: list[Reading] = []
        self._attached: ExitStack | None = None
        self._pass: tuple[Tensor | None, Tensor | None] = None, None
        # In this call: the passes since the last token, each token's own, and their running scores.
        self._passes: list[Products] = []
        self._tokens: list[Products] = []
        self._so_far: list[Products] = []
        self._earlier_steps: list[Products] = []
        self._ended: Bool[np.ndarray, " #batch"] = np.zeros(1, bool)

    @property
    def scores(self) -> Float[np.ndarray, "batch token probe"]:
        """The latest step's logits. Token i is the i-th that was generated."""
        return self._latest().scores

    @property
    def probabilities(self) -> Float[np.ndarray, "batch token probe"]:
        """The latest step's probabilities."""
        return self._latest().probabilities

    def stopping_criteria(
        self,
        probe: int | str = 0,
        *,
        below: float | None = None,
        above: float | None = None,
        window: int = 16,
    ) -> StoppingCriteriaList:
        """For `generate`: end a row once a probe's recent probability passes a threshold.

        Args:
            probe: An index or a name.
            below: End the row if the mean probability is under this.
            above: End it if the mean is over this.
            window: The mean is over this many of the latest scores. No row ends before it has them.
        """
        column = self._probes.column(probe)
        low, high = (-np.inf, np.inf) if self._probes.is_real[column] else (0, 1)
        below, above = (low if below is None else below), (high if above is None else above)
        if not low <= below < above <= high or (below, above) == (low, high) or window < 1:
            raise ValueError(
                f"Give `below` or `above`, with {low} <= below < above <= {high}, and a window of "
                f"at least 1; got {below=}, {above=}, {window=}."
            )

        def should_stop(ids: Tensor) -> Bool[Tensor, " batch"]:
            if self._generations.current is None:
                raise RuntimeError("Use these criteria inside their monitor's `with` block.")
            if len(self._tokens) < window:
                return ids.new_zeros(len(ids), dtype=torch.bool)
            mean = self._probes.probabilities(torch.cat(self._so_far[-window:], 1))[
                ..., column
            ].mean(1)
            return ((mean < below) | (mean > above)).to(ids.device)

        return StoppingCriteriaList([_Criterion(should_stop)])

    def __enter__(self) -> Self:
        if self._attached:
            raise RuntimeError("This monitor is already on. Make another to nest them.")
        with ExitStack() as stack:
            stack.enter_context(self._generations.followed(self._start, self._finish))
            stack.enter_context(self._stream.inputs(OwnHook(self._before_pass)))
            stack.enter_context(self._probes.reading(self._select, self._keep))
            self._attached = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        attached, self._attached = self._attached, None
        if attached:
            attached.close()

    def _before_pass(self, inputs: Mapping[str, Any]) -> None:
        if self._generations.current is None:
            tokens, mask = tokens_of(inputs), padding_mask(inputs)
            self._pass = (
                tokens.clone() if tokens.ndim == 2 else None,
                None if mask is None else mask[:, -tokens.shape[1] :] != 0,
            )

    def _select(self, hidden: Hidden) -> Hidden | None:
        if (generation := self._generations.current) is None:
            return hidden
        # With a cache or without, a pass ends with the newest token.
        return hidden[:, -1:] if generation.n_tokens else None

    def _keep(self, products: Products) -> None:
        if self._generations.current:
            self._passes.append(products)
        else:
            self._add_step(self._pass[0], products, self._pass[1])

    def _add_step(self, ids: Tensor | None, products: Products, has_score: Tensor | None) -> None:
        probes, is_counted = self._probes, None if has_score is None else has_score[..., None]
        scores = probes.running(products, self._window(len(products)), is_counted)
        self.steps.append(Reading(probes, ids, scores, has_score))
        if probes.reach:
            self._earlier_steps.append(probes.running(products, (), is_counted)[:, -1:])

    def _window(self, batch: int) -> list[Products]:
        earlier = self._probes.in_window(self._earlier_steps)
        if earlier and len(earlier[0]) != batch:
            raise ValueError(
                f"A probe reads earlier steps too, but this step has {batch} rows and the last had "
                f"{len(earlier[0])}. Make a monitor for each batch of runs."
            )
        return earlier

    def _start(self, generation: Generation) -> None:
        self._passes, self._tokens, self._so_far, self._ended = [], [], [], np.zeros(1, bool)
        generation.on_token = lambda: self._on_token(generation)

    def _on_token(self, generation: Generation) -> None:
        if generation.n_tokens == 1:
            return
        if len(self._passes) != 1:
            raise RuntimeError(
                f"Monitor saw {len(self._passes)} forward passes for one token, so it cannot say "
                "which score is that token's. Generate without logits processors that run the "
                "model."
            )
        self._tokens.append(token := self._passes.pop())
        self._so_far.append(
            self._probes.running(token, self._so_far[-1:] or self._window(len(token)))
        )
        if self._callback:
            latest = generation.ids[:, -2:].cpu().numpy().copy()
            ids = latest[:, 0]
            self._ended = self._ended | np.isin(ids, generation.end_ids)
            probabilities = self._probes.probabilities(self._so_far[-1])[:, 0].cpu().numpy()
            probabilities[self._ended | np.isin(latest, generation.pad_ids).all(1)] = np.nan
            self._callback(ids, probabilities)

    def _finish(self, generation: Generation) -> None:
        if not generation.n_tokens:
            return
        ids = generation.ids.cpu().clone()
        products = torch.zeros(*ids.shape, self._probes.n_columns)
        if self._tokens:
            products[:, : len(self._tokens)] = torch.cat(self._tokens, 1).cpu()
        ended = np.isin(ids, generation.end_ids).cumsum(1) > 0
        # A model may write the padding token itself, so only a row's tail of them is padding.
        padding = np.isin(ids.flip(1), generation.pad_ids).cumprod(1)[:, ::-1] > 0
        is_read = np.arange(ids.shape[1]) < len(self._tokens)
        self._add_step(ids, products, torch.from_numpy(is_read & ~(ended | padding)))
        self._tokens, self._so_far = [], []

    def _latest(self) -> Reading:
        if not self.steps:
            raise ValueError("There are no scores yet. Run the model inside `with monitor:`.")
        return self.steps[-1]

    def __repr__(self) -> str:
        return f"Monitor({self._stream.name!r}, probes={self.names}, steps={len(self.steps)})"


class _Criterion(StoppingCriteria):
    def __init__(self, should_stop: Callable[[Tensor], Tensor]) -> None:
        self._should_stop = should_stop

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return self._should_stop(input_ids)
