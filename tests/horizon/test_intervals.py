"""A sweep's intervals, against resampling the test tasks by hand with scikit-learn's AUC."""

import numpy as np
import pytest
from scipy.stats import norm, t
from sklearn.metrics import roc_auc_score

from tests.horizon.planted import K_MAX, cell, row_table, sweep

RESAMPLES, SEED, K = 81, 3, 2  # of 81 sorted values, the 3rd and the 79th are the percentiles


@pytest.fixture(scope="module", params=[None, 3], ids=["one split", "cross-fitted"])
def swept(request, study):
    return sweep(*study, folds=request.param, resamples=RESAMPLES, seed=SEED)


def scored_rows(study, result, matched):
    """The test rows that count at K, with their label then, their fold and the probe's score."""
    x, rows = row_table(*study)
    ahead = [run.labels("solved")[step:] for run, step in zip(rows.run, rows.t, strict=True)]
    rows["y"] = [labels[K] if len(labels) > K else np.nan for labels in ahead]
    counts = [len(a) > K and not a[:K].any() if matched else len(a) > K_MAX for a in ahead]
    for number, fold in enumerate(result.split):
        tested = rows.task.isin(fold.test)
        probe = result.probe("solved", K, matched=matched, fold=number)
        rows.loc[tested, ["fold"]] = number
        rows.loc[tested, ["score"]] = probe.decision_function(x[tested])
    return rows[counts].dropna(subset="fold")


def times_drawn(result):
    """How often each tested task counts: in the data, then in each resample."""
    tasks = [task for fold in result.split for task in fold.test]
    drawn = np.random.default_rng(SEED).integers(len(tasks), size=(RESAMPLES, len(tasks)))
    samples = [np.arange(len(tasks)), *drawn]
    return [{task: np.sum(sample == n) for n, task in enumerate(tasks)} for sample in samples]


def interval(samples, n_tasks, result):
    stretch = t.ppf(0.975, n_tasks - 1) / norm.ppf(0.975) * np.sqrt(n_tasks / (n_tasks - 1))
    if len(result.split) > 1:
        trained, validated = (sum(len(fold[part]) for fold in result.split) for part in (0, 1))
        assert np.sqrt(1 + trained / (trained + validated)) == pytest.approx(1.35, abs=0.01)
        stretch *= np.sqrt(1 + trained / (trained + validated))
    value, resampled = samples[0], samples[1:]
    return value, *(value + stretch * (np.percentile(resampled, [2.5, 97.5]) - value))


def test_pooled_intervals_and_leads(study, swept):
    rows = scored_rows(study, swept, matched=False)

    def samples(column):
        folds = [own for _, own in rows.groupby("fold")]
        return np.array(
            [
                np.mean([roc_auc_score(f.y, f[column], sample_weight=f.task.map(n)) for f in folds])
                for n in times_drawn(swept)
            ]
        )

    n_tasks = rows.groupby("y").task.nunique().min()
    probe, persistence = samples("score"), samples("label")
    found = cell(swept, "pooled", K)[["auc", "auc_low", "auc_high"]]
    assert list(found) == pytest.approx(interval(probe, n_tasks, swept), abs=1e-4)
    found = cell(swept, "pooled", K, "persistence")[["lead", "lead_low", "lead_high"]]
    assert list(found) == pytest.approx(interval(probe - persistence, n_tasks, swept), abs=1e-4)


def test_matched_intervals_count_the_pairs_of_all_folds(study, swept):
    rows = scored_rows(study, swept, matched=True)
    pairs = rows[rows.y == 1].merge(rows[rows.y == 0], on=["task", "t"])
    wins = pairs.score_x > pairs.score_y
    samples = np.array([np.average(wins, weights=pairs.task.map(n)) for n in times_drawn(swept)])
    value, low, high = interval(samples, pairs.task.nunique(), swept)
    found = cell(swept, "matched", K)[["auc", "auc_low", "auc_high"]]
    assert list(found) == pytest.approx([value, low, min(high, 1)], abs=1e-4)
    # Persistence ties on every matched pair.
    found = cell(swept, "matched", K, "persistence")[["lead", "lead_low", "lead_high"]]
    assert list(found) == pytest.approx([value - 0.5, low - 0.5, high - 0.5], abs=1e-4)
