"""The files of a sandbox, as an agent's editor reads and writes them."""

import base64
import posixpath
import shlex

from latentprog.labeling.workspace import Workspace


class EditError(Exception):
    """An edit cannot be made on the tree as it is."""


class SandboxFiles:
    """Every access is a command in the sandbox, so a path or link reaches only what a shell could.

    Relative paths start at `folder`, and that at the task's `workdir`.
    """

    def __init__(self, workspace: Workspace, folder: str = "") -> None:
        self._workspace = workspace
        self._folder = posixpath.join(workspace.task.workdir, folder)

    def within(self, folder: str) -> "SandboxFiles":
        return SandboxFiles(self._workspace, self.absolute(folder))

    def absolute(self, path: str) -> str:
        return posixpath.join(self._folder, path)

    def read(self, path: str) -> str | None:
        """A file's text, with any bytes that are not UTF-8 kept. None if there is no such file."""
        output = self._run(path, 'if [ -f "$file" ]; then echo; cat "$file"; fi')
        return output[1:].decode(errors="surrogateescape") if output else None

    def existing(self, path: str) -> str:
        if (text := self.read(path)) is None:
            raise EditError(f"There is no file {self.absolute(path)}.")
        return text

    def write(self, path: str, text: str) -> None:
        try:
            encoded = base64.b64encode(text.encode(errors="surrogateescape")).decode()
        except UnicodeEncodeError as error:
            raise EditError(f"The text for {path} is not valid Unicode.") from error
        self._run(path, f'mkdir -p "${{file%/*}}/" && echo {encoded} | base64 -d > "$file"')

    def remove(self, path: str) -> None:
        self._run(path, 'rm "$file"')

    def _run(self, path: str, script: str) -> bytes:
        # Not `Workspace.script`, which can also reach the snapshots.
        command = f"file={shlex.quote(self.absolute(path))}; {script}"
        outcome = self._workspace.run(command, seconds=self._workspace.task.limits.command_seconds)
        if outcome.limit:
            raise EditError(f"Editing {path} passed the {outcome.limit} limit.")
        if outcome.returncode:
            raise EditError(outcome.text[-200:].strip())
        return outcome.output
