import warnings

import pytest

from latentprog.labeling.patches import Change, File
from latentprog.labeling.syntax import well_formed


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
    assert well_formed([change(path, bad, bad + "\n")]) is True
    assert well_formed([change(path, good, None)]) is True


def test_a_language_without_a_parser_is_unknown_but_prose_is_not():
    java = change("A.java", None, "class A {")
    assert well_formed([change("README.md", None, "def (")]) is True
    assert well_formed([java]) is None
    assert well_formed([java, change("a.py", None, "(")]) is False


def test_a_warning_is_no_error():
    with warnings.catch_warnings(action="error"):
        assert well_formed([change("a.py", None, "x = 1 is 1; y = '\\d'")]) is True
