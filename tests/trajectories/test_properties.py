import random

import pytest

from latentprog.trajectories import PROPERTIES, ProgramVersion, TestResults, Trajectory
from tests.trajectories.samples import plain

E0 = TestResults(passed=("a.py::ok",), failed=("a.py::x", "b.py::y"), skipped=("b.py::gpu",))
TEST_BASED = ("full_correctness", "partial_correctness", "regression")


def verdicts(now, e0=E0):
    version, first = ProgramVersion(0, tests=now), ProgramVersion(-1, tests=e0)
    return tuple(PROPERTIES[name](version, first) for name in TEST_BASED)


def results(passed="", failed="", skipped="", resolved=None):
    return TestResults(*(tuple(names.split()) for names in (passed, failed, skipped)), resolved)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        pytest.param(E0, (False, False, False), id="e0"),
        pytest.param(
            results("a.py::ok a.py::x b.py::y", "", "b.py::gpu"), (True, True, False), id="fix"
        ),
        pytest.param(
            results("a.py::ok a.py::x", "b.py::y", "b.py::gpu"), (False, True, False), id="half"
        ),
        pytest.param(
            results("a.py::x b.py::y", "a.py::ok", "b.py::gpu"), (False, True, True), id="trade"
        ),
        pytest.param(
            results("a.py::ok", "", "b.py::gpu"), (False, False, False), id="failures deleted"
        ),
        pytest.param(
            results("a.py::ok", "", "a.py::x b.py::y b.py::gpu"),
            (False, False, False),
            id="failures skipped",
        ),
        pytest.param(
            results("a.py::x b.py::y", "", "a.py::ok b.py::gpu"),
            (False, True, True),
            id="pass skipped",
        ),
        pytest.param(results("", "a.py b.py"), (False, False, True), id="collection broken"),
        pytest.param(results(), (False, False, True), id="nothing ran"),
        pytest.param(
            results("a.py::ok a.py::x", "b.py::y", "b.py::gpu", True),
            (True, True, False),
            id="oracle decides",
        ),
        pytest.param(None, (None, None, None), id="not evaluated"),
    ],
)
def test_each_kind_of_change(now, expected):
    assert verdicts(now) == expected


def test_a_file_that_e0_could_not_collect_stands_for_its_tests():
    e0 = results("a.py::ok", "new.py")
    assert verdicts(results("a.py::ok", "new.py::1 new.py::2"), e0) == (False, False, False)
    assert verdicts(results("a.py::ok new.py::1", "new.py::2"), e0) == (False, True, False)
    assert verdicts(results("a.py::ok new.py::1 new.py::2"), e0) == (True, True, False)


def test_so_does_a_folder():
    e0 = results("t/subway.py::ok", "t/sub")
    assert verdicts(results("t/subway.py::ok", "t/sub/a.py"), e0) == (False, False, False)
    assert verdicts(results("t/subway.py::ok t/sub/a.py::1"), e0) == (True, True, False)
    assert verdicts(results("t/subway.py::ok"), e0) == (False, False, False)


def test_a_file_that_breaks_is_not_counted_on_top_of_its_tests():
    e0 = results("", "a.py::x b.py::y")
    assert verdicts(results("b.py::y", "a.py"), e0) == (False, True, False)


def test_without_e0_only_the_comparisons_are_unknown():
    assert verdicts(results("a.py::ok"), None) == (True, None, None)


def test_the_two_timings_and_unknown_versions():
    states = {-1: True, 1: False, 2: None, 4: True}
    versions = [ProgramVersion(step, well_formed=value) for step, value in states.items()]
    run = Trajectory("r", n_steps=5, versions=versions)
    assert plain(run.labels("well_formedness")) == [1, 1, 0, None, None]
    assert plain(run.labels("well_formedness", "same_step")) == [1, 0, None, None, 1]
    assert plain(run.labels("regression")) == [None] * 5
    assert run.properties == ("well_formedness",)


def oracle(now, e0):
    """The definitions, one test at a time, on {name: status}."""
    if now is None:
        return None, None, None

    def fails(name):
        status, before = now.get(name, "vanished"), (e0 or {}).get(name, "new")
        return status != "passed" and not (status == "skipped" and before in ("skipped", "new"))

    failing = sum(map(fails, now | (e0 or {})))
    correct = failing == 0 and "passed" in now.values()
    if e0 is None:
        return correct, None, None
    regressed = any(status == "passed" and fails(name) for name, status in e0.items())
    return correct, failing < list(e0.values()).count("failed"), regressed


def test_random_runs_match_an_oracle():
    rng = random.Random(0)
    kinds = ("passed", "failed", "skipped")

    def statuses():
        drawn = {
            f"t.py::{i}": rng.choices(kinds, (5, 2, 1))[0] for i in range(4) if rng.random() < 0.9
        }
        return drawn if rng.random() < 0.85 else None

    def as_results(drawn):
        return TestResults(
            *(tuple(name for name in drawn if drawn[name] == kind) for kind in kinds)
        )

    seen = set()
    for _ in range(400):
        n_steps = rng.randint(1, 7)
        made = {step: statuses() for step in range(-1, n_steps) if rng.random() < 0.6}
        versions = [
            ProgramVersion(step, tests=None if drawn is None else as_results(drawn))
            for step, drawn in made.items()
        ]
        run = Trajectory("r", n_steps=n_steps, versions=versions)
        for timing, lag in (("next_step", 1), ("same_step", 0)):
            latest = [max((s for s in made if s <= t - lag), default=None) for t in range(n_steps)]
            expected = [oracle(made.get(step), made.get(-1)) for step in latest]
            labels = zip(*(plain(run.labels(name, timing)) for name in TEST_BASED), strict=True)
            assert list(labels) == expected
            seen.update(pair for triple in expected for pair in enumerate(triple))
    assert len(seen) == 9
