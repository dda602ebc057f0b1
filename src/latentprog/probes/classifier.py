"""What the probes of binary targets share."""

from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float, Shaped
from scipy.special import expit
from sklearn.base import ClassifierMixin

from latentprog.metrics.inputs import Values, check_binary, checked_weights
from latentprog.metrics.ranking import auc
from latentprog.probes.labels import has_both_classes, report_unfittable, to_signs
from latentprog.probes.probe import Probe, by_target, check_same_targets
from latentprog.probes.rows import Rows


class Classifier(ClassifierMixin, Probe):
    """A probe of binary targets. A unit is a row, or for an `AttentionProbe` a step."""

    validation_auc_: ClassVar[Float[np.ndarray, " target"]]
    classes_: ClassVar = np.array([0, 1])
    _unit: ClassVar = "row"

    def decision_function(self, x: Values | Rows) -> Float[np.ndarray, "unit *target"]:
        """The logits: [unit] if `y` was [unit], else [unit, target]."""
        return self._scores(x)

    def predict_proba(self, x: Values | Rows) -> Float[np.ndarray, "unit column"]:
        """As in scikit-learn: P(0) and P(1) if `y` was [unit], else each target's P(1)."""
        logits = self.decision_function(x).astype(float)
        return np.asarray(expit(np.stack([-logits, logits], 1) if self._single_target else logits))

    def predict(self, x: Values | Rows) -> Shaped[np.ndarray, "unit *target"]:
        """The likelier class, 0 or 1."""
        return (self.decision_function(x) > 0).astype(np.int64)

    def _fit_classes(
        self,
        x: Values | Rows,
        y: Values,
        sample_weight: Values | None,
        validation: tuple[Values | Rows, Values] | None,
        progress: bool,
    ) -> Self:
        rows, held_out = self._training_rows(x, validation and validation[0])
        signs = to_signs(self._labels(y, rows))
        weights = None if sample_weight is None else checked_weights(sample_weight, signs.shape[1])
        report_unfittable(has_both_classes(signs, weights), "only one class", "both 0 and 1")
        if validation and held_out:
            check_same_targets(signs, truth := self._labels(validation[1], held_out))
        candidates = self._candidates(rows, signs, weights, progress=progress)
        if held_out:
            for fit in candidates.fits:
                fit.validation_score[:] = auc(truth.T, fit.logits(held_out).T)
        return self._adopt(candidates.best(), np.ndim(y) == 1, rows.read_from)

    def _labels(self, y: Values, rows: Rows) -> Float[np.ndarray, "target unit"]:
        labels = by_target(y, self._count(rows), self._unit)
        check_binary(labels)
        return labels

    def _count(self, rows: Rows) -> int:
        return rows.count
