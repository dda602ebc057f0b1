"""A horizon result as one HTML page."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from markupsafe import Markup

from latentprog._files import PathLike
from latentprog._results import cell_text
from latentprog.metrics.bootstrap import UNDERPOWERED_TASKS
from latentprog.plots.calibration import reliability
from latentprog.plots.horizon_comparisons import best_layer_auc
from latentprog.plots.horizon_controls import auc_by_step, gain_by_horizon, three_horizons
from latentprog.plots.horizon_curves import auc_by_horizon, auc_by_layer, matched_auc
from latentprog.plots.horizon_panels import PROBE
from latentprog.plots.page import (
    definitions,
    paragraph,
    picture,
    render,
    subheading,
    summary_blocks,
    table,
    write_page,
)

if TYPE_CHECKING:
    from latentprog.horizon import HorizonResult
    from latentprog.horizon.readings import ExampleRun


def write_report(result: "HorizonResult", path: PathLike) -> Path:
    """Write the summary, figures, baselines, run viewer and settings."""
    sections = {
        "Summary": summary_blocks(result._summary()),
        "The controlled horizon": _controlled(result),
        "Outcomes": _outcomes(result),
        "The current program": _present(result),
        "Future programs": _future(result),
        "Baselines": _baselines(result),
        "Runs": _viewer(result),
        "Settings": _settings(result),
    }
    sections = {heading: blocks for heading, blocks in sections.items() if blocks}
    title = "Latent programming horizons" + (f": {model}" if (model := result.source.model) else "")
    return write_page(path, title, sections, widget="viewer" if "Runs" in sections else None)


def _present(result: "HorizonResult") -> list[Markup]:
    return [
        picture(
            best_layer_auc(result),
            "Each probe at the layer that validation chose, and the baselines on the same test "
            "rows. Here and below, intervals are 95%, over test tasks, and a point is hollow where "
            f"fewer than {UNDERPOWERED_TASKS} test tasks hold one of the classes.",
        ),
        _legend(result),
        picture(auc_by_layer(result), "The probe at each layer, and the strongest baseline."),
        picture(
            reliability(result),
            "Calibration: how often the label is 1, for each tenth of the probe's probability.",
        ),
    ]


def _future(result: "HorizonResult") -> list[Markup]:
    if not result.settings.k_max:
        return [paragraph("The sweep ran with k_max=0, so it did not look ahead.")]
    pooled = picture(
        auc_by_horizon(result),
        "Pooled: the label k steps on, over all runs together. Labels that persist and easy tasks "
        "keep this high with no look-ahead, so read it against the baselines. The strongest "
        "in each panel are named.",
    )
    if not result.settings.matched:
        missing = paragraph("The sweep ran with matched=False, so it has no matched AUC.")
        return [pooled, _legend(result), missing]
    matched = picture(
        matched_auc(result),
        "Matched: which of two rollouts of one task, at one step, first changes its label exactly "
        "k steps on. Persistence, task difficulty and step number score 0.5 here. “Same outcome” "
        "keeps the pairs that also end on the same label. At k=0 the pairs differ in their label "
        "now.",
    )
    return [matched, pooled, _legend(result)]


def _controlled(result: "HorizonResult") -> list[Markup]:
    names = [name for name in result.settings.properties if name not in result.source.outcomes]
    if not (names and result.settings.k_max and result.observer):
        return []
    blocks = [
        picture(
            three_horizons(result),
            "Each bar is a horizon under stricter controls than the one above it. The hatched part "
            "is what those controls removed. The last bar names what accounts for its next k.",
        ),
        picture(
            gain_by_horizon(result),
            "The gain is the matched AUC of the observer with the probe, less that of the observer "
            "alone. The news is the probe's score less its mean over the run's earlier steps, so a "
            "constant trait of the run cancels in it. Look-ahead needs both gains above 0.",
        ),
    ]
    described = {
        PROBE: "The mean logit of the step's rows.",
        "observer": "The members below, combined on validation tasks.",
        "observer and probe": "The same combination, with the probe added.",
    } | result.observer
    for name in names:
        horizon = result.horizon(name)
        k = min((horizon.controlled or 0) + 1, result.settings.k_max)
        columns = {f"matched AUC, {k=}": ("controlled", k), f"as news, {k=}": ("news", k)}
        blocks += [subheading(name), paragraph(horizon.explained_by)]
        blocks += _rivals(result, name, described, columns, with_leads=False)
    return blocks


def _outcomes(result: "HorizonResult") -> list[Markup]:
    blocks = []
    for name in dict.fromkeys(result._outcome_steps.get("property", ())):
        outcome = result.by_step(name)
        caption = "At each step, between the runs that are still going and have rows there."
        blocks += [*summary_blocks(outcome._summary()), picture(auc_by_step(outcome), caption)]
    return blocks


def _baselines(result: "HorizonResult") -> list[Markup]:
    if not result.settings.baselines:
        return [paragraph("The sweep ran with baselines=False.")]
    blocks = [
        paragraph(
            "The lead is the probe's AUC less the baseline's, on the same resamples of test tasks. "
            f"* marks a column in which fewer than {UNDERPOWERED_TASKS} tasks hold one of the "
            "classes. Persistence and current state are forecasts, so they have no score now. "
            "result.to_frame() has every k."
        )
    ]
    described = {PROBE: "The probe, at the layer that validation chose."} | result.baselines
    columns = {"now": ("current", 0), "pooled, k=1": ("pooled", 1), "matched, k=1": ("matched", 1)}
    for name in result.settings.properties:
        blocks += [subheading(name), *_rivals(result, name, described, columns, with_leads=True)]
    return blocks


def _rivals(
    result: "HorizonResult",
    name: str,
    described: Mapping[str, str],
    wanted: Mapping[str, tuple[str, int]],
    with_leads: bool,
) -> list[Markup]:
    """A row for each predictor with what it is, a column for each wanted cell, and the gaps."""
    scores = result.scores
    scores = scores[(scores["property"] == name) & scores["predictor"].isin(list(described))]
    columns = {}
    missing: dict[str, dict[str, None]] = {}
    for title, (analysis, k) in wanted.items():
        rows = scores[(scores["analysis"] == analysis) & (scores["k"] == k)].set_index("predictor")
        if rows.empty:
            continue
        marked = title + "*" * bool(rows["underpowered"].iloc[0])
        columns["AUC " * with_leads + marked] = rows.apply(cell_text, axis=1, args=("auc",))
        if with_leads:
            columns[f"lead {marked}"] = rows.apply(cell_text, axis=1, args=("lead", "+z.2f"))
        for predictor, reason in rows["reason"][rows["auc"].isna()].items():
            missing.setdefault(reason, {})[str(predictor)] = None
    frame = pd.DataFrame(columns, index=list(described))
    frame["what it is"] = [text or "A baseline of your own." for text in described.values()]
    notes = [paragraph(f"Dashes for {', '.join(who)}: {why}.") for why, who in missing.items()]
    return [table(frame.reset_index(names="predictor")), *notes]


def _legend(result: "HorizonResult") -> Markup:
    return definitions("What each baseline is", result.baselines)


def _viewer(result: "HorizonResult") -> list[Markup]:
    settings = result.settings
    if not (names := tuple(n for n in settings.properties if n not in result.source.quantities)):
        return []
    runs = [_viewed_run(run, names) for run in result.examples]
    return [
        render(
            "viewer.html",
            properties=names,
            runs=runs,
            timing=settings.timing,
            attends=settings.attends,
        )
    ]


def _viewed_run(run: "ExampleRun", names: tuple[str, ...]) -> dict[str, Any]:
    # Properties go by their place, so that no user's name becomes a key in JavaScript.
    steps = [
        vars(step)
        | {
            "probabilities": [step.probabilities.get(name) for name in names],
            "attention": [step.attention.get(name) for name in names],
            "labels": [step.labels.get(name) for name in names],
        }
        for step in run.steps
    ]
    final = [run.final_labels.get(name) for name in names]
    return vars(run) | {"steps": steps, "final_labels": final}


def _settings(result: "HorizonResult") -> list[Markup]:
    values = asdict(result.source) | asdict(result.settings)
    settings = pd.DataFrame({"setting": list(values), "value": map(_shown, values.values())})
    sizes = pd.DataFrame(
        [(number, *map(len, fold)) for number, fold in enumerate(result.split)],
        columns=["fold", "training tasks", "validation tasks", "test tasks"],
    )
    return [table(settings), table(sizes)]


def _shown(value: object) -> str | None:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {each}" for key, each in value.items()) or "none given"
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return None if value is None else str(value)
