import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.base import clone

import latentprog as lp


def sides(rows, width, seed=0):
    generator = np.random.default_rng(seed)
    scales = np.geomspace(1, 30, width)
    return (7 + scales * generator.normal(size=(count, width)) for count in (rows, 3 * rows))


@pytest.mark.parametrize(("rows", "width"), [(12, 200), (12, 50), (40, 10)])
@pytest.mark.parametrize("alpha", [0.0, 1.0, 50.0])
def test_matches_scipy_at_full_width(rows, width, alpha):
    foreground, background = sides(rows, width)
    values, vectors = scipy.linalg.eigh(np.cov(foreground.T) - alpha * np.cov(background.T))

    fit = lp.ContrastivePCA(n_components=5, alpha=alpha).fit(torch.tensor(foreground), background)

    assert fit.eigenvalues_ == pytest.approx(values[::-1][:5], rel=1e-8)
    assert np.abs(fit.components_ @ vectors[:, ::-1][:, :5]) == pytest.approx(np.eye(5), abs=1e-6)


def test_components_past_the_positive_ones_lie_outside_the_data():
    foreground, background = sides(4, 60)
    fit = lp.ContrastivePCA(n_components=8).fit(foreground, background)
    assert fit.eigenvalues_[3:] == pytest.approx(0, abs=1e-8)
    assert fit.components_ @ fit.components_.T == pytest.approx(np.eye(8), abs=1e-10)


def test_finds_a_weak_signal_under_strong_shared_noise():
    generator = np.random.default_rng(0)
    foreground, background = generator.normal(size=(2, 2000, 10)) * [10, *[1] * 9]
    foreground[:, 4] *= 3
    plain, contrastive = lp.ContrastivePCA(1).path(foreground, background, [0, 2])
    assert plain.components_[0, 0] > 0.99
    assert contrastive.components_[0, 4] > 0.99
    assert contrastive.transform(foreground)[:, 0].std() == pytest.approx(3, rel=0.05)
    assert clone(contrastive).alpha == 2


def test_says_what_is_wrong_with_the_input():
    foreground, background = sides(6, 8)
    with pytest.raises(ValueError, match="from 1 to the width, 8; got 32"):
        lp.ContrastivePCA().fit(foreground, background)
    with pytest.raises(ValueError, match="same width"):
        lp.ContrastivePCA(2).fit(foreground, background[:, 1:])
    with pytest.raises(ValueError, match="x has 7 features"):
        lp.ContrastivePCA(2).fit(foreground, background).transform(foreground[:, 1:])
