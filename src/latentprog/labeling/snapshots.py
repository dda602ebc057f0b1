"""The versions of a work tree, taken without the agent seeing it."""

import shlex

from latentprog.labeling.sources import CACHES
from latentprog.labeling.workspace import STATE, Workspace, WorkspaceError
from latentprog.trajectories import E0_STEP, ProgramVersion

MAX_PATCH_BYTES = 32 * 2**20

# A repository of our own over the same tree: the agent's index, refs, config and hooks play no
# part. Its attributes keep every byte as it is, whatever the tree's .gitattributes say.
OWN_REPOSITORY = f"""
export GIT_DIR={STATE}/git GIT_WORK_TREE=$PWD HOME={STATE} XDG_CONFIG_HOME= GIT_CONFIG_NOSYSTEM=1
if [ ! -d $GIT_DIR ]; then
    git init --quiet --template=
    mkdir $GIT_DIR/info
    printf '%s\\n' {shlex.join(CACHES)} > $GIT_DIR/info/exclude
fi
echo '* -text -eol -ident -filter -working-tree-encoding !diff' > $GIT_DIR/info/attributes
"""

# git passes over a folder that is a repository itself, unless the index has a path inside it.
_OPEN_NESTED = """
nested=yes
while [ $nested ]; do
    nested=
    git ls-files -z --others --exclude-standard > $HOME/new
    while IFS= read -rd '' path; do
        [[ $path == */ ]] || continue
        nested=yes
        empty=$(git hash-object -w --stdin < /dev/null)
        git update-index --add --replace --cacheinfo 100644 $empty "$path.placeholder"
    done < $HOME/new
done
"""

# Files that the project tracks in spite of its .gitignore are part of the program. With
# this threshold, git writes one pack rather than a file for each object.
_START = f"""
git -c safe.directory="$PWD" ls-files -z --cached --ignored --exclude-standard \\
    > {STATE}/tracked || true
{OWN_REPOSITORY}
{_OPEN_NESTED}
git -c core.bigFileThreshold=1 -c core.compression=1 add --all
git update-index --add --remove -z --stdin < {STATE}/tracked
git write-tree
"""


class Snapshotter:
    """Records the versions of a workspace's tree. The tree as it is now becomes e0.

    New files that the tree's .gitignore excludes are not edits, nor are caches such as
    `__pycache__`. git runs only inside the sandbox.

    Attributes:
        e0: The id of the first tree, in the snapshots' own repository.
        versions: e0 and each version recorded since, with only `step` and `patch`.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.e0 = workspace.script(_START).decode().strip()
        self.versions = [ProgramVersion(E0_STEP, patch="")]

    def patch(self) -> str:
        """The git diff from e0 to the tree as it is now."""
        diff = f"git diff --cached --binary --no-renames {self.e0}"
        patch = self._workspace.script(f"{OWN_REPOSITORY}{_OPEN_NESTED}git add --all\n{diff}")
        if len(patch) > MAX_PATCH_BYTES:
            raise WorkspaceError(f"The patch is larger than {MAX_PATCH_BYTES >> 20} MiB.")
        try:
            return patch.decode()
        except UnicodeDecodeError:
            # Text in another encoding survives only as a binary patch.
            as_binary = "echo '* -diff' >> $GIT_DIR/info/attributes"
            return self._workspace.script(f"{OWN_REPOSITORY}{as_binary}\n{diff}").decode()

    def record(self, step: int) -> ProgramVersion:
        """Call this after a step's commands. It returns the version that the step left.

        A tree that differs from the last version is added to `versions`. One that cannot be read
        is added without a patch, so that its labels are unknown.
        """
        try:
            version = ProgramVersion(step, patch=self.patch())
        except WorkspaceError as error:
            version = ProgramVersion(step, error=f"No snapshot: {error}")
        if self.versions[-1].step == step != E0_STEP:
            self.versions.pop()
        if version.patch != self.versions[-1].patch:
            self.versions.append(version)
        return self.versions[-1]

    def __repr__(self) -> str:
        return f"Snapshotter({self._workspace!r}, versions={len(self.versions)})"
