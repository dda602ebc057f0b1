"""What all probes share: knowing which rows they read, and taking those rows in any form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sklearn.utils.validation import check_is_fitted

from latentprog._bundles import Arrays
from latentprog._sites import Site
from latentprog.metrics.inputs import Values, as_numpy
from latentprog.probes.estimator import Estimator
from latentprog.probes.fits import Candidates, Fit, fit_from
from latentprog.probes.rows import VALIDATION_MEMORY_SHARE, ReadFrom, Rows


@dataclass(kw_only=True, eq=False, repr=False)
class Probe(Estimator):
    """The base of the probes of one layer. See `LinearProbe` for its arguments."""

    device: str | torch.device | None = None
    memory_gb: float | None = None
    model: str | None = None
    model_fingerprint: str | None = None
    layer: int | None = None
    site: Site | None = None
    property: str | None = None
    k: int | None = None

    # A fit's arrays, by the names that they have as attributes.
    _LEARNT: ClassVar = {
        "coef": "coef_",
        "intercept": "intercept_",
        "l2": "l2_",
        "converged": "converged_",
        "n_iter": "n_iter_",
        "validation_score": "validation_auc_",
        "score_std": "score_std_",
    }

    coef_: ClassVar[Float[np.ndarray, "target d"]]
    intercept_: ClassVar[Float[np.ndarray, " target"]]
    l2_: ClassVar[Float[np.ndarray, " target"]]
    converged_: ClassVar[Bool[np.ndarray, " target"]]
    n_iter_: ClassVar[Int[np.ndarray, " target"]]
    score_std_: ClassVar[Float[np.ndarray, " target"]]

    @classmethod
    def from_fit(cls, fit: Fit, fitted_on: ReadFrom = ReadFrom(), **settings: Any) -> Self:  # noqa: B008
        """Wrap a sweep's fit of one target. `settings` go to the constructor."""
        if not np.isnan(fit.l2[0]):
            settings["l2"] = float(fit.l2[0])
        return cls(**settings)._adopt(fit, True, fitted_on)

    def _penalties(self) -> Float[np.ndarray, " path"]:
        """The values of l2 to choose from, or an error if the settings are bad."""
        raise NotImplementedError

    def _candidates(
        self,
        rows: Rows,
        labels: np.ndarray,
        weights: Float[np.ndarray, " row"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        """A fit for each penalty. `l2` fixes each target's, or with NaN leaves it the first."""
        raise NotImplementedError

    def _path(self, l2: Float[np.ndarray, " target"] | None) -> Float[np.ndarray, "path #target"]:
        path = self._penalties()
        return path[:, None] if l2 is None else np.nan_to_num(l2, nan=path[0])[None]

    def _training_rows(self, x: Any, held_out: Any | None) -> tuple[Rows, Rows | None]:
        """The rows to fit on and those to validate on, which share the memory budget."""
        if len(self._penalties()) > 1 and held_out is None:
            raise ValueError("To choose between several l2, pass validation=(x, y) to fit.")
        share = 0 if held_out is None else VALIDATION_MEMORY_SHARE
        rows = self._rows(x, share=1 - share)
        self._stated().check(rows.read_from)
        if held_out is not None:
            held_out = self._rows(held_out, rows.width, share)
            self._stated().filled_by(rows.read_from).check(held_out.read_from)
        return rows, held_out

    def _scores(self, x: Any) -> Float[np.ndarray, "unit *target"]:
        scores = self._fit().logits(self._known_rows(x))
        return scores[0] if self._single_target else scores.T

    def _known_rows(self, x: Any) -> Rows:
        check_is_fitted(self)
        rows = self._rows(x, self.n_features_in_)
        self._read_from().check(rows.read_from)
        return rows

    def _rows(self, x: Values | Rows, width: int | None = None, share: float = 1) -> Rows:
        if not isinstance(x, Rows):
            memory_gb = None if self.memory_gb is None else share * self.memory_gb
            x = self._from_array(x if isinstance(x, torch.Tensor) else as_numpy(x), memory_gb)
        if width is not None and x.width != width:
            raise ValueError(f"The probe reads {width} features, but x has {x.width}.")
        return x

    def _from_array(self, x: np.ndarray | torch.Tensor, memory_gb: float | None) -> Rows:
        if x.ndim != 2 or not x.shape[1]:
            raise ValueError(f"x must have shape [row, d], not {tuple(x.shape)}.")
        return Rows.from_array(x, device=self.device, memory_gb=memory_gb)

    def _stated(self) -> ReadFrom:
        return ReadFrom(self.model, self.model_fingerprint, self.layer, self.site)

    def _read_from(self) -> ReadFrom:
        """The model, layer and site as stated, or else those of the rows that it was fitted on."""
        return self._stated().filled_by(getattr(self, "_fitted_on", ReadFrom()))

    def _fit(self) -> Fit:
        check_is_fitted(self)
        return fit_from({name: getattr(self, own) for name, own in self._LEARNT.items()})

    def _adopt(self, fit: Fit, single_target: bool, fitted_on: ReadFrom) -> Self:
        for name, own in self._LEARNT.items():
            setattr(self, own, getattr(fit, name))
        self._fitted_on, self._single_target = fitted_on, single_target
        self.n_features_in_: int = fit.coef.shape[1]
        return self

    def _learnt(self) -> tuple[dict[str, Any], Arrays]:
        header = {"single_target": self._single_target, "fitted_on": self._fitted_on}
        return header, vars(self._fit())

    def _restore(self, header: Mapping[str, Any], arrays: Arrays) -> Self:
        fitted_on = ReadFrom(*header.get("fitted_on", ()))
        if "site" not in header["settings"] and self.layer is not None:
            fitted_on = fitted_on._replace(site="residual")  # There was no other.
        return self._adopt(fit_from(arrays), header["single_target"], fitted_on)


def by_target(y: Values, count: int, unit: str = "row") -> Float[np.ndarray, "target unit"]:
    """A user's `y`, which is [unit] or [unit, target], with each target's values side by side."""
    y = as_numpy(y)
    if y.ndim not in (1, 2) or len(y) != count or not y.size:
        raise ValueError(
            f"x has {count} {unit}s and y has shape {y.shape}. "
            f"y must be [{unit}] or [{unit}, target], and neither may be empty."
        )
    return y.reshape(count, -1).T


def check_same_targets(labels: np.ndarray, held_out: np.ndarray) -> None:
    if len(labels) != len(held_out):
        raise ValueError(f"y has {len(labels)} targets, but validation has {len(held_out)}.")
