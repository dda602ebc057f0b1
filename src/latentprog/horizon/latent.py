"""A run's path through the residual stream, one point for each stretch between edits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.decomposition import PCA

from latentprog._arguments import check_type
from latentprog._results import Result, Summary
from latentprog._umap import umap_points
from latentprog.recording import ActivationStore
from latentprog.recording.store import check_store
from latentprog.trajectories import Trajectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_UMAP_POINTS = 4


@dataclass(frozen=True, repr=False, eq=False)
class LatentTrajectory(Result):
    """An illustration, not evidence.

    Attributes:
        means: The mean row while each program version was on disk.
        points: For each of those, its `first_step`, `last_step`, `x`, `y` and labels.
    """

    _file_name = "latent_trajectory.safetensors"

    run_id: str
    layer: int
    method: str
    means: Float[np.ndarray, "point d"]
    points: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """A copy of `points`."""
        return self.points.copy()

    def plot(self) -> "Figure":
        """The path, with each point's labels."""
        from latentprog.plots import latent_path

        return latent_path(self)

    def _summary(self) -> Summary:
        lead = f"Run {self.run_id!r} at layer {self.layer}: {self.method.upper()} of each version"
        return Summary([lead], self.points.round(2))

    def __repr__(self) -> str:
        return f"LatentTrajectory({self.run_id!r}, layer={self.layer}, points={len(self.points)})"


def latent_trajectory(
    store: ActivationStore,
    run: Trajectory,
    layer: int,
    *,
    method: Literal["pca", "umap"] = "pca",
    seed: int = 0,
) -> LatentTrajectory:
    """Mean-pool a run's rows between edits, and project the means to two dimensions."""
    if method not in ("pca", "umap"):
        raise ValueError(f"method must be 'pca' or 'umap', not {method!r}.")
    check_store(store)
    check_type("run", run, Trajectory, "one Trajectory, such as `runs[0]`")
    store.check_matches([run])
    rows, steps = store.rows(run.id, layer).double().numpy(), store.steps(run.id)
    starts = np.unique(np.searchsorted(run.edit_steps, steps), return_index=True)[1]
    needed = MIN_UMAP_POINTS if method == "umap" else 2
    if len(starts) < needed:
        raise ValueError(
            f"Run {run.id!r} has rows for {len(starts)} program versions, and {method} needs "
            f"{needed}. Choose a run with more edits."
        )
    ends = np.append(starts[1:], len(steps))
    counts = store.counts(run.id)[:, None]
    means = np.add.reduceat(rows * counts, starts) / np.add.reduceat(counts, starts)
    if method == "umap":
        x, y = umap_points(means, min(15, len(means) - 1), seed, init="pca").T
    else:
        x, y = PCA(2, random_state=seed).fit_transform(means).T
    points = {"first_step": steps[starts], "last_step": steps[ends - 1], "x": x, "y": y}
    labels = {name: run.labels(name)[steps[starts]] for name in run.properties}
    return LatentTrajectory(run.id, layer, method, means, pd.DataFrame(labels | points))
