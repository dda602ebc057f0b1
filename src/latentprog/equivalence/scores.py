"""Every score of one representation of the corpus: geometry, retrieval, and contrastive PCA."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from latentprog.equivalence.design import HOLD_OUTS, Design, ProgramMask, Sample
from latentprog.equivalence.groups import group_means, group_sides
from latentprog.metrics.bootstrap import Estimate
from latentprog.metrics.cases import ratio
from latentprog.metrics.contrasts import Contrasts
from latentprog.metrics.retrieval import Neighbours
from latentprog.probes import ContrastivePCA, ContrastiveProbe

ProgramRows = Float[Tensor, "program d"]
# One line of the table. Its "estimate" holds its value in each resample of the tasks.
Score = dict[str, Any]


@dataclass(frozen=True)
class Scorer:
    """The pipeline that the model's activations and every baseline's features go through."""

    design: Design
    probe: ContrastiveProbe
    alphas: Sequence[float]
    ranks: Sequence[int]
    permutations: int

    def score(self, readouts: dict[str, ProgramRows], *, shuffled_control: bool) -> Iterator[Score]:
        """The scores of several readouts of one width, whose probes train as one batch."""
        views = {}
        for readout, x in readouts.items():
            views[readout] = {"raw": x, "centred": self._centred(x)}
            for score in (*self._geometry(x), *self._top1(views[readout])):
                yield score | {"readout": readout}
        methods = ["probe", "shuffled groups"] if shuffled_control else ["probe"]
        for language in self.design.held_out:
            for readout, own in views.items():
                for method, x in own.items():
                    for score in self._retrieval(x, language, HOLD_OUTS):
                        yield score | {"readout": readout, "method": method}
            for hold_out in HOLD_OUTS:
                for method in methods:
                    probes = self.fit_probes(list(readouts.values()), hold_out, language, method)
                    for (readout, x), probe in zip(readouts.items(), probes, strict=True):
                        for score in self._retrieval(probe.transform(x), language, [hold_out]):
                            yield score | {"readout": readout, "method": method}

    def fit_probes(
        self, xs: Sequence[ProgramRows], hold_out: str, language: str, method: str = "probe"
    ) -> list[ContrastiveProbe]:
        labels = self.design.labels
        rows = np.flatnonzero(self.design.training_programs(hold_out, language))
        shuffled = np.random.default_rng(self.design.seed).permutation(rows)
        named = rows if method == "probe" else shuffled
        return self.probe.fit_each([x[rows] for x in xs], labels.groups[named], labels.tasks[named])

    def _geometry(self, x: ProgramRows) -> Iterator[Score]:
        design = self.design
        contrasts = Contrasts.of(design.labels.grid(x))
        splits = {"validation": design.validation, "test": design.unchosen, "all": design.all}
        for split, sample in splits.items():
            among = contrasts.among(sample.tasks)
            for metric, found in (
                ("clsa", among.clsa()),
                ("rsa", among.rsa()),
                ("cka", among.cka()),
            ):
                samples = np.append(found.value(), found.resampled(sample.weights[1:]))
                score: Score = {"metric": metric, "method": "raw", "split": split}
                score["estimate"] = Estimate(samples, among.count_tasks())
                if split == "all" and np.isfinite(samples[0]):
                    null = found.null(self.permutations, design.seed)
                    # The null is summed in float32; a permutation that ties must count.
                    reached = np.count_nonzero(null >= samples[0] - 1e-6)
                    score |= {"null_mean": null.mean(), "null_high": np.quantile(null, 0.95)}
                    score["p_value"] = (1 + reached) / (1 + len(null))
                yield score

    def _retrieval(
        self, x: ProgramRows | np.ndarray, language: str, hold_outs: Sequence[str]
    ) -> Iterator[Score]:
        """The held-out language's programs as queries, among all the other programs."""
        design, labels = self.design, self.design.labels
        queries = design.held_out[language] & ~design.programs(design.train)
        groups, tasks, languages = map(
            torch.tensor, (labels.groups, labels.tasks, labels.languages)
        )
        neighbours = Neighbours.of(x, queries)
        by_query = {
            "recall": neighbours.recall(groups),
            "two_way": neighbours.two_way(groups, tasks, languages),
        }
        for metric, values in by_query.items():
            for split, sample in (("validation", design.validation), ("test", design.test)):
                score = self._mean(values, queries, sample) | {"metric": metric, "split": split}
                for hold_out in hold_outs:
                    yield score | {"hold_out": hold_out, "held_out_language": language}

    def _top1(self, views: dict[str, ProgramRows]) -> Iterator[Score]:
        """Cross-language top-1 within unseen tasks. cPCA is tuned, then refitted on both parts."""
        design, x = self.design, views["raw"]
        for method, view in views.items():
            for split, sample in (("validation", design.validation), ("test", design.test)):
                rows = view[design.programs(sample.tasks)]
                yield self._top1_score(rows, sample) | {"method": method, "split": split}

        ranks = sorted({min(rank, x.shape[1]) for rank in self.ranks})
        sides = self._sides(x, design.programs(design.train))
        trials: list[tuple[Score, Score]] = []
        for fit in ContrastivePCA(ranks[-1]).path(*sides, self.alphas):
            z = _determined(fit, x[design.programs(design.validation.tasks)])
            for rank in ranks:
                settings: Score = {"method": "cpca", "alpha": fit.alpha, "rank": rank}
                trials.append((self._top1_score(z[:, :rank], design.validation), settings))
        best, settings = max(trials, key=lambda trial: trial[0]["estimate"].value)
        yield best | settings | {"split": "validation"}
        tested = design.programs(design.test.tasks)
        refit = ContrastivePCA(settings["rank"], settings["alpha"]).fit(*self._sides(x, ~tested))
        z = _determined(refit, x[tested])
        yield self._top1_score(z, design.test) | settings | {"split": "test"}

    def _top1_score(self, rows: Tensor | np.ndarray, sample: Sample) -> Score:
        labels, kept = self.design.labels, self.design.programs(sample.tasks)
        codes = (torch.tensor(values[kept]) for values in (labels.groups, labels.languages))
        hits = Neighbours.of(rows).top1(*codes)
        return self._mean(hits, kept, sample) | {"metric": "top1", "hold_out": "task"}

    def _mean(self, values: np.ndarray, queries: ProgramMask, sample: Sample) -> Score:
        """The mean over the sample's queries, and over those of each resample of its tasks."""
        known = np.isfinite(values)
        tasks, size = self.design.labels.tasks[queries][known], len(sample.tasks)
        sums, counts = np.bincount(tasks, values[known], size), np.bincount(tasks, None, size)
        means = ratio(sample.weights @ sums, sample.weights @ counts)
        return {"estimate": Estimate(means, int(np.count_nonzero(counts[sample.tasks])))}

    def _centred(self, x: ProgramRows) -> ProgramRows:
        """Rows minus their language's mean over the tasks that are not tested."""
        languages = self.design.labels.languages
        untested = ~self.design.programs(self.design.test.tasks)
        return x - group_means(x[untested], languages[untested], languages.max() + 1)[languages]

    def _sides(self, x: ProgramRows, kept: ProgramMask) -> tuple[Tensor, Tensor]:
        return group_sides(x[kept], self.design.labels.groups[kept])


def _determined(fit: ContrastivePCA, x: ProgramRows) -> Float[np.ndarray, "program component"]:
    """The coordinates of `x`, with zeros along components that the fitted rows do not reach.

    Those all have eigenvalue 0, so rounding alone decides which of them are kept.
    """
    sizes = np.abs(fit.eigenvalues_)
    return np.where(sizes > 1e-9 * sizes.max(), fit.transform(x), 0)
