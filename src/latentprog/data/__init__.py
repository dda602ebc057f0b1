"""Data that ships with the library: small repair tasks, and a real model's runs on them."""

import tomllib
from pathlib import Path
from typing import Any

from latentprog.labeling import Files, Limits, Task
from latentprog.trajectories import TrajectoryDataset

__all__ = ["demo_runs", "repair_tasks"]

_HERE = Path(__file__).parent


def demo_runs() -> TrajectoryDataset:
    """Labelled runs of SmolLM2-135M-Instruct on `repair_tasks()`, with the ids that it sampled.

    Loading them needs no extra and executes nothing. `examples/make_demo_runs.py` made them.
    """
    return TrajectoryDataset.load(_HERE / "demo_runs.jsonl.gz", progress=False)


def repair_tasks(*, fixed: bool = False) -> list[Task]:
    """Model-written tasks, each a faulty function in `solution.py` with four tests.

    Args:
        fixed: Put a reference fix, which passes every test, in place of each faulty function.
    """
    entries = tomllib.loads((_HERE / "repair_tasks.toml").read_text(encoding="utf-8"))
    runner = (_HERE / "repair_test_runner.py").read_text(encoding="utf-8")
    return [_task(name, entry, runner, fixed) for name, entry in entries.items()]


def _task(name: str, entry: dict[str, Any], runner: str, fixed: bool) -> Task:
    body = entry["fix" if fixed else "fault"]
    files = {
        "solution.py": f"def {name}({entry['parameters']}):\n    {body}\n",
        "tests/cases.txt": "".join(f"{case}\n" for case in entry["tests"]),
        "tests/run.py": runner,
    }
    return Task(
        name,
        Files(files),
        prompt=f"This is wrong. Write a short function that {entry['goal']}.",
        test_command="python -IS tests/run.py",
        limits=Limits(command_seconds=120, test_seconds=120),
    )
