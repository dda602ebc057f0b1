"""The machine's faults are not the program's, and nothing stale outlives a change to either."""

import os
import subprocess
import sys
import tempfile
import time

import pytest

from latentprog.labeling import Folder, Image, Labeler, Limits, label_runs
from latentprog.trajectories import TrajectoryDataset
from tests.components import PODMAN
from tests.labeling.toy import (
    FILES,
    FIX,
    QUICK_TESTS,
    label_strings,
    patch_of,
    run_of,
    toy_task,
    write_tree,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*unknown test results")


@pytest.mark.parametrize("filling", ["head -c 9M /dev/zero > log", "seq 999 | xargs touch"])
def test_a_full_disk_is_unknown_and_is_not_cached(filling, small_disk, tmp_path, monkeypatch):
    task = toy_task(test_command=f"test -e hog && {{ {filling}; }} 2> /dev/null\n{QUICK_TESTS}")
    run = run_of(task, [f"{FIX}; touch hog", "rm hog"])
    options = {"cache": tmp_path / "cache", "workers": 1, "progress": False}
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(small_disk))
        (full,) = label_runs([run], [task], **options)
    assert label_strings(full) == ["????", "1110"]
    assert "is full" in full.versions[1].error
    assert not list(small_disk.iterdir())
    assert label_strings(label_runs([run], [task], **options)[0]) == ["1110", "1110"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("kill -KILL $$", "killed from outside"),
        ("cat calc.py > /dev/full || exit", "No space left"),
        ("sleep 9", "a busy machine"),
    ],
)
def test_an_end_that_the_machine_may_have_caused_is_unknown(fault, reason):
    command = f"sleep 1.6; test -e fault && {{ {fault}; }}\n{QUICK_TESTS}"
    task = toy_task(test_command=command, limits=Limits(test_seconds=3))
    with Labeler() as labeler:
        evaluation = labeler.evaluate(task, patch_of(task, "touch fault"))
    assert evaluation.tests is None
    assert reason in evaluation.error


@pytest.mark.parametrize(("own", "passes"), [("", True), ("b = bytes(a); a += b'y';", False)])
def test_memory_that_workers_share_counts_once(own, passes):
    forks = f"a = bytearray(b'x') * 2**26; os.fork(); os.fork(); os.fork(); {own} time.sleep(1)"
    command = f'test -e pool && python -Sc "import os, time; {forks}"\n{QUICK_TESTS}'
    task = toy_task(test_command=command, limits=Limits(memory_bytes=2**28))
    (run,) = label_runs([run_of(task, [f"{FIX}; touch pool"])], [task], progress=False)
    assert run.labels("full_correctness", "same_step")[0] == passes


def says(name):
    return f"echo '<testsuite><testcase name=\"{name}\"/></testsuite>' > $REPORT\n"


def test_one_labeler_follows_edits_to_a_folder_and_a_toolchain(tmp_path):
    folder, tools = write_tree(tmp_path / "folder", FILES), tmp_path / "tools"
    for script, task in (
        (folder / "go", toy_task(source=Folder(folder), test_command="sh go")),
        (tools / "go", toy_task(toolchains=[tools], test_command=f"sh {tools}/go")),
    ):
        with Labeler(cache=tmp_path / "cache") as labeler:
            for name in ("old", "new"):
                write_tree(script.parent, {"go": says(name)})
                assert labeler.evaluate(task).tests.passed == (name,)


@pytest.mark.parametrize(
    "engine", [PODMAN, {"environment_class": "tests.labeling.toy.OtherEngine"}]
)
def test_the_cache_follows_an_image_that_keeps_its_name(engine, image_of, tmp_path):
    name = None
    for word, n_runs in (("old", 1), ("newer", 1), ("newer", 0)):
        if n_runs:
            name = image_of(write_tree(tmp_path / "image", {"testbed/go": says(word)}), name)
        task = toy_task(source=Image(name), test_command="sh go")
        with Labeler(cache=tmp_path / "cache", environment=engine) as labeler:
            (run,) = labeler.label([run_of(toy_task(), [])], [task], progress=False)
        assert (run.versions[0].tests.passed, labeler.savings.evaluations) == ((word,), n_runs)


def test_a_property_follows_the_results_that_it_came_from(tmp_path):
    lax = toy_task(test_command=QUICK_TESTS)
    strict = toy_task(test_command=f"sed -i d calc.py\n{QUICK_TESTS}")
    runs = TrajectoryDataset([run_of(lax, [FIX])]).with_property(
        "edited", lambda v, _: bool(v.patch)
    )
    runs = label_runs(runs, [lax], progress=False)
    runs = runs.with_property("clean", lambda version, _: not version.tests.failed)
    runs.save(tmp_path / "runs.jsonl")
    stored = TrajectoryDataset.load(tmp_path / "runs.jsonl")

    def last(runs, task):
        return label_runs(runs, [task], progress=False)[0].versions[-1].properties

    assert last(runs, strict) == {"edited": True, "clean": False, "touches_oracle": False}
    assert last(stored, lax) == {"edited": True, "clean": True, "touches_oracle": False}
    with pytest.warns(UserWarning, match="is now unknown"):
        assert last(stored, strict)["clean"] is None
    with pytest.warns(UserWarning, match="'clean' is now unknown"):  # Its function now fails.
        assert last(runs, toy_task(test_command="true"))["clean"] is None

    ends = runs.with_labels("ends", lambda run: run.labels("full_correctness", "same_step")[-1])
    for task, expected in ((strict, 0), (lax, 1)):
        ends = label_runs(ends, [task], progress=False)
        assert ends[0].labels("ends").tolist() == [expected]


@pytest.mark.parametrize("with_its_janitors", [False, True])
def test_no_sandbox_outlives_a_kill(with_its_janitors, tmp_path, monkeypatch):
    script = """
import os, psutil, sys
from tests.components import BUSYBOX, DEBIAN, PODMAN, need_podman
from tests.labeling.toy import open_workspace, toy_task
workspace = open_workspace(toy_task())
workspace.execute({"command": "mkdir locked; touch locked/a; chmod 0 locked"})
for child in psutil.Process().children() if sys.argv[1] == "True" else ():
    child.kill()
os.kill(os.getpid(), 9)
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script, str(with_its_janitors)], env=env)
    assert done.returncode == -9
    if with_its_janitors:
        assert list(tmp_path.iterdir())
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        run_of(toy_task(), [])
    deadline = time.monotonic() + 30
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(tmp_path.iterdir())
