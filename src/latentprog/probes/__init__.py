"""Estimators on plain arrays, in scikit-learn's vocabulary."""

from .contrastive_loss import supervised_contrastive_loss as supervised_contrastive_loss
from .contrastive_pca import ContrastivePCA as ContrastivePCA
from .contrastive_probe import ContrastiveProbe as ContrastiveProbe
from .linear import LinearProbe as LinearProbe
from .rows import Rows as Rows
