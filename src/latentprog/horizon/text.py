"""Texts as features: TF-IDF of one text a step, or of all that a run has said so far."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xxhash
from jaxtyping import Float, Int
from scipy.sparse import csr_matrix, hstack, vstack
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.utils import murmurhash3_32
from torch import Tensor

from latentprog.horizon.features import FeatureSource, StepTable
from latentprog.horizon.timeline import Part, Timeline

MAX_TERMS = 1024
HASHED_TERMS = 2**20
BATCH_CHARACTERS = 2**22
LONGEST_NUMBER = 12  # digits; anything longer is a name
# A telling term is in so many training texts, and follows a probe by so many standard errors.
MIN_TELLING_TEXTS, MIN_TELLING_Z, MAX_TELLING_TERMS = 3, 4.0, 128
_WORD = re.compile(r"\w+")


class Terms(NamedTuple):
    """Two matrices of [text, term].

    Attributes:
        counts: Of words and word pairs, as scikit-learn's `HashingVectorizer` gives them.
        sizes: The logarithm of the number that stands before or after a word, as in "137 failed".
    """

    counts: csr_matrix
    sizes: csr_matrix


class Documents(FeatureSource):
    """The terms of one text a step. Equal texts are read once."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._terms: list[Terms] = []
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
    def terms(self) -> Terms:
        """Those of the distinct texts."""
        if self._waiting:
            self._count_waiting()
        if len(self._terms) > 1:
            self._terms = [Terms(*(vstack(own, "csr") for own in zip(*self._terms, strict=True)))]
        return self._terms[0]

    @property
    def text_of_step(self) -> Int[np.ndarray, " step"]:
        return np.array(self._number_of_step)

    def tables(self, timeline: Timeline, training: Part) -> list[StepTable]:
        terms, weighting = _vocabulary([self], training)
        if not terms.size:
            return []
        return [_by_step(weighting.transform(self.terms.counts[:, terms]), self.text_of_step)]

    def telling(self, training: Part, scores: Float[np.ndarray, "step target"]) -> StepTable:
        """The terms and numbers that best follow some standardised scores of the training steps.

        A probe may rest on a rare word, or on the size of a number, which TF-IDF of the commonest
        terms would miss.
        """
        text_of_step, n_steps = self.text_of_step, len(training.steps)
        seen, text = np.unique(text_of_step[training.steps], return_inverse=True)
        repeats = np.bincount(text)
        sums = csr_matrix((np.ones(n_steps, np.float32), (text, np.arange(n_steps)))) @ scores
        values = hstack([self.terms.counts.sign(), self.terms.sizes], "csr")
        terms = np.flatnonzero(np.bincount(values[seen].indices) >= MIN_TELLING_TEXTS)
        x = values[seen][:, terms].T
        squares = x.power(2) @ repeats - np.square(x @ repeats) / n_steps
        z = np.abs(x @ sums).max(axis=1) / np.sqrt(squares.clip(1))
        best = np.argsort(-z)[: min(np.count_nonzero(z > MIN_TELLING_Z), MAX_TELLING_TERMS)]
        return _by_step(values[:, terms[best]], text_of_step)

    def _count_waiting(self) -> None:
        self._terms.append(count_terms(self._waiting))
        self._waiting, self._waiting_characters = [], 0


def count_terms(texts: Sequence[str]) -> Terms:
    """Transcripts repeat themselves, so it pays to spell and hash only the distinct terms."""
    by_text = [_WORD.findall(text.lower()) for text in texts]
    text_of_word = np.repeat(np.arange(len(texts)), [len(words) for words in by_text])
    word, words = pd.factorize(np.fromiter(chain.from_iterable(by_text), object, len(text_of_word)))
    firsts = np.flatnonzero(np.diff(text_of_word) == 0)
    left, right, text_of_pair = word[firsts], word[firsts + 1], text_of_word[firsts]
    pair, pairs = pd.factorize(left * len(words) + right)
    terms = chain(words, words[pairs // len(words)] + " " + words[pairs % len(words)])
    column = np.abs(np.fromiter(map(murmurhash3_32, terms), np.int64)) % HASHED_TERMS

    def matrix(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> csr_matrix:
        return csr_matrix((values, (rows, columns)), (len(texts), HASHED_TERMS), np.float32)

    rows = np.append(text_of_word, text_of_pair)
    counts = matrix(np.ones(len(rows), "f4"), rows, column[np.append(word, len(words) + pair)])
    size = np.log1p([int(w) if w.isdecimal() and len(w) <= LONGEST_NUMBER else 0 for w in words])
    before, after = np.flatnonzero(size[left]), np.flatnonzero(size[right])
    # A number after a word takes the column beside that of a number before it.
    sizes = matrix(size[left[before]], text_of_pair[before], column[right[before]])
    sizes += matrix(size[right[after]], text_of_pair[after], column[left[after]] ^ 1)
    return Terms(counts, sizes)


def transcript(parts: Sequence[Documents], timeline: Timeline, training: Part) -> list[StepTable]:
    """TF-IDF of the texts of a step and of all its run's earlier steps, taken together."""
    terms, weighting = _vocabulary(parts, training)
    if not terms.size:
        return []
    counts: Any = sum(part.terms.counts[:, terms][part.text_of_step] for part in parts)
    idf = torch.from_numpy(weighting.idf_).float()

    def look_up(steps: Int[np.ndarray, " step"]) -> Float[Tensor, "step term"]:
        whole = np.flatnonzero(np.isin(timeline.run, timeline.run[steps]))
        totals = torch.from_numpy(counts[whole].toarray())
        for run in totals.split(timeline.lengths[np.unique(timeline.run[steps])].tolist()):
            run.cumsum_(0)
        so_far = totals[np.searchsorted(whole, steps)]
        return torch.nn.functional.normalize(so_far.log1p_().mul_(idf))

    return [StepTable(look_up, len(terms))]


def _by_step(table: csr_matrix, text_of_step: Int[np.ndarray, " step"]) -> StepTable:
    def look_up(steps: Int[np.ndarray, " step"]) -> Float[Tensor, "step term"]:
        return torch.from_numpy(table[text_of_step[steps]].toarray())

    return StepTable(look_up, table.shape[1])


def _vocabulary(
    parts: Sequence[Documents], training: Part
) -> tuple[Int[np.ndarray, " term"], TfidfTransformer]:
    """The terms that best split the training texts, and their weights."""
    seen = vstack(
        [part.terms.counts[np.unique(part.text_of_step[training.steps])] for part in parts]
    )
    frequency = np.bincount(seen.indices)
    # A term in every text says nothing, so boilerplate must not crowd the others out.
    balance = np.minimum(frequency, seen.shape[0] - frequency)
    varying = np.flatnonzero(balance)
    terms = varying[np.argsort(-balance[varying], kind="stable")[:MAX_TERMS]]
    weighting = TfidfTransformer(sublinear_tf=True)
    return terms, weighting.fit(seen[:, terms]) if terms.size else weighting
