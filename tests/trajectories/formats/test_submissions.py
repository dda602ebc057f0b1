"""Each format's submitted diff, checked against what git itself wrote."""

import subprocess

import pytest

from latentprog.trajectories import TrajectoryDataset
from tests.trajectories.samples import chat, load, load_one, said

MINI = {"trajectory_format": "mini-swe-agent-1.1", "messages": [said("assistant", "Done.")]}
WRAPPERS = {
    "mini": lambda diff: MINI | {"info": {"exit_status": "Submitted", "submission": diff}},
    "swe-agent": lambda diff: {"trajectory": [], "history": [], "info": {"submission": diff}},
    "openhands": lambda diff: {
        "instruction": "",
        "history": [],
        "test_result": {"git_patch": diff},
    },
    "resolver": lambda diff: {"instruction": "", "history": [], "git_patch": diff},
    "swe-gym": lambda diff: chat() | {"test_result": {"git_patch": diff}},
    "nebius": lambda diff: chat() | {"generated_patch": diff},
    "paper": lambda diff: (
        MINI | {"metadata": {}, "tokenization": {}, "result": {"submission": diff}}
    ),
}


@pytest.fixture(params=[b"\n", b"\r\n"])
def diff(request, tmp_path):
    (tmp_path / "old").write_bytes(b"a" + request.param + b"\n\n")
    (tmp_path / "new").write_bytes(b"b" + request.param + b"\n\n")
    command = ["git", "diff", "--no-index", "old", "new"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True).stdout.decode()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_submission_is_what_git_wrote(tmp_path, diff, wrap):
    through_a_terminal = ("\n" + diff).replace("\n", "\r\n")
    for stored in (diff, through_a_terminal, diff.rstrip("\n ")):
        assert load_one(tmp_path, wrap(stored)).submission == diff
    for stored in ("", None, "All done."):
        assert load_one(tmp_path, wrap(stored)).submission is None


def test_an_error_or_an_unreliable_patch_is_no_submission(tmp_path, diff):
    crashed = MINI | {"info": {"exit_status": "OSError", "submission": diff}}
    assert load_one(tmp_path, crashed).submission is None
    assert load_one(tmp_path, chat() | {"patch": diff}).submission is None


def test_a_submission_is_saved_and_survives_changes(tmp_path, diff):
    run = load_one(tmp_path, WRAPPERS["mini"](diff)).replace(model="other")
    TrajectoryDataset([run]).save(tmp_path / "saved.jsonl")
    assert load(tmp_path / "saved.jsonl")[0].submission == diff
