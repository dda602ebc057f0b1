"""The matched AUC on plain arrays, and what counts as a tie."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from latentprog import metrics


def sample(seed, n=300):
    generator = np.random.default_rng(seed)
    tasks, steps = generator.integers(10, size=n), generator.integers(4, size=n)
    y = generator.random(n) < generator.random(10)[tasks] ** 2
    return y, (y + tasks + generator.normal(size=n)).round(seed % 3), tasks, steps


def by_pairs(y, scores, tasks, steps, weight_of_task):
    rows = pd.DataFrame({"score": scores, "task": tasks, "step": steps})
    pairs = rows[y].merge(rows[~y], on=["task", "step"])
    credit = (pairs.score_x > pairs.score_y) + (pairs.score_x == pairs.score_y) / 2
    return np.average(credit, weights=weight_of_task[pairs.task]), pairs.task.nunique()


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_counting_pairs_in_every_resample(seed):
    y, scores, tasks, steps = sample(seed)
    bootstrap = metrics.TaskBootstrap(tasks, resamples=4, seed=seed)
    expected = [by_pairs(y, scores, tasks, steps, draw) for draw in bootstrap.draws]
    found = bootstrap.auc(y, scores, strata=np.column_stack([tasks, steps]))
    assert found.samples == pytest.approx([auc for auc, _ in expected])
    assert found.n_tasks == expected[0][1]
    named = [(f"task {task}", step) for task, step in zip(tasks, steps, strict=True)]
    for strata in (named, pd.Series(named), pd.DataFrame(named), torch.tensor(4 * tasks + steps)):
        assert metrics.auc(y, scores, strata=strata) == pytest.approx(found.value)


def test_no_pair_is_nan_and_a_stratum_across_tasks_cannot_be_resampled():
    y, scores, tasks, steps = sample(0)
    assert np.isnan(metrics.auc(y, scores, strata=y))
    with pytest.raises(ValueError, match="several tasks"):
        metrics.TaskBootstrap(tasks).auc(y, scores, strata=steps)
    with pytest.raises(ValueError, match="one label for each of 300 rows"):
        metrics.auc(y, scores, strata=steps[1:])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e9])
def test_rounding_is_a_tie_at_any_scale_and_a_real_difference_is_not(dtype, scale):
    y, _, tasks, _ = sample(1)
    level = (scale * (tasks - 4)).astype(dtype)  # one task's is 0
    rounded = level + y * dtype(2 * scale * np.finfo(dtype).eps)
    assert (rounded != level).any()
    assert metrics.auc(y, rounded, strata=tasks) == 0.5
    assert metrics.auc(y, rounded) == metrics.auc(y, level)
    assert metrics.TaskBootstrap(tasks).auc(y, rounded).value == pytest.approx(
        metrics.auc(y, level)
    )
    assert metrics.auc(y, level + y * dtype(1e-4 * scale), strata=tasks) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda z: (1 + 1e-3 * z).astype(np.float32),  # every neighbour is within rounding
        lambda z: np.exp(8 * z - 40).astype(np.float32),  # probabilities down to 1e-30
        lambda z: np.where(np.abs(z) > 2, np.sign(z) * 1e30, z),
    ],
)
def test_crowded_tiny_and_huge_scores_keep_their_order(make):
    generator = np.random.default_rng(0)
    y = generator.random(100_000) < 0.5
    scores = make(y + generator.normal(size=len(y)))
    assert metrics.auc(y, scores) == pytest.approx(roc_auc_score(y, scores), abs=1e-6)


def test_infinite_scores_rank_last_and_first():
    assert metrics.auc([0, 0, 1, 1, 0], [-np.inf, 1, 2, np.inf, np.inf]) == pytest.approx(4.5 / 6)


def test_means_and_shares_equal_repeating_the_drawn_tasks():
    _, values, tasks, steps = sample(2)
    values[tasks == 3] = np.nan
    bootstrap, by_task = metrics.TaskBootstrap(tasks, 3), pd.Series(values).groupby(tasks).mean()
    mean, share = bootstrap.mean(values), bootstrap.share(steps == 0, steps < 2)
    for number, draw in enumerate(bootstrap.draws.astype(int)):
        assert mean.samples[number] == pytest.approx(by_task.repeat(draw).mean())
        drawn = np.repeat(steps, draw[tasks])
        assert share.samples[number] == pytest.approx((drawn == 0).sum() / (drawn < 2).sum())
    assert (mean.n_tasks, share.n_tasks) == (9, 10)
    assert bootstrap.mean(by_task[::-1], by_task.index[::-1]).samples == pytest.approx(mean.samples)
    with pytest.raises(ValueError, match="no task"):
        bootstrap.mean([1.0], tasks=[10])
