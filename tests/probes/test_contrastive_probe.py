import numpy as np
import pytest
import torch

import latentprog as lp
from latentprog.probes import supervised_contrastive_loss

TASKS, ALGORITHMS, _ = np.indices((40, 2, 6)).reshape(3, -1)
GROUPS = 2 * TASKS + ALGORITHMS
TRAIN = TASKS < 30


def planted(width, seed=0):
    """Groups differ in 8 directions, under noise that is 5 times as large in 16 others."""
    generator = np.random.default_rng(seed)
    signal = generator.normal(size=(80, 8))[GROUPS] + 0.1 * generator.normal(size=(len(GROUPS), 8))
    parts = np.hstack([signal, 5 * generator.normal(size=(len(GROUPS), 16))])
    return 50 + parts @ np.linalg.qr(generator.normal(size=(width, 24))).Q.T


def fit(x, **options):
    return lp.ContrastiveProbe(dim=16, **options).fit(x[TRAIN], GROUPS[TRAIN], tasks=TASKS[TRAIN])


def test_the_loss_and_its_gradient_match_pytorch_metric_learning():
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    z = torch.randn(30, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    groups = torch.tensor([*range(9)] * 3 + [0, 20, 21])
    ours, theirs = supervised_contrastive_loss(z, groups), losses.SupConLoss(0.1)(z, groups)
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    gradients = [torch.autograd.grad(loss, z)[0] for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_a_hard_negative_counts_as_its_weight_in_copies():
    z = torch.tensor([[1.0, 0], [1, 0], [0.6, 0.8], [0, 1]])
    groups, tasks = torch.tensor([0, 0, 1, 2]), torch.tensor([0, 0, 0, 1])
    loss = supervised_contrastive_loss(z, groups, tasks, temperature=1, hard_negative_weight=3)
    assert loss.item() == pytest.approx(-np.log(np.e / (np.e + 3 * np.exp(0.6) + 1)), abs=1e-6)


@pytest.mark.parametrize("width", [24, 500])
def test_recovers_planted_groups_of_unseen_tasks(width):
    x = planted(width)
    z = fit(x).transform(x)
    assert z.shape == (len(x), 16)
    assert np.linalg.norm(z, axis=1) == pytest.approx(1)
    assert lp.metrics.recall_at_k(x - x.mean(0), GROUPS, queries=~TRAIN) < 0.1
    assert lp.metrics.recall_at_k(z, GROUPS, queries=~TRAIN) > 0.9


def test_needs_no_tasks():
    x = planted(24)
    probe = lp.ContrastiveProbe(dim=8).fit(x[TRAIN], GROUPS[TRAIN])
    assert lp.metrics.recall_at_k(probe.transform(x), GROUPS, queries=~TRAIN) > 0.9


def test_units_batching_and_grad_mode_do_not_change_the_fit():
    x, other = planted(24), planted(400, seed=1)
    z = fit(x).transform(x)
    with torch.inference_mode():
        scaled = fit(torch.tensor(1000 * x)).transform(1000 * x)
    together = lp.ContrastiveProbe(16).fit_each(
        [other[TRAIN], x[TRAIN]], GROUPS[TRAIN], TASKS[TRAIN]
    )
    for same in (scaled, together[1].transform(x)):
        assert same @ same.T == pytest.approx(z @ z.T, abs=0.01)


def test_batches_hold_whole_tasks():
    batches = lp.ContrastiveProbe(tasks_per_batch=15)._batches(torch.tensor(TASKS))
    epoch = [next(batches).numpy() for _ in range(3)]
    assert sorted(np.concatenate(epoch)) == list(range(len(TASKS)))
    assert sum(len(set(TASKS[rows])) for rows in epoch) == 40


def test_constant_rows_map_to_zero():
    x = np.full((len(GROUPS), 5), 2.0)
    assert not fit(x).transform(x).any()


def test_says_what_is_wrong_with_the_input():
    x = planted(24)
    with pytest.raises(ValueError, match="rows in several tasks"):
        lp.ContrastiveProbe().fit(x, ALGORITHMS, tasks=TASKS)
    with pytest.raises(ValueError, match="one with several rows"):
        lp.ContrastiveProbe().fit(x, np.arange(len(x)))
    with pytest.raises(ValueError, match=r"must be positive; got ContrastiveProbe\(temperature=0"):
        lp.ContrastiveProbe(temperature=0).fit(x, GROUPS)
    with pytest.raises(ValueError, match="not fitted"):
        lp.ContrastiveProbe().transform(x)
