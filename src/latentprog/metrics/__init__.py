"""Scores on plain arrays."""

from latentprog.metrics.bootstrap import Estimate, TaskBootstrap
from latentprog.metrics.calibration import brier, ece
from latentprog.metrics.geometry import cka, cka_null, clsa, clsa_null, rsa, rsa_null
from latentprog.metrics.ranking import auc, concordance
from latentprog.metrics.retrieval import cross_language_top1, recall_at_k, two_way_choice

__all__ = [
    "Estimate",
    "TaskBootstrap",
    "auc",
    "brier",
    "cka",
    "cka_null",
    "clsa",
    "clsa_null",
    "concordance",
    "cross_language_top1",
    "ece",
    "recall_at_k",
    "rsa",
    "rsa_null",
    "two_way_choice",
]
