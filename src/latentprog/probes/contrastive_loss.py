"""The supervised contrastive loss, with a weight of their own for hard negatives."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize


def supervised_contrastive_loss(
    z: Float[Tensor, "*batch row dim"],
    groups: Int[Tensor, " row"],
    tasks: Int[Tensor, " row"] | None = None,
    *,
    temperature: float = 0.1,
    hard_negative_weight: float = 1.0,
) -> Float[Tensor, "*batch"]:
    """The mean over anchors i and their group-mates p of −log(exp(s_ip) / Σ_a w_ia exp(s_ia)).

    s is the cosine divided by `temperature`, and a runs over every row but i. w is
    `hard_negative_weight` for a row of i's task and another group, else 1. With w = 1 this is
    SupCon (Khosla et al., 2020). A row with no group-mate is a negative, never an anchor.
    """
    same_group = groups[:, None] == groups
    same_task = same_group if tasks is None else tasks[:, None] == tasks
    weights = torch.where(same_task & ~same_group, hard_negative_weight, 1.0).to(z.dtype)
    mates = same_group.to(z.dtype).fill_diagonal_(0)
    is_anchor = mates.amax(1)

    unit = normalize(z, dim=-1)
    logits = (unit / temperature) @ unit.mT + weights.log().fill_diagonal_(torch.finfo(z.dtype).min)
    # Mates have weight 1, so their log-probabilities are the terms of the loss.
    shares = mates / (mates.sum(1, keepdim=True) * is_anchor.sum()).clamp(min=1)
    return -(logits.log_softmax(-1).flatten(-2) @ shares.flatten())
