"""Mixtures with scikit-learn's four covariance types, its k-means start and its M-step.

A tied covariance is a full one that every component repeats, and a spherical one is a diagonal one
whose variances are equal. So all four run on the GMM's two kernels.
"""

from typing import Any, NamedTuple

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.cluster import KMeans, kmeans_plusplus

from pycasp import backends
from pycasp.backends.threads import blas_threads
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import DIAGONAL, FULL, Covariance
from pycasp.specializers.gmm.mixtures import Mixtures, members
from pycasp.specializers.gmm.records import Parameters, Statistics
from pycasp.specializers.kmeans.lloyd import Lloyd
from pycasp.specializers.rows import Rows

_TINY = 1e-300
_PRIOR_COUNT = 10 * np.finfo(np.float64).eps  # scikit-learn gives each component this much of 0.


_MAX_STEPS, _TOLERANCE = 300, 1e-4


class Recipe(NamedTuple):
    """How covariances are estimated."""

    covariance_type: str
    reg_covar: float

    @property
    def form(self) -> Covariance:
        return FULL if self.covariance_type in ("full", "tied") else DIAGONAL

    def expanded(self, array: Any, shape: tuple[int, ...]) -> Doubles:
        """From scikit-learn's shape for covariances to the kernels', for means of this shape."""
        array = np.asarray(array, np.float64)
        array = array[:, None] if self.covariance_type == "spherical" else array
        return np.broadcast_to(array, (shape[0], *self.form.shape(shape[1])))

    def packed(self, array: Doubles) -> Doubles:
        """The reverse."""
        if self.covariance_type == "tied":
            return np.asarray(array[0])
        return array[:, 0] if self.covariance_type == "spherical" else array

    def estimate(self, counts: Doubles, means: Doubles, covars: Doubles) -> "Regularised":
        """From each component's own count, mean and covariance."""
        padded = counts + _PRIOR_COUNT
        weights, means = padded / padded.sum(), means * (counts / padded)[:, None]
        if self.covariance_type == "tied":
            covars = self.expanded(np.einsum("m,mjk->jk", weights, covars), means.shape)
        elif self.covariance_type == "spherical":
            covars = self.expanded(covars.mean(axis=1), means.shape)
        covars = covars + self.form.uncorrelated(np.full(means.shape[1], self.reg_covar))
        mixtures = Regularised(Parameters(weights, means, covars), self)
        if not mixtures.is_definite():  # With any reg_covar, rounding is to blame.
            floors = np.full((len(means), 1), max(self.reg_covar, _TINY**0.25))
            params = Parameters(weights, means, self.form.floored(covars, floors))
            mixtures = Regularised(params, self, is_singular=not self.reg_covar)
        return mixtures


class Regularised(Mixtures):
    """One mixture. Where PyCASP's own keep variances above a floor, this adds to them."""

    def __init__(self, params: Parameters, recipe: Recipe, *, is_singular: bool = False) -> None:
        super().__init__(params, np.empty((0, 1)), [len(params.weights)])
        self.recipe, self.is_singular = recipe, is_singular

    @classmethod
    def from_attributes(cls, model: Any) -> "Regularised":
        """As in scikit-learn, the precisions' factors count and `covariances_` does not."""
        recipe = Recipe(model.covariance_type, model.reg_covar)
        weights, means = (np.asarray(a, np.float64) for a in (model.weights_, model.means_))
        if means.ndim != 2 or weights.shape != means.shape[:1]:
            raise ValueError(
                f"weights_ has the shape {weights.shape} and means_ {means.shape}, but they need "
                "one number and one row for each component."
            )
        roots = recipe.expanded(model.precisions_cholesky_, means.shape)
        if recipe.form is DIAGONAL:
            return cls(Parameters(weights, means, roots**-2), recipe)
        inverse = np.linalg.inv(roots)
        mixtures = cls(Parameters(weights, means, inverse.swapaxes(1, 2) @ inverse), recipe)
        if not np.tril(roots, -1).any():  # One that a user has set may be the other triangle.
            mixtures.factors = FULL.factors_from(roots.swapaxes(1, 2), mixtures.params.covars)
        return mixtures

    def attributes(self, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        (weights, means, covars), packed = self.params, self.recipe.packed
        roots = self.factors.scale * 2**0.5
        if self.form is FULL:
            roots = roots.swapaxes(1, 2)
        arrays = {
            "weights_": weights,
            "means_": means,
            "covariances_": packed(covars),
            "precisions_cholesky_": packed(roots),
            "precisions_": packed(roots @ roots.swapaxes(1, 2) if self.form is FULL else roots**2),
        }
        return {name: np.array(array, dtype, order="C") for name, array in arrays.items()}

    def is_definite(self) -> bool:
        if self.form is DIAGONAL:
            return bool(self.params.covars.min() > _TINY)
        try:
            return bool(self.factors.scale.size)
        except np.linalg.LinAlgError:
            return False

    def maximised(self, stats: Statistics, mean_weight: float = 1.0) -> "Regularised":
        counts = np.maximum(stats.counts, _TINY)[:, None]
        offsets = stats.first / counts
        covars = self.form.covariances(stats.second, counts, offsets)
        return self.recipe.estimate(stats.counts, stats.origin + offsets, covars)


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
    min_shift = _TOLERANCE * norms.mean() / X.shape[1]
    for _ in range(_MAX_STEPS):
        before, (_, centres) = centres, lloyd.step(centres)
        if np.square(centres - before).sum() <= min_shift:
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
