"""What runs inside each Ray worker.

Everything crosses as pickled bytes: Ray's own transport would make NumPy arrays read-only.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from latentprog import __version__


class Actor:
    """Holds one copy of a `Stage`, and runs its methods."""

    def start(self, stage: bytes, driver_version: str, markers: Sequence[Path]) -> None:
        node = f"The Ray node {ray.util.get_node_ip_address()}"
        if driver_version != __version__:
            raise RuntimeError(
                f"{node} has latentprog {__version__}, and this process has {driver_version}. "
                "Install the same version everywhere."
            )
        for marker in markers:
            if not marker.exists():
                raise FileNotFoundError(
                    f"{node} does not share the folder {marker.parent} with this process, so "
                    "what it wrote would be lost. Use a file system that every node mounts there."
                )
        if not ray.get_gpu_ids():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # they belong to other workers
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # Ray would print each frame as a line
        self._stage: Any = cloudpickle.loads(stage)
        self._stage.start()

    def run(self, method: str, job: bytes) -> bytes:
        result: bytes = cloudpickle.dumps(getattr(self._stage, method)(cloudpickle.loads(job)))
        return result

    def stop(self) -> None:
        self._stage.stop()
