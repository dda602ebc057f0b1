"""What the chosen probes say along the runs: at each step, and row by row in a few examples."""

from dataclasses import dataclass, field
from typing import Self, cast

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import expit

from latentprog.horizon.features import Units
from latentprog.horizon.fold import FoldProbes, FoldTrainer, Study
from latentprog.horizon.targets import Target
from latentprog.horizon.timeline import Part, labels_or_unknown
from latentprog.metrics.ranking import matched_wins
from latentprog.probes.attending import row_shares
from latentprog.probes.fits import AttentionFit
from latentprog.probes.learners import Targets
from latentprog.trajectories import Trajectory

EXAMPLE_CHARACTERS = 100_000
EXAMPLE_RUNS = 12


@dataclass(frozen=True)
class ExampleStep:
    """One step of an `ExampleRun`.

    Attributes:
        pieces: What the model wrote. Each row has the piece that it was the first to read, and one
            more holds what no row read. If the store does not know the rows' text, it is one piece.
        output: What the tools answered.
        is_edit: Whether the step changed the program.
        probabilities: For each property, the probe's probability at each row.
        labels: For each property, the true label.
        attention: For each property, each row's share of an attention probe's attention. The step
            then has one probability.
    """

    pieces: list[str]
    output: str
    is_edit: bool
    probabilities: dict[str, list[float]]
    labels: dict[str, int | None]
    attention: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class ExampleRun:
    """A test run with the probes' reading of it, and each label after its last step."""

    id: str
    task_id: str
    prompt: str
    steps: list[ExampleStep]
    final_labels: dict[str, int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Readings:
    """The scores of one fold's chosen probes. NaN means no row, or no probe.

    Attributes:
        probabilities: The current-state probes' mean probability or value, on held-out steps.
        test_logits: Their logits.
        step_logits: The matched probes' mean logit.
        wins, pairs: The matched probes' tallies of rows, for each test task.
    """

    probabilities: Float[np.ndarray, "property step"]
    test_logits: Float[np.ndarray, "property row"]
    step_logits: Float[np.ndarray, "matched step"]
    wins: Float[np.ndarray, "matched task"]
    pairs: Float[np.ndarray, "matched task"]

    @classmethod
    def of(cls, trainer: FoldTrainer, probes: FoldProbes) -> Self:
        study, grader, test = trainer.study, trainer.grader, trainer.test
        current, matched = (targets_of(study, analysis) for analysis in ("current", "matched"))
        n_steps, n_tasks = len(study.timeline.t), grader.draws.shape[1]
        self = cls(
            np.full((len(current), n_steps), np.nan),
            np.full((len(current), len(test.step_of_row)), np.nan, np.float32),
            np.full((len(matched), n_steps), np.nan, np.float32),
            np.zeros((len(matched), n_tasks)),
            np.zeros((len(matched), n_tasks)),
        )

        def keep(target: int, logits: Float[np.ndarray, " row"], chunk: Part, part: Part) -> None:
            n_rows = study.timeline.n_rows[chunk.steps]
            if target in matched:
                place = np.searchsorted(matched, target)
                self.step_logits[place, chunk.steps] = _step_means(logits, n_rows)
                if part is test and not np.isnan(logits[0]):
                    cases = grader.cases(target, logits, Units.rows_of(chunk))
                    wins, pairs = matched_wins(cases, n_tasks)
                    self.wins[place] += wins
                    self.pairs[place] += pairs
            elif part is not trainer.train:
                place = np.searchsorted(current, target)
                said = logits if trainer.truth.is_real[target] else expit(logits)
                self.probabilities[place, chunk.steps] = _step_means(said, n_rows)
                if part is test:
                    self.test_logits[place, np.isin(test.step_of_row, chunk.steps)] = logits

        for layer, targets in probes.by_layer(np.union1d(current, matched)):
            for batch, fit in trainer.probes_at(layer, probes.fits[layer], targets):
                # The observer learns to imitate the matched probes on the training steps.
                parts = [trainer.train] * bool(np.isin(batch, matched).any())
                for part in (*parts, trainer.validation, test):
                    for chunk in study.timeline.chunks(part):
                        rows = trainer.activations(layer)(chunk).rows(study.device, memory_gb=0)
                        for target, logits in zip(batch, fit.logits(rows), strict=True):
                            keep(target, logits, chunk, part)
        return self

    def step_scores(self, trainer: FoldTrainer) -> pd.DataFrame:
        """The mean probability at each held-out step, beside its label and its run's outcome."""
        timeline, frames = trainer.study.timeline, []
        for part_name, part in (("validation", trainer.validation), ("test", trainer.test)):
            steps, runs = part.steps, [timeline.runs[run] for run in part.runs]
            place = np.searchsorted(part.runs, timeline.run[steps])
            for name, probabilities in zip(timeline.labels, self.probabilities, strict=True):
                outcomes = [labels_or_unknown(run, name, "same_step")[-1] for run in runs]
                columns = {
                    "property": name,
                    "task": np.array([run.task_id for run in runs], dtype=str)[place],
                    "run": np.array([run.id for run in runs], dtype=str)[place],
                    "step": timeline.t[steps],
                    "rows": timeline.n_rows[steps],
                    "tokens": timeline.sizes.written[steps],
                    "probability": probabilities[steps],
                    "label": timeline.labels[name][steps],
                    "outcome": np.array(outcomes, dtype=float)[place],
                }
                frames.append(pd.DataFrame(columns).assign(part=part_name))
        return pd.concat(frames).assign(fold=trainer.number)

    def example(
        self, trainer: FoldTrainer, probes: FoldProbes, number: int, run: Trajectory
    ) -> ExampleRun:
        """A reading of the binary properties of the test run at this place in the timeline."""
        timeline = trainer.study.timeline
        own = timeline.first_step[number] + np.arange(run.n_steps + 1)
        bounds = np.searchsorted(trainer.test.step_of_row, own)
        logits = dict(zip(timeline.labels, self.test_logits, strict=True))
        names = [name for name in timeline.labels if name not in timeline.quantities]
        probed = [name for name in names if not np.isnan(logits[name][0])]
        shares = {n: _attention(trainer, probes, n, number) for n in probed if timeline.attends}
        steps = [
            ExampleStep(
                pieces=pieces,
                output=_abridged(step.output),
                is_edit=t in run.edit_steps,
                probabilities={
                    n: _rounded(expit(logits[n][bounds[t] : bounds[t + 1]])) for n in probed
                },
                labels={name: _label(timeline.labels[name][own[t]]) for name in names},
                attention={name: _rounded(by_step[t]) for name, by_step in shares.items()},
            )
            for t, (step, pieces) in enumerate(
                zip(run.steps, trainer.study.rows.pieces(run), strict=True)
            )
        ]
        # A label that was given by step says nothing of what follows the last one.
        final = {
            name: _label(labels_or_unknown(run, name, "same_step")[-1])
            for name in names
            if name not in run.step_labels
        }
        return ExampleRun(run.id, str(run.task_id), _abridged(run.prompt), steps, final)


def targets_of(study: Study, analysis: str) -> Targets:
    return np.flatnonzero([target.analysis == analysis for target in study.targets])


def choose_examples(study: Study) -> list[int]:
    """Test runs from different tasks, with the most label changes first."""
    timeline = study.timeline
    tested = timeline.part(task for fold in study.split for task in fold.test).runs
    changes = sum(
        np.abs(np.diff(labels, prepend=np.nan)) > 0 for labels in timeline.labels.values()
    )
    by_run = np.bincount(timeline.run, changes * (timeline.t > 0), len(timeline.runs))
    ranked = pd.Series(tested[np.argsort(-by_run[tested], kind="stable")])
    rank_in_task = ranked.groupby(timeline.task_of_run[ranked]).cumcount()
    return [int(run) for run in ranked[rank_in_task.argsort(kind="stable")][:EXAMPLE_RUNS]]


def _attention(
    trainer: FoldTrainer, probes: FoldProbes, name: str, run: int
) -> list[Float[np.ndarray, " row"]]:
    """For each step of a run, where the current-state probe attends."""
    study, target = trainer.study, trainer.targets.index(Target(name, "current", 0))
    layer, steps = int(probes.layers[target]), np.flatnonzero(study.timeline.run == run)
    rows = trainer.activations(layer)(study.timeline.part_of(steps)).rows(study.device, memory_gb=0)
    shares = row_shares(rows, cast(AttentionFit, probes.fits[layer]).query[[target]])[0]
    return np.split(shares, study.timeline.sizes.rows[steps].cumsum()[:-1])


def _rounded(values: np.ndarray) -> list[float]:
    return list(values.astype(float).round(3).tolist())


def _step_means(
    values: Float[np.ndarray, " row"], n_rows: Int[np.ndarray, " step"]
) -> Float[np.ndarray, " step"]:
    return np.asarray(np.add.reduceat(values, n_rows.cumsum() - n_rows, dtype=float) / n_rows)


def _abridged(text: str) -> str:
    """One huge output must not make a result and its report huge."""
    if (excess := len(text) - EXAMPLE_CHARACTERS) <= 0:
        return text
    half = EXAMPLE_CHARACTERS // 2
    return f"{text[:half]}\n[{excess:,} characters are left out]\n{text[-half:]}"


def _label(value: float) -> int | None:
    return None if np.isnan(value) else int(value)
