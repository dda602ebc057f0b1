"""An equivalence study as one HTML page."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from latentprog._files import PathLike
from latentprog.plots.page import (
    picture,
    preformatted,
    summary_blocks,
    table,
    write_page,
)

if TYPE_CHECKING:
    from latentprog.equivalence import EquivalenceResult

_CURVES = (
    "Hold-out: {hold_out} ({language}). Bands are 95% intervals over tasks, and a marker shows the "
    "layer that validation chose. Layer 0 and TF-IDF stand at the best of their methods."
)
_MAP = (
    "Test tasks, at the layer and readout of the probe that never saw {language}. A map shows "
    "neighbourhoods, not distances: the scores are the evidence."
)


def write_report(
    result: "EquivalenceResult",
    others: Sequence["EquivalenceResult"],
    answers: Sequence[tuple[str, str, pd.DataFrame]],
    path: PathLike,
) -> Path:
    """`answers` holds each question's title, its verdict, and its table of baselines."""
    info = result.info
    sections = {"Summary": summary_blocks(result._summary())}
    if not info.held_out_languages:
        sections["By depth"] = [
            picture(result.plot(*others), "Bands are 95% intervals over tasks.")
        ]
    for language in info.held_out_languages:
        sections[f"With {language} held out"] = [
            *(
                picture(
                    result.plot(*others, hold_out=hold_out, language=language),
                    _CURVES.format(hold_out=hold_out, language=language),
                )
                for hold_out in result._hold_outs
            ),
            picture(result.plot_readouts(language=language), "Each readout, by the main method."),
            picture(result.plot_map(language=language), _MAP.format(language=language)),
        ]
    sections["Every baseline"] = [table(rows, title) for title, _, rows in answers]
    sections["Settings"] = [preformatted(info.model_dump_json(indent=1, exclude={"map_programs"}))]
    return write_page(path, f"Algorithmic equivalence in {info.model}", sections)
