"""The covariance types. Whatever differs between them on the host is here, one class to each."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.threads import blas_threads, memory_threads
from pycasp.specializers.arguments import Doubles, Indices

# No direction of a full covariance is thinner than this share of its features' variances. Much
# below it, rounding alone could leave a matrix that has no Cholesky factor.
RELATIVE_FLOOR = 1e-10
_MAX_ASYMMETRY = 1e-4  # In correlation. Room for matrices that were computed in float32.
_MIN_THREADED_FEATURES = 64  # Below this, LAPACK uses one thread unasked.
_FACTORED_AT_ONCE = 1 << 20  # In cubes of the feature count: about a millisecond's work.

_Result = TypeVar("_Result")


class Factors(NamedTuple):
    """What the kernels' terms need of M covariances."""

    scale: Doubles
    """In the covariances' shape: |scale z|^2 is half of z's squared Mahalanobis length."""
    diagonal: Doubles
    """(M, D): the scale's diagonal."""
    precisions: Doubles
    """(M, D): 1 over each feature's variance given the others."""
    inflation: Doubles | float
    """Each feature's variance over its variance given the others."""


class Diagonal:
    """Variances alone. Arrays have a first axis of M components, so a vector is (M, D)."""

    name = "diag"

    def shape(self, n_features: int) -> tuple[int, ...]:
        """The shape of one component's covariance."""
        return (n_features,)

    def n_cells(self, n_features: int) -> int:
        """How many sums one component has: its first moments, its products and its count."""
        return 2 * n_features + 1

    def checked(self, covars: Doubles) -> Doubles:
        """A user's finite covariances, as they are kept. Raises ValueError if one is invalid."""
        if covars.min() <= 0:
            raise ValueError(f"covars must be variances above 0, but one is {covars.min():g}.")
        return covars

    def outer(self, a: Doubles, b: Doubles) -> Doubles:
        """The products of two vectors' elements, in the covariances' shape."""
        return a * b

    def unpack(self, products: Doubles, n_features: int) -> Doubles:
        """The kernels' sums of products, in the covariances' shape."""
        return products

    def covariances(self, second: Doubles, counts: Doubles, offsets: Doubles) -> Doubles:
        """From second moments, (M, 1) counts, and the means' offsets from the moments' origin."""
        return second / counts - offsets * offsets

    def floored(self, covars: Doubles, floors: Doubles) -> Doubles:
        """The likeliest covariances with no variance below the (M, 1) floors, in any direction."""
        return np.maximum(covars, floors)

    def factors(self, covars: Doubles) -> Factors:
        precisions = 1 / covars
        scale = np.sqrt(0.5 * precisions)
        return Factors(scale, scale, precisions, 1.0)

    def apply(self, scale: Doubles, vectors: Doubles) -> Doubles:
        """Each component's scale times its vector."""
        return scale * vectors

    def moments(self, x: NDArray[Any], shares: Doubles, starts: Indices) -> tuple[Doubles, Doubles]:
        """The mean and the covariance of each run of rows, whose shares add up to 1."""
        means, z = _centred(x, shares, starts)
        z *= z
        z *= shares
        return means, np.add.reduceat(z, starts, axis=1).T

    def colour(self, noise: Doubles, covar: Doubles) -> Doubles:
        """Rows with one covariance, from (n, D) rows of standard normal noise."""
        return np.asarray(noise * np.sqrt(covar))

    def uncorrelated(self, variances: Doubles) -> Doubles:
        """One covariance, with these (D,) variances."""
        return variances


class Full:
    """Whole matrices. It has the same methods as `Diagonal`, which describes them."""

    name = "full"

    def shape(self, n_features: int) -> tuple[int, ...]:
        return (n_features, n_features)

    def n_cells(self, n_features: int) -> int:
        return n_features + n_features * (n_features + 1) // 2 + 1

    def checked(self, covars: Doubles) -> Doubles:
        deviations = np.sqrt(DIAGONAL.checked(_diagonals(covars)))
        gaps = np.abs(covars - _transposed(covars)) / self.outer(deviations, deviations)
        if gaps.max() > _MAX_ASYMMETRY:
            m = gaps.max(axis=(1, 2)).argmax()
            raise ValueError(f"covars[{m}] is not symmetric. Give the whole covariance matrix.")
        covars = np.where(gaps == 0, covars, (covars + _transposed(covars)) / 2)
        if bad := _indefinite(covars):
            raise ValueError(
                f"covars[{bad[0]}] is not positive definite. Add a little to its diagonal, or use "
                "cvtype='diag'."
            )
        return covars

    def outer(self, a: Doubles, b: Doubles) -> Doubles:
        return a[:, :, None] * b[:, None, :]

    def unpack(self, products: Doubles, n_features: int) -> Doubles:
        return products.take(_places_in_triangle(n_features), axis=1)

    def covariances(self, second: Doubles, counts: Doubles, offsets: Doubles) -> Doubles:
        return second / counts[:, None] - self.outer(offsets, offsets)

    def floored(self, covars: Doubles, floors: Doubles) -> Doubles:
        """In units of the floor, eigenvalues under 1 are raised to it."""
        units = np.sqrt(np.maximum(floors, RELATIVE_FLOOR * _diagonals(covars)))
        squares, identity = self.outer(units, units), np.eye(covars.shape[1])
        if thin := _indefinite(covars / squares - identity):
            # Sums that lost their digits can give variances under 0 and correlations over 1.
            deviations = np.sqrt(np.maximum(_diagonals(covars[thin]), 0))
            bounds = self.outer(deviations, deviations)
            possible = covars[thin].clip(-bounds, bounds)
            with _repeatable(covars):
                values, vectors = np.linalg.eigh(possible / squares[thin])
                lack = (vectors * np.maximum(1 - values, 0)[:, None]) @ _transposed(vectors)
            covars = covars.copy()
            covars[thin] = possible + (lack + _transposed(lack)) / 2 * squares[thin]
        return covars

    def factors(self, covars: Doubles) -> Factors:
        def inverted(part: slice) -> Doubles:
            # An upper triangle needs no pivoting, so its inverse is one too, exactly.
            return _transposed(np.linalg.inv(_transposed(np.linalg.cholesky(covars[part]))))

        return self.factors_from(np.concatenate(_in_parts(inverted, covars)), covars)

    def factors_from(self, inverse: Doubles, covars: Doubles) -> Factors:
        """`factors`, given the inverses of the covariances' lower Cholesky factors."""
        precisions = np.einsum("mjd,mjd->md", inverse, inverse)
        scale = inverse * 0.5**0.5
        return Factors(scale, _diagonals(scale), precisions, precisions * _diagonals(covars))

    def apply(self, scale: Doubles, vectors: Doubles) -> Doubles:
        return np.asarray(np.einsum("mjd,md->mj", scale, vectors))

    def moments(self, x: NDArray[Any], shares: Doubles, starts: Indices) -> tuple[Doubles, Doubles]:
        means, z = _centred(x, shares, starts)
        with blas_threads(1):
            runs = np.split(z * np.sqrt(shares), starts[1:], axis=1)
            return means, np.array([run @ run.T for run in runs])

    def colour(self, noise: Doubles, covar: Doubles) -> Doubles:
        with blas_threads(1):
            return np.asarray(noise @ np.linalg.cholesky(covar).T)

    def uncorrelated(self, variances: Doubles) -> Doubles:
        return np.diag(variances)


Covariance = Diagonal | Full
DIAGONAL: Diagonal = Diagonal()
FULL: Full = Full()
TYPES: dict[str, Covariance] = {DIAGONAL.name: DIAGONAL, FULL.name: FULL}


def type_of(covars: Doubles) -> Covariance:
    return FULL if covars.ndim == 3 else DIAGONAL


def _centred(x: NDArray[Any], shares: Doubles, starts: Indices) -> tuple[Doubles, Doubles]:
    """Each run's mean, and the rows less their means as columns, which NumPy sums faster."""
    z = x.T.astype(np.float64, order="C")
    means = np.add.reduceat(z * shares, starts, axis=1)
    z -= means.repeat(np.diff(starts, append=len(x)), axis=1)
    return means.T, z


def _diagonals(matrices: Doubles) -> Doubles:
    return matrices.diagonal(axis1=1, axis2=2)


def _transposed(matrices: NDArray[np.floating]) -> Doubles:
    return np.asarray(matrices.swapaxes(1, 2))


def _repeatable(matrices: Doubles) -> contextlib.AbstractContextManager[None]:
    """Keeps LAPACK's results from depending on the thread count."""
    small = matrices.shape[1] < _MIN_THREADED_FEATURES
    return contextlib.nullcontext() if small else blas_threads(1)


def _indefinite(matrices: Doubles) -> list[int]:
    """The numbers of those that are not positive definite. Usually a part has none."""

    def factorable(some: Doubles) -> bool:
        try:
            return bool(np.linalg.cholesky(some).size)
        except np.linalg.LinAlgError:
            return False

    def among(part: slice) -> list[int]:
        numbers = range(len(matrices))[part]
        return (
            []
            if factorable(matrices[part])
            else [m for m in numbers if not factorable(matrices[m])]
        )

    return [m for found in _in_parts(among, matrices) for m in found]


def _in_parts(factor: Callable[[slice], _Result], matrices: Doubles) -> list[_Result]:
    """LAPACK takes one matrix at a time, so threads share out many of them."""
    step = _FACTORED_AT_ONCE // matrices.shape[1] ** 3 + 1
    parts = [slice(first, first + step) for first in range(0, len(matrices), step)]
    with _repeatable(matrices), memory_threads(len(parts)) as each:
        return list(each(factor, parts))


@functools.lru_cache(maxsize=8)
def _places_in_triangle(n_features: int) -> NDArray[np.intp]:
    """(D, D): where each element of a symmetric matrix is, in its lower triangle row by row."""
    numbers = np.arange(n_features)
    j, k = np.maximum.outer(numbers, numbers), np.minimum.outer(numbers, numbers)
    return np.asarray(j * (j + 1) // 2 + k)
