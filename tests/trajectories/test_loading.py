import gzip
import json
import shutil

import pytest

from latentprog.trajectories import json_files
from tests.trajectories.samples import chat, everything, load, write

CHAT = json.dumps(chat("Voilà"), ensure_ascii=False)


def test_every_real_file_matches_its_counts_and_survives_saving(shared, tmp_path):
    folder = shared / "trajectories"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        runs = load(folder / name)
        for run, counts in zip(runs, expected["trajectories"], strict=True):
            assert run.metadata["format"] == expected["format"]
            assert {"format_errors": None} | counts == {
                "task_id": run.task_id,
                "assistant_steps": len(run.steps),
                "tool_calls": sum(len(step.tool_calls) for step in run.steps),
                "format_errors": run.metadata.get("format_errors"),
                "exit_status": run.exit_status,
            }, name
        runs.save(tmp_path / "saved.jsonl")
        assert list(map(everything, load(tmp_path / "saved.jsonl"))) == list(map(everything, runs))


def test_ids_are_unique_and_do_not_depend_on_where_the_folder_lies(tmp_path):
    for name in ("b/x.traj.json.gz", "a/x.traj.json", "c.json", "c.traj", "v1.2.json"):
        write(tmp_path / "here" / name, chat())
    write(tmp_path / "here" / "rows.jsonl", chat(), chat())
    (tmp_path / "here" / "a" / "loop").symlink_to(tmp_path / "here")
    runs = load(tmp_path / "here")
    assert [run.id for run in runs] == [
        "a/x",
        "b/x",
        "c.json",
        "c.traj",
        "rows#0",
        "rows#1",
        "v1.2",
    ]
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    (moved / "a" / "loop").unlink()
    assert list(map(everything, load(moved))) == list(map(everything, runs))


def test_a_saved_copy_beside_its_sources_is_not_counted_twice(tmp_path):
    write(tmp_path / "a.json", chat())
    load(tmp_path).save(tmp_path / "all.jsonl")
    with pytest.raises(ValueError, match=r"'a' in .*all\.jsonl is a duplicate of one in .*a\.json"):
        load(tmp_path)


def test_reports_and_logs_are_passed_over_and_counted(tmp_path, caplog):
    write(tmp_path / "run.json", chat())
    write(tmp_path / "preds.json", {"t1": {"model_patch": ""}})
    write(tmp_path / "request.json", chat() | {"response": {}, "kwargs": {}})
    write(tmp_path / "index.jsonl", {"id": 1}, {"id": 2})
    (tmp_path / "run.log").write_text("[INFO] started\n")
    (tmp_path / "plot.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "._run.json").write_bytes(b"\0\5")
    runs = load(tmp_path)
    assert len(runs) == 1
    assert [p.name for p in runs.passed_over] == [
        "index.jsonl",
        "plot.png",
        "preds.json",
        "request.json",
        "run.log",
    ]
    assert "passed over 5 files" in caplog.text


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("bom.jsonl", f"\ufeff{CHAT}\r\n\r\n{CHAT}".encode()),
        ("array.jsonl", f"\n[\n{CHAT},\n{CHAT}\n]\n".encode()),
        ("lines.json", f"{CHAT}\n{CHAT}\n".encode()),
        ("packed.json", gzip.compress(f"{CHAT}\n".encode()) * 2),
        ("not-packed.txt.gz", f"[{CHAT},{CHAT}]".encode()),
    ],
)
def test_the_content_decides_and_not_the_name(tmp_path, name, raw):
    (tmp_path / name).write_bytes(raw)
    assert [run.steps[0].content for run in load(tmp_path)] == ["Voilà"] * 2


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "empty"),
        (CHAT[:-9].encode(), "truncated"),
        (f"{CHAT}\n{CHAT[:40]}".encode(), "line 2: it is truncated"),
        (gzip.compress(CHAT.encode())[:-12], "gzip data is truncated"),
        (f"{CHAT}\n{{}}".encode(), "line 2 is not a run"),
        (CHAT.encode("cp1252"), "not UTF-8"),
        (CHAT.encode("utf-16"), "not UTF-8"),
        (CHAT.replace("assistant", "robot").encode(), "role 'robot'"),
        (b'{"trajectory_format": "mini-swe-agent-1.1"}', "'messages' is missing"),
        (b'{"schema_version": "ATIF-v1.6", "steps": 3}', "type"),
        (b"[" * 100_000, "200 levels"),
        (b"version https://git-lfs.github.com/spec/v1", "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_or_skipped(tmp_path, raw, cause):
    write(tmp_path / "good.json", chat())
    (tmp_path / "bad.json").write_bytes(raw)
    with pytest.raises(ValueError, match=rf"bad\.json: .*{cause}.*skip_invalid"):
        load(tmp_path)
    runs = load(tmp_path, skip_invalid=True)
    assert [run.id for run in runs] == ["good"]
    assert cause in runs.skipped[tmp_path / "bad.json"]


def test_the_stated_nesting_limit_is_the_real_one():
    assert json_files.parse(b"[" * json_files.MAX_NESTING + b"]" * json_files.MAX_NESTING)
    with pytest.raises(ValueError, match="levels deep"):
        json_files.parse(b"[" * (json_files.MAX_NESTING + 2) + b"]" * (json_files.MAX_NESTING + 2))


@pytest.mark.parametrize("name", ["big.json", "big.json.gz", "big.jsonl"])
def test_the_size_limit_is_on_one_value(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_files, "MAX_VALUE_BYTES", 1000)
    assert len(load(write(tmp_path / "many.jsonl", *[chat()] * 50))) == 50
    with pytest.raises(ValueError, match="which is the limit"):
        load(write(tmp_path / name, chat("x" * 1000)))


def test_nothing_to_load(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        load(tmp_path / "missing")
    write(tmp_path / "report.json", {"resolved_ids": []})
    with pytest.raises(ValueError, match=r"report\.json holds no runs"):
        load(tmp_path / "report.json")
    with pytest.raises(ValueError, match="no runs in the 1 files"):
        load(tmp_path)
