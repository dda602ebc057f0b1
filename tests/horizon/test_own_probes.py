"""Other probes in a sweep: the mean difference, and scikit-learn's classifiers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import latentprog as lp
from latentprog.probes.learners import learner_for
from tests.horizon.planted import K_MAX, SIGNAL_LAYER, cell, flat, row_table, sweep


def test_scikit_learns_logistic_regression_gives_the_default_sweep(study):
    ours = sweep(*study, l2=1e-6)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(C=1e4, tol=1e-8))
    theirs = sweep(*study, l2=1e-6, probe=pipeline)
    for column in ("auc", "auc_low", "lead", "gain", "brier", "rows"):
        np.testing.assert_allclose(theirs.scores[column], ours.scores[column], atol=0.02)
    np.testing.assert_allclose(
        theirs.step_scores.probability, ours.step_scores.probability, atol=5e-3
    )
    assert not hasattr(pipeline[-1], "coef_")


def test_a_nonlinear_probe_reads_what_a_linear_one_cannot(study, tmp_path):
    store, runs = study
    folded, coins = lp.ActivationStore.create(tmp_path / "store"), np.random.default_rng(0)
    for run in runs:
        rows = store.rows(run.id, SIGNAL_LAYER).numpy()[:, [0, 3]]
        folded.add(
            run.id, {1: (rows + 3) * coins.choice([-1, 1], rows.shape)}, steps=store.steps(run.id)
        )
    forest = RandomForestClassifier(10, min_samples_leaf=20)
    options = {"k_max": 1, "folds": 2, "baselines": False}
    linear, result = (sweep(folded, runs, probe=probe, **options) for probe in (None, forest))
    assert (linear.horizon("solved").controlled, result.horizon("solved").controlled) == (0, 1)
    assert result.compare(linear).to_frame().query("k == 1")["difference_low"].min() > 0

    # The forest is random, but the one that `probe` fits again is the one that was tested.
    run = runs[result.examples[0].id]
    (fold,) = [n for n, each in enumerate(result.split) if run.task_id in each.test]
    again = result.probe("solved", fold=fold).predict_proba(folded.rows(run.id, 1))[:, 1]
    shown = np.concatenate([step.probabilities["solved"] for step in result.examples[0].steps])
    np.testing.assert_allclose(shown, again, atol=1e-3)


def test_a_saved_result_keeps_a_classifiers_scores_and_description(study, tmp_path):
    result = sweep(*study, 1, probe=RidgeClassifier(alpha=3))
    result.save(tmp_path)
    loaded = lp.HorizonResult.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert "probed with RidgeClassifier(alpha=3)" in flat(loaded)
    assert loaded.scores["brier"].isna().all()  # its scores are no logits
    assert "RidgeClassifier" in loaded.report(tmp_path / "report.html").read_text()
    with pytest.raises(ValueError, match="not the fitted estimator"):
        loaded.probe("solved")
    assert result.transfer(*study, progress=False).scores["drop"][0] == pytest.approx(0, abs=1e-4)


def test_checkpoints_tell_probes_apart_even_by_their_code(study, tmp_path):
    def run(function):
        probe = make_pipeline(FunctionTransformer(function), RidgeClassifier())
        result = lp.HorizonSweep(1, probe=probe, baselines=False).run(*study, checkpoints=tmp_path)
        written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
        return cell(result, "current", 0).auc, written

    first, second = run(lambda x: x[:, :1]), run(lambda x: x[:, 9:])
    assert first[0] > 0.8 and second[0] < 0.6
    assert run(lambda x: x[:, :1]) == (first[0], second[1])


def test_a_probes_digest_follows_its_settings_and_what_its_functions_use(monkeypatch):
    def digest(probe):
        return learner_for(probe, seed=0).digest()

    def searched(k):
        steps = FunctionTransformer(lambda x: np.abs(x[:, :K_MAX])), SelectKBest(f_classif, k=k)
        return GridSearchCV(
            make_pipeline(*steps, LogisticRegression()), {"logisticregression__C": [1, 2]}
        )

    first = digest(searched(2))
    assert first == digest(searched(2)) != digest(searched(3))
    monkeypatch.setitem(globals(), "K_MAX", 7)
    assert digest(searched(2)) != first


def test_the_mean_difference_equals_its_definition(study, tmp_path):
    sweep(*study, probe=lp.MeanDifferenceProbe()).save(tmp_path)
    result, (x, rows) = lp.HorizonResult.load(tmp_path), row_table(*study)
    train, test = (rows.task.isin(result.split[0][part]) for part in (0, 2))
    direction = x[train & (rows.label == 1)].mean(0) - x[train & (rows.label == 0)].mean(0)
    expected = roc_auc_score(rows.label[test], x[test] @ direction)
    assert cell(result, "current", 0).auc == pytest.approx(expected, abs=1e-4)
    probe = result.probe("solved")
    assert (type(probe), probe.layer) == (lp.MeanDifferenceProbe, SIGNAL_LAYER)
    assert result.transfer(*study, progress=False).scores["own"][0] == pytest.approx(
        expected, abs=1e-4
    )


def test_a_linear_probe_stands_for_its_settings(study):
    given = sweep(*study, 1, probe=lp.LinearProbe(0.3, solver="ridge"))
    pd.testing.assert_frame_equal(
        given.to_frame(), sweep(*study, 1, l2=0.3, solver="ridge").to_frame()
    )
    with pytest.raises(ValueError, match="or to the sweep"):
        lp.HorizonSweep(probe=lp.LinearProbe(), l2=5)


def test_a_classifier_that_does_not_converge_is_flagged(study):
    with pytest.warns(ConvergenceWarning):
        result = sweep(
            *study, 0, probe=MLPClassifier(2, max_iter=1), matched=False, baselines=False
        )
    assert not cell(result, "current", 0).converged


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (LinearRegression(), "gives no scores"),
        (make_pipeline(StandardScaler()), "gives no scores"),
        (LogisticRegression, "unfitted classifier"),
        ("mlp", "unfitted classifier"),
    ],
)
def test_what_cannot_score_is_refused_at_once(probe, message):
    with pytest.raises(TypeError, match=message):
        lp.HorizonSweep(probe=probe)
