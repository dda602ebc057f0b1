"""The sweep against planted truths, and against the same analysis done by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latentprog as lp
from tests.horizon.planted import K_MAX, SIGNAL_LAYER, cell, planted_study, row_table, sweep


@pytest.mark.parametrize("look_ahead", [0, 1, 4, 7])
def test_the_matched_horizon_finds_the_planted_look_ahead(tmp_path, look_ahead):
    store, runs = planted_study(tmp_path / "store", look_ahead, tasks=100, rollouts=6)
    horizon = sweep(store, runs, k_max=9, folds=3, baselines=False).horizon("solved")
    assert (horizon.matched, horizon.matched_is_lower_bound) == (look_ahead, False)
    assert (horizon.pooled, horizon.pooled_is_lower_bound) == (9, True)
    assert horizon.layer == SIGNAL_LAYER


@pytest.mark.parametrize("k", [0, 2])
def test_a_pooled_cell_equals_scikit_learn_by_hand(study, result, k):
    x, rows = row_table(*study)
    rows["y"] = [
        run.labels("solved")[min(t + k, 11)] for run, t in zip(rows.run, rows.t, strict=True)
    ]
    fold, found = result.split[0], cell(result, "pooled", k)
    train, test = (rows.task.isin(part) & (rows.t + K_MAX < 12) for part in (fold.train, fold.test))
    logistic = LogisticRegression(C=1 / (found.l2 * train.sum()), tol=1e-9, max_iter=999)
    oracle = make_pipeline(StandardScaler(), logistic).fit(x[train], rows.y[train])
    p = oracle.predict_proba(x[test])[:, 1]
    assert found.auc == pytest.approx(roc_auc_score(rows.y[test], p), abs=1e-3)
    assert found.brier == pytest.approx(brier_score_loss(rows.y[test], p), abs=1e-3)
    assert (found.rows, found.tasks) == (test.sum(), len(fold.test))


@pytest.mark.parametrize(("analysis", "k"), [("matched", 0), ("matched", 2), ("same outcome", 2)])
def test_a_matched_cell_equals_counting_pairs_by_hand(study, result, analysis, k):
    x, rows = row_table(*study)
    rows["score"] = result.probe("solved", k, matched=True).decision_function(x)
    kept = []
    for row in rows[rows.task.isin(result.split[0].test)].itertuples():
        labels = row.run.labels("solved")
        if row.t + k < len(labels) and not labels[row.t : row.t + k].any():
            final = labels[-1] * (analysis == "same outcome")
            kept.append((row.task, row.t, final, labels[row.t + k], row.score))
    kept = pd.DataFrame(kept, columns=["task", "t", "final", "y", "score"])
    pairs = kept[kept.y == 1].merge(kept[kept.y == 0], on=["task", "t", "final"])
    assert cell(result, analysis, k).auc == pytest.approx((pairs.score_x > pairs.score_y).mean())


def test_cross_fitted_auc_is_the_mean_over_folds(study):
    result = sweep(*study, k_max=0, folds=3, baselines=False)
    x, rows = row_table(*study)
    aucs = [
        roc_auc_score(rows.label[test], result.probe("solved", fold=i).decision_function(x[test]))
        for i, fold in enumerate(result.split)
        for test in [rows.task.isin(fold.test)]
    ]
    assert cell(result, "current", 0).auc == pytest.approx(np.mean(aucs))
    assert cell(result, "current", 0).tasks == 60


def test_step_scores_and_examples_are_the_probes_readings(study, result):
    store, runs = study
    example = result.examples[0]
    assert example.task_id in result.split[0].test
    p = expit(result.probe("solved").decision_function(store.rows(example.id, SIGNAL_LAYER)))
    shown = np.concatenate([step.probabilities["solved"] for step in example.steps])
    np.testing.assert_allclose(shown, p, atol=1e-3)
    steps = result.step_scores[result.step_scores.run == example.id]
    np.testing.assert_allclose(steps.probability, p.reshape(-1, 2).mean(1), atol=1e-6)
    np.testing.assert_array_equal(steps.label, runs[example.id].labels("solved"))


def test_streaming_and_run_order_change_nothing(study, result):
    store, runs = study
    again = sweep(store, list(runs)[::-1], memory_gb=0)
    pd.testing.assert_frame_equal(again.to_frame(), result.to_frame())


def test_ridge_screens_close_to_the_logistic_probes(study, result):
    ridge = sweep(*study, solver="ridge", baselines=False)
    for k in range(K_MAX + 1):
        assert cell(ridge, "pooled", k).auc == pytest.approx(
            cell(result, "pooled", k).auc, abs=0.02
        )


def test_the_label_at_risk_is_the_usual_initial_one(study, result):
    store, runs = study
    flipped = [run.with_labels("solved", 1 - run.labels("solved")) for run in runs]
    mirrored = sweep(store, flipped, baselines=False)
    assert cell(mirrored, "matched", 1).auc == pytest.approx(
        cell(result, "matched", 1).auc, abs=1e-3
    )
    never_lost = sweep(store, runs, at_risk={"solved": 1}, baselines=False).horizon("solved")
    assert never_lost.matched is None


def test_unknown_labels_are_left_out_and_never_read_as_zero(study, result):
    store, runs = study
    hidden = [run.with_labels("solved", [np.nan] * 6 + [*run.labels("solved")[6:]]) for run in runs]
    found = cell(sweep(store, hidden, baselines=False), "current", 0)
    assert found.rows == cell(result, "current", 0).rows / 2


def test_the_present_and_the_future_may_live_in_different_layers(tmp_path, study):
    store, runs = study
    apart = lp.ActivationStore.create(tmp_path / "apart")
    for run in runs:
        rows = store.rows(run.id, SIGNAL_LAYER)
        apart.add(run.id, {1: rows[:, :3], 2: rows[:, 3:6]}, steps=store.steps(run.id))
    horizon = sweep(apart, runs, baselines=False).horizon("solved")
    assert (horizon.layer, horizon.matched_layer) == (1, 2)
    assert horizon.matched >= 2


@pytest.mark.parametrize("look_ahead", [0, 1])
def test_long_replies_before_a_change_are_not_look_ahead(tmp_path, look_ahead):
    """A late row exists only in a long reply, so position alone wins matched pairs."""
    generator = np.random.default_rng(0)
    store, runs = lp.ActivationStore.create(tmp_path / "store"), []
    for number in range(240):
        solved_at = generator.geometric(0.25)
        is_fix = np.arange(6) + 1 == solved_at
        steps = np.repeat(np.arange(6), generator.integers(2, 5, 6) + 5 * is_fix)
        rows = generator.normal(size=(len(steps), 3))
        rows[:, 0] += np.arange(len(steps)) - np.searchsorted(steps, steps)
        rows[:, 1] += 2 * look_ahead * is_fix[steps]
        store.add(f"r{number}", {1: rows}, steps=steps)
        labels = {"solved": np.arange(6) >= solved_at}
        runs.append(lp.Trajectory.from_labels(f"r{number}", task_id=number // 6, labels=labels))
    result = sweep(store, runs, k_max=2, folds=3, baselines=False)
    assert cell(result, "matched", 1).auc_low > 0.6
    assert result.horizon("solved").matched == look_ahead
