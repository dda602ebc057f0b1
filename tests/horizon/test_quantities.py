import numpy as np
import pandas as pd
import pytest

import latentprog as lp
from tests.horizon.planted import cell, flat, planted_study, row_table, sweep
from tests.probes.test_ridge import oracle


def failing(run):
    """Each run has its own count until it is solved, which the rows do not show."""
    return (1 - run.labels("solved")) * (3 + int(run.id[-1]) % 2)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    store, runs = planted_study(tmp_path_factory.mktemp("store"), 1, tasks=100, steps=10)
    return store, runs.with_quantity("failing", failing)


@pytest.fixture(scope="module")
def result(study):
    return sweep(*study, 2, folds=2, layers=2, resamples=200)


def test_its_probe_is_ridge_and_its_score_a_concordance(study):
    found = sweep(*study, 0, baselines=False, l2=0.1)
    (x, rows), fold = row_table(*study), found.split[0]
    y = np.array([run.labels("failing")[t] for run, t in zip(rows.run, rows.t, strict=True)])
    train, test = rows.task.isin(fold.train), rows.task.isin(fold.test)
    expected = oracle(x[train], y[train], 0.1).predict(x[test])
    np.testing.assert_allclose(found.probe("failing").predict(x[test]), expected, atol=1e-3)
    for analysis, strata in (("current", None), ("matched", rows[test][["task", "t"]])):
        score = lp.metrics.concordance(y[test], expected, strata=strata)
        assert cell(found, analysis, 0, name="failing").auc == pytest.approx(score, abs=1e-4)


def test_it_has_the_planted_horizon_and_the_present_value_explains_nothing(result):
    horizon = result.horizon("failing")
    assert (horizon.pooled, horizon.matched, horizon.controlled) == (2, 1, 1)
    assert cell(result, "matched", 1, "persistence", "failing").auc == 0.5
    assert abs(cell(result, "current", 0, "token shuffle", "failing").auc - 0.5) < 0.2


def test_what_does_not_apply_is_left_out_and_said(result, tmp_path):
    table = result.to_frame().query("property == 'failing'")
    assert table["brier"].isna().all() and "same outcome" not in set(table["analysis"])
    assert "do not apply" in flat(result)
    with pytest.raises(ValueError, match="is a quantity"):
        lp.interventions.best_of_n(result, "failing")
    result.save(tmp_path)
    loaded = lp.HorizonResult.load(tmp_path)
    assert isinstance(loaded.probe("failing", 1, matched=True), lp.RidgeProbe)
    same = loaded.compare(result).to_frame().query("property == 'failing'")
    assert same["first"].iloc[0] == pytest.approx(cell(result, "current", 0, name="failing").auc)
    assert "failing" in loaded.report(tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_quantity_leaves_the_probes_of_the_labels_beside_it_alone(study, result):
    plain = [run.replace(quantities={}) for run in study[1]]
    alone = sweep(study[0], plain, 2, folds=2, layers=2, resamples=200, baselines=False)
    ours, theirs = (
        each.to_frame().query("property == 'solved' and predictor == 'probe'")["auc"]
        for each in (result, alone)
    )
    pd.testing.assert_series_equal(ours, theirs, check_index=False)


def test_a_number_for_each_run_is_an_outcome_that_is_read_by_step(study):
    runs = study[1].with_quantity("reward", lambda run: run.labels("solved").mean())
    found = sweep(study[0], runs, 1, properties=["reward"], baselines=False, folds=2, layers=2)
    by_step = found.by_step("reward").to_frame()
    assert by_step["auc_low"][5] > 0.5 and found.source.outcomes == ("reward",)
    assert found.transfer(study[0], runs).to_frame()["transferred"][0] > 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"properties": ["seven"]}, "'seven' is constant"),
        ({"properties": ["passing_share"]}, "'passing_share' is constant, or unknown"),
        ({"at_risk": {"failing": 1}}, "at_risk does not apply"),
        ({"properties": ["failing"], "probe": lp.AttentionProbe()}, "ridge regression"),
    ],
)
def test_what_cannot_be_probed_is_refused(study, options, message):
    with pytest.raises(ValueError, match=message):
        sweep(study[0], study[1].with_quantity("seven", lambda run: 7), 1, **options)
