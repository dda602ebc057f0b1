"""Following calls of `generate`, which forward hooks alone cannot tell from other passes."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformers import StoppingCriteria, StoppingCriteriaList

from latentprog.recording.models import ResidualStream

# Settings under which a pass is not one more token of each returned row, and their neutral values.
IRREGULAR_DECODING: dict[str, tuple[str, tuple[Any, ...]]] = {
    "num_beams": ("beam search", (1,)),
    "assistant_model": ("speculative decoding", ()),
    "assistant_early_exit": ("speculative decoding", ()),
    "prompt_lookup_num_tokens": ("speculative decoding", ()),
    "use_mtp": ("speculative decoding", (False,)),
    "guidance_scale": ("classifier-free guidance", (1,)),
    "token_healing": ("token healing", (False,)),
    "custom_generate": ("custom decoding", ()),
}


class Generation(StoppingCriteria):
    """One call of `generate`. As a stopping criterion that never stops, it hears of each token.

    Attributes:
        end_ids: The tokens that end a row.
        pad_ids: The token that fills a row, if rows can end without an end token.
        n_tokens: How many tokens each row has got so far.
        on_token: Called after each token is chosen.
    """

    def __init__(self, end_ids: list[int], pad_ids: list[int]) -> None:
        self.end_ids, self.pad_ids = end_ids, pad_ids
        self.n_tokens = 0
        self.on_token: Callable[[], None] = lambda: None
        self._sequences = torch.empty(0, 0)

    @property
    def ids(self) -> Int[Tensor, "batch token"]:
        """The tokens generated so far."""
        return self._sequences[:, self._sequences.shape[1] - self.n_tokens :]

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self._sequences = input_ids
        self.n_tokens += 1
        self.on_token()
        stop: Bool[Tensor, " batch"] = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        return stop


class Generations:
    """The calls of `generate` on one model, or on the TransformerLens bridge around it.

    Args:
        user: What needs to follow them, for error messages.

    Attributes:
        current: The call under way, if any.
    """

    def __init__(self, model: Any, stream: ResidualStream, user: str) -> None:
        self.current: Generation | None = None
        self._user = user
        is_bridge = isinstance(model, nn.Module) and model is not stream.model
        owners = [model, stream.model] if is_bridge else [stream.model]
        self._owners = [owner for owner in owners if hasattr(owner, "generate")]
        self._inner = stream.model

    @contextmanager
    def followed(
        self,
        on_start: Callable[[Generation], None] = lambda generation: None,
        on_end: Callable[[Generation], None] = lambda generation: None,
    ) -> Iterator[None]:
        """Shadow `generate` on the model object, and on nothing else, until the block ends."""
        with ExitStack() as stack:
            for owner in self._owners:
                own = vars(owner)
                restore = partial(own.update, generate=own.get("generate"))
                stack.callback(restore if "generate" in own else partial(own.pop, "generate"))
                own["generate"] = self._wrap(owner, on_start, on_end)
            yield

    def _wrap(
        self,
        owner: Any,
        on_start: Callable[[Generation], None],
        on_end: Callable[[Generation], None],
    ) -> Callable[..., Any]:
        original = owner.generate
        names = inspect.signature(original).parameters
        read_settings = _transformers_settings if owner is self._inner else _bridge_settings

        @wraps(original)
        def generate(*args: Any, stopping_criteria: Any = None, **kwargs: Any) -> Any:
            if self.current:
                raise RuntimeError(f"{self._user} follows one call of `generate` at a time.")
            setting = read_settings(owner, dict(zip(names, args, strict=False)) | kwargs)
            self._refuse_irregular(setting)
            is_one = isinstance(stopping_criteria, StoppingCriteria)
            others = [stopping_criteria] if is_one else list(stopping_criteria or ())
            pad = setting("pad_token_id") if others or setting("stop_strings") else None
            generation = Generation(_ids(setting("eos_token_id")), _ids(pad))
            # First, so that other criteria can use what this token brought.
            criteria = StoppingCriteriaList([generation, *others])
            self.current = generation
            try:
                on_start(generation)
                return original(*args, stopping_criteria=criteria, **kwargs)
            finally:
                self.current = None
                on_end(generation)

        return generate

    def _refuse_irregular(self, setting: Callable[[str], Any]) -> None:
        for name, (method, neutral) in IRREGULAR_DECODING.items():
            if setting(name) not in (None, *neutral):
                raise ValueError(
                    f"{self._user} cannot follow {method}, in which the model reads tokens that it "
                    f"does not return. Generate without `{name}`."
                )


def _transformers_settings(model: Any, given: Mapping[str, Any]) -> Callable[[str], Any]:
    configs = given.get("generation_config"), getattr(model, "generation_config", None)

    def setting(name: str) -> Any:
        if name == "pad_token_id" and setting("eos_token_id") is None:
            return None  # transformers then pads no row
        values = (getattr(config, name, None) for config in configs)
        return given.get(name, next((value for value in values if value is not None), None))

    return setting


def _bridge_settings(bridge: Any, given: Mapping[str, Any]) -> Callable[[str], Any]:
    """A bridge has a loop of its own, which ignores the generation config."""
    ends = [getattr(source, "eos_token_id", None) for source in (bridge.cfg, bridge.tokenizer)]
    end = next((ids for ids in (given.get("eos_token_id"), *ends) if ids is not None), None)
    if given.get("stop_at_eos", True):
        return {"eos_token_id": end}.get
    pad = getattr(bridge.tokenizer, "pad_token_id", None)
    return {"pad_token_id": pad, "stop_strings": given.get("stop_strings")}.get


def _ids(setting: Any) -> list[int]:
    ids = setting.cpu() if isinstance(setting, Tensor) else setting
    return [] if ids is None else np.ravel(ids).tolist()
