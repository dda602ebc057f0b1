"""Applying a version's patch inside a workspace, and undoing its edits to the tests."""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass

from latentprog.labeling.snapshots import OWN_REPOSITORY
from latentprog.labeling.workspace import STATE, Workspace, WorkspaceError

# The reversed patch names the sources of renames. `git apply` changes all files or none. The
# output is two archives of the files that the patch names, and each starts with the entry ".".
_APPLY = f"""{OWN_REPOSITORY}
cat > {STATE}/patch
git apply --numstat -z {STATE}/patch > {STATE}/paths
git apply --numstat -z --reverse {STATE}/patch >> {STATE}/paths
declare -A named
while IFS=$'\\t' read -rd '' _ _ path; do named["./$path"]=1; done < {STATE}/paths
pack() {{
    files=()
    for path in "${{!named[@]}}"; do
        if [ -f "$path" ] || [ -L "$path" ]; then files+=("$path"); fi
    done
    tar --no-recursion -cf - . "${{files[@]}}"
}}
pack > {STATE}/before.tar
git apply --whitespace=nowarn {STATE}/patch
cat {STATE}/before.tar
pack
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
        raise type(error)(f"The patch could not be applied: {error}") from error
    before, after = _read_archives(archives)
    changes = (Change(path, before.get(path), after.get(path)) for path in sorted(before | after))
    return [change for change in changes if change.before != change.after]


def tree_id(changes: Iterable[Change]) -> str:
    """A digest that is equal for equal trees of one task, however their patches were written."""
    return hashlib.sha256(repr([(c.path, c.after) for c in changes]).encode()).hexdigest()


def undo(workspace: Workspace, changes: list[Change]) -> None:
    """Put some of the paths that `apply_patch` changed back as they were at e0."""
    # Paths come on standard input, where any bytes may stand in a name.
    each = "while IFS= read -rd '' path; do {}; done"
    if new := [change.path for change in changes if change.after]:
        workspace.script(each.format('rm -rf "$path"'), _listed(new))
    if old := [change.path for change in changes if change.before]:
        workspace.script(each.format(f'tar -xmof {STATE}/before.tar "$path"'), _listed(old))


def read_files(workspace: Workspace, paths: list[str]) -> dict[str, File]:
    """Some files of the tree as it is now."""
    pack = """
        while IFS= read -rd '' path; do files+=("$path"); done
        tar --no-recursion -cf - . "${files[@]}"
    """
    return _read_archives(workspace.script(pack, _listed(paths)))[0] if paths else {}


def _listed(paths: list[str]) -> bytes:
    return b"".join(os.fsencode(f"./{path}\0") for path in paths)


def _read_archives(archives: bytes) -> list[dict[str, File]]:
    """Read the output of `_APPLY`, in memory."""
    trees: list[dict[str, File]] = []
    with tarfile.open(fileobj=io.BytesIO(archives), mode="r:", ignore_zeros=True) as tar:
        for member in tar:
            path = member.name.removeprefix("./")
            if member.isdir():
                trees.append({})
            elif member.issym():
                trees[-1][path] = File(os.fsencode(member.linkname), True, False)
            elif content := tar.extractfile(member):
                trees[-1][path] = File(content.read(), False, bool(member.mode & 0o100))
    return trees
