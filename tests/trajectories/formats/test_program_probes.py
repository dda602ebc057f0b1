import pytest

from latentprog.trajectories import loading
from tests.trajectories.samples import load, plain, said, write

SEGMENTS = [(2, 6), (8, 14), (16, 23), (25, 30), (32, 35), (37, 46), (48, 52), (54, 60)]


def turn(command, **extra):
    content = f"```mswea_bash_command\n{command}\n```"
    return said("assistant", content, extra={"actions": [{"command": command}], **extra})


def trajectory(history=(("ls", ""), ("edit", "D"), ("submit", None))):
    result = said("user", "<returncode>0</returncode>", extra={"returncode": 0})
    response = {"choices": [{"message": {"reasoning_content": "Look first."}}]}
    messages = [said("system", "S"), said("user", "T"), turn(history[0][0], response=response)]
    messages += [result, said("user", "One action.", extra={"interrupt_type": "FormatError"})]
    for command, _ in history[1:]:
        messages += [turn(command), result]
    messages[-1] = said("exit", "")
    segments = [
        {"message_idx": index, "start_token": start, "end_token": end}
        for index, (start, end) in enumerate(SEGMENTS)
    ]
    return {
        "schema_version": "program-probes.agent_trajectory.v2",
        "result": {"exit_status": "Submitted", "submission": ""},
        "model": {"served_name": "m", "tokenizer_name": "some/tokenizer"},
        "messages": messages,
        "command_history": [
            {"command": c} | ({} if d is None else {"diff": d}) for c, d in history
        ],
        "metadata": {"instance_id": "a__b-1", "outcome": True, "run_idx": 1, "eval_log": "long"},
        "tokenization": {"token_ids": list(range(63)), "segments": segments},
    }


def edit(step, passed, failed=(), error=(), resolved=False):
    results = {"passed": passed, "failed": failed, "error": error, "resolved": resolved}
    return {"cmd_idx": step, "compiles": True, "test_results": results}


BASELINE = edit(-1, ["a"], ["b"], ["skipped"])
FIXED = edit(1, ["a", "b"], [], ["skipped"], resolved=True)


def publish(folder, data, edits=(BASELINE, FIXED), task="a__b-1"):
    write(folder / "labels" / "a__b-1_run01_labels.json", {"instance_id": task, "edits": edits})
    return write(folder / "a__b-1_run01.json", data)


@pytest.mark.parametrize("resident_bytes", [0, 10**6])
def test_labels_tokens_and_segments(tmp_path, monkeypatch, resident_bytes):
    monkeypatch.setattr(loading, "MAX_RESIDENT_BYTES", resident_bytes)
    publish(tmp_path / "swebench" / "qwen", trajectory())
    runs = load(tmp_path)
    (run,) = runs
    assert (run.id, run.task_id, runs.passed_over) == ("swebench/qwen/a__b-1_run01", "a__b-1", [])
    assert (
        plain(run.labels("full_correctness"))
        == plain(run.labels("partial_correctness"))
        == [0, 0, 1]
    )
    assert plain(run.labels("regression")) == [0, 0, 0]
    assert plain(run.labels("resolved")) == [1, 1, 1]
    assert [(version.step, version.patch) for version in run.versions] == [(-1, ""), (1, "D")]
    assert [step.tool_calls[0].returncode for step in run.steps] == [0, 0, None]
    assert run.steps[0].reasoning == "Look first."
    assert (run.tokens.source, run.tokens.tokenizer) == ("rendered", "some/tokenizer")
    turns = list(run.tokens.turns())
    assert [prompt for prompt, _ in turns] == [list(range(start)) for start in (16, 37, 54)]
    rows = [(id, step) for step, (_, reply) in enumerate(turns) for id in reply][::5]
    assert rows == [(16, 0), (21, 0), (40, 1), (45, 1), (58, 2)]


def test_a_step_without_a_segment_has_no_tokens(tmp_path):
    data = trajectory()
    del data["tokenization"]["segments"][5]
    turns = list(load(publish(tmp_path, data))[0].tokens.turns())
    assert [len(reply) for _, reply in turns] == [7, 0, 6]
    assert turns[2][0] == list(range(54))


def test_our_definitions_apply(tmp_path):
    history = [("ls", ""), ("edit", "D"), ("git stash", ""), ("git stash pop", "D")]
    history += [("sleep 99", ""), ("ls", "D"), ("edit", "E"), ("edit", "F")]
    unapplied = {"cmd_idx": 7, "compiles": None, "test_results": None, "apply_error": True}
    edits = [BASELINE, FIXED, edit(6, [], [], ["conftest"]), unapplied]
    (run,) = load(publish(tmp_path, trajectory(history), edits))
    assert plain(run.labels("partial_correctness", "same_step")) == [0, 1, 0, 1, None, 1, 0, None]
    assert plain(run.labels("regression", "same_step")) == [0, 0, 0, 0, None, 0, 1, None]


def test_a_run_without_labels_is_unknown(tmp_path):
    for path in (write(tmp_path / "alone.json", trajectory()), publish(tmp_path, trajectory(), [])):
        assert plain(load(path)[0].labels("full_correctness")) == [None] * 3


def test_files_that_do_not_fit_together_are_refused(tmp_path):
    with pytest.raises(ValueError, match="labels are on other"):
        load(publish(tmp_path, trajectory(), task="other"))
    data = trajectory()
    data["tokenization"]["token_ids"] = [1, 2]
    with pytest.raises(ValueError, match="outside the 2 token ids"):
        load(publish(tmp_path, data))
    (tmp_path / "labels" / "a__b-1_run01_labels.json").write_text('{"edits": [')
    with pytest.raises(ValueError, match=r"_labels\.json: it is truncated"):
        load(tmp_path)
