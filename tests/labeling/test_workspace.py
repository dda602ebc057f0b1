"""What holds in every kind of sandbox."""

import random

import pytest
from minisweagent.environments.docker import DockerEnvironmentConfig
from minisweagent.environments.singularity import SingularityEnvironmentConfig

from latentprog.labeling import Image, Limits, SandboxUnavailableError, open_workspace
from latentprog.labeling.containers import container_settings
from latentprog.labeling.mini import DockerEnvironment, SingularityEnvironment, Submitted
from tests.labeling.toy import FILES, toy_task, write_tree

LISTING = "find . -name .git -prune -o -exec stat -c '%N %A' {} + | sort; cat calc.py tests/*"


def test_commands_act_as_mini_swe_agent_expects(environment):
    with open_workspace(toy_task(env={"WORD": "a 'b'"}), environment) as workspace:
        result = workspace.execute({"command": "pwd; echo $WORD >&2; cat; printf '\\xff'; exit 3"})
        assert result == {"output": "/testbed\na 'b'\n�", "returncode": 3, "exception_info": ""}
        assert workspace.execute({"command": "kill -9 $$"})["returncode"] == 137
        assert workspace.get_template_vars()["cwd"] == "/testbed"
        assert workspace.serialize()["info"]["config"]["environment"]["cwd"] == "/testbed"
        with pytest.raises(Submitted):
            workspace.execute({"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})


def test_commands_and_files_may_be_longer_than_an_argument(environment):
    text = random.Random(0).randbytes(150_000).hex() + "\r\né\n"
    with open_workspace(toy_task(), environment) as workspace:
        workspace.write_files({"new/a b.txt": text})
        command = f"cmp - 'new/a b.txt' <<'END' && cat new/*\n{text}END"
        assert workspace.execute({"command": command})["output"] == text


def test_limits_hold(environment):
    limits = Limits(output_bytes=1000, file_bytes=2048, memory_bytes=2**27)
    with open_workspace(toy_task(limits=limits), environment) as workspace:
        hang = workspace.run("echo started; sleep 60", seconds=1)
        assert (hang.output, hang.limit) == (b"started\n", "time")
        flood = workspace.run("yes", seconds=30)
        assert (len(flood.output), flood.limit) == (1000, "output")
        assert workspace.run("sleep 60 &", seconds=30).limit is None
        compound = workspace.run("sleep 60 | cat; sleep 60; true", seconds=1)
        daemon = workspace.run("setsid sleep 600 & sleep 0.2; echo left", seconds=30)
        assert (compound.limit, daemon.limit, daemon.text) == ("time", None, "left\n")
        big = workspace.run("(yes > big) 2>/dev/null; wc -c < big", seconds=30)
        assert big.text.split()[-1] == "2048"
        hog = workspace.run("python -Sc 'x = b\"x\" * 2**28\nwhile 1: 0'", seconds=30)
        assert hog.limit == "memory" or "MemoryError" in hog.text


def test_reset_leaves_no_trace(environment):
    with open_workspace(toy_task(), environment) as workspace:
        fresh = workspace.execute({"command": LISTING})["output"]
        assert FILES["calc.py"] in fresh
        mess = "sed -i s/2/3/ calc.py; mv tests t; ln -s /tmp tests; touch /tmp/x; rm -rf .git"
        assert workspace.execute({"command": mess})["returncode"] == 0
        workspace.reset()
        assert workspace.execute({"command": LISTING})["output"] == fresh
        assert workspace.execute({"command": "git status -s; ls /tmp/x*"})["output"].startswith(
            "ls:"
        )


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ("local", ValueError, "no sandbox"),
        ({"environment_class": "local", "timeout": 5}, ValueError, "no sandbox"),
        ("dokcer", ValueError, "Choose 'bubblewrap', 'docker'"),
        ("podman", ValueError, "has no image"),
        ({"environment_class": "bubblewrap", "wrapper_args": []}, ValueError, "wrapper_args"),
        (
            {"environment_class": "docker", "image": "x", "executable": "/no/such/engine"},
            SandboxUnavailableError,
            "/no/such/engine was not found",
        ),
        (
            {"environment_class": "docker", "image": "x", "executable": "false"},
            SandboxUnavailableError,
            "Start the engine",
        ),
    ],
)
def test_unsafe_or_unusable_environments_are_refused(choice, error, message):
    with pytest.raises(error, match=message):
        open_workspace(toy_task(), choice)


def test_an_image_needs_a_container():
    with pytest.raises(ValueError, match='environment="docker"'):
        open_workspace(toy_task(source=Image("python:3.12")))


def test_container_engines_start_without_a_network_unless_asked():
    task = toy_task(source=Image("python:3.12"), limits=Limits(memory_bytes=10**9))
    docker = DockerEnvironmentConfig(**container_settings(task, DockerEnvironment, {}))
    assert {"--network=none", "--memory=1000000000"} <= set(docker.run_args)
    opened = container_settings(task, DockerEnvironment, {"run_args": ["--network", "bridge"]})
    assert "--network=none" not in opened["run_args"]
    assert "--memory=1000000000" in opened["run_args"]
    apptainer = SingularityEnvironmentConfig(**container_settings(task, SingularityEnvironment, {}))
    assert apptainer.image == "docker://python:3.12"
    assert {"--containall", "--no-home", "--network=none"} <= set(apptainer.exec_args)


def test_podman_is_told_the_registry_that_docker_assumes(image_of, tmp_path):
    def named(image, engine="podman"):
        task = toy_task(source=Image(image))
        return container_settings(task, DockerEnvironment, {"executable": engine})["image"]

    assert named("swebench/sweb.eval:latest") == "docker.io/swebench/sweb.eval:latest"
    local = image_of(write_tree(tmp_path, {"a": ""})).removeprefix("localhost/")
    for image in ("example.org/a/b", "localhost:5000/a", local):
        assert named(image) == image
    assert named("a/b", "docker") == "a/b"


def test_an_image_that_is_a_folder_is_built_once_and_put_back(tmp_path):
    """Apptainer cannot start in CI. This takes its two commands, and sandboxes with bubblewrap."""
    engine = f"""#!/bin/bash
if [ $1 = build ]; then echo >> {tmp_path}/builds; exec cp -a "$4" "$3"; fi
while [ $1 != --writable ]; do shift; done
exec bwrap --unshare-all --cap-drop ALL --bind "$2" / --ro-bind /usr /usr --proc /proc --dev /dev \\
    --clearenv --setenv PATH /usr/bin --chdir / "${{@:3}}"
"""
    write_tree(tmp_path, {"engine": engine, "image/testbed/a": "e0", "image/tmp/keep": ""})
    (tmp_path / "engine").chmod(0o755)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / "image" / name).symlink_to(f"usr/{name}")
    task = toy_task(source=Image(str(tmp_path / "image"), setup="echo ' set up' >> a"))
    choice = {"environment_class": "singularity", "executable": str(tmp_path / "engine")}
    with open_workspace(task, choice) as workspace:
        for _ in range(2):
            result = workspace.execute({"command": "cat a; ls /tmp; rm a; touch /tmp/x"})
            assert result["output"] == "e0 set up\nkeep\n"
            workspace.reset()
    assert (tmp_path / "builds").read_text() == "\n"
