"""Applying a version's patch inside a workspace, and undoing its edits to the tests."""

import hashlib
import io
import shlex
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass

from latentprog.labeling.snapshots import OWN_REPOSITORY
from latentprog.labeling.workspace import STATE, Workspace, WorkspaceError

# The reversed patch names the sources of renames. `git apply` changes all files or none.
_APPLY = f"""{OWN_REPOSITORY}
cat > {STATE}/patch
{{ git apply --numstat -z {STATE}/patch; git apply --numstat -z --reverse {STATE}/patch; }} |
    cut -z -f 3- | sort -zu > {STATE}/paths
pack() {{ tar --create --no-recursion --ignore-failed-read --null -T {STATE}/paths 2>/dev/null; }}
pack > {STATE}/before.tar
git apply --whitespace=nowarn {STATE}/patch
pack | cat {STATE}/before.tar -
"""


@dataclass(frozen=True)
class File:
    """A file's content or a link's target."""

    content: bytes
    is_link: bool
    is_executable: bool


@dataclass(frozen=True)
class Change:
    """One path at e0 and in a version. None means that it does not exist there."""

    path: str
    before: File | None
    after: File | None


def apply_patch(workspace: Workspace, patch: str) -> list[Change]:
    """Apply a patch to e0, exactly or not at all, and return what it changed."""
    if not patch.strip():
        return []
    # Stored diffs often lose their last newline, and a binary hunk needs a blank line after it.
    try:
        archives = workspace.script(_APPLY, patch.encode(errors="replace") + b"\n\n")
    except WorkspaceError as error:
        raise WorkspaceError(f"The patch could not be applied: {error}") from error
    stream = io.BytesIO(archives)
    before = _read_archive(stream)
    stream.seek(-(-stream.tell() // tarfile.RECORDSIZE) * tarfile.RECORDSIZE)
    after = _read_archive(stream)
    changes = (Change(path, before.get(path), after.get(path)) for path in sorted(before | after))
    return [change for change in changes if change.before != change.after]


def tree_id(changes: Iterable[Change]) -> str:
    """A digest that is equal for equal trees of one task, however their patches were written."""
    return hashlib.sha256(repr([(c.path, c.after) for c in changes]).encode()).hexdigest()


def undo(workspace: Workspace, changes: list[Change]) -> None:
    """Put some of the paths that `apply_patch` changed back as they were at e0."""
    if not changes:
        return
    script = f"rm -rf -- {shlex.join(change.path for change in changes if change.after)}\n"
    if existed := [change.path for change in changes if change.before]:
        script += f"tar --extract --touch --no-same-owner --file {STATE}/before.tar --null -T -"
    workspace.script(script, "\0".join(existed).encode(errors="surrogateescape"))


def _read_archive(stream: io.BytesIO) -> dict[str, File]:
    """Read one archive in memory, and leave the stream just past its two closing blocks."""
    files = {}
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if member.issym():
                files[member.name] = File(member.linkname.encode(errors="replace"), True, False)
            elif content := tar.extractfile(member):
                files[member.name] = File(content.read(), False, bool(member.mode & 0o100))
        stream.seek(tar.offset + 2 * tarfile.BLOCKSIZE)
    return files
