"""What a sweep refuses, and what its result says, stores and resumes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score

import latentprog as lp
from latentprog.trajectories import ProgramVersion
from tests.horizon.planted import SIGNAL_LAYER, cell, flat, planted_study, row_table, sweep

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_bad_input_gives_the_counts_and_the_remedy(study):
    store, runs = study
    stranger = lp.Trajectory.from_labels("stranger", task_id="t", labels={"solved": [0, 1]})
    for message, call in {
        "empty": lambda: sweep(store, []),
        "duplicates": lambda: sweep(store, [*runs, runs[0]]),
        "stranger": lambda: sweep(store, [*runs, stranger]),
        "task id": lambda: sweep(store, [runs[0].replace(task_id=None), *runs[1:]]),
        r"too few tasks to split: 2\b": lambda: sweep(store, runs[:12]),
        "lower folds": lambda: sweep(store, runs[:30], folds=6),
        r"k_max=12 leaves too few rows: 0 of 8,640.*try 6": lambda: sweep(store, runs, 12),
        r"layers \(1, 2\), but not \[7\]": lambda: sweep(store, runs, layers=[7]),
        "no property 'slved'": lambda: sweep(store, runs, properties=["slved"]),
        "No run has any labels": lambda: sweep(store, [run.replace(labels={}) for run in runs]),
        "timing must": lambda: lp.HorizonSweep(timing="later"),
        "k_max must": lambda: lp.HorizonSweep(-1),
        "folds must": lambda: lp.HorizonSweep(folds=1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_one_rollout_a_task_leaves_the_matched_horizon_undefined(study):
    store, runs = study
    result = sweep(store, runs[::6], folds=3)
    horizon = result.horizon("solved")
    assert (horizon.pooled, horizon.matched) == (3, None)
    assert "no matched pair" in horizon.reason
    assert "one rollout a task (60 runs)" in flat(result)


def test_an_outcome_is_the_same_label_at_every_horizon(study):
    store, runs = study
    result = sweep(store, [run.with_labels("solved", run.labels("solved")[-1]) for run in runs])
    assert len({cell(result, "pooled", k).auc for k in range(4)}) == 1
    assert result.horizon("solved").matched is None


def test_the_summary_leads_with_a_sentence_and_gives_the_tables_figures(result):
    now, horizon, text = cell(result, "current", 0), result.horizon("solved"), flat(result)
    assert f"solved: Reads the present program (AUC {now.auc:.2f})" in text
    assert "Looks at least 2 steps ahead, beyond the observer." in text
    auc = f"{now.auc:.2f} [{now.auc_low:.2f}, {now.auc_high:.2f}]"
    # The next k is underpowered, so each horizon is a lower bound.
    assert f"solved 2 {auc} * ≥ 2 ≥ 2 ≥ 3 {horizon.largest_gain:.3f} at k=3" in text
    assert "The runs have no text" in text


def test_a_probe_that_does_not_converge_is_flagged(study):
    with pytest.warns(ConvergenceWarning):
        result = sweep(*study, max_iter=0, baselines=False)
    assert not cell(result, "current", 0).converged
    assert "did not converge" in flat(result)


def test_a_saved_result_loads_whole(result, tmp_path):
    result.save(tmp_path)
    loaded = lp.HorizonResult.load(tmp_path)
    for table in ("scores", "reliability", "step_scores", "observer_weights"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(result, table))
    for field in ("settings", "source", "split", "examples"):
        assert getattr(loaded, field) == getattr(result, field)
    np.testing.assert_equal(vars(loaded.probe("solved", 2)), vars(result.probe("solved", 2)))


def test_opens_version_1(tmp_path):
    result = lp.HorizonResult.load(FIXTURES / "horizon-result-v1")
    assert result.horizon("solved").layer == result.probe("solved").layer == SIGNAL_LAYER
    assert cell(result, "current", 0).auc > 0.7
    assert len(result.examples[0].steps) == 6
    horizon = result.horizon("solved")
    assert horizon.controlled is None and horizon.pooled is not None
    assert "no controlled horizon" in horizon.explained_by
    assert "no controlled horizon" in flat(result)
    for refused in (lambda: result.compare(result), lambda: result.by_step("solved")):
        with pytest.raises(ValueError, match="earlier release"):
            refused()

    # Saved again, it is still the same result, and still knows what it lacks.
    result.save(tmp_path)
    again = lp.HorizonResult.load(tmp_path)
    assert (str(again), again.examples) == (str(result), result.examples)
    assert "no controlled horizon" in again.report(tmp_path / "report.html").read_text()


def test_opens_version_2():
    result = lp.HorizonResult.load(FIXTURES / "horizon-result-v2")
    assert (result.horizon("solved").controlled, result.horizon("solved").pooled) == (0, 1)
    assert result.by_step("resolved").to_frame()["tasks"][0] > 0
    assert not result.compare(result).to_frame()["difference"].any()


def test_a_sweep_resumes_and_never_reuses_what_changed(study, result, tmp_path):
    store, runs = study

    def run(runs):
        return lp.HorizonSweep(3).run(store, runs, checkpoints=tmp_path, progress=False)

    run(runs)
    lost, *kept = sorted(tmp_path.rglob("*.safetensors"))
    lost.unlink()
    written = [path.stat().st_mtime_ns for path in kept]
    pd.testing.assert_frame_equal(run(runs).to_frame(), result.to_frame())
    assert [path.stat().st_mtime_ns for path in kept] == written
    reversed_runs = [each.with_labels("solved", each.labels("solved")[::-1]) for each in runs]
    pd.testing.assert_frame_equal(
        run(reversed_runs).to_frame(), sweep(store, reversed_runs).to_frame()
    )


def test_transfer_leaves_out_seen_tasks_and_keeps_the_probe(result, tmp_path):
    store, runs = planted_study(
        tmp_path / "s", 2, "planted", tasks=80, rollouts=2, steps=12, seed=1
    )
    found = result.transfer(store, runs, seed=5, progress=False).to_frame().iloc[0]
    tested = set(lp.horizon.split_tasks(runs.by_task(), seed=5)[0].test)
    unseen = tested.difference(result.split[0].train, result.split[0].validation)
    assert 0 < found.tasks == len(unseen) == len(tested) - found.excluded_tasks < len(tested)
    x, rows = row_table(store, runs.filter(lambda run: run.task_id in unseen))
    expected = roc_auc_score(rows.label, result.probe("solved").decision_function(x))
    assert found.transferred == pytest.approx(expected)


def test_transfer_refuses_another_model_or_layer(result, tmp_path):
    with pytest.raises(ValueError, match="different model"):
        result.transfer(*planted_study(tmp_path / "a", model="other", tasks=4, rollouts=1))
    store = lp.ActivationStore.create(tmp_path / "b", model="planted")
    store.add("r", {1: np.ones((1, 16))}, steps=[0])
    with pytest.raises(ValueError, match="reads layer 2"):
        result.transfer(
            store, [lp.Trajectory.from_labels("r", task_id="t", labels={"solved": [1]})]
        )


@pytest.mark.parametrize("method", ["pca", "umap"])
def test_a_latent_trajectory_pools_the_rows_of_each_program_version(study, method):
    if method == "umap":
        pytest.importorskip("umap")
    store, runs = study
    run = runs[0].replace(versions=[ProgramVersion(step) for step in (-1, 0, 2, 3, 8, 11)])
    path = lp.latent_trajectory(store, run, SIGNAL_LAYER, method=method)
    assert path.points.first_step.tolist() == [0, 1, 3, 4, 9]
    np.testing.assert_allclose(path.means[1], store.rows(run.id, SIGNAL_LAYER)[2:6].mean(0), 1e-5)
    assert path.points[["x", "y"]].std().gt(0).all()
    with pytest.raises(ValueError, match="more edits"):
        lp.latent_trajectory(store, runs[0], SIGNAL_LAYER)
