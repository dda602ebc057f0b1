"""Compile programs in batches and run them on their tasks' cases, in a sandbox."""

import json
import re
import shlex
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from latentprog import labeling
from latentprog.cluster.jobs import map_jobs
from latentprog.equivalence.corpus.harnesses import HARNESSES, MARK, includes_of
from latentprog.equivalence.corpus.programs import CorpusTask, Program, ProgramKey
from latentprog.equivalence.corpus.task_files import call_expression

BUILD_SECONDS = 600
RUN_SECONDS = 30
MESSAGE_CHARACTERS = 1500
_TOOLS = {"javascript": "node", "cpp": "g++", "rust": "rustc"}


@dataclass(frozen=True)
class Failure:
    """A program that failed, the call that it failed on (None if it did not compile), and why."""

    program: ProgramKey
    call: str | None
    message: str

    def __str__(self) -> str:
        return f"{self.program}: {self.call or 'does not compile'}: {self.message}"


@dataclass(frozen=True)
class _Unit:
    """A program with its calls, and the JSON that each should give."""

    program: Program
    calls: list[str]
    expected: list[str]


def check_programs(
    programs: Sequence[Program], tasks: Mapping[str, CorpusTask], *, workers: int, progress: bool
) -> list[Failure]:
    """The first failure of each program that has one."""
    batches: dict[str, list[_Unit]] = defaultdict(list)
    for program in programs:
        task = tasks[program.task]
        calls = [call_expression(args, task.parameters, program.language) for args, _ in task.cases]
        # Only C++ programs with the same headers share a compile, so that none can borrow one.
        name = " ".join([program.language, *includes_of(program.source).split()])
        batches[name].append(_Unit(program, calls, [json.dumps(value) for _, value in task.cases]))
    toolchains = [path for name in {p.language for p in programs} for path in _toolchain(name)]
    empty = labeling.Task("corpus", labeling.Files({"README": ""}), toolchains=tuple(toolchains))

    def check(units: list[_Unit]) -> list[Failure]:
        with labeling.open_workspace(empty) as workspace:
            return list(_check(workspace, units))

    found = map_jobs(check, batches, description="Checking", workers=workers, progress=progress)
    return [failure for failures in found.values() for failure in failures]


def _toolchain(language: str) -> list[str]:
    """The folder that the sandbox must see for a language's tool, unless the system has it."""
    if (tool := _TOOLS.get(language)) is None:
        return []
    if (found := shutil.which(tool)) is None:
        raise FileNotFoundError(f"Checking {language} programs needs {tool} on the PATH.")
    root = str(Path(found).resolve().parents[1])
    if tool == "rustc":  # usually rustup's proxy, which knows where the real one is
        root = subprocess.check_output([found, "--print", "sysroot"], text=True).strip()
    return [] if Path(root).is_relative_to("/usr") else [root]


def _check(workspace: "labeling.Workspace", units: list[_Unit]) -> Iterator[Failure]:
    harness = HARNESSES[units[0].program.language]
    workspace.write_files(_files(units))
    build = workspace.run(shlex.join(harness.build), seconds=BUILD_SECONDS)
    if not build.returncode:
        yield from _run(workspace, units)
    elif len(units) == 1:
        yield Failure(units[0].program.key, None, build.text[:MESSAGE_CHARACTERS].strip())
    else:
        # Compile each suspect alone, so that every message is about one program.
        named = {int(number) for number in re.findall(r"program_(\d+)", build.text)}
        suspects = named or set(range(len(units)))
        others = [unit for number, unit in enumerate(units) if number not in suspects]
        for batch in filter(None, [*([units[number]] for number in sorted(suspects)), others]):
            yield from _check(workspace, batch)


def _run(workspace: "labeling.Workspace", units: list[_Unit]) -> Iterator[Failure]:
    """Run the batch, starting again after each program that crashes or hangs."""
    command = shlex.join(HARNESSES[units[0].program.language].run)
    first = 0
    while first < len(units):
        outcome = workspace.run(f"{command} {first}", seconds=RUN_SECONDS)
        results = iter(re.findall(f"^{MARK}(.*)$", outcome.text, flags=re.MULTILINE))
        started = first
        for unit in units[started:]:
            first += 1
            got = [result for _, result in zip(unit.calls, results, strict=False)]
            if len(got) == len(unit.calls):
                yield from _first_wrong_result(unit, got)
                continue
            if outcome.limit and first - 1 > started:
                first -= 1  # earlier programs used up some of the limit: give this one all of it
                break
            ending = f"the {outcome.limit} limit" if outcome.limit else f"{outcome.returncode}"
            output = re.sub(f"\n{MARK}.*\n", "", outcome.text)[-MESSAGE_CHARACTERS:]
            yield Failure(unit.program.key, unit.calls[len(got)], f"ended with {ending}. {output}")
            break


def _first_wrong_result(unit: _Unit, results: list[str]) -> Iterator[Failure]:
    for call, expected, result in zip(unit.calls, unit.expected, results, strict=True):
        try:
            # Compared as JSON text, in which 1, 1.0 and true all differ.
            is_right = json.dumps(json.loads(result)) == expected
        except ValueError:
            is_right = False
        if not is_right:
            yield Failure(unit.program.key, call, f"expected {expected}, got {result}")
            return


def _files(units: list[_Unit]) -> dict[str, str]:
    harness = HARNESSES[units[0].program.language]

    def fill(template: str, **fields: object) -> str:
        return Template(template).substitute(fields, mark=MARK)

    files = {
        f"program_{number}.{harness.suffix}": fill(
            harness.program,
            source=unit.program.source,
            cases="\n".join(fill(harness.case, call=call) for call in unit.calls),
        )
        for number, unit in enumerate(units)
    }
    files[f"main.{harness.suffix}"] = fill(
        harness.main,
        includes=includes_of(units[0].program.source),
        declarations="\n".join(fill(harness.declare, n=n) for n in range(len(units))),
        invocations="\n".join(fill(harness.invoke, n=n) for n in range(len(units))),
    )
    return files
