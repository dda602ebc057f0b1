import gzip
from pathlib import Path

import numpy as np
import pytest

from latentprog.trajectories import Message, Trajectory, TrajectoryDataset
from tests.trajectories.samples import everything, full_run, load

FIXTURE = Path(__file__).parents[2] / "fixtures" / "runs-v1.jsonl"
RUNS = TrajectoryDataset([full_run(), Trajectory.from_labels("bare", labels={"solved": [0, 1]})])


def test_version_1_still_opens():
    assert list(map(everything, load(FIXTURE))) == list(map(everything, RUNS))


@pytest.mark.parametrize("name", ["runs.jsonl", "runs.jsonl.gz"])
def test_everything_survives_and_bytes_repeat(tmp_path, name):
    RUNS.save(tmp_path / name)
    loaded = load(tmp_path / name)
    assert list(map(everything, loaded)) == list(map(everything, RUNS))
    assert list(loaded[0].steps[0].tool_calls[0].arguments) == ["timeout", "command"]
    loaded.save(tmp_path / f"again-{name}")
    raw = (tmp_path / name).read_bytes()
    assert raw == (tmp_path / f"again-{name}").read_bytes()
    assert (gzip.decompress(raw) if name.endswith(".gz") else raw).count(b"\n") == 3


def test_files_join_in_a_folder_or_with_cat(tmp_path):
    RUNS[:1].save(tmp_path / "parts" / "0.jsonl.gz")
    RUNS[1:].save(tmp_path / "parts" / "1.jsonl.gz")
    joined = b"".join(path.read_bytes() for path in sorted((tmp_path / "parts").iterdir()))
    (tmp_path / "joined.gz").write_bytes(joined)
    (tmp_path / "parts" / ".abc.partial").write_text("{")
    for path in ("parts", "joined.gz"):
        assert list(map(everything, load(tmp_path / path))) == list(map(everything, RUNS))


def test_an_empty_data_set_and_numpy_values(tmp_path):
    RUNS[:0].save(tmp_path / "none.jsonl")
    assert len(load(tmp_path / "none.jsonl")) == 0
    TrajectoryDataset([Trajectory("r", metadata={"seed": np.int64(3)})]).save(tmp_path / "r.jsonl")
    assert load(tmp_path / "r.jsonl")[0].metadata == {"seed": 3}


@pytest.mark.parametrize(
    "bad",
    [Trajectory("bad", metadata={"x": object()}), Trajectory("bad", messages=[Message("bot")])],
)
def test_a_failed_save_keeps_the_old_file(tmp_path, bad):
    RUNS.save(tmp_path / "runs.jsonl")
    with pytest.raises(ValueError, match="'bad' cannot be saved"):
        TrajectoryDataset([full_run("new"), bad]).save(tmp_path / "runs.jsonl")
    assert [run.id for run in load(tmp_path)] == ["task-1/0", "bare"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version":"1"', '"format_version":"2"', "Upgrade"),
        ('"runs":2', '"runs":3', "truncated"),
        ('"added":[4]', '"added":["x"]', r"line 2: tokens\.steps\.1\.added\.0"),
        ('"well_formed"', '"wellformed"', r"line 2: versions\.0\.wellformed"),
        ('"solved":[0,1]', '"solved":[0]', "line 3: .*2 steps"),
    ],
)
def test_damaged_files_are_refused(tmp_path, old, new, message):
    (tmp_path / "runs.jsonl").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "runs.jsonl")
