"""What each probe predicts, on which steps, and the cells in which it is scored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int8

from latentprog.horizon.timeline import Labels, Part, Timeline
from latentprog.probes.labels import to_signs

Analysis = Literal["current", "pooled", "matched", "same outcome"]
"""
- "current": the label now, on all rows.
- "pooled": the label k steps on, on the rows that have `k_max` steps after them.
- "matched": whether the label first changes k steps on, between rollouts at the same step.
- "same outcome": the matched probe, between rollouts that also end on the same label.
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


def list_cells(targets: Sequence[Target]) -> list[tuple[Target, int]]:
    """Each way in which a probe is scored, with the place of that probe in `targets`."""
    cells = [(target, index) for index, target in enumerate(targets)]
    return cells + [
        (target._replace(analysis="same outcome"), index)
        for target, index in cells
        if target.analysis == "matched" and target.k > 0
    ]


def usual_initial_labels(timeline: Timeline, training: Part) -> dict[str, int]:
    """Each property's commoner value at e0."""
    runs = [timeline.runs[run] for run in training.runs]
    usual = {}
    for name in timeline.labels:
        initial = [run.initial_label(name) for run in runs if name in run.properties]
        usual[name] = int(initial.count(1) > initial.count(0))
    return usual


def target_signs(
    timeline: Timeline,
    labels: Labels,
    targets: Sequence[Target],
    at_risk: Mapping[str, int],
) -> Int8[np.ndarray, "target step"]:
    """Each target's label at each step, with 0 for the steps that it leaves out."""
    k_max = max(target.k for target in targets)
    signs = {
        target: column
        for name in labels
        for target, column in _signs_of(name, timeline, labels, k_max, at_risk[name])
    }
    return np.stack([signs[target] for target in targets])


def _signs_of(
    name: str, timeline: Timeline, labels: Labels, k_max: int, at_risk: int
) -> Iterator[tuple[Target, Int8[np.ndarray, " step"]]]:
    now = to_signs(labels[name])
    yield Target(name, "current", 0), now
    in_window = timeline.steps_left >= k_max
    is_unchanged = np.ones(len(now), bool)
    for k in range(k_max + 1):
        ahead = np.roll(now, -k) * (timeline.steps_left >= k)
        yield Target(name, "pooled", k), ahead * in_window
        yield Target(name, "matched", k), ahead * is_unchanged
        is_unchanged &= ahead == 2 * at_risk - 1
