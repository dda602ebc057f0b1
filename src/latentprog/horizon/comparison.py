"""Two sweeps side by side, paired over the test tasks that they share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentprog._results import Result, Summary, cell_text, column_texts
from latentprog.horizon.splits import variance_factor
from latentprog.metrics.bootstrap import (
    MIN_TASKS,
    UNDERPOWERED_TASKS,
    Estimate,
    TaskBootstrap,
    tasks_by_class,
)
from latentprog.metrics.cases import Cases, weighted_mean
from latentprog.metrics.ranking import resampled_auc

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from latentprog.horizon import HorizonResult

CELL = ["property", "analysis", "k", "statistic"]
_HEADLINES = {
    ("current", 0, "auc"): "AUC now",
    ("matched", 0, "auc"): "matched AUC now",
    ("matched", 1, "auc"): "matched AUC at k=1",
    ("controlled", 1, "gain"): "gain at k=1",
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """The scores of two sweeps on their shared test tasks. Print it for a summary.

    Attributes:
        names: What each of the two sweeps read, and with which probe.
        n_tasks: How many test tasks they share.
        cautions: What either did not see.
    """

    _file_name = "comparison.safetensors"

    names: tuple[str, str]
    n_tasks: int
    cautions: list[str]
    _table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """One row for each `property`, `analysis`, `k` and `statistic`, which is "auc" or "gain".

        `first` is the score of the result whose `compare` was called, `second` that of the other,
        and `difference` the first less the second. Each has its interval in `_low` and `_high`.
        """
        return self._table.copy()

    def plot(self) -> "Figure":
        """For each property, the difference in matched AUC and in gain by k, beside that now."""
        from latentprog.plots import auc_difference

        return auc_difference(self)

    def _summary(self) -> Summary:
        table = self._table
        titles = [_HEADLINES.get(cell) for cell in table[CELL[1:]].itertuples(False, None)]
        shown = table.assign(score=np.array(titles)).dropna(subset="score")
        lead = [
            f"First: {self.names[0]}",
            f"Second: {self.names[1]}",
            *self.cautions,
            "",
            *(f"{name}: {_verdict(rows)}" for name, rows in shown.groupby("property", sort=False)),
        ]
        columns = {name: column_texts(shown, name) for name in ("first", "second")}
        columns["difference"] = column_texts(shown, "difference", "+z.3f")
        note = f"Brackets are 95% intervals over the {self.n_tasks:,} test tasks that both share."
        return Summary(lead, shown[["property", "score", "tasks"]].assign(**columns), [note])


def compare(first: "HorizonResult", second: "HorizonResult") -> Comparison:
    """See `HorizonResult.compare`."""
    results = first, second
    names = [name for name in first.settings.properties if name in second.settings.properties]
    tested = [{task for fold in result.split for task in fold.test} for result in results]
    shared = sorted(tested[0] & tested[1])
    _check_comparable(first, second, names, shared)
    factor, settings = max(variance_factor(result.split) for result in results), first.settings
    bootstrap = TaskBootstrap(shared, settings.resamples, settings.seed, variance_factor=factor)
    rows = []
    for name in names:
        ours, theirs = (_estimates(result, name, bootstrap) for result in results)
        for cell in (cell for cell in ours if cell in theirs):
            lowest, difference = -int(cell[-1] == "gain"), ours[cell] - theirs[cell]
            rows.append(
                dict(zip(CELL, (name, *cell), strict=True))
                | ours[cell].columns("first", lowest)
                | theirs[cell].columns("second", lowest)
                | difference.columns("difference", lowest=-1)
                | {"tasks": difference.n_tasks}
                | {"underpowered": difference.n_tasks < UNDERPOWERED_TASKS}
            )
    own, others = first.source.cautions(), second.source.cautions()
    cautions = [text if text in others else f"First: {text}" for text in own]
    cautions += [f"Second: {text}" for text in others if text not in own]
    return Comparison((_name(first), _name(second)), len(shared), cautions, pd.DataFrame(rows))


def _check_comparable(
    first: "HorizonResult", second: "HorizonResult", names: list[str], shared: list[str]
) -> None:
    if first._test_logits is None or second._test_logits is None:
        raise ValueError(
            "A result of an earlier release does not keep its scores task by task. Run its sweep "
            "again, which its checkpoints make quick."
        )
    if not names:
        raise ValueError(
            f"The results share no property: {first.settings.properties} and "
            f"{second.settings.properties}."
        )
    if len(shared) < MIN_TASKS:
        raise ValueError(
            f"The results share {len(shared)} test tasks, and an interval needs {MIN_TASKS}. Give "
            "both sweeps the same split, with run(..., split=result.split), or use folds=."
        )
    if first.settings.timing != second.settings.timing:
        raise ValueError("The results differ in `timing`, so their k mean different things.")
    for name in names if first.settings.matched and second.settings.matched else ():
        ours, theirs = ({p.at_risk.get(name) for p in each.fold_probes} for each in (first, second))
        if ours != theirs and min(first.settings.k_max, second.settings.k_max):
            raise ValueError(
                f"The results predict different changes of {name!r}. Give both the same `at_risk`."
            )


def _estimates(
    result: "HorizonResult", name: str, bootstrap: TaskBootstrap
) -> dict[tuple[Any, ...], Estimate]:
    """A property's scores on the bootstrap's tasks, by analysis, k and statistic."""
    estimates: dict[tuple[Any, ...], Estimate] = {
        ("current", 0, "auc"): _now(result, name, bootstrap)
    }
    tallies = result._task_scores
    tallies = tallies[(tallies["property"] == name) & tallies["task"].isin(bootstrap.tasks)]
    for cell, own in tallies.groupby(CELL[1:], sort=False):
        estimates[cell] = bootstrap.share(own["wins"], own["pairs"], own["task"])
    return estimates


def _now(result: "HorizonResult", name: str, bootstrap: TaskBootstrap) -> Estimate:
    """The current-state AUC, as the mean over the result's own folds."""
    assert result._test_logits is not None
    logits, steps = result._test_logits[result.settings.properties.index(name)], result.step_scores
    steps = steps[(steps["property"] == name) & (steps["part"] == "test")]
    tasks = pd.Index(bootstrap.tasks).get_indexer(pd.Index(steps["task"]))
    tasks, labels, folds = (
        np.repeat(x, steps["rows"]) for x in (tasks, *steps[["label", "fold"]].to_numpy().T)
    )
    samples, holding = [], np.zeros(2, np.int64)
    for fold in range(len(result.split)):
        own = np.flatnonzero((folds == fold) & (tasks >= 0) & ~np.isnan(labels + logits))
        truth = labels[own] if name in result.source.quantities else labels[own] == 1
        cases = Cases(truth, logits[own], np.ones(len(own)), tasks[own])
        samples.append(resampled_auc(cases, bootstrap.draws))
        holding += tasks_by_class(cases) if np.isfinite(samples[-1][0]) else 0
    return bootstrap.estimate(weighted_mean(np.array(samples)), holding.min())


def _name(result: "HorizonResult") -> str:
    settings, source = result.settings, result.source
    layers = f"layers {', '.join(map(str, settings.layers))}"
    parts = [
        source.model or "activations",
        layers,
        source._site_text(),
        settings._rows_text(),
        settings.probe,
    ]
    return ", ".join(filter(None, parts))


def _verdict(rows: pd.DataFrame) -> str:
    clear = rows[(rows["difference_low"] > 0) | (rows["difference_high"] < 0)]
    findings = [
        f"the first is {'higher' if row['difference'] > 0 else 'lower'} in {row['score']}, "
        f"{cell_text(row, 'difference', '+z.2f')}"
        for _, row in clear.iterrows()
    ]
    text = "; ".join(findings) or "no clear difference"
    return f"{text[0].upper()}{text[1:]}."
