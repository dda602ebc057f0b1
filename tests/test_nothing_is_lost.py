"""Odd names, full disks, kills and huge inputs cost no data, and end soon."""

import dataclasses
import gzip
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import latentprog as lp
from latentprog.agents import Rewrite, generate_runs
from latentprog.trajectories import Message
from tests.equivalence.samples import program_lines, write_lines
from tests.interventions.samples import local_model
from tests.recording.tiny import tiny_model, tiny_run, tiny_tokenizer

RUNS = lp.TrajectoryDataset([tiny_run("a")])


def test_any_task_id_survives_every_stage(tmp_path):
    rng = random.Random(0)
    pieces = [".", "..", "/", "_", "%2E", "é", "🙂", "~", "*", "a" * 150, "A", "\n"]
    ids = {"".join(rng.choices(pieces, k=3)) + "x" for _ in range(24)} | {".NET-3", "./one", "._a"}
    ids = sorted({id.strip() for id in ids})
    tasks = [dataclasses.replace(lp.data.repair_tasks()[0], id=id) for id in ids]
    model = local_model()
    options = {"actions": Rewrite(), "max_steps": 2, "progress": False}
    made = generate_runs(model, tasks, tmp_path / "runs", **options)
    runs = lp.TrajectoryDataset.load(tmp_path / "runs")
    assert sorted(run.id for run in runs) == sorted(run.id for run in made)
    assert sorted(runs.by_task()) == ids

    runs = runs.with_labels("solved", {run.id: [n % 2, 1] for n, run in enumerate(runs)})
    store = lp.ActivationRecorder(model.model, model.tokenizer, [1]).record(
        runs, tmp_path / "store", stride=2, progress=False
    )
    assert store.run_ids == sorted(run.id for run in runs)
    result = lp.HorizonSweep(0, resamples=20).run(store, runs, progress=False)
    result.save(tmp_path / "result")
    assert lp.horizon.HorizonResult.load(tmp_path / "result").split == result.split
    result.report(tmp_path / "report.html")


@pytest.mark.parametrize("field", ["id", "task_id"])
def test_half_a_character_in_an_id_is_kept_in_runs_and_named_where_it_cannot_be(field, tmp_path):
    runs = [tiny_run(f"r{n}", f"t{n}").with_labels("solved", n % 2) for n in range(9)]
    store = lp.ActivationStore.create(tmp_path / "added")
    for run in runs:
        store.add(run.id, {1: np.eye(3)}, steps=[0, 1, 2])
    runs[0] = runs[0].replace(**{field: "caf\udce9"})
    lp.TrajectoryDataset(runs).save(tmp_path / "runs.jsonl")
    runs = lp.TrajectoryDataset.load(tmp_path / "runs.jsonl")
    assert getattr(runs[0], field) == "caf\udce9"
    assert len(runs.summary()) == 1
    task = dataclasses.replace(lp.data.repair_tasks()[0], id="caf\udce9")
    for call in (
        lambda: lp.ActivationRecorder(tiny_model(), tiny_tokenizer()).record(runs, tmp_path / "s"),
        lambda: lp.HorizonSweep(0).run(store, runs),
        lambda: store.add(task.id, {1: np.eye(3)}, steps=[0, 1, 2]),
        lambda: generate_runs(local_model(), [task], tmp_path / "made"),
    ):
        with pytest.raises(ValueError, match=r"id 'caf\\udce9' holds a lone surrogate"):
            call()


def test_runs_that_release_0_2_hid_load_and_resume(tmp_path):
    task = dataclasses.replace(lp.data.repair_tasks()[0], id=".NET-3")
    options = {"actions": Rewrite(), "max_steps": 1, "progress": False}
    generate_runs(local_model(), [task], tmp_path, **options)
    next(tmp_path.iterdir()).rename(tmp_path / ".NET-3%2F0.jsonl.gz")
    (tmp_path / "._a%2F0.jsonl.gz").write_bytes(b"macOS's notes")
    generate_runs(local_model(), [task], tmp_path, n_rollouts=2, **options)
    assert {run.id for run in lp.TrajectoryDataset.load(tmp_path)} == {".NET-3/0", ".NET-3/1"}


def savers():
    x = np.random.default_rng(0).normal(size=(20, 600))
    return [RUNS.save, lp.LinearProbe().fit(x, x[:, 0] > 0).save]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_saving_keeps_a_files_permissions_and_its_links(mode, tmp_path):
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "file").write_text("old")
    for save in savers():
        (tmp_path / "file").chmod(mode)
        save(tmp_path / "link")
        assert (tmp_path / "link").is_symlink()
        assert (tmp_path / "file").read_bytes() != b"old"
        assert (tmp_path / "file").stat().st_mode & 0o777 == mode


def test_a_full_disk_names_the_file_and_keeps_the_old_one(small_disk):
    (small_disk / "kept").write_text("old")
    subprocess.run(f"cat /dev/zero > {small_disk}/filler", shell=True, capture_output=True)
    for save in savers():
        with pytest.raises(OSError, match=r"No space left.*small/kept"):
            save(small_disk / "kept")
    assert (small_disk / "kept").read_text() == "old"
    assert sorted(os.listdir(small_disk)) == ["filler", "kept"]  # noqa: PTH208


def test_the_next_write_removes_what_a_kill_left_but_not_a_write_under_way(tmp_path):
    script = """
import sys
from latentprog._files import atomic_path
with atomic_path(sys.argv[1]) as partial:
    print(partial, flush=True)
    input()
"""
    command = [sys.executable, "-c", script, tmp_path / "other"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as dead, subprocess.Popen(command, **pipes) as alive:
        left, in_use = (Path(each.stdout.readline().strip()) for each in (dead, alive))
        dead.kill()
        dead.wait()
        RUNS.save(tmp_path / "runs.jsonl")
        assert (left.exists(), in_use.exists()) == (False, True)
        alive.communicate("\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "runs.jsonl"]


def test_fifty_megabytes_in_any_message_are_recorded_under_a_cap_on_memory(tmp_path):
    script = """
import resource, sys, latentprog as lp, psutil
from latentprog.trajectories import Message
from tests.recording.tiny import tiny_model, tiny_run, tiny_tokenizer
recorder = lp.ActivationRecorder(tiny_model(), tiny_tokenizer(), [1])
recorder.record([tiny_run()], sys.argv[1] + "/warm", progress=False)
cap = psutil.Process().memory_info().data + 2**30
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for index, text in ((1, "word "), (3, "x"), (4, "a b\\n")):
    messages = list(tiny_run().messages)
    messages[index] = Message(messages[index].role, text * (50_000_000 // len(text)))
    run = lp.Trajectory(str(index), messages=messages)
    store = recorder.record([run], sys.argv[1], too_long="truncate", progress=False)
    assert store.info(run.id).cut_at == 2048
print([sorted(set(store.steps(id).tolist())) for id in store.run_ids])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[[], [0], [0, 1]]\n", done.stderr


def test_a_huge_output_makes_no_huge_report(tmp_path):
    store, runs = lp.ActivationStore.create(tmp_path / "store"), []
    for n in range(9):
        messages = [*tiny_run().messages, Message("user", "word " * 10**6 * (n == 0))]
        runs.append(
            lp.Trajectory(f"r{n}", task_id=n, messages=messages, labels={"p": [0, n % 2, 1]})
        )
        store.add(f"r{n}", {1: np.eye(3)}, steps=[0, 1, 2])
    result = lp.HorizonSweep(0, folds=3, resamples=20).run(store, runs, progress=False)
    page = result.report(tmp_path / "report.html").read_text()
    assert "characters are left out" in page
    assert len(page) < 2 * 10**6


def test_a_truncated_run_has_the_first_rows_of_the_whole_one(tmp_path):
    messages = [*tiny_run().messages, Message("assistant", "the fix " * 4000)]
    runs = [lp.Trajectory("r", messages=messages)]
    recorder = lp.ActivationRecorder(
        tiny_model(max_position_embeddings=10**5), tiny_tokenizer(), [0]
    )
    whole = recorder.record(runs, tmp_path / "whole", progress=False)
    cut = recorder.record(
        runs, tmp_path / "cut", max_tokens=900, too_long="truncate", progress=False
    )
    assert cut.rows("r", 0).equal(whole.rows("r", 0)[whole.positions("r") < 900])


def test_blank_lines_are_counted_but_not_read_one_by_one(tmp_path):
    rng, path = random.Random(0), tmp_path / "runs.jsonl.gz"
    row = b'{"messages": [{"role": "assistant", "content": "a"}]}\n'
    for _ in range(10):
        gaps = [
            b"".join(rng.choices([b"\n", b" \r\n", b"\t\n"], k=rng.randrange(9000))) for _ in "ab"
        ]
        text = gaps[0] + row + gaps[1] + b"  " + row
        path.write_bytes(gzip.compress(text))
        assert len(lp.TrajectoryDataset.load(path)) == 2
        path.write_bytes(gzip.compress(text + b"{"))
        with pytest.raises(ValueError, match=f"line {len(text.splitlines()) + 1}:"):
            lp.TrajectoryDataset.load(path)
    path.write_bytes(gzip.compress(b"\n" * 2**26) * 100)
    with pytest.raises(ValueError, match="512 MiB of blank lines"):
        lp.TrajectoryDataset.load(path)


def test_a_corpus_as_people_save_it(tmp_path):
    lines = program_lines(tasks=2)
    clean = lp.ProgramCorpus.load(write_lines(tmp_path / "clean.jsonl", lines))
    for number, line in enumerate(lines):
        name = ("task", "algorithm", "language")[number % 3]
        line[name] = f" {line[name]}\u00a0"
    assert list(lp.ProgramCorpus.load(write_lines(tmp_path / "a.jsonl", lines))) == list(clean)

    original = next((Path(lp.__file__).parent / "data" / "corpus").glob("*.toml"))
    (tmp_path / "tasks").mkdir()
    (renamed := tmp_path / "tasks" / f"{original.stem} .TOML").write_bytes(original.read_bytes())
    for path in (renamed, renamed.parent):
        assert list(lp.ProgramCorpus.load(path)) == list(lp.ProgramCorpus.load(original))
