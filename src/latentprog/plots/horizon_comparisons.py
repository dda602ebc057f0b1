"""A probe beside its rivals: the baselines, or another data set's own probe."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentprog._results import cell_text
from latentprog.plots.horizon_panels import (
    PROBE,
    Results,
    auc_limits,
    baselines_of,
    cells,
    finish,
    hollow,
    properties_of,
)
from latentprog.plots.style import (
    FAINT,
    GREY,
    REFERENCE,
    footnote,
    heading,
    literal,
    named,
    new_figure,
    note,
    series,
)

if TYPE_CHECKING:
    from latentprog.horizon import Transfer


def best_layer_auc(results: Results) -> Figure:
    """The current-state probe's test AUC, at the layer that validation chose, over each baseline's.

    Args:
        results: One result, or several by name, which share each panel.
    """
    by_name = named(results)
    names = properties_of(by_name)
    scored = {
        predictor
        for result in by_name.values()
        for predictor in result.scores.query("analysis == 'current'")["predictor"]
    }
    predictors = [PROBE, *(name for name in baselines_of(by_name.values()) if name in scored)]
    height = 1.1 + len(predictors) * (0.14 + 0.1 * len(by_name))
    figure, made = new_figure(len(names), size=(4.6, height))
    for axes, name in zip(made, names, strict=True):
        details, missing, is_scored = [], [], np.zeros(len(predictors), bool)
        for number, (data_set, result) in enumerate(by_name.items()):
            if name not in result.settings.properties:
                continue
            rows = pd.concat([cells(result, name, "current", each) for each in (PROBE, None)])
            places = np.array([predictors.index(each) for each in rows["predictor"]])
            is_scored[places] |= rows["auc"].notna().to_numpy()
            style = series(number) | {"label": literal(data_set, 40)}
            _dots(axes, rows, "auc", places + _dodge(number, len(by_name)), **style)
            probe, owner = rows.iloc[0], f"{data_set}: " if data_set else ""
            if pd.notna(probe["auc"]):
                text = f"{owner}{cell_text(probe, 'auc')} at layer {result._layer_text(name)}"
                details.append(literal(text, 48))
            if pd.isna(probe["auc_low"]):
                missing.append(owner + probe["reason"])
        heading(axes, name, "\n".join(details))
        _rows_axis(axes, predictors)
        axes.axhspan(-0.5, 0.5, color=FAINT, alpha=0.5, linewidth=0, zorder=0)
        if not is_scored.any():
            note(axes, "; ".join(missing))
            continue
        footnote(axes, missing, 44)
        for place in np.flatnonzero(~is_scored).tolist():
            _row_text(axes, place, "not available")
    return _finish(figure)


def transfer_auc(transfers: "Transfer | Mapping[str, Transfer]") -> Figure:
    """The AUC of transferred probes, beside that of the other data set's own on the same rows.

    Args:
        transfers: One transfer, or several by name, which get a panel each.
    """
    by_name = named(transfers)
    most = max(len(transfer.scores) for transfer in by_name.values())
    figure, made = new_figure(len(by_name), 1, size=(7.6, 1.1 + 0.5 * most))
    for axes, (data_set, transfer) in zip(made, by_name.items(), strict=True):
        rows = transfer.scores
        places = np.arange(len(rows))
        _dots(axes, rows, "own", places + _dodge(0, 2), color=GREY, marker="s", label="own probe")
        moved = series(0) | {"label": "transferred probe"}
        _dots(axes, rows, "transferred", places + _dodge(1, 2), **moved)
        heading(axes, data_set or "Transfer without retraining")
        _rows_axis(axes, list(rows["property"]))
        for place, (_, row) in enumerate(rows.iterrows()):
            if pd.isna(row["transferred"]):
                _row_text(axes, place, row["reason"])
                continue
            text = f"drop {cell_text(row, 'drop', '+z.2f')}\n{row['tasks']} tasks"
            beside = axes.get_yaxis_transform()
            axes.text(1.02, place, text, transform=beside, va="center", fontsize=9)
    return _finish(figure)


def _dots(axes: Axes, rows: pd.DataFrame, column: str, y: np.ndarray, **style: Any) -> None:
    (line,) = axes.plot(rows[column], y, linestyle="none", markersize=5.5, zorder=3, **style)
    axes.hlines(y, rows[f"{column}_low"], rows[f"{column}_high"], color=style["color"], lw=1.6)
    hollow(axes, line, rows["underpowered"])


def _dodge(number: int, count: int) -> float:
    return 0.7 * ((number + 0.5) / count - 0.5)


def _rows_axis(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), [literal(label, 26) for label in labels])
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel="test AUC")
    axes.tick_params(axis="y", length=0)
    axes.axvline(0.5, label="chance", **REFERENCE)


def _row_text(axes: Axes, place: float, text: str) -> None:
    axes.text(
        0.99,
        place,
        literal(text),
        transform=axes.get_yaxis_transform(),
        ha="right",
        va="center",
        color=GREY,
        fontsize=8.5,
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
    )


def _finish(figure: Figure) -> Figure:
    lowest = min(axes.dataLim.x0 for axes in figure.axes)
    for axes in figure.axes:
        axes.set_xlim(auc_limits(lowest - 0.03))
    return finish(figure)
