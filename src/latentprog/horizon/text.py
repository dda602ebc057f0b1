"""Texts as features: TF-IDF of one text a step, or of all that a run has said so far."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
import xxhash
from jaxtyping import Float, Int
from scipy.sparse import csr_matrix, vstack
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.utils import murmurhash3_32
from torch import Tensor

from latentprog.horizon.features import FeatureSource, StepTable
from latentprog.horizon.timeline import Part, Timeline

MAX_TERMS = 1024
HASHED_TERMS = 2**20
BATCH_CHARACTERS = 2**22
_WORD = re.compile(r"\w+")


class Documents(FeatureSource):
    """The word and word-pair counts of one text a step. Equal texts are counted once."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._counts: list[csr_matrix] = []
        self._number_of_step: list[int] = []
        self._waiting: list[str] = []
        self._waiting_characters = 0

    def extend(self, texts: Iterable[str]) -> None:
        for text in texts:
            digest = xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
            if digest not in self._numbers:
                self._numbers[digest] = len(self._numbers)
                self._waiting.append(text)
                self._waiting_characters += len(text)
            self._number_of_step.append(self._numbers[digest])
        if self._waiting_characters > BATCH_CHARACTERS:
            self._count_waiting()

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr([list(self._numbers), self._number_of_step]).encode())

    @property
    def counts(self) -> csr_matrix:
        """[text, term], for the distinct texts."""
        if self._waiting:
            self._count_waiting()
        if len(self._counts) > 1:
            self._counts = [vstack(self._counts, format="csr")]
        return self._counts[0]

    @property
    def text_of_step(self) -> Int[np.ndarray, " step"]:
        return np.array(self._number_of_step)

    def tables(self, timeline: Timeline, training: Part) -> list[StepTable]:
        text_of_step = self.text_of_step
        terms, weighting = _vocabulary([self], training)
        if not terms.size:
            return []
        table = weighting.transform(self.counts[:, terms])

        def look_up(steps: Int[np.ndarray, " step"]) -> Float[Tensor, "step term"]:
            return torch.from_numpy(table[text_of_step[steps]].toarray())

        return [StepTable(look_up, len(terms))]

    def _count_waiting(self) -> None:
        self._counts.append(count_terms(self._waiting))
        self._waiting, self._waiting_characters = [], 0


def count_terms(texts: Sequence[str]) -> csr_matrix:
    """[text, term], as scikit-learn's `HashingVectorizer` counts words and word pairs.

    Transcripts repeat themselves, so it pays to spell and hash only the distinct terms.
    """
    by_text = [_WORD.findall(text.lower()) for text in texts]
    text_of_word = np.repeat(np.arange(len(texts)), [len(words) for words in by_text])
    word, words = pd.factorize(np.fromiter(chain.from_iterable(by_text), object, len(text_of_word)))
    firsts = np.flatnonzero(np.diff(text_of_word) == 0)
    pair, pairs = pd.factorize(word[firsts] * len(words) + word[firsts + 1])
    terms = chain(words, words[pairs // len(words)] + " " + words[pairs % len(words)])
    columns = np.abs(np.fromiter(map(murmurhash3_32, terms), np.int64)) % HASHED_TERMS
    places = (
        np.append(text_of_word, text_of_word[firsts]),
        columns[np.append(word, len(words) + pair)],
    )
    return csr_matrix((np.ones(len(places[0]), np.float32), places), (len(texts), HASHED_TERMS))


def transcript(parts: Sequence[Documents], timeline: Timeline, training: Part) -> list[StepTable]:
    """TF-IDF of the texts of a step and of all its run's earlier steps, taken together."""
    terms, weighting = _vocabulary(parts, training)
    if not terms.size:
        return []
    counts: Any = sum(part.counts[:, terms][part.text_of_step] for part in parts)
    idf = torch.from_numpy(weighting.idf_).float()

    def look_up(steps: Int[np.ndarray, " step"]) -> Float[Tensor, "step term"]:
        whole = np.flatnonzero(np.isin(timeline.run, timeline.run[steps]))
        totals = torch.from_numpy(counts[whole].toarray())
        for run in totals.split(timeline.lengths[np.unique(timeline.run[steps])].tolist()):
            run.cumsum_(0)
        so_far = totals[np.searchsorted(whole, steps)]
        return torch.nn.functional.normalize(so_far.log1p_().mul_(idf))

    return [StepTable(look_up, len(terms))]


def _vocabulary(
    parts: Sequence[Documents], training: Part
) -> tuple[Int[np.ndarray, " term"], TfidfTransformer]:
    """The terms that best split the training texts, and their weights."""
    seen = vstack([part.counts[np.unique(part.text_of_step[training.steps])] for part in parts])
    frequency = np.bincount(seen.indices)
    # A term in every text says nothing, so boilerplate must not crowd the others out.
    balance = np.minimum(frequency, seen.shape[0] - frequency)
    varying = np.flatnonzero(balance)
    terms = varying[np.argsort(-balance[varying], kind="stable")[:MAX_TERMS]]
    weighting = TfidfTransformer(sublinear_tf=True)
    return terms, weighting.fit(seen[:, terms]) if terms.size else weighting
