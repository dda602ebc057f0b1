"""Estimators on plain arrays, in scikit-learn's vocabulary."""

from latentprog.probes.contrastive_pca import ContrastivePCA
from latentprog.probes.contrastive_probe import ContrastiveProbe, supervised_contrastive_loss
from latentprog.probes.linear import LinearProbe
from latentprog.probes.mean_difference import MeanDifferenceProbe
from latentprog.probes.rows import Rows

__all__ = [
    "ContrastivePCA",
    "ContrastiveProbe",
    "LinearProbe",
    "MeanDifferenceProbe",
    "Rows",
    "supervised_contrastive_loss",
]
