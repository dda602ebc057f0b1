"""The linear probe."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from latentprog._files import StoredFormat
from latentprog.metrics.inputs import Values
from latentprog.probes.classifier import Classifier
from latentprog.probes.fits import Candidates, l2_path
from latentprog.probes.labels import Signs
from latentprog.probes.rows import Rows
from latentprog.probes.solver import MAX_ITER, TOL, Solver, check_solver, logistic_path


@dataclass(eq=False, repr=False)
class LinearProbe(Classifier):
    """Logistic regression for one or many binary targets, solved to convergence.

    Each target minimises mean log-loss + `l2`/2 · ‖w‖², on features standardised over its own
    training rows. The intercept is free. All targets share each pass over the rows, so fitting
    hundreds together costs little more than the matrix products.

    Args:
        l2: The penalty, or several to choose from by validation AUC, for each target.
        solver: "ridge" screens in one pass, with ridge regression scaled to logits.
        tol: A fit stops when it estimates its objective to be this close to the optimum.
        max_iter: The most passes over the rows for each `l2`.
        device: Where to compute. The default is a GPU if there is one.
        memory_gb: The budget for copies of `x` on that device; the rest is streamed.
        model: The name of the model whose rows the probe reads.
        model_fingerprint: Identifies that model's weights.
        layer: The layer that it reads.
        site: Where in that layer it reads: "residual", "attention" or "mlp".
        property: The property that it predicts.
        k: How many steps ahead it predicts.

    Attributes:
        coef_: [target, d], in the units of `x`.
        intercept_: [target].
        l2_: [target], the penalty used.
        converged_: [target].
        n_iter_: [target].
        validation_auc_: [target], NaN without validation rows of both classes.
        score_std_: [target], the standard deviation of the logit on training rows.
    """

    _format = StoredFormat("latentprog.probe", 1)

    l2: float | Sequence[float] = 1e-3
    _: KW_ONLY
    solver: Solver = "logistic"
    tol: float = TOL
    max_iter: int = MAX_ITER

    def fit(
        self,
        x: Values | Rows,
        y: Values,
        sample_weight: Values | None = None,
        *,
        validation: tuple[Values | Rows, Values] | None = None,
        progress: bool = True,
    ) -> Self:
        """Fit one probe for each column of `y`.

        Args:
            x: [row, d]: an array, a memory map, a tensor, or `Rows.from_store(...)`.
            y: [row] or [row, target], of 0 and 1. NaN leaves a row out of that target.
            sample_weight: [row].
            validation: Held-out `(x, y)`, which a choice between several `l2` needs.
            progress: Count the passes over the rows if the fit takes long.
        """
        return self._fit_classes(x, y, sample_weight, validation, progress)

    def _penalties(self) -> Float[np.ndarray, " path"]:
        check_solver(self.solver)
        return l2_path(self.l2)

    def _candidates(
        self,
        rows: Rows,
        labels: Signs,
        weights: Float[np.ndarray, " row"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        return logistic_path(
            rows,
            labels,
            self._path(l2),
            weights=weights,
            solver=self.solver,
            tol=self.tol,
            max_iter=self.max_iter,
            progress=progress,
        )
