"""A linear map under which rows of a group lie together, and apart from every other group."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.functional import normalize, pad

from latentprog._files import StoredFormat
from latentprog.metrics.inputs import Values, check_groups_nest, finite_rows, label_codes
from latentprog.probes.contrastive_pca import project
from latentprog.probes.estimator import Estimator


class ContrastiveProbe(Estimator):
    """z = normalise(W(x − mean)), trained with Adam on the supervised contrastive loss.

    W is learnt on the softly whitened principal components of the training rows, and starts from
    their linear discriminants. So a step's cost follows the rows' rank, few steps are needed, huge
    features do not set the pace, and the units of `x` do not matter.

    Args:
        dim: The width of z.
        temperature: Divides the cosines in the loss.
        hard_negative_weight: How much a row of the same task and another group counts as a
            negative, where any other counts 1.
        steps: How many batches to train on. The learning rate falls linearly to 0 over them.
        tasks_per_batch: A batch holds whole tasks, so that hard negatives are always in it.
        learning_rate: Adam's at the first step, for weights that start at about 1.
        seed: Decides the start and the batches.

    Attributes:
        components_: W, [dim, d], in the units of `x`.
        mean_: [d].
    """

    _format = StoredFormat("latentprog.contrastive-probe", 1)

    components_: Float[np.ndarray, "dim d"]
    mean_: Float[np.ndarray, " d"]

    def __init__(
        self,
        dim: int = 128,
        *,
        temperature: float = 0.1,
        hard_negative_weight: float = 2.0,
        steps: int = 20,
        tasks_per_batch: int = 16,
        learning_rate: float = 0.05,
        seed: int = 0,
    ) -> None:
        self.dim = dim
        self.temperature = temperature
        self.hard_negative_weight = hard_negative_weight
        self.steps = steps
        self.tasks_per_batch = tasks_per_batch
        self.learning_rate = learning_rate
        self.seed = seed

    def fit(
        self,
        x: Values,
        groups: Values,
        tasks: Values | None = None,
    ) -> Self:
        """Fit on [row, d], on the device of `x`.

        Args:
            x: The training rows.
            groups: A label a row. Rows with the same label are drawn together.
            tasks: A label a row, each covering whole groups. Without it, no negative is hard.
        """
        (fit,) = self.fit_each([x], groups, tasks)
        self.components_, self.mean_ = fit.components_, fit.mean_
        return self

    def fit_each(
        self,
        xs: Sequence[Values],
        groups: Values,
        tasks: Values | None = None,
    ) -> list[Self]:
        """A fitted copy for each matrix of the same programs, such as layers, in one batch."""
        if not all(
            0 < value < np.inf for name, value in self.get_params().items() if name != "seed"
        ):
            raise ValueError(f"Every setting but the seed must be positive; got {self!r}.")
        matrices = [finite_rows(x, "x") for x in xs]
        if len({len(x) for x in matrices}) != 1:
            raise ValueError("fit_each needs one or more matrices with the same number of rows.")
        group_codes = label_codes(groups, len(matrices[0]), "groups")
        task_codes = group_codes if tasks is None else label_codes(tasks, len(group_codes), "tasks")
        check_groups_nest(group_codes, task_codes)
        if not 1 < len(group_codes.unique()) < len(group_codes):
            raise ValueError("A contrastive probe needs two groups, and one with several rows.")

        means = [x.mean(0) for x in matrices]
        spaces = [Whitening(x - mean, group_codes) for x, mean in zip(matrices, means, strict=True)]
        rank = max(space.coordinates.shape[1] for space in spaces)
        padded = [pad(s.coordinates, (0, rank - s.coordinates.shape[1])) for s in spaces]
        weights = self._train(torch.stack(padded), group_codes, task_codes)
        fits = [clone(self) for _ in matrices]
        for fit, mean, space, own in zip(fits, means, spaces, weights, strict=True):
            fit.mean_, fit.components_ = mean.cpu().numpy(), space.undo(own).cpu().numpy()
        return fits

    def transform(self, x: Values) -> Float[np.ndarray, "row dim"]:
        """The unit vector z of each row."""
        check_is_fitted(self)
        return normalize(project(x, self.mean_, self.components_), dim=1).cpu().numpy()

    def _train(
        self,
        x: Float[Tensor, "probe row rank"],
        groups: Int[Tensor, " row"],
        tasks: Int[Tensor, " row"],
    ) -> Float[Tensor, "probe dim rank"]:
        batches = islice(self._batches(tasks), self.steps)
        # Callers often hold activations under no_grad or inference_mode.
        with torch.inference_mode(False), torch.enable_grad():
            weights = discriminants(x, groups, self.dim, self.seed).requires_grad_()
            adam = torch.optim.Adam([weights], fused=True)
            for step, rows in enumerate(batches):
                adam.param_groups[0]["lr"] = self.learning_rate * (1 - step / self.steps)
                adam.zero_grad()
                supervised_contrastive_loss(
                    x[:, rows] @ weights.mT,
                    groups[rows].to(x.device),
                    tasks[rows].to(x.device),
                    temperature=self.temperature,
                    hard_negative_weight=self.hard_negative_weight,
                ).sum().backward()
                adam.step()
        return weights.detach()

    def _batches(self, tasks: Int[Tensor, " row"]) -> Iterator[Int[Tensor, " row"]]:
        """Rows of whole tasks, in batches of nearly equal size, epoch after epoch."""
        generator, count = np.random.default_rng(self.seed), int(tasks.max()) + 1
        while True:
            for batch in np.array_split(
                generator.permutation(count), -(-count // self.tasks_per_batch)
            ):
                yield torch.isin(tasks, torch.from_numpy(batch)).nonzero()[:, 0]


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


class Whitening:
    """Centred rows on their principal axes, with every variance above a floor brought to 1."""

    def __init__(self, rows: Float[Tensor, "row d"], groups: Int[Tensor, " row"]) -> None:
        is_wide = len(rows) < rows.shape[1]
        values, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        kept = values > 1e-12 * values[-1]
        values, vectors = values[kept], vectors[:, kept]
        components = vectors * values.sqrt() if is_wide else rows @ vectors

        # Axes below the floor are mostly noise, and whitening them would overfit. It follows the
        # quieter axes' variance within groups, so that loud nuisance cannot bury a clean signal.
        within = (values - _between(components, groups).square().sum(0)).clamp(min=0)
        floor = min(2 * within.mean(), 10 * within.quantile(0.25)) if len(values) else 0
        scale = (values + floor).rsqrt()
        self.coordinates = (components * scale).float()
        # Wide rows' axes are rowsᵀ · vectors / √values. Only W is ever mapped through them.
        self._span = rows if is_wide else None
        self._axes = vectors * (scale / values.sqrt() if is_wide else scale)

    def undo(self, weights: Float[Tensor, "dim rank"]) -> Float[Tensor, "dim d"]:
        """The map on the original features that equals `weights` on the coordinates."""
        mapped: Tensor = weights[:, : self._axes.shape[1]].double() @ self._axes.T
        return mapped if self._span is None else mapped @ self._span


def discriminants(
    x: Float[Tensor, "probe row rank"], groups: Int[Tensor, " row"], dim: int, seed: int
) -> Float[Tensor, "probe dim rank"]:
    """The leading linear discriminants of whitened rows, scaled so that a weight is about 1."""
    between = _between(x, groups)
    # The rows are whitened, so an eigenvalue is the share of variance that lies between groups.
    shares, vectors = torch.linalg.eigh(between @ between.mT)
    shares, vectors = shares[:, -dim:], vectors[..., -dim:]
    vectors = vectors.where(vectors[:, :1] >= 0, -vectors)  # signs are otherwise arbitrary
    within = (1 - shares).clamp(min=1e-3)
    # Adam steps each weight equally, so spread the discriminants evenly over the rows of W.
    turn = torch.empty(dim, shares.shape[1])
    torch.nn.init.orthogonal_(turn, generator=torch.Generator().manual_seed(seed))
    start: Tensor = turn.to(x) @ (vectors * within[:, None].rsqrt()).mT @ between
    return start * start.square().mean((1, 2), keepdim=True).clamp(min=1e-30).rsqrt()


def _between(
    x: Float[Tensor, "*probe row rank"], groups: Int[Tensor, " row"]
) -> Float[Tensor, "*probe group rank"]:
    """Each group's mean times the root of its size: a factor of the scatter between groups."""
    groups = groups.to(x.device)
    sizes = groups.bincount()
    sums = x.new_zeros(*x.shape[:-2], len(sizes), x.shape[-1]).index_add_(-2, groups, x)
    return sums / sizes[:, None].sqrt()
