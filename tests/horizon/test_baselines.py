import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import latentprog as lp
from latentprog.horizon import BASELINES
from latentprog.horizon.row_choice import ChosenRows
from latentprog.horizon.timeline import Timeline
from latentprog.trajectories import Message
from tests.horizon.planted import K_MAX, cell, flat, row_table, sweep


def with_text(run, prompt, output_after):
    messages = [Message("user", prompt)]
    for step in range(run.n_steps):
        messages += [Message("assistant", "edit"), Message("tool", output_after(step))]
    return run.replace(messages=messages)


def test_forecasts_equal_their_definitions(study, result):
    x, rows = row_table(*study)
    test = rows.task.isin(result.split[0].test) & (rows.t + K_MAX < 12)
    later = [
        run.labels("solved")[t + 2] for run, t in zip(rows.run[test], rows.t[test], strict=True)
    ]
    now = {"persistence": rows.label[test]}
    now["current state"] = result.probe("solved").decision_function(x[test])
    for name, scores in now.items():
        found = cell(result, "pooled", 2, name)
        assert found.auc == pytest.approx(roc_auc_score(later, scores))
        assert found.lead == pytest.approx(cell(result, "pooled", 2).auc - found.auc, abs=1e-6)
        assert found.lead_low < found.lead < found.lead_high


def test_confounds_score_when_pooled_and_exactly_chance_when_matched(result):
    for name in ("persistence", "position"):
        assert cell(result, "pooled", 2, name).auc > 0.6
        assert cell(result, "matched", 2, name).auc == pytest.approx(0.5, abs=1e-6)
    assert cell(result, "pooled", 2, "prompt only (first row)").auc > 0.6


def test_all_baselines_see_the_probes_rows_or_say_why_not(result):
    for name in BASELINES:
        found = cell(result, "pooled", 1, name)
        if name in ("prompt only (text)", "last output"):
            assert np.isnan(found.auc)
            assert found.reason == "not available: its input is absent"
        else:
            assert found.rows == cell(result, "pooled", 1).rows


def test_text_baselines_read_the_prompt_and_only_outputs_already_seen(study):
    store, runs = study
    rate = {task: np.mean([r.labels("solved") for r in rs]) for task, rs in runs.by_task().items()}

    def texts(run):
        solved = [*run.labels("solved"), 1]
        prompt = (
            "an easy bug" if rate[run.task_id] > np.median(list(rate.values())) else "a hard bug"
        )
        return with_text(run, prompt, lambda step: f"{int(not solved[step + 1])} failed")

    result = sweep(store, map(texts, runs))
    assert cell(result, "current", 0, "last output").auc == 1
    assert cell(result, "matched", 1, "last output").auc == 0.5  # that output is yet to come
    assert cell(result, "current", 0, "prompt only (text)").auc > 0.6
    assert cell(result, "matched", 1, "prompt only (text)").auc == 0.5
    assert "no better than the last output (1.00)" in flat(result)


def test_shuffles_lose_the_signal_on_average(study):
    found = [sweep(*study, k_max=0, seed=seed, matched=False, layers=[2]) for seed in range(10)]
    mean = {
        name: np.mean([cell(each, "current", 0, name).auc for each in found])
        for name in ("probe", "token shuffle", "run shuffle")
    }
    assert mean["token shuffle"] == pytest.approx(0.5, abs=0.1)
    assert 0.55 < mean["run shuffle"] < mean["probe"] - 0.1  # position survives it


@pytest.mark.parametrize("seed", range(5))
def test_the_run_shuffle_stretches_the_labels_of_another_training_task(tmp_path, seed):
    generator = np.random.default_rng(seed)
    store, runs = lp.ActivationStore.create(tmp_path / "store"), []
    for number in range(12):
        steps = 2 * generator.integers(1, 6)
        # Each property marks the second half of one task's runs.
        labels = {f"t{t}": (np.arange(steps) >= steps / 2) * (t == number % 4) for t in range(4)}
        runs.append(
            lp.Trajectory.from_labels(f"r{number}", task_id=f"t{number % 4}", labels=labels)
        )
        store.add(f"r{number}", {1: np.ones((steps, 2))}, steps=np.arange(steps))
    timeline = Timeline(ChosenRows(store), runs, list(labels), "next_step")
    part = timeline.part(["t0", "t1", "t2"])
    shuffled = timeline.labels_of_other_tasks(part, generator)
    for number in part.runs:
        given = {task: values[timeline.run == number] for task, values in shuffled.items()}
        (donor,) = (task for task, values in given.items() if values.any())
        assert donor not in (runs[number].task_id, "t3")
        np.testing.assert_array_equal(given[donor], runs[number].labels(runs[number].task_id))


def test_a_fold_without_a_probe_gives_no_baseline_either(study):
    store, runs = study
    one_task = [run if run.task_id == "task0" else run.with_labels("solved", 0) for run in runs]
    result = sweep(store, one_task, folds=3)
    for name in ("probe", "persistence"):
        assert np.isnan(cell(result, "pooled", 1, name).auc)
        assert "training rows have one class" in cell(result, "pooled", 1, name).reason
