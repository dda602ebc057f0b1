"""Whether a tree is the one that a run's submitted diff describes."""

import os
import re

from latentprog.labeling.snapshots import OWN_REPOSITORY
from latentprog.labeling.workspace import STATE, Workspace

_OWN_INDEX = f"{OWN_REPOSITORY}export GIT_INDEX_FILE={STATE}/submitted\n"

# The diff goes into an index of its own, a file at a time. A part that does not apply to e0 may
# hold a change that e0 came with, as some benchmarks' images do, and then the tree must have it.
# The output is the first line of each part that fits neither.
_APPLY_PARTS = f"""
cp $GIT_DIR/index $GIT_INDEX_FILE
git read-tree --reset $e0
apply() {{ git apply --ignore-whitespace --whitespace=nowarn "$@" {STATE}/part; }}
while IFS= read -rd '' part; do
    printf %s "$part" > {STATE}/part
    if apply --cached; then continue; fi
    if apply --reverse --check; then
        apply --numstat -z | while IFS=$'\\t' read -rd '' _ _ path; do
            git update-index --add --remove -- "$path"
        done
    else
        printf '%s\\0' "${{part%%$'\\n'*}}"
    fi
done
"""
_NAMED = "git diff --cached --no-renames --name-only -z $e0"
_MISSING_OR_LEFT = f"""
git ls-files -z --deleted
{_NAMED} --diff-filter=D | while IFS= read -rd '' path; do
    if [ -e "$path" ]; then printf '%s\\0' "$path"; fi
done
"""
# Editors and terminals differ over line ends and blank lines, which change no program.
_LINE_COUNTS = "git diff --numstat -z --ignore-space-at-eol --ignore-blank-lines"


def differences(workspace: Workspace, e0: str, submission: str, is_whole: bool) -> list[str]:
    """The text files in which the tree is not e0 with the submitted diff.

    Args:
        workspace: It has a `Snapshotter`, whose first tree is `e0`.
        e0: That tree's id.
        submission: The diff. New files that it does not name may be scratch, and do not count.
        is_whole: It shows every change to a file of e0, and not only those that the agent chose.
    """

    def listed(script: str, stdin: bytes = b"") -> list[str]:
        output = workspace.script(f"{_OWN_INDEX}e0={e0}\n{script}", stdin)
        return list(map(os.fsdecode, output.split(b"\0")[:-1]))

    parts = re.split(r"(?m)^(?=diff --git )", submission.replace("\0", ""))
    texts = [
        part for part in parts if part and not re.search("(?m)^(GIT binary|Binary files) ", part)
    ]
    unfit = listed(_APPLY_PARTS, "".join(f"{part}\0" for part in texts).encode(errors="replace"))
    counted = (line.split("\t", 2) for line in listed(_LINE_COUNTS))
    paths = {path for *counts, path in counted if set(counts) - {"0", "-"}}
    paths.update(listed(_MISSING_OR_LEFT))
    if not is_whole:
        paths.intersection_update(listed(_NAMED))
    return sorted(paths | {line.rpartition(" b/")[2] for line in unfit})
