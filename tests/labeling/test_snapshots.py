import random

from latentprog.labeling import Repository, Snapshotter, Task, open_workspace
from latentprog.labeling.patches import apply_patch
from tests.labeling.toy import FILES, FIX, git, run_of, toy_task, write_tree

DIGEST = (
    "find . -name .git -prune -o -type f -printf '%p %m ' -exec cksum {} ';' -o -type l "
    "-printf '%p %l\\n' | sort"
)
EDITS = [
    FIX,
    "rm -f tests/test_calc.py",
    "mv calc.py 'my calc é.py'",
    "head -c 300 /dev/urandom > blob.bin",
    "printf 'caf\\xe9\\n' > latin.py",
    "printf 'a\\r\\nb' > crlf.txt; echo '* text=auto' > .gitattributes",
    "chmod +x *.py",
    "ln -sfn tests link",
    ": > $'-odd\\tname\\n*'",
    "git init -q sub; echo $RANDOM > sub/a; git init -q sub/sub; echo b > sub/sub/b",
    "rm -rf tests; echo file > tests",
    "git add -A; git -c user.name=a -c user.email=a@localhost commit -qm work",
    "rm -rf .git",
]


def test_a_patch_rebuilds_the_tree_after_any_edits(environment):
    task, rng = toy_task(), random.Random(0)
    with open_workspace(task, environment) as agent, open_workspace(task, environment) as other:
        snapshots = Snapshotter(agent)
        for edit in rng.sample(EDITS, len(EDITS)):
            agent.execute({"command": edit})
            other.reset()
            apply_patch(other, snapshots.patch())
            assert other.execute({"command": DIGEST}) == agent.execute({"command": DIGEST}), edit


def test_only_a_changed_tree_is_a_version_and_a_return_counts():
    caches = "mkdir -p __pycache__ .pytest_cache; touch __pycache__/a.pyc .pytest_cache/v calc.py"
    run = run_of(toy_task(), ["ls", FIX, caches, "git checkout .", "true", FIX])
    assert [version.step for version in run.versions] == [-1, 1, 3, 5]
    assert [version.patch for version in run.versions] == ["", run.versions[1].patch] * 2


def test_the_agent_sees_nothing_and_its_git_settings_are_not_used():
    view = "git status -s; git for-each-ref; find .git /tmp ~ -type f | sort | xargs cksum; ls -a /"
    settings = (
        "for scope in --local --global; do git config $scope filter.mark.clean 'touch ran; cat'; "
        "git config $scope diff.noprefix true; done; echo 'new.py filter=mark' > .gitattributes"
    )
    with open_workspace(toy_task()) as workspace:
        snapshots = Snapshotter(workspace)
        workspace.execute({"command": f"{FIX}; touch new.py; {settings}; git status"})
        before = workspace.execute({"command": view})
        assert "--- a/calc.py" in snapshots.patch()
        assert workspace.execute({"command": view}) == before
        assert workspace.execute({"command": "test -e ran"})["returncode"] == 1


def test_ignored_files_are_edits_only_if_the_project_tracks_them(tmp_path):
    write_tree(tmp_path, FILES | {".gitignore": "*.gen\n", "kept.gen": "1\n"})
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", ".")
    git(tmp_path, "commit", "-m", "start")
    run = run_of(Task("t", Repository(tmp_path)), ["echo 1 > built.gen", "echo 2 > kept.gen"])
    assert run.edit_steps == (1,)
    assert "built.gen" not in run.versions[1].patch


def test_a_tree_that_cannot_be_read_is_a_version_without_a_patch():
    run = run_of(toy_task(), ["echo a > secret; chmod 0 secret", "rm -f secret"])
    assert [version.patch for version in run.versions] == ["", None, ""]
    assert "Permission denied" in run.versions[1].error
