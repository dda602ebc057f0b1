import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import latentprog as lp
from tests.test_stored_formats import FIXTURES


def bursts(shape, tokens=24, seed=0):
    """One token of a step is marked, and only there does a noisy feature tell the label."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(np.prod(shape), tokens, 8)).astype("f4")
    y, marked = generator.random(len(x)) < 0.3, generator.integers(tokens, size=len(x))
    x[..., 0] *= 3
    x[np.arange(len(x)), marked, 0] = generator.normal(size=len(x)) + 3 * y
    x[np.arange(len(x)), marked, 1] += 6
    return (100 * x + 7).reshape(*shape, tokens, 8), y, marked


def by_definition(probe, rows, steps, target=0):
    """Each step's logit, from the rows of one run."""
    rows, logits = np.asarray(rows, float), []
    for t in np.unique(steps):
        seen = rows[(steps <= t) & (steps > t - probe.window)]
        logits.append(softmax(seen @ probe.query_[target]) @ seen @ probe.coef_[target])
    return np.array(logits) + probe.intercept_[target]


@pytest.fixture(scope="module")
def probe():
    return lp.AttentionProbe().fit(*bursts([800])[:2])


def test_it_finds_the_one_token_that_a_mean_drowns(probe):
    (x, y, marked), (trained_on, labels, _) = bursts([600], seed=1), bursts([800])
    by_mean = lp.LinearProbe().fit(trained_on.mean(1), labels).decision_function(x.mean(1))
    assert lp.metrics.auc(y, by_mean) < 0.65 < 0.95 < lp.metrics.auc(y, probe.decision_function(x))
    assert (probe.attention(x).reshape(600, 24).argmax(1) == marked).mean() > 0.95
    assert lp.metrics.ece(y, probe.predict_proba(x)[:, 1]) < 0.15


@pytest.mark.parametrize("window", [1, 3])
def test_a_store_scores_as_the_definition_says_whatever_fits_in_memory(tmp_path, window):
    generator, store = np.random.default_rng(0), lp.ActivationStore.create(tmp_path / "store")
    for number in range(30):  # Some steps have no row, and one run has none at all.
        steps = np.sort(generator.integers(9, size=number))
        store.add(f"run{number}", {2: generator.normal(3, 2, (number, 5))}, steps=steps)
    n_steps = sum(len(set(store.steps(run))) for run in store.run_ids)
    y = generator.choice([0, 1, np.nan], (n_steps, 2))
    held, streamed = (
        lp.AttentionProbe(window, l2=0.01, epochs=6).fit(
            lp.probes.Rows.from_store(store, 2, memory_gb=memory_gb), y
        )
        for memory_gb in (1, 0)
    )
    np.testing.assert_array_equal(held.query_, streamed.query_)
    held.save(tmp_path / "probe")
    found = lp.AttentionProbe.load(tmp_path / "probe").decision_function(
        lp.probes.Rows.from_store(store, 2)
    )
    expected = [by_definition(held, store.rows(r, 2), store.steps(r), 1) for r in store.run_ids]
    np.testing.assert_allclose(found[:, 1], np.concatenate(expected), atol=1e-4)


def test_a_window_reads_earlier_steps_and_holds_on_runs_fifty_times_as_long():
    def runs(shape, seed):
        x, y, _ = bursts(shape, seed=seed)
        y = y.reshape(shape)
        return x, (y | np.pad(y[:, :-1], [(0, 0), (1, 0)])).ravel()

    x, y = runs([2, 300], seed=1)
    narrow, wide = (lp.AttentionProbe(window).fit(*runs([400, 6], seed=0)) for window in (1, 2))
    assert lp.metrics.auc(y, wide.decision_function(x)) > 0.9
    assert lp.metrics.auc(y, narrow.decision_function(x)) < 0.82


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_a_token_whose_signal_the_others_cancel(seed):
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(5000, 24, 16)), generator.random(5000) < 0.1
    x[:, 0, :2] += np.stack([2 * y, np.full(5000, 4)], axis=1)
    x[:, 1:, 0] -= 2 * y[:, None] / 23
    probe = lp.AttentionProbe().fit(x[:4000], y[:4000])
    assert lp.metrics.auc(y[4000:], probe.decision_function(x[4000:])) > 0.7


def test_given_its_attention_it_is_scikit_learns_logistic_regression():
    x, y, _ = bursts([1000])
    with torch.inference_mode():
        probe = lp.AttentionProbe(epochs=40).fit(x, y)
    pooled = np.einsum("st,std->sd", softmax(x @ probe.query_[0], axis=1), x)
    z = (pooled - x.mean((0, 1))) / x.std((0, 1))
    oracle = LogisticRegression(C=1 / (probe.l2 * y.var() * len(y)), tol=1e-8).fit(z, y)
    np.testing.assert_allclose(probe.decision_function(x), oracle.decision_function(z), atol=0.1)


def test_validation_falls_back_on_the_mean_where_every_token_tells():
    generator = np.random.default_rng(0)
    y = generator.random(900) < 0.5
    x = generator.normal(size=(900, 10, 100)) + 0.04 * y[:, None, None]
    probe = lp.AttentionProbe().fit(x[:300], y[:300], validation=(x[300:], y[300:]))
    assert probe.n_iter_[0] == 2 and not probe.query_.any() and probe.validation_auc_[0] > 0.7


def test_bad_input_is_refused(probe):
    x, y, _ = bursts([20])
    for fit, message in (
        (lambda: lp.AttentionProbe().fit(x[:, 0], y), "step, token, d"),
        (lambda: lp.AttentionProbe().fit(x, y[1:]), "20 steps"),
        (lambda: lp.AttentionProbe(0).fit(x, y), "window"),
        (lambda: lp.AttentionProbe().fit(x * np.nan, y), "NaN"),
        (lambda: probe.predict(lp.probes.Rows.from_array(x[:, 0])), "each row's step"),
    ):
        with pytest.raises(ValueError, match=message):
            fit()


def test_a_file_of_version_1_opens():
    probe, (x, y, _) = (
        lp.AttentionProbe.load(FIXTURES / "attention-probe-v1.safetensors"),
        bursts([200]),
    )
    assert probe.layer == 3 and lp.metrics.auc(y, probe.decision_function(x)) > 0.95
