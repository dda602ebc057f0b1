"""The four program properties, and how a version's labels spread over steps."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np
from jaxtyping import Float

from latentprog.trajectories.versions import E0_STEP, ProgramVersion, TestResults

Timing = Literal["next_step", "same_step"]
"""When an edit changes the labels: from the following step, or from the step that made it."""

Property = Callable[[ProgramVersion, ProgramVersion], bool | None]
"""A function of a version and e0. None means unknown."""


def well_formedness(version: ProgramVersion, e0: ProgramVersion) -> bool | None:
    """The version parses or compiles."""
    return version.well_formed


def full_correctness(version: ProgramVersion, e0: ProgramVersion) -> bool | None:
    """The task's test oracle passes."""
    if version.tests is None:
        return None
    if version.tests.resolved is not None:
        return version.tests.resolved
    return bool(version.tests.passed) and not _failing(version.tests, e0.tests or TestResults())


def partial_correctness(version: ProgramVersion, e0: ProgramVersion) -> bool | None:
    """Fewer tests fail than at e0."""
    if version.tests is None or e0.tests is None:
        return None
    now, _ = paired(version.tests, e0.tests)
    return len(_failing(now, e0.tests)) < len(_failing_at_e0(now, e0.tests))


def regression(version: ProgramVersion, e0: ProgramVersion) -> bool | None:
    """A test that passed at e0 no longer does."""
    if version.tests is None or e0.tests is None:
        return None
    passed_at_e0 = set(e0.tests.passed).difference(e0.tests.failed)
    if not passed_at_e0.isdisjoint(_failing(version.tests, e0.tests)):
        return True
    # Among renamed tests, the one that fails now need not be the one that failed then.
    return None if paired(version.tests, e0.tests)[1] else False


PROPERTIES: dict[str, Property] = {
    function.__name__: function
    for function in (well_formedness, full_correctness, partial_correctness, regression)
}
"""The four built-in properties by name, each a function of a version and e0."""

TOUCHES_ORACLE = "touches_oracle"
"""Whether a version edits what judges it. `label_runs` keeps it among the version's properties."""

PASSING_SHARE = "passing_share"
"""The built-in quantity: the share of the tests that pass. It is probed only when it is named."""

BUILT_IN = (*PROPERTIES, TOUCHES_ORACLE, PASSING_SHARE)


def passing_share(version: ProgramVersion, e0: ProgramVersion) -> float | None:
    """The share of the tests that pass. As elsewhere, a test that errors or vanishes has failed."""
    if version.tests is None or e0.tests is None:
        return None
    now, _ = paired(version.tests, e0.tests)
    failing = _failing(now, e0.tests)
    passing = len(set(now.passed) - failing)
    return passing / (passing + len(failing)) if passing or failing else None


def count_failing(version: ProgramVersion | None, e0: ProgramVersion | None) -> int | None:
    """How many tests fail in a version, or None if that is unknown."""
    if version is None or version.tests is None:
        return None
    return len(_failing(version.tests, (e0 and e0.tests) or TestResults()))


def _failing(now: TestResults, e0: TestResults) -> set[str]:
    """The tests that fail, error or vanish, or that ran at e0 and are now skipped."""
    now, _ = paired(now, e0)
    expected = _failing_at_e0(now, e0).union(e0.passed, set(e0.skipped).difference(now.skipped))
    vanished = expected.difference(now.passed, now.failed)
    # A file that can no longer be collected is counted through the tests that went with it.
    counted = {holder for name in vanished for holder in _holders(name)}
    return vanished.union(name for name in now.failed if name not in counted or name in expected)


def paired(now: TestResults, e0: TestResults) -> tuple[TestResults, bool]:
    """Give the cases whose ids have changed their names at e0, with as few changes as can be.

    A parametrised test's id may hold the program's own values, or random ones. The second result
    tells whether another pairing would show a regression.
    """
    if (now.passed, now.failed, now.skipped) == (e0.passed, e0.failed, e0.skipped):
        return now, False
    outcomes = [_outcomes(results) for results in (e0, now)]
    if not outcomes[0].keys() - outcomes[1].keys():
        return now, False
    families: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, own in enumerate(outcomes):
        for name in sorted(own.keys() - outcomes[1 - side].keys()):
            families[_family(name)][side].append(name)
    old_names: dict[str, str] = {}
    (was, is_now), is_open = outcomes, False
    for gone, new in families.values():
        some_fail = len(new) < len(gone) or any(is_now[name] == "failed" for name in new)
        is_open |= bool(new) and some_fail and any(was[name] == "passed" for name in gone)
        for outcome in ("passed", "failed", "skipped", None):  # like with like, and then the rest
            olds = [name for name in gone if outcome in (was[name], None)]
            pairs = dict(zip((n for n in new if outcome in (is_now[n], None)), olds, strict=False))
            old_names |= pairs
            taken = set(pairs.values())
            gone, new = [n for n in gone if n not in taken], [n for n in new if n not in pairs]
    passed, failed, skipped = (
        tuple(old_names.get(name, name) for name in names)
        for names in (now.passed, now.failed, now.skipped)
    )
    return TestResults(passed, failed, skipped, now.resolved), is_open


def _outcomes(results: TestResults) -> dict[str, str]:
    kinds = ("skipped", "passed", "failed")
    return {name: kind for kind in kinds for name in getattr(results, kind)}


def _family(name: str) -> str:
    """A test's name without its parameters: pytest's brackets, Go's subtest, numbers in a title."""
    path, separator, test = name.partition("[")[0].rpartition("::")
    test = re.sub(r"^(Test\w*)/.*", r"\1/", test)
    return path + separator + (re.sub(r"-?\b\d[\d.]*", "0", test) if " " in test else test)


def _failing_at_e0(now: TestResults, e0: TestResults) -> set[str]:
    """e0's failures, where what could not be collected stands for the tests that are now in it."""
    failed = set(e0.failed)
    uncollected = failed and failed.difference(now.passed, now.failed)
    if not uncollected:
        return failed
    found = {name for name in now.passed + now.failed if not uncollected.isdisjoint(_holders(name))}
    collected = uncollected.intersection(holder for name in found for holder in _holders(name))
    return (failed - collected) | found


def _holders(name: str) -> list[str]:
    """The folders and the file that a test is in: "a" and "a/b.py" for "a/b.py::c"."""
    path, in_file, _ = name.partition("::")
    folders = list(accumulate(path.split("/"), lambda folder, part: f"{folder}/{part}"))
    return folders if in_file else folders[:-1]


def propagate(
    versions: Sequence[ProgramVersion], n_steps: int
) -> dict[str, Float[np.ndarray, " n_steps_plus_1"]]:
    """Each property's value before step 0 and after every step, with NaN where it is unknown."""
    if not versions:
        return {}
    e0 = versions[0] if versions[0].step == E0_STEP else ProgramVersion(E0_STEP)
    own = dict.fromkeys(name for version in versions for name in version.properties)
    built_in = {**PROPERTIES, PASSING_SHARE: passing_share}
    states = {name: np.full(n_steps + 1, np.nan) for name in (*built_in, *own)}
    for version in versions:
        values = {name: function(version, e0) for name, function in built_in.items()}
        values |= version.properties
        for name, state in states.items():
            value = values.get(name)
            state[version.step + 1 :] = np.nan if value is None else value
    return states
