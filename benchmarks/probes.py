"""The probes against their peers, at the same optimum where there is one.

    pip install --no-deps probekit probelab
    python benchmarks/probes.py real | narrow | single | ridge | attention --runs RUNS
    python benchmarks/probes.py gaussian | torch | adam | bootstrap | gpu

Peers get rows that are already standardised, in float32, for free. Our time includes everything.
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import sklearn
import torch
from probe_data import correlated_rows, persistent_labels, planted_labels, real_rows
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import roc_auc_score
from timing import print_machine, timed
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import latentprog as lp
from latentprog.probes.fits import L2_PATH

L2 = 1e-3
TARGETS = 204


class Problem:
    def __init__(self, x, y):
        self.x, self.y = x, y
        self.mean, self.std = x.mean(0, dtype=float), x.std(0, dtype=float)
        self.z = (x - self.mean.astype(np.float32)) / self.std.astype(np.float32)

    def objective(self, weights, bias, target):
        logits = (self.z @ weights.astype(np.float32)).astype(float) + bias
        loss = np.logaddexp(0, logits) - self.y[:, target] * logits
        return loss.mean() + L2 / 2 * np.square(weights, dtype=float).sum()

    def our_objective(self, probe, target):
        coef = probe.coef_[target]
        return self.objective(coef * self.std, probe.intercept_[target] + coef @ self.mean, target)

    def scikit_learn(self, solver, target):
        fit = LogisticRegression(C=1 / (L2 * len(self.z)), solver=solver, max_iter=5000)
        fit.fit(self.z, self.y[:, target])
        return fit.coef_[0], fit.intercept_[0]

    def probekit(self, target):
        from probekit.fitters.batch.logistic import fit_logistic_batch

        z, y = torch.from_numpy(self.z)[None], torch.from_numpy(self.y[:, target])
        # Its default tolerance is below what float32 reaches, which would flatter us.
        fit = fit_logistic_batch(z, y, c_param=1 / (L2 * len(y)), tol=1e-2, normalize=False)
        return fit.weights[0], fit.biases[0]

    def peers(self):
        return {
            "scikit-learn lbfgs": lambda target: self.scikit_learn("lbfgs", target),
            "scikit-learn newton-cholesky": lambda t: self.scikit_learn("newton-cholesky", t),
            "probekit": self.probekit,
        }


def fit_ours(problem, repeats):
    seconds, probe = timed(lambda: lp.LinearProbe(L2).fit(problem.x, problem.y), repeats)
    assert probe.converged_.all()
    (count, width), targets = problem.x.shape, problem.y.shape[1]
    print(f"{targets} probes on {count:,} × {width:,}: {seconds:.3f} s", end=", ")
    print(f"{probe.n_iter_.mean():.1f} iterations a probe")
    return seconds, probe


def against_peers(problem, samples, repeats=1):
    """`samples` says how many targets each peer is timed on."""
    seconds, probe = fit_ours(problem, max(repeats, 2))
    for (name, peer), sample in zip(problem.peers().items(), samples, strict=False):
        times, excess = [], []
        for target in range(sample):
            elapsed, fit = timed(lambda: peer(target), repeats)  # noqa: B023
            times.append(elapsed)
            excess.append(problem.our_objective(probe, target) - problem.objective(*fit, target))
        ratio = np.mean(times) / (seconds / problem.y.shape[1])
        print(f"  {name}: {np.mean(times):.3f} s a probe (mean of {sample}), {ratio:.1f}×", end="")
        print(f"; our objective is at most {max(excess):+.1e} from theirs")


def wide_problem(count=70_000):
    x = correlated_rows(count, 2048)
    return Problem(x, planted_labels(x, TARGETS))


def on_real_rows(x, samples):
    for labels in (persistent_labels, planted_labels):
        print(labels.__name__)
        against_peers(Problem(x, labels(x, TARGETS)), samples)


def real(arguments):
    on_real_rows(real_rows(2048, arguments.cache, arguments.runs), (3, 2, 1))


def narrow(arguments):
    on_real_rows(real_rows(576, arguments.cache, arguments.runs), (4, 4, 4))


def gaussian(arguments):
    against_peers(wide_problem(), (3,))


def single(arguments):
    for width in (576, 2048):
        x = real_rows(width, arguments.cache, arguments.runs)
        for rows, repeats in ((x[:2000], 3), (x, 1)):
            against_peers(Problem(rows, planted_labels(rows, 1)), (1, 1), repeats)


def ridge(arguments):
    """scikit-learn fits all the targets at once for each l2, and validation error chooses."""
    x, generator = real_rows(2048, arguments.cache, arguments.runs), np.random.default_rng(0)
    z = Problem(x[:60_000], None)
    held_out = (x[60_000:] - z.mean.astype("f4")) / z.std.astype("f4")
    signal = np.concatenate([z.z, held_out]) @ generator.normal(size=(2048, TARGETS)).astype("f4")
    noise = generator.normal(size=signal.shape) * np.geomspace(0.3, 30, TARGETS)
    y, truth = np.split((signal / signal.std(0) + noise).astype("f4"), [60_000])
    probe = lp.RidgeProbe(L2_PATH)
    seconds, _ = timed(lambda: probe.fit(x[:60_000], y, validation=(x[60_000:], truth)), 2)
    print(f"{TARGETS} ridge targets on 60,000 × 2,048, with l2 selection: {seconds:.1f} s")

    def by_cholesky():
        return [
            Ridge(l2 * len(y), solver="cholesky").fit(z.z, y).predict(held_out) for l2 in L2_PATH
        ]

    def by_one_gram():  # RidgeCV has one decomposition for all, but cannot take validation rows.
        return RidgeCV(np.multiply(L2_PATH, len(y)), alpha_per_target=True).fit(z.z, y)

    elapsed, predictions = timed(by_cholesky)
    best = np.square(np.array(predictions) - truth).sum(axis=1).argmin(axis=0)
    theirs = np.array(predictions)[best, :, np.arange(TARGETS)].T
    gap = np.abs(probe.predict(x[60_000:]) - theirs).mean(0) / theirs.std(0)
    print(f"  Ridge for each l2: {elapsed:.1f} s, {elapsed / seconds:.1f}×", end="")
    print(f"; predictions differ by at most {gap.max():.0e} of their spread")
    elapsed, _ = timed(by_one_gram)
    print(f"  RidgeCV, by leave-one-out: {elapsed:.1f} s, {elapsed / seconds:.1f}×")


def attention(arguments):
    """Real rows in steps of 24. In a positive step, one row moves along the target's direction."""
    import probelab

    rows, generator = real_rows(576, arguments.cache, arguments.runs), np.random.default_rng(0)
    rows = rows[np.linalg.norm(rows, axis=1) < 5 * np.median(np.linalg.norm(rows, axis=1))]
    x = ((rows - rows.mean(0)) / rows.std(0))[: 2900 * 24].reshape(2900, 24, -1)
    y = (generator.random((len(x), 64)) < 0.3).astype("f4")
    for labels in y.T:
        direction = generator.normal(size=x.shape[2])
        at = np.arange(len(x)), generator.integers(24, size=len(x))
        x[at] += labels[:, None] * direction * arguments.shift / np.linalg.norm(direction)
    order = np.random.default_rng(1).permutation(len(x))
    x, y = torch.from_numpy(x[order]), y[order]
    # probelab holds out a fifth of what it is given, so both train on 1,840 steps.
    seconds, probe = timed(
        lambda: lp.AttentionProbe().fit(
            x[:1840], y[:1840], validation=(x[1840:2300], y[1840:2300])
        ),
        2,
    )
    ours = lp.metrics.auc(y[2300:], probe.decision_function(x[2300:]))
    print(f"64 probes on 1,840 steps × 24 × 576: {seconds:.1f} s, test AUC {ours.mean():.3f}")
    train, test = (
        probelab.Activations.from_padded(part, torch.ones(part.shape[:2], dtype=torch.bool))
        for part in (x[:2300], x[2300:])
    )
    for kind in (probelab.probes.PositionalAttention, probelab.probes.RollingAttention):
        fits = [
            timed(partial(kind(seed=0).fit, train, torch.tensor(y[:2300, t]))) for t in range(4)
        ]
        elapsed = np.mean([each for each, _ in fits])
        theirs = lp.metrics.auc(y[2300:, :4], torch.stack([p.predict(test) for _, p in fits], 1))
        print(
            f"  {kind.__name__}: {elapsed:.1f} s a probe, {elapsed * 64 / seconds:.0f}×;", end=" "
        )
        print(f"test AUC {theirs.mean():.3f}, and ours on those four {ours[:4].mean():.3f}")


def torch_lbfgs(arguments):
    """One multi-output fit, stopped as soon as its mean objective is within 1e-5 of ours."""
    problem = wide_problem()
    seconds, probe = fit_ours(problem, 2)
    goal = np.mean([problem.our_objective(probe, target) for target in range(TARGETS)]) + 1e-5
    z, y = torch.from_numpy(problem.z), torch.from_numpy(problem.y)
    linear = torch.nn.Linear(z.shape[1], TARGETS)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(
        linear.parameters(), max_iter=5000, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = log_loss(linear(z), y) * TARGETS + L2 / 2 * linear.weight.square().sum()
        if loss / TARGETS < goal:
            raise StopIteration
        loss.backward()
        return loss

    def solve():
        try:
            optimizer.step(closure)
        except StopIteration:
            return True
        return False

    elapsed, reached = timed(solve)
    print(f"  torch.optim.LBFGS: {elapsed:.1f} s, {elapsed / seconds:.1f}×; reached: {reached}")


def adam_trial(train, validation, generator):
    """The paper's recipe: one random setting of Adam, stopped early on validation loss."""
    rate, decay = 10 ** generator.uniform(-4, -1), 10 ** generator.uniform(-5, -1)
    batch, patience = generator.choice([256, 512, 1024]), generator.choice([10, 25, 50])
    linear = torch.nn.Linear(train[0].shape[1], 2)
    optimizer = torch.optim.Adam(linear.parameters(), rate, weight_decay=decay)
    best, best_epoch, direction = np.inf, 0, None
    for epoch in range(1000):
        for rows in torch.randperm(len(train[0])).split(int(batch)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(linear(train[0][rows]), train[1][rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = torch.nn.functional.cross_entropy(linear(validation[0]), validation[1])
            if loss < best:
                best, best_epoch, direction = loss, epoch, linear.weight[1] - linear.weight[0]
        if epoch - best_epoch >= patience:
            break
    return direction


def adam(arguments):
    """4 properties × 51 horizons: the recipe trains 20 trials a property and 200 more probes."""
    x = correlated_rows(100_000, 2048)
    y = planted_labels(x, TARGETS)
    train, validation, test = (
        (x[part], y[part]) for part in (np.s_[:70_000], np.s_[70_000:85_000], np.s_[85_000:])
    )
    seconds, probe = timed(lambda: lp.LinearProbe(L2_PATH).fit(*train, validation=validation))
    ours = lp.metrics.TaskBootstrap(np.arange(15_000) // 200)
    our_auc = ours.auc(test[1][:, 0], probe.decision_function(test[0])[:, 0])
    mean = train[0].mean(0)
    parts = [
        (torch.from_numpy(rows - mean), torch.from_numpy(labels[:, 0]).long())
        for rows, labels in (train, validation, test)
    ]
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    trials = [timed(lambda: adam_trial(*parts[:2], generator)) for _ in range(arguments.trials)]
    best = max((w for _, w in trials), key=lambda w: lp.metrics.auc(parts[1][1], parts[1][0] @ w))
    their_auc = ours.auc(parts[2][1], parts[2][0] @ best)
    recipe = np.mean([elapsed for elapsed, _ in trials]) * (4 * 20 + TARGETS - 4)
    print(f"{TARGETS} probes with l2 selection: {seconds:.1f} s")
    print(f"  Adam, from {len(trials)} trials: {recipe:.0f} s, {recipe / seconds:.0f}×")
    print(
        f"  test AUC: ours {our_auc.value:.4f}, Adam's {their_auc.value:.4f}", our_auc - their_auc
    )


def bootstrap(arguments):
    generator = np.random.default_rng(0)
    tasks = generator.integers(75, size=200_000)
    y = generator.random(len(tasks)) < generator.random(75)[tasks]
    scores = (y + generator.normal(size=len(y))).astype(np.float32)
    seconds, _ = timed(lambda: lp.metrics.TaskBootstrap(tasks).auc(y, scores).low, 5)
    resampler = lp.metrics.TaskBootstrap(tasks)
    elapsed, looped = timed(
        lambda: [roc_auc_score(y, scores, sample_weight=w[tasks]) for w in resampler.draws[1:51]]
    )
    error = np.abs(resampler.auc(y, scores).samples[1:51] - looped).max()
    print(
        f"1,000 resamples: {seconds:.3f} s; a roc_auc_score loop (50 timed): {20 * elapsed:.0f} s"
    )
    print(f"  {20 * elapsed / seconds:.0f}×; the largest difference is {error:.0e}")


def gpu(arguments):
    """Needs SCIPY_ARRAY_API=1. scikit-learn needs float32 rows, so it gets its own copy."""
    base = torch.from_numpy(correlated_rows(100_000, 2048)).to(arguments.device)
    x = torch.empty(arguments.rows, 2048, dtype=torch.bfloat16, device=base.device)
    for piece in x.split(len(base)):
        piece.copy_((base + base[torch.randperm(len(base))])[: len(piece)])
    directions = torch.randn(2048, TARGETS, device=x.device, dtype=x.dtype)
    y = torch.cat([(piece - 2) @ directions for piece in x.split(len(base))])
    y = (y + 2 * torch.randn_like(y) > 1).to(torch.uint8)
    cut = int(0.85 * len(x))
    probe = lp.LinearProbe(L2_PATH, device=x.device)
    seconds, _ = timed(lambda: probe.fit(x[:cut], y[:cut], validation=(x[cut:], y[cut:])))
    print(f"{TARGETS} probes with l2 selection on {len(x):,} rows: {seconds:.1f} s")
    x = x[:cut].cpu()
    z = torch.empty(x.shape, device=base.device).copy_(x)
    z.sub_(z[: len(base)].mean(0)).div_(z[: len(base)].std(0))
    with sklearn.config_context(array_api_dispatch=True):
        fits = (LogisticRegression(C=1 / (l2 * cut), max_iter=5000) for l2 in L2_PATH)
        elapsed, _ = timed(lambda: [fit.fit(z, y[:cut, 0]) for fit in fits])
    print(f"  scikit-learn, one probe: {elapsed:.1f} s, {elapsed * TARGETS / seconds:.0f}×")


if __name__ == "__main__":
    cases = {
        case.__name__: case
        for case in (real, narrow, single, ridge, attention, gaussian, adam, bootstrap, gpu)
    }
    cases["torch"] = torch_lbfgs
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--cache", default=f"{tempfile.gettempdir()}/latentprog-benchmarks")
    parser.add_argument("--runs", help="a folder of runs, whose text gives the real rows")
    parser.add_argument("--shift", type=float, default=3, help="of the attention case's signal")
    parser.add_argument("--trials", type=int, default=20, help="of Adam")
    parser.add_argument("--rows", type=int, default=7_500_000, help="for the GPU case")
    parser.add_argument("--device", default="cuda", help="for the GPU case")
    arguments = parser.parse_args()
    print_machine("scikit-learn", "numpy")
    for name in arguments.cases:
        cases[name](arguments)
