"""Latent programming horizons: how far ahead a model's state tells its program's properties."""

from latentprog.horizon.baselines import BASELINES, Baseline
from latentprog.horizon.comparison import Comparison
from latentprog.horizon.horizons import Horizon
from latentprog.horizon.latent import LatentTrajectory, latent_trajectory
from latentprog.horizon.outcome import ByStep
from latentprog.horizon.result import HorizonResult
from latentprog.horizon.settings import Settings
from latentprog.horizon.source import Source
from latentprog.horizon.splits import Fold, split_tasks
from latentprog.horizon.sweep import HorizonSweep
from latentprog.horizon.transfer import Transfer

__all__ = [
    "BASELINES",
    "Baseline",
    "ByStep",
    "Comparison",
    "Fold",
    "Horizon",
    "HorizonResult",
    "HorizonSweep",
    "LatentTrajectory",
    "Settings",
    "Source",
    "Transfer",
    "latent_trajectory",
    "split_tasks",
]
