"""Where EM starts when a model lacks parameters: k-means on a bounded, seeded sample."""

import numpy as np

from pycasp.backends.base import Backend
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import Covariance
from pycasp.specializers.gmm.mixtures import members
from pycasp.specializers.gmm.records import Parameters
from pycasp.specializers.kmeans.lloyd import Lloyd, Sample
from pycasp.specializers.rows import Rows

_LLOYD_STEPS = 5


def start(
    backend: Backend,
    rows: Rows,
    n_components: int,
    form: Covariance,
    variance_floor: float,
    seed: int | None,
    means: Doubles | None,
) -> Parameters:
    """The weights, means and covariances of k-means clusters, or of the rows nearest to `means`."""
    sample = Sample(backend, rows, n_components, seed)
    lloyd = Lloyd(backend, sample.rows, n_components)
    if means is None:
        means = sample.seeds("components")
        for _ in range(_LLOYD_STEPS - 1):
            means = lloyd.step(means).means
    labels = lloyd.predict(means)

    x, weights = sample.x, sample.weights.astype(np.float64)
    spread = form.uncorrelated(x.var(axis=0, dtype=np.float64))
    counts = np.bincount(labels, weights, n_components)
    means, covars = means.copy(), np.empty((n_components, *spread.shape))
    for m, own in enumerate(members(labels, n_components)):
        covars[m] = spread
        if len(own):
            shares = weights[own] / counts[m]
            means[m] = np.einsum("i,id->d", shares, x[own])
            if len(own) > 1:
                covars[m] = form.scatter(x[own] - means[m], shares)

    counts[counts == 0] = weights.mean()
    floors = np.full((n_components, 1), variance_floor)
    return Parameters(counts / counts.sum(), means, form.floored(covars, floors))
