"""A run's path through the residual stream."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from latentprog.plots.style import GREY, INK, PALETTE, heading, literal, new_figure, shared_legend

if TYPE_CHECKING:
    from latentprog.horizon import LatentTrajectory

_NOT_LABELS = ["first_step", "last_step", "x", "y"]


def latent_path(trajectory: "LatentTrajectory", name: str | None = None) -> Figure:
    """One point for each program version, joined in order. It is an illustration, not evidence.

    Args:
        trajectory: From `latent_trajectory`.
        name: A property. The versions that have it get a ring.
    """
    points, method = trajectory.points, trajectory.method.upper()
    if name is not None and name not in (names := tuple(points.columns.drop(_NOT_LABELS))):
        raise KeyError(f"Run {trajectory.run_id!r} has no property {name!r}. It has: {names}.")
    figure, (axes,) = new_figure(size=(6.4, 4.2))
    places = points[["x", "y"]].to_numpy()
    arrow = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 7, "shrinkB": 7, "linewidth": 0.9}
    for start, end in pairwise(map(tuple, places)):
        axes.annotate("", end, start, arrowprops=arrow, zorder=1)
    dots = axes.scatter(
        points["x"],
        points["y"],
        c=points["first_step"],
        cmap="cividis_r",
        s=70,
        edgecolors=INK,
        linewidths=0.6,
    )
    outline: dict[str, Any] = {"linestyle": "none", "markerfacecolor": "none", "color": INK}
    axes.plot(*places[0], marker="s", markersize=14, label="first version", **outline)
    axes.plot(*places[-1], marker="*", markersize=24, label="last version", **outline)
    if name is not None:
        ring: dict[str, Any] = outline | {"color": PALETTE[1], "markeredgewidth": 1.8}
        having = places[points[name] == 1]
        axes.plot(*having.T, marker="o", markersize=13, label=literal(name, 40), **ring)
    bar = figure.colorbar(dots, label="first step", ticks=MaxNLocator(integer=True), aspect=30)
    bar.outline.set_visible(False)
    heading(axes, trajectory.run_id, f"mean row of each program version, layer {trajectory.layer}")
    axes.set(xlabel=f"{method} 1", ylabel=f"{method} 2", xticks=[], yticks=[])
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.1)
    shared_legend(figure)
    return figure
