import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score

import latentprog as lp


def problem(seed):
    generator = np.random.default_rng(seed)
    y = (generator.random((500, 2)) < [0.2, 0.6]).astype(float)
    x = 100 + generator.normal(size=(500, 6)) * np.arange(1, 7) + y @ generator.normal(size=(2, 6))
    y[:100, 1] = np.nan
    return x, y, generator.integers(1, 4, 500)


@pytest.mark.parametrize("seed", range(4))
def test_it_is_the_discriminant_along_the_difference_of_means(seed):
    x, y, weights = problem(seed)
    probe = lp.MeanDifferenceProbe().fit(x, y, weights)
    for target, labels in enumerate(y.T):
        rows = np.repeat(np.arange(len(x)), weights * ~np.isnan(labels))
        difference = x[rows][labels[rows] == 1].mean(0) - x[rows][labels[rows] == 0].mean(0)
        along = (x @ difference)[:, None]
        oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(along[rows], labels[rows])
        np.testing.assert_allclose(probe.coef_[target], oracle.coef_[0] * difference, atol=1e-4)
        logits = oracle.decision_function(along)
        np.testing.assert_allclose(probe.decision_function(x)[:, target], logits, atol=1e-3)
        assert probe.score_std_[target] == pytest.approx(logits[rows].std(), rel=1e-3)


def test_separable_classes_and_constant_rows_get_finite_logits():
    y = np.arange(20) % 4 == 0
    assert (lp.MeanDifferenceProbe().fit(y[:, None], y).predict(y[:, None]) == y).all()
    constant = lp.MeanDifferenceProbe().fit(np.ones((20, 2)), y)
    assert constant.predict_proba(np.ones((1, 2)))[0] == pytest.approx([0.75, 0.25])


def test_it_works_in_scikit_learn():
    x, y, _ = problem(0)
    assert cross_val_score(lp.MeanDifferenceProbe(), x, y[:, 0], scoring="roc_auc").mean() > 0.55


def test_it_is_saved_as_a_linear_probe(tmp_path):
    x, y, _ = problem(0)
    (probe := lp.MeanDifferenceProbe(layer=3).fit(x, y)).save(tmp_path / "probe")
    for kind in (lp.MeanDifferenceProbe, lp.LinearProbe):
        loaded = kind.load(tmp_path / "probe")
        assert loaded.layer == 3 and (loaded.predict_proba(x) == probe.predict_proba(x)).all()
    lp.LinearProbe().fit(x, y).save(tmp_path / "probe")
    with pytest.raises(ValueError, match="another estimator"):
        lp.MeanDifferenceProbe.load(tmp_path / "probe")
