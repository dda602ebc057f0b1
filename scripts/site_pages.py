"""A MkDocs hook that makes pages of the README, the notebooks and the examples.

Links are written for a git host, from file to file. They are mapped to the site's pages here, and
MkDocs then checks them like any others. A link to an example, as a paragraph of its own,
becomes its source.
"""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
CODE_OR_RELATIVE_LINK = re.compile(r"(?ms)^(`{3,}).*?^\1$|\]\((?P<path>[\w./-]+)(?=[#)])")
LONE_LINK_TO_AN_EXAMPLE = re.compile(r"(?m)(?<=\n\n)\[[^]]*\]\((?:\.\./)+(examples/[\w./-]+)\)$")


class GeneratedPage(File):
    """Markdown that keeps the name of the file that it shows, whatever the suffix."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {page: (ROOT / name).read_text(encoding="utf-8") for name, page in TOP_PAGES.items()}
    for path in sorted((ROOT / "examples").rglob("*.*")):
        if "__pycache__" not in path.parts:
            name = path.relative_to(ROOT).as_posix()
            pages[name] = f"# {path.name}\n\n{listing(name)}"
    for notebook in [file for file in files if file.src_uri.endswith(".ipynb")]:
        files.remove(notebook)
        download = f"notebooks/{posixpath.basename(notebook.src_uri)}"
        files.append(File.generated(config, download, abs_src_path=notebook.abs_src_path))
        pages[notebook.src_uri] = notebook_markdown(json.loads(notebook.content_string), download)
    for name, markdown in pages.items():
        files.append(GeneratedPage.generated(config, name, content=markdown))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    name = page.file.src_uri
    folder = "" if name in TOP_PAGES.values() else posixpath.dirname(f"docs/{name}")

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(folder, match["path"]))
        target = TOP_PAGES.get(target, target.removeprefix("docs/"))
        return f"]({posixpath.relpath(target, posixpath.dirname(name) or '.')}"

    markdown = LONE_LINK_TO_AN_EXAMPLE.sub(lambda match: listing(match[1]), markdown)
    return CODE_OR_RELATIVE_LINK.sub(relink, markdown)


def listing(name: str) -> str:
    language = "python" if name.endswith(".py") else "sh"
    return fenced((ROOT / name).read_text(encoding="utf-8"), f'{language} title="{name}"')


def notebook_markdown(notebook: dict[str, Any], download: str) -> str:
    """The cells with their stored outputs. The usual converters add scripts from other hosts."""
    parts = []
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        parts.append(fenced(source, "python") if cell["cell_type"] == "code" else source)
        parts += map(output_markdown, cell.get("outputs", ()))
    title, _, body = "\n\n".join(parts).partition("\n")
    link = f"[Download this notebook](../{download}){{ .md-button download }}"
    return f"{title}\n\n{link}\n{body}"


def output_markdown(output: dict[str, Any]) -> str:
    data = {kind: "".join(lines) for kind, lines in output.get("data", {}).items()}
    if "image/png" in data:
        return f"![The cell's figure](data:image/png;base64,{''.join(data['image/png'].split())})"
    if "<table" in (html := data.get("text/html", "")):
        # Without pandas's style and class, so that the theme styles the table.
        return re.sub(r"(?s)<style.*</style>|(?<=<table)[^>]*", "", html)
    text = "".join(output["text"]) if output.get("name") == "stdout" else data.get("text/plain")
    return fenced(text, "{ .text .output .no-copy }") if text else ""


def fenced(text: str, language: str) -> str:
    """A fence longer than any that a model's reply or a script holds."""
    return f"``````{language}\n{text.rstrip()}\n``````"
