"""Rows and labels for the probe benchmarks. Labels are planted, and constant within a step."""

import sysconfig
from pathlib import Path

import numpy as np
import torch

import latentprog as lp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_A_STEP = 10


def real_rows(count, cache, runs=None):
    """Layer 16 of SmolLM2-135M over the start of many texts, massive first tokens included.

    The texts are the standard library's source files, or the transcripts in the folder `runs`.
    """
    path = Path(cache) / f"real-rows-{count}{f'-{Path(runs).name}' if runs else ''}.npy"
    if not path.exists():
        recorder, pieces = lp.ActivationRecorder(MODEL, layers=[16]), []
        for text in texts(runs):
            pieces.append(recorder.capture(recorder.tokenizer.encode(text)[:700])[16].float())
            if sum(map(len, pieces)) >= count:
                break
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, torch.cat(pieces)[:count])
    return np.load(path)


def texts(runs):
    if runs is None:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return (source.read_text("utf-8")[:4000] for source in sources)
    loaded = lp.TrajectoryDataset.load(runs, progress=False)
    return ("\n".join(message.content for message in run.messages[2:])[:6000] for run in loaded)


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
