"""What a sweep refuses before it starts, with the counts and what to change."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latentprog.horizon.settings import Settings
from latentprog.horizon.splits import Fold
from latentprog.horizon.timeline import Timeline
from latentprog.recording import ActivationStore
from latentprog.trajectories import PROPERTIES, TrajectoryDataset


def resolve_properties(settings: Settings, runs: TrajectoryDataset) -> Settings:
    """Fill in the default properties, and refuse names that no run has."""
    known = runs.properties
    if not known:
        raise ValueError(
            "No run has any labels. Add them with `label_runs`, `with_outcomes` or `with_labels`."
        )
    names = tuple(dict.fromkeys(settings.properties or known))
    if unknown := [n for n in (*names, *settings.at_risk) if n not in (*known, *PROPERTIES)]:
        raise ValueError(f"The runs have no property {unknown[0]!r}. They have: {known}.")
    return replace(settings, properties=names)


def resolve_layers(settings: Settings, store: ActivationStore) -> Settings:
    """Fill in the default layers, and refuse those that were not recorded."""
    if missing := [layer for layer in settings.layers if layer not in store.layers]:
        raise ValueError(f"{store.path} has layers {store.layers}, but not {missing}.")
    return replace(settings, layers=settings.layers or store.layers)


def check_window(timeline: Timeline, split: Sequence[Fold], k_max: int) -> None:
    """Refuse a `k_max` that leaves no rows to train, validate or test on."""
    has_rows = timeline.n_rows > 0
    if not has_rows.any():
        raise ValueError("The store has no rows for these runs.")
    in_window = has_rows & (timeline.steps_left >= k_max)
    left = {timeline.tasks[task] for task in np.unique(timeline.task[in_window])}
    if any(all(left.intersection(part) for part in fold) for fold in split):
        return
    counts = [len(left.intersection(part)) for part in split[0]]
    median = int(np.median(timeline.lengths))
    raise ValueError(
        f"k_max={k_max} leaves too few rows: {timeline.n_rows[in_window].sum():,} of "
        f"{timeline.n_rows.sum():,}, in {counts[0]} training, {counts[1]} validation and "
        f"{counts[2]} test tasks. A row needs k_max steps after it, and the median run has "
        f"{median} steps. Lower k_max (try {median // 2}), or add longer runs."
    )
