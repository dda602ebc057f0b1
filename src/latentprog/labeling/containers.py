"""A task's tree in one of mini-swe-agent's container environments."""

import base64
import io
import logging
import math
import os
import re
import shlex
import subprocess
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentprog.labeling.mini import DockerEnvironment, SingularityEnvironment
from latentprog.labeling.mirror import Mirror
from latentprog.labeling.scratch import Scratch
from latentprog.labeling.sources import Image
from latentprog.labeling.tasks import Limits, Task
from latentprog.labeling.workspace import (
    KILLED,
    RUN_STDIN,
    SCRIPT_LIMITS,
    STATE,
    Outcome,
    SandboxUnavailableError,
    Workspace,
    WorkspaceError,
    feed,
)

# These environments take only a command line, and one argument holds 128 KiB.
CHUNK = 100_000
GRACE_SECONDS = 60
THREADS_A_PROCESS = 16

# The environments set no limit but time, and at that one they leave the command running. So the
# limits are set inside, by bash alone: BusyBox's `timeout` ends only its own child. With `set -m`
# each job leads a process group. A daemon leaves its group, and is known by our pipe that it holds.
_WRAPPER = """mkdir -p {state} && cd {cwd} && ulimit -c 0 -f {file_kib} -d {memory_kib} || exit
echo BEGIN
{{
    set -m
    {{ {source} | base64 -d | {command} 2>&1; }} & job=$!
    {{ sleep {seconds}; kill -KILL -- -$job; }} > /dev/null & clock=$!
    wait $job
    echo $? > {state}/returncode
    kill -KILL -- -$job -$clock
    for end in /proc/[0-9]*/fd/[12]; do
        holder=${{end#/proc/}}; holder=${{holder%%/*}}
        [[ $holder != "$BASHPID" && $end -ef /proc/$BASHPID/fd/1 ]] && kill -KILL "$holder"
    done
}} 2>/dev/null | head -c {output_bytes} | base64
echo "END $(< {state}/returncode) $SECONDS"
"""
_ANSWER = re.compile(r"BEGIN\n([A-Za-z0-9+/=\n]*)END (\d+) (\d+)\n")


class Container(Workspace):
    """A task's tree in Docker, Podman, Apptainer or Modal, reached only through `execute`."""

    def __init__(self, task: Task, environment_class: type, settings: Mapping[str, Any]) -> None:
        self.task = task
        self._class = environment_class
        self._settings = container_settings(task, environment_class, settings)
        self._env = {**settings.get("env", {}), **task.env}
        self._archive = b"" if isinstance(task.source, Image) else _archive(task)
        self._environment: Any = None
        self._pristine: tuple[Scratch, Mirror] | None = None
        self.reset()

    def reset(self) -> None:
        if self._pristine:
            self._pristine[1].restore()
            return
        self.cleanup()
        self._start_container()
        try:
            self._make_e0()
            if issubclass(self._class, SingularityEnvironment):
                self._keep_pristine(self._environment.sandbox_dir)
        except BaseException:
            self.cleanup()  # Nobody else holds the container yet, and Modal's would run on.
            raise

    def _keep_pristine(self, root: Path) -> None:
        """Apptainer's container is a folder, far quicker to put back than to build again."""
        scratch = Scratch()
        subprocess.run(["chmod", "-R", "u+rwX", root], check=True)
        mirror = Mirror(root.rename(scratch.path / "e0"), scratch.path / "root")
        self._environment.sandbox_dir = scratch.path / "root"
        self._pristine = scratch, mirror
        mirror.restore()

    def _start_container(self) -> None:
        try:
            self._environment = self._class(**self._settings)
        except FileNotFoundError as error:
            raise SandboxUnavailableError(
                f"{error.filename} was not found. Install it, or choose another `environment`."
            ) from error
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            reason = os.fsdecode(error.stderr or str(error))
            if issubclass(self._class, DockerEnvironment) and not _answers(error.cmd[0]):
                raise SandboxUnavailableError(
                    f"`{error.cmd[0]} info` fails. Start the engine, or choose another "
                    f"`environment`. It said: {reason}"
                ) from error
            raise WorkspaceError(f"The container did not start: {reason}") from error
        self.config = self._environment.config

    def _make_e0(self) -> None:
        if isinstance(self.task.source, Image):
            self.script(self.task.source.setup)
            return
        folder = shlex.quote(self.task.workdir)
        unpack = f"mkdir -p {folder} && cd {folder} && ! ls -A | grep . && tar -xzof -"
        seconds = SCRIPT_LIMITS.command_seconds
        unpacked = self._start(unpack, self._archive, "/", {}, seconds, SCRIPT_LIMITS)
        if unpacked.returncode:
            raise WorkspaceError(f"workdir {folder} must be empty and writable: {unpacked.text}")

    def run(self, command: str, *, seconds: float, cwd: str = "", state: bool = False) -> Outcome:
        cwd = cwd or self.task.workdir
        return self._start(command, b"", cwd, self._env, seconds, self.task.limits)

    def _run_script(self, script: str, stdin: bytes) -> Outcome:
        seconds = SCRIPT_LIMITS.command_seconds
        return self._start(script, stdin, self.task.workdir, {}, seconds, SCRIPT_LIMITS)

    def _start(
        self,
        command: str,
        stdin: bytes,
        cwd: str,
        env: Mapping[str, str],
        seconds: float,
        limits: Limits,
    ) -> Outcome:
        seconds = math.ceil(seconds)
        wrapper = _WRAPPER.format(
            state=STATE,
            cwd=shlex.quote(cwd),
            file_kib=math.ceil(limits.file_bytes / 1024),
            memory_kib=math.ceil(limits.memory_bytes / 1024),
            source=self._upload(feed(command, stdin)),
            command=shlex.join(["env", *map("=".join, env.items()), "bash", "-c", RUN_STDIN]),
            seconds=seconds,
            output_bytes=limits.output_bytes + 1,
        )
        printed = self._execute(wrapper, seconds)
        answer = _ANSWER.search(printed)
        if answer is None:
            raise WorkspaceError(f"The container gave no answer: {printed[-2000:]}")
        output, returncode = base64.b64decode(answer[1]), int(answer[2])
        if len(output) > limits.output_bytes:
            return Outcome(output[: limits.output_bytes], -1, "output")
        if returncode == KILLED and int(answer[3]) >= seconds:
            return Outcome(output, -1, "time")
        return Outcome(output, returncode)

    def _upload(self, content: bytes) -> str:
        """A shell command that prints the content in base64."""
        text = base64.b64encode(content).decode()
        if len(text) <= CHUNK:
            return f"echo {text}"
        for start in range(0, len(text), CHUNK):
            write = f"echo {text[start : start + CHUNK]} {'>>' if start else '>'} {STATE}/upload"
            self._execute(f"mkdir -p {STATE} && {write}", 0)
        return f"cat {STATE}/upload"

    def _execute(self, script: str, seconds: int) -> str:
        action = {"command": shlex.join(["bash", "-c", script])}
        result = self._environment.execute(action, timeout=seconds + GRACE_SECONDS)
        if result["returncode"]:
            reason = result["output"][-2000:] or result["exception_info"][-200:]
            raise WorkspaceError(f"The container failed: {reason}")
        return str(result["output"])

    def cleanup(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            # Modal's class is the one without `cleanup`.
            (getattr(environment, "cleanup", None) or environment.stop)()
        if self._pristine:
            self._pristine[0].remove()
            self._pristine = None

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return dict(self._environment.get_template_vars(**{"cwd": self.task.workdir} | kwargs))

    def serialize(self) -> dict[str, Any]:
        stored: dict[str, Any] = self._environment.serialize()
        stored["info"]["config"]["environment"]["cwd"] = self.task.workdir
        return stored


def container_settings(
    task: Task, environment_class: type, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of a mini-swe-agent environment, closed off where its engine can do that."""
    settings = {**given, "cwd": "/", "env": {}}
    if isinstance(task.source, Image):
        settings["image"] = task.source.name
    if "image" not in settings:
        raise ValueError(
            f"Task {task.id!r} has no image. Give it an `Image` as its source, or name one to copy "
            'its tree into: environment={"environment_class": "docker", "image": "python:3.12"}.'
        )
    if issubclass(environment_class, DockerEnvironment):
        ours = {
            "--network": "none",
            "--memory": task.limits.memory_bytes,
            "--pids-limit": task.limits.processes * THREADS_A_PROCESS,
            "--entrypoint": "",  # It would get the `sleep` that keeps the container up.
        }
        theirs = list(given.get("run_args", ()))
        named = {argument.partition("=")[0] for argument in theirs}
        defaults = [f"{option}={value}" for option, value in ours.items() if option not in named]
        settings["run_args"] = ["--rm", "--init", *defaults, *theirs]
        # mini-swe-agent's own logger prints a line for every container.
        settings["logger"] = logging.getLogger(__name__)
        # A login shell would replace the image's PATH with that of its /etc/profile.
        usual = {"pull_timeout": 3600, "container_timeout": "12h", "interpreter": ["bash", "-c"]}
        settings = usual | settings
        settings["image"] = _qualified(str(settings["image"]), engine_of(settings))
    elif issubclass(environment_class, SingularityEnvironment):
        if "://" not in settings["image"] and not Path(settings["image"]).exists():
            settings["image"] = f"docker://{settings['image']}"
        # Otherwise each command gets an empty /root, and a small /tmp of its own.
        closed = "--containall --no-home --no-mount=tmp --fakeroot --net --network=none"
        settings.setdefault("exec_args", closed.split())
    return settings


def engine_of(settings: Mapping[str, Any]) -> str:
    return str(settings.get("executable") or os.getenv("MSWEA_DOCKER_EXECUTABLE", "docker"))


def image_id(engine: str, image: str) -> str:
    """The digest of the image that a name stands for on this machine, or "" if it has none."""
    with suppress(FileNotFoundError):
        inspect = [engine, "image", "inspect", "--format={{.Id}}", "--", image]
        return subprocess.run(inspect, capture_output=True, text=True).stdout.strip()
    return ""


def _qualified(image: str, engine: str) -> str:
    """Docker looks on its hub for a name without a registry, and Podman nowhere."""
    host, slash, _ = image.partition("/")
    has_registry = slash and (host == "localhost" or "." in host or ":" in host)
    if has_registry or "podman" not in Path(engine).name or image_id(engine, image):
        return image
    return f"docker.io/{image}"


def _answers(engine: str) -> bool:
    """Tell an engine that is down from one image that cannot be had."""
    return subprocess.run([engine, "info"], capture_output=True).returncode == 0


def _archive(task: Task) -> bytes:
    assert not isinstance(task.source, Image)
    archive = io.BytesIO()
    folder = Scratch()
    task.source.export(folder.path)
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=6) as tar:
        tar.add(folder.path, ".")
    folder.remove()
    return archive.getvalue()
