import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

from latentprog import metrics
from latentprog.metrics import ranking
from latentprog.metrics.cases import Cases


def sample(seed, n=400):
    """Labels, probabilities with few or many ties, weights and tasks."""
    generator = np.random.default_rng(seed)
    tasks = generator.integers(12, size=n)
    y = (generator.random(n) < generator.random(12)[tasks]).astype(float)
    p = norm.cdf(y + generator.normal(size=n) - 0.5)
    return y, (p.round(seed % 4) * 0.998 + 0.0011), generator.exponential(size=n), tasks


def reference_ece(y, p):
    observed, predicted = calibration_curve(y, p, n_bins=10)
    counts = np.histogram(p, np.linspace(0, 1, 11))[0]
    return np.average(np.abs(observed - predicted), weights=counts[counts > 0])


@pytest.mark.parametrize("seed", range(8))
def test_scores_equal_scikit_learns(seed):
    y, p, weights, _ = sample(seed)
    assert metrics.auc(y, p, weights) == pytest.approx(roc_auc_score(y, p, sample_weight=weights))
    assert metrics.brier(y, p, weights) == pytest.approx(
        brier_score_loss(y, p, sample_weight=weights)
    )
    assert metrics.ece(y, p) == pytest.approx(reference_ece(y, p))


def test_targets_are_scored_apart_and_one_class_is_nan():
    torch.set_num_threads(2)  # so many rows are scored on threads
    y, p, _, _ = sample(3, n=30_000)
    labels = np.column_stack([y, np.where(p > 0.5, y, np.nan), np.ones_like(y), y * np.nan])
    found = metrics.auc(torch.from_numpy(labels), np.tile(p[:, None], 4))
    expected = [roc_auc_score(y, p), roc_auc_score(y[p > 0.5], p[p > 0.5]), np.nan, np.nan]
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("seed", range(8))
def test_each_resample_equals_scoring_the_repeated_rows(seed, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_TABLE_VALUES", 500)  # several chunks of tasks
    y, p, _, tasks = sample(seed)
    bootstrap = metrics.TaskBootstrap(tasks, resamples=5, seed=seed)
    oracles = {"auc": roc_auc_score, "brier": brier_score_loss, "ece": reference_ece}
    for name, oracle in oracles.items():
        found = getattr(bootstrap, name)(y, p).samples
        rows = [np.repeat(np.arange(len(y)), draw[tasks].astype(int)) for draw in bootstrap.draws]
        np.testing.assert_allclose(found, [oracle(y[each], p[each]) for each in rows])


@pytest.mark.parametrize("seed", range(8))
def test_matched_wins_equal_counting_pairs(seed):
    y, p, weights, tasks = sample(seed)
    strata = tasks * 5 + np.random.default_rng(seed).integers(4, size=len(y))
    wins, pairs = ranking.matched_wins(Cases(y == 1, p, weights, tasks, strata), 12)
    pair = np.outer(weights * y, weights * (1 - y)) * (strata[:, None] == strata)
    credit = (p[:, None] > p) + (p[:, None] == p) / 2
    np.testing.assert_allclose(pairs, np.bincount(tasks, pair.sum(1)), atol=1e-9)
    np.testing.assert_allclose(wins, np.bincount(tasks, (pair * credit).sum(1)), atol=1e-9)


def test_intervals_cover_the_truth_with_few_tasks_of_dependent_rows():
    generator = np.random.default_rng(0)
    tasks = np.repeat(np.arange(10), 30)
    y = generator.random((300, 400)) < 0.5
    # Each task has its own separation, so rows alone would give far too narrow an interval.
    scores = y * generator.normal(1, 1, (10, 400))[tasks] + generator.normal(size=y.shape)
    estimate = metrics.TaskBootstrap(tasks, resamples=400).auc(y, scores)
    truth = norm.cdf(1 / np.sqrt(3))
    assert 0.92 <= ((estimate.low < truth) & (truth < estimate.high)).mean() <= 0.99


def test_a_difference_shares_the_resamples():
    y, p, _, tasks = sample(3)
    bootstrap = metrics.TaskBootstrap(tasks)
    first, same_order = bootstrap.auc(y, p), bootstrap.auc(y, p**2)
    assert first.high - first.low > 0.01
    assert (first - same_order).low == (first - same_order).high == pytest.approx(0)


def test_a_few_tasks_give_no_interval():
    y, p, _, tasks = sample(3)
    estimate = metrics.TaskBootstrap(tasks % 4).auc(y, p)
    assert estimate.value > 0.5
    assert np.isnan([estimate.low, estimate.high]).all()


def test_bad_input_says_what_is_wrong():
    y, p, _, tasks = sample(0)
    for message, call in {
        "shape": lambda: metrics.auc(y, p[1:]),
        "holds 2": lambda: metrics.auc(2 * y, p),
        "NaN scores": lambda: metrics.auc(y, np.append(p[1:], np.nan)),
        "logits": lambda: metrics.ece(y, p - 0.5),
        "tasks has 399": lambda: metrics.TaskBootstrap(tasks[1:]).auc(y, p),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(("tasks", "resamples"), [([], 10), ([[1, 2]], 10), ([1, 2], 0)])
def test_a_bootstrap_needs_a_task_a_row_and_a_resample(tasks, resamples):
    with pytest.raises(ValueError, match="one label for each row"):
        metrics.TaskBootstrap(tasks, resamples)


@pytest.mark.parametrize("n_tasks", [100, 130, 250])
@pytest.mark.parametrize("decimals", [1, 8])
def test_resampled_auc_of_many_tasks_matches_scikit_learn(n_tasks, decimals, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_BLOCK_SUMS", 2000)
    generator = np.random.default_rng(n_tasks)
    y, tasks = generator.random(3000) < 0.4, generator.integers(n_tasks, size=3000)
    scores = (y + generator.normal(size=3000)).round(decimals)
    bootstrap = metrics.TaskBootstrap(tasks, resamples=3)
    expected = [roc_auc_score(y, scores, sample_weight=draw[tasks]) for draw in bootstrap.draws]
    assert bootstrap.auc(y, scores).samples == pytest.approx(expected, abs=1e-12)
