"""Estimators on plain arrays, in scikit-learn's vocabulary."""

from latentprog.probes.attention import AttentionProbe
from latentprog.probes.contrastive_pca import ContrastivePCA
from latentprog.probes.contrastive_probe import ContrastiveProbe, supervised_contrastive_loss
from latentprog.probes.linear import LinearProbe
from latentprog.probes.mean_difference import MeanDifferenceProbe
from latentprog.probes.ridge import RidgeProbe
from latentprog.probes.rows import Rows

__all__ = [
    "AttentionProbe",
    "ContrastivePCA",
    "ContrastiveProbe",
    "LinearProbe",
    "MeanDifferenceProbe",
    "RidgeProbe",
    "Rows",
    "supervised_contrastive_loss",
]
