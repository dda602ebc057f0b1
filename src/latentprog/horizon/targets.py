"""What each probe predicts, on which steps, and the cells in which it is scored."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8, Shaped

from latentprog.horizon.timeline import Labels, Part, Timeline, numbered
from latentprog.probes.labels import to_signs

Analysis = Literal["current", "pooled", "matched", "same outcome"]
"""
- "current": the label now, on all rows.
- "pooled": the label k steps on, on the rows that have `k_max` steps after them.
- "matched": whether the label first changes k steps on, between rollouts at the same step.
- "same outcome": the matched probe, between rollouts that also end on the same label.

A quantity is at risk for as long as it keeps its present value, which matched rollouts then share.
"""


class Target(NamedTuple):
    property: str
    analysis: Analysis
    k: int

    def is_matched(self) -> bool:
        return self.analysis in ("matched", "same outcome")


def list_targets(properties: Iterable[str], k_max: int, matched: bool) -> list[Target]:
    """One entry for each probe that a layer needs."""
    analyses: list[Analysis] = ["pooled", "matched"] if matched else ["pooled"]
    targets = []
    for name in properties:
        targets.append(Target(name, "current", 0))
        targets += [Target(name, analysis, k) for analysis in analyses for k in range(k_max + 1)]
    return targets


def list_cells(targets: Sequence[Target], quantities: Collection[str]) -> list[tuple[Target, int]]:
    """Each way in which a probe is scored, with the place of that probe in `targets`."""
    cells = [(target, index) for index, target in enumerate(targets)]
    return cells + [
        (target._replace(analysis="same outcome"), index)
        for target, index in cells
        if target.analysis == "matched" and target.k > 0 and target.property not in quantities
    ]


def usual_initial_labels(timeline: Timeline, training: Part) -> dict[str, int]:
    """Each binary property's commoner value at e0."""
    runs = [timeline.runs[run] for run in training.runs]
    usual = {}
    for name in (name for name in timeline.labels if name not in timeline.quantities):
        initial = [run.initial_label(name) for run in runs if name in run.properties]
        usual[name] = int(initial.count(1) > initial.count(0))
    return usual


class Truth:
    """Each target's label at each step.

    A binary target has signs, with 0 for the steps that it leaves out. A quantity has its values,
    with NaN for those. Indexing gives [target, step], for targets of one sort.
    """

    def __init__(
        self,
        timeline: Timeline,
        labels: Labels,
        targets: Sequence[Target],
        at_risk: Mapping[str, int],
    ) -> None:
        k_max, columns = max(target.k for target in targets), dict[Target, np.ndarray]()
        self._present_strata = {}
        for name, now in labels.items():
            if name in timeline.quantities:
                columns.update(_values_of(name, timeline, now, k_max))
                self._present_strata[name] = numbered(timeline.stratum, np.nan_to_num(now))
            else:
                columns.update(_signs_of(name, timeline, now, k_max, at_risk[name]))
        self._timeline, self._targets = timeline, targets
        self._columns = [columns[target] for target in targets]
        self.is_real = np.array([target.property in timeline.quantities for target in targets])

    def __getitem__(self, targets: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n step"]:
        dtype = np.float32 if self.is_real[targets].any() else np.int8
        return np.stack([self._columns[target] for target in targets], dtype=dtype)

    def is_known(self, target: int) -> Bool[np.ndarray, " step"]:
        return known_in(self._columns[target])

    def labels(self, target: int) -> Shaped[np.ndarray, " step"]:
        """As `Cases` takes them."""
        return self._columns[target] if self.is_real[target] else self._columns[target] > 0

    def numbers(self, target: int, steps: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """The signs or values at some steps, and NaN where there is none."""
        column = self._columns[target][steps]
        return np.where(known_in(column), column, np.nan)

    def strata(self, target: int) -> Int[np.ndarray, " step"]:
        """The same for the steps that a matched target may pair."""
        name, _, k = self._targets[target]
        return self._present_strata[name] if self.is_real[target] and k else self._timeline.stratum


def known_in(labels: np.ndarray) -> np.ndarray:
    """Which of some signs, or of some values, are known."""
    return np.asarray(labels != 0 if labels.dtype == np.int8 else ~np.isnan(labels))


def _values_of(
    name: str, timeline: Timeline, now: Float[np.ndarray, " step"], k_max: int
) -> Iterator[tuple[Target, Float[np.ndarray, " step"]]]:
    yield Target(name, "current", 0), now
    is_unchanged = np.ones(len(now), bool)
    for k in range(k_max + 1):
        ahead = np.where(timeline.steps_left >= k, np.roll(now, -k), np.nan)
        yield Target(name, "pooled", k), np.where(timeline.steps_left >= k_max, ahead, np.nan)
        # Matched steps share the present value, so the probe need only learn the change.
        yield Target(name, "matched", k), np.where(is_unchanged, ahead - now, np.nan) if k else now
        is_unchanged &= ahead == now


def _signs_of(
    name: str, timeline: Timeline, labels: Float[np.ndarray, " step"], k_max: int, at_risk: int
) -> Iterator[tuple[Target, Int8[np.ndarray, " step"]]]:
    now = to_signs(labels)
    yield Target(name, "current", 0), now
    in_window = timeline.steps_left >= k_max
    is_unchanged = np.ones(len(now), bool)
    for k in range(k_max + 1):
        ahead = np.roll(now, -k) * (timeline.steps_left >= k)
        yield Target(name, "pooled", k), ahead * in_window
        yield Target(name, "matched", k), ahead * is_unchanged
        is_unchanged &= ahead == 2 * at_risk - 1
