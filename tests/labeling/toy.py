"""A tiny project with a known bug, and ways to make runs on it."""

import subprocess

from latentprog.labeling import Files, Snapshotter, Task, open_workspace
from latentprog.labeling.mini import DockerEnvironment
from latentprog.trajectories import PROPERTIES, Trajectory

FILES = {
    "calc.py": "def double(x):\n    return x + 2\n",
    "tests/test_calc.py": (
        "from calc import double\n\n"
        "def test_two():\n    assert double(2) == 4\n\n"
        "def test_three():\n    assert double(3) == 6\n"
    ),
}
TWO, THREE = "tests/test_calc.py::test_two", "tests/test_calc.py::test_three"
FIX = "sed -i 's/x + 2/x * 2/' calc.py"

# For tests of the labeler itself, a runner that starts much faster than pytest.
QUICK_TESTS = """
grep -q 'x \\* 2' calc.py || bad='<failure/>'
echo "<testsuite><testcase name='two'/><testcase name='three'>$bad</testcase></testsuite>" > $REPORT
"""


def toy_task(files=FILES, **settings):
    settings = {"id": "toy", "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}} | settings
    return Task(**{"source": Files(files)} | settings)


def run_of(task, commands, id="run", environment="bubblewrap"):
    """A run with one command a step, and the versions that they really made."""
    with open_workspace(task, environment) as workspace:
        snapshots = Snapshotter(workspace)
        for step, command in enumerate(commands):
            result = workspace.execute({"command": command})
            assert result["returncode"] == 0, result
            snapshots.record(step)
    return Trajectory(id, task_id=task.id, versions=snapshots.versions, n_steps=len(commands))


def patch_of(task, command):
    return run_of(task, [command]).versions[-1].patch


def label_strings(run):
    """For each step, the four properties of the program that it left, such as "110?"."""
    columns = [run.labels(name, "same_step") for name in PROPERTIES]
    signs = {0: "0", 1: "1"}
    return ["".join(signs.get(value, "?") for value in row) for row in zip(*columns, strict=True)]


def git(folder, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


class OtherEngine:
    """Podman, as an engine that the library knows nothing about and reaches only by `execute`."""

    def __init__(self, image, **settings):
        closed = {"executable": "podman", "run_args": ["--rm", "--init", "--network=none"]}
        self._podman = DockerEnvironment(image=image, **closed, **settings)

    def __getattr__(self, name):
        return getattr(self._podman, name)
