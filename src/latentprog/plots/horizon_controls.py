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
    FAINT,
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
_MUTED: dict[str, Any] = {"color": GREY, "marker": "s", "linewidth": 1.1, "band_alpha": 0.1}


def three_horizons(results: Results) -> Figure:
    """The pooled, matched and controlled horizon of each property, and what each control removed.

    Args:
        results: One result, or several by name, which get a column each.
    """
    figure, panels = grid(results, size=(4.8, 2.3))
    for axes, result, name, data_set in panels:
        horizon, k_max = result.horizon(name), result.settings.k_max
        heading(axes, name, steps_text(horizon, "controlled"), data_set)
        shared = f"persistence, {result.settings._matched_on()}"
        removed = {"matched": shared, "controlled": result._ending(name).beyond}
        before = None
        for place, (kind, color) in enumerate(_KINDS.items()):
            steps = getattr(horizon, kind)
            text = "undefined" if steps is None else steps_text(horizon, kind).split(" ", 2)[2]
            axes.barh(place, steps or 0, 0.62, color=color)
            if steps is not None and before is not None and before > steps:
                look: dict[str, Any] = {"facecolor": "white", "edgecolor": FAINT, "hatch": "////"}
                axes.barh(
                    place, before - steps, 0.62, steps, label="removed by the control", **look
                )
                _label(axes, removed[kind] or "too few pairs", steps, place, k_max)
            axes.annotate(
                text.removeprefix("= "),
                (0, place),
                (-6, 0),
                textcoords="offset points",
                ha="right",
                va="center",
                fontweight="bold",
                annotation_clip=False,
            )
            before = steps
        axes.set_yticks(range(len(_KINDS)), list(_KINDS))
        axes.tick_params(axis="y", length=0, pad=34 if horizon.controlled is not None else 72)
        axes.set(ylim=(len(_KINDS) - 0.5, -0.5), xlim=(0, max(k_max, 1)), xlabel="steps ahead")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.grid(False)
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
    heading(right, "Beyond the observer")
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


def _label(axes: Axes, text: str, x: float, y: float, k_max: int) -> None:
    """Write from `x` on, or up to the panel's edge where there is no room for that."""
    x, shift, side = (x, 4, "left") if x < 0.3 * k_max else (k_max, -4, "right")
    box = {"facecolor": "white", "linewidth": 0, "pad": 1}
    axes.annotate(
        literal(text),
        (x, y),
        (shift, 0),
        textcoords="offset points",
        ha=side,
        va="center",
        fontsize=8.5,
        bbox=box,
    )


def _around_zero(group: list[Axes], label: str, reference: str) -> None:
    """One scale for all the panels, wide enough that a small effect looks small."""
    for axes in group:
        axes.axhline(0, label=reference, **REFERENCE)
    low = min(-0.1, *(axes.dataLim.y0 for axes in group))
    high = max(0.1, *(axes.dataLim.y1 for axes in group))
    for axes in group:
        axes.set(ylim=(1.1 * low, 1.1 * high), ylabel=label)
