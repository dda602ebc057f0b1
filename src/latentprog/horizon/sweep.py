"""The horizon sweep: probes for every property, layer and horizon, with their controls."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from latentprog._arguments import as_int, as_tuple, check_id, check_type
from latentprog._files import PathLike
from latentprog.cluster import RayCluster, Shard
from latentprog.cluster.shards import check_shard
from latentprog.horizon.baselines import (
    BASELINES,
    LAST_OUTPUT,
    POSITION,
    PROMPT,
    Baseline,
    read_sources,
)
from latentprog.horizon.checkpoints import Checkpoints
from latentprog.horizon.controlled import BOTH, OBSERVER, PROBE
from latentprog.horizon.fold import Study
from latentprog.horizon.observer import MEMBERS, observer_inputs
from latentprog.horizon.result import HorizonResult
from latentprog.horizon.row_choice import ChosenRows, RowChoice
from latentprog.horizon.settings import Settings
from latentprog.horizon.splits import Fold, check_split, split_tasks
from latentprog.horizon.stage import SweepStage
from latentprog.horizon.table import BY_LAYER
from latentprog.horizon.timeline import Timeline
from latentprog.probes.attention import AttentionProbe
from latentprog.probes.fits import L2_PATH, l2_path
from latentprog.probes.labels import varies
from latentprog.probes.learners import learner_for
from latentprog.probes.linear import LinearProbe
from latentprog.probes.solver import MAX_ITER, Solver
from latentprog.recording import ActivationStore
from latentprog.recording.kinds import KINDS, kind_numbers
from latentprog.recording.store import check_store
from latentprog.trajectories import Timing, Trajectory, TrajectoryDataset
from latentprog.trajectories.properties import BUILT_IN, PASSING_SHARE


class HorizonSweep:
    """Measures how many steps ahead a model's residual stream tells a program's properties.

    For each property, layer and k it fits a probe on training tasks, chooses `l2` and the layer
    on validation tasks, and reports on test tasks, beside baselines that have no look-ahead.

    Args:
        k_max: The furthest horizon, in steps.
        properties: The default is all that the runs have labels for.
        layers: The default is all in the store.
        folds: Cross-fit, so that every task is tested once. The default is one 70/15/15 split.
        timing: When an edit changes the labels. See `Trajectory.labels`.
        rows: "tokens" probes each stored row, as the paper does. "step_mean" probes the mean of
            each step's rows, and "step_last" its last. In a pooled store, tokens are step means.
        kinds: Which of "reasoning", "content" and "action" to read. The default is all.
        probe: What to fit in place of logistic regression: `AttentionProbe()`,
            `MeanDifferenceProbe()`, or any scikit-learn classifier or pipeline, which is cloned
            for each target. A quantity's probe is always ridge regression.
        l2: The penalties that the default probe and the baselines choose from.
        solver: "ridge" screens in one pass a layer.
        max_iter: The most passes over the rows for each `l2`.
        matched: Whether to measure the matched and the controlled horizon.
        match_on: What matched runs must share besides their task: "model", which is the run's
            writer, and keys of `run.metadata`.
        baselines: Whether to fit the built-in baselines, or a list of your own to fit beside them.
            Position and the observer are fitted whenever `matched` is on.
        at_risk: Which change to predict, for each property. With 0, the matched probes predict
            when a failing program starts to pass; with 1, when a passing one breaks. The default
            is the label that most untouched programs have.
        resamples: Of test tasks, for the intervals.
        seed: Decides the split, the shuffles and the resamples.
        device: The default is a GPU if there is one.
        memory_gb: How much of a layer's rows to keep on the device; the rest is streamed.
    """

    def __init__(
        self,
        k_max: int = 15,
        *,
        properties: Sequence[str] | None = None,
        layers: int | Sequence[int] | None = None,
        folds: int | None = None,
        timing: Timing = "next_step",
        rows: RowChoice = "tokens",
        kinds: Sequence[str] | None = None,
        probe: Any = None,
        l2: float | Sequence[float] = L2_PATH,
        solver: Solver = "logistic",
        max_iter: int = MAX_ITER,
        matched: bool = True,
        match_on: Sequence[str] = ("model",),
        baselines: bool | Sequence[Baseline] = True,
        at_risk: Mapping[str, int] | None = None,
        resamples: int = 1000,
        seed: int = 0,
        device: str | torch.device | None = None,
        memory_gb: float | None = None,
    ) -> None:
        self.folds = None if folds is None else as_int("folds", folds, 2)
        self.device, self.memory_gb = device, memory_gb
        check_type("matched", matched, int | np.bool, "True or False")
        self._baselines = _checked_baselines(baselines)
        if type(probe) is LinearProbe:
            if (tuple(l2_path(l2)), solver, max_iter) != (L2_PATH, "logistic", MAX_ITER):
                raise ValueError("Give l2, solver and max_iter to the LinearProbe or to the sweep.")
            l2, solver, max_iter = probe.l2, probe.solver, probe.max_iter
        if kinds is not None and not len(kinds):
            raise ValueError(f"kinds must name at least one of {KINDS}, or be left out.")
        if isinstance(layers, str) or not isinstance(layers, Iterable):
            layers = () if layers is None else [layers]
        self.settings = Settings(
            k_max=as_int("k_max", k_max, 0),
            properties=_names(properties),
            layers=tuple(sorted({as_int("A layer", layer, 0) for layer in layers})),
            timing=timing,
            l2=tuple(l2_path(l2).tolist()),
            solver=solver,
            max_iter=as_int("max_iter", max_iter, 0),
            matched=bool(matched),
            baselines=isinstance(baselines, Iterable) or bool(baselines),
            at_risk=dict(at_risk or {}),
            resamples=as_int("resamples", resamples, 1),
            seed=int(seed),
            probe=None if probe is None else " ".join(repr(probe).split()),
            own_baselines={baseline.name: baseline.description for baseline in self._baselines},
            match_on=_names(match_on),
            rows=rows,
            kinds=tuple(KINDS[n] for n in np.unique(kind_numbers(_names(kinds), "kinds"))),
            attends=type(probe) is AttentionProbe,
        )
        default = LinearProbe(self.settings.l2, solver=solver, max_iter=self.settings.max_iter)
        self._learner = learner_for(default if probe is None else probe, self.settings.seed)

    def run(
        self,
        store: ActivationStore,
        runs: Iterable[Trajectory],
        *,
        split: Sequence[Fold] | None = None,
        checkpoints: PathLike | None = None,
        cluster: RayCluster | None = None,
        shard: Shard | None = None,
        progress: bool = True,
    ) -> HorizonResult:
        """Join the runs' labels to their rows in `store`, and fit and test everything.

        Args:
            store: Has rows for every run, and may have others.
            runs: Each needs a task id.
            split: An earlier result's split, to keep it after filtering the runs.
            checkpoints: A folder for finished layers and baselines. Run again to resume.
            cluster: Fit each fold's layers and baselines on Ray's workers.
            shard: Divide them with the other processes of `(index, count)`, through
                `checkpoints`. Each process returns the whole result.
            progress: Whether to show progress bars.
        """
        check_store(store)
        dataset = TrajectoryDataset(runs)
        if dataset.shard and dataset.shard[1] > 1:
            raise ValueError(
                f"These runs are only shard {dataset.shard} of a data set. Sweep all the runs, "
                "once every shard has ended. To sweep just these, pass list(runs)."
            )
        if shard is not None:
            shard = check_shard(shard)
            if checkpoints is None:
                raise ValueError("Shards share their work through a folder: pass checkpoints=.")
        if not dataset:
            raise ValueError("The data set is empty: there are no runs to probe.")
        tasks = dataset.by_task()
        store.check_matches(dataset)
        for run in dataset:
            check_id("task", run.task_id)
        rows = ChosenRows(store, self.settings.rows, self.settings.kinds)
        rows.check_kinds([run.id for run in dataset])
        takes_quantities = self._learner.is_storable and not self.settings.attends
        settings = _resolve_properties(self.settings, dataset, takes_quantities)
        settings = replace(_resolve_layers(settings, store), rows=rows.choice)
        folds = tuple(split or split_tasks(tasks, self.folds, settings.seed))
        check_split(folds, tasks)
        ordered = TrajectoryDataset(sorted(dataset, key=lambda run: run.id))
        groups = _groups(ordered, settings.match_on)
        timeline = Timeline(
            rows, ordered, settings.properties, settings.timing, groups, settings.attends
        )
        _check_quantities(timeline)
        _check_window(timeline, folds, settings.k_max)
        study = Study(rows, timeline, folds, settings, self._learner, self.device, self.memory_gb)

        texts = [PROMPT, LAST_OUTPUT] if settings.baselines else []
        needed = observer_inputs(settings.timing, store) if settings.matched else [POSITION, *texts]
        choice = "step_mean" if settings.attends else settings.rows
        sources = read_sources([*needed, *self._baselines], timeline, choice, progress)
        kept = Checkpoints(checkpoints, study, [sources[text.name] for text in texts])
        return SweepStage(study, kept).run(sources, cluster, shard, progress)

    def __repr__(self) -> str:
        return f"HorizonSweep(k_max={self.settings.k_max}, folds={self.folds})"


def _checked_baselines(baselines: bool | Sequence[Baseline]) -> tuple[Baseline, ...]:
    """The user's own."""
    if isinstance(baselines, int | np.bool):
        return ()
    wanted = "True or False, or a list of lp.horizon.Baseline(name, features)"
    own = as_tuple("baselines", baselines, Baseline, wanted)
    taken = {*BASELINES, *MEMBERS, PROBE, BY_LAYER, OBSERVER, BOTH}
    taken |= {each.name for each in observer_inputs("next_step")}
    for baseline in own:
        if baseline.name in taken:
            raise ValueError(
                f"Duplicate baseline name: the sweep already has {baseline.name!r}. Rename yours."
            )
        taken.add(baseline.name)
    return own


def _groups(runs: TrajectoryDataset, match_on: Sequence[str]) -> list[str]:
    """For each run, a key that is the same for the runs of a task that may be matched."""
    try:
        fields = [runs._field(name) for name in match_on]
    except ValueError as error:
        raise ValueError(f"match_on: {error}") from error
    return [json.dumps([own(run) for own in fields], sort_keys=True, default=str) for run in runs]


def _names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _resolve_properties(
    settings: Settings, runs: TrajectoryDataset, takes_quantities: bool
) -> Settings:
    """Fill in the default properties, and refuse names that no run has."""
    known = runs.properties
    if not known:
        raise ValueError(
            "No run has any labels. Add them with `label_runs`, `with_outcomes` or `with_labels`."
        )
    real = (*runs.quantities, PASSING_SHARE)
    usual = [name for name in known if takes_quantities or name not in real] or known
    names = tuple(dict.fromkeys(settings.properties or usual))
    if unknown := [n for n in (*names, *settings.at_risk) if n not in (*known, *BUILT_IN)]:
        raise ValueError(f"The runs have no property {unknown[0]!r}. They have: {known}.")
    if wrong := [name for name in settings.at_risk if name in real]:
        raise ValueError(f"at_risk does not apply to the quantity {wrong[0]!r}: any change counts.")
    if not takes_quantities and (wrong := [name for name in names if name in real]):
        raise ValueError(
            f"{wrong[0]!r} is a quantity, whose probe is ridge regression, not {settings.probe}. "
            "Give it a sweep of its own, without probe=."
        )
    return replace(settings, properties=names)


def _check_quantities(timeline: Timeline) -> None:
    for name, values in timeline.labels.items():
        if name in timeline.quantities and not varies(values[None], timeline.n_rows):
            raise ValueError(
                f"The quantity {name!r} is constant, or unknown, at all the steps that have rows, "
                "so there is nothing to predict. Check its values, or leave it out of properties=."
            )


def _resolve_layers(settings: Settings, store: ActivationStore) -> Settings:
    """Fill in the default layers, and refuse those that were not recorded."""
    if missing := [layer for layer in settings.layers if layer not in store.layers]:
        raise ValueError(f"{store.path} has layers {store.layers}, but not {missing}.")
    return replace(settings, layers=settings.layers or store.layers)


def _check_window(timeline: Timeline, split: Sequence[Fold], k_max: int) -> None:
    """Refuse a `k_max` that leaves no rows to train, validate or test on."""
    has_rows = timeline.n_rows > 0
    if not has_rows.any():
        raise ValueError("The store has no rows for these runs.")
    in_window = has_rows & (timeline.steps_left >= k_max)
    left = {timeline.tasks[task] for task in np.unique(timeline.task[in_window])}
    if any(all(left.intersection(part) for part in fold) for fold in split):
        return
    counts = [len(left.intersection(part)) for part in split[0]]
    median = int(np.median(timeline.lengths))
    raise ValueError(
        f"k_max={k_max} leaves too few rows: {timeline.n_rows[in_window].sum():,} of "
        f"{timeline.n_rows.sum():,}, in {counts[0]} training, {counts[1]} validation and "
        f"{counts[2]} test tasks. A row needs k_max steps after it, and the median run has "
        f"{median} steps. Lower k_max (try {median // 2}), or add longer runs."
    )
