"""A self-contained HTML page, which loads nothing and shows all text as text."""

import base64
import hashlib
import io
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from latentprog._files import PathLike, as_path, atomic_path
from latentprog._results import MISSING, Summary

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("latentprog.plots", "assets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def subheading(text: str) -> Markup:
    return Markup("<h3>{}</h3>").format(text)


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(text)


def definitions(title: str, meanings: Mapping[str, str]) -> Markup:
    """Terms, each with its sentence, as small print under a figure."""
    items = Markup().join(
        Markup("<dt>{}</dt><dd>{}</dd>").format(*each) for each in meanings.items()
    )
    return Markup('<dl class="note" aria-label="{}">{}</dl>').format(title, items)


def preformatted(text: str) -> Markup:
    return Markup("<pre>{}</pre>").format(text)


def table(frame: pd.DataFrame, caption: str = "") -> Markup:
    """A frame without its index. Floats get three decimals, and what is missing gets a dash."""
    rows = [map(_cell, row) for row in frame.itertuples(index=False)]
    return render("table.html", columns=frame.columns, rows=rows, caption=caption)


def summary_blocks(summary: Summary) -> list[Markup]:
    notes = [Markup('<p class="note">{}</p>').format(note) for note in summary.notes]
    return [*map(paragraph, filter(None, summary.lead)), table(summary.table), *notes]


def picture(figure: Figure, caption: str) -> Markup:
    """A figure, embedded as a vector image."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    source = base64.b64encode(svg.getvalue()).decode()
    return render("figure.html", source=source, caption=caption)


def render(template: str, **values: Any) -> Markup:
    """Fill a template of `assets/`, escaping the values."""
    return Markup(_TEMPLATES.get_template(template).render(values))


def write_page(
    path: PathLike, title: str, sections: Mapping[str, Iterable[Markup]], widget: str | None = None
) -> Path:
    """Write a page atomically.

    Args:
        path: The file.
        title: The page's heading.
        sections: The blocks under each heading, as this module's functions make them.
        widget: The stem of a style sheet and a script in `assets/`. No other script can run.
    """
    style = _asset("page.css") + (_asset(f"{widget}.css") if widget else "")
    script = _asset(f"{widget}.js") if widget else ""
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_allow(style)}" + (f"; script-src {_allow(script)}" if script else "")
    )
    text = render(
        "page.html",
        title=title,
        sections=sections,
        policy=policy,
        style=Markup(style),
        script=Markup(script),
    )
    target = as_path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file, such as {target}/report.html.")
    with atomic_path(target) as partial:
        # A lone surrogate has no UTF-8 form. As a character reference, it shows as U+FFFD.
        partial.write_text(text, encoding="utf-8", errors="xmlcharrefreplace")
    return target


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return MISSING
    return f"{value:.3f}" if pd.api.types.is_float(value) else str(value)


def _asset(name: str) -> str:
    return (files("latentprog.plots") / "assets" / name).read_text(encoding="utf-8")


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
