import sys

import latentprog as lp
from latentprog.demo import horizon


def test_the_quick_demo_reads_real_runs_starts_no_sandbox_and_reuses_its_rows(tmp_path, capsys):
    started, is_watching = [], True

    def watch(event, arguments):
        if is_watching and event == "subprocess.Popen":
            started.append(str(arguments[1]))

    sys.addaudithook(watch)
    horizon.main(["--quick", "--out", str(tmp_path)])
    is_watching = False
    assert not [command for command in started if "bwrap" in command or "tests/run" in command]

    result = lp.HorizonResult.load(tmp_path / "results")
    assert str(result) in capsys.readouterr().out
    assert set(result.settings.properties) == set(lp.trajectories.PROPERTIES)
    now = result.to_frame().query("analysis == 'current' and property == 'full_correctness'")
    assert now.set_index("predictor").auc["last output"] > 0.9  # it states the test results
    for name in ("three_horizons", "auc_by_layer", "auc_by_horizon", "matched_auc"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert result.examples[0].id in (tmp_path / "report.html").read_text()

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("activations-*/rows/*")}
    horizon.main(["--quick", "--out", str(tmp_path)])
    assert len(written) == result.source.n_runs
    assert written == {path: path.stat().st_mtime_ns for path in written}
