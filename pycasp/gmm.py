"""Gaussian mixture models: the class, the records that it gives, and calls on many at once."""

from pycasp.specializers.gmm.model import GMM, Step, score_many, train_distributed, train_many
from pycasp.specializers.gmm.records import Parameters, Statistics

__all__ = [
    "GMM",
    "Parameters",
    "Statistics",
    "Step",
    "score_many",
    "train_distributed",
    "train_many",
]
