"""Rows and labels for the probe benchmarks. Labels are made up, and constant within a step."""

from pathlib import Path

import numpy as np
import torch

import latentprog as lp

MODELS = {
    576: ("HuggingFaceTB/SmolLM2-135M-Instruct", 16),
    2048: ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 4),
}
COUNTS = {576: 70_000, 2048: 72_000}
ROWS_A_STEP = 10


def real_rows(width, cache, runs):
    """A model's rows over the start of each transcript in a folder, massive tokens included."""
    path = Path(cache) / f"real-rows-{width}-{Path(runs).name}.npy"
    if not path.exists():
        (model, layer), pieces = MODELS[width], []
        recorder = lp.ActivationRecorder(model, layers=[layer])
        for run in lp.TrajectoryDataset.load(runs, progress=False):
            text = "\n".join(message.content for message in run.messages[2:])[:6000]
            pieces.append(recorder.capture(recorder.tokenizer.encode(text)[:700])[layer].float())
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, torch.cat(pieces)[: COUNTS[width]])
    return np.load(path)


def correlated_rows(count, width, seed=0):
    """Gaussian rows whose covariance has a power-law spectrum, as residual streams do."""
    generator = torch.Generator().manual_seed(seed)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    mixing = torch.arange(1, width + 1)[:, None] ** -0.6 * rotation
    return (torch.randn(count, width, generator=generator) @ mixing + 1).numpy()


def planted_labels(x, targets, seed=0):
    """Noisy linear functions of each step's mean row, with 5% to 50% positives."""
    generator = np.random.default_rng(seed)
    means = x.reshape(-1, ROWS_A_STEP, x.shape[1]).mean(axis=1)
    directions = generator.normal(size=(x.shape[1], targets)) / x.std(axis=0)[:, None]
    signal = means @ directions.astype(np.float32)
    low, high = np.quantile(signal, [0.16, 0.84], axis=0)
    signal *= 2 / (high - low) * generator.uniform(2, 8, targets)
    noisy = signal + generator.logistic(size=signal.shape)
    cuts = np.diag(np.quantile(noisy, generator.uniform(0.5, 0.95, targets), axis=0))
    return np.repeat(noisy > cuts, ROWS_A_STEP, axis=0).astype(np.float32)


def persistent_labels(x, targets, seed=0):
    """Labels that turn to 1 at a random step and stay so, in runs of 15 steps of 40 rows."""
    generator = np.random.default_rng(seed)
    run, step = np.divmod(np.arange(len(x)) // 40, 15)
    turns = generator.geometric(generator.uniform(0.03, 0.15, targets), (run[-1] + 1, targets))
    return (step[:, None] >= turns[run]).astype(np.float32)
