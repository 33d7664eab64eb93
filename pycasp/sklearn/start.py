"""scikit-learn's default start: its k-means++ seeds, and Lloyd's steps under its stopping rule."""

from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.cluster import KMeans, kmeans_plusplus

from pycasp import backends
from pycasp.backends.threads import blas_threads
from pycasp.sklearn.regularised import Recipe, Regularised
from pycasp.specializers.gmm.mixtures import members
from pycasp.specializers.kmeans.lloyd import Lloyd
from pycasp.specializers.rows import Rows

_MAX_STEPS, _TOLERANCE = 300, 1e-4


def kmeans_labels(
    X: NDArray[Any], rows: Rows, n_clusters: int, random_state: np.random.RandomState
) -> NDArray[Any]:
    centred = X - X.mean(axis=0)
    norms = np.einsum("ij,ij->i", centred, centred)
    # BLAS's threads would go on spinning, on the cores that ours are about to need.
    with blas_threads(1), sklearn.config_context(skip_parameter_validation=True):
        _, seeds = kmeans_plusplus(
            centred, n_clusters, x_squared_norms=norms, random_state=random_state
        )
    lloyd, centres = Lloyd(backends.select("KMeans"), rows, n_clusters), X[seeds].astype(np.float64)
    least_shift = _TOLERANCE * norms.mean() / X.shape[1]
    for _ in range(_MAX_STEPS):
        before, (_, centres) = centres, lloyd.step(centres)
        if np.square(centres - before).sum() <= least_shift:
            break
    labels = lloyd.predict(centres)
    if np.bincount(labels, minlength=n_clusters).all():
        return labels
    # It has its own way to refill an empty cluster, and its own warning if that fails.
    return np.asarray(KMeans(n_clusters, init=X[seeds], n_init=1).fit(X).labels_)


def from_labels(X: NDArray[Any], labels: NDArray[Any], M: int, recipe: Recipe) -> Regularised:
    counts, means = np.zeros(M), np.zeros((M, X.shape[1]))
    covars = np.zeros((M, *recipe.form.shape(X.shape[1])))
    with blas_threads(1):
        for m, own in enumerate(members(labels, M)):
            if len(own):
                x, shares = X.take(own, axis=0), np.full(len(own), 1 / len(own))
                counts[m], means[m] = len(own), shares @ x
                covars[m] = recipe.form.scatter(x - means[m], shares)
    return recipe.estimate(counts, means, covars)
