"""Does a model use the algorithm subspace when it predicts a program?"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from latentprog._files import PathLike, as_path
from latentprog._results import Summary, column_texts
from latentprog.cluster.jobs import map_jobs
from latentprog.equivalence.corpus.programs import Program, ProgramKey
from latentprog.equivalence.embeddings import Embeddings
from latentprog.equivalence.groups import group_sides
from latentprog.interventions.directions import (
    Constant,
    Subspace,
    basis_of,
    check_model,
    random_basis,
    vectors_of,
    widened,
)
from latentprog.interventions.edits import inside
from latentprog.interventions.experiments.experiment import Experiment, digest, generator_for
from latentprog.metrics import TaskBootstrap
from latentprog.probes import ContrastivePCA
from latentprog.recording import ActivationRecorder
from latentprog.recording.models import Hidden, ResidualStream
from latentprog.recording.origin import Origin, logits_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPACES = ("subspace", "random")
DONORS = ("same", "other", "mean")
CONDITIONS = ("clean", *(f"{space}/{donor}" for space in SPACES for donor in DONORS))
EFFECTS = {
    "ablate": ("mean", None),
    "patch, same algorithm": ("same", None),
    "patch, other algorithm": ("other", None),
    "other less same": ("other", "same"),
}
MIN_TOKENS = 3
# The start of a program is too short to depend on its algorithm, so it is context only.
CONTEXT_SHARE = 0.25


class PatchingResult(Experiment):
    """The outcome of `patching_experiment`. Print it for a summary.

    Attributes:
        settings: The model, layer, rank and seed, and how many tasks there are to do.
        observations: For each recipient, its labels, its donors' language and its loss under each
            condition, in nats a token.
    """

    _file_name = "patching.safetensors"

    def to_frame(self) -> pd.DataFrame:
        """The rise in loss for each `effect`, in nats a token, with 95% intervals over tasks.

        It is given for the `subspace`, for `random` ones, and as their `difference`. The effect
        "other less same" is the one that depends on the algorithm alone.
        """
        observed = self.observations
        resamples = TaskBootstrap(observed["task"], seed=self.settings["seed"])
        rows = []
        for effect, (donor, base) in EFFECTS.items():
            rises = {
                space: observed[f"{space}/{donor}"]
                - observed[f"{space}/{base}" if base else "clean"]
                for space in SPACES
            }
            row: dict[str, Any] = {"effect": effect}
            for name, rise in (rises | {"difference": rises["subspace"] - rises["random"]}).items():
                row |= resamples.mean(rise).columns(name, -np.inf, np.inf)
            rows.append(row)
        return pd.DataFrame(rows)

    def plot(self) -> "Figure":
        """Each effect in the subspace, beside that in random ones."""
        from latentprog.plots.interventions import plot_patching

        return plot_patching(self)

    def _summary(self) -> Summary:
        table, observed, settings = self.to_frame(), self.observations, self.settings
        n_done = observed["task"].nunique()
        title = (
            f"Patching {settings['model']} at layer {settings['layer']}, rank {settings['rank']}: "
            f"{len(observed):,} programs, {n_done} of {settings['tasks']} tasks. "
            f"Rise in loss from {observed['clean'].mean():.3f} nats a token, with 95% intervals "
            "over tasks"
        )
        rises = {name: column_texts(table, name, "+.4f") for name in (*SPACES, "difference")}
        return Summary([title], table[["effect"]].assign(**rises))


def patching_experiment(
    recorder: ActivationRecorder,
    embeddings: Embeddings,
    recipients: Iterable[Program],
    out: PathLike | None = None,
    *,
    layer: int,
    subspace: Subspace | None = None,
    rank: int = 32,
    alpha: float = 1.0,
    seed: int = 0,
    progress: bool = True,
) -> PatchingResult:
    """Patch and ablate the algorithm subspace, and measure the loss on the rest of each program.

    Languages share no tokens to align, so every token's coordinates in the subspace are set to
    those of a donor's `mean` readout. One donor has the recipient's algorithm and one another of
    its task, both in one other language. Ablation uses the mean program of the recipient's
    language. Each is repeated in a random subspace of the same rank, new for each recipient, with
    each token's move scaled to the same norm.

    Args:
        recorder: Brings the model and its tokenizer.
        embeddings: That model's embeddings of the whole corpus. They give the donors.
        recipients: Programs of the corpus, from tasks that did not choose the layer or the rank.
        out: A folder to save into after each task. Call again to resume.
        layer: Where to intervene.
        subspace: Takes the forms that `ablate` does. By default, contrastive PCA is fitted on the
            tasks that have no recipient.
        rank: That contrastive PCA's.
        alpha: That contrastive PCA's.
        seed: Decides the donors, the random subspaces and the resamples.
        progress: Show a progress bar.
    """
    stream, programs = recorder.stream, list(recipients)
    check_model(stream, None, embeddings.model_fingerprint, "The embeddings")
    stream.checked_layers([layer])
    rows = embeddings.rows(layer).double().cpu().numpy()
    keys = pd.DataFrame(embeddings.keys)
    by_task: dict[str, list[Program]] = defaultdict(list)
    for program in programs:
        by_task[program.task].append(program)
    training = ~keys["task"].isin(by_task).to_numpy()
    _check_recipients(programs, embeddings, set(keys["language"][training]))
    donors = {program.key: _choose_donors(program.key, keys, seed) for program in programs}
    ids = {program.key: _tokenize(recorder, program) for program in programs}
    means = pd.DataFrame(rows[training]).groupby(keys["language"][training].to_numpy()).mean()
    # A fit is named by its inputs, since its last bits may change with the number of threads.
    fitted = subspace is None
    if subspace is None:
        sides = group_sides(torch.from_numpy(rows[training]), embeddings.labels.groups[training])
        subspace = ContrastivePCA(rank, alpha).fit(*sides)
    basis = basis_of(stream, subspace)
    origin = Origin.of(stream, recorder.tokenizer, partial(logits_of, stream))
    settings = {
        "model": stream.name,
        "model_fingerprint": origin.model_fingerprint,
        "layer": int(layer),
        "rank": len(basis),
        "subspace": digest(
            [rows, f"alpha {float(alpha)}" if fitted else vectors_of(stream, subspace, "")]
        ),
        "recipients": digest(f"{program.key} {ids[program.key]}" for program in programs),
        "tasks": len(by_task),
        "seed": seed,
    }
    observed = []
    if out is not None:
        observed = PatchingResult._claim(out, settings).to_dict("records")
        if observed and (stored := Origin.load(as_path(out))):
            origin.check_continues(stored, f"{out} holds another experiment")
        else:
            origin.save(as_path(out))

    def observe(program: Program) -> dict[Any, Any]:
        key = program.key
        same, other = donors[key]
        states = np.stack([rows[same], rows[other], means.loc[key.language].to_numpy()])
        control = random_basis(generator_for(seed, f"control {key}"), *basis.shape)
        found = losses(stream, layer, ids[key], states, basis, control)
        labels = key._asdict() | {"donor_language": embeddings.keys[same].language}
        return labels | dict(zip(CONDITIONS, found, strict=True))

    def do_task(own: list[Program]) -> None:
        observed.extend([observe(program) for program in own])
        if out is not None:
            PatchingResult(settings, pd.DataFrame(observed)).save(out)

    done = {row["task"] for row in observed}
    todo = {task: own for task, own in by_task.items() if task not in done}
    map_jobs(do_task, todo, description="Patching", progress=progress)
    return PatchingResult(settings, pd.DataFrame(observed))


def _check_recipients(
    programs: Sequence[Program], embeddings: Embeddings, languages: set[str]
) -> None:
    if not programs or not {program.language for program in programs} <= languages:
        raise ValueError(
            "Give recipients from some of the tasks, as in corpus.subset(test_tasks). The other "
            "tasks give the subspace, and the mean program of each recipient's language."
        )
    prompts = dict(zip(embeddings.keys, embeddings.prompts or (), strict=False))
    for program in programs:
        if program.source not in prompts.get(program.key, program.source):
            raise ValueError(
                f"Program {program.key} is not the one that was embedded. Load the corpus with "
                "the same seed, or embed it again."
            )


def _choose_donors(key: ProgramKey, keys: pd.DataFrame, seed: int) -> tuple[int, int]:
    """The rows of a program with this algorithm and of one with another, in one other language."""
    candidates = keys[(keys["task"] == key.task) & (keys["language"] != key.language)]
    candidates = candidates.sort_values(list(ProgramKey._fields)).reset_index()
    is_same = candidates["algorithm"] == key.algorithm
    pairs = candidates[is_same].merge(candidates[~is_same], on="language")
    if pairs.empty:
        raise ValueError(
            f"Program {key} has no donors: no other language has both its algorithm and another "
            "of its task in the embeddings. Leave it out of the recipients."
        )
    pair = pairs.iloc[int(generator_for(seed, f"donors {key}").integers(len(pairs)))]
    return int(pair["index_x"]), int(pair["index_y"])


def _tokenize(recorder: ActivationRecorder, program: Program) -> list[int]:
    ids: list[int] = recorder.tokenizer(program.source)["input_ids"]
    if not MIN_TOKENS <= len(ids) <= (recorder.stream.context_length or len(ids)):
        raise ValueError(
            f"Program {program.key} has {len(ids)} tokens, and a recipient needs from {MIN_TOKENS} "
            "to the model's context length. Leave it out."
        )
    return ids


def losses(
    stream: ResidualStream,
    layer: int,
    ids: Sequence[int],
    donors: Float[np.ndarray, "donor d"],
    basis: Float[np.ndarray, "rank d"],
    control: Float[np.ndarray, "rank d"],
) -> Float[np.ndarray, " condition"]:
    """Nats a token: clean, with each donor in the subspace, and with each in the control.

    The conditions share the blocks up to `layer`, where one sequence becomes a batch of them.
    """

    def branch(hidden: Hidden) -> Hidden:
        state = widened(hidden)
        gaps = Constant(donors).like(state)[:, None] - state
        # The first token is an attention sink: its huge state is no part of any readout.
        gaps[:, 0] = 0
        moves = inside(gaps, Constant(basis).like(state))
        aimless = inside(gaps, Constant(control).like(state))
        matched = torch.nn.functional.normalize(aimless, dim=-1) * moves.norm(dim=-1, keepdim=True)
        return torch.cat([state, state + moves, state + matched]).to(hidden.dtype)

    tokens = torch.tensor([ids], device=stream.device)
    n_scored = len(ids) - max(int(CONTEXT_SHARE * len(ids)), 2)
    accepts = inspect.signature(type(stream.model).forward).parameters
    options = {"use_cache": False, "logits_to_keep": n_scored}
    with stream.evaluating(), stream.hooks({layer: branch}):
        logits = stream.model(
            tokens[:, :-1], **{name: value for name, value in options.items() if name in accepts}
        ).logits
    targets = tokens[0, -n_scored:].to(logits.device)
    cross_entropy = torch.nn.functional.cross_entropy
    return np.array([cross_entropy(own[-n_scored:].float(), targets).item() for own in logits])
