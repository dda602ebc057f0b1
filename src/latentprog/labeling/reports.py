"""Reading test results, and the verdict of a task's deciding tests."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol
from xml.etree import ElementTree

from latentprog.trajectories import E0_STEP, ProgramVersion, TestResults
from latentprog.trajectories.properties import full_correctness, paired

# Go's reporters give these names to a package that did not run. It then stands for its tests.
_GO_PACKAGE_FAILURES = ("[build failed]", "[setup failed]", "TestMain")
_GO_TEST = re.compile(r"(Test|Example|Fuzz)[A-Z_]\w*(/\S*)?")
_FAILED = {"fail", "failed", "failure", "error", "timeout"}
_NOT_RUN = {"disabled", "notrun", "suppressed", "skip", "skipped", "ignored", "pending", "todo"}
_SCRIPT = re.compile(r"(^|::)\S+\.[cm]?[jt]sx?$")


class Report(Protocol):
    """A way to read a test command's results. Its `repr` is part of the cache key."""

    shell_prefix: ClassVar[str]
    """Shell code that runs before the test command."""

    def read(self, log: str, report: bytes) -> TestResults | None:
        """The results in the command's output or in the file `$REPORT`; None if there are none."""

    def objection(self, e0: TestResults, deciding: Sequence[str]) -> str | None:
        """What in e0's results shows that the task is set up wrongly, if anything does."""


@dataclass(frozen=True)
class JUnitReport:
    """JUnit XML in `$REPORT`. A test's name is `classname::name`, or for pytest its node id."""

    # Only the xunit1 form names each test's file. One broken file must not hide the others.
    shell_prefix: ClassVar[str] = (
        'export PYTEST_ADDOPTS="--junitxml=$REPORT -o junit_family=xunit1 '
        '--continue-on-collection-errors $PYTEST_ADDOPTS"'
    )

    def read(self, log: str, report: bytes) -> TestResults | None:
        try:
            root = ElementTree.fromstring(report)
        except (ElementTree.ParseError, LookupError, ValueError):
            return None
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]  # without its namespace
        return results_of(told_apart(_cases(root)))

    def objection(self, e0: TestResults, deciding: Sequence[str]) -> str | None:
        names = e0.passed + e0.failed + e0.skipped
        # Only pytest can be relied on to report every test, and only if it collected every file.
        complete = all(".py::" in name for name in e0.passed + e0.failed)
        if complete and (missing := _unreported(e0, deciding)):
            return f"No test has the deciding name {missing[0]!r}. Names look like {names[0]!r}."
        return None


class Case(NamedTuple):
    """One test of a report. `place` is its file and suites, or None if its name is unique to it."""

    name: str
    status: str
    place: str | None = ""


def _cases(root: ElementTree.Element) -> Iterator[Case]:
    suites = [(root, "")]
    while suites:
        suite, place = suites.pop()
        for case in suite.findall("testcase"):
            if not case.get("name"):  # pytest leaves a nameless entry when it is interrupted.
                continue
            # pytest repeats a test whose teardown fails, and Go's tools one that they run again.
            is_unique = _is_pytests(case, suite) or _GO_TEST.fullmatch(case.get("name", ""))
            within = f"{case.get('file', '')} {place}".strip()
            yield Case(_name(case, suite), _status(case), None if is_unique else within)
        inner = [child for child in suite if child.tag != "testcase"]
        suites += [(child, f"{place} {child.get('name', '')}".strip()) for child in inner[::-1]]


def told_apart(cases: Iterable[Case]) -> Iterator[tuple[str, str]]:
    """Each name and status. Tests that share a name get their place, and then a count, after it."""
    cases = list(cases)
    names, places = Counter(c.name for c in cases), Counter((c.name, c.place) for c in cases)
    seen: Counter[tuple[str, str]] = Counter()
    for name, status, place in cases:
        if place is None or names[name] == 1:
            yield name, status
            continue
        seen[name, place] += 1
        count = f"#{seen[name, place]}" if places[name, place] > 1 else ""
        yield f"{name}[{f'{place} {count}'.strip()}]", status


def _status(case: ElementTree.Element) -> str:
    marks = {child.tag for child in case}
    said = {case.get(attribute, "").lower() for attribute in ("status", "result")}
    said |= {name for name in ("ignored", "disabled", "skipped") if case.get(name) == "true"}
    if case.find("skipped[@type='todo']") is not None:  # It may fail without failing the run.
        return "skipped"
    if marks & {"failure", "error"} or said & _FAILED:
        return "failed"
    return "skipped" if "skipped" in marks or said & _NOT_RUN else "passed"


def _is_pytests(case: ElementTree.Element, suite: ElementTree.Element) -> bool:
    return suite.get("name") == "pytest" or case.get("file", "").endswith(".py")


def _name(case: ElementTree.Element, suite: ElementTree.Element) -> str:
    name, group, file = case.get("name", ""), case.get("classname", ""), case.get("file", "")
    if name in _GO_PACKAGE_FAILURES:
        return group or suite.get("name", name)
    if not _is_pytests(case, suite):
        return f"{group}::{name}" if group else name
    if not group:  # A file that was skipped as a whole, or that could not be collected.
        return file or name
    module = file.removesuffix(".py").replace("/", ".")
    if not f"{group}.".startswith(f"{module}."):
        # An inherited test names the file that defines it, rather than the one that runs it.
        module = re.sub(r"(\.[A-Z]\w*)+$", "", group)
        file = module.replace(".", "/") + ".py"
    return "::".join([file, *group.removeprefix(module).split(".")[1:], name])


def results_of(statuses: Iterable[tuple[str, str]]) -> TestResults | None:
    """Gather (name, "passed" | "failed" | "skipped") pairs. A name that ever failed has failed."""
    names: Mapping[str, set[str]] = {"passed": set(), "failed": set(), "skipped": set()}
    for name, status in statuses:
        names[status].add(name)
    if not any(names.values()):
        return None
    return TestResults(
        passed=tuple(sorted(names["passed"] - names["failed"])),
        failed=tuple(sorted(names["failed"])),
        skipped=tuple(sorted(names["skipped"] - names["passed"] - names["failed"])),
    )


def selectors_of(name: str) -> set[str]:
    """The ways to name a test: in full, or by its folder, file, class or unparametrised name."""
    return {name, *(name[: cut.start()] for cut in re.finditer(r"::|/|\[", name))}


def _unreported(results: TestResults, deciding: Sequence[str]) -> list[str]:
    """The deciding names that match no test, nor a file that was skipped or not collected."""
    names = {*results.passed, *results.failed, *results.skipped}
    reported = set[str]().union(*map(selectors_of, names))
    return [
        name for name in deciding if name not in reported and name.partition("::")[0] not in names
    ]


def with_loaded_scripts(now: TestResults, e0: TestResults) -> TestResults:
    """Count a JavaScript test file that failed to load at e0 as passed, once new tests appear.

    Its runners report such a file as one failed test, named by its path, and do not say which
    tests are in it. That name would otherwise seem to have vanished, and so to fail for good.
    """
    reported = {*now.passed, *now.failed}
    if reported <= {*e0.passed, *e0.failed}:
        return now
    loaded = [name for name in e0.failed if name not in reported and _SCRIPT.search(name)]
    return dataclasses.replace(now, passed=(*now.passed, *loaded))


def decided(now: TestResults, e0: TestResults | None, deciding: Sequence[str]) -> TestResults:
    """Add the verdict of the deciding tests, unless the report came with its own."""
    if now.resolved is not None or not deciding:
        return now
    wanted = set(deciding)
    # A deciding name may be that of a case at e0, whose id has changed since.
    as_at_e0, _ = paired(now, e0 or TestResults())

    def narrowed(step: int, results: TestResults) -> ProgramVersion:
        passed, failed, skipped = (
            tuple(name for name in names if wanted & selectors_of(name))
            for names in (results.passed, results.failed, results.skipped)
        )
        return ProgramVersion(step, tests=TestResults(passed, failed, skipped))

    each_passes = wanted <= set[str]().union(*map(selectors_of, now.passed + as_at_e0.passed))
    none_fails = full_correctness(narrowed(0, as_at_e0), narrowed(E0_STEP, e0 or TestResults()))
    return dataclasses.replace(now, resolved=each_passes and bool(none_fails))
