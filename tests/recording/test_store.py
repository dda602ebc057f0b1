import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from latentprog import ActivationStore, Trajectory
from latentprog.recording import DamagedFileError
from latentprog.trajectories import Message, RecordedTokens, StepTokens, ToolCall

FIXTURE = Path(__file__).parents[1] / "fixtures" / "activations-v1"
FIXTURE_RUN = Trajectory(
    "task/run-1",
    messages=[
        Message("user", "Fix it."),
        Message("assistant", "Look.", "Hm.", (ToolCall("bash", {"command": "ls"}, id="1"),)),
        Message("tool", "a.py", tool_call_id="1"),
        Message("assistant", "Done."),
    ],
    tools=[{"name": "bash"}],
    tokens=RecordedTokens((StepTokens(0, [5, 6], [7]), StepTokens(3, [8], [9]))),
)


@pytest.fixture
def store(tmp_path):
    store = ActivationStore.create(tmp_path / "store")
    store.add("run", {8: torch.ones(3, 4), 2: torch.zeros(3, 4)}, steps=[0, 0, 2])
    return store


def labelled(run_id, n_steps):
    return Trajectory.from_labels(run_id, labels={"solved": [0] * n_steps})


def test_a_version_1_store_opens():
    store = ActivationStore.open(FIXTURE)
    assert (store.run_ids, store.skipped, store.layers) == (["task/run-1"], ["long"], (1, 3))
    assert (store.model, store.stride, store.width, store.dtype) == ("tiny", 1, 2, torch.bfloat16)
    assert store.rows("task/run-1", 3).tolist() == [[-1, -2], [-3, -131072]]
    assert store.steps("task/run-1").tolist() == [0, 1]
    assert store.positions("task/run-1").tolist() == [2, 4]
    assert store.row_texts("task/run-1") == ["Look.", "Done."]
    assert (store.info("task/run-1").rendering, store.info("long").cut_at) == ("sampled", 8)
    store.check_matches([FIXTURE_RUN])


@pytest.mark.parametrize(
    "rows",
    [
        torch.tensor([[1e30, -1e-30], [3, 4]]).bfloat16(),
        torch.randn(2, 3, requires_grad=True).T,
        np.array([[65504, 6e-8]], np.float16),
        np.array([[1e300, np.pi], [1, 2]])[::-1],
        torch.empty(0, 5),
    ],
)
def test_rows_come_back_exactly(rows, tmp_path):
    ActivationStore.create(tmp_path).add("run", {0: rows, 1: rows}, steps=torch.arange(len(rows)))
    stored = ActivationStore.open(tmp_path).rows("run", 1)
    assert str(stored.dtype).endswith(str(rows.dtype))
    assert (stored.shape, stored.tolist()) == (rows.shape, rows.tolist())


def test_what_an_added_run_has(store):
    assert (store.layers, store.width, store.stride, store.model) == ((2, 8), 4, None, None)
    assert (store.positions("run").tolist(), store.row_texts("run")) == ([-1] * 3, None)
    assert ("run" in store, "other" in store, len(store)) == (True, False, 1)
    assert "runs=1" in repr(store)
    with pytest.raises(KeyError, match="no run 'other'"):
        store.rows("other", 2)
    with pytest.raises(ValueError, match=r"has layers \(2, 8\), not 3"):
        store.rows("run", 3)


def test_any_id_is_kept_apart_and_inside_the_store(tmp_path):
    ids = ["a", "A", "../up", "a/b", "a%2Fb", ".hidden", "é" * 300, "é" * 301, "x" * 200]
    store = ActivationStore.create(tmp_path / "store")
    for i, run_id in enumerate(ids):
        store.add(run_id, {0: [[float(i)]]}, steps=[0])
    (tmp_path / "store" / "rows" / "._a.safetensors").touch()  # as macOS leaves them
    assert store.run_ids == sorted(ids)
    assert [store.rows(run_id, 0).item() for run_id in ids] == list(range(len(ids)))
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run_id": "run"}, "Duplicate run id"),
        ({"steps": [0]}, r"shape \(2, 4\)"),
        ({"steps": [1, 0]}, "never decrease"),
        ({"steps": [-1, 0]}, "count from 0"),
        ({"steps": [0, 0.5]}, "integers"),
        ({"positions": [0]}, "positions"),
        ({"rows": torch.ones(2, 4)}, "must map layers"),
        ({"rows": {2: torch.ones(2, 4)}}, "layers is"),
        ({"rows": dict.fromkeys([2, 8], torch.ones(2, 5))}, "width is 4"),
        ({"rows": dict.fromkeys([2, 8], np.ones((2, 4)))}, "dtype is 'float32'"),
        ({"rows": dict.fromkeys([2, 8], torch.ones(2, 4).int())}, "floating point"),
        ({"rows": {2: torch.ones(2, 4), 8: torch.ones(2, 5)}}, "differ in width"),
        ({"rows": {2: torch.ones(2, 4), 8: torch.eye(2, 4) / torch.eye(2, 4)}}, "8 are not all"),
        ({"rows": {2: torch.ones(2, 4), 8: torch.eye(2, 4).log()}}, "8 are not all finite"),
    ],
)
def test_add_refuses_bad_rows_and_loses_nothing(store, change, message):
    good = {"run_id": "new", "rows": dict.fromkeys([2, 8], torch.ones(2, 4)), "steps": [0, 1]}
    before = store.fingerprint(["run"])
    with pytest.raises(ValueError, match=message):
        store.add(**good | change)
    assert (store.run_ids, store.fingerprint(["run"])) == (["run"], before)


def test_two_writers_cannot_disagree(tmp_path):
    first, second = ActivationStore.create(tmp_path), ActivationStore.open(tmp_path)
    first.add("a", {1: torch.ones(1, 4)}, steps=[0])
    with pytest.raises(ValueError, match="width"):
        second.add("b", {1: torch.ones(1, 5)}, steps=[0])
    assert (second.layers, second.run_ids) == ((1,), ["a"])


def test_runs_that_do_not_match_are_named(store):
    store.check_matches([labelled("run", 3)])
    with pytest.raises(ValueError, match=r"1 missing from it: \['x'\].*run lacks: \['run'\]"):
        store.check_matches([labelled("x", 3), labelled("run", 2)])


def test_the_fingerprint_follows_the_rows(store):
    before = store.fingerprint(["run"])
    rows = {8: torch.ones(3, 4), 2: torch.zeros(3, 4)}
    store.add("other", rows, steps=[0, 0, 0])
    assert store.fingerprint(["run"]) == before
    store.remove("run")
    store.add("run", rows | {2: torch.eye(3, 4)}, steps=[0, 0, 2])
    assert store.fingerprint(["run"]) != before


def test_damage_anywhere_in_the_rows_is_named(store):
    (path,) = (store.path / "rows").iterdir()
    whole, rng = path.read_bytes(), random.Random(0)
    data_start = 8 + int.from_bytes(whole[:8], "little")
    damaged = [whole[:cut] for cut in (0, 4, 50, len(whole) - 1)] + [bytes(len(whole))]
    for at in rng.sample(range(data_start, len(whole)), 20):
        damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for contents in damaged:
        path.write_bytes(contents)
        assert ActivationStore.open(store.path).run_ids == ["run"]
        with pytest.raises(DamagedFileError, match=re.escape(str(path))):
            store.verify("run")


def test_reading_leaves_no_file_mapped(store):
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("needs Linux")
    rows = store.rows("run", 8)
    assert str(store.path) not in maps.read_text()
    assert rows.sum() == 12


def test_folders_that_cannot_be_used(store, tmp_path):
    with pytest.raises(FileNotFoundError, match="not an activation store"):
        ActivationStore.open(tmp_path)
    with pytest.raises(FileExistsError, match="open"):
        ActivationStore.create(store.path)
    assert len(ActivationStore.create(store.path, exist_ok=True)) == 1
    settings = store.path / "store.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format_version": "2"}))
    with pytest.raises(ValueError, match="Upgrade"):
        ActivationStore.open(store.path)
    settings.unlink()
    with pytest.raises(ValueError, match="unknown origin"):
        ActivationStore.create(store.path)
