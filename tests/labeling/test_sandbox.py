import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from latentprog.labeling import Limits, SandboxUnavailableError, open_workspace
from tests.labeling.toy import toy_task, write_tree


def shell(command, task=None):
    with open_workspace(task or toy_task()) as workspace:
        return workspace.execute({"command": command})


def running(marker):
    """The host's processes whose command line holds the marker."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] * (marker.encode() in path.read_bytes())
        except OSError:
            continue
    return found


def test_a_listener_on_the_host_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert subprocess.run(["bash", "-c", command]).returncode == 0
        assert "refused" in shell(command)["output"]


def test_the_users_variables_and_home_are_out_of_sight(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(write_tree(tmp_path, {"notes.txt": "planted-note"})))
    monkeypatch.setenv("PLANTED", "planted-value")
    task = toy_task(env={"GIVEN": "given-value"})
    output = shell(f"env; cat /proc/*/environ ~/notes.txt {tmp_path}/notes.txt", task)["output"]
    assert "given-value" in output
    assert "planted-" not in output


def test_no_host_path_reaches_a_transcript():
    with open_workspace(toy_task()) as workspace:
        command = "pwd; env; git log; git status; cat /proc/1/cmdline; python -c 'import calc; 1/0'"
        output = workspace.execute({"command": command})["output"]
        stored = f"{workspace.serialize()} {workspace.get_template_vars()}"
        assert output.startswith("/testbed\n")
        assert workspace.working_dir.name not in output + stored
    assert not workspace.working_dir.exists()


def test_the_running_python_and_toolchains_are_usable_but_read_only(tmp_path):
    write_tree(tmp_path, {"bin/tool": "#!/bin/sh\necho tool ran"})
    (tmp_path / "bin/tool").chmod(0o755)
    command = f"tool; python -c 'import sys, pytest; print(sys.prefix)'; touch {tmp_path}/new"
    output = shell(command, toy_task(toolchains=[tmp_path]))["output"]
    assert output.splitlines()[:2] == ["tool ran", sys.prefix]
    assert "Read-only" in output
    assert not (tmp_path / "new").exists()


def test_commands_have_no_privileges_and_only_their_own_folders_are_writable():
    assert shell("grep CapEff /proc/self/status")["output"].split()[1] == "0" * 16
    folders = f"/ /usr /etc /dev /proc/sys/kernel/hostname {sys.prefix}/lib /tmp ~ . /dev/shm"
    output = shell(f"for f in {folders}; do test -w $f && echo $f; done")["output"]
    assert output.split() == ["/tmp", "/home/agent", ".", "/dev/shm"]


def test_the_tree_is_imported_before_an_installed_copy():
    task = toy_task({"src/tqdm/__init__.py": ""})
    output = shell("cd /; python -c 'import tqdm; print(tqdm.__file__)'", task)["output"]
    assert output == "/testbed/src/tqdm/__init__.py\n"


@pytest.mark.parametrize(
    ("ending", "limits", "limit"),
    [
        ("true", Limits(), None),
        ("sleep 60", Limits(command_seconds=0.3), "time"),
        ("yes", Limits(output_bytes=10_000), "output"),
        ("for i in $(seq 30); do sleep 60 & done; wait", Limits(processes=20), "process"),
        # Each of the three is within the limit.
        (
            "for i in 1 2 3; do python -Sc 'x = b\"x\" * 2**26; import time; time.sleep(60)' & done"
            "; wait",
            Limits(memory_bytes=150 * 2**20),
            "memory",
        ),
    ],
)
def test_a_command_ends_at_its_limit_and_leaves_no_process(ending, limits, limit):
    marker = f"600.{uuid.uuid4().int}"
    daemon = f"setsid sleep {marker} >/dev/null 2>&1 & sleep 0.1"
    result = shell(f"{daemon}; kill -0 $! && {{ {ending}; }}", toy_task(limits=limits))
    assert result["returncode"] == (-1 if limit else 0)
    assert result["exception_info"] == (
        f"The command was ended at its {limit} limit." * bool(limit)
    )
    assert len(result["output"]) <= limits.output_bytes
    assert not running(marker)


def test_without_bubblewrap_the_error_says_how_to_get_it(monkeypatch, tmp_path):
    task = toy_task()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailableError, match="apt install bubblewrap"):
        open_workspace(task)


def test_a_bubblewrap_that_cannot_start_is_reported(monkeypatch, tmp_path):
    write_tree(tmp_path, {"bwrap": "#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1"})
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SandboxUnavailableError, match=r"(?s)No permissions.*user namespaces"):
        open_workspace(toy_task())


def test_importing_prints_nothing_and_a_task_needs_no_extra():
    code = (
        "import sys, latentprog as lp; lp.Task; assert 'minisweagent' not in sys.modules; "
        "lp.labeling.label_runs"
    )
    env = {name: value for name, value in os.environ.items() if name != "MSWEA_SILENT_STARTUP"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
