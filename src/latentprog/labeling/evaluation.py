"""Evaluating one tree: whether it is well-formed, and what its tests say."""

import dataclasses
import re
import time
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from latentprog.labeling.reports import decided, with_loaded_scripts
from latentprog.labeling.sources import Folder
from latentprog.labeling.syntax import broken_at_e0
from latentprog.labeling.tasks import Task
from latentprog.labeling.workspace import (
    COMMAND_NOT_FOUND,
    KILLED,
    STATE,
    Outcome,
    Workspace,
    WorkspaceError,
)
from latentprog.trajectories import TestResults

REPORT = f"{STATE}/report"
OUTPUT_TAIL = 4000

_READ_REPORT = f"""
if stat -fc '%a of %b' . {STATE} | grep '^0 of [1-9]' > /dev/null; then
    echo "The sandbox's disk is full."; exit 1
fi
if [ -f {REPORT} ]; then cat {REPORT}; fi
"""
_NO_NETWORK = re.compile(
    "EAI_AGAIN|ENOTFOUND|ENETUNREACH|Could not resolve host|Temporary failure in name resolution"
    "|[Nn]etwork is unreachable"
)
_MACHINE_FAULT = re.compile(
    "No space left on device|Disk quota exceeded|Too many open files in system|Input/output error"
)


@dataclass(frozen=True)
class Evaluation:
    """What evaluating a tree found. None means unknown.

    Attributes:
        well_formed: Whether it parses, or builds.
        tests: Its test results.
        error: Why the tests' results are unknown.
        output: The end of what the test command printed.
        touches_oracle: Whether it changes the tests, their data, their runner or its settings.
    """

    well_formed: bool | None = None
    tests: TestResults | None = None
    error: str | None = None
    output: str = field(default="", repr=False)
    touches_oracle: bool | None = None


@dataclass(frozen=True)
class Observation(Evaluation):
    """What building and testing a tree showed, and what later versions need to know of e0.

    Attributes:
        seconds: How long the tests took.
        faults: The messages in its output that usually mean a fault of the machine.
        broken: For e0, what `broken_at_e0` found.
        objection: For e0, why no version of the task can be judged.
    """

    seconds: float = 0
    faults: tuple[str, ...] = ()
    broken: dict[str, bool | None] = field(default_factory=dict)
    objection: str | None = None


def observe(workspace: Workspace, e0: Observation | None) -> Observation:
    """Build and test the tree in a workspace, which is e0 itself if `e0` is None.

    Raises:
        WorkspaceError: The outcome may be the machine's doing, and not the program's.
    """
    task, built = workspace.task, None
    if task.build_command:
        build = workspace.run(task.build_command, seconds=task.limits.test_seconds)
        if build.returncode == COMMAND_NOT_FOUND:
            raise WorkspaceError(f"The build command was not found: {build.text[-500:].strip()}")
        if build.returncode:
            _refuse_machine_faults(build, _faults_in(build.text), ())
        built = None if build.limit else build.returncode == 0

    if task.hidden_files:
        workspace.write_files(task.hidden_files)
    command = f"export REPORT={REPORT}\n{task.report.shell_prefix}\n{task.test_command}"
    start = time.monotonic()
    outcome = workspace.run(command, seconds=task.limits.test_seconds, state=True)
    seconds = time.monotonic() - start
    report = workspace.script(_READ_REPORT)
    tests = task.report.read(outcome.text, report)
    said = outcome.text + report.decode(errors="replace")
    faults = _faults_in(said)
    if tests is None or tests.failed:
        # A test of e0 may be about such an error.
        _refuse_machine_faults(outcome, faults, e0.faults if e0 else faults if tests else ())
    if e0 and outcome.limit == "time" and e0.seconds > task.limits.test_seconds / 2:
        raise WorkspaceError(
            f"The tests were ended at their time limit, but e0's own take {e0.seconds:.1f} s, so "
            "a busy machine could do that. Raise `Limits(test_seconds=...)`."
        )
    output = outcome.text[-OUTPUT_TAIL:]
    if outcome.limit:
        output += f"\nThe test command was ended at its {outcome.limit} limit."
    error = None if tests else _why_no_results(outcome)
    if tests and tests.resolved is None and not tests.failed and outcome.returncode:
        error = (
            f"The test command returned {outcome.returncode}, but its report has no failed test, "
            f"so the report cannot be trusted. Its output ends: {output[-500:].strip()}"
        )
    observed = Observation(built, tests, error, output, seconds=seconds, faults=faults)
    if e0:
        return observed
    broken = {} if task.build_command else broken_at_e0(workspace, said)
    return dataclasses.replace(observed, broken=broken, objection=_objection(task, tests, said))


def _faults_in(said: str) -> tuple[str, ...]:
    return tuple(sorted(set(_MACHINE_FAULT.findall(said))))


def _refuse_machine_faults(
    outcome: Outcome, faults: tuple[str, ...], expected: tuple[str, ...]
) -> None:
    if unexpected := set(faults).difference(expected):
        raise WorkspaceError(f"The machine failed a command: {min(unexpected)}.")
    if outcome.returncode == KILLED:
        raise WorkspaceError("A command was killed from outside, as when memory runs out.")


def _objection(task: Task, e0: TestResults | None, said: str) -> str | None:
    if isinstance(task.source, Folder) and (e0 is None or e0.failed):
        missed = " ".join(re.findall(r".*(?:No (?:such|module)|[Cc]annot (?:find|import)).*", said))
        for path in task.source.left_out():
            file = PurePosixPath(path)
            if re.search(rf"\W({re.escape(file.name)}|{re.escape(file.stem)})['\"/.]", missed):
                return (
                    f"The tests miss {path}, which git ignores, and which was therefore left out. "
                    f"If an agent may see it, use Folder(path, include=[{path!r}])."
                )
    if not (e0 and e0.passed) and (offline := _NO_NETWORK.search(said)):
        return (
            f"No test passes at e0, and the test command says {offline[0]!r}, so it needs the "
            'network. For a container, add "run_args": ["--network=bridge"] to `environment`.'
        )
    return task.report.objection(e0, task.deciding_tests) if e0 else None


def _why_no_results(outcome: Outcome) -> str:
    if outcome.limit:
        return f"The test command was ended at its {outcome.limit} limit."
    return (
        f"The test command returned {outcome.returncode} and reported no test. "
        f"Its output ends: {outcome.text[-500:].strip()}"
    )


def judge(task: Task, version: Observation, e0: Observation) -> Evaluation:
    """Read what was observed of a version in the light of e0."""
    base = None if e0.error else e0.tests
    if version.tests and not version.error:
        tests = with_loaded_scripts(version.tests, base or TestResults())
        return Evaluation(tests=decided(tests, base, task.deciding_tests), output=version.output)
    if version.tests or base is None:
        return Evaluation(error=version.error, output=version.output)
    # The same command works at e0, so it is the edit that crashed, hung or broke the tests.
    failed = tuple(sorted(base.passed + base.failed))
    tests = TestResults(failed=failed, skipped=base.skipped, resolved=False)
    return Evaluation(tests=tests, output=version.output)
