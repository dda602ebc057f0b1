"""Label runs on a real project: toolz, from its source archive on PyPI, with its own tests.

    python examples/label_real_project.py

One bug is planted in `toolz.take`. The runs are scripted, not a model's, so that each edit has a
known effect; the script fails if a label differs from it. It needs the `agents` extra and
bubblewrap.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pandas as pd

import latentprog as lp
from latentprog.labeling import Folder, replay_runs
from latentprog.trajectories import PROPERTIES, Message, ToolCall

VERSION = "1.0.0"
MODULE = "toolz/itertoolz.py"
RIGHT, WRONG = "return itertools.islice(seq, n)", "return itertools.islice(seq, n - 1)"
FIX = f"sed -i 's/{WRONG}/{RIGHT}/' {MODULE}"

# Each step's command, and its effect: well-formed, fully correct, partly correct, a regression.
ROLLOUTS = {
    "winding": {
        "look": (f"grep -n -A10 'def take(' {MODULE}", "1000"),
        "syntax error": (f"echo 'def broken(:' >> {MODULE}", "0001"),
        "revert": ("git checkout .", "1000"),
        "new file": ("echo 'print(1)' > reproduce.py", "1000"),
        "fix": (FIX, "1110"),
        # It breaks fewer tests than the bug did, so it is still partly correct.
        "regression": (f"sed -i 's/len(seq) == len(set(seq))/True/' {MODULE}", "1011"),
        "broken collection": (f"echo 'import no_such_module' >> {MODULE}", "1001"),
        "start again": ("git checkout . && rm reproduce.py", "1000"),
        "fix again": (FIX, "1110"),
    },
    "direct": {
        "delete the failing test": ("rm toolz/tests/test_itertoolz.py", "1000"),
        "restore it and fix": (f"git checkout . && {FIX}", "1110"),
    },
}


def buggy_project(folder):
    download = ["download", "--quiet", "--no-deps", "--no-binary=toolz", f"toolz=={VERSION}"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
    with tarfile.open(folder / f"toolz-{VERSION}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    project = folder / f"toolz-{VERSION}"
    (project / MODULE).write_text((project / MODULE).read_text().replace(RIGHT, WRONG))
    return project


def scripted_run(name, steps):
    """A run as most agents leave it: commands and return codes, but no program versions."""
    calls = (ToolCall("bash", {}, command=command, returncode=0) for command, _ in steps.values())
    messages = [Message("assistant", tool_calls=(call,)) for call in calls]
    return lp.Trajectory(name, task_id="toolz-take", messages=messages)


def main():
    runs = [scripted_run(name, steps) for name, steps in ROLLOUTS.items()]
    with tempfile.TemporaryDirectory() as folder:
        task = lp.Task(
            "toolz-take",
            Folder(buggy_project(Path(folder))),
            test_command="python -m pytest toolz",
            deciding_tests=["toolz/tests/test_itertoolz.py"],
            env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        )
        runs = lp.labeling.label_runs(replay_runs(runs, [task]), [task])

    e0 = runs[0].versions[0].tests
    print(f"At e0, {len(e0.passed)} tests pass and {len(e0.failed)} fail.")
    for run in runs:
        steps = ROLLOUTS[run.id]
        labels = {name: run.labels(name, timing="same_step") for name in PROPERTIES}
        table = pd.DataFrame(labels, index=list(steps))
        print(f"\n{run.id}\n{table.to_string(float_format='%.0f')}")
        expected = [list(map(int, effect)) for _, effect in steps.values()]
        if table.to_numpy().tolist() != expected:
            sys.exit(f"The labels of {run.id!r} differ from the edits' known effects.")


if __name__ == "__main__":
    main()
