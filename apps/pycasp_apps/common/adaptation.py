"""MAP adaptation of a background GMM's means, and the supervectors that are made from it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp import GMM

Array = NDArray[Any]


def mean_shifts(sums: Array, counts: Array, relevance: float) -> Array:
    """How far MAP adaptation moves each mean (Reynolds et al., 2000).

    `sums` are of the posterior times the frame less the mean, and `counts` are of the posterior.
    This is for callers that keep such statistics. From frames, `supervectors` is quicker.
    """
    return np.asarray(sums / (counts + relevance))


def kl_scales(background: GMM) -> Array:
    """(M x D,): sqrt(weight / variance), the factor for each element of a supervector.

    With it, the distance between two supervectors bounds the Kullback-Leibler divergence of their
    models (Campbell et al., 2006).
    """
    weights, _, variances = background.get_parameters()
    return np.asarray(np.sqrt(weights[:, None] / variances).ravel())


def supervectors(background: GMM, recordings: Iterable[Array]) -> Array:
    """A row for each array of frames: the shifts of the means, times `kl_scales`."""
    adapted = np.concatenate([background.supervector(frames) for frames in recordings])
    return np.asarray((adapted - background.get_parameters().means.ravel()) * kl_scales(background))
