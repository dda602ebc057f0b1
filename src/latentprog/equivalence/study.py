"""The whole study: geometry, contrastive PCA and probes at every layer, beside the baselines."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from latentprog._bundles import with_prefix
from latentprog.cluster.jobs import map_jobs
from latentprog.equivalence.design import HOLD_OUTS, Design, StudyInfo
from latentprog.equivalence.embeddings import Embeddings
from latentprog.equivalence.lexical import NGRAM_LENGTHS, tfidf_features
from latentprog.equivalence.result import EquivalenceResult
from latentprog.equivalence.scores import ProgramRows, Score, Scorer
from latentprog.equivalence.tables import build_tables
from latentprog.metrics.inputs import finite_rows, widest_float
from latentprog.metrics.retrieval import Neighbours
from latentprog.probes import ContrastiveProbe
from latentprog.probes.rows import choose_device

# As many as a map can tell apart by colour.
MAP_TASKS = 10


class EquivalenceStudy:
    """Where, and how clearly, does a model represent an algorithm apart from its language?

    Tasks are split 60/20/20. Every method and baseline gets its layer and readout from the
    validation tasks, and is reported on others, with 95% intervals over tasks.

    Args:
        held_out_language: The language that probes never see, or "each" for all in turn. None
            trains no probes, for a corpus too small for them.
        probe: The settings of the probes. By default, `ContrastiveProbe()`.
        alphas: The weights of the background that contrastive PCA chooses from.
        ranks: The numbers of components that it chooses from.
        permutations: The size of each null of CLSA, RSA and CKA.
        resamples: How many bootstrap resamples of tasks give an interval.
        seed: Decides the split, the resamples and the permutations.
        device: Where to compute. By default, a GPU if there is one.
    """

    def __init__(
        self,
        held_out_language: str | None = "rust",
        *,
        probe: ContrastiveProbe | None = None,
        alphas: Sequence[float] = (0.3, 1.0, 3.0, 10.0),
        ranks: Sequence[int] = (16, 32, 64, 128),
        permutations: int = 1000,
        resamples: int = 1000,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        if min(permutations, resamples, len(alphas), len(ranks), *ranks) < 1:
            raise ValueError(
                "permutations, resamples and each rank must be at least 1, and neither alphas "
                "nor ranks may be empty."
            )
        self.held_out_language = held_out_language
        self.probe = ContrastiveProbe() if probe is None else probe
        self.alphas, self.ranks = tuple(map(float, alphas)), tuple(map(int, ranks))
        self.permutations, self.resamples, self.seed = permutations, resamples, seed
        self.device = choose_device(device)
        if widest_float(self.device) != torch.float64:  # Its metrics are all in float64.
            self.device = torch.device("cpu")

    def run(
        self,
        embeddings: Embeddings,
        *,
        random_model: Embeddings | None = None,
        progress: bool = True,
    ) -> EquivalenceResult:
        """Score every layer and readout.

        Args:
            embeddings: From `recorder.embed`.
            random_model: The same corpus through an untrained model, as one more baseline.
            progress: Show a progress bar.
        """
        _check(embeddings, random_model)
        design = Design(embeddings.labels, self.held_out_language, self.resamples, self.seed)
        scorer = Scorer(design, self.probe, self.alphas, self.ranks, self.permutations)

        jobs: dict[str, Callable[[], list[Score]]] = {}
        for layer in embeddings.layers:
            features = "model" if layer else "layer 0"
            jobs[f"layer {layer}"] = partial(self._score_layer, scorer, embeddings, layer, features)
        if random_model is not None:
            score = partial(self._score_layer, scorer, random_model, features="random model")
            jobs |= {f"random layer {n}": partial(score, n) for n in random_model.layers if n}
        for longest in NGRAM_LENGTHS if embeddings.prompts else ():
            jobs[f"tf-idf, {longest}-grams"] = partial(
                self._score_text, scorer, embeddings, longest
            )
        scores = map_jobs(lambda job: job(), jobs, description="Scoring", progress=progress)

        tables = build_tables([score for own in scores.values() for score in own])
        result = EquivalenceResult(self._info(embeddings, design), *tables)
        for language in design.held_out:
            self._keep_probes(result, scorer, embeddings, language)
        return result

    def _rows(self, embeddings: Embeddings, layer: int, readout: str) -> ProgramRows:
        name = f"Layer {layer}, readout {readout!r}"
        return finite_rows(embeddings.rows(layer, readout).to(self.device), name)

    def _score_layer(
        self, scorer: Scorer, embeddings: Embeddings, layer: int, features: str
    ) -> list[Score]:
        readouts = {name: self._rows(embeddings, layer, name) for name in embeddings.readouts}
        depth = layer / (embeddings.n_blocks or max(embeddings.layers))
        cell = {"features": features, "layer": layer, "depth": depth}
        return [s | cell for s in scorer.score(readouts, shuffled_control=features == "model")]

    def _score_text(self, scorer: Scorer, embeddings: Embeddings, longest: int) -> list[Score]:
        x = tfidf_features(embeddings.prompts or (), longest).to(self.device)
        scores = scorer.score({f"{longest}-grams": x}, shuffled_control=False)
        return [score | {"features": "tf-idf"} for score in scores]

    def _keep_probes(
        self, result: EquivalenceResult, scorer: Scorer, embeddings: Embeddings, language: str
    ) -> None:
        """Refit the chosen probes, and keep the cosines from which their maps are drawn."""
        shown = np.flatnonzero(scorer.design.test.tasks)[:MAP_TASKS]
        mapped = np.flatnonzero(np.isin(embeddings.labels.tasks, shown)).tolist()
        result.info.map_programs = [embeddings.keys[row] for row in mapped]
        for hold_out in HOLD_OUTS:
            chosen = result.headline("recall", hold_out, language)
            x = self._rows(embeddings, chosen.layer, chosen.readout)
            (probe,) = scorer.fit_probes([x], hold_out, language)
            arrays = {
                "mean": probe.mean_,
                "components": probe.components_,
                "raw_cosines": Neighbours.of(x[mapped]).cosines.cpu().numpy(),
                "probe_cosines": Neighbours.of(probe.transform(x[mapped])).cosines.numpy(),
            }
            result.arrays.update(with_prefix(f"probes/{language}/{hold_out}", arrays))

    def _info(self, embeddings: Embeddings, design: Design) -> StudyInfo:
        return StudyInfo(
            model=embeddings.model,
            model_fingerprint=embeddings.model_fingerprint,
            template=embeddings.template,
            programs=len(embeddings),
            languages=design.labels.language_names,
            held_out_languages=list(design.held_out),
            split=design.split(),
            probe=self.probe.get_params(),
            alphas=self.alphas,
            ranks=self.ranks,
            permutations=self.permutations,
            resamples=self.resamples,
            seed=self.seed,
        )

    def __repr__(self) -> str:
        return f"EquivalenceStudy(held_out_language={self.held_out_language!r}, seed={self.seed})"


def _check(embeddings: Embeddings, random_model: Embeddings | None) -> None:
    if not isinstance(embeddings, Embeddings):
        raise TypeError(
            f"run needs the Embeddings from recorder.embed, not {type(embeddings).__name__}."
        )
    if not any(embeddings.layers):
        raise ValueError("These embeddings hold only layer 0, which is a baseline. Record others.")
    if random_model is not None and random_model.keys != embeddings.keys:
        raise ValueError("random_model must hold the same programs, in the same order.")
