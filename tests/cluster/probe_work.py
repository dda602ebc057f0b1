"""Work that tells where it ran, and can kill its own worker."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import ray

from latentprog.cluster.stage import Stage


def die_once(marker):
    """Kill this process, unless one has died for this marker before."""
    with suppress(FileExistsError):
        Path(marker).touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)


class PickyError(Exception):
    """Like many an API client's error, it cannot be unpickled."""

    def __init__(self, *, status):
        super().__init__(f"the server said {status}")


class Whereabouts(Stage):
    def __init__(self, folder):
        self.folder = folder

    def start(self):
        (self.folder / f"start {os.getpid()}").touch(exist_ok=False)

    def stop(self):
        (self.folder / f"stop {os.getpid()}").touch(exist_ok=False)

    def count(self, event):
        return len(list(self.folder.glob(f"{event} *")))

    def locate(self, wanted):
        """Say where this runs, once `wanted` workers are at it."""
        (self.folder / f"busy {os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while self.count("busy") < wanted and time.monotonic() < deadline:
            time.sleep(0.02)
        node = ray.get_runtime_context().get_node_id()
        return node, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")

    def invert(self, number):
        if number == "deadly":
            os.kill(os.getpid(), signal.SIGKILL)
        if number == "picky":
            raise PickyError(status=503)
        if number == 4:
            die_once(self.folder / "died")
        time.sleep(0.1)
        (self.folder / f"done {number}").touch()
        return 1 / number


class Stillborn(Whereabouts):
    def start(self):
        os.kill(os.getpid(), signal.SIGKILL)
