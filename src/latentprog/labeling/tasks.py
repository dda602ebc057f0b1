"""What an agent is asked to do, and how its programs are judged."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from latentprog._arguments import as_tuple, check_number, check_type
from latentprog._files import PathLike
from latentprog.labeling.reports import JUnitReport, Report
from latentprog.labeling.sources import Source, check_relative, matches
from latentprog.trajectories import Trajectory

USUAL_TEST_FILES = (
    "tests",
    "/test",  # Only at the top: django/test is a library.
    "__tests__",
    "__snapshots__",
    "__mocks__",
    "testdata",
    "test_data",
    "conftest.py",
    "test_*.py",
    "*_test.py",
    "*_test.go",
    "*_test.cc",
    "*_test.cpp",
    "*.test.*",
    "*.spec.*",
)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one command may use before it is ended.

    Attributes:
        command_seconds: For a command of the agent.
        test_seconds: For the test command, and for the build command.
        memory_bytes: For all of a command's processes together.
        output_bytes: Standard output and error together.
        file_bytes: The size of any one file that it writes.
        processes: How many run at once.
    """

    command_seconds: float = 60
    test_seconds: float = 1800
    memory_bytes: int = 8 * 2**30
    output_bytes: int = 32 * 2**20
    file_bytes: int = 2 * 2**30
    processes: int = 1024

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(f"Limits.{name}", value)
            if not 0 < value < float("inf"):
                raise ValueError(f"Limits.{name} must be positive and finite, not {value!r}.")


@dataclass(frozen=True, repr=False)
class Task:
    """A program to work on, and the tests that decide whether the work is done.

    Attributes:
        id: The `task_id` of its runs.
        source: A `Repository` at a commit, a `Folder`, `Files` or a container `Image`.
        prompt: What the agent is told. Labelling does not need it.
        test_command: Runs the tests in `workdir`, and writes their report to the file `$REPORT`.
            pytest does that without being asked.
        deciding_tests: The tests that must pass, by full name, file, folder or class. With none,
            every test must pass.
        test_files: Patterns for the paths that are put back as they were at e0 before the tests
            run. A pattern without a slash matches a name at any depth. By default they are worked
            out from the tests that run at e0. The runner and its settings are always protected.
        hidden_files: Text by path, written just before the tests run. The agent never sees it.
        build_command: If given, a version is well-formed when this command succeeds. Otherwise
            the files that changed are parsed.
        report: How the tests' results are read.
        workdir: Where the tree lies inside the sandbox.
        env: Environment variables for every command.
        toolchains: Host folders that bubblewrap shows read-only, with their `bin` on the PATH.
        limits: What a command may use.
    """

    id: str
    source: Source
    _: KW_ONLY
    prompt: str = ""
    test_command: str = "python -m pytest"
    deciding_tests: Sequence[str] = ()
    test_files: Sequence[str] = USUAL_TEST_FILES
    hidden_files: Mapping[str, str] = field(default_factory=dict)
    build_command: str | None = None
    report: Report = field(default_factory=JUnitReport)
    workdir: str = "/testbed"
    env: Mapping[str, str] = field(default_factory=dict)
    toolchains: Sequence[PathLike] = ()
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise ValueError(f"A task's id must be a non-empty string, not {self.id!r}.")
        if not isinstance(self.source, Source):
            raise TypeError(
                f"The source of task {self.id!r} must be Repository(path, commit), Folder(path), "
                f"Files({{name: text}}) or Image(name), not {type(self.source).__name__}."
            )
        for name, text in (("prompt", self.prompt), ("test_command", self.test_command)):
            check_type(f"{name} of task {self.id!r}", text, str, "one string")
        for name, text in self.env.items():
            check_type(f"env[{name!r}] of task {self.id!r}", text, str, "a string")
        for name in ("deciding_tests", "test_files", "toolchains"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} of task {self.id!r} must be a list, not one string.")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        deciding = tuple(name.removeprefix("./").rstrip("/") for name in self.deciding_tests)
        object.__setattr__(self, "deciding_tests", deciding)
        for name in self.hidden_files:
            check_relative(name)
        if not self.workdir.startswith("/") or not self.workdir.strip("/"):
            raise ValueError(f"workdir must be a path such as '/testbed', not {self.workdir!r}.")

    def is_test_file(self, path: str) -> bool:
        """Whether `test_files` or `deciding_tests` names this path."""
        deciding = (name.partition("::")[0] for name in self.deciding_tests)
        return path in deciding or matches(path, self.test_files)

    def __repr__(self) -> str:
        return f"Task({self.id!r}, {self.source!r})"


def as_tasks(tasks: Iterable[Task]) -> tuple[Task, ...]:
    return as_tuple("tasks", tasks, Task, "a list of Task objects")


def tasks_of(runs: Iterable[Trajectory], tasks: Iterable[Task]) -> dict[str, Task]:
    """The task of each run, by the run's id."""
    by_id: dict[str | None, Task] = {}
    for task in as_tasks(tasks):
        if by_id.setdefault(task.id, task) != task:
            raise ValueError(f"Two different tasks have the id {task.id!r}.")
    found = {}
    for run in runs:
        if run.task_id not in by_id:
            raise ValueError(
                f"Run {run.id!r} has task_id={run.task_id!r}, but the tasks are "
                f"{list(by_id)[:5]}. Add its task, or leave it out with `runs.filter(...)`."
            )
        found[run.id] = by_id[run.task_id]
    return found
