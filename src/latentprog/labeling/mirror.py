"""A copy of a folder that can be put back as it was, at the cost of one `stat` a file."""

import os
import shutil
import stat
import subprocess
from pathlib import Path


class Mirror:
    """Keeps `copy` equal to `original`, which must not change.

    A file is untouched if it has the inode and change time that we left, which no program can
    forge. No link in the copy is ever followed.
    """

    def __init__(self, original: Path, copy: Path) -> None:
        self._original, self._copy = str(original), str(copy)
        self._listings: dict[str, tuple[int, dict[str, bool]]] = {}
        self._stamps: dict[str, tuple[int, int]] = {}
        self._finished_ns = 0

    def restore(self) -> None:
        self._restore("")
        os.utime(self._copy)
        self._finished_ns = Path(self._copy).stat().st_ctime_ns

    def _restore(self, folder: str) -> None:
        # Strings rather than Path objects, which would triple the time.
        mode, wanted = self._listing(folder)
        here = Path(self._copy + folder)
        here.mkdir(exist_ok=True)
        here.chmod(mode)
        kept = set()
        for entry in list(os.scandir(here)):
            if self._is_intact(entry, wanted):
                kept.add(entry.name)
            else:
                remove(Path(entry.path))
        for name, is_folder in wanted.items():
            if is_folder:
                self._restore(f"{folder}/{name}")
            elif name not in kept:
                target = f"{here}/{name}"
                shutil.copy2(f"{self._original}{folder}/{name}", target, follow_symlinks=False)
                self._stamps[target] = _stamp(os.lstat(target))

    def _is_intact(self, entry: os.DirEntry[str], wanted: dict[str, bool]) -> bool:
        if entry.is_dir(follow_symlinks=False):
            return wanted.get(entry.name, False)
        stamp = _stamp(entry.stat(follow_symlinks=False))
        # A file that we wrote in the clock's last tick could have changed within that tick.
        return self._stamps.get(entry.path) == stamp and stamp[1] < self._finished_ns

    def _listing(self, folder: str) -> tuple[int, dict[str, bool]]:
        """The mode of a folder in the original, and whether each name in it is a folder."""
        if folder not in self._listings:
            path = Path(self._original + folder)
            names = {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(path)}
            self._listings[folder] = stat.S_IMODE(path.stat().st_mode), names
        return self._listings[folder]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_ctime_ns


def remove(path: Path) -> None:
    """Remove a file or a tree, even one that is locked or nested without end."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        subprocess.run(["chmod", "-R", "u+rwx", path], check=True)
        subprocess.run(["rm", "-rf", path], check=True)
