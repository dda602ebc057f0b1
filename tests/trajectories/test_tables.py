"""Rows that went through Arrow must read as the JSON that they were made from."""

import datetime
import json
import subprocess
import sys

import pytest

from latentprog.trajectories import loading
from tests.trajectories.samples import chat, load, said, write

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
datasets = pytest.importorskip("datasets")


def row(name, **arguments):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    return {
        "task_id": name,
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
        "messages": [
            said("user", "A"),
            said("assistant", None, tool_calls=[call]),
            said("tool", "B", tool_call_id="c"),
        ],
    }


ROWS = [row("bash", command="ls"), row("open", path="a.py")] * 40


def held(runs):
    return [(run.task_id, run.contents) for run in runs]


@pytest.mark.parametrize(
    "form",
    [
        iter,
        lambda rows: pa.Table.from_pylist(rows),
        lambda rows: pa.Table.from_pylist(rows).to_pylist(),
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),
        lambda rows: datasets.Dataset.from_list(rows),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(79, -1, -1)),
    ],
)
def test_rows_in_memory(tmp_path, form):
    runs = load(form(ROWS))
    assert held(runs) == held(load(write(tmp_path / "rows.jsonl", *ROWS)))
    assert runs[1].id == "rows#1"


@pytest.mark.parametrize("name", ["train.parquet", "train"])
def test_parquet_files_even_when_left_on_disk(tmp_path, monkeypatch, name):
    expected = held(load(ROWS))
    monkeypatch.setattr(loading, "MAX_RESIDENT_BYTES", 10)
    dated = [each | {"date": datetime.date(2026, 1, 1)} for each in ROWS]
    pq.write_table(pa.Table.from_pylist(dated), tmp_path / name)
    runs = load(tmp_path)
    assert (held(runs), runs[1].id) == (expected, "train#1")


def test_a_null_that_the_model_wrote_is_kept_where_it_can_be_told(tmp_path):
    rows = [row("open", path="a.py", line=None)]
    assert load(rows)[0].steps[0].tool_calls[0].arguments == {"path": "a.py", "line": None}
    as_json = pa.array([json.dumps(rows[0]["messages"])], pa.json_())
    pq.write_table(pa.table({"messages": as_json}), tmp_path / "rows.parquet")
    assert load(tmp_path)[0].messages == load(rows)[0].messages


def test_bad_rows_and_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"rows#1: it is no run"):
        load([chat(), {"text": "A"}])
    assert len(load([chat(), {"text": "A"}, chat()], skip_invalid=True)) == 2
    with pytest.raises(TypeError, match=r"\['train'\].*Choose a split"):
        load(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))
    (tmp_path / "cut.parquet").write_bytes(b"PAR1\0\0")
    with pytest.raises(ValueError, match=r"cut\.parquet: it is truncated"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.parquet", "pyarrow", "parquet"), ("a.eval", "inspect_ai", "inspect")],
)
def test_a_missing_extra_is_named(tmp_path, name, module, extra):
    (tmp_path / name).touch()
    code = f"import sys, latentprog; sys.modules[{module!r}] = None; "
    code += "latentprog.TrajectoryDataset.load('.')"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{name}. This needs" in done.stderr
    assert f".[{extra}]" in done.stderr
