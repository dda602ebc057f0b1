"""Choosing a sandbox for a task."""

from collections.abc import Mapping
from typing import Any

from latentprog.labeling.containers import Container
from latentprog.labeling.mini import BubblewrapEnvironment, LocalEnvironment, get_environment_class
from latentprog.labeling.sandbox import Sandbox
from latentprog.labeling.tasks import Task
from latentprog.labeling.workspace import Workspace

EnvironmentChoice = str | Mapping[str, Any]
"""A name such as "docker", or the `environment` section of a mini-swe-agent config."""

BUBBLEWRAP = (BubblewrapEnvironment, Sandbox)
_ALIASES = {
    "podman": {"environment_class": "docker", "executable": "podman"},
    "apptainer": {"environment_class": "singularity", "executable": "apptainer"},
    "modal": {"environment_class": "swerex_modal"},
}


def open_workspace(task: Task, environment: EnvironmentChoice = "bubblewrap") -> Workspace:
    """Start a fresh sandbox that holds a task's untouched tree.

    Args:
        task: Its source is only read.
        environment: "bubblewrap", "docker", "podman", "apptainer" or "modal"; or a mapping with
            one of those, or a class's dotted path, as "environment_class" beside its settings.

    Raises:
        SandboxUnavailableError: This machine cannot run that kind of sandbox.
    """
    environment_class, settings = resolved(environment)
    if environment_class not in BUBBLEWRAP:
        return Container(task, environment_class, settings)
    if settings:
        raise ValueError(
            f"bubblewrap takes its settings from the task (`env`, `workdir`, `toolchains` and "
            f"`limits`), so remove {sorted(settings)} from `environment`."
        )
    return Sandbox(task)


def resolved(environment: EnvironmentChoice) -> tuple[type, dict[str, Any]]:
    """The class of mini-swe-agent's that a choice stands for, and its settings."""
    settings = {"environment_class": environment} if isinstance(environment, str) else environment
    name = settings.get("environment_class", "")
    settings = {**settings, **_ALIASES.get(name, {})}
    try:
        environment_class = get_environment_class(settings.pop("environment_class", ""))
    except ValueError as error:
        raise ValueError(
            f"The environment {name!r} could not be loaded. Choose 'bubblewrap', 'docker', "
            "'podman', 'apptainer', or 'modal' (which needs `pip install mini-swe-agent[modal]`)."
        ) from error
    if issubclass(environment_class, LocalEnvironment):
        raise ValueError(
            "mini-swe-agent's local environment would run a model's code as you, with no sandbox. "
            "Choose 'bubblewrap' or a container."
        )
    return environment_class, settings
