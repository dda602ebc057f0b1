"""How sure a model was of each token, without ever holding the logits of a whole sequence."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import nn

from latentprog.recording.models import ResidualStream

MAX_LOGITS = 2**24


def check_has_head(stream: ResidualStream) -> None:
    head = getattr(stream.model, "get_output_embeddings", lambda: None)()
    if head is None or stream.decoder is stream.model:
        raise ValueError(
            f"logprobs=True needs a transformers model with its LM head, which {stream.name} "
            "lacks. Load it with AutoModelForCausalLM, or give the recorder its name."
        )


def confidence(
    stream: ResidualStream, decoded: Any, predictions: Int[np.ndarray, "predicted 2"]
) -> Float[torch.Tensor, "predicted 2"]:
    """Each token's log-probability and the entropy of its prediction, in nats, on the CPU.

    Families scale and cap their logits in their own ways. So the model itself makes them, a slice
    at a time, while its decoder only hands back the states that it has already computed.

    Args:
        decoded: The decoder's output for one sequence.
        predictions: The place of each predicting state, and the id of the token that followed.
    """
    states, found = decoded.last_hidden_state, [torch.empty(0, 2, dtype=torch.float32)]
    any_token = torch.zeros(1, 1, dtype=torch.long, device=stream.device)
    size = max(MAX_LOGITS // stream.config.vocab_size, 1)
    for start in range(0, len(predictions), size):
        places, tokens = torch.tensor(predictions[start : start + size].T, device=states.device)
        answer = dataclasses.replace(decoded, last_hidden_state=states[:, places])
        with _answering(stream.decoder, answer):
            logits = stream.model(input_ids=any_token, use_cache=False).logits[0]
        found.append(logprobs_and_entropies(logits, tokens).cpu())
    return torch.cat(found)


def logprobs_and_entropies(
    logits: Float[torch.Tensor, "row vocabulary"], tokens: Int[torch.Tensor, " row"]
) -> Float[torch.Tensor, "row 2"]:
    """For each row, its token's log-probability and its distribution's entropy, in nats."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    chosen = logprobs.gather(1, tokens.to(logprobs.device)[:, None])[:, 0]
    entropy = torch.special.entr(logprobs.exp_(), out=logprobs).sum(dim=1)
    return torch.stack([chosen, entropy], dim=1)


@contextmanager
def _answering(module: nn.Module, answer: Any) -> Iterator[None]:
    """Make a call of `module` give `answer`, without running it or its hooks."""
    usual = module._compiled_call_impl
    module._compiled_call_impl = lambda *args, **kwargs: answer
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        module._compiled_call_impl = usual
