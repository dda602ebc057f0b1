import gzip
import json
import os
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentprog.trajectories import TrajectoryDataset, loading, offloading
from tests.trajectories.samples import chat, everything, full_run, load, plain, write

REPLIES = [f"{number:03}" + "é" * 5000 for number in range(100)]


@pytest.fixture(autouse=True)
def offload_everything(monkeypatch):
    monkeypatch.setattr(loading, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(offloading, "_MAX_GZIP_SEEK", 100)


@pytest.fixture(params=["files", "packed files", "lines", "packed lines", "array"])
def folder(request, tmp_path):
    chats = [chat(reply) for reply in REPLIES]
    packed = ".gz" if "packed" in request.param else ""
    if "files" in request.param:
        for number, row in enumerate(chats):
            write(tmp_path / f"{number:03}.json{packed}", row)
    else:
        write(tmp_path / f"rows.jsonl{packed}", *([chats] if request.param == "array" else chats))
    return tmp_path


def test_transcripts_stay_on_disk_and_come_back_in_any_order(folder):
    load(folder)
    tracemalloc.start()
    runs = load(folder).with_task_ids(lambda run: run.id).with_labels("p", lambda run: 1)
    runs = TrajectoryDataset(run.replace(model="m") for run in runs)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < sum(map(len, REPLIES))
    order = random.Random(0).sample(range(100), 100)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda index: runs[index].steps[0].content, order))
    assert replies == [REPLIES[index] for index in order]


def test_a_packed_file_is_unpacked_once(tmp_path, monkeypatch):
    runs = load(write(tmp_path / "rows.jsonl.gz", *map(chat, REPLIES)))
    opened = []
    real = gzip.GzipFile.__init__
    monkeypatch.setattr(gzip.GzipFile, "__init__", lambda *a, **k: opened.append(real(*a, **k)))
    assert [run.steps[0].content for run in runs[::-1]] == REPLIES[::-1]
    assert len(opened) <= 2


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz"])
def test_a_changed_source_is_an_error(tmp_path, name):
    path = write(tmp_path / name, chat("one"), chat("two"))
    before = path.stat()
    runs = load(path)
    write(path, chat("one"), chat("TWO"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match=rf"{name} has changed.*load it again"):
        _ = runs[1].steps


def test_a_deleted_source_is_an_error_but_labels_and_pickles_live_on(tmp_path):
    path = write(tmp_path / "rows.jsonl", chat("one"), chat("two") | {"resolved": True})
    runs = load(path)
    pickled = pickle.dumps(runs[0])
    path.unlink()
    assert pickle.loads(pickled).steps[0].content == "one"
    assert runs.summary().loc["all", "resolved"] == 1
    with pytest.raises(ValueError, match="changed or gone"):
        _ = runs[1].steps


@pytest.mark.parametrize("name", ["runs.jsonl", "runs.jsonl.gz"])
def test_saving_over_the_source_loses_nothing(tmp_path, monkeypatch, name):
    originals = [full_run(f"r{number}") for number in range(12)]
    TrajectoryDataset(originals).save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    runs = load(name)
    changed = runs[::-2].with_property("edited", lambda version, e0: bool(version.patch))
    changed.save(tmp_path / name)
    changed.save(name)
    assert list(map(everything, runs)) == list(map(everything, originals))
    assert list(map(everything, load(name))) == list(map(everything, changed))
    assert plain(load(name)[0].labels("edited")) == [0, 1, 1]


@pytest.mark.parametrize("gap", ["\r\n", "\n\n"])
def test_a_log_of_many_lines_is_read_again(tmp_path, monkeypatch, gap):
    lines = [{"type": "user", "sessionId": "s", "message": {"content": text}} for text in "AB"]
    (tmp_path / "log.jsonl").write_bytes(gap.join(map(json.dumps, lines)).encode("utf-8-sig"))
    monkeypatch.setattr(loading, "MAX_RESIDENT_BYTES", 0)
    (run,) = load(tmp_path)
    assert (run.id, run.prompt) == ("log", "A\nB")
