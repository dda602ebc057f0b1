import dataclasses
import json

import pytest

from latentprog.labeling import (
    Folder,
    Image,
    Labeler,
    ProOutput,
    SwebenchLog,
    label_runs,
    swebench_pro_tasks,
    swebench_tasks,
)
from latentprog.trajectories import ProgramVersion
from latentprog.trajectories.properties import partial_correctness, regression
from tests.components import BUSYBOX, DEBIAN, PODMAN
from tests.labeling.toy import (
    FILES,
    FIX,
    THREE,
    TWO,
    git,
    label_strings,
    patch_of,
    run_of,
    toy_task,
    write_tree,
)

PROGRAM = {"calc.py": FILES["calc.py"]}
QUIET_PYTEST = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -rA"
EDITS = {
    "mkdir tests; echo 'def test_three(): pass' > tests/test_calc.py": "1000",
    FIX: "1110",
    "echo '(' >> calc.py": "0001",
}


def published(folder, parser="parse_log_pytest_v2"):
    """A real report, and our reading of the log that it was made from."""
    report = json.loads((folder / "report.json").read_text())
    f2p, p2p = (report["tests_status"][key] for key in ("FAIL_TO_PASS", "PASS_TO_PASS"))
    grader = SwebenchLog(
        parser,
        fail_to_pass=f2p["success"] + f2p["failure"],
        pass_to_pass=p2p["success"] + p2p["failure"],
    )
    tests = grader.read((folder / "test_output.txt").read_text(), b"")
    return report["resolved"], f2p, p2p, grader, tests


@pytest.mark.parametrize("number", [53652, 53856])
def test_grading_equals_the_published_reports(shared, number):
    folder = shared / f"eval-logs/swe-smith/pandas-dev__pandas.95280573.pr_{number}"
    resolved, f2p, p2p, _, tests = published(folder)
    assert tests.resolved is resolved
    assert {*tests.passed, *tests.skipped} == {*f2p["success"], *p2p["success"]}
    assert set(tests.failed) == {*f2p["failure"], *p2p["failure"]}


@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("pandas-dev__pandas.95280573.pr_53856", "parse_log_pytest"),
        ("pydantic__pydantic.acb0f10f.pr_8316", "parse_log_pytest_v2"),
    ],
)
def test_the_wrong_parser_is_not_taken_for_failed_tests(shared, name, parser):
    *_, grader, tests = published(shared / "eval-logs/swe-smith" / name, parser)
    assert tests is None or "log parser" in grader.objection(tests, ())


def test_a_real_pair_of_versions(shared):
    folder = shared / "eval-logs/swe-smith/validation-pair"
    clean, buggy = (
        ProgramVersion(0, tests=SwebenchLog("parse_log_pytest_v2").read(path.read_text(), b""))
        for path in (folder / "test_output_pre_gold.txt", folder / "test_output.txt")
    )
    lists = json.loads((folder / "report.json").read_text())
    assert set(buggy.tests.failed) == set(lists["FAIL_TO_PASS"])
    assert (regression(buggy, clean), partial_correctness(buggy, clean)) == (True, False)
    assert (regression(clean, buggy), partial_correctness(clean, buggy)) == (False, True)


def test_pros_real_output(shared):
    folder = shared / "eval-logs/swe-bench-pro/teleport-1a77b79"
    lines = (folder / "instance_info.txt").read_text().splitlines()
    info = dict(line.split(": ", 1) for line in lines)
    output = (folder / "output.json").read_bytes()
    grader = ProOutput(fail_to_pass=json.loads(info["FAIL_TO_PASS"]))
    assert len(ProOutput().read("", output).passed) == 49
    assert grader.read("", output).resolved is True
    assert grader.read("", output.replace(b"PASSED", b"SKIPPED", 2)).resolved is False
    assert len(grader.read("", b'{"tests": []}').failed) == 3
    assert grader.read("", output[:100]) is None


def verified_row(**columns):
    test_patch = patch_of(
        toy_task(PROGRAM), f"mkdir tests; printf %s '{FILES['tests/test_calc.py']}' > {TWO[:18]}"
    )
    script = (
        f"#!/bin/bash\nset -uxo pipefail\ncd /testbed\ngit apply - <<'EOF'\n{test_patch}\nEOF\n"
        f": '>>>>> Start Test Output'\n{QUIET_PYTEST}\n: '>>>>> End Test Output'\n"
    )
    return {
        "instance_id": "toy__toy-1",
        "repo": "toy/toy",
        "version": "1",
        "problem_statement": "double is wrong",
        "test_patch": test_patch,
        "FAIL_TO_PASS": json.dumps([THREE]),
        "PASS_TO_PASS": [TWO],
        "image": "swebench/sweb.eval.x86_64.toy_1776_toy-1:latest",
        "eval_script": script,
        "log_parser": "parse_log_pytest",
        "eval_type": "pass_and_fail",
    } | columns


def test_a_verified_row_from_start_to_end(tmp_path):
    row = verified_row()
    (task,) = swebench_tasks([row])
    assert (task.source, task.prompt) == (Image(row["image"]), "double is wrong")
    task = dataclasses.replace(task, source=Folder(write_tree(tmp_path, PROGRAM)))
    labelled = label_runs([run_of(task, list(EDITS))], [task], progress=False)
    assert label_strings(labelled[0]) == list(EDITS.values())


def test_a_task_whose_passing_tests_fail_here_has_no_labels(tmp_path):
    (task,) = swebench_tasks([verified_row(PASS_TO_PASS=[TWO, "needs::network"])])
    task = dataclasses.replace(task, source=Folder(write_tree(tmp_path, PROGRAM)))
    with Labeler() as labeler:
        evaluation = labeler.evaluate(task, patch_of(task, FIX))
    assert evaluation.tests is None
    assert "1 of 2 pass-to-pass tests fail at e0" in evaluation.error


@pytest.mark.parametrize("base", [DEBIAN, BUSYBOX])
def test_a_pro_row_from_start_to_end(base, image_of, tmp_path):
    app = write_tree(tmp_path / "image/app", PROGRAM)
    git(app, "init")
    for files in ({}, FILES):
        git(write_tree(app, files), "add", ".")
        git(app, "commit", "-m", "next")
    first, later = git(app, "rev-parse", "HEAD~", "HEAD").split()
    parser = """import json, sys
lines = [line.split() for line in open(sys.argv[1]) if line.startswith(("PASSED", "FAILED"))]
json.dump({"tests": [{"name": l[1], "status": l[0]} for l in lines]}, open(sys.argv[3], "w"))
"""
    # As in the images of Go tasks, the test tool is found only through the image's own PATH.
    write_tree(app.parent, {"opt/go/bin/go": f"#!/bin/sh\n{QUIET_PYTEST}"})
    (app.parent / "opt/go/bin/go").chmod(0o755)
    image = image_of(app.parent, base=base, env={"PATH": "/opt/go/bin:/usr/bin"})
    runner = "test \"$1\" = 'tests,a $b' && go"
    write_tree(tmp_path / "scripts/instance_toy", {"run_script.sh": runner, "parser.py": parser})
    row = {
        "instance_id": "instance_toy",
        "problem_statement": "double is wrong",
        "requirements": "It doubles.",
        "interface": None,
        "test_patch": git(app, "diff", first, later),
        "fail_to_pass": repr([THREE]),
        "pass_to_pass": json.dumps([TWO]),
        "base_commit": first,
        "dockerhub_tag": "toy.toy-1",
        "before_repo_set_cmd": f"git reset --hard {first}\ngit checkout {later} -- tests\n",
        "selected_test_files_to_run": "['tests', 'a $b']",
    }
    (task,) = swebench_pro_tasks([row], tmp_path / "scripts")
    assert task.source.name == "jefzda/sweap-images:toy.toy-1"
    assert task.prompt == "double is wrong\n\nRequirements:\nIt doubles."
    task = dataclasses.replace(task, source=Image(image, task.source.setup))
    run = run_of(task, list(EDITS), environment=PODMAN)
    labelled = label_runs([run], [task], environment=PODMAN, progress=False)
    assert label_strings(labelled[0]) == list(EDITS.values())

    # A script that needs the network ends before any test, whatever the patch.
    offline = "set -e; python -c 'import socket; socket.gethostbyname(\"a.invalid\")'; go"
    write_tree(tmp_path / "scripts/instance_toy", {"run_script.sh": offline})
    (unaided,) = swebench_pro_tasks([row | {"pass_to_pass": "[]"}], tmp_path / "scripts")
    with Labeler(environment=PODMAN) as labeler:
        fixed = labeler.evaluate(
            dataclasses.replace(unaided, source=task.source), run.versions[2].patch
        )
    assert (fixed.tests, "--network=bridge" in fixed.error) == (None, True)


def test_rows_that_cannot_become_tasks_are_named():
    with pytest.raises(ValueError, match=r"'x' lacks .*eval_script.*SWE-bench/SWE-bench_Verified"):
        swebench_tasks([{"instance_id": "x"}])
    with pytest.raises(TypeError, match="one split"):
        swebench_tasks({"test": []})
    with pytest.raises(ValueError, match="no parser 'pytest'"):
        SwebenchLog("pytest")
