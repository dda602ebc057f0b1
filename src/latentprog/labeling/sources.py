"""Where a task's untouched tree, e0, comes from."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

from latentprog._arguments import as_tuple
from latentprog._files import PathLike, as_path
from latentprog.labeling.scratch import Scratch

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

BUILT = ("node_modules", "*.so", "_version.py")
"""What a `Folder` keeps even where git ignores it."""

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
    """A folder as it is on disk, without `.git`, caches and what git ignores. It is only ever read.

    Ignored files often hold secrets, as `.env` does. Those that git tracks all the same are kept,
    and so are `node_modules`, compiled extensions and `_version.py`, which programs need to run.

    Attributes:
        include: Patterns for further ignored paths to keep, written as for a task's `test_files`.
    """

    path: PathLike
    include: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", _existing_folder(self.path))
        include = as_tuple("include", self.include, str, 'a list of patterns, such as ["data"]')
        object.__setattr__(self, "include", include)

    def fingerprint(self) -> str:
        kept = tuple(self._contents()[0])
        return _content_digest(Path(self.path), kept, stamp_of(self.path, kept))

    def left_out(self) -> list[str]:
        """The ignored files and folders that no workspace gets, other than caches."""
        return self._contents()[1]

    def export(self, target: Path) -> None:
        kept, _ = self._contents()
        for name in kept:
            original, copy = Path(self.path, name), target / name
            if original.is_symlink():
                copy.symlink_to(original.readlink())
            elif original.is_dir():
                copy.mkdir()
            elif original.is_file():
                shutil.copy2(original, copy)
        # The copy of a read-only folder must be open to edits.
        subprocess.run(["chmod", "-R", "u+w", target], check=True)
        _commit_all(target, unless_ignored=[name for name in BUILT if name not in self.include])

    def _contents(self) -> tuple[list[str], list[str]]:
        """The paths that are kept, each after its folder, and the topmost ones that are not."""
        kept, left_out, wanted = [], [], (*BUILT, *self.include)
        ignored = _ignored_in(Path(self.path))
        for parent, folders, files in os.walk(self.path):
            inside = Path(parent).relative_to(self.path)
            prefix = f"{inside}/" if inside.parts else ""
            if prefix and ".git" in folders + files:
                ignored |= {prefix + name for name in _ignored_in(Path(parent))}
            is_ignored = prefix in ignored
            names = sorted({*folders, *files} - _LEFT_OUT(parent, folders + files))
            entered = []
            for name in names:
                path = prefix + name
                if is_ignored or not ignored.isdisjoint((path, f"{path}/")):
                    leads_on = any(p.strip("./").startswith(f"{path}/") for p in self.include)
                    if not (leads_on or matches(path, wanted)):
                        left_out.append(path)
                        continue
                    ignored.add(f"{path}/")
                kept.append(path)
                entered.append(name)
            folders[:] = sorted(set(folders).intersection(entered))
        return kept, left_out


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
        name: As `docker pull` takes it.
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


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names a path or one of its folders: without a slash, at any depth."""
    file = PurePosixPath(path)
    from_top = [str(file), *map(str, file.parents[:-1])]
    return any(
        fnmatchcase(candidate, pattern.removeprefix("./").strip("/"))
        for pattern in patterns
        for candidate in (from_top if "/" in pattern else file.parts)
    )


def stamp_of(folder: PathLike, names: Iterable[str]) -> str:
    """A digest that changes whenever one of these files is written, and that reads none."""
    statuses = (os.lstat(f"{folder}/{name}") for name in names)
    stamps = [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


@lru_cache(maxsize=16)
def _content_digest(folder: Path, names: tuple[str, ...], stamp: str) -> str:
    digest = hashlib.sha256()
    for name in names:
        path = folder / name
        link = path.readlink() if path.is_symlink() else None
        content = path.read_bytes() if link is None and path.is_file() else b""
        digest.update(
            repr((Path(name), path.lstat().st_mode, link, len(content))).encode() + content
        )
    return digest.hexdigest()


def _ignored_in(folder: Path) -> set[str]:
    """The untracked paths that git ignores. A folder that holds nothing else ends with a slash."""
    trusting = ("-c", "core.fsmonitor=false", "-c", "safe.directory=*")
    git = partial(_git, folder, *trusting, as_user=True)
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    with suppress(ValueError):  # It lies in no repository.
        # One around it that tracks nothing here may well ignore the whole folder.
        if not git("rev-parse", "--show-prefix") or git("ls-files", "--cached"):
            return set(git(*listing).split("\0")) - {""}
    empty = Scratch()
    _git(empty.path, "init", "--bare", "--template=")
    return set(git(f"--git-dir={empty.path}", "--work-tree=.", *listing).split("\0")) - {""}


def _existing_folder(path: PathLike) -> Path:
    folder = as_path(path).resolve()
    if not folder.is_dir():
        raise FileNotFoundError(f"{path} is not a folder. Clone or unpack the project first.")
    return folder


def _commit_all(folder: Path, unless_ignored: Sequence[str] = ()) -> None:
    """Make the tree a repository, since agents use `git diff` and `git checkout` on their edits.

    Edits are seen only in tracked files, so it tracks even what .gitignore matches.
    """
    _git(folder, "init", "--template=", "--initial-branch=main")
    (folder / ".git/info").mkdir()
    (folder / ".git/info/exclude").write_text("\n".join(CACHES))
    # With this threshold git writes one pack rather than a file for each object.
    add = ("-c", "core.bigFileThreshold=1", "-c", "pack.compression=1", "add", "--all")
    _git(folder, *add)
    spared = [f":(exclude,glob)**/{name}{end}" for name in unless_ignored for end in ("", "/**")]
    _git(folder, *add, "--force", "--", ".", *spared)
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
        errors="surrogateescape",
    )
    if done.returncode:
        raise ValueError(f"`git {' '.join(arguments)}` failed in {folder}: {done.stderr.strip()}")
    return done.stdout.removesuffix("\n")
