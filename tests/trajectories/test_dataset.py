import subprocess
import sys

import numpy as np
import pytest

from latentprog.trajectories import ProgramVersion, Trajectory, TrajectoryDataset
from tests.trajectories.samples import full_run, plain


@pytest.fixture
def runs():
    versions = [ProgramVersion(step, well_formed=step != 0) for step in (-1, 0, 2)]
    return TrajectoryDataset(
        [
            Trajectory("a", task_id="t", n_steps=4, model="m1", versions=versions),
            Trajectory("b", task_id="t", n_steps=2, model="m1", metadata={"seed": 1}),
            Trajectory("c", n_steps=50, model="m2"),
        ]
    )


def test_indexing_and_filtering(runs):
    assert runs["b"] is runs[1] is runs[-2]
    assert "b" in runs and runs[0] in runs and "z" not in runs
    assert [run.id for run in runs[1:].filter(lambda run: run.n_steps < 9)] == ["b"]
    assert (
        repr(runs) == "TrajectoryDataset(runs=3, tasks=1, steps=56, properties=['well_formedness'])"
    )
    with pytest.raises(KeyError, match="No run has the id 'z'"):
        runs["z"]


def test_duplicate_ids_are_refused():
    with pytest.raises(ValueError, match=r"duplicates: \['task-1/0'\]"):
        TrajectoryDataset([full_run(), full_run()])


def test_a_missing_task_id_is_asked_for(runs):
    with pytest.raises(ValueError, match=r"'c' has no task id \(1 of 3.*with_task_ids"):
        runs.by_task()
    tasks = runs.with_task_ids({"c": "u"}).by_task()
    assert {task: len(rollouts) for task, rollouts in tasks.items()} == {"t": 2, "u": 1}
    assert list(runs.with_task_ids(lambda run: run.model).by_task()) == ["m1", "m2"]


def test_labels_by_step_by_run_and_left_out(runs):
    labelled = runs.with_labels("p", {"a": [0, 0, None, 1], "b": True}).with_labels("p", {"b": 0})
    assert [plain(run.labels("p"))[:4] for run in labelled] == [[0, 0, None, 1], [0, 0], [None] * 4]
    assert plain(runs.with_labels("long", lambda run: run.n_steps > 2)["b"].labels("long")) == [
        0,
        0,
    ]
    with pytest.raises(ValueError, match=r"not ids of runs.*'t'"):
        runs.with_labels("p", {"t": 1})


def test_an_own_property_reaches_every_run(runs):
    labelled = runs.with_property("late", lambda version, e0: version.step > 1)
    assert [plain(run.labels("late")) for run in labelled[:2]] == [[0, 0, 0, 1], [None, None]]


def test_summary(runs):
    assert runs.summary().loc["all"].to_dict() == {
        "runs": 3,
        "tasks": 1,
        "steps": 56,
        "median_steps": 4,
        "runs_50_steps": 1,
        "edits": 2,
        "runs_2_edits": 1,
        "median_edits": 2,
        "well_formedness": 2 / 4,
        "well_formedness_known": 4 / 56,
    }
    by_model = runs.summary("model")
    assert by_model["steps"].to_dict() == {"m1": 6, "m2": 50}
    assert np.isnan(by_model.loc["m2", "well_formedness"])
    assert by_model.loc["m2", ["edits", "runs_2_edits", "median_edits"]].isna().all()
    assert ["edits=unknown" in repr(run) for run in runs] == [False, True, True]
    assert runs.summary("seed")["runs"].tolist() == [2, 1]
    assert TrajectoryDataset([]).summary().loc["all", "runs"] == 0
    with pytest.raises(ValueError, match=r"Choose from.*seed"):
        runs.summary("sede")


def test_runs_need_no_torch():
    code = "import sys, latentprog.trajectories; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_figure_says_unknown_for_runs_without_versions(runs):
    from latentprog.plots import dataset_statistics

    figure = dataset_statistics({"replayed": runs[:1], "bare": runs[1:]})
    assert [text.get_text() for text in figure.axes[2].texts if text.get_text()] == [
        "50%",
        "unknown",
    ]
