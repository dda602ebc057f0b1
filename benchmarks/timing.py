"""What every benchmark shares: a stopwatch, and a line that says what it ran on."""

import os
import platform
import time
from importlib.metadata import version

import torch


def timed(call, repeats=1):
    """The best time in seconds of `repeats` calls, and the last call's result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best, result


def print_machine(*packages):
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    print(f"{platform.machine()}, {os.cpu_count()} cores, {gpu}; {versions}")
