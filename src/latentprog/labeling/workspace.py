"""A task's tree inside a sandbox, whichever kind of sandbox that is."""

import io
import os
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from latentprog.labeling.mini import BubblewrapEnvironment
from latentprog.labeling.sources import check_relative
from latentprog.labeling.tasks import Limits, Task

STATE = "/var/lib/latentprog"
"""Where snapshots and reports lie inside a sandbox, away from the work tree."""

COMMAND_NOT_FOUND, KILLED = 127, 137

SCRIPT_LIMITS = Limits(command_seconds=600, output_bytes=256 * 2**20)

# A command comes on standard input, ended by a NUL, since an argument holds only 128 KiB.
RUN_STDIN = 'IFS= read -rd "" command; eval "unset command; $command"'


def feed(command: str, stdin: bytes) -> bytes:
    """The input that makes `RUN_STDIN` run a command, which then reads `stdin`."""
    return command.replace("\0", "").encode(errors="replace") + b"\0" + stdin


class SandboxUnavailableError(RuntimeError):
    """This machine cannot run the chosen kind of sandbox."""


class WorkspaceError(RuntimeError):
    """A sandbox or one of our own scripts failed, which says nothing about the program."""


class MachineError(WorkspaceError):
    """The machine ran out of something, such as disk space."""


@dataclass(frozen=True)
class Outcome:
    """How a command ended. `limit` names the limit that ended it, if one did."""

    output: bytes
    returncode: int
    limit: str | None = None

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class Workspace(ABC):
    """A sandbox that holds a task's tree. It is a mini-swe-agent environment.

    Use it in a `with` block, or call `cleanup`. Each command gets a fresh shell.
    """

    task: Task
    config: Any

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run a command for an agent, as mini-swe-agent's `Environment.execute` does."""
        seconds = timeout or self.task.limits.command_seconds
        outcome = self.run(action.get("command", ""), seconds=seconds, cwd=cwd)
        result = {"output": outcome.text, "returncode": outcome.returncode, "exception_info": ""}
        if outcome.limit:
            result["exception_info"] = f"The command was ended at its {outcome.limit} limit."
        BubblewrapEnvironment._check_finished(self, result)  # type: ignore[arg-type]
        return result

    def write_files(self, files: Mapping[str, str]) -> None:
        """Write text to paths relative to the work tree, in place of whatever is there."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, text in files.items():
                check_relative(name)
                content = text.encode()
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        self.script("tar -xmof -", archive.getvalue())

    def search(self, pattern: str) -> list[str]:
        """The text files of the tree that hold a match of an extended regular expression."""
        # git's, since BusyBox's grep lacks these options. It returns 1 if nothing matches.
        grep = "git grep --no-index -lIzEf - -- ':!*node_modules/*' || test $? = 1"
        found = self.script(f"GIT_DIR=/dev/null HOME={STATE} {grep}", os.fsencode(pattern))
        return [os.fsdecode(path) for path in found.split(b"\0")[:-1]]

    def script(self, script: str, stdin: bytes = b"") -> bytes:
        """Run one of our own scripts in the work tree, and return its standard output."""
        outcome = self._run_script(
            f"set -eo pipefail; mkdir -p {STATE}\n"
            f"trap 'test $? = 0 || tail -c 2000 {STATE}/errors' EXIT\n"
            f"exec 2>{STATE}/errors\n{script}",
            stdin,
        )
        if outcome.limit:
            raise WorkspaceError(f"Reading or writing the tree passed the {outcome.limit} limit.")
        if outcome.returncode:
            raise WorkspaceError(outcome.text[-2000:].strip())
        return outcome.output

    @abstractmethod
    def run(self, command: str, *, seconds: float, cwd: str = "", state: bool = False) -> Outcome:
        """Run a command within the task's limits. With `state`, it may use the `STATE` folder."""

    @abstractmethod
    def _run_script(self, script: str, stdin: bytes) -> Outcome: ...

    @abstractmethod
    def reset(self) -> None:
        """Return to e0, with no trace of any command."""

    @abstractmethod
    def cleanup(self) -> None:
        """Remove the sandbox and its files."""

    @abstractmethod
    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """The values that an agent's prompt templates may use."""

    @abstractmethod
    def serialize(self) -> dict[str, Any]:
        """The settings, as mini-swe-agent stores them in a run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(task={self.task.id!r})"
