"""What labelling costs beyond the tests themselves, on a large repository.

    python benchmarks/labeling.py [--files 5000] [--versions 40]

The test command only writes a report, so the whole time counts as overhead.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from timing import print_machine, timed

import latentprog as lp
from latentprog.labeling import Labeler, Repository, Snapshotter, open_workspace

INSTANT_TESTS = """echo '<testsuite><testcase name="a"/></testsuite>' > $REPORT"""


def make_repository(folder, n_files):
    """Python files of about 4 KB, 20 to a folder."""
    for index in range(n_files):
        path = folder / f"package{index // 20}/module{index % 20}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"def f{i}(x):\n    return x + {index}\n\n" for i in range(128)))
    commit = "git -c user.name=b -c user.email=b@localhost -c gc.auto=0 commit -qm start"
    add = "git -c core.bigFileThreshold=1 add ."
    subprocess.run(f"git init -q && {add} && {commit}", shell=True, cwd=folder, check=True)


def checkout_afresh(repository, target, patch):
    """The plain way to get a version's tree, with no sandbox, parser or tests."""
    script = 'git clone -q "$0" "$1" && git -C "$1" apply && rm -rf "$1"'
    subprocess.run(["sh", "-c", script, repository, target], input=patch.encode(), check=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--versions", type=int, default=40)
    options = parser.parse_args()
    print_machine("mini-swe-agent")
    with tempfile.TemporaryDirectory() as name:
        folder, n = Path(name), options.versions
        make_repository(folder / "repository", options.files)
        task = lp.Task("big", Repository(folder / "repository"), test_command=INSTANT_TESTS)

        opening, workspace = timed(lambda: open_workspace(task))
        with workspace:
            starting, snapshots = timed(lambda: Snapshotter(workspace))
            recording = 0
            for step in range(n):
                workspace.execute({"command": f"echo x = {step} >> package0/module{step % 5}.py"})
                recording += timed(lambda step=step: snapshots.record(step))[0]
        run = lp.Trajectory("run", task_id="big", versions=snapshots.versions, n_steps=n)

        def label():
            return lp.labeling.label_runs(
                [run], [task], cache=folder / "cache", workers=1, progress=False
            )

        cold, labelled = timed(label)
        assert all(version.tests and version.well_formed for version in labelled[0].versions)
        warm, _ = timed(label)
        patches = [version.patch for version in run.versions[1:]]
        with Labeler() as labeler:
            labeler.evaluate(task)
            steady, _ = timed(lambda: [labeler.evaluate(task, patch) for patch in patches])
        afresh, _ = timed(
            lambda: checkout_afresh(folder / "repository", folder / "clone", patches[-1]), repeats=3
        )

    print(f"{options.files:,} files, {n + 1} versions, one worker")
    for what, seconds in {
        "label_runs, a version, with set-up and clean-up": cold / (n + 1),
        "each further version": steady / n,
        "a version from the cache": warm / (n + 1),
        "clone, apply and remove for each version instead": afresh,
        "open a workspace": opening,
        "first snapshot": starting,
        "each further snapshot": recording / n,
    }.items():
        print(f"{what:<50} {seconds:8.4f} s")
    print(f"A further version costs {afresh / (steady / n):.1f}x less than a fresh clone.")


if __name__ == "__main__":
    main()
