from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latentprog as lp
from latentprog.probes import logistic

FIXTURES = Path(__file__).parents[1] / "fixtures"


def problem(n=1500, d=30, targets=None, seed=0, decay=0.6, bias=0.0):
    generator = np.random.default_rng(seed)
    rotation = np.linalg.qr(generator.normal(size=(d, d)))[0]
    x = generator.normal(size=(n, d)) * np.arange(1, d + 1) ** -decay @ rotation
    signal = x @ generator.normal(size=(d, targets or 1))
    y = (generator.random(signal.shape) < expit(2 * signal / signal.std(0) + bias)).astype(float)
    return x.astype(np.float32), y if targets else y[:, 0]


def excess_objective(probe, x, y, target=0, weights=None):
    """How far the probe's objective lies above that of a tight scikit-learn fit, in float64."""
    known, l2 = ~np.isnan(y), probe.l2_[target]
    weights = (np.ones(len(y)) if weights is None else weights)[known]
    x, y = np.asarray(x, dtype=float)[known], y[known]
    scaler = StandardScaler().fit(x, sample_weight=weights)
    oracle = LogisticRegression(C=1 / (l2 * weights.sum()), solver="newton-cholesky", tol=1e-11)
    oracle.fit(z := scaler.transform(x), y, sample_weight=weights)

    def objective(logits, w):
        return np.average(np.logaddexp(0, logits) - y * logits, weights=weights) + l2 / 2 * w @ w

    coef = probe.coef_[target]
    ours = objective(x @ coef + probe.intercept_[target], coef * scaler.scale_)
    return ours - objective(oracle.decision_function(z), oracle.coef_[0])


def massive_rows():
    x, y = problem(4000)
    x[::500, :3] = 27_000
    return x, y


def saturated_massive_rows():
    x, y = massive_rows()
    y[::500] = 1
    return x, y


def massive_offset():
    x, y = problem()
    x[:, 0] = 27_000 + x[:, 0] / x[:, 0].std() / 10
    return x, y


def constant_and_repeated_features():
    x, y = problem()
    x[:, 0], x[:, 1], x[:, 2] = 0, 27_000.1, x[:, 3]
    return x, y


def separable():
    x, _ = problem()
    return x, (x[:, 0] > 0).astype(float)


def heavy_tails():
    x, y = problem(3000)
    return x * np.random.default_rng(0).standard_t(2, size=(len(x), 1)).astype(np.float32), y


HARD_PROBLEMS = {
    "plain": problem,
    "eigenvalues over seven orders": lambda: problem(3000, 60, decay=2.0),
    "rare positives": lambda: problem(6000, bias=-6.8),
    "fewer rows than features": lambda: problem(60, 200),
    "wide enough for a low-rank preconditioner": lambda: problem(300, 1100),
    "one feature": lambda: problem(d=1),
} | {
    make.__name__: make
    for make in (
        massive_rows,
        saturated_massive_rows,
        massive_offset,
        constant_and_repeated_features,
        separable,
        heavy_tails,
    )
}


@pytest.mark.parametrize("l2", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("name", HARD_PROBLEMS)
def test_reaches_the_optimum(name, l2):
    x, y = HARD_PROBLEMS[name]()
    probe = lp.LinearProbe(l2).fit(x, y)
    assert probe.converged_.all()
    assert abs(excess_objective(probe, x, y)) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_each_masked_and_weighted_target_equals_its_own_fit(seed):
    generator = np.random.default_rng(seed)
    x, y = problem(generator.integers(300, 6000), generator.integers(2, 50), targets=4, seed=seed)
    x = x * 10 ** generator.uniform(-3, 3, x.shape[1]) + generator.normal(size=x.shape[1])
    y[generator.random(y.shape) < [0, 0.3, 0.9, 0]] = np.nan
    y[x[:, 0] > np.median(x[:, 0]), 3] = np.nan
    weights = generator.exponential(size=len(x)) * (generator.random(len(x)) > 0.1)
    probe = lp.LinearProbe(10 ** generator.uniform(-4, 0)).fit(x, y, weights)
    for target in range(4):
        assert abs(excess_objective(probe, x, y[:, target], target, weights)) < 1e-5


def test_massive_rows_of_one_target_do_not_hide_a_feature_from_another():
    x, y = problem(4000, targets=3)
    x[::500, :3] = 27_000
    y[::500, 0] = np.nan
    probe = lp.LinearProbe().fit(x, y)
    assert all(abs(excess_objective(probe, x, y[:, t], t)) < 1e-5 for t in range(3))


def test_scores_follow_from_coefficients_in_the_units_of_x():
    x, y = problem(targets=3)
    x = 50 * x + 1000
    probe = lp.LinearProbe().fit(x, y)
    logits = x.astype(float) @ probe.coef_.T + probe.intercept_
    np.testing.assert_allclose(probe.decision_function(x), logits, atol=1e-4)
    np.testing.assert_allclose(probe.predict_proba(x), expit(logits), atol=1e-4)
    np.testing.assert_allclose(probe.score_std_, logits.std(0), rtol=1e-3)


def test_one_target_has_scikit_learns_shapes():
    x, y = problem()
    probe = lp.LinearProbe().fit(x, y)
    assert (probe.coef_.shape, probe.intercept_.shape) == ((1, 30), (1,))
    assert probe.decision_function(x).shape == probe.predict(x).shape == (1500,)
    np.testing.assert_allclose(
        probe.predict_proba(x)[:, 1], expit(probe.decision_function(x)), 1e-5
    )
    assert probe.decision_function(x[:0]).shape == (0,)


def test_every_kind_of_input_gives_the_same_probe(tmp_path):
    x, y = problem()
    x = torch.from_numpy(x).bfloat16().float().numpy()
    before = x.copy()
    np.save(tmp_path / "x.npy", x)
    expected = lp.LinearProbe().fit(x, y).decision_function(x)
    for same in (
        x.astype(float),
        x.tolist(),
        np.asfortranarray(x),
        x[::-1].copy()[::-1],
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        torch.from_numpy(x).bfloat16(),
        torch.from_numpy(x).requires_grad_(),
    ):
        probe = lp.LinearProbe().fit(same, torch.from_numpy(y).bool())
        np.testing.assert_allclose(probe.decision_function(same), expected, atol=2e-3)
    np.testing.assert_array_equal(x, before)


def test_global_torch_settings_change_nothing():
    x, y = problem()
    expected = lp.LinearProbe().fit(x, y).coef_
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(lp.LinearProbe().fit(x, y).coef_, expected, atol=1e-5)


@pytest.mark.parametrize("memory_gb", [0, 3e-4, 1])
def test_streaming_from_a_store_equals_memory(tmp_path, memory_gb):
    x, y = problem(9000, targets=2)
    store = lp.ActivationStore.create(tmp_path / "store")
    for number, piece in enumerate(np.split(x, [10, 3000, 3001, 8000])):
        store.add(f"run{number}", {4: piece}, steps=np.zeros(len(piece), int))
    rows = lp.probes.Rows.from_store(store, 4, memory_gb=memory_gb)
    streamed, resident = lp.LinearProbe().fit(rows, y), lp.LinearProbe().fit(x, y)
    np.testing.assert_allclose(
        streamed.decision_function(rows), resident.decision_function(x), atol=2e-3
    )


@pytest.mark.parametrize(("memory_gb", "again"), [(4e-4, [0, 1, 2, 3, 4]), (6e-4, [])])
def test_rows_are_read_again_unless_they_fit_the_budget(memory_gb, again):
    reads = []

    def reader(number):
        return lambda: reads.append(number) or torch.full((1000, 25), float(number))

    rows = lp.probes.Rows(
        [reader(n) for n in range(5)], (5000, 25), memory_gb=memory_gb, device="cpu"
    )
    list(rows.blocks())
    reads.clear()
    firsts = torch.cat([block[:, 0].clone() for _, block in rows.blocks()])
    assert reads == again
    assert torch.equal(firsts, torch.arange(5.0).repeat_interleave(1000))


def test_validation_chooses_each_targets_l2():
    x, y = problem(1300, 80, targets=6)
    path = [10, 1e-1, 1e-4]
    probe = lp.LinearProbe(path).fit(x[:300], y[:300], validation=(x[300:], y[300:]))
    alone = [lp.LinearProbe(l2).fit(x[:300], y[:300]).decision_function(x[300:]) for l2 in path]
    aucs = np.array([roc_auc_score(y[300:], scores, average=None) for scores in alone])
    np.testing.assert_array_equal(probe.l2_, np.array(path)[aucs.argmax(0)])
    np.testing.assert_allclose(probe.validation_auc_, aucs.max(0), atol=1e-3)
    assert all(abs(excess_objective(probe, x[:300], y[:300, t], t)) < 1e-5 for t in range(6))


def test_ridge_is_ridge_regression_and_scores_close_to_logistic():
    x, y = problem(4000)
    ridge = lp.LinearProbe(1e-7, solver="ridge").fit(x, y)
    oracle = Ridge(1e-7).fit(x.astype(float), y)
    assert np.corrcoef(ridge.decision_function(x), oracle.predict(x))[0, 1] > 1 - 1e-6
    logistic = lp.LinearProbe().fit(x, y)
    assert np.abs(ridge.predict_proba(x) - logistic.predict_proba(x)).mean() < 0.02


def test_a_target_that_does_not_converge_is_flagged():
    x, y = separable()
    with pytest.warns(ConvergenceWarning, match="1 of 1 probes"):
        assert not lp.LinearProbe(1e-6, max_iter=2).fit(x, y).converged_[0]


def test_a_one_class_target_is_nan_and_leaves_the_others_alone():
    x, y = problem(targets=3)
    y[:, 0], y[:, 2] = 1, np.nan
    with pytest.warns(UserWarning, match=r"\[0, 2\] have only one class"):
        probe = lp.LinearProbe().fit(x, y)
    assert np.isnan(probe.decision_function(x)[:, [0, 2]]).all()
    assert abs(excess_objective(probe, x, y[:, 1], 1)) < 1e-5


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 1499])
def test_non_finite_rows_are_refused(value, row):
    x, y = problem()
    probe = lp.LinearProbe().fit(x, y)
    x[row, 3] = value
    for call in (lambda: lp.LinearProbe().fit(x, y), lambda: probe.decision_function(x)):
        with pytest.raises(ValueError, match="NaN, infinity"):
            call()


def test_bad_input_says_what_is_wrong():
    x, y = problem()
    for message, call in {
        "only one class": lambda: lp.LinearProbe().fit(x, np.ones(len(x))),
        "holds -1": lambda: lp.LinearProbe().fit(x, 2 * y - 1),
        "1500 rows": lambda: lp.LinearProbe().fit(x, y[:10]),
        "empty": lambda: lp.LinearProbe().fit(x[:0], y[:0]),
        r"\[row, d\]": lambda: lp.LinearProbe().fit(x[0], y),
        "positive number": lambda: lp.LinearProbe(0).fit(x, y),
        "validation=": lambda: lp.LinearProbe([1, 2]).fit(x, y),
        "solver must": lambda: lp.LinearProbe(solver="adam").fit(x, y),
        "none negative": lambda: lp.LinearProbe().fit(x, y, -y),
        "30 features": lambda: lp.LinearProbe().fit(x, y).predict(x[:, :5]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotFittedError):
        lp.LinearProbe().predict(x)


@pytest.mark.parametrize("scoring", ["roc_auc", "accuracy", "neg_log_loss"])
def test_works_in_scikit_learns_tools(scoring):
    x, y = problem()
    ours = make_pipeline(StandardScaler(), clone(lp.LinearProbe(1e-2, layer=3)))
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (1e-2 * 1000), tol=1e-8))
    scores = [cross_val_score(model, x, y, cv=3, scoring=scoring) for model in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=5e-3)
    search = GridSearchCV(lp.LinearProbe(), {"l2": [1e3, 1e-2]}, scoring=scoring, cv=2).fit(x, y)
    assert search.best_params_ == {"l2": 1e-2}


def test_saves_with_what_it_reads(tmp_path):
    x, y = problem()
    about = {"model": "m", "layer": np.int64(16), "property": "solved", "k": 2}
    probe = lp.LinearProbe(**about).fit(x, y)
    probe.save(path := tmp_path / "probe.safetensors")
    loaded = lp.LinearProbe.load(path)
    assert loaded.get_params() == probe.get_params()
    np.testing.assert_array_equal(loaded.decision_function(x), probe.decision_function(x))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"probe\.safetensors is damaged"):
        lp.LinearProbe.load(path)


def test_opens_version_1():
    probe = lp.LinearProbe.load(FIXTURES / "probe-v1.safetensors")
    assert (probe.model, probe.layer, probe.property, probe.k) == ("tiny", 2, "solved", 1)
    assert probe.predict([[-3, 0], [3, 0]]).tolist() == [0, 1]


@pytest.mark.parametrize("setting", ["medium", "tf32"])
def test_a_callers_precision_for_products_is_set_aside_and_given_back(setting):
    x, y = problem()
    expected = lp.LinearProbe().fit(x, y).coef_
    try:
        if setting == "tf32":
            torch.backends.cuda.matmul.fp32_precision = setting
        else:
            torch.set_float32_matmul_precision(setting)
        with ThreadPoolExecutor(3) as pool:
            for probe in pool.map(lambda _: lp.LinearProbe().fit(x, y), range(6)):
                np.testing.assert_allclose(probe.coef_, expected, atol=1e-4)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    probe = lp.LinearProbe().fit(*problem())
    probe.save("~/probe.safetensors")
    assert (tmp_path / "probe.safetensors").exists()
    np.testing.assert_array_equal(lp.LinearProbe.load("~/probe.safetensors").coef_, probe.coef_)


@pytest.mark.parametrize("l2", [2e-4, 1e-2])
@pytest.mark.parametrize("massive", [1, 300])
def test_passes_in_bfloat16_end_at_the_exact_optimum(monkeypatch, l2, massive):
    monkeypatch.setattr(logistic, "has_fast_bfloat16", lambda device: True)
    dtypes, blocks = [], lp.probes.Rows.blocks
    monkeypatch.setattr(
        lp.probes.Rows, "blocks", lambda *a, **k: dtypes.extend(a[1:]) or blocks(*a, **k)
    )
    generator = np.random.default_rng(0)
    x = generator.normal(size=(3000, 100)) @ generator.random((100, 100)) ** 8
    y = x @ generator.normal(size=(100, 8)) + 3 * generator.logistic(size=(3000, 8)) > 1
    x[::500] = massive * x[0]
    probe = lp.LinearProbe(l2).fit(x, y)
    assert probe.converged_.all() and dtypes.count(torch.bfloat16) > dtypes.count(torch.float32)
    assert all(abs(excess_objective(probe, x, y[:, t], t)) < 1e-5 for t in range(8))


@pytest.mark.parametrize("l2", [1, 0.1, 1e-3])
@pytest.mark.parametrize("texts", [5, 60])
def test_repeated_rows_converge_though_their_rounding_does_not_cancel(monkeypatch, l2, texts):
    monkeypatch.setattr(logistic, "has_fast_bfloat16", lambda device: True)
    generator = np.random.default_rng(texts)
    text = generator.integers(texts, size=1500)
    x = (generator.random((texts, 200)) * (generator.random((texts, 200)) < 0.3))[text]
    y = generator.random((1500, 16)) < generator.beta(1, 0.5, (texts, 16))[text]
    probe = lp.LinearProbe(l2).fit(x, y)
    assert probe.converged_.all() and probe.n_iter_.max() < 100
    assert all(abs(excess_objective(probe, x, y[:, t], t)) < 1e-5 for t in range(16))


def test_rare_tokens_do_not_slow_the_fit():
    generator = np.random.default_rng(0)
    tokens = generator.normal(size=(5000, 300))[generator.zipf(1.8, 20_000) % 5000]
    probe = lp.LinearProbe().fit(tokens, generator.random((len(tokens), 2)) < 0.3)
    assert probe.converged_.all() and probe.n_iter_.max() < 25
