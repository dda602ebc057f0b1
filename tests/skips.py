"""A pytest plug-in: with `--allow-skip REASON`, a skip for any other reason fails the run."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--allow-skip", action="append", metavar="REASON", help=__doc__)


def pytest_sessionfinish(session):
    allowed = session.config.getoption("allow_skip")
    if allowed is None or hasattr(session.config, "workerinput"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in allowed:
            reporter.write_line(f"\nUnexpected skip of {report.nodeid}: {reason}", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
