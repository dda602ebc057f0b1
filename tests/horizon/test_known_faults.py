"""The faults that the paper's authors found in their own analysis, and why each cannot recur.

The one about a chat template that failed unnoticed is tested with the recorder.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import latentprog as lp
from latentprog.horizon import Fold, split_tasks
from tests.horizon.planted import cell, sweep


def relabelled(runs, tasks, relabel):
    return [
        run.with_labels("solved", relabel(run.labels("solved"))) if run.task_id in tasks else run
        for run in runs
    ]


def test_rows_keep_their_true_steps_however_uneven(tmp_path):
    generator = np.random.default_rng(0)
    store, runs = lp.ActivationStore.create(tmp_path / "store"), []
    for number in range(20):
        labels = generator.integers(2, size=8)
        steps = np.repeat(np.arange(8), generator.choice([0, 1, 30], 8))
        store.add(f"r{number}", {1: np.roll(labels, -2)[steps, None] * 1.0}, steps=steps)
        runs.append(
            lp.Trajectory.from_labels(f"r{number}", task_id=number, labels={"solved": labels})
        )
    result = sweep(store, runs, folds=4, baselines=False)
    assert [cell(result, "pooled", k).auc == 1 for k in range(4)] == [False, False, True, False]


@pytest.mark.parametrize("folds", [None, 2, 5])
@pytest.mark.parametrize("count", [5, 7, 100])
def test_the_split_is_by_whole_task_id(folds, count):
    tasks = [f"django__django-{number}" for number in range(count)]
    split = split_tasks(tasks * 2, folds)
    assert split == split_tasks(tasks[::-1], folds)
    for fold in split:
        assert all(fold)
        assert sorted(fold.train + fold.validation + fold.test) == sorted(tasks)
    if folds:
        assert sorted(task for fold in split for task in fold.test) == sorted(tasks)
    elif count == 100:
        assert list(map(len, split[0])) == [70, 15, 15]


def test_a_split_that_leaks_is_refused(study, result):
    train, validation, test = result.split[0]
    with pytest.raises(ValueError, match="leaks"):
        lp.HorizonSweep(1).run(*study, split=[Fold(train + test[:1], validation, test)])


@pytest.mark.parametrize("folds", [None, 3])
def test_test_labels_change_no_weight_layer_or_l2(study, folds):
    store, runs = study
    before = sweep(store, runs, folds=folds, baselines=False)
    flipped = relabelled(runs, before.split[0].test, lambda labels: 1 - labels)
    after = sweep(store, flipped, folds=folds, baselines=False)
    old, new = before.fold_probes[0], after.fold_probes[0]
    np.testing.assert_array_equal(old.layers, new.layers)
    for layer in store.layers:
        np.testing.assert_equal(vars(old.fits[layer]), vars(new.fits[layer]))


def test_controls_are_scored_on_the_real_test_labels(study, result):
    store, runs = study
    flipped = sweep(store, relabelled(runs, result.split[0].test, lambda labels: 1 - labels))
    for name in ("probe", "token shuffle", "run shuffle", "position"):
        before, after = (cell(each, "pooled", 1, name).auc for each in (result, flipped))
        assert after == pytest.approx(1 - before, abs=1e-6)


@pytest.mark.parametrize(("part", "reason"), [("test", "test rows"), ("train", "training rows")])
def test_one_class_is_nan_with_a_reason(study, result, part, reason):
    store, runs = study
    found = sweep(store, relabelled(runs, getattr(result.split[0], part), np.zeros_like))
    assert np.isnan(cell(found, "current", 0).auc)
    assert f"{reason} have one class" in cell(found, "current", 0).reason
    assert found.horizon("solved").pooled is None
    assert "undefined" in str(found)


def test_a_one_class_validation_set_and_few_tasks_are_flagged(study, result):
    store, runs = study
    found = cell(
        sweep(store, relabelled(runs, result.split[0].validation, np.zeros_like)), "pooled", 1
    )
    assert np.isnan(found.validation_auc)
    assert "validation set has one class" in found.reason
    assert found.underpowered
    assert not cell(sweep(store, runs, folds=3, baselines=False), "pooled", 1).underpowered


def test_each_horizon_has_its_own_probe_which_knows_it(result):
    probes = [result.probe("solved", k) for k in range(3)]
    assert [(p.model, p.layer, p.property, p.k) for p in probes] == [
        ("planted", 2, "solved", k) for k in range(3)
    ]
    # Feature 2 + k is planted as the sign of a change k steps on.
    assert probes[1].coef_[0, 4] < 0.1 < probes[2].coef_[0, 4]


def test_transfer_and_its_reference_share_one_auc(study, result):
    found = result.transfer(*study, progress=False).to_frame().iloc[0]
    assert found.transferred == pytest.approx(cell(result, "current", 0).auc, abs=1e-6)
    assert found["drop"] == pytest.approx(0, abs=1e-4)


def test_every_window_has_the_same_split_and_every_k_the_same_rows(study, result):
    longer = sweep(*study, k_max=9, baselines=False)
    assert longer.split == result.split
    assert {cell(longer, "pooled", k).rows for k in range(10)} == {9 * 6 * 3 * 2}


def test_sweeps_that_share_a_folder_do_not_overwrite_each_other(study, result, tmp_path):
    def run(k_max):
        found = lp.HorizonSweep(k_max).run(*study, checkpoints=tmp_path, progress=False)
        found.save(tmp_path / "result")
        return found

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(run, [3, 1, 3]))
    for same in (found[0], found[2]):
        pd.testing.assert_frame_equal(same.to_frame(), result.to_frame())
    saved = lp.HorizonResult.load(tmp_path / "result")
    assert any(saved.to_frame().equals(each.to_frame()) for each in found)
