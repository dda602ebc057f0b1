"""Test results as SWE-bench and SWE-bench Pro read them."""

import json
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from latentprog._extras import needs_extra
from latentprog.labeling.reports import Case, results_of, told_apart
from latentprog.trajectories import TestResults

_OUTCOMES = {"PASSED": "passed", "XFAIL": "passed", "SKIPPED": "skipped"}
_FAILURE_WORDS = ("FAIL", "ERROR", "not ok", "✕", "✗", "✖")


@dataclass(frozen=True, kw_only=True)
class _GradedReport:
    """A report with a benchmark's two lists of tests.

    Given those, only they count: log parsers also find names that are no tests, and that would
    seem to vanish in the next version.
    """

    shell_prefix: ClassVar[str] = ""

    fail_to_pass: Sequence[str] = ()
    pass_to_pass: Sequence[str] = ()

    def objection(self, e0: TestResults, deciding: Sequence[str]) -> str | None:
        broken = sorted(set(self.pass_to_pass).intersection(e0.failed))
        if not broken:
            return None
        return (
            f"{len(broken)} of {len(self.pass_to_pass)} pass-to-pass tests fail at e0, such as "
            f"{broken[0]!r}, so no version could pass here. Check the image and the log parser, "
            "and whether the tests need the network."
        )

    def _graded(self, passed: Collection[str], skipped: Collection[str] = ()) -> TestResults:
        graded = {*self.fail_to_pass, *self.pass_to_pass}
        failed = graded.difference(passed, skipped)
        lists = (graded.difference(failed, skipped), failed, graded.intersection(skipped))
        passing, failing, skipping = (tuple(sorted(names)) for names in lists)
        return TestResults(passing, failing, skipping, resolved=not failed)


@dataclass(frozen=True)
class SwebenchLog(_GradedReport):
    """The test command's output, read and graded by the `swebench` package.

    Attributes:
        parser: A key of `swebench.PARSER_REGISTRY`, such as "parse_log_pytest".
        eval_type: A row's column of that name.
        instance_id: A few parsers treat some instances apart.
    """

    parser: str
    eval_type: str = "pass_and_fail"
    instance_id: str = ""

    def __post_init__(self) -> None:
        with needs_extra("swebench"):
            from swebench import PARSER_REGISTRY
        if self.parser not in PARSER_REGISTRY:
            raise ValueError(f"swebench has no parser {self.parser!r}: {sorted(PARSER_REGISTRY)}.")

    def read(self, log: str, report: bytes) -> TestResults | None:
        from swebench import PARSER_REGISTRY
        from swebench.harness import constants, grading
        from swebench.types import TestSpec

        if constants.START_TEST_OUTPUT not in log:  # A plain test command prints no markers.
            log = f"{constants.START_TEST_OUTPUT}\n{log}\n{constants.END_TEST_OUTPUT}"
        f2p, p2p = list(self.fail_to_pass), list(self.pass_to_pass)
        spec = TestSpec(self.instance_id, "", [], "", "", f2p, p2p, self.parser, self.eval_type)
        with tempfile.NamedTemporaryFile("w", errors="replace") as file:
            print(log, file=file, flush=True)
            statuses, found = grading.get_logs_eval(spec, file.name)
        if not found:
            return None
        # The parsers let a test's last line win, and a program can print one after the runner's.
        parse = PARSER_REGISTRY[self.parser]
        for line in set(log.splitlines()):
            if any(word in line for word in _FAILURE_WORDS):
                with suppress(IndexError, KeyError, ValueError):  # It needs the lines around it.
                    alone = parse(line, spec).items()
                    statuses |= {
                        n: s for n, s in alone if n in statuses and s in ("FAILED", "ERROR")
                    }
        if not f2p and not p2p:
            return results_of((name, _OUTCOMES.get(s, "failed")) for name, s in statuses.items())
        lists = {constants.FAIL_TO_PASS: f2p, constants.PASS_TO_PASS: p2p}
        kind = constants.EvalType(self.eval_type)
        verdicts = grading.get_eval_tests_report(statuses, lists, eval_type=kind)
        passed = {name for key in lists for name in verdicts[key]["success"]}
        return self._graded(passed, {name for name in passed if statuses.get(name) == "SKIPPED"})


@dataclass(frozen=True)
class ProOutput(_GradedReport):
    """SWE-bench Pro's `output.json` in `$REPORT`: `{"tests": [{"name": ..., "status": ...}]}`."""

    def read(self, log: str, report: bytes) -> TestResults | None:
        try:
            statuses = [(str(t["name"]), str(t["status"])) for t in json.loads(report)["tests"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        if not self.fail_to_pass and not self.pass_to_pass:
            cases = (Case(name, _OUTCOMES.get(status, "failed")) for name, status in statuses)
            return results_of(told_apart(cases))
        # An empty list is a result too: Go reports no test of a package that does not compile.
        return self._graded({name for name, status in statuses if status == "PASSED"})
