"""Temporary folders that go away even when their process is killed."""

import os
import subprocess
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from latentprog._files import is_orphaned, owned_name

# It waits for a line, or for the end of its input, which the kernel gives it when we die.
_JANITOR = 'read -r _; rm -rf "$0" || { sleep 1; chmod -R u+rwx "$0"; rm -rf "$0"; }'


class Scratch:
    """A private folder under $TMPDIR. `remove` deletes it, and so does the end of this object."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        # A scheduler that ends a whole job kills its janitors too.
        for left in parent.glob("latentprog-*"):
            with suppress(OSError):
                if is_orphaned(left.name) and left.lstat().st_uid == os.getuid():
                    _janitor(left).communicate()
        self.path = parent / f"latentprog-{owned_name()}"
        self.remove = weakref.finalize(self, _janitor(self.path).communicate, b"\n")
        self.path.mkdir(0o700)


def _janitor(folder: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
