import dataclasses

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from latentprog import plots
from latentprog.horizon import BASELINES
from tests.horizon.planted import planted_study
from tests.plots.samples import AWKWARD, draw, line, rows_of, swept, words

COMPARING = [
    plots.best_layer_auc,
    plots.auc_by_layer,
    plots.auc_by_horizon,
    plots.matched_auc,
    plots.reliability,
    plots.three_horizons,
    plots.gain_by_horizon,
]
NEED_MATCHING = [plots.matched_auc, plots.three_horizons, plots.gain_by_horizon]


def points(lines):
    return {tuple(xy) for each in lines for xy in each.get_xydata() if not np.isnan(xy).any()}


def pairs(rows, x, y="auc"):
    return set(map(tuple, rows[[x, y]].dropna().to_numpy(float)))


def band(axes):
    return {tuple(xy) for path in axes.collections[0].get_paths() for xy in path.vertices}


@pytest.mark.parametrize(
    ("plot", "analysis", "predictor", "x"),
    [
        (plots.auc_by_layer, "current", "probe by layer", "layer"),
        (plots.auc_by_horizon, "pooled", "probe", "k"),
        (plots.matched_auc, "matched", "probe", "k"),
    ],
)
def test_curves_draw_the_table(plot, analysis, predictor, x):
    panels = plot(swept()).axes
    for axes, name in zip(panels, swept().settings.properties, strict=True):
        rows = rows_of(swept(), name, analysis, predictor)
        probe = line(axes, "probe")
        marks = [each for each in axes.lines if each.get_color() == probe.get_color()]
        hollow = [each for each in marks if each.get_markerfacecolor() == "white"]
        assert points(marks) == pairs(rows, x)
        assert points([probe]) == pairs(rows.dropna(subset="auc_low"), x)
        assert points(hollow) == pairs(rows[rows["underpowered"]], x)
        assert band(axes) == pairs(rows, x, "auc_low") | pairs(rows, x, "auc_high")
        assert line(axes, "chance").get_ydata()[0] == 0.5
        low, high = axes.get_ylim()
        assert all(low < y < high for _, y in points(marks) | band(axes) | {(0, 0.5), (0, 1)})
        for reason in rows["reason"][rows["auc_low"].isna()]:
            assert reason in words(axes)


def test_the_sample_has_each_kind_of_cell():
    rows = rows_of(swept(), AWKWARD, "matched")
    assert rows["auc"].isna().any() and (rows["auc"].notna() & rows["auc_low"].isna()).any()
    assert set(rows["underpowered"]) == {False, True}


def test_every_baseline_is_drawn_and_the_strongest_are_named():
    axes = plots.auc_by_horizon(swept()).axes[0]
    rows = {name: rows_of(swept(), "solved", "pooled", name) for name in BASELINES}
    assert all(pairs(each, "k") <= points(axes.lines) for each in rows.values())
    means = {name: each.query("k > 0")["auc"].fillna(0).mean() for name, each in rows.items()}
    named = {each.get_label() for each in axes.lines} & set(BASELINES)
    now = max(rows, key=lambda name: rows[name].query("k == 0")["auc"].sum())
    assert named == {now, *sorted(means, key=means.get)[-2:]}


def test_chosen_baselines_and_layers():
    axes = plots.auc_by_horizon(swept(), baselines=["token shuffle"], layers=True).axes[0]
    shuffle = rows_of(swept(), "solved", "pooled", "token shuffle")
    first = rows_of(swept(), "solved", "pooled", "probe by layer").query("layer == 1")
    assert points([line(axes, "token shuffle")]) == pairs(shuffle, "k")
    assert points([line(axes, "layer 1")]) == pairs(first, "k")
    with pytest.raises(ValueError, match="no baseline 'luck'"):
        plots.auc_by_horizon(swept(), baselines=["luck"])


def test_matched_panels_give_the_horizon_and_the_same_outcome_pairs():
    axes = plots.matched_auc(swept()).axes[0]
    horizon, alike = swept().horizon("solved"), rows_of(swept(), "solved", "same outcome")
    sign = "≥" if horizon.matched_is_lower_bound else "="
    assert f"matched horizon {sign} {horizon.matched}, at layer 2" in words(axes)
    assert points([line(axes, "probe, same outcome")]) == pairs(alike.dropna(subset="auc_low"), "k")


def test_three_horizons_draws_each_and_what_its_control_removed():
    axes, horizon = plots.three_horizons(swept()).axes[0], swept().horizon("solved")
    bars = [
        (bar.get_x(), bar.get_x() + bar.get_width(), bool(bar.get_hatch())) for bar in axes.patches
    ]
    kept = [end for _, end, is_removed in bars if not is_removed]
    assert kept == [horizon.pooled, horizon.matched, horizon.controlled]
    assert (horizon.matched, horizon.pooled, True) in bars
    assert "persistence, position, task, writer and step" in words(axes)


def test_gains_draw_the_table():
    axes = plots.gain_by_horizon(swept()).axes[0]
    for label, analysis in (("the probe's score", "controlled"), ("its news", "news")):
        rows = rows_of(swept(), "solved", analysis).query("k > 0").dropna(subset="gain_low")
        assert points([line(axes, label)]) == pairs(rows, "k", "gain") != set()


def test_best_layer_puts_each_score_on_its_own_row():
    axes = plots.best_layer_auc(swept()).axes[0]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    table = [rows_of(swept(), "solved", "current", name).iloc[0] for name in labels]
    assert_array_equal(axes.lines[0].get_xydata(), [(r["auc"], y) for y, r in enumerate(table)])
    bars = [list(bar[:, 0]) for bar in axes.collections[0].get_segments() if len(bar)]
    assert bars == [[row["auc_low"], row["auc_high"]] for row in table if row["auc"] > 0]
    assert "at layer 2" in words(axes) and "not available" in words(axes)


@pytest.mark.parametrize(("k", "analysis"), [(0, "current"), (3, "pooled")])
def test_reliability_draws_the_bins(k, analysis):
    axes, always, _ = plots.reliability(swept(), k).axes
    bins = swept().reliability.query(
        f"property == 'solved' and analysis == '{analysis}' and k == {k}"
    )
    assert_array_equal(line(axes, "probe").get_xydata(), bins[["predicted", "observed"]])
    assert_array_equal([bar.get_height() for bar in axes.patches], bins.rows / bins.rows.sum())
    assert "one class" in words(always)
    with pytest.raises(ValueError, match="k_max=12"):
        plots.reliability(swept(), 13)


def test_transfer_draws_both_probes(tmp_path):
    store, runs = planted_study(tmp_path / "other", tasks=30, rollouts=2, rows=1, prefix="other")
    runs = [run.with_labels("always", 1) for run in runs]
    transfer = swept().transfer(store, runs, folds=2, resamples=50)
    figure = draw(plots.transfer_auc({AWKWARD: transfer, "again": transfer}))
    for axes in (*figure.axes, *transfer.plot().axes):
        assert_array_equal(line(axes, "own probe").get_xdata(), transfer.scores["own"])
        moved = line(axes, "transferred probe").get_xdata()
        assert_array_equal(moved, transfer.scores["transferred"])
        assert transfer.scores["reason"][1] in words(axes)


@pytest.mark.parametrize("plot", COMPARING)
def test_results_of_different_shapes_are_compared_under_any_name(plot):
    bare = swept(0, ("solved",), matched=False, baselines=False, layers=(2,))
    shown = words(draw(plot({AWKWARD: bare, "full": swept()})))
    assert shown.count(AWKWARD) >= 2 and "full" in shown
    assert ("matched=False" in shown) == (plot in NEED_MATCHING)
    with pytest.raises(ValueError, match="nothing to draw"):
        plot({})


def test_the_overview_has_a_column_for_each_analysis_that_ran():
    assert len(draw(swept().plot()).axes) == 9
    assert len(swept(2, ("solved",), matched=False, baselines=False).plot().axes) == 2
    assert len(swept(0, ("solved",), matched=False, baselines=False, layers=(2,)).plot().axes) == 1


def test_figures_leave_pyplot_alone_and_show_in_a_notebook():
    before = plt.get_fignums(), matplotlib.rcParams.copy()
    assert plots.auc_by_layer(swept())._repr_png_().startswith(b"\x89PNG")
    assert (plt.get_fignums(), matplotlib.rcParams) == before


def test_a_layer_that_only_most_folds_chose_is_marked():
    result = swept()
    first = result.fold_probes[0]
    other = dataclasses.replace(first, layers=np.ones_like(first.layers))
    mixed = dataclasses.replace(result, fold_probes=[first, first, other])
    for plot in (plots.auc_by_layer, plots.matched_auc, plots.best_layer_auc):
        assert "layer 2 (mostly)" in words(plot(mixed).axes[0])
        assert "mostly" not in words(plot(result).axes[0])
