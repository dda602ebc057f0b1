"""A study's result on disk: its settings, tables and probes in one file."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from latentprog._bundles import load_bundle, pack_frame, save_bundle, unpack_frame
from latentprog._files import StoredFormat
from latentprog.equivalence.corpus.programs import ProgramKey

RESULT_FORMAT = StoredFormat("latentprog.equivalence", 1)


class StudyInfo(BaseModel):
    """What was studied, and how. `split` lists the train, validation and test tasks."""

    model: str
    model_fingerprint: str | None
    template: str | None
    programs: int
    languages: list[str]
    held_out_languages: list[str]
    split: dict[str, list[str]]
    probe: dict[str, Any]
    alphas: tuple[float, ...]
    ranks: tuple[int, ...]
    permutations: int
    resamples: int
    seed: int
    map_programs: list[ProgramKey] = []

    def __repr__(self) -> str:
        sizes = {part: len(tasks) for part, tasks in self.split.items()}
        return f"StudyInfo({self.model!r}, programs={self.programs}, split={sizes})"


def write_result(
    path: Path,
    info: StudyInfo,
    scores: pd.DataFrame,
    comparisons: pd.DataFrame,
    arrays: dict[str, np.ndarray],
) -> None:
    header = {"info": info.model_dump(mode="json")}
    for name, table in (("scores", scores), ("comparisons", comparisons)):
        header[name], columns = pack_frame(name, table)
        arrays = arrays | columns
    save_bundle(path, RESULT_FORMAT, header, arrays)


def read_result(path: Path) -> tuple[StudyInfo, pd.DataFrame, pd.DataFrame, dict[str, np.ndarray]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a saved study: it has no {path.name}.")
    header, arrays = load_bundle(path, RESULT_FORMAT)
    scores, comparisons = (unpack_frame(n, header[n], arrays) for n in ("scores", "comparisons"))
    probes = {name: array for name, array in arrays.items() if name.startswith("probes/")}
    return StudyInfo.model_validate(header["info"]), scores, comparisons, probes
