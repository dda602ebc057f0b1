"""What the horizon figures share: a panel for each property, and cells of the table as marks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from latentprog._arguments import check_type
from latentprog._results import Result
from latentprog.metrics.bootstrap import UNDERPOWERED_TASKS
from latentprog.plots.style import (
    GREY,
    footnote,
    line_with_band,
    literal,
    named,
    new_figure,
    note,
    shared_legend,
)

if TYPE_CHECKING:
    from latentprog.horizon import Horizon, HorizonResult

Results: TypeAlias = "HorizonResult | Mapping[str, HorizonResult]"
PROBE, BY_LAYER = "probe", "probe by layer"
OTHERS = "other baselines"
_HOLLOW = "_nolegend_underpowered"


class Panel(NamedTuple):
    axes: Axes
    result: "HorizonResult"
    name: str
    data_set: str = ""


def properties_of(results: Mapping[str, "HorizonResult"]) -> list[str]:
    for result in results.values():
        kind = Result if hasattr(result, "horizon") else ()
        check_type("results", result, kind, "a HorizonResult, or a dict of them by name")
    return list(dict.fromkeys(n for result in results.values() for n in result.settings.properties))


def grid(given: Results, size: tuple[float, float] = (4.2, 3.0)) -> tuple[Figure, list[Panel]]:
    """A panel for each property, in a column for each data set if there are several."""
    results = named(given)
    places = [(name, data_set) for name in properties_of(results) for data_set in results]
    columns = len(results) if len(results) > 1 else None
    figure, made = new_figure(len(places), columns, size=size)
    panels = []
    for axes, (name, data_set) in zip(made, places, strict=True):
        if name in results[data_set].settings.properties:
            panels.append(Panel(axes, results[data_set], name, data_set))
        else:
            axes.set_axis_off()
    return figure, panels


def cells(
    result: "HorizonResult", name: str, analysis: str, predictor: str | None = PROBE
) -> pd.DataFrame:
    """The table's rows for one predictor, or with None for all the baselines."""
    table = result.scores[result.scores["property"] == name]
    wanted = list(result.baselines) if predictor is None else [predictor]
    return table[(table["analysis"] == analysis) & table["predictor"].isin(wanted)]


def baselines_of(results: Iterable["HorizonResult"]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.baselines))


def steps_text(horizon: "Horizon", kind: str) -> str:
    """One of the three horizons, such as "matched horizon ≥ 2"."""
    steps, is_bound = getattr(horizon, kind), getattr(horizon, f"{kind}_is_lower_bound")
    return f"{kind} horizon " + ("undefined" if steps is None else f"{'=≥'[is_bound]} {steps}")


def strongest_first(baselines: pd.DataFrame) -> list[str]:
    """The baselines that have a score, by their mean AUC after k=0 if they reach that far."""
    known = baselines.dropna(subset="auc")
    ahead = known[known["k"] > 0]
    means = (known if ahead.empty else ahead).groupby("predictor", sort=False)["auc"].mean()
    return list(means.sort_values(ascending=False, kind="stable").index)


def curve(axes: Axes, rows: pd.DataFrame, x: str, y: str = "auc", **style: Any) -> None:
    """A statistic along a column, in its interval."""
    size = 5 if len(rows) <= 21 else 3.5
    joined, loose = split_by_interval(rows, y)
    line = line_with_band(
        axes, rows[x], joined, rows[f"{y}_low"], rows[f"{y}_high"], markersize=size, **style
    )
    hollow(axes, line, rows["underpowered"])
    if loose.notna().any():
        look: dict[str, Any] = {key: style[key] for key in ("color", "marker")}
        (dots,) = axes.plot(rows[x], loose, linestyle="none", markersize=size, zorder=3, **look)
        hollow(axes, dots, rows["underpowered"])


def split_by_interval(
    rows: pd.DataFrame, y: str = "auc"
) -> tuple["pd.Series[float]", "pd.Series[float]"]:
    """The values to join in a line, and those on so few tasks that a line would only draw noise."""
    has_interval = rows[f"{y}_low"].notna()
    return rows[y].where(has_interval), rows[y].mask(has_interval)


def hollow(axes: Axes, line: Line2D, is_underpowered: ArrayLike) -> None:
    """Draw the underpowered among a line's points hollow."""
    x, y = np.transpose(line.get_xydata())
    chosen = np.asarray(is_underpowered, bool) & ~np.isnan(x + y)
    if chosen.any():
        axes.plot(
            x[chosen],
            y[chosen],
            linestyle="none",
            color=line.get_color(),
            marker=line.get_marker(),
            markersize=line.get_markersize(),
            markerfacecolor="white",
            zorder=line.get_zorder() + 0.1,
            label=_HOLLOW,
        )


def gaps(rows: pd.DataFrame, x: str, owner: str = "", y: str = "auc") -> list[str]:
    """A sentence for each reason why points or intervals are missing."""
    missing = rows[rows[f"{y}_low"].isna()]
    return [
        f"{owner}{', ' if owner else ''}{x} = {_ranges(list(group[x]), list(rows[x]))}: {reason}"
        for reason, group in missing.groupby("reason", sort=False)
    ]


def x_axis(axes: Axes, label: str, values: Sequence[int]) -> None:
    margin = 0.04 * (values[-1] - values[0]) or 1
    axes.set(xlabel=label, xlim=(values[0] - margin, values[-1] + margin))
    if len(values) <= 8:
        axes.set_xticks(values)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))


def explain(axes: Axes, missing: list[str], is_empty: bool) -> None:
    if is_empty:
        note(axes, "; ".join(missing))
    else:
        footnote(axes, missing)


def auc_limits(low: float) -> tuple[float, float]:
    """Limits that always show chance and 1, so that no small effect looks large."""
    return max(min(low, 0.42), -0.02), 1.02


def finish(figure: Figure, baselines: Sequence[str] = ()) -> Figure:
    """Add the legend, which explains hollow points if there are any."""
    key = Line2D([], [], linestyle="none", marker="o", color=GREY, markerfacecolor="white")
    is_used = any(line.get_label() == _HOLLOW for axes in figure.axes for line in axes.lines)
    label = f"underpowered (< {UNDERPOWERED_TASKS} tasks)"
    shared_legend(
        figure,
        {label: key} if is_used else None,
        last=[*(literal(name, 40) for name in baselines), OTHERS, "chance"],
    )
    return figure


def _ranges(chosen: list[int], among: list[int]) -> str:
    stretches = [list(run) for is_in, run in groupby(among, chosen.__contains__) if is_in]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in stretches)
