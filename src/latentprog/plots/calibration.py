"""The reliability diagram."""

from matplotlib.figure import Figure

from latentprog._results import cell_text
from latentprog.metrics.calibration import BINS
from latentprog.plots.horizon_panels import (
    Results,
    cells,
    finish,
    grid,
    hollow,
)
from latentprog.plots.style import REFERENCE, heading, note, series


def reliability(results: Results, k: int = 0) -> Figure:
    """How often the label is 1, for each tenth of the probe's probability.

    Bars give each bin's share of the test rows: a point over no bar rests on few rows.

    Args:
        results: One result, or several by name, which get a column each.
        k: The horizon of the pooled probe. At 0 it is the current-state probe, on all rows.
    """
    analysis = "pooled" if k else "current"
    figure, panels = grid(results, size=(4.2, 3.6))
    for axes, result, name, data_set in panels:
        if not 0 <= k <= result.settings.k_max:
            raise ValueError(f"k must be from 0 to k_max={result.settings.k_max}, not {k}.")
        cell = cells(result, name, analysis).iloc[k]
        table = result.reliability
        bins = table[(table["property"] == name) & (table["analysis"] == analysis)]
        bins = bins[bins["k"] == k]
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), ylabel="share with label 1")
        axes.set_xlabel("probe's probability" + f", {k=}" * bool(k))
        if bins.empty:
            heading(axes, name, data_set=data_set)
            note(axes, cell["reason"] or "the probe gives no probabilities")
            continue
        detail = f"ECE {cell_text(cell, 'ece')}, Brier {cell_text(cell, 'brier')}"
        heading(axes, name, detail, data_set)
        (line,) = axes.plot(bins["predicted"], bins["observed"], label="probe", **series(0))
        hollow(axes, line, cell["underpowered"])
        axes.plot([0, 1], [0, 1], label="calibrated", **REFERENCE)
        shares = bins["rows"] / bins["rows"].sum()
        bars = axes.bar((bins["bin"] + 0.5) / BINS, shares, 0.9 / BINS, color="#D4D4D4")
        bars[0].set_label("share of test rows")
    return finish(figure)
