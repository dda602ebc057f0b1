"""The table that describes a data set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentprog.trajectories.properties import Timing
from latentprog.trajectories.trajectory import Trajectory


def summarise(
    groups: Mapping[Any, Sequence[Trajectory]], properties: Sequence[str], timing: Timing
) -> pd.DataFrame:
    """One row a group. See `TrajectoryDataset.summary`."""
    rows = [_counts(runs) | _prevalence(runs, properties, timing) for runs in groups.values()]
    return pd.DataFrame(rows, index=list(groups))


def _counts(runs: Sequence[Trajectory]) -> dict[str, float]:
    steps = np.array([run.n_steps for run in runs], dtype=int)
    edits = np.array([run.n_edits for run in runs if run.n_edits is not None], dtype=int)
    return {
        "runs": len(runs),
        "tasks": len({run.task_id for run in runs} - {None}),
        "steps": int(steps.sum()),
        "median_steps": float(np.median(steps)) if runs else np.nan,
        "runs_50_steps": int((steps >= 50).sum()),
        "edits": int(edits.sum()) if edits.size else np.nan,
        "runs_2_edits": int((edits >= 2).sum()) if edits.size else np.nan,
        "median_edits": float(np.median(edits)) if edits.size else np.nan,
    }


def _prevalence(
    runs: Sequence[Trajectory], properties: Sequence[str], timing: Timing
) -> dict[str, float]:
    steps = sum(run.n_steps for run in runs)
    columns = {}
    for name in properties:
        known, total = 0, 0.0
        for run in runs:
            if name in run.properties:
                labels = run.labels(name, timing)
                known += int(np.count_nonzero(~np.isnan(labels)))
                total += float(np.nansum(labels))
        columns[name] = total / known if known else np.nan
        columns[f"{name}_known"] = known / steps if steps else np.nan
    if "resolved" in properties:
        columns["runs_resolved"] = sum(
            "resolved" in run.properties and run.initial_label("resolved") == 1 for run in runs
        )
    return columns
