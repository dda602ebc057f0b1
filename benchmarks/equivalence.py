"""The study's three costly steps beside their usual implementations, on 1,600 × 4,096 rows.

    python benchmarks/equivalence.py [--width 4096] [--only rsa cpca probe]

A study of 40 layers and 4 readouts repeats each step 160 times. The peers do a sample of one
repeat, which is scaled up to the whole of it.
"""

import argparse
import time
from itertools import combinations

import numpy as np
import scipy.linalg
import torch
from pytorch_metric_learning.losses import SupConLoss
from rsatoolbox.rdm import RDMs, compare
from scipy.spatial.distance import pdist, squareform
from timing import print_machine, timed

import latentprog as lp

SHAPE = (100, 2, 2, 4)
TASKS, ALGORITHMS, _, LANGUAGES = np.indices(SHAPE).reshape(4, -1)
GROUPS = 2 * TASKS + ALGORITHMS
TRAIN, QUERIES = (TASKS < 60) & (LANGUAGES < 3), (TASKS >= 60) & (LANGUAGES == 3)


def activations(width, seed=0):
    """Groups in 64 directions, under language offsets and power-law and white noise."""
    generator = np.random.default_rng(seed)

    def part(labels, rank, size, decay=0.3):
        scales = np.arange(1, rank + 1) ** -decay
        codes = generator.normal(size=(labels.max() + 1, rank)) * scales / np.linalg.norm(scales)
        return size * codes[labels] @ generator.normal(size=(rank, width))

    signal = part(GROUPS, 64, 1)
    noise = part(np.arange(len(GROUPS)), 1024, 2, decay=0.6)
    noise += 4 * generator.normal(size=noise.shape)
    return (signal + part(LANGUAGES, 4, 1) + noise).astype(np.float32)


def report(name, ours, peer, note):
    print(f"{name}: {ours:.3f} s against {peer:.2f} s, {peer / ours:.1f}× ({note})", flush=True)


def rsa(width, permutations=1000, sample=100):
    h = activations(width).reshape(*SHAPE, width)
    ours, (value, _) = timed(lambda: (lp.metrics.rsa(h), lp.metrics.rsa_null(h, permutations)), 3)

    contrasts = (h[:, 0].mean(1) - h[:, 1].mean(1)).swapaxes(0, 1)
    tables = [squareform(pdist(rows, "cosine")) for rows in contrasts]
    rdms = [RDMs(table[None]) for table in tables]

    def peer(order):
        moved = {b: RDMs(tables[b][np.ix_(order, order)][None]) for b in (1, 2, 3)}
        return np.mean(
            [compare(rdms[a], moved[b], "spearman") for a, b in combinations(range(4), 2)]
        )

    orders = [np.random.default_rng(seed).permutation(len(h)) for seed in range(sample)]
    seconds, _ = timed(lambda: [peer(order) for order in orders], 2)
    error = abs(value - peer(np.arange(len(h))))
    note = f"rsatoolbox, {sample} permutations timed; RSA differs by {error:.0e}"
    report(f"RSA with {permutations:,} permutations", ours, seconds * permutations / sample, note)


def cpca(width, rank=32):
    x = activations(width)[TASKS < 80].astype(float)
    foreground = x.reshape(-1, 8, width).mean(1)
    background = x - foreground.repeat(8, axis=0)
    alphas = np.geomspace(0.1, 30, 20)
    ours, fits = timed(lambda: lp.ContrastivePCA(rank).path(foreground, background, alphas), 2)

    setup, (wanted, unwanted) = timed(lambda: (np.cov(foreground.T), np.cov(background.T)))
    top = {"subset_by_index": (width - rank, width - 1)}
    for name, options in {"scipy.linalg.eigh": {}, f"eigh of the top {rank} only": top}.items():
        seconds, (_, vectors) = timed(
            lambda options=options: scipy.linalg.eigh(wanted - alphas[8] * unwanted, **options)
        )
        error = np.abs(np.abs(fits[8].components_) - np.abs(vectors[:, ::-1][:, :rank].T)).max()
        note = f"{name}, 1 alpha timed; components differ by {error:.0e}"
        report(f"cPCA over {len(alphas)} alphas", ours, setup + seconds * len(alphas), note)


def probe(width, readouts=4):
    xs = [activations(width, seed) for seed in range(readouts)]
    rows = [x[TRAIN] for x in xs]
    seconds, fits = timed(
        lambda: lp.ContrastiveProbe().fit_each(rows, GROUPS[TRAIN], TASKS[TRAIN]), 3
    )
    recall = lp.metrics.recall_at_k(fits[0].transform(xs[0]), GROUPS, queries=QUERIES)

    # The peer gets its best learning rate, and stops at the first check that reaches our recall.
    checks = [check for rate in (1e-4, 3e-4, 1e-3, 3e-3) for check in peer_training(xs[0], rate)]
    target = min(recall, max(check[1] for check in checks))
    peer, reached, rate, steps = min(check for check in checks if check[1] >= target)
    note = f"recall {recall:.3f}; pytorch-metric-learning {reached:.3f}, {steps} steps at {rate}"
    report("One contrastive probe", seconds / readouts, peer, note)


def peer_training(x, rate, steps=300, every=10):
    """Yield the training seconds and held-out recall so far, the rate and the step."""
    torch.manual_seed(0)
    x = torch.tensor((x - x[TRAIN].mean(0)) / x[TRAIN].std())
    rows, groups = x[TRAIN].view(60, -1, x.shape[1]), torch.tensor(GROUPS[TRAIN]).view(60, -1)
    layer, loss = torch.nn.Linear(x.shape[1], 128, bias=False), SupConLoss(temperature=0.1)
    adam = torch.optim.Adam(layer.parameters(), rate)
    seconds = 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        batch = torch.randperm(60)[:16]
        adam.zero_grad()
        loss(layer(rows[batch].flatten(0, 1)), groups[batch].flatten()).backward()
        adam.step()
        seconds += time.perf_counter() - start
        if step % every == 0:
            yield seconds, lp.metrics.recall_at_k(layer(x), GROUPS, queries=QUERIES), rate, step


if __name__ == "__main__":
    benchmarks = {"rsa": rsa, "cpca": cpca, "probe": probe}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    arguments = parser.parse_args()
    print_machine("scipy", "rsatoolbox", "pytorch-metric-learning")
    for name in arguments.only:
        benchmarks[name](arguments.width)
