"""The shell that an agent had: a fresh one for each command, or one that stayed open."""

import shlex
from typing import Literal

from latentprog.labeling.workspace import Workspace
from latentprog.trajectories import Trajectory

Kept = Literal["nothing", "folder", "everything"]
"""What one command leaves to the next. Everything is the folder, variables and functions."""

# The first name that a run's format or agent contains decides. Claude Code's releases differ.
_KEPT_BY_AGENT: dict[str, tuple[Kept, ...]] = {
    "mini-swe-agent": ("nothing",),
    "program-probes": ("nothing",),
    "codex": ("nothing",),
    "gemini-cli": ("nothing",),
    "swe-agent": ("everything",),
    "openhands": ("everything",),
    "claude-code": ("everything", "folder"),
}
_MARK = "latentprog-shell"
_PRINT_STATE_AT_EXIT = (
    "trap "
    + shlex.quote(
        rf"""{{ set +x; }} 2> /dev/null; printf '\0{_MARK}\0cd %q\0' "$PWD"; unset OLDPWD; """
        r"export -n PWD; export -p; declare -f; printf '\0'"
    )
    + " EXIT"
)


def agent_of(run: Trajectory) -> str | None:
    """The known agent that made a run, if its metadata names one."""
    if "generation" in run.metadata:
        return "mini-swe-agent"
    named = f"{run.metadata.get('format')} {run.metadata.get('agent')}".lower().replace("_", "-")
    return next((agent for agent in _KEPT_BY_AGENT if agent in named), None)


def shells_of(agent: str | None) -> tuple[Kept, ...]:
    """The kinds of shell that an agent may have had, from the one that keeps most."""
    return _KEPT_BY_AGENT.get(agent or "", ("everything", "nothing"))


class Shell:
    """Runs commands in fresh shells, each of which starts with what the last one left."""

    def __init__(self, workspace: Workspace, kept: Kept) -> None:
        self.workspace, self._kept = workspace, kept
        self._carried: set[str] = set()
        self._state: dict[str, str] = {}  # for the folder and the variables, what restores them
        self._at_start = self._state
        if kept != "nothing":
            self.run("true")
            self._at_start = self._state

    def needed_more_than(self, kept: Kept) -> bool:
        """Whether any command started otherwise than in a shell that keeps only this."""
        return bool(self._carried - {kept})

    def run(self, command: str) -> tuple[int, str]:
        if self._kept != "nothing":
            changed = {
                part: text for part, text in self._state.items() if text != self._at_start.get(part)
            }
            self._carried.update(changed)
            restore = shlex.quote("\n".join(changed.values()))
            command = f"eval {restore} 2> /dev/null; {_PRINT_STATE_AT_EXIT}; {command}"
        result = self.workspace.execute({"command": command})
        output, _, state = result["output"].partition(f"\0{_MARK}\0")
        if state.count("\0") >= 2:
            folder, variables, _ = state.split("\0", 2)
            self._state = {"folder": folder}
            if self._kept == "everything":
                self._state["variables"] = variables
        return result["returncode"], output
