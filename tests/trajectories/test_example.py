import runpy
from pathlib import Path

from latentprog.horizon import HorizonResult
from tests.recording.tiny import tiny_model, tiny_tokenizer
from tests.trajectories.samples import said, write

EXAMPLE = Path(__file__).parents[2] / "examples" / "mini_swe_agent_runs.py"


def test_from_runs_and_outcomes_to_a_report(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    rows = ["file,resolved"]
    for task in range(10):
        for won, reply in enumerate(("x" * 200, "def " * 200)):
            data = {
                "trajectory_format": "mini-swe-agent-1",
                "instance_id": f"t{task}",
                "info": {"config": {"model": {"model_name": "writer"}}},
                "messages": [said("user", f"Fix {task}."), said("assistant", reply)],
            }
            write(tmp_path / "runs" / str(won) / f"t{task}.traj.json", data)
            rows.append(f"{won}/t{task}.traj.json,{won}")
    (tmp_path / "outcomes.csv").write_text("\n".join(rows))
    monkeypatch.chdir(tmp_path)
    arguments = "runs outcomes.csv --model model --max-tokens 80 --out out"
    monkeypatch.setattr("sys.argv", ["example", *arguments.split()])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    table = HorizonResult.load("out/results").scores
    assert table.query("predictor == 'probe' and analysis == 'current'")["auc"].min() > 0.9
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "writer wrote 20 of the runs" in report and "20 of the runs were truncated" in report

    monkeypatch.setattr("sys.argv", ["example", "runs", "outcomes.csv", "out/activations"])
    found = runpy.run_path(str(EXAMPLE.with_name("own_baseline_and_probe.py")))
    assert "habits" in found["linear"].baselines
    assert "MLPClassifier" in found["nonlinear"].settings.probe
