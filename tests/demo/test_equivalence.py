import latentprog as lp
from latentprog.demo.equivalence import main
from tests.recording.tiny import tiny_model, tiny_tokenizer


def test_the_quick_study_runs_from_model_to_report(tmp_path, capsys):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "tiny")
    tiny_tokenizer().save_pretrained(tmp_path / "tiny")

    main(["--quick", "--random-model", "--model", str(tmp_path / "tiny"), "--out", str(tmp_path)])

    folder = tmp_path / "equivalence-tiny-quick"
    result = lp.EquivalenceResult.load(folder)
    assert result.info.programs == 200
    assert set(result.to_frame()["features"]) == {"model", "layer 0", "tf-idf", "random model"}
    assert result.summary() in capsys.readouterr().out
    assert "Cross-language top-1" in (folder / "report.html").read_text()
