import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latentprog as lp
from tests.test_stored_formats import FIXTURES


def problem(seed=0, count=600, width=20, targets=6):
    generator = np.random.default_rng(seed)
    z = generator.normal(size=(count, width)) @ generator.normal(size=(width, width))
    y = z @ generator.normal(size=(width, targets))
    y += generator.normal(size=y.shape) * np.geomspace(1, 300, targets)
    return (z * np.geomspace(0.01, 100, width) + 50).astype("f4"), 1e4 + y


def oracle(x, y, l2, weights=None):
    known = ~np.isnan(y)
    weights = np.ones(known.sum()) if weights is None else weights[known]
    pipeline = make_pipeline(StandardScaler(), Ridge(l2 * weights.sum()))
    both = {"standardscaler__sample_weight": weights, "ridge__sample_weight": weights}
    return pipeline.fit(x[known].astype(float), y[known], **both)


@pytest.mark.parametrize("seed", range(4))
def test_each_target_is_scikit_learns_ridge_on_its_own_rows(seed):
    (x, y), generator = problem(seed, width=[20, 300][seed % 2]), np.random.default_rng(seed)
    weights = generator.random(len(x)) if seed > 1 else None
    y[100:, 0] = y[300:, 1] = y[:30, 2] = y[generator.random(len(y)) < 0.1, 3] = np.nan
    x[30:, 0] = 7  # It varies in the rows that one target leaves out, and nowhere else.
    probe = lp.RidgeProbe(0.01).fit(x, y, weights)
    for target, predicted in enumerate(probe.predict(x).T):
        expected = oracle(x, y[:, target], 0.01, weights).predict(x.astype(float))
        np.testing.assert_allclose(predicted, expected, atol=2e-3 * expected.std())
        own = ~np.isnan(y[:, target])
        spread = np.cov(expected[own], aweights=None if weights is None else weights[own], ddof=0)
        assert probe.score_std_[target] == pytest.approx(np.sqrt(spread), rel=1e-3)


def test_validation_chooses_each_targets_penalty():
    (x, y), path = problem(), [10, 0.1, 0.001]
    probe = lp.RidgeProbe(path).fit(x[:200], y[:200], validation=(x[200:], y[200:]))
    fits = [[oracle(x[:200], own[:200], l2).predict(x[200:]) for l2 in path] for own in y.T]
    scores = np.array([[r2_score(y[200:, t], fit) for fit in own] for t, own in enumerate(fits)])
    assert probe.l2_.tolist() == np.take(path, scores.argmax(1)).tolist()
    assert len(set(probe.l2_)) > 1
    np.testing.assert_allclose(probe.validation_score_, scores.max(1), atol=1e-3)


def test_a_constant_target_is_refused_or_left_without_a_probe():
    x, y = problem()
    with pytest.raises(ValueError, match="constant"):
        lp.RidgeProbe().fit(x, np.full(len(x), 2.5))
    with pytest.raises(ValueError, match="infinity"):
        lp.RidgeProbe().fit(x, y[:, 0] * np.inf)
    y[:, 1] = 3
    with pytest.warns(UserWarning, match=r"Targets \[1\]"):
        predicted = lp.RidgeProbe().fit(x, y).predict(x)
    assert np.isnan(predicted).all(axis=0).tolist() == [False, True, *[False] * 4]


def test_a_file_of_version_1_opens_and_is_no_classifier(tmp_path):
    probe = lp.RidgeProbe.load(FIXTURES / "ridge-probe-v1.safetensors")
    probe.save(tmp_path / "probe")
    again = lp.RidgeProbe.load(tmp_path / "probe")
    assert (again.site, again.predict([[10, 0]])[0]) == ("mlp", pytest.approx(21, abs=0.1))
    with pytest.raises(ValueError, match=r"latentprog\.probe"):
        lp.LinearProbe.load(tmp_path / "probe")
