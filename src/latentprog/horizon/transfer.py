"""Testing one data set's probes on another, without retraining."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentprog._provenance import is_same_model
from latentprog._results import Result, Summary, column_texts
from latentprog.horizon.features import activations
from latentprog.horizon.row_choice import ChosenRows
from latentprog.horizon.splits import check_split, variance_factor
from latentprog.horizon.timeline import Timeline
from latentprog.metrics.bootstrap import UNDERPOWERED_TASKS, TaskBootstrap, tasks_by_class
from latentprog.metrics.cases import Cases, weighted_mean
from latentprog.metrics.ranking import resampled_auc
from latentprog.probes.rows import choose_device
from latentprog.recording import ActivationStore
from latentprog.recording.store import check_store
from latentprog.trajectories import Trajectory, TrajectoryDataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from latentprog.horizon import HorizonResult, HorizonSweep


@dataclass(frozen=True, repr=False, eq=False)
class Transfer(Result):
    """For each property, the `transferred` probe's AUC, the `own` probe's, and their paired `drop`.

    Both are scored on the same rows: the other set's test tasks, less the `excluded_tasks` that
    the source trained or validated on.
    """

    _file_name = "transfer.safetensors"

    scores: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """One row a property."""
        return self.scores.copy()

    def plot(self) -> "Figure":
        """The transferred and the own probe's AUC, for each property."""
        from latentprog.plots import transfer_auc

        return transfer_auc(self)

    def _summary(self) -> Summary:
        scores = self.scores
        columns = {name: column_texts(scores, name) for name in ("transferred", "own")}
        columns["drop"] = column_texts(scores, "drop", "+z.2f")
        table = scores[["property", "layer", "own_layer", "tasks", "excluded_tasks"]]
        lead = "Transfer without retraining: AUC now, with 95% intervals over test tasks"
        notes = [f"{name}: {why}." for name, why in scores[["property", "reason"]].values if why]
        if few := list(scores["property"][scores["underpowered"]]):
            tasks = f"Fewer than {UNDERPOWERED_TASKS} test tasks hold one of the classes"
            notes.append(f"{tasks} of {', '.join(few)}.")
        return Summary([lead], table.assign(**columns), notes)


def transfer(
    source: "HorizonResult",
    store: ActivationStore,
    runs: Iterable[Trajectory],
    own: "HorizonResult | None",
    layer: int | None,
    progress: bool,
    make_sweep: type["HorizonSweep"],
    sweep_options: Mapping[str, Any],
) -> Transfer:
    """See `HorizonResult.transfer`."""
    check_store(store)
    dataset = TrajectoryDataset(runs)
    names = [name for name in source.settings.properties if name in dataset.properties]
    if not names:
        raise ValueError(f"The runs have none of the properties {source.settings.properties}.")
    _check_comparable(source, store, names, layer)
    settings = source.settings
    if own is None:
        probe, options = source._unfitted_probe(), {"seed": settings.seed, **sweep_options}
        if probe is None and "probe" not in options:
            options = {"l2": settings.l2, "solver": settings.solver} | options
        options = {
            "layers": layer,
            "probe": probe,
            "rows": settings.rows,
            "kinds": settings.kinds or None,
        } | options
        sweep = make_sweep(
            0, properties=names, timing=settings.timing, matched=False, baselines=False, **options
        )
        own = sweep.run(store, dataset, progress=progress)
    elif sweep_options:
        raise ValueError(f"With own=, no sweep is run, so leave out {', '.join(sweep_options)}.")
    elif own.settings.timing != settings.timing:
        raise ValueError(f"own must have the source's timing, {settings.timing!r}.")
    else:
        store.check_matches(dataset)
        check_split(own.split, dataset.by_task())
    _check_comparable(own, store, names, layer)
    rows = ChosenRows(store, settings.rows, settings.kinds)
    rows.check_kinds([run.id for run in dataset])
    read = [(s.rows, s.kinds, s.attends) for s in (settings, own.settings)]
    if read[0] != read[1]:
        raise ValueError(
            "The two probes must score the same rows, but their sweeps differ in rows=, in kinds=, "
            "in whether the store is pooled, or in whether the probe attends."
        )
    timeline = Timeline(rows, dataset, names, settings.timing, attends=settings.attends)
    return Transfer(pd.DataFrame([_compare(source, own, rows, timeline, n, layer) for n in names]))


def _check_comparable(
    source: "HorizonResult", store: ActivationStore, names: list[str], layer: int | None
) -> None:
    ours = source.source
    identities = [(each.model, each.model_fingerprint) for each in (ours, store)]
    if not is_same_model(*identities) or ours.width != store.width:
        raise ValueError(
            f"The probes read model {ours.model!r} ({ours.width} wide), but {store.path} holds "
            f"rows of a different model, {store.model!r} ({store.width} wide)."
        )
    if ours.site != store.site:
        raise ValueError(
            f"The probes read the site {ours.site!r}, but {store.path} has {store.site!r}."
        )
    source.settings.check_layer(layer)
    for name in names:
        if (read := _layer(source, name, layer)) not in store.layers:
            raise ValueError(
                f"The probe for {name!r} reads layer {read}, but {store.path} has {store.layers}."
            )


def _layer(result: "HorizonResult", name: str, asked: int | None) -> int:
    return result.horizon(name).layer if asked is None else asked


def _compare(
    source: "HorizonResult",
    own: "HorizonResult",
    chosen: ChosenRows,
    timeline: Timeline,
    name: str,
    layer: int | None,
) -> dict[str, Any]:
    trained_on = source.split[source.probe_fold(name)]
    seen = {*trained_on.train, *trained_on.validation}
    tested = [task for fold in own.split for task in fold.test]
    unseen = np.sort(timeline.task_numbers(task for task in tested if task not in seen))
    if not unseen.size:
        raise ValueError("The source's probes saw every test task of these runs. Use other tasks.")
    settings, factor = own.settings, variance_factor(own.split)
    bootstrap = TaskBootstrap(unseen, settings.resamples, settings.seed, variance_factor=factor)
    samples = np.full((len(own.split), 2, len(bootstrap.draws)), np.nan)
    holding, reason = np.zeros(2, np.int64), "the test rows have one class"
    transferred = source._fit(name, 0, False, layer, None)
    for number, fold in enumerate(own.split):
        probes = [transferred, own._fit(name, 0, False, layer, number)]
        if any(np.isnan(fit.intercept[0]) for _, fit in probes):
            reason = "a probe's training rows have one class"
            continue
        part = timeline.part(task for task in fold.test if task not in seen)
        labels = timeline.labels[name][part.step_of_row]
        known = np.flatnonzero(~np.isnan(labels))
        tasks = bootstrap.places(timeline.task[part.step_of_row[known]])
        for place, (read, fit) in enumerate(probes):
            inputs = activations(chosen.read, chosen.store.width, timeline, read)(part)
            rows = inputs.rows(choose_device(None), memory_gb=0)
            truth = timeline.comparable(name, labels[known])
            cases = Cases(truth, fit.logits(rows)[0, known], np.ones(len(known)), tasks)
            samples[number, place] = resampled_auc(cases, bootstrap.draws)
        holding += tasks_by_class(cases)
    moved, native = (bootstrap.estimate(mean, holding.min()) for mean in weighted_mean(samples))
    row: dict[str, Any] = {
        "property": name,
        "layer": _layer(source, name, layer),
        "own_layer": _layer(own, name, layer),
    }
    for column, estimate in (("transferred", moved), ("own", native), ("drop", native - moved)):
        row |= estimate.columns(column, lowest=-1 if column == "drop" else 0)
    return row | {
        "tasks": len(unseen),
        "excluded_tasks": len(tested) - len(unseen),
        "underpowered": holding.min() < UNDERPOWERED_TASKS,
        "reason": reason if np.isnan(moved.value) else "",
    }
