"""An environment that keeps the versions of the work tree."""

from typing import Any

from latentprog.labeling import Snapshotter, Workspace
from latentprog.trajectories import ProgramVersion


class SnapshottingEnvironment:
    """A mini-swe-agent environment that snapshots a workspace after each command, unseen.

    Attributes:
        step: The step that the next commands belong to, which the agent keeps up to date. Of
            several commands in one step, the last leaves the step's version.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.config = workspace.config
        self.step = 0
        self._snapshotter = Snapshotter(workspace)

    @property
    def versions(self) -> list[ProgramVersion]:
        """e0 and each version since, with patches and no labels."""
        return list(self._snapshotter.versions)

    def execute(self, action: dict[str, Any], cwd: str = "") -> dict[str, Any]:
        try:
            return self.workspace.execute(action, cwd)
        finally:  # A command that submits ends in an exception, and may have edited files first.
            self._snapshotter.record(self.step)

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return self.workspace.get_template_vars(**kwargs)

    def serialize(self) -> dict[str, Any]:
        return self.workspace.serialize()

    def __repr__(self) -> str:
        return f"SnapshottingEnvironment({self.workspace!r}, versions={len(self.versions)})"
