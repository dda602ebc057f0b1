"""Runs `stages.py` on the stand-in and on CUDA, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run(*arguments, **variables):
    env = os.environ | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert not done.returncode, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("device", ["sim", "cuda"])
def test_every_stage_on_a_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    run("-m", "pytest", "-q", "tests/accelerator/stages.py", TEST_DEVICE=device)


def test_the_gpu_benchmark_runs_at_a_small_size():
    printed = run("benchmarks/gpu.py", "sweep", "dense", "moe", "--device", "sim", "--small")
    assert printed.count("bare hooks") == 2
    assert "a layer" in printed
    assert "scikit-learn" in printed
