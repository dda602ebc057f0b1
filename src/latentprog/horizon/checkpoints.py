"""Keeping each finished piece of a sweep, so that a long one resumes."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable

import numpy as np

from latentprog._bundles import load_bundle, save_bundle
from latentprog._files import PathLike, StoredFormat, as_path
from latentprog.horizon.features import Documents
from latentprog.horizon.fold import Study

CHECKPOINT_FORMAT = StoredFormat("latentprog.horizon.checkpoint", 1)
Arrays = dict[str, np.ndarray]


class Checkpoints:
    """One file a piece, named by all that it depends on, so that sweeps can share a folder."""

    def __init__(self, folder: PathLike | None, study: Study, texts: Iterable[Documents]) -> None:
        self.folder = None
        if folder is not None:
            self.folder = as_path(folder) / _digest(study, texts)

    def get(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if self.folder is None:
            return compute()
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            save_bundle(path, CHECKPOINT_FORMAT, None, compute())
        return load_bundle(path, CHECKPOINT_FORMAT)[1]


def _digest(study: Study, texts: Iterable[Documents]) -> str:
    timeline, store = study.timeline, study.store
    inputs = [
        CHECKPOINT_FORMAT.version,
        dataclasses.asdict(study.settings),
        study.split,
        [(run.id, run.task_id, run.n_steps) for run in timeline.runs],
        [[run.initial_label(name) for name in run.properties] for run in timeline.runs],
        store.fingerprint(run.id for run in timeline.runs if run.id in store),
        [documents.digest() for documents in texts],
    ]
    digest = hashlib.sha256(json.dumps(inputs).encode())
    for labels in timeline.labels.values():
        digest.update(labels.tobytes())
    return digest.hexdigest()[:24]
