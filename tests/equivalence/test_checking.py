import shutil

import pytest

import latentprog as lp
from latentprog.equivalence.corpus import checking

TASK = """
description = "The second item."
category = "arrays"
parameters = ["int[]"]
returns = "int"
call = [[1, 2]]
cases = [[[[1, 2]], 2], [[[5, 0, 7]], 0]]

[[algorithms]]
name = "lookup"
complexity = "O(1)"
naive = true
"""
FRAMES = {
    "python": "def solve(a):\n    return {}",
    "javascript": "function solve(a) {{ return {}; }}",
    "cpp": "#include <vector>\nint solve(std::vector<int> a) {{ return {}; }}",
    "rust": "fn solve(a: &[i32]) -> i32 {{ {} }}",
}
TOOLS = {"python": "python3", "javascript": "node", "cpp": "g++", "rust": "rustc"}


def check(tmp_path, language, sources):
    if not (shutil.which("bwrap") and shutil.which(TOOLS[language])):
        pytest.skip(f"needs bwrap and {TOOLS[language]}")
    table = "[[algorithms.implementations]]\nstructure = 'x'\n{} = '''{}'''\n"
    path = tmp_path / "second.toml"
    path.write_text(TASK + "".join(table.format(language, source) for source in sources))
    failures = lp.ProgramCorpus.load(path).check(progress=False)
    return {int(failure.program.implementation): failure for failure in failures}


@pytest.mark.parametrize("language", FRAMES)
def test_names_each_failing_program_of_a_batch(tmp_path, language):
    crash = "a[9].x" if language == "javascript" else "a[9]"
    bodies = ["a[1]", "missing", crash, "a[0] + 1", "a[1] + 0"]
    failures = check(tmp_path, language, [FRAMES[language].format(body) for body in bodies])

    assert failures.keys() == {2, 3, 4}
    assert "missing" in failures[2].message
    assert (failures[2].call is None) == (language in ("cpp", "rust"))
    assert "1, 2" in failures[3].call
    assert "5, 0, 7" in failures[4].call
    assert failures[4].message == "expected 0, got 6"


def test_a_hang_or_a_wrong_type_fails_only_its_own_program(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "RUN_SECONDS", 2)
    hang = "def solve(a):\n    while True:\n        pass"
    failures = check(tmp_path, "python", [hang, *map(FRAMES["python"].format, ["a[1]", "a[1]/1"])])
    assert failures.keys() == {1, 3}
    assert "limit" in failures[1].message
    assert failures[3].message == "expected 2, got 2.0"


def test_a_task_file_with_a_mistyped_case_is_refused(tmp_path):
    path = tmp_path / "second.toml"
    implementation = "[[algorithms.implementations]]\nstructure = 'x'"
    path.write_text(TASK.replace("]], 2]", "]], true]") + implementation)
    with pytest.raises(ValueError, match=r"(?s)second.toml is not a valid.*should have the types"):
        lp.ProgramCorpus.load(path)
