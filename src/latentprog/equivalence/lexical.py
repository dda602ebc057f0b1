"""What the text alone says: TF-IDF of token n-grams, as features for the study's pipeline."""

import re
from collections import Counter
from collections.abc import Sequence

import scipy.linalg
import torch
from jaxtyping import Float
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

NGRAM_LENGTHS = (1, 2, 3)


def tfidf_features(prompts: Sequence[str], longest: int) -> Float[Tensor, "program d"]:
    """TF-IDF of words and signs, in runs of 1 to `longest`, in at most one dimension a program.

    Words that occur in only one program, such as anonymised names, all count as the same word.
    Otherwise they would take most of the weight, and make the baseline easy to beat.
    """
    tokens = [re.findall(r"\w+|\S", prompt) for prompt in prompts]
    programs_with = Counter(token for own in tokens for token in set(own))
    texts = [" ".join(t if programs_with[t] > 1 else "_" for t in own) for own in tokens]
    features = TfidfVectorizer(
        token_pattern=r"\S+", lowercase=False, ngram_range=(1, longest), sublinear_tf=True
    ).fit_transform(texts)
    # A square root of the Gram matrix keeps every inner product, which is all that scores use.
    values, vectors = scipy.linalg.eigh((features @ features.T).toarray(), driver="evd")
    kept = values > 1e-10 * values[-1]
    return torch.from_numpy(vectors[:, kept] * values[kept] ** 0.5)
