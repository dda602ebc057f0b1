"""The choices that every score of a study shares: the split of tasks, and their resamples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from pydantic import BaseModel

from latentprog.equivalence.corpus.languages import language_name
from latentprog.equivalence.corpus.programs import ProgramKey
from latentprog.equivalence.embeddings import Labels
from latentprog.metrics import TaskBootstrap

HOLD_OUTS = ("task+language", "language")
MIN_TASKS = 5

TaskMask = Bool[np.ndarray, " task"]
ProgramMask = Bool[np.ndarray, " program"]


class StudyInfo(BaseModel):
    """What was studied, and how. `split` lists the train, validation and test tasks."""

    model: str
    model_fingerprint: str | None
    template: str | None
    programs: int
    languages: list[str]
    held_out_languages: list[str]
    split: dict[str, list[str]]
    probe: dict[str, Any]
    alphas: tuple[float, ...]
    ranks: tuple[int, ...]
    permutations: int
    resamples: int
    seed: int
    map_programs: list[ProgramKey] = []

    def __repr__(self) -> str:
        sizes = {part: len(tasks) for part, tasks in self.split.items()}
        return f"StudyInfo({self.model!r}, programs={self.programs}, split={sizes})"


@dataclass(frozen=True)
class Sample:
    """Some of the tasks, and how often each counts: once in row 0, then in each resample."""

    tasks: TaskMask
    weights: Float[np.ndarray, "sample task"]


class Design:
    """Tasks split 60/20/20, and the languages to hold out."""

    def __init__(self, labels: Labels, held_out: str | None, resamples: int, seed: int) -> None:
        count = len(labels.task_names)
        if count < MIN_TASKS or len(labels.language_names) < 2:
            raise ValueError(
                f"A study needs at least {MIN_TASKS} tasks and 2 languages; these embeddings have "
                f"{count} and {len(labels.language_names)}."
            )
        self.labels, self.seed = labels, seed
        wanted = labels.language_names if held_out == "each" else [held_out] if held_out else []
        self.held_out = dict(map(self._language, wanted))
        # Dealt by name, so that the order of the programs moves neither split nor resamples.
        by_name = np.argsort(labels.task_names)
        place = np.random.default_rng(seed).permutation(count)[np.argsort(by_name)]
        fifth = round(count / 5)
        self.train: TaskMask = place >= 2 * fifth

        def sample(tasks: TaskMask) -> Sample:
            weights = np.zeros((1 + resamples, count))
            own = by_name[tasks[by_name]]
            weights[:, own] = TaskBootstrap(np.arange(len(own)), resamples, seed).draws
            return Sample(tasks, weights)

        self.test = sample(place < fifth)
        self.validation = sample(~self.train & ~self.test.tasks)
        # Geometry trains nothing, so every task that did not choose the layer can test it.
        self.unchosen = sample(~self.validation.tasks)
        self.all = sample(np.ones(count, dtype=bool))
        for language in self.held_out:
            self._check_probes_are_possible(language)

    def programs(self, tasks: TaskMask) -> ProgramMask:
        return tasks.take(self.labels.tasks)

    def training_programs(self, hold_out: str, language: str) -> ProgramMask:
        tasks = self.train if hold_out == "task+language" else self.all.tasks
        return np.asarray(self.programs(tasks) & ~self.held_out[language])

    def split(self) -> dict[str, list[str]]:
        parts = {"train": self.train, "validation": self.validation.tasks, "test": self.test.tasks}
        names = np.array(self.labels.task_names)
        return {part: sorted(names[tasks].tolist()) for part, tasks in parts.items()}

    def _check_probes_are_possible(self, language: str) -> None:
        groups, queries = self.labels.groups, self.held_out[language]
        has_mates = np.bincount(groups)[groups] > 1
        trained = np.bincount(groups[self.training_programs("task+language", language)])
        asked = (self.programs(sample.tasks) for sample in (self.validation, self.test))
        if trained.max(initial=0) < 2:
            lack = f"no training task has two programs of one algorithm outside {language}"
        elif not all((rows & queries & has_mates).any() for rows in asked):
            lack = f"the validation or test tasks have no {language} program with a group-mate"
        else:
            return
        raise ValueError(
            f"Probes cannot hold out {language}: {lack}. Add programs, hold out another language, "
            "or pass held_out_language=None to study the geometry alone."
        )

    def _language(self, wanted: str) -> tuple[str, ProgramMask]:
        names = self.labels.language_names
        for number, name in enumerate(names):
            if language_name(name) == language_name(wanted):
                return name, self.labels.languages == number
        raise ValueError(
            f"held_out_language must be None, 'each' or among {', '.join(names)}; got {wanted!r}."
        )
