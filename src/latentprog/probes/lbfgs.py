"""Preconditioned L-BFGS for many convex problems in step, one evaluation an iteration."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.linalg import vecdot

HISTORY = 20
SUFFICIENT_DECREASE = 1e-4
BACKTRACK = 0.25
MAX_CAUTION = 8
LAST_STEP = 100  # in units of `tol`
ROUNDING = 3e-7  # the relative error of an objective that is summed in float32
BLUR = 1e-4  # the error of one whose products are rounded
# In units of `tol`: how far below its anchor a rounded objective is still as good as exact, and
# the progress at which the rest of the way is likely to be shorter than that.
TRUSTED_DECREASE, SLOW_STEP = 1000, 300
MOST_STEPS_TO_ANCHOR = 30


Index = np.ndarray | Tensor | slice


class Batch:
    """The base of a dataclass that is indexed as its fields are, along their first axis."""

    def __getitem__(self, index: Index) -> Self:
        return type(self)(*(field[index] for field in vars(self).values()))

    def __setitem__(self, index: Index, other: Self) -> None:
        for field, source in zip(vars(self).values(), vars(other).values(), strict=True):
            field[index] = source


@dataclass
class Point(Batch):
    """Where each problem stands. `curvature` is the scale of its Hessian there."""

    parameters: Float[Tensor, "problem parameter"]
    value: Float[Tensor, " problem"]
    gradient: Float[Tensor, "problem parameter"]
    curvature: Float[Tensor, " problem"]


class Objective(Protocol):
    is_rounding: bool

    def evaluate(
        self,
        problems: Int[Tensor, " problem"],
        parameters: Float[Tensor, "problem parameter"],
        /,
        anchors: bool = False,
    ) -> Point:
        """If it `is_rounding`, it is exact only near where it was last called with `anchors`."""

    def precondition(
        self,
        problems: Int[Tensor, " problem"],
        point: Point,
        vectors: Float[Tensor, "*any problem parameter"],
        /,
    ) -> Float[Tensor, "*any problem parameter"]:
        """Multiply by an approximate inverse of the Hessian at `point`."""

    def hidden_gap(
        self, point: Point, direction: Float[Tensor, "problem parameter"], /
    ) -> Float[Tensor, " problem"]:
        """How much more than it promises may lie along the next step's direction."""


Pair = tuple[Tensor, Tensor, Tensor]
"""A step, the change in gradient over it, and the inverse of their product."""


def minimize(
    objective: Objective,
    point: Point,
    *,
    tol: float,
    max_iter: int,
    on_step: Callable[[int], None],
) -> tuple[Bool[Tensor, " problem"], Int[Tensor, " problem"]]:
    """Move `point` to the minima. Return which problems converged, and in how many iterations.

    A problem has converged, and leaves the batch, once the next step promises less than `tol`
    and the last one gave little. The longer a problem takes, the worse the preconditioner fits
    it and the more that promise understates the gap, so it is multiplied by a growing caution.

    A step that fails is not taken, but what it showed about the curvature is kept, so a line
    search never holds up the other problems. `on_step` hears how many problems took each step.

    A problem of a rounding objective is done only near an anchor. Those that lack one get it
    together, once half of them have slowed down.
    """
    active = torch.arange(len(point.value), device=point.value.device)
    converged = torch.zeros_like(active, dtype=torch.bool)
    iterations = torch.zeros_like(active)
    here = point[active]
    step_size = torch.ones_like(here.gradient[:, 0])
    progress = torch.full_like(here.value, torch.inf)
    history: deque[Pair] = deque(maxlen=HISTORY)
    at_anchor, anchored_at = torch.full_like(here.value, torch.inf), 0
    for iteration in range(max_iter + 1):
        precondition = partial(objective.precondition, active, here)
        direction, damping = _two_loop(-here.gradient, history, precondition)
        promised = -vecdot(here.gradient, direction) / 2
        caution = min(1 + iteration**2 / 4, MAX_CAUTION)
        gap = promised * caution / damping + objective.hidden_gap(here, direction)
        done = (gap < tol) & (progress < LAST_STEP * tol)
        if objective.is_rounding:
            is_far = at_anchor[active] - here.value > TRUSTED_DECREASE * tol
            done &= ~is_far
        converged[active], iterations[active] = done, iteration
        point[active] = here
        if iteration == max_iter or done.all():
            break
        anchors = objective.is_rounding and (
            iteration - anchored_at >= MOST_STEPS_TO_ANCHOR
            or 2 * (is_far & (progress < SLOW_STEP * tol)).sum() > is_far.sum()
        )
        if done.any():
            keep = (~done).nonzero()[:, 0]
            active, here, direction = active[keep], here[keep], direction[keep]
            promised, step_size, progress = promised[keep], step_size[keep], progress[keep]
            history = deque(((s[keep], y[keep], r[keep]) for s, y, r in history), maxlen=HISTORY)

        step = step_size[:, None] * direction
        trial = objective.evaluate(active, here.parameters + step, anchors=bool(anchors))
        on_step(len(active))
        change = trial.gradient - here.gradient
        product = vecdot(step, change)[:, None]
        decrease = here.value - trial.value
        if objective.is_rounding:  # Slopes tell a small decrease better than blurred values do.
            by_slopes = -vecdot(step, here.gradient + trial.gradient) / 2
            decrease = by_slopes.to(decrease).where((decrease - by_slopes).abs() < BLUR, decrease)
        accepted = decrease >= SUFFICIENT_DECREASE * step_size * promised - ROUNDING * here.value
        progress = decrease.abs() / step_size
        if anchors:  # Values from before an anchor cannot be compared with those after it.
            at_anchor[active], anchored_at = trial.value, iteration
            accepted[:], step_size[:] = True, 1
        history.append((step, change, torch.where(product > 1e-30, 1 / product, 0)))
        here[accepted] = trial[accepted]
        step_size = torch.where(
            accepted, (step_size / BACKTRACK).clamp(max=1), step_size * BACKTRACK
        )
    return converged, iterations


def _two_loop(
    gradient: Float[Tensor, "problem parameter"],
    history: deque[Pair],
    precondition: Callable[[Tensor], Tensor],
) -> tuple[Float[Tensor, "problem parameter"], Float[Tensor, " problem"]]:
    """The inverse Hessian that the history implies, times the gradient, and a damping.

    That is how much the preconditioner is shrunk, where the last step found more curvature than it.
    """
    if not history:
        return precondition(gradient), torch.ones_like(gradient[:, 0])
    vector = gradient.clone()
    shares = []
    for step, change, inverse in reversed(history):
        shares.append(inverse * vecdot(step, vector)[:, None])
        vector.addcmul_(shares[-1], change, value=-1)
    _, change, inverse = history[-1]
    vector, solved = precondition(torch.stack([vector, change]))
    damping = (inverse[:, 0] * vecdot(change, solved)).nan_to_num(1).clamp(1, 1e3).reciprocal()
    vector *= damping[:, None]
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        vector.addcmul_(share - inverse * vecdot(change, vector)[:, None], step)
    return vector, damping
