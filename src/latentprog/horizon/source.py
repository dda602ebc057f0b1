"""What a sweep read, and what it did not see."""

from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

import numpy as np

from latentprog._provenance import is_same_model
from latentprog._sites import Site
from latentprog.horizon.timeline import Timeline
from latentprog.recording import ActivationStore
from latentprog.trajectories import Trajectory

# Rows from elsewhere do not say whether they were cut. A short last reply may have none, but so
# large a share of all steps after their run's last row means that the runs' ends are missing.
MAX_TRAILING_SHARE = 0.02
NAMED_WRITERS = 3


@dataclass(frozen=True)
class Source:
    """The rows that a sweep read. A result of release 0.2 knows only the fields up to `width`.

    Attributes:
        model: The model whose rows they are.
        model_fingerprint: A digest of its weights.
        stride: Every how many generated tokens a row was taken.
        n_runs: How many runs were swept, with rows or not.
        n_tasks: How many tasks they belong to.
        n_rows: How many rows they have at each layer.
        width: The width of a row.
        n_steps: How many steps the whole runs have.
        n_steps_seen: How many of those have rows.
        n_cut_runs: How many runs were truncated or left out when they were recorded.
        other_writers: For each model other than `model` that wrote runs, how many it wrote.
        outcomes: The properties that are constant over each run.
        has_text: Whether any run has a transcript for the observer to read.
        site: Where in each layer the rows were read.
        is_pooled: Whether the store's rows were means over each step's tokens of a kind.
        quantities: The properties whose values are real numbers.
    """

    model: str | None
    model_fingerprint: str | None
    stride: int | None
    n_runs: int
    n_tasks: int
    n_rows: int
    width: int = 0
    n_steps: int | None = None
    n_steps_seen: int | None = None
    n_cut_runs: int | None = None
    other_writers: dict[str, int] | None = None
    outcomes: tuple[str, ...] = ()
    has_text: bool | None = None
    site: Site = "residual"
    is_pooled: bool = False
    quantities: tuple[str, ...] = ()

    @classmethod
    def _of(cls, store: ActivationStore, timeline: Timeline, has_text: bool) -> Self:
        others = Counter(str(run.model) for run in timeline.runs if not _is_writer(store, run))
        return cls(
            model=store.model,
            model_fingerprint=store.model_fingerprint,
            stride=store.stride,
            n_runs=len(timeline.runs),
            n_tasks=len(timeline.tasks),
            n_rows=int(timeline.sizes.rows.sum()),
            width=store.width,
            n_steps=len(timeline.t),
            n_steps_seen=int(np.count_nonzero(timeline.n_rows)),
            n_cut_runs=_count_cut_runs(store, timeline),
            other_writers=dict(others.most_common()),
            outcomes=tuple(n for n in timeline.outcomes(timeline.tasks) if n in timeline.labels),
            has_text=has_text,
            site=store.site,
            is_pooled=store.is_pooled,
            quantities=tuple(n for n in timeline.quantities if n in timeline.labels),
        )

    def _site_text(self) -> str:
        return f"{self.site} outputs" * (self.site != "residual")

    def cautions(self) -> list[str]:
        """Sentences on what the rows leave out, and on a reader that is not the writer."""
        if self.n_steps is None:
            return [
                "This result is from an earlier release, and does not know what its rows cover."
            ]
        cautions = []
        if self.n_steps_seen != self.n_steps or self.n_cut_runs:
            cut = f", because {self.n_cut_runs:,} of the runs were truncated or left out"
            cautions.append(
                f"The rows cover only {self.n_steps_seen:,} of {self.n_steps:,} steps"
                f"{cut * bool(self.n_cut_runs)}. Nothing here speaks of the rest."
            )
        if self.other_writers:
            names = list(self.other_writers)
            more = f" and {len(names) - NAMED_WRITERS} more" * (len(names) > NAMED_WRITERS)
            writers, count = ", ".join(names[:NAMED_WRITERS]), sum(self.other_writers.values())
            cautions.append(
                f"By its name, the reader is not the writer: {writers}{more} wrote {count:,} of "
                "the runs, so this does not show what a writer knew."
            )
        return cautions


def _is_writer(store: ActivationStore, run: Trajectory) -> bool:
    """A server or a folder puts its own prefix on a model's name, so the last part decides."""
    generation = run.metadata.get("generation")
    weights = generation.get("model_fingerprint") if isinstance(generation, dict) else None
    reader, writer = (
        PurePosixPath(name or "").name.casefold() for name in (store.model, run.model)
    )
    return is_same_model((reader, store.model_fingerprint), (writer, weights))


def _count_cut_runs(store: ActivationStore, timeline: Timeline) -> int:
    infos = [store.info(run.id) for run in timeline.runs]
    last_seen = np.full(len(infos), -1)
    np.maximum.at(last_seen, timeline.run, np.where(timeline.sizes.written > 0, timeline.t, -1))
    trailing = (timeline.lengths - 1 - last_seen) * [info.rendering is None for info in infos]
    is_cut = np.array([bool(info.cut_at) for info in infos])
    if trailing.sum() > MAX_TRAILING_SHARE * len(timeline.t):
        is_cut |= trailing > 0
    return int(is_cut.sum())
