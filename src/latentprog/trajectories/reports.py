"""Outcomes as they lie on disk: finding the reports in a folder, and the runs beside each."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from latentprog._files import as_path
from latentprog.trajectories.json_files import without_suffixes
from latentprog.trajectories.loading import files_under
from latentprog.trajectories.outcomes import (
    Outcomes,
    assign,
    outcomes_by_run,
    read_outcomes,
    read_text,
)
from latentprog.trajectories.trajectory import Trajectory

_REPORT_NAME = re.compile(r"\.(json|csv|tsv)(\.gz)?$", re.IGNORECASE)
_MENTIONS_OUTCOMES = re.compile(r'\s*\{.*?"resolved(_ids)?"\s*:', re.DOTALL)

_Found = tuple[dict[str, bool | None], list[str]]
"""Outcomes by run id, and the reasons why others are unknown."""


def outcomes_of(runs: Sequence[Trajectory], source: Any) -> _Found:
    """The outcomes that `with_outcomes` takes from a source."""
    is_path = isinstance(source, str | os.PathLike)
    is_list = not (is_path or hasattr(source, "items")) and isinstance(source, Iterable)
    paths = list(source) if is_list else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return outcomes_by_run(runs, source), []
    if not paths:
        raise ValueError("outcomes is empty. Pass at least one report or folder.")
    if is_list or as_path(source).is_dir():
        return _paired(runs, [as_path(path) for path in paths])
    try:
        return outcomes_by_run(runs, source), []
    except ValueError:
        # One report among several folders of rollouts is about those that it lies with.
        with suppress(ValueError):
            return _paired(runs, [as_path(source)])
        raise


def _paired(runs: Sequence[Trajectory], paths: Sequence[Path]) -> _Found:
    """The outcomes in some reports, or in folders of them, each for the runs that it lies with."""
    folders = [path.resolve() for path in paths if path.is_dir()]
    listed = [folder / name for folder in folders for name in files_under(folder)]
    named = [path for path in paths if not path.is_dir()]
    layout = _Layout(runs, listed, [*folders, *(path.resolve().parent for path in named)])
    problems: list[str] = []
    reports = {_located(path): read_outcomes(path) for path in named}
    reports |= _reports_among((f for f in listed if not layout.is_run(f)), problems)
    homes = {path: layout.home_of(path) for path in reports}
    owners = layout.nearest(set(homes.values()))
    verdicts: dict[str, dict[Path, bool | None]] = defaultdict(dict)
    for path, outcomes in reports.items():
        try:
            given = assign(layout.runs_under(homes[path], outcomes), outcomes)
        except ValueError as error:
            problems.append(f"{path} is left out, because {error}.")
            continue
        for run_id, outcome in given.items():
            if owners[run_id] == homes[path]:
                verdicts[run_id][path] = outcome
    far = {path for path, home in homes.items() if home != path.parent and not reports[path].alone}
    agreed = _agreed(verdicts, far, problems)
    if not agreed or (problems and set(agreed.values()) == {None}):
        causes = problems or [f"None of the {len(reports)} reports lies with a run that it names."]
        cause = causes[0] if reports or problems else "There is no report or table of outcomes."
        raise ValueError(f"Cannot take outcomes from {', '.join(map(str, paths[:3]))}. {cause}")
    return agreed, problems


def _reports_among(files: Iterable[Path], problems: list[str]) -> dict[Path, Outcomes]:
    """A folder holds much else, so a file must say that it is about what was resolved."""
    reports = {}
    for path in files:
        if not (suffix := _REPORT_NAME.search(path.name)):
            continue
        is_json = suffix[1].lower() == "json"
        try:
            if is_json and not _MENTIONS_OUTCOMES.match(read_text(path)):
                continue
            outcomes = read_outcomes(path)
        except (ValueError, OSError, EOFError, zlib.error) as error:
            if is_json:  # a table that cannot be read is most likely about something else
                problems.append(f"{path} cannot be read: {error.__cause__ or error}.")
            continue
        if outcomes.is_report or not is_json:
            reports[_located(path)] = outcomes
    return reports


def _agreed(
    verdicts: dict[str, dict[Path, bool | None]], far: set[Path], problems: list[str]
) -> dict[str, bool | None]:
    """Each run's outcome, or None where its reports contradict each other."""
    disputed = {id: given for id, given in verdicts.items() if {True, False} <= set(given.values())}
    # Reports from elsewhere that contradict each other are about different rollouts, so even
    # where they agree, neither need be about these.
    doubted = far.intersection(path for given in disputed.values() for path in given)
    if disputed:
        id, given = next(iter(disputed.items()))
        first, second = (next(p for p in given if given[p] is side) for side in (True, False))
        problems.append(
            f"Reports disagree on {len(disputed)} runs: {first} has {id!r} resolved, and {second} "
            "does not. Pass the reports that you trust."
        )
    known = {
        id: [
            outcome
            for path, outcome in given.items()
            if outcome is not None and path not in doubted
        ]
        for id, given in verdicts.items()
    }
    return {id: each[0] if each and id not in disputed else None for id, each in known.items()}


def _located(path: Path) -> Path:
    """Where a file lies. It may itself be a link into a cache, which says nothing of that."""
    return path.parent.resolve() / path.name


class _Layout:
    """Which folders hold which runs."""

    def __init__(self, runs: Sequence[Trajectory], files: list[Path], bases: list[Path]) -> None:
        real = cache(Path.resolve)
        paths = _sources(runs, files, bases)
        self._run_names = {path.name for path in paths}
        self._tasks = {run.task_id for run in runs}
        self._folders_of: dict[str, list[Path]] = {}
        self._runs: dict[Path, list[Trajectory]] = defaultdict(list)
        self._by_task: dict[tuple[Path, str | None], list[Trajectory]] = defaultdict(list)
        upwards = cache(lambda folder: [real(folder), *real(folder).parents])
        for run, path in zip(runs, paths, strict=True):
            self._folders_of[run.id] = upwards(path.parent)
            for folder in self._folders_of[run.id]:
                self._runs[folder].append(run)
                self._by_task[folder, run.task_id].append(run)
        loaded = {(real(path.parent), path.name) for path in paths}
        others = [f for f in files if self.is_run(f) and (real(f.parent), f.name) not in loaded]
        self._folders = {*self._runs, *(each for file in others for each in upwards(file.parent))}
        self._with_other_rollouts = {
            folder
            for file in others
            for folder in upwards(file.parent)
            if (folder, without_suffixes(file.name)) in self._by_task
        }
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for folder in self._folders:
            if folder.name not in self._tasks:
                self._by_name[folder.name].append(folder)

    def is_run(self, file: Path) -> bool:
        """Whether a file is named as runs are. One that was not loaded still has its reports."""
        return file.name in self._run_names or ".traj" in file.suffixes

    def home_of(self, report: Path) -> Path:
        """The nearest folder above a report that holds runs, or the one in it that it names."""
        above = next((f for f in report.parents if f in self._folders), report.parents[-1])
        names = {name for part in report.relative_to(above).parts for name in _names_in(part)}
        scores = {
            folder: sum(part in names for part in folder.relative_to(above).parts)
            for name in names
            for folder in self._by_name.get(name, ())
            if above in folder.parents
        }
        best = [folder for folder, score in scores.items() if score == max(scores.values())]
        return best[0] if len(best) == 1 else above

    def nearest(self, homes: set[Path]) -> dict[str, Path | None]:
        """For each run, the closest folder above it that has reports. Only those count."""
        return {
            id: next((folder for folder in folders if folder in homes), None)
            for id, folders in self._folders_of.items()
        }

    def runs_under(self, home: Path, outcomes: Outcomes) -> list[Trajectory]:
        """The runs that a report may be about."""
        if outcomes.is_report and home in self._with_other_rollouts:
            raise ValueError(f"it may be about the rollouts in {home} that were not loaded")
        if not outcomes.alone:
            return self._runs.get(home, [])
        task = outcomes.entries[0].name
        if task in self._tasks:
            return self._by_task.get((home, task), [])
        # In a folder such as "trial-3", it is about the one run that is there.
        runs = self._runs.get(home, [])
        return [runs[0].with_task_id(task)] if len(runs) == 1 and home.name == task else []


def _sources(runs: Sequence[Trajectory], files: list[Path], bases: list[Path]) -> list[Path]:
    """Each run's file. A saved run knows only its path from the folder that was first loaded."""
    names = {r.id: Path(str(r.metadata.get("file") or r.id)) for r in runs if r.source is None}
    by_ending = defaultdict(list)
    for depth in {len(name.parts) for name in names.values()}:
        for file in files:
            by_ending[file.parts[-depth:]].append(file)
    above = list(dict.fromkeys(folder for base in bases for folder in (base, *base.parents)))

    def find(name: Path) -> Path:
        found = by_ending[name.parts] or [f / name for f in above if (f / name).is_file()]
        return found[0] if len(found) == 1 else Path("/", name)

    return [run.source or find(names[run.id]) for run in runs]


def _names_in(part: str) -> Iterator[str]:
    """SWE-bench calls a report "<model>.<run>.json", and either name may have dots."""
    words = part.split(".")
    for start in range(len(words)):
        for end in range(start + 1, len(words) + 1):
            yield ".".join(words[start:end])
