"""An experiment's settings and observations, stored so that it resumes and can be read later."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from latentprog._bundles import load_bundle, pack_frame, save_bundle, unpack_frame
from latentprog._files import PathLike, StoredFormat, as_path
from latentprog._provenance import check_resumable
from latentprog.interventions.experiments.tables import Summarised

EXPERIMENT_FORMAT = StoredFormat("latentprog.experiment", 1)


@dataclass(frozen=True, repr=False, eq=False)
class Experiment(Summarised):
    """Every table is computed from `observations`."""

    file_name: ClassVar[str]
    settings: dict[str, Any]
    observations: pd.DataFrame

    def save(self, folder: PathLike) -> None:
        """Write the settings and observations to one file in `folder`."""
        columns, arrays = pack_frame("observations", self.observations)
        header = {"settings": self.settings, "observations": columns}
        save_bundle(as_path(folder) / self.file_name, EXPERIMENT_FORMAT, header, arrays)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read what the experiment, or `save`, wrote to `folder`."""
        result = cls._read(folder)
        if result.observations.empty:
            raise ValueError(f"The experiment in {folder} is unfinished. Run it again to resume.")
        return result

    @classmethod
    def _read(cls, folder: PathLike) -> Self:
        header, arrays = load_bundle(as_path(folder) / cls.file_name, EXPERIMENT_FORMAT)
        return cls(header["settings"], unpack_frame("observations", header["observations"], arrays))

    @classmethod
    def _claim(cls, folder: PathLike, settings: dict[str, Any]) -> pd.DataFrame:
        """Mark the folder as this experiment's, and return what was already observed there."""
        if not (as_path(folder) / cls.file_name).exists():
            cls(settings, pd.DataFrame()).save(folder)
        stored = cls._read(folder)
        check_resumable(stored.settings, settings, f"{folder} holds another experiment")
        return stored.observations


def digest(parts: Iterable[np.ndarray | str]) -> str:
    """Tells whether the inputs of a resumed experiment are the same."""
    texts = [
        part if isinstance(part, str) else part.astype(np.float32).tobytes().hex() for part in parts
    ]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def generator_for(seed: int, name: str) -> np.random.Generator:
    """Random draws that depend on nothing but the seed and the name, however the work is cut."""
    return np.random.default_rng([seed, int(digest([name]), 16)])
