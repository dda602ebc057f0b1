"""Choosing a sandbox for a task."""

from collections.abc import Mapping
from typing import Any

from latentprog.labeling.sandbox import Sandbox
from latentprog.labeling.tasks import Task
from latentprog.labeling.workspace import Workspace

EnvironmentChoice = str | Mapping[str, Any]
"""A name such as "bubblewrap" or "docker", or the `environment` section of a mini-swe-agent config."""


def open_workspace(task: Task, environment: EnvironmentChoice = "bubblewrap") -> Workspace:
    """A fresh sandbox that holds the task's untouched tree."""
    if environment != "bubblewrap":
        raise ValueError(f"Unknown environment {environment!r}.")
    return Sandbox(task)
