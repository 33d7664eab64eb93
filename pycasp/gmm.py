"""Gaussian mixture models: the class, the records that it gives, and calls on many at once."""

from pycasp.specializers.gmm.agglomerative import Cluster, bic_gain, concatenated, n_distinct
from pycasp.specializers.gmm.model import GMM, Step, score_many, train_distributed, train_many
from pycasp.specializers.gmm.records import Parameters, Statistics

__all__ = [
    "GMM",
    "Cluster",
    "Parameters",
    "Statistics",
    "Step",
    "bic_gain",
    "concatenated",
    "n_distinct",
    "score_many",
    "train_distributed",
    "train_many",
]
