"""What a data set of runs looks like."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from latentprog.plots.style import (
    INK,
    footnote,
    heading,
    literal,
    named,
    new_figure,
    note,
    series,
    shared_legend,
)
from latentprog.recording import ActivationStore
from latentprog.trajectories import Timing, Trajectory, TrajectoryDataset

_MOST_BINS = 30


def dataset_statistics(
    runs: TrajectoryDataset | Mapping[str, TrajectoryDataset],
    stores: ActivationStore | Mapping[str, ActivationStore] | None = None,
    *,
    k_max: int | Sequence[int] = (15, 50),
    timing: Timing = "next_step",
) -> Figure:
    """Steps and tokens a run, and the share of steps at which each property holds.

    Args:
        runs: One data set, or several by name.
        stores: Where to find the length of runs that kept no token ids: the position of their last
            row. Several data sets need a store each, under the same names.
        k_max: Horizons to mark. Only runs to the right of a mark have rows at that `k_max`.
        timing: See `Trajectory.labels`.
    """
    datasets = {name: TrajectoryDataset(each) for name, each in named(runs).items()}
    if not all(datasets.values()):
        raise ValueError("A data set is empty: there are no runs to describe.")
    store_of = {} if stores is None else named(stores)
    if not store_of.keys() <= datasets.keys():
        raise ValueError("Give one store with one data set, or stores under the data sets' names.")
    figure, (by_steps, by_tokens, by_label) = new_figure(3, size=(4.0, 3.2))
    steps = {name: [run.n_steps for run in each] for name, each in datasets.items()}
    _histograms(by_steps, steps, "Run length", "steps")
    _mark_horizons(by_steps, np.atleast_1d(k_max).tolist())
    _draw_tokens(by_tokens, datasets, store_of)
    _draw_prevalence(by_label, datasets, timing)
    shared_legend(figure)
    return figure


def _histograms(axes: Axes, counts: Mapping[str, list[int]], title: str, unit: str) -> None:
    heading(axes, title)
    axes.set(xlabel=unit, ylabel="share of runs")
    most = max((max(values) for values in counts.values() if values), default=0)
    width = math.ceil((most + 1) / _MOST_BINS)  # whole, so that each bin holds as many integers
    edges = np.arange(0, most + width + 1, width) - 0.5
    for number, (name, values) in enumerate(counts.items()):
        if values:
            shares, color = np.histogram(values, edges)[0] / len(values), series(number)["color"]
            axes.stairs(shares, edges, color=color, linewidth=1.6, label=literal(name, 40))
            axes.stairs(shares, edges, color=color, fill=True, alpha=0.12)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def _mark_horizons(axes: Axes, horizons: list[int]) -> None:
    for k in horizons:
        if k < axes.dataLim.x1 - 0.5:
            axes.axvline(k + 0.5, color=INK, linestyle="--", linewidth=1)
            top = axes.get_xaxis_transform()
            text = f"k_max={k}"
            axes.annotate(
                text, (k + 0.5, 1), (3, 0), top, "offset points", va="top", rotation=90, fontsize=8
            )


def _draw_tokens(
    axes: Axes, datasets: Mapping[str, TrajectoryDataset], stores: Mapping[str, ActivationStore]
) -> None:
    counts, missing = {}, []
    for name, runs in datasets.items():
        counts[name] = [count for run in runs if (count := _tokens(run, stores.get(name)))]
        if lacking := len(runs) - len(counts[name]):
            owner = f"{name}: " if name else ""
            missing.append(f"{owner}{lacking:,} of {len(runs):,} runs have no token count")
    _histograms(axes, counts, "Context length", "tokens")
    if any(counts.values()):
        footnote(axes, missing, 44)
    else:
        axes.set(xticks=[], yticks=[])
        note(axes, "The runs kept no token ids. Pass the store that they were recorded in.")


def _tokens(run: Trajectory, store: ActivationStore | None) -> int:
    """The longest sequence of the run, or 0 if it is unknown."""
    if tokens := run.tokens:
        return max((s.kept + len(s.added) + len(s.generated) for s in tokens.steps), default=0)
    if store is not None and run.id in store:
        return int(store.positions(run.id).max(initial=-1)) + 1
    return 0


def _draw_prevalence(axes: Axes, datasets: Mapping[str, TrajectoryDataset], timing: Timing) -> None:
    binary = (n for runs in datasets.values() for n in runs.properties if n not in runs.quantities)
    names = list(dict.fromkeys(binary))
    thickness = 0.7 / len(datasets)
    for number, runs in enumerate(datasets.values()):
        shares = runs.summary(timing=timing).iloc[0].reindex(names).dropna()
        place = {name: row - 0.35 + (number + 0.5) * thickness for row, name in enumerate(names)}
        color = series(number)["color"]
        bars = axes.barh([place[name] for name in shares.index], shares, thickness, color=color)
        axes.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=8)
        # With no bar and no word, runs that hold no versions would look like 0%.
        for name in names:
            if name not in shares:
                axes.text(0.01, place[name], "unknown", color=color, va="center", fontsize=8)
    heading(axes, "Label is 1")
    axes.set_yticks(range(len(names)), [literal(name, 22) for name in names])
    axes.set(xlim=(0, 1.14), xticks=[0, 0.5, 1], xlabel="share of labelled steps")
    # With few properties, spare rows keep the bars thin.
    axes.set_ylim(max(len(names), 3) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False)
    if not names:
        note(axes, "The runs have no labels.")
