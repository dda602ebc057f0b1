"""A study's comparisons in words, for the terminal and the report."""

import textwrap
from collections.abc import Iterator

import pandas as pd

from latentprog._results import Summary, aligned, interval_text
from latentprog.equivalence.design import StudyInfo
from latentprog.equivalence.tables import ESTIMATE, GAIN, QUESTION, describe
from latentprog.metrics.bootstrap import UNDERPOWERED_TASKS

METRIC_NAMES = {
    "recall": "Recall@k",
    "two_way": "Two-way choice",
    "top1": "Cross-language top-1",
    "clsa": "CLSA",
    "rsa": "RSA",
    "cka": "CKA",
}
_HOW_TO_GET = {
    "layer 0": "the embeddings lack that layer",
    "tf-idf": "the embeddings have no prompts",
    "random model": "pass random_model= to run",
}


def summarize(info: StudyInfo, comparisons: pd.DataFrame, scores: pd.DataFrame) -> str:
    parts = ["\n".join([overview(info), *cautions(info, scores)])]
    for title, verdict, table in sections(comparisons):
        parts.append(f"{title}: {verdict}\n{textwrap.indent(aligned(table), '  ')}")
    return "\n\n".join(parts)


def verdicts(info: StudyInfo, comparisons: pd.DataFrame, scores: pd.DataFrame) -> Summary:
    """As `summarize`, with each question's main score in place of its table."""
    answers = [(title, rows["score"][0], verdict) for title, verdict, rows in sections(comparisons)]
    table = pd.DataFrame(answers, columns=["question", "score", "against the baselines"])
    return Summary([overview(info), *cautions(info, scores)], table)


def overview(info: StudyInfo) -> str:
    sizes = ", ".join(f"{len(tasks)} {part}" for part, tasks in info.split.items())
    return (
        f"{info.model}: {info.programs:,} programs in {', '.join(info.languages)}. "
        f"Tasks: {sizes}. Brackets are 95% intervals over tasks."
    )


def cautions(info: StudyInfo, scores: pd.DataFrame) -> list[str]:
    missing = [name for name in _HOW_TO_GET if name not in set(scores["features"])]
    notes = [f"Baseline not available: {name} ({_HOW_TO_GET[name]})." for name in missing]
    if (tested := len(info.split["test"])) < UNDERPOWERED_TASKS:
        notes.append(f"Underpowered: {tested} test tasks, fewer than {UNDERPOWERED_TASKS}.")
    return notes


def sections(comparisons: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """For each question: its title, the answer in a sentence, and its table as text."""
    for (metric, hold_out, language), rows in comparisons.groupby(QUESTION, sort=False):
        held_out = {
            "task+language": f", unseen tasks in unseen {language}",
            "language": f", seen tasks in unseen {language}",
            "task": ", unseen tasks",
        }
        table = [
            {
                "candidate": describe(row),
                "layer": "" if pd.isna(row["layer"]) else str(row["layer"]),
                "readout": row["readout"],
                "score": _estimate(row, ESTIMATE, ""),
                "gain over it": _estimate(row, GAIN, "+") if row["role"] == "baseline" else "",
            }
            for _, row in rows.iterrows()
        ]
        title = METRIC_NAMES[str(metric)] + held_out.get(str(hold_out), "")
        yield title, _verdict(rows), pd.DataFrame(table)


def _verdict(rows: pd.DataFrame) -> str:
    if len(rows) == 1:
        return "no baseline to compare with."
    best = rows.iloc[1]
    if pd.isna(best["gain_low"]):
        return f"{best['gain']:+.3f} on the best baseline, with too few tasks for an interval."
    relation = "not separable from"
    if best["gain_low"] > 0 or best["gain_high"] < 0:
        relation = "above" if best["gain_low"] > 0 else "below"
    return f"{relation} the best baseline, {_estimate(best, GAIN, '+')}."


def _estimate(row: pd.Series, columns: list[str], sign: str) -> str:
    value, low, high = row[columns]
    return interval_text(value, low, high, f"{sign}.3f")
