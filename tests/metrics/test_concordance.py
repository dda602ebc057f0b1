import numpy as np
import pytest
from scipy.stats import somersd

import latentprog as lp


def by_counting(y, scores, weights, strata):
    pairs = (y[:, None] > y) * (strata[:, None] == strata) * np.outer(weights, weights)
    return (pairs * (1 + np.sign(scores[:, None] - scores)) / 2).sum() / pairs.sum()


@pytest.mark.parametrize("seed", range(8))
def test_it_equals_a_count_of_all_pairs_in_every_resample(seed):
    generator = np.random.default_rng(seed)
    n_tasks = [6, 150][seed % 2]
    tasks, weights = generator.integers(n_tasks, size=400), generator.random(400)
    y = generator.normal(size=400).round(seed // 2)
    scores = (y + generator.normal(size=400)).round(1)
    y[::17] = np.nan
    bootstrap = lp.metrics.TaskBootstrap(tasks, resamples=5)
    for strata in (None, 2 * tasks + generator.integers(2, size=400)):
        same = np.zeros(400) if strata is None else strata
        found = lp.metrics.concordance(y, scores, weights, strata=strata)
        assert found == pytest.approx(by_counting(y, scores, weights, same))
        # A task that is drawn twice has twice its inner pairs, and not four times.
        counts = bootstrap.draws[:, bootstrap.places(tasks)] ** (1 if strata is None else 0.5)
        expected = [by_counting(y, scores, own, same) for own in counts]
        np.testing.assert_allclose(
            bootstrap.concordance(y, scores, strata=strata).samples, expected
        )


def test_it_is_somers_d_and_on_binary_labels_the_auc():
    generator = np.random.default_rng(0)
    y, tasks = generator.poisson(2, 300), np.arange(300) // 10
    scores = y + generator.normal(size=300)
    assert lp.metrics.concordance(y, scores) == pytest.approx(
        (1 + somersd(y, scores).statistic) / 2
    )
    bootstrap = lp.metrics.TaskBootstrap(tasks)
    ours, auc = bootstrap.concordance(7 * (y > 4), scores), bootstrap.auc(y > 4, scores)
    assert (ours.value, ours.low, ours.high) == pytest.approx((auc.value, auc.low, auc.high))


def test_a_constant_has_no_concordance():
    assert np.isnan(lp.metrics.concordance([2.5] * 9, range(9)))
    assert np.isnan(lp.metrics.TaskBootstrap(range(9)).concordance([2.5] * 9, range(9)).value)
