import warnings

import pytest

from latentprog.labeling import label_runs
from latentprog.labeling.patches import Change, File
from latentprog.labeling.syntax import well_formed
from tests.labeling.toy import FILES, FIX, run_of, toy_task


def change(path, before, after):
    files = (
        None if text is None else File(text.encode(), False, False) for text in (before, after)
    )
    return Change(path, *files)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("a.py", "\ufeffdef f():\r\n    return 1\r\n", "def f(:\n"),
        ("a.py", "raise SystemExit('SyntaxError')", "return 1"),
        ("a.py", "x = 1", "x = 1\0"),
        ("a.py", "x = -1", "x = " + "-" * 100_000 + "1"),
        ("a.js", "const f = x => <b>{x}</b>;", "const f = x => {;"),
        ("a.ts", "let n = <number>x;", "let n: = 1;"),
        ("a.tsx", "let b: T = <b>x</b>;", "let b: T = <b>x;"),
        ("a.go", "package a\nfunc F() int { return 1 }\n", "package a\nfunc F() int { return 1\n"),
        ("a.cpp", "template <class T> T f(T x) { return x; }", "int f() { return 1 }"),
        ("a.rs", "fn f(x: &str) -> usize { x.len() }", "fn f() { let x = ; }"),
    ],
    ids=lambda value: value[:12],
)
def test_each_parser_tells_good_from_bad(path, good, bad):
    assert well_formed([change(path, None, good)]) is True
    assert well_formed([change(path, None, bad)]) is False
    assert well_formed([change(path, good, bad)]) is False
    assert well_formed([change(path, bad, bad + "\n")]) is None
    assert well_formed([change(path, good, None)]) is True


def test_a_language_without_a_parser_is_unknown_but_prose_is_not():
    java = change("A.java", None, "class A {")
    assert well_formed([change("README.md", None, "def (")]) is True
    assert well_formed([java]) is None
    assert well_formed([java, change("a.py", None, "(")]) is False


def test_a_warning_is_no_error():
    with warnings.catch_warnings(action="error"):
        assert well_formed([change("a.py", None, "x = 1 is 1; y = '\\d'")]) is True


def formed(files, *commands):
    task = toy_task(FILES | files)
    run = label_runs([run_of(task, list(commands))], [task], progress=False)[0]
    return [version.well_formed for version in run.versions]


def test_a_program_that_does_not_parse_at_e0_is_ill_formed_until_it_is_mended():
    mend = "echo 'double = abs' > calc.py"
    broken = {"calc.py": "def double(x) return x\n"}
    assert formed(broken, "touch a.py", "echo '((' >> calc.py", mend) == [False] * 3 + [True]


def test_a_template_that_never_runs_is_no_evidence():
    template = {"skeleton/app.py": "class {{ name }}: pass\n"}
    assert formed(template, FIX, "echo '(' >> skeleton/app.py") == [True, True, None]
