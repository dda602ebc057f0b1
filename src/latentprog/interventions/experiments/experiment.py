"""An experiment's settings and observations, stored so that it resumes and can be read later."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from latentprog._files import PathLike, StoredFormat, as_path
from latentprog._provenance import check_resumable
from latentprog._results import Result


@dataclass(frozen=True, repr=False, eq=False)
class Experiment(Result):
    """Every table is computed from `observations`."""

    _format = StoredFormat("latentprog.experiment", 1)

    settings: dict[str, Any]
    observations: pd.DataFrame

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read what the experiment, or `save`, wrote to `folder`."""
        result = super().load(folder)
        if result.observations.empty:
            raise ValueError(f"The experiment in {folder} is unfinished. Run it again to resume.")
        return result

    @classmethod
    def _claim(cls, folder: PathLike, settings: dict[str, Any]) -> pd.DataFrame:
        """Mark the folder as this experiment's, and return what was already observed there."""
        if not (as_path(folder) / cls._file_name).exists():
            cls(settings, pd.DataFrame()).save(folder)
        stored = super().load(folder)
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
