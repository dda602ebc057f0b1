"""Digests of what a task's commands run on, so that a cache notices another image or compiler."""

import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from latentprog._files import as_path
from latentprog.labeling.cache import key_of
from latentprog.labeling.containers import container_settings, engine_of, image_id
from latentprog.labeling.environments import BUBBLEWRAP, EnvironmentChoice, open_workspace, resolved
from latentprog.labeling.mini import DockerEnvironment
from latentprog.labeling.sandbox import SYSTEM_PATH
from latentprog.labeling.tasks import Task

# Sizes alone: an engine may give files new times whenever it unpacks the image.
_LIST_IMAGE = r"""
for top in /*; do
    [[ $top =~ ^/(proc|sys|dev|tmp|var|etc|run)$ ]] ||
        find "$top" \( -name .git -o -name __pycache__ \) -prune \
            -o -type f -exec stat -c '%n %s' {} + || true
done | LC_ALL=C sort | md5sum
"""


class Toolchains:
    """Looks at each image and folder once, however many tasks share it."""

    def __init__(self, environment: EnvironmentChoice) -> None:
        self._environment = environment
        self._host, self._folder, self._image_id = cache(_host), cache(_folder), cache(image_id)

    def digest(self, task: Task) -> str:
        kind, given = resolved(self._environment)
        if kind in BUBBLEWRAP:
            return key_of(self._host(), [self._folder(as_path(path)) for path in task.toolchains])
        settings = container_settings(task, kind, given)
        image = settings["image"]
        if issubclass(kind, DockerEnvironment):
            engine = engine_of(settings)
            if found := self._image_id(engine, image):
                return found
            open_workspace(task, self._environment).cleanup()  # It pulls, or says what is wrong.
            return image_id(engine, image)
        if Path(image).exists():
            return self._folder(Path(image))
        with open_workspace(task, self._environment) as workspace:
            return workspace.script(_LIST_IMAGE).decode()


def _host() -> str:
    """The running Python with its packages, and the system's programs and libraries."""
    packages = Path(sysconfig.get_path("purelib")).glob("*.dist-info/RECORD")
    folders = [
        folder
        for folder in {*map(os.path.realpath, SYSTEM_PATH.split(":"))}
        if Path(folder).is_dir()
    ]
    programs = [entry.path for folder in folders for entry in os.scandir(folder)]
    return key_of(sys.version, _stamps([*map(str, packages), *programs, "/etc/ld.so.cache"]))


def _folder(path: Path) -> str:
    files = [str(path)] if path.is_file() else []
    for parent, folders, names in os.walk(path):
        folders[:] = set(folders) - {"__pycache__"}
        files += (f"{parent}/{name}" for name in names)
    return _stamps(files)


def _stamps(paths: Iterable[str]) -> str:
    stamps = []
    for path in sorted(paths):
        with suppress(OSError):  # a link that leads nowhere
            status = os.stat(path)  # noqa: PTH116  (a Path for each file would triple the time)
            stamps.append((path, status.st_size, status.st_mtime_ns))
    return key_of(stamps)
