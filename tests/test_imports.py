"""Imports point one way, as docs/architecture.md says, and have no side effects."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import latentprog as lp
from tests.test_package import python

SOURCE = Path(lp.__file__).parent
ARCHITECTURE = Path(__file__).parents[1] / "docs" / "architecture.md"
# Conveniences that reach forward from inside a method.
FORWARD = {("recording.recorder", "equivalence"), ("horizon.result", "horizon.sweep")}


def name_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


def imported(node, modules):
    """Our modules that a node imports when it runs, even from inside a function."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "latentprog":
        for alias in node.names:
            member = f"{node.module}.{alias.name}".removeprefix("latentprog.")
            yield member if member in modules else member.rpartition(".")[0]
    for child in ast.iter_child_nodes(node):
        yield from imported(child, modules)


def graph():
    modules = {name_of(path): path for path in SOURCE.rglob("*.py")}
    return {
        name: {
            other
            for other in imported(ast.parse(path.read_bytes()), modules)
            if other and (name, other) not in FORWARD
        }
        for name, path in modules.items()
    }


def test_no_modules_import_each_other():
    assert len(list(TopologicalSorter(graph()).static_order())) > 100


def test_each_package_builds_on_exactly_what_the_architecture_says():
    section = ARCHITECTURE.read_text(encoding="utf-8").split("## The packages")[1]
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", section)
    documented = {name: set(re.findall(r"`(\w+)`", others)) for name, others in rows}
    found = {}
    for module, others in graph().items():
        if not (package := module.split(".")[0]).startswith("_"):
            packages = {other.split(".")[0] for other in others} - {package}
            found.setdefault(package, set()).update(p for p in packages if not p.startswith("_"))
    assert found == documented
    assert list(TopologicalSorter(found).static_order())


def test_metrics_and_the_plumbing_import_no_package_of_ours():
    for module, others in graph().items():
        if module.startswith("metrics"):
            assert all(other.startswith("metrics") for other in others), module
        if module.startswith("_"):
            assert all(other.startswith("_") for other in others), module


def test_hooks_need_no_agent_and_importing_registers_nothing(tmp_path):
    code = """
import sys, latentprog as lp, transformers
before = set(transformers.AttentionInterface())
lp.steer, lp.Monitor
print([name for name in sys.modules if name.startswith("latentprog.agents")])
lp.agents.LocalModel
print(set(transformers.AttentionInterface()) - before)
"""
    assert python(code, tmp_path) == "[]\nset()\n"


def test_a_users_path_is_resolved_in_one_place():
    assert [p.name for p in SOURCE.rglob("*.py") if "expanduser" in p.read_text()] == ["_files.py"]
