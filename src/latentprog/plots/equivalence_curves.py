"""An equivalence study's metrics by relative depth."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from latentprog.plots.style import (
    GREY,
    INK,
    line_with_band,
    literal,
    new_figure,
    note,
    series,
    shared_legend,
)

if TYPE_CHECKING:
    from latentprog.equivalence import EquivalenceResult

PANELS = ("clsa", "rsa", "cka", "top1", "two_way", "recall")
# Other ways to read a model's activations, drawn in that model's colour.
_CURVES: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {
    ("model", "raw"): ("raw activations", {"linestyle": "--"}),
    ("model", "centred"): ("centred by language", {"linestyle": "-."}),
    ("model", "shuffled groups"): ("probe on shuffled groups", {"linestyle": ":"}),
    ("random model", ""): ("untrained model", {"linestyle": "-", "marker": "x", "markersize": 3}),
}
_LAYER_0: dict[str, Any] = {"marker": "D", "linestyle": "", "clip_on": False, "markersize": 5}


def plot_curves(
    results: Sequence["EquivalenceResult"], hold_out: str, language: str | None
) -> Figure:
    """A colour for each result. Each curve is at the readout that its validation chose."""
    figure, panels = _panels(results[0], hold_out, language)
    key: dict[str, Line2D] = {}
    for metric, axes in panels.items():
        for number, result in enumerate(results):
            rows, color = _rows(result, metric, hold_out, language), series(number)["color"]
            main_method = result._main_methods[metric]
            main = _chosen_curve(rows, "model", main_method)
            _draw_main(axes, main, label=literal(result.info.model), **series(number))
            _name_readout(axes, main[main["chosen"]], color, number)
            for (features, method), (label, style) in _CURVES.items():
                curve = _chosen_curve(rows, features, method or main_method)
                if len(curve) and (features, method) != ("model", main_method):
                    axes.plot(curve["depth"], curve["value"], color=color, linewidth=1, **style)
                    key[label] = Line2D([], [], color=GREY, linewidth=1, **style)
            if (best := _best(rows, "layer 0")) is not None:
                axes.plot([0], [best], color=color, zorder=3, **_LAYER_0)
                key["layer 0"] = Line2D([], [], color=GREY, **_LAYER_0)
            if (best := _best(rows, "tf-idf")) is not None:
                key["TF-IDF"] = axes.axhline(best, color=INK, linewidth=1.2)
            if main["null_high"].notna().any():
                (key["permutation null, 95%"],) = axes.plot(
                    main["depth"], main["null_high"], color=GREY, linewidth=3, alpha=0.4
                )
    shared_legend(figure, key)
    return figure


def plot_readouts(result: "EquivalenceResult", hold_out: str, language: str | None) -> Figure:
    """A colour for each readout, with the main method alone."""
    figure, panels = _panels(result, hold_out, language)
    for metric, axes in panels.items():
        rows = _rows(result, metric, hold_out, language)
        main = rows[
            (rows["features"] == "model") & (rows["method"] == result._main_methods[metric])
        ]
        for number, (readout, curve) in enumerate(main.groupby("readout", sort=False)):
            _draw_main(axes, curve, label=literal(readout), **series(number))
    shared_legend(figure)
    return figure


def _panels(
    result: "EquivalenceResult", hold_out: str, language: str | None
) -> tuple[Figure, dict[str, Axes]]:
    scopes = {"raw": "all tasks", "cpca": "cPCA, unseen tasks"}
    if result.info.held_out_languages:
        tasks = "unseen" if hold_out == "task+language" else "seen"
        scopes["probe"] = f"probe, {tasks} tasks in unseen {literal(result.held_out(language))}"
    methods = result._main_methods
    metrics = [metric for metric in PANELS if methods[metric] in scopes]
    figure, panels = new_figure(len(metrics), size=(3.9, 2.9))
    for metric, axes in zip(metrics, panels, strict=True):
        axes.set_title(f"{result._metric_names[metric]}\n{scopes[methods[metric]]}", fontsize=10)
        axes.set(xlim=(-0.03, 1.03), xlabel="relative depth")
        axes.set_ymargin(0.12)  # room for a readout's name above the highest point
    return figure, dict(zip(metrics, panels, strict=True))


def _rows(
    result: "EquivalenceResult", metric: str, hold_out: str, language: str | None
) -> pd.DataFrame:
    rows = result.select(result.to_frame(), metric, hold_out, language)
    split = "all" if result._main_methods[metric] == "raw" else "test"
    return rows[rows["split"] == split].sort_values("depth", kind="stable")


def _chosen_curve(rows: pd.DataFrame, features: str, method: str) -> pd.DataFrame:
    own = rows[(rows["features"] == features) & (rows["method"] == method)]
    return own[own["readout"].isin(own["readout"][own["chosen"]])]


def _best(rows: pd.DataFrame, features: str) -> float | None:
    """The best score among a baseline's methods, each at its chosen readout."""
    values = rows["value"][rows["chosen"] & (rows["features"] == features)].dropna()
    return float(values.max()) if len(values) else None


def _name_readout(axes: Axes, chosen: pd.DataFrame, color: str, number: int) -> None:
    """Write the readout at its marker: above it for every other model, so that two fit."""
    for depth, value, readout in chosen[["depth", "value", "readout"]].itertuples(index=False):
        axes.annotate(
            literal(readout),
            (depth, value),
            (6, -12 if number % 2 else 6),
            textcoords="offset points",
            color=color,
            fontsize=8,
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
        )


def _draw_main(axes: Axes, curve: pd.DataFrame, **style: Any) -> None:
    """A curve in its interval, with a marker on the layer that validation chose."""
    if curve.empty:
        note(axes, "Too few tasks to choose a layer.")
        return
    marked = curve["chosen"].tolist() if len(curve) > 1 else [True]
    columns = (curve[name] for name in ("depth", "value", "low", "high"))
    line_with_band(axes, *columns, band_alpha=0.12, markevery=marked, markersize=7, **style)
