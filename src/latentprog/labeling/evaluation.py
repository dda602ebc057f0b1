"""Evaluating one tree: whether it is well-formed, and what its tests say."""

import dataclasses
from dataclasses import dataclass, field

from latentprog.labeling.patches import Change, undo
from latentprog.labeling.reports import decided, with_loaded_scripts
from latentprog.labeling.syntax import well_formed
from latentprog.labeling.tasks import Task
from latentprog.labeling.workspace import STATE, Outcome, Workspace, WorkspaceError
from latentprog.trajectories import TestResults

REPORT = f"{STATE}/report"
OUTPUT_TAIL = 4000
COMMAND_NOT_FOUND = 127


@dataclass(frozen=True)
class Evaluation:
    """What evaluating a tree found. None means unknown.

    Attributes:
        well_formed: Whether it parses, or builds.
        tests: Its test results.
        error: Why the tests' results are unknown.
        output: The end of what the test command printed.
    """

    well_formed: bool | None = None
    tests: TestResults | None = None
    error: str | None = None
    output: str = field(default="", repr=False)


def observe(workspace: Workspace, changes: list[Change]) -> Evaluation:
    """Evaluate the tree in a workspace, to which `changes` have just been applied."""
    task = workspace.task
    if task.build_command:
        build = workspace.run(task.build_command, seconds=task.limits.test_seconds)
        if build.returncode == COMMAND_NOT_FOUND:
            raise WorkspaceError(f"The build command was not found: {build.text[-500:].strip()}")
        formed = None if build.limit else build.returncode == 0
    else:
        formed = well_formed(changes)

    undo(workspace, [change for change in changes if task.is_test_file(change.path)])
    if task.hidden_files:
        workspace.write_files(task.hidden_files)
    command = f"export REPORT={REPORT}\n{task.report.shell_prefix}\n{task.test_command}"
    outcome = workspace.run(command, seconds=task.limits.test_seconds, state=True)
    report = workspace.script(f"if [ -f {REPORT} ]; then cat {REPORT}; fi")
    tests = task.report.read(outcome.text, report)
    output = outcome.text[-OUTPUT_TAIL:]
    if outcome.limit:
        output += f"\nThe test command was ended at its {outcome.limit} limit."
    return Evaluation(formed, tests, None if tests else _why_no_results(outcome), output)


def _why_no_results(outcome: Outcome) -> str:
    if outcome.limit:
        return f"The test command was ended at its {outcome.limit} limit."
    return (
        f"The test command returned {outcome.returncode} and reported no test. "
        f"Its output ends: {outcome.text[-500:].strip()}"
    )


def judge(task: Task, version: Evaluation, e0: Evaluation) -> Evaluation:
    """Read what was observed of a version in the light of e0."""
    if version.tests:
        tests = with_loaded_scripts(version.tests, e0.tests or TestResults())
        return dataclasses.replace(version, tests=decided(tests, e0.tests, task.deciding_tests))
    if e0.tests is None:
        return version
    # The same command works at e0, so it is the edit that crashed, hung or broke the tests.
    failed = tuple(sorted(e0.tests.passed + e0.tests.failed))
    tests = TestResults(failed=failed, skipped=e0.tests.skipped, resolved=False)
    return Evaluation(version.well_formed, tests, output=version.output)
