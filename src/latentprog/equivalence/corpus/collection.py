"""A corpus of programs that solve the same tasks with several algorithms, in several languages."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from latentprog._arguments import as_tuple
from latentprog._files import PathLike, as_path
from latentprog._progress import delayed_bar
from latentprog.equivalence.corpus.anonymizing import anonymize_with_call, parse_strictly
from latentprog.equivalence.corpus.languages import find_language
from latentprog.equivalence.corpus.programs import CorpusTask, Program
from latentprog.equivalence.corpus.task_files import read_task_files
from latentprog.equivalence.corpus.validation import Finding, find_leaks

if TYPE_CHECKING:
    from latentprog.equivalence.corpus.checking import Failure

BUILTIN_FOLDER = Path(__file__).parents[2] / "data" / "corpus"
MAX_SOURCE_CHARACTERS = 1_000_000


class _Line(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    task: str
    algorithm: str
    implementation: str
    language: str
    source: str
    call: str | None = None


class ProgramCorpus:
    """Programs labelled by task, algorithm, implementation and language.

    Get one from `builtin` or `load`, which anonymise. The constructor takes programs as they are.

    Attributes:
        programs: Every program. A task's first algorithm is the one that appears first here.
        tasks: The description, algorithms and test cases of each task that came from a task file.
    """

    def __init__(self, programs: Iterable[Program], tasks: Iterable[CorpusTask] = ()) -> None:
        wanted = "Program objects, such as `ProgramCorpus.load(path)` gives"
        self.programs = as_tuple("programs", programs, Program, wanted)
        self.tasks = {task.id: task for task in tasks}
        if not self.programs:
            raise ValueError("A corpus needs at least one program.")
        key, count = Counter(program.key for program in self.programs).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"{count} programs are labelled {key}. Give each its own `implementation`."
            )

    @classmethod
    def builtin(cls, *, seed: int = 0, anonymize: bool = True) -> Self:
        """The 1,600 model-written programs that come with the library. See `load` for options."""
        return cls.load(BUILTIN_FOLDER, seed=seed, anonymize=anonymize, progress=False)

    @classmethod
    def load(
        cls, path: PathLike, *, seed: int = 0, anonymize: bool = True, progress: bool = True
    ) -> Self:
        """Read a JSON Lines file of programs, a TOML task file, or a folder of task files.

        Args:
            path: Each JSON line has `task`, `algorithm`, `implementation`, `language`, `source`
                and optionally `call`, an expression such as "solve([3, 1, 2])".
            seed: Chooses the new names. A program's names depend on nothing but this and its
                labels, so they stay the same when the corpus grows.
            anonymize: False keeps names and comments, to measure how much they give away.
            progress: Show a progress bar if loading takes long.
        """
        path = as_path(path)
        tasks: list[CorpusTask] = []
        if path.is_dir() or path.suffix.lower() == ".toml":
            tasks, programs = read_task_files(
                list(path.glob("*.[tT][oO][mM][lL]")) if path.is_dir() else [path]
            )
            located = [(f"{path}, program {program.key}", program) for program in programs]
        else:
            located = list(_read_lines(path))
        with delayed_bar("Parsing", "programs", progress, located) as bar:
            prepared = [_prepare(program, place, seed, anonymize) for place, program in bar]
        try:
            return cls(prepared, tasks)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def task_ids(self) -> list[str]:
        """The tasks, in order of first appearance."""
        return list(dict.fromkeys(program.task for program in self.programs))

    @property
    def languages(self) -> list[str]:
        """The languages, in order of first appearance."""
        return list(dict.fromkeys(program.language for program in self.programs))

    def subset(self, task_ids: Iterable[str]) -> Self:
        """The corpus of those tasks alone, in the order given."""
        task_ids = as_tuple("task_ids", task_ids, str, "a list of ids")
        rank = {task_id: index for index, task_id in enumerate(task_ids)}
        if unknown := rank.keys() - self.task_ids:
            raise ValueError(f"The corpus has no task named {', '.join(sorted(unknown))}.")
        programs = (program for program in self.programs if program.task in rank)
        tasks = (self.tasks[task_id] for task_id in rank if task_id in self.tasks)
        return type(self)(sorted(programs, key=lambda program: rank[program.task]), tasks)

    def validate(self, *, progress: bool = True) -> list[Finding]:
        """Report shared names, label leaks, unequal calls and copied programs. Runs no program."""
        with delayed_bar("Validating", "programs", progress, self.programs) as bar:
            return find_leaks(bar)

    def check(self, *, workers: int = 2, progress: bool = True) -> list["Failure"]:
        """Compile every program and run it on its task's cases, in a sandbox.

        Needs bubblewrap, and node, g++ and rustc for their languages.

        Returns:
            One entry for each program that does not compile, crashes or gives a wrong result.
        """
        from latentprog.equivalence.corpus.checking import check_programs

        if untested := [task_id for task_id in self.task_ids if task_id not in self.tasks]:
            raise ValueError(f"Task {untested[0]!r} has no cases. Only TOML task files hold them.")
        return check_programs(self.programs, self.tasks, workers=workers, progress=progress)

    def __len__(self) -> int:
        return len(self.programs)

    def __iter__(self) -> Iterator[Program]:
        return iter(self.programs)

    def __getitem__(self, index: int) -> Program:
        return self.programs[index]

    def __repr__(self) -> str:
        languages = ", ".join(self.languages)
        return f"ProgramCorpus({len(self):,} programs, {len(self.task_ids)} tasks; {languages})"


def _read_lines(path: Path) -> Iterator[tuple[str, Program]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 JSON Lines.") from error
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            yield place, Program(**_Line.model_validate_json(line).model_dump())
        except ValidationError as error:
            causes = "; ".join(" ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
            raise ValueError(
                f"{place}: {causes}. Each line must be one JSON object with task, algorithm, "
                "implementation, language, source and optionally call."
            ) from None


def _prepare(program: Program, place: str, seed: int, anonymize: bool) -> Program:
    source, call = program.source.replace("\r\n", "\n").lstrip("\ufeff\n").rstrip(), program.call
    try:
        if not 0 < len(source) <= MAX_SOURCE_CHARACTERS:
            raise ValueError(f"A source must have 1 to {MAX_SOURCE_CHARACTERS:,} characters.")
        language = find_language(program.language.strip())
        labels = {name: label.strip() for name, label in program.key._asdict().items()}
        program = replace(program, **labels | {"language": language.name})
        if anonymize:
            own_seed = json.dumps([seed, *program.key])
            source, call = anonymize_with_call(source, call, language, own_seed)
        else:
            parse_strictly(source, language)
        if not source:
            raise ValueError("The source holds nothing but comments.")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return replace(program, source=source, call=call)
