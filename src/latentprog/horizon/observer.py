"""The observer: what can be known of a run without its activations.

Each member, such as the text of the reply, is read in two ways. One reading predicts the label.
The other, its echo, imitates the probe's own score, which needs far fewer runs to learn than a
rare label does. Both are ridge regressions on the differences between matched steps.
"""

import string
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from latentprog.horizon.baselines import LAST_OUTPUT, POSITION, PROMPT, Baseline
from latentprog.horizon.features import FeatureSource, Numbers, StepTable, ramps
from latentprog.horizon.fold import FoldTrainer
from latentprog.horizon.text import Documents, transcript
from latentprog.horizon.timeline import Part, earlier_mean
from latentprog.probes.precision import full_precision
from latentprog.recording import ActivationStore
from latentprog.trajectories import E0_STEP, Step, Timing, Trajectory
from latentprog.trajectories.properties import count_failing

PROGRAM, REPLY, TRANSCRIPT = "present program", "own reply", "transcript so far"
CONFIDENCE = "own confidence"
MEMBERS = {
    POSITION.name: "The lengths of the reply, of the last output and of the run so far.",
    PROGRAM: "Every property's true label now, the failing tests, and the edits so far.",
    LAST_OUTPUT.name: LAST_OUTPUT.description,
    REPLY: "TF-IDF of what the model wrote in this step.",
    TRANSCRIPT: "TF-IDF of the prompt, the replies and the outputs up to this step.",
    CONFIDENCE: "The log-probabilities and entropies of the tokens in this step.",
}
"""The built-in members, each with a sentence that explains it."""

# Validation weighs fits on all features under each penalty, and on the few that correlate best.
PENALTIES = (3.0, 0.3, 0.01)
ROUNDING_A_FEATURE = 1e-5  # a smaller penalty would be lost in float32
FEW_FEATURES = (1, 4, 16, 64)
MOST_NATS = 50  # Servers write -9999 or minus infinity for a token that they could not score.
# Code is told apart by its signs too, which TF-IDF of words would drop.
_SIGNS_AS_WORDS = {ord(sign): f" sign{ord(sign)} " for sign in string.punctuation}
_LENGTHS = f"{POSITION.name} in characters"


def observer_inputs(timing: Timing, store: ActivationStore | None = None) -> list[Baseline]:
    """What the built-in members need from the runs."""
    return [
        POSITION,
        PROMPT,
        LAST_OUTPUT,
        Baseline(REPLY, lambda run: [_reply(s).translate(_SIGNS_AS_WORDS) for s in run.steps]),
        Baseline(_LENGTHS, _lengths),
        Baseline(PROGRAM, partial(_program, timing)),
        Baseline(CONFIDENCE, partial(_confidence, store)),
    ]


def members_of(
    trainer: FoldTrainer,
    sources: Mapping[str, FeatureSource],
    probe: Float[np.ndarray, "target step"],
) -> dict[str, list[StepTable]]:
    """Each member's features, with alternatives for validation to choose from.

    `probe` holds the scores of the matched probes, which point to telling terms in a text.
    """
    timeline, training = trainer.study.timeline, trainer.train
    texts = [sources[name] for name in (PROMPT.name, LAST_OUTPUT.name, REPLY)]
    lengths, program = sources[_LENGTHS], sources[PROGRAM]
    assert isinstance(lengths, Numbers) and isinstance(program, Numbers)
    # An outcome is the future, and no part of the present.
    outcomes = trainer.study.outcomes(trainer.number)
    now = [
        column
        for name, y in timeline.all_labels.items()
        if name not in outcomes
        for column in (_columns_of(y) if name in timeline.quantities else (y == 0, y == 1))
    ]
    labels = np.array(now, np.float32).reshape(len(now), len(timeline.t)).T
    present = [labels, earlier_mean(labels, timeline.run), ramps(program.values)]
    sizes = np.column_stack([lengths.values, timeline.sizes.tokens, timeline.tokens_before])
    members = {
        POSITION.name: [Numbers(ramps(sizes)).table()],
        PROGRAM: [Numbers(np.hstack(present, dtype=np.float32)).table()],
        TRANSCRIPT: transcript([t for t in texts if isinstance(t, Documents)], timeline, training),
    }
    scores = torch.from_numpy(np.nan_to_num(probe[:, training.steps].T))
    scores = within_strata(scores, timeline.stratum[training.steps])
    scores = (scores / scores.square().mean(dim=0).sqrt()).nan_to_num(0, 0, 0)

    def tables(source: FeatureSource) -> list[StepTable]:
        found = source.tables(timeline, training)
        if found and isinstance(source, Documents):
            return [found[0].beside(source.telling(training, scores.numpy()))]
        return found

    names = (*MEMBERS, *trainer.study.settings.own_baselines)
    return {name: members[name] if name in members else tables(sources[name]) for name in names}


class Member(NamedTuple):
    """One member's two readings of each held-out step, for each matched target."""

    score: Float[np.ndarray, "target step"]
    echo: Float[np.ndarray, "target step"]


class MemberFitter:
    """Fits members on a fold's training tasks, and chooses their form on its validation tasks.

    Args:
        targets: The matched targets.
        probe: Their probes' scores.
    """

    def __init__(
        self,
        trainer: FoldTrainer,
        targets: Int[np.ndarray, " target"],
        probe: Float[np.ndarray, "target step"],
    ) -> None:
        self._timeline, self._truth = trainer.study.timeline, trainer.truth
        self._targets, self._probe = targets, probe
        self._train, self._validation, self._test = (
            list(self._timeline.chunks(part))
            for part in (trainer.train, trainer.validation, trainer.test)
        )
        self.held_out = np.union1d(trainer.validation.steps, trainer.test.steps)

    @full_precision()
    def fit(self, tables: Sequence[StepTable]) -> Member | None:
        """None if the member never differs between matched training steps."""
        n_targets = len(self._targets)
        best = np.full((2 * n_targets, 1), -np.inf)
        scores = np.zeros((2 * n_targets, len(self.held_out)), np.float32)
        for table in tables:
            if found := self._weights(table):
                weights, quality = found
                scores = np.where(quality[:, None] > best, self._scores(table, weights), scores)
                best = np.maximum(quality[:, None], best)
        return Member(scores[:n_targets], scores[n_targets:]) if np.isfinite(best).any() else None

    def _weights(self, table: StepTable) -> tuple[Float[Tensor, "d reading"], np.ndarray] | None:
        """The weights of each target's score and then of each echo, and their validation fit."""
        gram, cross, _ = self._moments(table, self._train)
        if not gram.diagonal().any():
            return None
        candidates = _ridge_candidates(gram, cross)
        spread = (candidates * (gram @ candidates)).sum(dim=1, keepdim=True).sqrt()
        candidates = (candidates / spread).nan_to_num_(0, 0, 0)
        gram, cross, noise = self._moments(table, self._validation)
        spread = (candidates * (gram @ candidates)).sum(dim=1).sqrt()
        # A good imitation of the probe may also be the best guess at the label.
        both, spread = torch.cat(candidates.chunk(2, dim=2)), torch.cat(spread.chunk(2, dim=1))
        weights, quality = [], []
        for wanted in (cross / noise).chunk(2, dim=1):
            z = ((both * wanted).sum(dim=1) / spread).nan_to_num(0, 0, 0)
            share = (z * z.abs() / 2).softmax(dim=0)  # by likelihood: a hard choice is noisy
            weights.append((both * share[:, None]).sum(dim=0))
            quality.append(z.amax(dim=0))
        return torch.cat(weights, dim=1), torch.cat(quality).numpy()

    def _moments(
        self, table: StepTable, chunks: Sequence[Part]
    ) -> tuple[Float[Tensor, "d d"], Float[Tensor, "d reading"], Float[Tensor, " reading"]]:
        """Within strata: xᵀx, xᵀy and the spread of y, which is the labels and then the probe."""
        gram = torch.zeros(table.width, table.width)
        cross = torch.zeros(table.width, 2 * len(self._targets))
        squares = torch.zeros(cross.shape[1])
        for chunk in chunks:
            steps, strata = chunk.steps, self._timeline.stratum[chunk.steps]
            x = within_strata(table.look_up(steps), strata).float()
            labels = torch.from_numpy(
                np.stack([self._truth.numbers(t, steps) for t in self._targets], 1)
            )
            at_risk, labels = (~labels.isnan()).double(), labels.nan_to_num()
            usual = _stratum_means(labels, strata) / _stratum_means(at_risk, strata).clamp(min=1e-9)
            probe = torch.from_numpy(np.nan_to_num(self._probe[:, steps].T))
            gram += x.T @ x
            y = torch.cat([(labels - at_risk * usual).float(), within_strata(probe, strata)], dim=1)
            cross += x.T @ y
            squares += y.square().sum(dim=0)
        return gram, cross, (squares / max(sum(len(chunk.steps) for chunk in chunks), 1)).sqrt()

    def _scores(
        self, table: StepTable, weights: Float[Tensor, "d reading"]
    ) -> Float[np.ndarray, "reading step"]:
        scores = np.empty((weights.shape[1], len(self.held_out)), np.float32)
        origin = table.look_up(self._train[0].steps[:1]).double()
        for chunk in (*self._validation, *self._test):
            # In float64, so that equal features get equal scores.
            own = (table.look_up(chunk.steps) - origin) @ weights.double()
            scores[:, np.searchsorted(self.held_out, chunk.steps)] = own.T.numpy()
        return scores


def within_strata(
    values: Float[Tensor, "step column"], strata: Int[np.ndarray, " step"]
) -> Float[Tensor, "step column"]:
    """Values less their stratum's mean. They are exactly 0 in a stratum whose values are equal."""
    _, first, stratum = np.unique(strata, return_index=True, return_inverse=True)
    shifted = values - values[first[stratum]]
    return shifted.sub_(_stratum_means(shifted, strata))


def _ridge_candidates(
    gram: Float[Tensor, "d d"], cross: Float[Tensor, "d reading"]
) -> Float[Tensor, "candidate d reading"]:
    scale = gram.diagonal().rsqrt().nan_to_num(posinf=0)[:, None]
    correlations, cross = gram * scale * scale.T, cross * scale
    candidates = []
    for penalty in PENALTIES:
        ridged = correlations.clone()
        ridged.diagonal().add_(max(penalty, ROUNDING_A_FEATURE * len(gram)))
        factor = torch.linalg.cholesky(ridged)
        candidates.append(torch.cholesky_solve(cross, factor))
    for count in (count for count in FEW_FEATURES if count < len(gram)):
        best = cross.abs().topk(count, dim=0).indices
        among = correlations[best.T[:, :, None], best.T[:, None]] + PENALTIES[-1] * torch.eye(count)
        weights = torch.linalg.solve(among, cross.gather(0, best).T[..., None])[..., 0]
        candidates.append(torch.zeros_like(cross).scatter_(0, best, weights.T))
    return torch.stack(candidates) * scale


def _stratum_means(
    values: Float[Tensor, "step column"], strata: Int[np.ndarray, " step"]
) -> Float[Tensor, "step column"]:
    index = torch.from_numpy(np.unique(strata, return_inverse=True)[1])
    sizes = index.bincount()[:, None]
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, index, values)
    return (sums / sizes)[index]


def _reply(step: Step) -> str:
    """All that the model wrote in a step."""
    calls = [f"{call.name} {_text(call.arguments)}" for call in step.tool_calls if not call.inline]
    return "\n".join(filter(None, [step.reasoning, step.content, *calls]))


def _text(arguments: Mapping[str, object] | str) -> str:
    if isinstance(arguments, str):
        return arguments
    return " ".join(f"{name} {value}" for name, value in arguments.items())


def _columns_of(quantity: Float[np.ndarray, " step"]) -> list[np.ndarray]:
    """Whether it is known, its value, and which deciles it is above, so that a fit can bend."""
    if not (known := quantity[~np.isnan(quantity)]).size:
        return []
    cuts = np.unique(np.quantile(known, np.linspace(0, 1, 11)))[:-1]
    return [
        np.isnan(quantity),
        np.nan_to_num(quantity - known[0]),
        *(quantity > cut for cut in cuts),
    ]


def _confidence(store: ActivationStore | None, run: Trajectory) -> Float[np.ndarray, "step 14"]:
    """How unsure each step was: by the store's model if it kept that, and else by the writer."""
    doubts: list[list[Any]] = [[None, None]] * run.n_steps
    if (
        store is not None
        and store.has_logprobs
        and run.id in store
        and (own := store.logprobs(run.id))
    ):
        cuts = np.searchsorted(own.steps, np.arange(1, run.n_steps))
        doubts = [*map(list, zip(*(np.split(each, cuts) for each in own[1:]), strict=True))]
    elif run.tokens:
        doubts = [[step.logprobs, step.entropies] for step in run.tokens.steps]
    return np.array([[*_described(one), *_described(other)] for one, other in doubts])


def _described(nats: Sequence[float | None] | None) -> list[float]:
    if nats is None or not (sizes := np.abs(np.array(nats, float))).size or np.isnan(sizes).all():
        return [0] * 7
    sizes = sizes[~np.isnan(sizes)].clip(max=MOST_NATS)
    mean = sizes.mean()
    return [
        1,
        mean,
        np.log(mean + 1e-3),
        sizes.max(),
        sizes.std(),
        np.log1p(sizes.sum()),
        np.mean(sizes > 1),
    ]


def _lengths(run: Trajectory) -> Int[np.ndarray, "step 2"]:
    """The characters of each step's reply, and of the output before it."""
    steps = run.steps
    outputs = [0, *(len(step.output) for step in steps[:-1])]
    return np.column_stack([[len(_reply(step)) for step in steps], outputs])


def _program(timing: Timing, run: Trajectory) -> Int[np.ndarray, "step 4"]:
    """Whether each step's tests are known, how many fail, its edits, and the steps since one."""
    versions, t = run.versions, np.arange(run.n_steps)
    reached = t - (timing == "next_step")
    edits = np.searchsorted(run.edit_steps, reached, side="right")
    since = reached - np.array([E0_STEP, *run.edit_steps])[edits]
    e0 = versions[0] if versions and versions[0].step == E0_STEP else None
    tested = [e0, *(version for version in versions if version is not e0)]
    failing = [count_failing(version, e0) for version in tested]
    counts = np.array([(count is not None, count or 0) for count in failing])
    return np.column_stack([counts[edits], edits, since])
