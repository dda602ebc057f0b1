"""Rows of SWE-bench and SWE-bench Pro as tasks."""

import ast
import glob
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from latentprog._extras import needs_extra
from latentprog._files import PathLike, as_path
from latentprog.labeling.graders import ProOutput, SwebenchLog
from latentprog.labeling.sources import Image
from latentprog.labeling.tasks import Limits, Task

Row = Mapping[str, Any]

_COLUMNS = (
    "instance_id repo version problem_statement test_patch FAIL_TO_PASS PASS_TO_PASS "
    "image eval_script log_parser eval_type"
)
_PRO_COLUMNS = (
    "instance_id problem_statement test_patch fail_to_pass pass_to_pass base_commit "
    "dockerhub_tag before_repo_set_cmd selected_test_files_to_run"
)
_PRO_IMAGES = "jefzda/sweap-images"
_PRO_LIMITS = Limits(test_seconds=3600, memory_bytes=30 * 2**30)  # Those of its own harness.


def swebench_tasks(rows: Iterable[Row]) -> list[Task]:
    """Tasks from rows of SWE-bench/SWE-bench_Verified, or of a data set with the same columns."""
    with needs_extra("swebench"):
        from swebench.harness.utils import make_test_spec

    tasks = []
    for row in rows:
        _check_columns(row, _COLUMNS, "SWE-bench/SWE-bench_Verified")
        spec = make_test_spec(dict(row))
        report = SwebenchLog(
            spec.log_parser,
            spec.eval_type,
            spec.instance_id,
            fail_to_pass=_names(row, "FAIL_TO_PASS"),
            pass_to_pass=_names(row, "PASS_TO_PASS"),
        )
        task = Task(
            spec.instance_id,
            Image(spec.image),
            prompt=row["problem_statement"],
            test_command=spec.eval_script,
            test_files=_patched_files(row["test_patch"]),
            report=report,
            env={"BASH_ENV": "/root/.bashrc"},  # It activates the project's conda environment.
        )
        tasks.append(task)
    return tasks


def swebench_pro_tasks(rows: Iterable[Row], run_scripts: PathLike) -> list[Task]:
    """Tasks from rows of ScaleAI/SWE-bench_Pro.

    Args:
        rows: The data set, or some of its rows.
        run_scripts: The folder of that name in a clone of scaleapi/SWE-bench_Pro-os.
    """
    return [_pro_task(row, as_path(run_scripts)) for row in rows]


def _pro_task(row: Row, run_scripts: Path) -> Task:
    _check_columns(row, _PRO_COLUMNS, "ScaleAI/SWE-bench_Pro")
    runner, parser = (
        shlex.quote((run_scripts / row["instance_id"] / name).read_text(encoding="utf-8"))
        for name in ("run_script.sh", "parser.py")
    )
    selected = shlex.quote(",".join(_names(row, "selected_test_files_to_run")))
    # The earlier lines reset the tree; the last one checks out the deciding tests.
    add_tests = row["before_repo_set_cmd"].strip().rpartition("\n")[2]
    test_command = f"""
        printf %s {runner} > $REPORT.sh
        printf %s {parser} > $REPORT.py
        {{ {add_tests}
        }} || exit
        bash $REPORT.sh {selected} > $REPORT.out 2> $REPORT.err
        tail -n 30 $REPORT.out $REPORT.err
        python $REPORT.py $REPORT.out $REPORT.err $REPORT
    """
    commit = shlex.quote(row["base_commit"])
    extras = {"Requirements": row.get("requirements"), "Interface": row.get("interface")}
    sections = [f"{title}:\n{text}" for title, text in extras.items() if isinstance(text, str)]
    return Task(
        row["instance_id"],
        Image(
            f"{_PRO_IMAGES}:{row['dockerhub_tag']}",
            setup=f"git reset --hard {commit} && git checkout {commit}",
        ),
        prompt="\n\n".join([row["problem_statement"], *sections]),
        test_command=test_command,
        test_files=_patched_files(row["test_patch"]),
        report=ProOutput(
            fail_to_pass=_names(row, "fail_to_pass"), pass_to_pass=_names(row, "pass_to_pass")
        ),
        workdir="/app",
        # NodeBB's scripts run `npm install`, which needs no network for what the image holds.
        env={"npm_config_prefer_offline": "true", "npm_config_audit": "false"},
        limits=_PRO_LIMITS,
    )


def _check_columns(row: Row, columns: str, data_set: str) -> None:
    if not isinstance(row, Mapping):
        raise TypeError(
            f"A row must be a mapping, not {row!r:.40}. Pass one split of {data_set}, or "
            "`frame.to_dict('records')`."
        )
    if missing := [column for column in columns.split() if column not in row]:
        raise ValueError(
            f"Row {row.get('instance_id')!r} lacks the columns {missing}. Load it from {data_set}."
        )


def _names(row: Row, column: str) -> tuple[str, ...]:
    """A list column, which may be stored as the text of a JSON or a Python list."""
    value = row[column]
    if not isinstance(value, str):
        return tuple(value)
    try:
        return tuple(json.loads(value))
    except ValueError:
        try:
            return tuple(ast.literal_eval(value))
        except (ValueError, SyntaxError) as error:
            raise ValueError(f"{column} of row {row['instance_id']!r} is not a list.") from error


def _patched_files(patch: str) -> list[str]:
    """Patterns for exactly the files in a diff."""
    pairs = re.findall(r"^diff --git a/(.+) b/(.+)$", patch, re.MULTILINE)
    return sorted({f"/{glob.escape(path)}" for pair in pairs for path in pair})
