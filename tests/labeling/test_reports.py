import random
import shutil

import numpy as np
import pytest

from latentprog.labeling import JUnitReport, Labeler, label_runs
from latentprog.labeling.reports import decided
from latentprog.trajectories import PROPERTIES, ProgramVersion, TestResults
from tests.labeling.toy import label_strings, run_of, toy_task

SUITE = {
    "base.py": "class Base:\n    def test_inherited(self): pass\n",
    "tests/v1.0/test_dotted.py": "def test_a(): pass\n",
    "tests/test_broken.py": "import missing\n",
    "tests/test_all.py": """
import pytest
from base import Base

class TestOuter(Base):
    class TestInner:
        def test_nested(self): assert False

@pytest.mark.parametrize("x", ["a.b/c::d"])
def test_named(x): pass

@pytest.fixture
def bad_teardown():
    yield
    raise RuntimeError

def test_teardown(bad_teardown): pass
def test_skipped(): pytest.skip()
""",
}


def test_pytests_results_carry_its_node_ids():
    with Labeler() as labeler:
        tests = labeler.evaluate(toy_task(SUITE)).tests
    assert tests == TestResults(
        passed=(
            "tests/test_all.py::TestOuter::test_inherited",
            "tests/test_all.py::test_named[a.b/c::d]",
            "tests/v1.0/test_dotted.py::test_a",
        ),
        failed=(
            "tests/test_all.py::TestOuter::TestInner::test_nested",
            "tests/test_all.py::test_teardown",
            "tests/test_broken.py",
        ),
        skipped=("tests/test_all.py::test_skipped",),
    )


@pytest.mark.skipif(not shutil.which("node", path="/usr/bin"), reason="needs the system's Node")
def test_a_javascript_suite_that_does_not_load_at_e0_can_be_repaired():
    suite = "require('./a'); require('node:test')('works', () => {});"
    command = "node --test --test-reporter=junit --test-reporter-destination=$REPORT"
    task = toy_task({"a.test.js": suite}, test_command=command)
    run = run_of(task, ["touch b.js", "touch a.js", "echo '(' > a.js"])
    labelled = label_runs([run], [task], progress=False)[0]
    assert label_strings(labelled) == ["1000", "1110", "0000"]


def test_other_runners_are_named_by_class():
    report = b"""<testsuites><testcase name="top"/><testsuite name="s"><testsuite name="inner">
        <testcase classname="m/a" name="TestA"/>
        <testcase classname="m/a" name="TestA"><failure/></testcase>
        <testcase classname="m/b" name="[build failed]"><error/></testcase>
    </testsuite></testsuite></testsuites>"""
    assert JUnitReport().read("", report) == TestResults(("top",), ("m/a::TestA", "m/b"))


@pytest.mark.parametrize(
    "report",
    [b"", b"<testsuite><testc", b"<testsuite/>", b'<?xml version="1.0" encoding="x"?><a/>'],
)
def test_a_report_without_tests_is_no_result(report):
    assert JUnitReport().read("", report) is None


@pytest.mark.parametrize(
    ("deciding", "passed", "failed", "skipped", "resolved"),
    [
        ("t/a.py::x", "t/a.py::x[1] t/a.py::x[2]", "t/a.py::xy", "", True),
        ("t/a.py::x", "t/a.py::x[1]", "t/a.py::x[2]", "", False),
        ("t/a.py::x", "t/a.py::x[1]", "", "", False),  # One has vanished.
        ("t/a.py::x", "t/a.py::x[1]", "", "t/a.py::x[2]", False),
        ("t/a.py::x", "", "t/a.py", "", False),
        ("t", "t/a.py::x[1] t/a.py::x[2]", "u/b.py::y", "t/a.py::slow", True),
        ("t/a.py::slow", "t/a.py::x[1] t/a.py::x[2]", "", "t/a.py::slow", False),
    ],
)
def test_the_deciding_tests_verdict(deciding, passed, failed, skipped, resolved):
    e0 = TestResults(("t/a.py::x[1]",), ("t/a.py::x[2]",), ("t/a.py::slow",))
    now = TestResults(*(tuple(names.split()) for names in (passed, failed, skipped)))
    assert decided(now, e0, [deciding]).resolved is resolved


def read(xml):
    return JUnitReport().read("", xml.encode())


def verdicts(now, e0):
    versions = ProgramVersion(0, tests=now), ProgramVersion(-1, tests=e0)
    return [label(*versions) for label in list(PROPERTIES.values())[1:]]


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ('status="disabled">', "skipped"),
        ('status="notrun" result="suppressed">', "skipped"),
        ('ignored="true">', "skipped"),
        ('><skipped type="todo"/><failure/>', "skipped"),
        ("><skipped/><error/>", "failed"),
        ('status="fail">', "failed"),
        ('status="run" result="completed"><flakyFailure/>', "passed"),
    ],
)
def test_each_way_of_stating_an_outcome(case, outcome):
    tests = read(f'<testsuite xmlns="urn:junit"><testcase name="t" {case}</testcase></testsuite>')
    assert tests == TestResults(**{outcome: ("t",)})


def test_no_case_is_lost_however_names_repeat():
    rng = random.Random(0)
    for _ in range(200):
        suites = [[rng.choice("ab") for _ in range(rng.randint(1, 4))] for _ in range(3)]
        titles = rng.choices("xy", k=3)
        then, now = ([[rng.random() < 0.4 for _ in s] for s in suites] for _ in range(2))
        e0, version = (
            read(
                "<testsuites>"
                + "".join(
                    f'<testsuite name="{title}">'
                    + "".join(
                        f'<testcase classname="c" name="{name}">{"<failure/>" * fails}</testcase>'
                        for name, fails in zip(names, failures, strict=True)
                    )
                    + "</testsuite>"
                    for title, names, failures in zip(titles, suites, outcomes, strict=True)
                )
                + "</testsuites>"
            )
            for outcomes in (then, now)
        )
        then, now = np.concatenate(then), np.concatenate(now)
        assert (len(version.failed), len(version.passed)) == (now.sum(), (~now).sum())
        assert verdicts(version, e0) == [not now.any(), now.sum() < then.sum(), (now > then).any()]
        assert decided(version, e0, ["c"]).resolved == (not now.any())


@pytest.mark.parametrize("form", ["t.py::test[{}]", "pkg::TestDouble/{}", "c::doubles to {}"])
def test_ids_that_change_with_the_program_give_the_true_labels_or_unknown(form):
    rng, known = random.Random(0), 0
    for _ in range(300):
        then, now = (np.array([rng.random() < 0.3 for _ in range(4)]) for _ in range(2))
        renamed = [i + rng.choice([0, rng.randrange(10, 10**6, 10)]) for i in range(4)]
        e0, version = (
            TestResults(
                *(tuple(form.format(i) for i in np.array(ids)[side]) for side in (~fails, fails))
            )
            for ids, fails in ((range(4), then), (renamed, now))
        )
        full, partial, regressed = verdicts(version, e0)
        assert (full, partial) == (not now.any(), now.sum() < then.sum())
        assert regressed in ((now > then).any(), None if now.any() else False)
        known += regressed is not None
    assert known > 250
