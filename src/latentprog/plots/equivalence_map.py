"""Programs of test tasks in two dimensions, before and after the contrastive probe."""

from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import KernelPCA
from sklearn.manifold import TSNE

from latentprog._umap import umap_points
from latentprog.plots.style import GREY, MARKERS, literal, new_figure, shared_legend

if TYPE_CHECKING:
    from latentprog.equivalence import EquivalenceResult, Labels

MapMethod = Literal["tsne", "pca", "umap"]
NEIGHBOURS = 15


def plot_map(
    result: "EquivalenceResult",
    labels: "Labels",
    method: MapMethod,
    hold_out: str,
    language: str | None,
) -> Figure:
    """A colour for each task, a marker for each language, and filled for a first algorithm."""
    if method not in get_args(MapMethod):
        raise ValueError(f"method must be one of {get_args(MapMethod)}; got {method!r}.")
    colors = colormaps["tab10"]
    markers = [MARKERS[number % len(MARKERS)] for number in range(len(labels.language_names))]
    chosen = result.headline("recall", hold_out, language)
    figure, panels = new_figure(2, size=(5, 4.6))
    for axes, view in zip(panels, ("raw", "probe"), strict=True):
        points = _flatten(result.probe_array(f"{view}_cosines", hold_out, language), method)
        for number, marker in enumerate(markers):
            rows = labels.languages == number
            edges = colors(labels.tasks[rows])
            faces = np.where(labels.algorithms[rows, None] == 0, edges, 0)
            x, y = points[rows].T
            axes.scatter(x, y, s=30, marker=marker, facecolors=faces, edgecolors=edges)
        title = f"{view}: layer {chosen.layer}, {literal(chosen.readout)} ({method})"
        axes.set(title=title, xticks=[], yticks=[])

    key = {
        literal(task, 24): Line2D([], [], color=colors(number), linewidth=6)
        for number, task in enumerate(labels.task_names)
    }
    for name, marker in zip(labels.language_names, markers, strict=True):
        key[literal(name)] = Line2D([], [], color=GREY, marker=marker, linestyle="")
    for name, face in (("first algorithm", GREY), ("other algorithm", "none")):
        key[name] = Line2D([], [], color=GREY, marker="o", markerfacecolor=face, linestyle="")
    shared_legend(figure, key)
    return figure


def _flatten(
    cosines: Float[np.ndarray, "row row"], method: MapMethod
) -> Float[np.ndarray, "row 2"]:
    if method == "pca":
        return np.asarray(KernelPCA(2, kernel="precomputed").fit_transform(cosines))
    distances = np.sqrt(np.maximum(2 - 2 * cosines, 0))
    neighbours = min(NEIGHBOURS, len(cosines) - 1)
    if method == "umap":
        return umap_points(distances, neighbours, seed=0, metric="precomputed")
    mapper = TSNE(perplexity=neighbours, metric="precomputed", init="random", random_state=0)
    return np.asarray(mapper.fit_transform(distances))
