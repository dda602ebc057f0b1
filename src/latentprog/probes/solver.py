"""The solver of logistic regression, behind `LinearProbe` and `HorizonSweep`."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float

from latentprog._progress import delayed_bar
from latentprog.probes.fits import Candidates, Fit
from latentprog.probes.labels import Signs, distinct, has_both_classes
from latentprog.probes.lbfgs import minimize
from latentprog.probes.logistic import LogisticObjective
from latentprog.probes.precision import full_precision
from latentprog.probes.rows import Rows

Solver = Literal["logistic", "ridge"]
TOL = 3e-6
MAX_ITER = 1000

ALWAYS_FULL_RANK = 1024
GRAM_ROWS_A_FEATURE = 64


def check_solver(solver: str) -> None:
    if solver not in get_args(Solver):
        raise ValueError(f"solver must be one of {get_args(Solver)}, not {solver!r}.")


@full_precision()
def logistic_path(
    rows: Rows,
    signs: Signs,
    path: Float[np.ndarray, "path #target"],
    *,
    weights: Float[np.ndarray, " row"] | None = None,
    solver: Solver = "logistic",
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    progress: bool = False,
) -> Candidates:
    """Fit every target at each l2 of the path."""
    fittable = np.flatnonzero(has_both_classes(signs, weights))
    if not fittable.size:
        return Candidates([Fit.unfitted(len(signs), rows.width)])
    path = np.broadcast_to(path, (len(path), len(signs)))
    # Equal targets are common: a run's outcome is the same label at every horizon.
    labelling = distinct(signs[target] for target in fittable)[1]
    first, copy_of = distinct(np.column_stack([labelling, path.T[fittable]]))
    solved = fittable[first]

    on_device = rows._labelled(signs[solved], weights)
    objective = LogisticObjective(
        rows, *on_device, gram_stride=_gram_stride(rows, len(solved), solver)
    )
    l2s = torch.tensor(path[:, solved], dtype=torch.float32, device=rows.device)
    solutions, fits = _solve_path(objective, l2s, solver, tol, max_iter, progress), []
    for l2, (parameters, converged, n_iter) in zip(path, solutions, strict=True):
        fit = Fit.unfitted(len(signs), rows.width)
        coef, intercept = objective.in_row_units(parameters)
        fit.coef[fittable], fit.intercept[fittable] = coef[copy_of], intercept[copy_of]
        fit.l2[fittable] = l2[fittable]
        fit.converged[fittable] = converged.cpu().numpy()[copy_of]
        fit.n_iter[fittable] = n_iter.cpu().numpy()[copy_of]
        fits.append(fit)
    return Candidates(fits, objective.score_std)


def _solve_path(
    objective: LogisticObjective,
    l2s: Float[torch.Tensor, "path target"],
    solver: Solver,
    tol: float,
    max_iter: int,
    progress: bool,
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yield the parameters at each l2, whether they converged, and in how many iterations."""
    if solver == "ridge":
        for l2 in l2s:
            yield objective.discriminant(l2), torch.ones_like(l2), torch.zeros_like(l2)
        return
    with delayed_bar("Fitting", "passes", progress) as bar:

        def report(number: int, unfinished: int) -> None:
            bar.set_postfix_str(f"l2 {number} of {len(l2s)}, {unfinished} to go", refresh=False)
            bar.update()

        point = objective.start(l2s[0], float(l2s.min()))
        for number, l2 in enumerate(l2s, 1):
            objective.change_l2(point, l2)
            on_step = partial(report, number)
            converged, n_iter = minimize(
                objective, point, tol=tol, max_iter=max_iter, on_step=on_step
            )
            yield point.parameters, converged, n_iter


def _gram_stride(rows: Rows, targets: int, solver: Solver) -> int | None:
    """Every how many rows enter the covariance, or None if decomposing it would not pay.

    Real rows hold rare tokens, each with a direction of its own. A sample that misses those takes
    five times the iterations, so rows are left out only where there are very many.
    """
    width = rows.width
    # Below about ten targets, reading the rows takes longer than the arithmetic.
    iteration_flops = 4 * rows.count * width * max(targets, 10)
    if solver != "ridge" and width > ALWAYS_FULL_RANK and 10 * width**3 > 50 * iteration_flops:
        return None
    enough = max(GRAM_ROWS_A_FEATURE * width, 2 * iteration_flops // width**2)
    return max(rows.count // enough, 1)
