"""What is left of a horizon under each control, of an outcome within tasks, and of a difference."""

from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from latentprog.plots.horizon_panels import (
    Results,
    auc_limits,
    cells,
    curve,
    explain,
    finish,
    gaps,
    grid,
    steps_text,
    x_axis,
)
from latentprog.plots.style import (
    GREY,
    PALETTE,
    REFERENCE,
    footnote,
    heading,
    literal,
    new_figure,
    note,
    series,
)

if TYPE_CHECKING:
    from latentprog.horizon import ByStep, Comparison

_KINDS = {"pooled": "#BBBBBB", "matched": PALETTE[5], "controlled": PALETTE[0]}
_REMOVED: dict[str, Any] = {"facecolor": "white", "edgecolor": "#BBBBBB", "hatch": "////"}
_MUTED: dict[str, Any] = {"color": GREY, "marker": "s", "linewidth": 1.1, "band_alpha": 0.1}


def three_horizons(results: Results) -> Figure:
    """The pooled, matched and controlled horizon of each property, and what each control removed.

    Args:
        results: One result, or several by name, which get a column each.
    """
    figure, panels = grid(results, size=(4.9, 2.6))
    for axes, result, name, data_set in panels:
        horizon, beyond = result.horizon(name), result._ending(name).beyond
        heading(axes, name, steps_text(horizon, "controlled"), data_set)
        axes.set(ylim=(len(_KINDS) - 0.5, -0.4), xlim=(0, max(result.settings.k_max, 1)))
        axes.set(xlabel="steps ahead", yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.grid(False)
        if name in result.source.outcomes:
            note(axes, horizon.explained_by)
            continue
        removed = {
            "matched": f"removes persistence, position, {result.settings._matched_on()}",
            "controlled": f"removes {beyond}" * bool(beyond),
        }
        before = 0
        for place, (kind, color) in enumerate(_KINDS.items()):
            if (steps := getattr(horizon, kind)) is None:
                continue
            axes.barh(place, steps, 0.42, color=color)
            if before > steps:
                (bar,) = axes.barh(place, before - steps, 0.42, steps, **_REMOVED)
                bar.set_label("removed by the controls")
            axes.text(0, place - 0.26, literal(f" {removed.get(kind, '')}"), fontsize=8.5)
            before = steps
        labels = [steps_text(horizon, kind).replace(" horizon", "") for kind in _KINDS]
        axes.set_yticks(range(len(_KINDS)), labels)
        axes.tick_params(axis="y", length=0)
        footnote(axes, [horizon.reason] if horizon.reason else [])
    return finish(figure)


def gain_by_horizon(results: Results) -> Figure:
    """What the probe adds to the observer's matched AUC at each k, and what its news adds.

    Args:
        results: One result, or several by name, which get a column each.
    """
    figure, panels = grid(results)
    for axes, result, name, data_set in panels:
        horizon, rows = result.horizon(name), cells(result, name, "controlled")
        heading(axes, name, steps_text(horizon, "controlled"), data_set)
        x_axis(axes, "steps ahead, k", range(result.settings.k_max + 1))
        if rows.empty:
            note(axes, horizon.explained_by)
            continue
        # At k=0 the question is another one, and only an outcome has no later k.
        shown = rows if name in result.source.outcomes or len(rows) == 1 else rows[rows["k"] > 0]
        curve(axes, shown, "k", "gain", label="the probe's score", zorder=3, **series(0))
        curve(axes, cells(result, name, "news"), "k", "gain", label="its news", **series(1))
        explain(axes, gaps(shown, "k", y="gain"), is_empty=not shown["gain"].count())
    _around_zero([panel.axes for panel in panels], "gain in AUC over the observer", "no gain")
    return finish(figure)


def auc_by_step(outcome: "ByStep") -> Figure:
    """How well an outcome is read at each step, within tasks and over all pairs, and the gain.

    Args:
        outcome: From `result.by_step(name)`.
    """
    table = outcome.to_frame()
    # Past the last step with an interval, a few long runs would only draw noise.
    rows = table.loc[: table[["auc_low", "all_pairs_low"]].last_valid_index()]
    figure, (left, right) = new_figure(2, size=(4.6, 3.2))
    curve(left, rows, "step", label="probe, within a task", zorder=3, **series(0))
    curve(
        left,
        rows.assign(underpowered=False),
        "step",
        "all_pairs",
        label="probe, all pairs",
        **_MUTED,
    )
    left.plot(
        rows["step"],
        rows["observer"].where(rows["auc_low"].notna()),
        "--",
        color=PALETTE[1],
        label="observer, within a task",
    )
    left.axhline(0.5, label="chance", **REFERENCE)
    left.set(ylim=auc_limits(left.dataLim.y0 - 0.02), ylabel="test AUC")
    curve(right, rows, "step", "gain", **series(0))
    tasks = rows["tasks"]
    heading(
        left,
        outcome.name,
        f"{tasks.iloc[0]} tasks have pairs at first, and {tasks.iloc[-1]} at last",
    )
    heading(right, "Beyond the observer", "within a task")
    _around_zero([right], "gain in AUC", "")
    for axes in (left, right):
        x_axis(axes, "step", list(rows["step"]))
    footnote(left, outcome.cautions)
    return finish(figure)


def auc_difference(comparison: "Comparison") -> Figure:
    """One sweep's scores less another's: now, and matched at each k.

    Args:
        comparison: From `result.compare(other)`.
    """
    table = comparison.to_frame()
    properties = table.groupby("property", sort=False)
    figure, made = new_figure(len(properties))
    lines = {
        ("matched", "auc"): series(0) | {"label": "matched AUC"},
        ("controlled", "gain"): series(1) | {"label": "gain over the observer"},
        ("current", "auc"): _MUTED | {"label": "AUC now, over all pairs"},
    }
    for axes, (name, own) in zip(made, properties, strict=True):
        heading(axes, str(name))
        x_axis(axes, "steps ahead, k", range(table["k"].max() + 1))
        for (analysis, statistic), style in lines.items():
            rows = own[(own["analysis"] == analysis) & (own["statistic"] == statistic)]
            if len(rows):
                curve(axes, rows, "k", "difference", **style)
    _around_zero(made, "the first less the second", "no difference")
    return finish(figure)


def _around_zero(group: list[Axes], label: str, reference: str) -> None:
    """One scale for all the panels, wide enough that a small effect looks small."""
    for axes in group:
        axes.axhline(0, label=reference, **REFERENCE)
    low = min(-0.1, *(axes.dataLim.y0 for axes in group))
    high = max(0.1, *(axes.dataLim.y1 for axes in group))
    for axes in group:
        axes.set_ylim(1.1 * low, 1.1 * high)
        if len(group) == 1 or ((place := axes.get_subplotspec()) and place.is_first_col()):
            axes.set_ylabel(label)
