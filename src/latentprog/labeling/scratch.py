"""Temporary folders that go away even when their process is killed."""

import os
import subprocess
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from latentprog._files import is_orphaned, owned_name
from latentprog.labeling.mirror import remove

# It waits for a line, or for the end of its input, which the kernel gives it when we die.
_JANITOR = 'read -r _; rm -rf "$0" || { sleep 1; chmod -R u+rwx "$0"; rm -rf "$0"; }'


class Scratch:
    """A private folder under $TMPDIR. `remove` deletes it, and so does the end of this object."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        # A scheduler that ends a whole job kills its janitors too.
        for left in parent.glob("latentprog-*"):
            with suppress(OSError, subprocess.CalledProcessError):
                if is_orphaned(left.name) and left.lstat().st_uid == os.getuid():
                    remove(left)
        self.path = parent / f"latentprog-{owned_name()}"
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.remove = weakref.finalize(self, janitor.communicate, b"\n")
        self.path.mkdir(0o700)
