"""What a sweep fits: one of our probes, or any scikit-learn classifier."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import joblib
import numpy as np
import psutil
from jaxtyping import Float, Int, Shaped
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from latentprog.probes.attention import AttentionProbe
from latentprog.probes.fits import Candidates, Fit
from latentprog.probes.labels import Signs, distinct, has_both_classes
from latentprog.probes.linear import LinearProbe
from latentprog.probes.mean_difference import MeanDifferenceProbe
from latentprog.probes.probe import Probe
from latentprog.probes.ridge import RidgeProbe
from latentprog.probes.rows import Rows

# Targets go in batches whose labels take about this many bytes, but that still fill a product.
BATCH_BYTES = 2**28
MIN_BATCH = 136
MIN_PROBABILITY = 1e-15

Targets = Int[np.ndarray, " target"]


class Learner(ABC):
    """Fits many targets on shared rows.

    Attributes:
        probe: The unfitted estimator.
        is_storable: Whether `Fit.numbers()` is enough to score rows with.
        gives_logits: Whether the scores stand for probabilities.
    """

    probe: Any
    is_storable: bool
    gives_logits: bool

    @abstractmethod
    def candidates(
        self,
        rows: Rows,
        signs: Signs,
        weights: Float[np.ndarray, " row"],
        l2: Float[np.ndarray, " target"] | None,
    ) -> Candidates:
        """The fits for validation to choose from, or only one if `l2` fixes the choice."""

    @abstractmethod
    def batches(self, signs: Signs, n_rows: int) -> list[Targets]:
        """The places among `signs` of the targets to fit together, each in rising order."""

    def digest(self) -> str:
        """Changes with the probe's settings, and with the code of a user's functions in it."""
        return str(joblib.hash(_identity(self.probe)))


class OwnLearner(Learner):
    """Our own probes, which fit a batch of targets in each pass over the rows."""

    probe: Probe
    is_storable = gives_logits = True

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        probe._penalties()  # refuses bad settings

    def candidates(
        self,
        rows: Rows,
        signs: Signs,
        weights: Float[np.ndarray, " row"],
        l2: Float[np.ndarray, " target"] | None,
    ) -> Candidates:
        return self.probe._candidates(rows, signs, weights, l2)

    def batches(self, signs: Signs, n_rows: int) -> list[Targets]:
        return even_batches(len(signs), n_rows * signs.itemsize)


@dataclass
class EstimatorFit(Fit):
    """A fitted classifier for each target, or None. `coef` is empty, and `intercept` 0 or NaN."""

    estimators: Shaped[np.ndarray, " target"]

    def logits(self, rows: Rows) -> Float[np.ndarray, "target row"]:
        if not rows.count:
            return np.empty((len(self.estimators), 0), np.float32)
        x = rows._to_numpy(np.ones(rows.count, bool))
        unique = {id(each): each for each in self.estimators if each is not None}
        scores = {key: _scores(estimator, x) for key, estimator in unique.items()}
        unknown = np.full(rows.count, np.nan)
        return np.array([scores.get(id(each), unknown) for each in self.estimators], np.float32)

    def numbers(self) -> Fit:
        return Fit(*(getattr(self, field.name) for field in fields(Fit)))


class EstimatorLearner(Learner):
    """A classifier with scikit-learn's methods, cloned for each target and given whole arrays."""

    is_storable = False

    def __init__(self, probe: Any, seed: int) -> None:
        if inspect.isclass(probe) or not hasattr(probe, "fit"):
            raise TypeError(
                "probe must be an unfitted classifier, such as lp.MeanDifferenceProbe() or a "
                f"scikit-learn pipeline, not {probe!r}."
            )
        if isinstance(probe, RidgeProbe):
            raise TypeError(
                "A sweep gives every quantity a ridge probe by itself. Leave out probe=."
            )
        self.gives_logits = hasattr(probe, "predict_proba")
        if not (self.gives_logits or hasattr(probe, "decision_function")):
            raise TypeError(
                f"The probe {type(probe).__name__} gives no scores: an AUC needs a classifier with "
                "`predict_proba` or `decision_function`."
            )
        self.probe = clone(probe, safe=False)
        # Unseeded, a probe that is fitted again would not be the one that was tested.
        for name, value in getattr(self.probe, "get_params", dict)().items():
            if name.split("__")[-1] == "random_state" and value is None:
                self.probe.set_params(**{name: seed})

    def candidates(
        self,
        rows: Rows,
        signs: Signs,
        weights: Float[np.ndarray, " row"],
        l2: Float[np.ndarray, " target"] | None,
    ) -> Candidates:
        _check_memory(rows)
        empty = Fit.unfitted(len(signs), 0)
        fit = EstimatorFit(**vars(empty), estimators=np.full(len(signs), None))
        first, copy_of = distinct(signs)
        for number in np.flatnonzero(has_both_classes(signs[first])):
            labels, copies = signs[first[number]], np.flatnonzero(copy_of == number)
            x, y = rows._to_numpy(labels != 0), (labels[labels != 0] > 0).astype(np.int64)
            estimator, fit.converged[copies] = self._fitted(x, y)
            for target in copies:  # NumPy would take a pipeline for a sequence
                fit.estimators[target], fit.intercept[target] = estimator, 0
        return Candidates([fit])

    def batches(self, signs: Signs, n_rows: int) -> list[Targets]:
        # One fitted classifier at a time, since some keep all their training rows.
        first, copy_of = distinct(signs)
        return [np.flatnonzero(copy_of == number) for number in range(len(first))]

    def _fitted(self, x: np.ndarray, y: np.ndarray) -> tuple[Any, bool]:
        """A fitted clone, and whether it converged."""
        estimator = clone(self.probe, safe=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            estimator.fit(x, y)
        others = [each for each in caught if not issubclass(each.category, ConvergenceWarning)]
        for each in others:
            warnings.warn(each.message, stacklevel=1)
        return estimator, len(others) == len(caught)


def learner_for(probe: Any, seed: int) -> Learner:
    # A user's subclass may have its own `fit`, so it counts as any other classifier.
    if type(probe) in (LinearProbe, MeanDifferenceProbe, AttentionProbe):
        return OwnLearner(clone(probe))
    return EstimatorLearner(probe, seed)


def even_batches(targets: int, bytes_a_target: int) -> list[Targets]:
    most = max(BATCH_BYTES // max(bytes_a_target, 1), MIN_BATCH)
    return np.array_split(np.arange(targets), -(-targets // most))


def _scores(estimator: Any, x: Float[np.ndarray, "row d"]) -> Float[np.ndarray, " row"]:
    if hasattr(estimator, "predict_proba"):
        both = np.asarray(estimator.predict_proba(x), float).clip(MIN_PROBABILITY)
        scores = np.log(both[:, 1] / both[:, 0]) if both.shape == (len(x), 2) else both[:0]
    else:
        scores = np.asarray(estimator.decision_function(x), float)
    if scores.shape != (len(x),) or not np.isfinite(scores).all():
        raise ValueError(
            f"The probe {type(estimator).__name__} must give finite scores, as [row, 2] from "
            "`predict_proba` or else as [row] from `decision_function`."
        )
    return scores


def _check_memory(rows: Rows) -> None:
    needed, most = 4 * rows.count * rows.width, psutil.virtual_memory().total / 2
    if needed > most:
        raise MemoryError(
            f"A scikit-learn probe takes its {rows.count:,} training rows as one array of "
            f"{needed / 1e9:.0f} GB, which is over half of this machine's memory. Record with a "
            "larger stride, or use the default probe or lp.MeanDifferenceProbe(), which stream."
        )


def _identity(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """What decides an estimator's behaviour, in a form that hashes alike in every process."""
    if any(value is outer for outer in within):
        return None
    inner = partial(_identity, within=(*within, value))
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, inner(value.co_consts)]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType) and not _is_library(value):
        used = inspect.getclosurevars(value)
        return inner([value.__code__, value.__defaults__, used.nonlocals, used.globals])
    if isinstance(value, Mapping):
        return {key: inner(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [inner(each) for each in value]
    if isinstance(value, FunctionType | type):
        return f"{value.__module__}.{value.__qualname__}"
    if not hasattr(value, "fit"):
        return value
    kinds = [kind for kind in type(value).__mro__ if not _is_library(kind)]
    code = [m.__code__ for kind in kinds for m in vars(kind).values() if inspect.isfunction(m)]
    settings = value.get_params(deep=False) if hasattr(value, "get_params") else vars(value)
    return inner([type(value), settings, code])


def _is_library(value: FunctionType | type) -> bool:
    """A library's code is known by its name. A user's own may change under the same one."""
    return value.__module__.split(".")[0] in ("builtins", "latentprog", "numpy", "scipy", "sklearn")
