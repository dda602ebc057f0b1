"""A result knows what it did not see, and shows a row only with what that row had read."""

import numpy as np
import pytest

import latentprog as lp
from latentprog.interventions import best_of_n, early_stopping
from latentprog.trajectories import Message
from tests.horizon.planted import SIGNAL_LAYER, flat, sweep
from tests.recording.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def recorder():
    return lp.ActivationRecorder(tiny_model(), tiny_tokenizer(), layers=[1])


@pytest.fixture(scope="module")
def runs():
    turn = [Message("assistant", "def add(a, b): return a + b"), Message("user", "Try again.")]
    return [
        lp.Trajectory(
            f"r{number}",
            task_id=number // 2,
            messages=[Message("user", f"Fix {number}."), *turn * 4],
            labels={"solved": np.arange(4) > 2 * (number % 2) + 1},
            model="server/Writer",
        )
        for number in range(20)
    ]


@pytest.mark.parametrize("too_long", ["truncate", "skip"])
def test_cut_runs_are_stated_and_no_savings_are_counted_on_them(recorder, runs, tmp_path, too_long):
    longer = runs[0].replace(messages=[Message("user", "x" * 400), *runs[0].messages[1:]])
    runs = [longer, *runs[1:]]
    store = recorder.record(runs, tmp_path / "store", max_tokens=400, too_long=too_long)
    result = sweep(store, runs, 0, folds=2)
    assert (result.source.n_steps, result.source.n_steps_seen, result.source.n_cut_runs) == (
        80,
        76,
        1,
    )
    for text in (
        flat(result),
        result.report(tmp_path / "r.html").read_text(),
        flat(best_of_n(result, "solved")),
    ):
        assert "cover only 76 of 80 steps" in text
        assert "not the writer: server/Writer wrote 20" in text
    with pytest.raises(ValueError, match=r"whole runs.*76 of 80 steps"):
        early_stopping(result, "solved")


def test_rows_from_elsewhere_that_stop_early_count_as_cut(study, result, tmp_path):
    store, runs = study
    early = lp.ActivationStore.create(tmp_path / "early")
    for run in runs:
        early.add(run.id, {1: store.rows(run.id, SIGNAL_LAYER)[:8]}, steps=store.steps(run.id)[:8])
    with pytest.raises(ValueError, match="1,440 of 4,320 steps"):
        early_stopping(sweep(early, runs, 0, baselines=False), "solved")
    assert result.source.cautions() == []


def test_the_writer_is_known_under_a_servers_prefix_and_by_its_weights(
    study, recorder, runs, tmp_path
):
    served = [run.replace(model="hosted_vllm/lab/Planted") for run in study[1]]
    assert sweep(study[0], served, 0, matched=False, baselines=False).source.other_writers == {}
    store = recorder.record(runs, tmp_path / "store")
    weights = {"generation": {"model_fingerprint": store.model_fingerprint}}
    renamed = [run.replace(metadata=weights) for run in runs]
    assert sweep(store, renamed, 0, matched=False, baselines=False).source.other_writers == {}


@pytest.mark.parametrize("stride", [1, 5])
def test_a_rows_piece_of_text_ends_with_its_own_token(recorder, runs, tmp_path, stride):
    store = recorder.record(runs, tmp_path / "store", stride)
    example = sweep(store, runs, 0, baselines=False).examples[0]
    run, tokenizer = next(run for run in runs if run.id == example.id), recorder.tokenizer
    chat = [{"role": message.role, "content": message.content} for message in run.messages]
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    for t, step in enumerate(example.steps):
        positions = store.positions(run.id)[store.steps(run.id) == t]
        assert len(step.pieces) == len(positions) + 1
        assert "".join(step.pieces).startswith(run.steps[t].content)
        for row, position in enumerate(positions):
            read = "".join(step.pieces[: row + 1])
            assert read and tokenizer.decode(ids[: position + 1]).endswith(read)
