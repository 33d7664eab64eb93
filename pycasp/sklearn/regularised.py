"""Mixtures with scikit-learn's four covariance types and its M-step.

A tied covariance is a full one that every component repeats, and a spherical one is a diagonal one
whose variances are equal. So all four run on the GMM's two kernels.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.threads import blas_threads
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import DIAGONAL, FULL, Covariance, Factors
from pycasp.specializers.gmm.mixtures import Mixtures, members
from pycasp.specializers.gmm.records import Parameters, Statistics

_TINY = 1e-300
_PRIOR_COUNT = 10 * np.finfo(np.float64).eps  # scikit-learn gives each component this much of 0.

Moments = tuple[Doubles, Doubles, Doubles]
"""Each component's own count, mean and covariance."""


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

    def pooled(self, counts: Doubles, means: Doubles, covars: Doubles) -> Moments:
        """The moments, with covariances of this type that have `reg_covar` added."""
        padded = counts + _PRIOR_COUNT
        if self.covariance_type == "tied":
            shared = np.einsum("m,mjk->jk", padded / padded.sum(), covars)
            covars = self.expanded(shared, means.shape)
        elif self.covariance_type == "spherical":
            covars = self.expanded(covars.mean(axis=1), means.shape)
        covars = covars + self.form.uncorrelated(np.full(means.shape[1], self.reg_covar))
        return padded, means * (counts / padded)[:, None], covars

    def estimate(self, counts: Doubles, means: Doubles, covars: Doubles) -> "Regularised":
        counts, means, covars = self.pooled(counts, means, covars)
        return Regularised(Parameters(counts / counts.sum(), means, covars), self).checked()


_Self = TypeVar("_Self", bound="Regularised")


class Regularised(Mixtures):
    """One mixture. Where PyCASP's own keep variances above a floor, this adds to them."""

    bound: float
    """After an M-step: the lower bound by which scikit-learn judges that step."""

    def __init__(self, params: Parameters, recipe: Recipe) -> None:
        super().__init__(params, np.empty((0, 1)), [len(params.weights)])
        self.recipe, self.is_singular = recipe, False

    @classmethod
    def from_attributes(cls, model: Any) -> "Regularised":
        params, factors = restored(model, model.weights_)
        mixtures = cls(params, Recipe(model.covariance_type, model.reg_covar))
        mixtures.factors = factors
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

    def checked(self: _Self) -> _Self:
        """Mends covariances that are not definite. With any `reg_covar`, rounding is to blame."""
        if not self._is_definite():
            floors = np.full((self.sizes[0], 1), max(self.recipe.reg_covar, _TINY**0.25))
            self.params = self.params._replace(covars=self.form.floored(self.params.covars, floors))
            self.is_singular = not self.recipe.reg_covar
        return self

    def maximised(self, stats: Statistics, mean_weight: float = 1.0) -> "Regularised":
        estimate = self.recipe.estimate(*self.moments(stats))
        estimate.bound = stats.log_likelihood / stats.n_rows
        return estimate

    def moments(self, stats: Statistics) -> Moments:
        counts = np.maximum(stats.counts, _TINY)[:, None]
        offsets = stats.first / counts
        covars = self.form.covariances(stats.second, counts, offsets)
        return stats.counts, stats.origin + offsets, covars

    def _is_definite(self) -> bool:
        if self.form is DIAGONAL:
            return bool(self.params.covars.min() > _TINY)
        try:
            return bool(self.factors.scale.size)
        except np.linalg.LinAlgError:
            return False


def restored(model: Any, weights: Any) -> tuple[Parameters, Factors]:
    """From its attributes. As in scikit-learn, `precisions_cholesky_` counts and not the rest."""
    recipe = Recipe(model.covariance_type, model.reg_covar)
    weights, means = (np.asarray(a, np.float64) for a in (weights, model.means_))
    if means.ndim != 2 or weights.shape != means.shape[:1]:
        raise ValueError(
            f"weights_ has the shape {weights.shape} and means_ {means.shape}, but they need "
            "one number and one row for each component."
        )
    roots = recipe.expanded(model.precisions_cholesky_, means.shape)
    if recipe.form is DIAGONAL:
        return Parameters(weights, means, covars := roots**-2), DIAGONAL.factors(covars)
    inverse = np.linalg.inv(roots)
    params = Parameters(weights, means, inverse.swapaxes(1, 2) @ inverse)
    if np.tril(roots, -1).any():  # One that a user has set may be the other triangle.
        return params, FULL.factors(params.covars)
    return params, FULL.factors_from(roots.swapaxes(1, 2), params.covars)


def moments_of(X: NDArray[Any], labels: NDArray[Any], M: int, form: Covariance) -> Moments:
    counts, means = np.zeros(M), np.zeros((M, X.shape[1]))
    covars = np.zeros((M, *form.shape(X.shape[1])))
    with blas_threads(1):
        for m, own in enumerate(members(labels, M)):
            if len(own):
                x, shares = X.take(own, axis=0), np.full(len(own), 1 / len(own))
                counts[m], means[m] = len(own), shares @ x
                covars[m] = form.scatter(x - means[m], shares)
    return counts, means, covars
