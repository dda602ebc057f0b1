"""One program's loss under every condition of the patching experiment, in one forward pass."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from latentprog.interventions.directions import Constant, widened
from latentprog.interventions.edits import inside
from latentprog.recording.models import Hidden, ResidualStream

# The start of a program is too short to depend on its algorithm, so it is context only.
CONTEXT_SHARE = 0.25


def losses(
    stream: ResidualStream,
    layer: int,
    ids: Sequence[int],
    donors: Float[np.ndarray, "donor d"],
    basis: Float[np.ndarray, "rank d"],
    control: Float[np.ndarray, "rank d"],
) -> Float[np.ndarray, " condition"]:
    """Nats a token: clean, with each donor in the subspace, and with each in the control.

    The conditions share the blocks up to `layer`, where one sequence becomes a batch of them.
    """

    def branch(hidden: Hidden) -> Hidden:
        state = widened(hidden)
        gaps = Constant(donors).like(state)[:, None] - state
        # The first token is an attention sink: its huge state is no part of any readout.
        gaps[:, 0] = 0
        moves = inside(gaps, Constant(basis).like(state))
        aimless = inside(gaps, Constant(control).like(state))
        matched = torch.nn.functional.normalize(aimless, dim=-1) * moves.norm(dim=-1, keepdim=True)
        return torch.cat([state, state + moves, state + matched]).to(hidden.dtype)

    tokens = torch.tensor([ids], device=stream.device)
    n_scored = len(ids) - max(int(CONTEXT_SHARE * len(ids)), 2)
    accepts = inspect.signature(type(stream.model).forward).parameters
    options = {"use_cache": False, "logits_to_keep": n_scored}
    with stream.evaluating(), stream.hooks({layer: branch}):
        logits = stream.model(
            tokens[:, :-1], **{name: value for name, value in options.items() if name in accepts}
        ).logits
    targets = tokens[0, -n_scored:].to(logits.device)
    cross_entropy = torch.nn.functional.cross_entropy
    return np.array([cross_entropy(own[-n_scored:].float(), targets).item() for own in logits])
