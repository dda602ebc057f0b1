"""AUC along the layers, and along the steps ahead."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentprog.plots.horizon_panels import (
    BY_LAYER,
    OTHERS,
    Panel,
    Results,
    auc_limits,
    baselines_of,
    cells,
    curve,
    explain,
    finish,
    gaps,
    grid,
    properties_of,
    split_by_interval,
    steps_text,
    strongest_first,
    x_axis,
)
from latentprog.plots.style import (
    GREY,
    PALETTE,
    REFERENCE,
    heading,
    is_alone,
    literal,
    named,
    new_figure,
    series,
)

if TYPE_CHECKING:
    from latentprog.horizon import HorizonResult

_, _VERMILION, _GREEN, _PINK, _ORANGE, _SKY, _ = PALETTE
# Baselines that test the same confound share a colour.
_BASELINE_STYLES: dict[str, dict[str, Any]] = {
    "token shuffle": {"color": GREY, "linestyle": "--"},
    "run shuffle": {"color": GREY, "linestyle": "-."},
    "persistence": {"color": _VERMILION, "linestyle": "--"},
    "current state": {"color": _VERMILION, "linestyle": "-"},
    "position": {"color": _ORANGE, "linestyle": (0, (5, 1, 1, 1, 1, 1))},
    "prompt only (first row)": {"color": _GREEN, "linestyle": "-."},
    "prompt only (text)": {"color": _GREEN, "linestyle": (0, (1, 1))},
    "last output": {"color": _PINK, "linestyle": (0, (7, 2))},
}
_OWN_COLOURS = ("#000000", "#8C510A", "#762A83")
_OTHERS: dict[str, Any] = {"color": "#C4C4C4", "linewidth": 0.8, "label": OTHERS}
_SAME_OUTCOME: dict[str, Any] = {
    "color": _SKY,
    "marker": "^",
    "linewidth": 1.1,
    "band_alpha": 0.1,
    "label": "probe, same outcome",
}
_NAMED_BY_DEFAULT = 2


def horizon_overview(result: "HorizonResult") -> Figure:
    """A row for each property: AUC by layer, pooled by k and, if it was measured, matched by k."""
    if not result.settings.k_max:
        return auc_by_layer(result)
    analyses = ["pooled", "matched"] if result.settings.matched else ["pooled"]
    names, columns = result.settings.properties, 1 + len(analyses)
    figure, made = new_figure(len(names) * columns, columns, size=(4.0, 2.9))
    for row, name in enumerate(names):
        first, *others = made[row * columns : (row + 1) * columns]
        _draw_layers(first, {"": result}, name)
        for axes, analysis in zip(others, analyses, strict=True):
            _draw_ahead(Panel(axes, result, name), analysis, None)
    # The matched column has its own scale, as its wide intervals would flatten the others.
    matched = made[2::3] if result.settings.matched else []
    return _finish(figure, [axes for axes in made if axes not in matched], matched)


def auc_by_layer(results: Results) -> Figure:
    """The test AUC of the current-state probe at each layer, above the strongest baseline.

    Args:
        results: One result, or several by name, which share each panel.
    """
    by_name = named(results)
    names = properties_of(by_name)
    figure, made = new_figure(len(names))
    for axes, name in zip(made, names, strict=True):
        _draw_layers(axes, by_name, name)
    return _finish(figure, made)


def auc_by_horizon(
    results: Results, *, baselines: Sequence[str] | None = None, layers: bool = False
) -> Figure:
    """Pooled AUC at each k. Labels that persist and easy tasks raise it: see `matched_auc`.

    Args:
        results: One result, or several by name, which get a column each.
        baselines: Those to colour and name. The default is the two strongest after k=0, the
            strongest at k=0, and your own.
        layers: Whether to add a line for each layer.
    """
    return _ahead(results, "pooled", baselines, layers)


def matched_auc(
    results: Results, *, baselines: Sequence[str] | None = None, layers: bool = False
) -> Figure:
    """AUC at each k between rollouts of one task at one step. Arguments: see `auc_by_horizon`."""
    return _ahead(results, "matched", baselines, layers)


def _ahead(
    results: Results, analysis: str, baselines: Sequence[str] | None, layers: bool
) -> Figure:
    baselines = [baselines] if isinstance(baselines, str) else baselines
    figure, panels = grid(results)
    fitted = baselines_of(panel.result for panel in panels)
    if unknown := [name for name in baselines or () if name not in (*_BASELINE_STYLES, *fitted)]:
        raise ValueError(f"There is no baseline {unknown[0]!r}. There are: {fitted}.")
    every_layer = sorted({layer for panel in panels for layer in panel.result.settings.layers})
    # One hue, which neither the probe nor a baseline has.
    shades = colormaps["Purples"](np.linspace(1, 0.4, len(every_layer))[::-1])
    for panel in panels:
        _draw_ahead(panel, analysis, baselines)
        if layers:
            table = cells(panel.result, panel.name, analysis, BY_LAYER)
            for layer in table["layer"].unique():
                rows, color = table[table["layer"] == layer], shades[every_layer.index(layer)]
                _thin_line(panel.axes, rows, color=color, linewidth=1, label=f"layer {layer}")
    return _finish(figure, [panel.axes for panel in panels])


def _draw_layers(axes: Axes, results: Mapping[str, "HorizonResult"], name: str) -> None:
    missing, chosen, layers, is_empty = [], [], set(), True
    for number, (data_set, result) in enumerate(results.items()):
        if name not in result.settings.properties:
            continue
        rows, style = cells(result, name, "current", BY_LAYER), series(number)
        curve(axes, rows, "layer", label=literal(data_set or "probe", 40), zorder=3, **style)
        layers |= set(rows["layer"])
        missing += gaps(rows, "layer", data_set)
        if rows["auc"].notna().any():
            is_empty = False
            chosen.append(f"layer {result._layer_text(name)}")
        _draw_level(Panel(axes, result, name, data_set), style["color"])
    heading(axes, name, "now" + f"; validation chose {', '.join(chosen)}" * bool(chosen))
    x_axis(axes, "layer", sorted(layers))
    explain(axes, missing, is_empty)


def _draw_level(panel: Panel, color: str) -> None:
    """The strongest baseline, which has one score for all layers."""
    axes, result, _, data_set = panel
    baselines = cells(result, panel.name, "current", None)
    for name in strongest_first(baselines)[:1]:
        row = baselines[baselines["predictor"] == name].iloc[0]
        style = {"color": color, "linestyle": "--"} if data_set else _style(result, name)
        label = f"{literal(data_set, 40)}: strongest baseline" if data_set else literal(name, 40)
        axes.axhline(row["auc"], linewidth=1.4, label=label, **style)
        axes.update_datalim([(0, row["auc"])], updatex=False)
        if not data_set and pd.notna(row["auc_low"]):
            axes.axhspan(row["auc_low"], row["auc_high"], color=style["color"], alpha=0.1, lw=0)


def _draw_ahead(panel: Panel, analysis: str, highlighted: Sequence[str] | None) -> None:
    axes, result, name, data_set = panel
    rows = cells(result, name, analysis)
    heading(axes, name, _horizon_text(result, name, analysis), data_set)
    x_axis(axes, "steps ahead, k", range(result.settings.k_max + 1))
    if rows.empty:
        explain(axes, ["The sweep ran with matched=False."], is_empty=True)
        return
    curve(axes, rows, "k", label="probe", zorder=3, **series(0))
    alike = cells(result, name, "same outcome")
    if analysis == "matched" and alike["auc"].notna().any():
        curve(axes, alike, "k", **_SAME_OUTCOME)
    _draw_baselines(panel, cells(result, name, analysis, None), highlighted)
    explain(axes, gaps(rows, "k"), is_empty=not rows["auc"].count())


def _draw_baselines(panel: Panel, table: pd.DataFrame, highlighted: Sequence[str] | None) -> None:
    ranked = strongest_first(table)
    if highlighted is None:
        # By design, most matched baselines are at chance exactly. Naming one would say nothing.
        varied = set(table["predictor"][(table["auc"] - 0.5).abs() > 1e-6])
        ahead = [name for name in ranked if name in varied][:_NAMED_BY_DEFAULT]
        now = strongest_first(table[table["k"] == 0])[:1]
        highlighted = [*ahead, *now, *panel.result.settings.own_baselines]
    for name in ranked:
        style = {"linewidth": 1.4, "label": literal(name, 40)} | _style(panel.result, name)
        rows = table[table["predictor"] == name]
        _thin_line(panel.axes, rows, **style if name in highlighted else _OTHERS | {"zorder": 1.2})


def _thin_line(axes: Axes, rows: pd.DataFrame, **style: Any) -> None:
    joined, loose = split_by_interval(rows)
    axes.plot(rows["k"], joined, **style)
    ticks = loose.fillna(joined.where(is_alone(joined)))
    if ticks.notna().any():
        style |= {"linestyle": "none", "marker": "_", "markeredgewidth": 1.4, "label": None}
        axes.plot(rows["k"], ticks, markersize=min(12, 150 / len(rows)), **style)


def _horizon_text(result: "HorizonResult", name: str, analysis: str) -> str:
    horizon, is_matched = result.horizon(name), analysis == "matched"
    text = steps_text(horizon, analysis)
    if getattr(horizon, analysis) is not None:
        text += f", at layer {result._layer_text(name, is_matched)}"
    return f"{steps_text(horizon, 'controlled')}\n{text}" if is_matched else text


def _style(result: "HorizonResult", name: str) -> dict[str, Any]:
    if name in _BASELINE_STYLES:
        return _BASELINE_STYLES[name]
    number = list(result.settings.own_baselines).index(name)
    return {"color": _OWN_COLOURS[number % len(_OWN_COLOURS)], "linestyle": (0, (2 + number, 1.5))}


def _finish(figure: Figure, *on_one_scale: list[Axes]) -> Figure:
    for group in on_one_scale:
        for axes in group:
            axes.axhline(0.5, label="chance", **REFERENCE)
            if (place := axes.get_subplotspec()) and place.is_first_col():
                axes.set_ylabel("test AUC")
        for axes in group:
            axes.set_ylim(auc_limits(min(each.dataLim.y0 for each in group) - 0.02))
    return finish(figure, list(_BASELINE_STYLES))
