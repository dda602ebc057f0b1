"""A result in plain words: a sentence for each property, and one table."""

from typing import Any

import numpy as np
import pandas as pd

from latentprog._results import MISSING, Summary, cell_text
from latentprog.horizon.controlled import PROBE
from latentprog.horizon.horizons import (
    EARLIER_RELEASE,
    TASKS_TO_HALVE,
    UNMATCHED,
    open_gain,
    phrase,
    read_ending,
    read_horizon,
    rows_of,
)
from latentprog.horizon.settings import Settings
from latentprog.horizon.source import Source
from latentprog.horizon.table import BY_LAYER
from latentprog.metrics.bootstrap import UNDERPOWERED_TASKS

OPEN_GAIN = "open gain"
COLUMNS = ["property", "layer", "AUC now", "controlled", "matched", "pooled", OPEN_GAIN]


def summarize(
    scores: pd.DataFrame, settings: Settings, source: Source, folds: int, layers: dict[str, str]
) -> Summary:
    """`layers` says which layer was chosen for each property."""
    probe = f", probed with {settings.probe}" if settings.probe else ""
    which = ", ".join(filter(None, [settings._rows_text(), source._site_text()]))
    rows_read = f"{source.n_rows:,} rows" + f" ({which})" * bool(which)
    heading = (
        f"{source.model or 'Activations'}: {source.n_runs:,} runs of {source.n_tasks:,} tasks, "
        f"{rows_read}, {f'{folds} folds' if folds > 1 else 'one split'}{probe}"
    )
    sentences, rows = [], []
    for name in settings.properties:
        own = scores[scores["property"] == name]
        is_outcome = name in source.outcomes and settings.matched
        sentence, row = _outcome(own) if is_outcome else _property(own, settings, source, name)
        sentences.append(f"{name}: {sentence}")
        rows.append({"property": name, "layer": layers[name]} | row)
    table = pd.DataFrame(rows, columns=COLUMNS).dropna(axis="columns", how="all")
    notes = _notes(scores, table, settings, source)
    cautions = source.cautions()
    if settings.k_max and not (scores["analysis"] == "controlled").any():
        because = "" if settings.matched else f", as {UNMATCHED}"
        cautions.append(f"It has no controlled horizon{because}, so it cannot show look-ahead.")
    return Summary([heading, *cautions, "", *sentences], table, notes)


def _property(
    table: pd.DataFrame, settings: Settings, source: Source, name: str
) -> tuple[str, dict[str, Any]]:
    now = rows_of(table, "current").iloc[0]
    sentence = _present(now, table[table["analysis"] == "current"])
    row = {"AUC now": cell_text(now, "auc") + _mark(now)}
    if not settings.k_max:
        return sentence, row
    horizon = read_horizon(table, settings, source, name)
    ending = read_ending(table, settings, source, name)
    row |= {
        "controlled": _steps(horizon.controlled, horizon.controlled_is_lower_bound),
        "matched": _steps(horizon.matched, horizon.matched_is_lower_bound),
        "pooled": _steps(horizon.pooled, horizon.pooled_is_lower_bound),
    }
    if ending.explanation in (UNMATCHED, EARLIER_RELEASE):  # said once, for all properties
        return sentence, row | {"controlled": None}
    if ending.steps is None:
        return f"{sentence} The controlled horizon is undefined: {horizon.reason}.", row
    if ending.largest_gain is not None:
        row[OPEN_GAIN] = f"{ending.largest_gain:.3f} at k={ending.steps + 1}"
    if ending.steps:
        count = (
            f"{'at least ' * ending.is_lower_bound}{ending.steps} step{'s' * (ending.steps > 1)}"
        )
        return f"{sentence} Looks {count} ahead, beyond the observer.", row
    if not ending.beyond:
        return f"{sentence} There are too few matched runs to test for look-ahead.", row
    caveat = " shows in so few tasks" * ending.is_lower_bound
    return f"{sentence} No look-ahead beyond {ending.beyond}{caveat}.", row


def _present(now: Any, rows: pd.DataFrame) -> str:
    if np.isnan(now["auc"]):
        return f"The AUC now is undefined: {now['reason']}."
    auc = f"(AUC {now['auc']:.2f})"
    if np.isnan(now["auc_low"]):
        return f"There are too few test tasks to judge its reading of the present program {auc}."
    if now["auc_low"] <= 0.5:
        return f"Does not clearly read the present program {auc}."
    return f"Reads the present program {auc}{_against_baselines(rows)}."


def _against_baselines(rows: pd.DataFrame) -> str:
    """A clause on the strongest baseline that the probe does not clearly beat."""
    baselines = rows[~rows["predictor"].isin([PROBE, BY_LAYER])].dropna(subset="auc")
    unbeaten = baselines[~(baselines["lead_low"] > 0)]
    if unbeaten.empty:
        return ", and better than any baseline" * bool(len(baselines))
    best = unbeaten.iloc[unbeaten["auc"].argmax()]
    verdict = "not clearly better" if best["lead"] > 0 else "no better"
    return f", but {verdict} than {phrase(best['predictor'])} ({best['auc']:.2f})"


def _outcome(table: pd.DataFrame) -> tuple[str, dict[str, Any]]:
    overall, within = (rows_of(table, analysis).iloc[0] for analysis in ("current", "matched"))
    steps = table[(table["analysis"] == "controlled") & (table["k"] == 0)]
    shown, pairs = (overall, "all pairs") if np.isnan(within["auc"]) else (within, "in a task")
    row: dict[str, Any] = {"AUC now": f"{cell_text(shown, 'auc')} {pairs}{_mark(shown)}"}
    if (bound := open_gain(steps)) is not None:
        row[OPEN_GAIN] = f"{bound:.3f}"
    auc = f"(AUC {within['auc']:.2f})"
    if np.isnan(within["auc_low"]):
        finding = f"Whether it tells a task's runs apart is undefined: {within['reason']}"
    elif within["auc_low"] <= 0.5:
        finding = f"Does not clearly tell which of a task's runs has this outcome {auc}"
    else:
        beyond = "beyond" if (steps["gain_low"] > 0).any() else "but not clearly beyond"
        finding = f"Tells which of a task's runs has this outcome {auc}, {beyond} the observer"
    if np.isnan(overall["auc"]):
        return f"{finding}.", row
    rivals = _against_baselines(table[table["analysis"] == "current"]) * bool(
        overall["auc_low"] > 0.5
    )
    inflated = (
        f"Over all pairs, which the tasks' difficulty inflates, the AUC is {overall['auc']:.2f}"
    )
    return f"{finding}. {inflated}{rivals}.", row


def _notes(
    scores: pd.DataFrame, table: pd.DataFrame, settings: Settings, source: Source
) -> list[str]:
    notes = ["Brackets are 95% intervals over test tasks."]
    if "pooled" in table:
        notes[0] += f" Horizons are in steps, up to k_max={settings.k_max}; ≥ marks a lower bound."
    if "controlled" in table:
        notes[0] += (
            " Report the controlled one: it counts only what the probe adds to an observer that "
            "has the transcript and the present program, but no activations."
        )
    if source.outcomes and settings.matched:
        notes.append(
            f"An outcome is constant over a run, so it has no horizon. result.by_step("
            f"{source.outcomes[0]!r}) tells how early it can be read."
        )
    if source.quantities:
        notes.append(
            f"For the quantities ({', '.join(source.quantities)}), the probe is ridge regression "
            "and each AUC is a rank concordance. Matched runs also share the present value. "
            "Calibration, the same-outcome analysis and stopping rules do not apply."
        )
    if source.is_pooled and settings.rows == "step_last":
        notes.append("The store is pooled, so a step's last row is the mean of its last kind.")
    if OPEN_GAIN in table:
        notes.append(
            "The open gain is the most that the probe may still add to the observer's AUC. About "
            f"{TASKS_TO_HALVE * source.n_tasks:,} tasks would halve it."
        )
    for name in settings.own_baselines:
        now = scores[(scores["predictor"] == name) & (scores["k"] == 0)]
        is_within = now["property"].isin(source.outcomes) & settings.matched
        now = now[now["analysis"] == np.where(is_within, "matched", "current")]
        found = [f"{cell_text(row, 'auc')} for {row['property']}" for _, row in now.iterrows()]
        notes.append(f"The baseline “{name}” has an AUC now of {', '.join(found)}.")
    if table.drop(columns="property").map(lambda cell: str(cell).endswith("*")).any(axis=None):
        notes.append(f"* Fewer than {UNDERPOWERED_TASKS} test tasks hold one of the classes there.")
    if settings.matched and source.has_text is False:
        notes.append("The runs have no text, so the observer could not read any.")
    if settings.k_max and source.n_runs == source.n_tasks:
        notes.append(
            f"There is one rollout a task ({source.n_runs} runs), and matching needs more."
        )
    if unconverged := (~scores["converged"]).sum():
        notes.append(f"{unconverged} cells did not converge: see the table's `converged` column.")
    return notes


def _mark(row: Any) -> str:
    return " *" * bool(row["underpowered"] and not np.isnan(row["auc"]))


def _steps(steps: int | None, is_lower_bound: bool) -> str:
    return MISSING if steps is None else f"{'≥ ' * is_lower_bound}{steps}"
