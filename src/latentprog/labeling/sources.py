"""Where a task's untouched tree, e0, comes from."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from latentprog._files import PathLike, as_path

CACHES = (
    "__pycache__",
    "*.pyc",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".hypothesis",
    ".coverage",
)
"""What tools leave behind in a tree. It is no part of the program."""

_LEFT_OUT = shutil.ignore_patterns(".git", *CACHES)

# None of the user's settings, hooks or identity, and the same commit id every time.
_ANONYMOUS_GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "HOME": os.devnull,
    "XDG_CONFIG_HOME": os.devnull,
} | {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "task"), ("EMAIL", "task@localhost"), ("DATE", "946684800 +0000"))
}


@dataclass(frozen=True)
class Repository:
    """One commit of a local git repository, which is only ever read.

    A workspace gets that commit without the history, where the fix may lie.
    """

    path: PathLike
    commit: str = "HEAD"

    def __post_init__(self) -> None:
        path = _existing_folder(self.path)
        name = f"{self.commit}^{{commit}}"
        commit = _git(path, "rev-parse", "--verify", "--end-of-options", name, as_user=True)
        if _git(path, "rev-parse", "--show-prefix", as_user=True):
            raise ValueError(f"{path} is not the top of a git repository. Use Folder(path).")
        object.__setattr__(self, "path", path)
        object.__setattr__(self, "commit", commit)

    def fingerprint(self) -> str:
        return self.commit

    def export(self, target: Path) -> None:
        _git(target, "init", "--template=")
        # As the user, whose settings say which repositories of other owners are trusted.
        fetch = ("-c", "protocol.version=2", "fetch", "--depth=1", "--keep", "--no-tags")
        _git(target, *fetch, "--no-write-fetch-head", str(self.path), self.commit, as_user=True)
        _git(target, "checkout", "--detach", self.commit)


@dataclass(frozen=True)
class Folder:
    """A folder as it is on disk, without `.git` and caches. It is only ever read."""

    path: PathLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", _existing_folder(self.path))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for parent, folders, files in os.walk(self.path):
            left_out = _LEFT_OUT(parent, folders + files)
            folders[:] = sorted(set(folders) - left_out)
            for name in sorted({*folders, *files} - left_out):
                path = Path(parent, name)
                link = path.readlink() if path.is_symlink() else None
                content = path.read_bytes() if link is None and path.is_file() else b""
                entry = (path.relative_to(self.path), path.lstat().st_mode, link, len(content))
                digest.update(repr(entry).encode() + content)
        return digest.hexdigest()

    def export(self, target: Path) -> None:
        shutil.copytree(self.path, target, symlinks=True, ignore=_LEFT_OUT, dirs_exist_ok=True)
        # The copy of a read-only folder must be open to edits.
        subprocess.run(["chmod", "-R", "u+w", target], check=True)
        _commit_all(target)


@dataclass(frozen=True)
class Files:
    """A small program, as the text of each file by its relative path."""

    files: Mapping[str, str]

    def __post_init__(self) -> None:
        for name in self.files:
            check_relative(name)

    def fingerprint(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()

    def export(self, target: Path) -> None:
        for name, text in self.files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(text.encode())
        _commit_all(target)

    def __repr__(self) -> str:
        return f"Files({list(self.files)})"


@dataclass(frozen=True)
class Image:
    """A container image that holds the tree at the task's `workdir`.

    Attributes:
        name: As `docker pull` takes it. Results are cached by this name.
        setup: A command that turns the image's tree into e0, such as a checkout.
    """

    name: str
    setup: str = ""

    def fingerprint(self) -> str:
        return repr((self.name, self.setup))


Source = Repository | Folder | Files | Image


def check_relative(name: str) -> None:
    """Refuse a file name that leads out of the tree, or into git's own folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or {"..", ".git"}.intersection(path.parts):
        raise ValueError(f"{name!r} must be a relative path inside the task's tree.")


def _existing_folder(path: PathLike) -> Path:
    folder = as_path(path).resolve()
    if not folder.is_dir():
        raise FileNotFoundError(f"{path} is not a folder. Clone or unpack the project first.")
    return folder


def _commit_all(folder: Path) -> None:
    """Make the tree a repository, since agents use `git diff` and `git checkout` on their edits."""
    _git(folder, "init", "--template=", "--initial-branch=main")
    (folder / ".git/info").mkdir()
    (folder / ".git/info/exclude").write_text("\n".join(CACHES))
    # With this threshold git writes one pack rather than a file for each object.
    _git(folder, "-c", "core.bigFileThreshold=1", "-c", "pack.compression=1", "add", "--all")
    _git(folder, "-c", "gc.auto=0", "commit", "--allow-empty", "--quiet", "--message=Start")


def _git(folder: Path, *arguments: str, as_user: bool = False) -> str:
    """Run git on the host. Never call this on a folder that a sandbox has had."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    done = subprocess.run(
        ["git", "-c", "maintenance.auto=false", *arguments],
        cwd=folder,
        env=env if as_user else env | _ANONYMOUS_GIT,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise ValueError(f"`git {' '.join(arguments)}` failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()
