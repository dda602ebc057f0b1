"""Workspaces that are reset and used again, since that is far cheaper than filling a new one."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from latentprog.labeling.cache import task_key
from latentprog.labeling.environments import EnvironmentChoice, open_workspace
from latentprog.labeling.tasks import Task
from latentprog.labeling.toolchains import Toolchains
from latentprog.labeling.workspace import MachineError, Workspace, WorkspaceError

_OUT_OF_RESOURCES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENFILE, errno.EAGAIN)


@contextmanager
def machine_faults() -> Iterator[None]:
    """Treat a host that has run out of something as a sandbox that failed."""
    try:
        yield
    except OSError as error:
        if error.errno not in _OUT_OF_RESOURCES:
            raise
        raise MachineError(f"The machine failed: {error}") from error


class WorkspacePool:
    """Lends workspaces to threads. It never holds more than were once in use at the same time."""

    def __init__(self, environment: EnvironmentChoice) -> None:
        self._environment = environment
        self._idle: list[tuple[str, Workspace]] = []
        self._lock = threading.Lock()
        self.look_again()

    def look_again(self) -> None:
        """Forget what was read of folders, images and toolchains, which may have been edited."""
        self._toolchains = Toolchains(self._environment)
        # Each entry keeps its task alive, so that no other task can get the same `id`.
        self._keys: dict[int, tuple[Task, str, str]] = {}

    def key(self, task: Task) -> str:
        """Equal for tasks that behave alike here."""
        return self._described(task)[2]

    @contextmanager
    def borrow(self, task: Task) -> Iterator[Workspace]:
        """A workspace at the task's e0."""
        _, source, key = self._described(task)
        with self._lock:
            alike = [idle for idle in self._idle if idle[0] == key]
            if idle := next(iter(alike or self._idle), None):
                self._idle.remove(idle)
        if idle and alike:
            workspace = idle[1]
            workspace.reset()
        else:
            if idle:
                idle[1].cleanup()
            workspace = open_workspace(task, self._environment)
            if task.source.fingerprint() != source:
                workspace.cleanup()
                raise WorkspaceError(f"{task.source!r} changed while it was in use. Call again.")
        try:
            yield workspace
        except (OSError, MachineError):
            workspace.cleanup()  # It may be what fills the disk.
            key = ""
            raise
        finally:
            with self._lock:
                self._idle.append((key, workspace))

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].cleanup()

    def _described(self, task: Task) -> tuple[Task, str, str]:
        keys = self._keys
        if id(task) not in keys:
            source = task.source.fingerprint()
            runs_on = [self._environment, self._toolchains.digest(task)]
            keys.setdefault(id(task), (task, source, task_key(task, source, runs_on)))
        return keys[id(task)]
