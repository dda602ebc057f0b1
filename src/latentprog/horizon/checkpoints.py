"""Keeping each finished piece of a sweep, so that a long one resumes."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace

from latentprog._bundles import Arrays, load_bundle, save_bundle
from latentprog._files import PathLike, StoredFormat, as_path
from latentprog.horizon.features import FeatureSource
from latentprog.horizon.fold import Study

CHECKPOINT_FORMAT = StoredFormat("latentprog.horizon.checkpoint", 1)


class Checkpoints:
    """One file a piece, named by all that it depends on, so that sweeps can share a folder."""

    def __init__(self, root: PathLike | None, study: Study, texts: Iterable[FeatureSource]) -> None:
        self.folder = None if root is None else as_path(root) / _digest(study, texts)

    def get(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if self.folder is None:
            return compute()
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            save_bundle(path, CHECKPOINT_FORMAT, None, compute())
        return load_bundle(path, CHECKPOINT_FORMAT)[1]


def _digest(study: Study, texts: Iterable[FeatureSource]) -> str:
    timeline, store = study.timeline, study.store
    # A user's baseline names its own piece, and `match_on` counts through the groups that it makes.
    probe = study.settings.probe and study.learner.digest()
    settings = replace(study.settings, probe=probe, own_baselines={}, match_on=())
    inputs = [
        CHECKPOINT_FORMAT.version,
        settings._without_defaults(),
        study.split,
        [(run.id, run.task_id, run.n_steps) for run in timeline.runs],
        [[run.initial_label(name) for name in run.properties] for run in timeline.runs],
        store.fingerprint(run.id for run in timeline.runs if run.id in store),
        [source.digest() for source in texts],
    ]
    if (timeline.group_of_run != timeline.task_of_run).any():
        inputs.append(timeline.group_of_run.tolist())
    if quantities := [name for name in timeline.quantities if name in timeline.labels]:
        inputs.append(quantities)
    digest = hashlib.sha256(json.dumps(inputs).encode())
    for labels in timeline.labels.values():
        digest.update(labels.tobytes())
    return digest.hexdigest()[:24]
