"""Reading the three horizons off a result's table, and saying what ends the controlled one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latentprog._results import cell_text
from latentprog.horizon.baselines import LAST_OUTPUT, POSITION
from latentprog.horizon.controlled import BOTH, OBSERVER, PROBE
from latentprog.horizon.observer import CONFIDENCE, PROGRAM, REPLY, TRANSCRIPT
from latentprog.horizon.settings import Settings
from latentprog.horizon.source import Source

# An interval narrows with the root of the number of tasks.
TASKS_TO_HALVE = 4
UNMATCHED = "the sweep ran with matched=False"
EARLIER_RELEASE = "this result is from an earlier release, and has no controlled horizon"
_PHRASES = {
    POSITION.name: "position and length",
    PROGRAM: "the present program",
    LAST_OUTPUT.name: "the last output",
    REPLY: "its own reply",
    TRANSCRIPT: "the transcript of each reply and output",
    CONFIDENCE: "its own log-probabilities",
}


@dataclass(frozen=True)
class Horizon:
    """How many steps ahead a probe tells a property, under ever stricter controls.

    None means undefined, and `reason` then says why.

    Attributes:
        pooled: The paper's horizon. Labels that persist and tasks that are easy lengthen it.
        matched: The horizon between rollouts of the same task and writer at the same step. A state
            that echoes the transcript, or holds a trait of the run, lengthens it.
        layer: The layer of the current-state and pooled probes.
        matched_layer: The layer of the matched and controlled analyses.
        pooled_is_lower_bound: It reached `k_max`, or the next k is underpowered.
        matched_is_lower_bound: Likewise.
        reason: Why a horizon is undefined.
        controlled: The headline. At every k up to it, the probe tells matched runs apart, adds to
            an observer that has no activations, and does both with what is new at each step.
        controlled_is_lower_bound: It reached `k_max`, or the next k is underpowered.
        explained_by: In words, which test failed at the next k, and what accounts for the rest.
        largest_gain: The largest gain in AUC over the observer that the data leave open at the
            next k. It is None where there is no interval.
        tasks_to_halve: About how many tasks a study would need to halve `largest_gain`.
    """

    pooled: int | None
    matched: int | None
    layer: int
    matched_layer: int | None
    pooled_is_lower_bound: bool
    matched_is_lower_bound: bool
    reason: str | None
    controlled: int | None
    controlled_is_lower_bound: bool
    explained_by: str
    largest_gain: float | None
    tasks_to_halve: int | None


class Ending(NamedTuple):
    """Where the controlled horizon ends.

    Attributes:
        beyond: What accounts for the next k, as a short phrase. It is empty if nothing does.
    """

    steps: int | None
    explanation: str
    is_lower_bound: bool = False
    beyond: str = ""
    largest_gain: float | None = None


def read_horizon(table: pd.DataFrame, settings: Settings, source: Source, name: str) -> Horizon:
    """`table` holds this property's rows."""
    pooled_rows, matched_rows = (rows_of(table, analysis) for analysis in ("pooled", "matched"))
    position = rows_of(table, "matched", POSITION.name)
    is_only_position = (position["auc"] > 0.5) & ~(position["lead_low"] > 0)
    pooled, pooled_is_bound, pooled_reason = _read(pooled_rows, False)
    matched, matched_is_bound, matched_reason = _read(matched_rows, is_only_position)
    ending = read_ending(table, settings, source, name)
    reason = ending.explanation if ending.steps is None else None
    if name not in source.outcomes:
        reason = pooled_reason or matched_reason or reason
    return Horizon(
        pooled=pooled,
        matched=matched,
        layer=int(pooled_rows["layer"].iloc[0]),
        matched_layer=int(matched_rows["layer"].iloc[0]) if len(matched_rows) else None,
        pooled_is_lower_bound=pooled_is_bound,
        matched_is_lower_bound=matched_is_bound,
        reason=reason,
        controlled=ending.steps,
        controlled_is_lower_bound=ending.is_lower_bound,
        explained_by=ending.explanation,
        largest_gain=ending.largest_gain,
        tasks_to_halve=None if ending.largest_gain is None else TASKS_TO_HALVE * source.n_tasks,
    )


def read_ending(table: pd.DataFrame, settings: Settings, source: Source, name: str) -> Ending:
    scores, news = rows_of(table, "controlled"), rows_of(table, "news")
    if not settings.matched:
        return Ending(None, UNMATCHED)
    if scores.empty:
        return Ending(None, EARLIER_RELEASE)
    if name in source.outcomes:
        return Ending(None, f"an outcome is constant over a run: see result.by_step({name!r})")
    if settings.k_max and np.isnan(scores["auc"].loc[1]):
        return Ending(None, str(scores["reason"].loc[1]))
    for k in range(1, settings.k_max + 1):
        for analysis, row in (("controlled", scores.loc[k]), ("news", news.loc[k])):
            if not (row["auc_low"] > 0.5 and row["gain_low"] > 0):
                at_k = table[(table["analysis"] == analysis) & (table["k"] == k)]
                beyond, why = _failure(row, at_k, settings)
                bound = open_gain(at_k)
                explanation = f"At k={k}, {why}."
                if bound is not None:
                    explanation += (
                        f" A gain of up to {bound:.3f} in AUC remains possible, and about "
                        f"{TASKS_TO_HALVE * source.n_tasks:,} tasks would halve that."
                    )
                return Ending(k - 1, explanation, bool(row["underpowered"]), beyond, bound)
    explanation = f"Nothing ends it: no test fails up to k_max={settings.k_max}."
    return Ending(settings.k_max, explanation, is_lower_bound=True)


def open_gain(rows: pd.DataFrame) -> float | None:
    """The largest gain that the data leave open, from all the predictors' rows of one cell."""
    probe, observer = (rows[rows["predictor"] == name].iloc[0] for name in (PROBE, OBSERVER))
    if np.isnan(probe["gain_high"]):
        return None
    bounds = [
        # A loss is only the cost of fitting one more weight, so the interval is moved up to 0.
        probe["gain_high"] - min(probe["gain"], 0),
        # The best combination is at least as good as the probe alone.
        observer["lead_high"],
        # Resamples cannot show a change that no test pair happened to have: the rule of three.
        3 / probe["rows"],
    ]
    return float(max(bounds))


def rows_of(table: pd.DataFrame, analysis: str, predictor: str = PROBE) -> pd.DataFrame:
    """One predictor's rows among a property's, by k."""
    return table[(table["analysis"] == analysis) & (table["predictor"] == predictor)].set_index("k")


def phrase(name: str) -> str:
    """A member of the observer, or a baseline, as part of a sentence."""
    return _PHRASES.get(name, f"the baseline “{name}”")


def _failure(row: Any, at_k: pd.DataFrame, settings: Settings) -> tuple[str, str]:
    """What accounts for a probe that fails, as a phrase, and which test it failed, as a clause."""
    is_news, auc = row["analysis"] == "news", cell_text(row, "auc")
    if np.isnan(row["auc_low"]) or (row["auc_low"] > 0.5 and np.isnan(row["gain_low"])):
        return "", f"the test cannot be made ({row['reason']})"
    if row["auc_low"] <= 0.5 and is_news:
        return "a constant trait of the run", (
            "the probe fails the timed test: what is new in its score does not tell matched runs "
            f"apart (AUC {auc}), so a constant trait of the run may account for the rest"
        )
    if row["auc_low"] <= 0.5:
        return f"the {settings._matched_on()}", (
            "the probe fails the matched test: it does not tell apart runs of the same "
            f"{settings._matched_on()} (AUC {auc}). Those, and labels that persist, may account "
            "for any pooled AUC"
        )
    members = at_k[~at_k["predictor"].isin([PROBE, OBSERVER, BOTH])].dropna(subset="auc")
    subject = "the probe fails the timed test: what is new in its score" if is_news else "the probe"
    why = f"{subject} does not clearly add to the observer (gain {cell_text(row, 'gain', '+z.3f')})"
    if members.empty:
        return "the observer", why
    best = members.iloc[members["auc"].argmax()]
    return phrase(best["predictor"]), (
        f"{why}, whose strongest member is {phrase(best['predictor'])} (AUC {best['auc']:.2f}, "
        f"against the probe's {row['auc']:.2f})"
    )


def _read(
    rows: pd.DataFrame, is_confounded: "pd.Series[bool] | bool"
) -> tuple[int | None, bool, str | None]:
    """The horizon, whether it is a lower bound, and why it is undefined. `rows` go by k."""
    ahead = rows.iloc[1:]
    if rows.empty:
        return None, False, UNMATCHED
    if len(ahead) and np.isnan(ahead["auc"].iloc[0]):
        return None, False, ahead["reason"].iloc[0]
    counts = (rows["auc_low"] > 0.5) & np.logical_not(is_confounded)
    horizon = int(counts.iloc[1:].cummin().sum())
    return horizon, horizon == len(ahead) or bool(ahead["underpowered"].iloc[horizon]), None
