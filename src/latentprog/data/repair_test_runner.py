"""The test command of the repair tasks, copied into each. Run it only inside a sandbox.

It checks each line of `tests/cases.txt` against `solution.py`, prints one short sentence and
writes JUnit XML to `$REPORT`. Unlike pytest, it starts in milliseconds.
"""

import io
import os
import resource
import signal
import sys

# Processor time rather than wall time, so that a busy machine cannot fail a test.
SECONDS_A_TEST = 0.1
SECONDS_IN_ALL = 5
MEMORY_BYTES = 2**29


def read(path: str) -> str:
    with open(path, encoding="utf-8") as file:  # noqa: PTH123  (pathlib is slow to import)
        return file.read()


def time_out(*signal_details: object) -> None:
    raise TimeoutError


def fault_in(source: str, case: str) -> str | None:
    """What is wrong with the solution in one case, if anything."""
    names: dict[str, object] = {"__name__": "solution"}
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_A_TEST, SECONDS_A_TEST)
        exec(source, names)
        return None if eval(case, names) else f"Failed: {case}."
    except BaseException as error:
        return f"Failed: {type(error).__name__}."
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> int:
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_IN_ALL, SECONDS_IN_ALL))
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, time_out)
    sys.stdout = sys.stderr = io.StringIO()
    source = read("solution.py")
    faults = [fault_in(source, case) for case in read("tests/cases.txt").splitlines()]
    cases = "".join(
        f'<testcase name="test_{number}">{"<failure/>" if fault else ""}</testcase>'
        for number, fault in enumerate(faults, 1)
    )
    with open(os.environ.get("REPORT", os.devnull), "w") as report:  # noqa: PTH123
        report.write(f"<testsuite>{cases}</testsuite>")
    print(next(filter(None, faults), "All tests pass."), file=sys.__stdout__)
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
