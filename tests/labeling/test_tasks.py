import random
import re
import shutil

import pytest

from latentprog.labeling import (
    Files,
    Folder,
    Labeler,
    Limits,
    Repository,
    Snapshotter,
    Task,
    open_workspace,
)
from tests.labeling.toy import FILES, FIX, git, toy_task, write_tree


@pytest.fixture
def checkout(tmp_path):
    """A repository with the bug in its first commit, the fix in its second, and unsaved work."""
    folder = write_tree(tmp_path / "my project", FILES)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "bug")
    write_tree(folder, {"calc.py": "the fix\n"})
    git(folder, "commit", "-am", "fix")
    return write_tree(folder, {"calc.py": "unsaved\n", "__pycache__/calc.pyc": ""})


def state(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_repository_gives_one_commit_and_is_not_modified(checkout):
    first, fix = git(checkout, "rev-parse", "HEAD~", "HEAD").split()
    before = state(checkout)
    with open_workspace(Task("t", Repository(checkout, "HEAD~"))) as workspace:
        seen = workspace.execute({"command": "cat calc.py; git log --all --format=%H"})["output"]
        assert seen == f"{FILES['calc.py']}{first}\n"
        assert workspace.execute({"command": f"git cat-file -e {fix}"})["returncode"]
        assert workspace.execute({"command": "grep -r 'my project' .git"})["output"] == ""
        workspace.execute({"command": f"{FIX}; git commit -am edit"})
    assert state(checkout) == before


def test_a_folder_is_taken_as_it_is_without_its_history(checkout):
    before = state(checkout)
    with open_workspace(Task("t", Folder(checkout))) as workspace:
        command = "cat calc.py; ls; git log --format=%s; git status -s; rm calc.py"
        assert (
            workspace.execute({"command": command})["output"] == "unsaved\ncalc.py\ntests\nStart\n"
        )
    assert state(checkout) == before


def test_a_folders_fingerprint_follows_its_program_alone(checkout):
    folder = Folder(checkout)
    before = folder.fingerprint()
    write_tree(checkout, {"tests/__pycache__/x.pyc": "", ".git/x": ""})
    assert folder.fingerprint() == before
    write_tree(checkout, {"calc.py": "UNSAVED\n"})
    assert folder.fingerprint() != before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: Repository(path, "no-such-branch"), "no-such-branch"),
        (lambda path: Repository(path / "tests"), "not the top"),
        (lambda path: Folder(path / "missing"), "not a folder"),
        (lambda path: Files({"../x.py": ""}), "relative path"),
        (lambda path: Files({".git/config": ""}), "relative path"),
        (lambda path: Task("t", str(path)), r"Folder\(path\)"),
        (lambda path: toy_task(deciding_tests="tests"), "must be a list"),
        (lambda path: toy_task(hidden_files={"/x": ""}), "relative path"),
        (lambda path: toy_task(workdir="."), "workdir"),
        (lambda path: Limits(test_seconds=0), "positive"),
    ],
)
def test_bad_input_is_named(checkout, make, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        make(checkout)


def test_which_files_are_tests():
    task = toy_task(deciding_tests=["checks/all.py::test_x"])
    tests = ["pkg/tests/data/a.json", "test/a.js", "pkg/test_a.py", "a/b.spec.ts", "checks/all.py"]
    program = ["django/test/client.py", "numpy/testing/utils.py", "contest.py", "checks/other.py"]
    assert [path for path in tests + program if task.is_test_file(path)] == tests


def files_seen(source):
    with open_workspace(Task("t", source)) as workspace:
        listing = workspace.execute({"command": "find . -name .git -prune -o -type f -print"})
        snapshots = Snapshotter(workspace)
        found = {path.removeprefix("./") for path in listing["output"].split()}
        workspace.execute({"command": f"echo | tee -a {' '.join(found)}"})
        return found, set(re.findall(r"(?m)^\+\+\+ b/(.*)", snapshots.patch()))


def test_a_folder_holds_what_git_would_and_every_edit_to_it_is_seen(tmp_path):
    rng = random.Random(0)
    paths = ["a.py", ".env", "lib/b.py", "lib/.env", "lib/deep/c.py", "data/d.csv", "x.log"]
    for number in range(8):
        rules = rng.sample([".env", "lib/", "*.log", "deep", "/data", "*.py", "!a.py"], 3)
        files = dict.fromkeys(paths, "x\n") | {".gitignore": "\n".join(rules) + "\n"}
        folder = write_tree(tmp_path / str(number), files)
        git(folder, "init")
        if is_clone := number % 2:
            git(folder, "add", "--force", *rng.sample(paths, 2))
        expected = set(
            git(folder, "ls-files", "--cached", "--others", "--exclude-standard").split()
        )
        if not is_clone:
            shutil.rmtree(folder / ".git")
        assert files_seen(Folder(folder)) == (expected, expected), rules


def test_ignored_files_that_the_program_needs(tmp_path):
    files = {".gitignore": "gen/\nnode_modules\n", "gen/table.py": "\n", "gen/key": "\n"}
    files |= {"node_modules/a/b.js": "\n", "test_a.py": "import gen.table\ndef test(): pass\n"}
    write_tree(tmp_path, files)
    with Labeler() as labeler:
        assert "include=['gen']" in labeler.evaluate(toy_task(source=Folder(tmp_path))).error
        folder = Folder(tmp_path, include=["gen/table.py"])
        assert labeler.evaluate(toy_task(source=folder)).tests.passed
    tracked = {".gitignore", "gen/table.py", "test_a.py"}
    assert files_seen(folder) == (tracked | {"node_modules/a/b.js"}, tracked)


def test_a_folder_need_not_be_a_working_repository(tmp_path):
    write_tree(
        tmp_path, {".gitignore": "inner\n", "inner/a.py": "\n", "inner/.gitignore": ".env\n"}
    )
    git(tmp_path, "init")
    for extra in ({".env": "\n"}, {".git": "gitdir: /gone\n"}):
        folder = Folder(write_tree(tmp_path / "inner", extra))
        assert files_seen(folder)[0] == {"a.py", ".gitignore"}
