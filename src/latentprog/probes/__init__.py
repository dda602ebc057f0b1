"""Estimators on plain arrays, in scikit-learn's vocabulary."""


from .contrastive_pca import ContrastivePCA as ContrastivePCA
