"""mini-swe-agent's bubblewrap environment, closed off from the host."""

import math
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from latentprog._files import as_path
from latentprog.labeling.mini import BubblewrapEnvironment
from latentprog.labeling.mirror import Mirror
from latentprog.labeling.scratch import Scratch
from latentprog.labeling.sources import Image
from latentprog.labeling.supervision import supervise
from latentprog.labeling.tasks import Limits, Task
from latentprog.labeling.workspace import (
    RUN_STDIN,
    SCRIPT_LIMITS,
    STATE,
    Outcome,
    SandboxUnavailableError,
    Workspace,
    WorkspaceError,
    feed,
)

HOME = "/home/agent"
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"

# Without the drop, a sandbox that root starts could mount the read-only folders again.
ISOLATION = "--unshare-all --cap-drop ALL --die-with-parent --new-session --as-pid-1"

# Not all of /etc, which holds credentials.
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives")
SYSTEM_FILES = ("/etc/ld.so.cache", "/etc/mime.types", "/etc/protocols", "/etc/services")

# Process 1 ignores signals, so the command is its child. Its notes on how that died are dropped.
INIT = 'ulimit -c 0 -f "$1"; exec 3>&2 2>/dev/null; bash -c "$2" 2>&3 3>&-; exit $?'

HOW_TO_GET_BUBBLEWRAP = (
    "Code that a model wrote runs only in a sandbox. On Linux, install bubblewrap "
    "(`apt install bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge "
    "bubblewrap`) and allow unprivileged user namespaces. Or use containers, with "
    'environment="docker", "podman" or "apptainer".'
)


class Sandbox(Workspace, BubblewrapEnvironment):
    """A task's tree under bubblewrap, with no network and nothing of the user's.

    Commands see the system's programs, the running Python and the task's toolchains, all
    read-only. They can write to the tree, /tmp and an empty home folder, which last until `reset`.
    """

    def __init__(self, task: Task) -> None:
        if isinstance(task.source, Image):
            raise ValueError(
                f"Task {task.id!r} lies in a container image, which bubblewrap cannot run. "
                'Pass environment="docker", "podman" or "apptainer".'
            )
        self.task = task
        super().__init__(cwd=task.workdir, env=dict(task.env), wrapper_args=[])
        self.config.timeout = int(task.limits.command_seconds)
        self.working_dir.rmdir()
        self._scratch = Scratch()
        self.working_dir = self._scratch.path
        self._bwrap = shutil.which(self.config.executable) or ""
        if not self._bwrap:
            raise SandboxUnavailableError(f"bubblewrap was not found. {HOW_TO_GET_BUBBLEWRAP}")

        original, copy = self.working_dir / "e0", self.working_dir / "copy"
        for name in ("tree", "tmp", "shm", "home", "state", "etc"):
            (original / name).mkdir(parents=True)
        task.source.export(original / "tree")
        for name, text in _identity_files().items():
            (original / name).write_text(text)
        self._mirror = Mirror(original, copy)
        self.reset()

        self._mounts = _mounts(task, copy)
        self._state_mount = ["--bind", str(copy / "state"), STATE]
        self._env = _variables(task, original / "tree") | dict(task.env)
        try:
            self.script("type git tar")
        except WorkspaceError as error:
            raise SandboxUnavailableError(f"{error}\n{HOW_TO_GET_BUBBLEWRAP}") from error

    def run(self, command: str, *, seconds: float, cwd: str = "", state: bool = False) -> Outcome:
        options = [*(self._state_mount if state else ()), "--chdir", cwd or self.task.workdir]
        return self._start(command, b"", options, self._env, seconds, self.task.limits)

    def _run_script(self, script: str, stdin: bytes) -> Outcome:
        options = [*self._state_mount, "--chdir", self.task.workdir]
        env = {"PATH": f"{SYSTEM_PATH}:{Path(sys.executable).parent}"}
        return self._start(
            script, stdin, options, env, SCRIPT_LIMITS.command_seconds, SCRIPT_LIMITS
        )

    def _start(
        self,
        command: str,
        stdin: bytes,
        options: list[str],
        env: dict[str, str],
        seconds: float,
        limits: Limits,
    ) -> Outcome:
        arguments = [*ISOLATION.split(), "--hostname", "sandbox", *self._mounts, *options]
        for folder in ("/proc", "/dev", "/"):
            arguments += ["--remount-ro", folder]
        for name, value in env.items():
            arguments += ["--setenv", name, value]
        file_kib = math.ceil(limits.file_bytes / 1024)
        arguments += ["/bin/bash", "-c", INIT, "bash", str(file_kib), RUN_STDIN]
        fed = feed(command, stdin)
        return supervise(self._bwrap, arguments, fed, seconds, limits, self.working_dir)

    def reset(self) -> None:
        self._mirror.restore()

    def cleanup(self) -> None:
        self._scratch.remove()

    def __del__(self) -> None:
        """The finalizer does this, at a time when the interpreter is still whole."""

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return BubblewrapEnvironment.get_template_vars(self, **{"node": "sandbox"} | kwargs)

    def serialize(self) -> dict[str, Any]:
        return BubblewrapEnvironment.serialize(self)


def _mounts(task: Task, copy: Path) -> list[str]:
    mounts = ["--proc", "/proc", "--dev", "/dev"]
    for name, inside in {"tmp": "/tmp", "shm": "/dev/shm", "home": HOME}.items():
        mounts += ["--bind", str(copy / name), inside]
    for name in _identity_files():
        mounts += ["--ro-bind", str(copy / name), f"/{name}"]
    for path in (*SYSTEM, *SYSTEM_FILES, *_python_folders()):
        mounts += ["--ro-bind-try", path, path]
    for path in _toolchains(task):
        mounts += ["--ro-bind", path, path]
    return [*mounts, "--bind", str(copy / "tree"), task.workdir]


def _python_folders() -> list[str]:
    """What the running Python needs. Its prefixes may hold more, or be the home folder itself."""
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    executable = Path(sys.executable)
    while executable.is_symlink():
        executable = executable.parent / executable.readlink()
        prefixes.add(Path(os.path.normpath(executable)).parent.parent)
    parts = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
    folders = (prefix / part for prefix in sorted(prefixes) for part in parts)
    return [str(path) for path in folders if not any(map(path.is_relative_to, SYSTEM))]


def _toolchains(task: Task) -> list[str]:
    paths = [as_path(path) for path in task.toolchains]
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"The toolchain {path} of task {task.id!r} does not exist.")
    return list(map(str, paths))


def _variables(task: Task, tree: Path) -> dict[str, str]:
    programs = [*(f"{path}/bin" for path in _toolchains(task)), str(Path(sys.executable).parent)]
    # The tree comes first, or the tests could import a copy of the project that is installed.
    src_layout = (tree / "src").is_dir() and not (tree / "src/__init__.py").exists()
    return {
        "PATH": ":".join([*programs, SYSTEM_PATH]),
        "HOME": HOME,
        "LANG": "C.UTF-8",
        "PYTHONPATH": f"{task.workdir}/src:{task.workdir}" if src_layout else task.workdir,
        # Python misses an edit of the same length in the same second as its cached bytecode.
        "PYTHONDONTWRITEBYTECODE": "1",
        # The same tree should give the same results.
        "PYTHONHASHSEED": "0",
    }


def _identity_files() -> dict[str, str]:
    return {
        "etc/passwd": f"agent:x:{os.getuid()}:{os.getgid()}:agent:{HOME}:/bin/bash\n",
        "etc/group": f"agent:x:{os.getgid()}:\n",
        "etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    }
