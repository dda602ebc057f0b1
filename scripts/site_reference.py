"""A MkDocs hook that writes the API reference: a page for each package, from its exports."""

import ast
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

SOURCE = Path(__file__).parents[1] / "src" / "latentprog"


def on_files(files: Files, config: MkDocsConfig) -> None:
    top = exports(SOURCE)
    packages = {name: exports(SOURCE / name) for name in top if (SOURCE / name).is_dir()}
    pages = {"index": overview([name for name in top if name not in packages], packages)}
    for package, names in packages.items():
        pages[package] = [f"# lp.{package}", "", docstring(SOURCE / package), ""]
        records = record_classes(SOURCE / package)
        for name in sorted(names, key=lambda name: name not in top):
            options = "    options: {show_if_no_docstring: true}\n" if name in records else ""
            pages[package].append(f"::: latentprog.{package}.{name}\n{options}")
    for name, lines in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content="\n".join(lines)))


def overview(top: list[str], packages: dict[str, list[str]]) -> list[str]:
    lines = ["# Overview", "", "After `import latentprog as lp`, these names are at hand.", ""]
    lines += ["| Package | Holds | Also at the top level |", "|---|---|---|"]
    for package, names in packages.items():
        summary = docstring(SOURCE / package).splitlines()[0]
        short = [f"[`lp.{name}`][latentprog.{package}.{name}]" for name in names if name in top]
        lines.append(f"| [`lp.{package}`]({package}.md) | {summary} | {', '.join(short)} |")
    in_a_package = {name for names in packages.values() for name in names}
    return lines + [f"\n::: latentprog.{name}" for name in top if name not in in_a_package]


def exports(package: Path) -> list[str]:
    """A package's `__all__`, or else what it imports by `as`: classes first, constants last."""
    stub = package / "__init__.pyi"
    names = []
    for node in parse(stub if stub.exists() else stub.with_suffix(".py")).body:
        match node:
            case ast.ImportFrom():
                names += [alias.asname for alias in node.names if alias.asname]
            case ast.Assign(targets=[ast.Name("__all__")]):
                names += ast.literal_eval(node.value)
    return sorted(names, key=lambda name: (name.isupper(), name))


def record_classes(package: Path) -> set[str]:
    """Those whose fields no signature shows, so that even the undocumented ones must be listed."""
    return {
        node.name
        for path in package.rglob("*.py")
        for node in parse(path).body
        if isinstance(node, ast.ClassDef)
        and {"BaseModel", "NamedTuple"} & set(map(ast.unparse, node.bases))
    }


def docstring(package: Path) -> str:
    return ast.get_docstring(parse(package / "__init__.py")) or ""


def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))
