"""What every result does alike: print, tabulate, export and save."""

import dataclasses
import html
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from latentprog._bundles import Arrays, load_bundle, pack_fields, save_bundle, unpack_fields
from latentprog._files import PathLike, StoredFormat, as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULT_FORMAT = StoredFormat("latentprog.result", 1)
WIDTH = 100
MISSING = "–"

# An underscore inside a word, and brackets that no link follows, are plain text in Markdown.
_MARKDOWN_SIGNS = re.compile(r"[\\`*|]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", "$": "&#36;", "~": "&#126;"})
_LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "≥": r"$\geq$", MISSING: "--"}
)


class Summary(NamedTuple):
    """Sentences, then one table that is ready to be shown, then the notes under it.

    An empty sentence leaves a blank line in plain text.
    """

    lead: Sequence[str]
    table: pd.DataFrame
    notes: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result(ABC):
    """The base of every result. A subclass is a dataclass, whose fields are what `save` keeps."""

    _file_name: ClassVar[str]
    _format: ClassVar[StoredFormat] = RESULT_FORMAT

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Every number, as a tidy table."""

    @abstractmethod
    def plot(self) -> "Figure":
        """The main figure."""

    @abstractmethod
    def _summary(self) -> Summary: ...

    def summary(self) -> str:
        """What `print` shows: the findings in words, and the main table."""
        lead, table, notes = self._summary()
        before, after = (
            "\n".join(textwrap.fill(text, WIDTH, subsequent_indent="  ") for text in part)
            for part in (lead, notes)
        )
        return "\n\n".join(filter(None, [before, aligned(table), after]))

    def to_markdown(self) -> str:
        """The main table in Markdown."""
        header, *rows = (
            [_MARKDOWN_SIGNS.sub(r"\\\g<0>", cell).translate(_ENTITIES) for cell in row]
            for row in _cells(self._summary().table)
        )
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def to_latex(self) -> str:
        """The main table as a LaTeX `tabular`, with the rules of the package booktabs."""
        cells = _cells(self._summary().table)
        lines = (" & ".join(cell.translate(_LATEX_SIGNS) for cell in row) + r" \\" for row in cells)
        # LaTeX would read a leading bracket or star as a part of the previous line's end.
        header, *rows = ("{}" * line.startswith(("[", "*")) + line for line in lines)
        opening = [rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*opening, *rows, r"\bottomrule", r"\end{tabular}", ""])

    def save(self, folder: PathLike) -> None:
        """Write everything to one file in `folder`. Each kind of result has its own file name."""
        save_bundle(as_path(folder) / self._file_name, self._format, *self._packed())

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read what `save` wrote to `folder`."""
        return cls._unpacked(*load_bundle(as_path(folder) / cls._file_name, cls._format))

    def _packed(self) -> tuple[dict[str, Any], Arrays]:
        return pack_fields(self)

    @classmethod
    def _unpacked(cls, header: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**unpack_fields(cls, header, arrays))

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        lead, table, notes = self._summary()
        header, *rows = _cells(table)
        shown = pd.DataFrame(rows, columns=header).to_html(index=False, border=0)
        parts = [f"<p>{html.escape(text)}</p>" for text in lead if text]
        parts += [shown, *(f"<p><small>{html.escape(text)}</small></p>" for text in notes)]
        # These classes stop a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def interval_text(value: float, low: float, high: float, form: str = "z.2f") -> str:
    """A value, followed by its interval in brackets if it has one."""
    if np.isnan(value):
        return MISSING
    return f"{value:{form}}" + ("" if np.isnan(low) else f" [{low:{form}}, {high:{form}}]")


def cell_text(row: Any, column: str, form: str = "z.2f") -> str:
    """One value of a table's row, with the interval in its `_low` and `_high` columns."""
    return interval_text(row[column], row[f"{column}_low"], row[f"{column}_high"], form)


def column_texts(table: pd.DataFrame, column: str, form: str = "z.2f") -> list[str]:
    """`cell_text` for every row."""
    return [cell_text(row, column, form) for row in table.to_dict("records")]


def aligned(table: pd.DataFrame) -> str:
    """A table as plain text."""
    cells = _cells(table)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cells(table: pd.DataFrame) -> list[list[str]]:
    """The header and the rows, with each cell as one line of text."""
    rows: list[Any] = [table.columns, *table.itertuples(index=False)]
    return [[MISSING if pd.isna(c) else " ".join(str(c).split()) for c in row] for row in rows]
