"""What giving up early saves, and what it costs, on a sweep's held-out runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float

from latentprog._results import Result, Summary, column_texts
from latentprog.horizon import HorizonResult
from latentprog.interventions.agent_monitor import Log
from latentprog.interventions.experiments.held_out import bootstrap_of, held_out_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BUDGETS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5)
N_THRESHOLDS = 50
# A step limit is the rule whose threshold no probability reaches.
PROBE, STEP_LIMIT = "probe", "step limit"


@dataclass(frozen=True)
class StopRule:
    """Give up after any step from `first_step` on whose mean probability is under `threshold`.

    Pass it to `AgentMonitor` as `stop`.
    """

    name: str
    threshold: float
    first_step: int

    def __call__(self, log: Log) -> bool:
        if self.name not in log:
            raise KeyError(f"The rule reads {self.name!r}, but the monitor has {list(log)}.")
        *earlier, latest = log[self.name]
        return len(earlier) >= self.first_step and latest is not None and latest < self.threshold


@dataclass(frozen=True, repr=False, eq=False)
class EarlyStopping(Result):
    """The curve of tokens saved against solved runs lost. Print it for a summary.

    Attributes:
        name: The property.
        fold: The fold of `result.probe(name)`.
        cautions: What the sweep did not see.
    """

    _file_name = "early_stopping.safetensors"

    name: str
    _rules: list[tuple[int, float, StopRule]]
    fold: int
    cautions: list[str]
    _table: pd.DataFrame

    @property
    def rules(self) -> dict[tuple[int, float], StopRule]:
        """The probe's rule for each fold and budget."""
        return {(fold, budget): rule for fold, budget, rule in self._rules}

    def to_frame(self) -> pd.DataFrame:
        """For each `rule` and `budget`, the shares `saved` and `lost` on the test runs."""
        return self._table.copy()

    def rule(self, budget: float) -> StopRule:
        """The rule for `result.probe(name)` that lost at most `budget` on validation."""
        if (self.fold, budget) not in self.rules:
            budgets = [own for fold, own in self.rules if fold == self.fold]
            raise ValueError(f"Rules were chosen for the budgets {budgets}, not {budget}.")
        return self.rules[self.fold, budget]

    def plot(self) -> "Figure":
        """Tokens saved against solved runs lost, a point for each budget."""
        from latentprog.plots.interventions import plot_early_stopping

        return plot_early_stopping(self)

    def _summary(self) -> Summary:
        shares = {"tokens saved": "saved", "solved runs lost": "lost"}
        columns = {text: column_texts(self._table, name) for text, name in shares.items()}
        title = f"Early stopping on {self.name}: test runs, 95% intervals over tasks"
        return Summary([title, *self.cautions], self._table[["rule", "budget"]].assign(**columns))


def early_stopping(
    result: HorizonResult, name: str = "full_correctness", *, budgets: Sequence[float] = BUDGETS
) -> EarlyStopping:
    """Replay held-out runs under rules that give up on a run when its probe is low.

    For each fold and budget, the `StopRule` that saves most on the validation runs, and loses at
    most that share of the solved ones, is applied to the test runs. A plain limit on steps is
    chosen and tested in the same way. A run that is given up counts as unsolved. Savings are
    counted on whole runs, so a sweep of truncated ones is refused.

    Args:
        result: A sweep's.
        name: The property whose probe is read. A run is solved if it ends with the label 1.
        budgets: The shares of solved runs that may be lost on validation.
    """
    if not len(budgets) or not all(0 <= budget <= 1 for budget in budgets):
        raise ValueError(f"budgets must be shares from 0 to 1, not {budgets}.")
    steps = held_out_steps(result, name)
    if (source := result.source).n_cut_runs:
        raise ValueError(
            f"Savings must be counted on whole runs, but {source.n_cut_runs:,} of these "
            f"{source.n_runs:,} were truncated or left out: the rows cover {source.n_steps_seen:,} "
            f"of {source.n_steps:,} steps. Record the runs whole, or sweep only those that are."
        )
    if result.settings.kinds and source.n_steps_seen != source.n_steps:
        raise ValueError(
            f"Savings must be counted on whole runs, but only {source.n_steps_seen:,} of "
            f"{source.n_steps:,} steps have rows of these kinds. Sweep without kinds=."
        )
    budgets = sorted(set(map(float, budgets)))
    rules, frames = [], []
    for fold in steps.loc[steps["part"] == "test", "fold"].unique().tolist():
        own = steps[steps["fold"] == fold]
        validation, test = (own[own["part"] == part] for part in ("validation", "test"))
        replay = _Replay(test)
        for kind in (PROBE, STEP_LIMIT):
            for budget, rule in zip(budgets, _choose(name, validation, kind, budgets), strict=True):
                frames.append(replay.under(rule).assign(rule=kind, budget=budget))
                if kind == PROBE:
                    rules.append((fold, budget, rule))

    tested = pd.concat(frames)
    resamples, rows = bootstrap_of(result, tested.index), []
    for cell, runs in tested.groupby(["rule", "budget"]):
        saved = resamples.share(runs["saved"], runs["rows"], runs.index)
        lost = resamples.share(runs["solved"] & (runs["saved"] > 0), runs["solved"], runs.index)
        rows.append(
            {"rule": cell[0], "budget": cell[1]} | saved.columns("saved") | lost.columns("lost")
        )
    return EarlyStopping(
        name, rules, result.probe_fold(name), source.cautions(), pd.DataFrame(rows)
    )


class _Replay:
    """Runs side by side, step by step. Rows stand for tokens: the stride cancels in a share."""

    def __init__(self, steps: pd.DataFrame) -> None:
        run, t = pd.factorize(steps["run"])[0], steps["step"].to_numpy()
        self._probabilities = np.full((run.max() + 1, t.max() + 1), np.nan)
        self._probabilities[run, t] = steps["probability"]
        rows = np.zeros_like(self._probabilities)
        rows[run, t] = steps.get("tokens", steps["rows"])  # A result of release 0.2 has only rows.
        self._rows_after = rows.sum(1, keepdims=True) - rows.cumsum(1)
        first = steps.drop_duplicates("run").set_index("task")
        self.runs = pd.DataFrame({"solved": first["outcome"] == 1}).assign(rows=rows.sum(1))

    def saved(self, threshold: float) -> Float[np.ndarray, "run first_step"]:
        """The rows never written. A run that has ended by itself saves none and is not lost."""
        if_stopped = np.where(self._probabilities < threshold, self._rows_after, 0)
        # The earliest stop is the one that saves most.
        return np.maximum.accumulate(if_stopped[:, ::-1], axis=1)[:, ::-1]

    def under(self, rule: StopRule) -> pd.DataFrame:
        saved = self.saved(rule.threshold)
        return self.runs.assign(saved=saved[:, min(rule.first_step, saved.shape[1] - 1)])


def _choose(name: str, steps: pd.DataFrame, kind: str, budgets: Sequence[float]) -> list[StopRule]:
    never = StopRule(name, 0.0, 0)
    if not (steps["outcome"] == 1).any():
        # Nothing could be lost here, so nothing shows that any rule is safe.
        return [never] * len(budgets)
    replay = _Replay(steps)
    solved = replay.runs["solved"].to_numpy()
    quantiles = np.quantile(steps["probability"], np.linspace(0, 1, N_THRESHOLDS + 1)[1:])
    candidates = [(0.0, 0.0, never)]
    for threshold in quantiles.tolist() if kind == PROBE else [math.inf]:
        saved = replay.saved(threshold)
        totals = zip(saved.sum(0), (saved[solved] > 0).mean(0), strict=True)
        candidates += [(*pair, StopRule(name, threshold, t)) for t, pair in enumerate(totals)]
    candidates.sort(key=lambda candidate: (-candidate[0], candidate[1]))
    return [next(rule for _, lost, rule in candidates if lost <= budget) for budget in budgets]
