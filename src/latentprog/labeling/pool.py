"""Workspaces that are reset and used again, since that is far cheaper than filling a new one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from latentprog.labeling.cache import task_key
from latentprog.labeling.environments import EnvironmentChoice, open_workspace
from latentprog.labeling.tasks import Task
from latentprog.labeling.workspace import Workspace


class WorkspacePool:
    """Lends workspaces to threads. It never holds more than were once in use at the same time."""

    def __init__(self, environment: EnvironmentChoice) -> None:
        self._environment = environment
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()
        # Each entry keeps its task alive, so that no other task can get the same `id`.
        self._keys: dict[int, tuple[Task, str]] = {}

    def key(self, task: Task) -> str:
        """Equal for tasks that behave alike here. A folder is read for it only once."""
        if id(task) not in self._keys:
            self._keys[id(task)] = task, task_key(task, self._environment)
        return self._keys[id(task)][1]

    @contextmanager
    def borrow(self, task: Task) -> Iterator[Workspace]:
        """A workspace at the task's e0."""
        key = self.key(task)
        with self._lock:
            alike = [idle for idle in self._idle if self.key(idle.task) == key]
            workspace = next(iter(alike or self._idle), None)
            if workspace:
                self._idle.remove(workspace)
        if workspace and alike:
            workspace.reset()
        else:
            if workspace:
                workspace.cleanup()
            workspace = open_workspace(task, self._environment)
        try:
            yield workspace
        finally:
            with self._lock:
                self._idle.append(workspace)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().cleanup()
