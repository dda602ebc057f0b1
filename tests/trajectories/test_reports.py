"""Reports in the layouts that SWE-bench's tools leave, with outcomes that are planted."""

import random
import shutil

import pytest

from tests.trajectories.samples import chat, load, plain, write

TASKS = ("t1", "t2", "t3")
PLACES = {
    "beside the runs": lambda name, task: f"runs/{name}/gpt-4.1.eval.json",
    "apart": lambda name, task: f"reports/gpt-4.1.{name}.json",
    "flat": lambda name, task: f"runs/{name}/{task}/report.json",
    "flat and apart": lambda name, task: f"logs/{name}/{task}/report.json",
    "the harness's logs": lambda name, task: f"runs/{name}/logs/x/model/{task}/report.json",
}


def summary(won, lost=()):
    return {"resolved_ids": list(won), "unresolved_ids": list(lost)}


def rollouts(root, name, tasks=TASKS):
    for task in tasks:
        write(root / "runs" / name / task / f"{task}.traj.json", chat(task=task))


def plant(root, layout, count=25):
    """Folders of repeated runs, of which the first has no report."""
    truth, coin = {}, random.Random(0)
    for number in range(count):
        name = f"run_{number}"
        rollouts(root, name)
        write(root / "runs" / name / "preds.json", {task: {"model_patch": ""} for task in TASKS})
        (root / "runs" / name / "agent.log").write_text("resolved")
        won = {task: coin.random() < 0.5 if number else None for task in TASKS}
        truth |= {f"{name}/{task}/{task}": won[task] for task in TASKS}
        for task in TASKS if number else ():
            flat = {"resolved": won[task], "tests_status": {}}
            report = flat if "flat" in layout else {task: flat}
            if layout in ("beside the runs", "apart"):
                report = summary(filter(won.get, TASKS), (t for t in TASKS if not won[t]))
            write(root / PLACES[layout](name, task), report)
    return truth


def resolved(runs, outcomes):
    return {run.id: plain(run.labels("resolved"))[0] for run in runs.with_outcomes(outcomes)}


@pytest.mark.parametrize("layout", PLACES)
def test_25_folders_take_two_lines_and_one_warning(tmp_path, caplog, layout):
    truth = plant(tmp_path, layout)
    runs = load(tmp_path / "runs")
    assert resolved(runs, tmp_path) == truth
    assert [record.message[:29] for record in caplog.records] == ["3 of 75 runs have no outcome,"]
    reports = (path for path in tmp_path.rglob("*.json") if '"resolved' in path.read_text())
    assert resolved(runs, reports) == truth
    runs.save(tmp_path / "saved.jsonl")
    assert resolved(load(tmp_path / "saved.jsonl"), tmp_path) == truth


@pytest.mark.parametrize("layout", PLACES)
def test_runs_never_take_the_reports_of_rollouts_that_were_not_loaded(tmp_path, layout):
    truth = plant(tmp_path, layout, 3)
    own = resolved(load(tmp_path / "runs" / "run_1"), tmp_path)
    assert own == {id[6:]: won for id, won in truth.items() if id.startswith("run_1")}
    some = load(tmp_path / "runs").filter(lambda run: run.id != "run_1/t2/t2")
    assert resolved(some, tmp_path) == {run.id: truth[run.id] for run in some}
    with pytest.raises(ValueError, match="None of the"):
        load(tmp_path / "runs" / "run_0").with_outcomes(tmp_path)


def test_a_report_that_could_be_anyones_is_left_out_with_the_reason(tmp_path, caplog):
    rollouts(tmp_path, "a")
    rollouts(tmp_path, "b", TASKS[:2])
    write(tmp_path / "runs" / "b" / "report.json", summary(["t1", "t3"]))
    write(tmp_path / "stray.json", summary(TASKS))
    runs = load(tmp_path / "runs")
    assert list(resolved(runs, tmp_path).values()) == [None, None, None, 1, None]
    assert "stray.json is left out" in caplog.text
    assert resolved(runs, tmp_path / "runs" / "b" / "report.json")["b/t1/t1"] == 1
    with pytest.raises(ValueError, match="were not loaded"):
        load(tmp_path / "runs" / "a").with_outcomes(tmp_path)


def test_reports_that_disagree_or_are_cut_short_give_unknown(tmp_path, caplog):
    rollouts(tmp_path, "a")
    runs, folder = load(tmp_path), tmp_path / "runs" / "a"
    write(folder / "first.json", summary(TASKS))
    write(folder / "second.json", summary(["t1"], ["t2", "t3"]) | {"infra_failure_ids": ["t3"]})
    (folder / "third.json").write_text('{"resolved_ids": [')
    assert list(resolved(runs, tmp_path).values()) == [1, None, 1]
    (warning,) = caplog.records
    assert "disagree on 1 runs" in warning.message
    assert "third.json cannot be read" in warning.message
    (tmp_path / "elsewhere").mkdir()
    for name in ("first.json", "second.json"):
        shutil.move(folder / name, tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="disagree"):
        runs.with_outcomes(tmp_path / "elsewhere")


def test_a_flat_report_in_a_trials_folder(tmp_path):
    for trial, won in (("first", True), ("second", False)):
        write(tmp_path / "t1" / trial / "run.json", chat())
        write(tmp_path / "t1" / trial / "report.json", {"resolved": won})
    assert list(resolved(load(tmp_path), tmp_path).values()) == [1, 0]


def test_real_reports_and_tables(shared):
    runs = load(shared / "trajectories" / "messages" / "swe-smith-xml.jsonl")
    reports = shared / "eval-logs" / "swe-smith"
    found = resolved(runs, reports)
    assert list(found.values()).count(None) == 1
    for run in runs:
        if (report := reports / run.task_id / "report.json").exists():
            assert found[run.id] == ('"resolved": true' in report.read_text())
            assert resolved(runs, report)[run.id] == found[run.id]
    sample = shared / "trajectories" / "swebench-sample"
    assert sum(resolved(load(sample), sample).values()) == 65
