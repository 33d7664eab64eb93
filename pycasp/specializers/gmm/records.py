"""What the two halves of EM pass to each other: parameters and statistics."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import Covariance, type_of


class Parameters(NamedTuple):
    """A mixture of M Gaussians over D features."""

    weights: Doubles
    """(M,), adding up to 1."""
    means: Doubles
    """(M, D)"""
    covars: Doubles
    """(M, D) variances, or (M, D, D) covariances."""


def as_rows(params: Parameters) -> Doubles:
    """As `gmm_steps` takes them: a row for each component, of its weight, mean and covariance."""
    weights, means, covars = params
    return np.concatenate([weights[:, None], means, covars.reshape(len(means), -1)], axis=1)


def from_rows(rows: Doubles, shape: tuple[int, ...]) -> Parameters:
    """The reverse, given the shape of the covariances."""
    D = shape[1]
    covars = rows[:, 1 + D :].copy().reshape(shape)
    return Parameters(rows[:, 0].copy(), rows[:, 1 : 1 + D].copy(), covars)


@dataclass(frozen=True, eq=False)
class Statistics:
    """Sums over rows, weighted by each component's posterior. `a + b` covers the rows of both.

    The moments are about an origin near each component, because a variance taken from moments
    about zero loses its digits when the data lie far from zero.
    """

    n_rows: int
    log_likelihood: float
    counts: Doubles
    """(M,): the sum of the posteriors."""
    origin: Doubles
    """(M, D)"""
    first: Doubles
    """(M, D): the sum of posterior * (x - origin)."""
    second: Doubles
    """The sum of posterior * (x - origin)^2, or of its outer product, in the covariances' shape."""

    def __add__(self, other: "Statistics") -> "Statistics":
        if not isinstance(other, Statistics):
            return NotImplemented
        if other.second.shape != self.second.shape:
            raise ValueError(
                f"Cannot add the statistics of models whose covars have the shapes "
                f"{self.second.shape} and {other.second.shape}. Take both from one model."
            )
        # The origin of the side with more data is the one that is known to suit them.
        origin = np.where((self.counts >= other.counts)[:, None], self.origin, other.origin)
        (first, second), (more_first, more_second) = self._about(origin), other._about(origin)
        return Statistics(
            n_rows=self.n_rows + other.n_rows,
            log_likelihood=self.log_likelihood + other.log_likelihood,
            counts=self.counts + other.counts,
            origin=origin,
            first=first + more_first,
            second=second + more_second,
        )

    def __radd__(self, other: int) -> "Statistics":
        """Lets `sum`, which starts from 0, add statistics."""
        return self if other == 0 else NotImplemented

    def _about(self, origin: Doubles) -> tuple[Doubles, Doubles]:
        outer, step = type_of(self.second).outer, self.origin - origin
        first = self.first + self.counts[:, None] * step
        midway = (self.first + first) / 2
        return first, self.second + (outer(midway, step) + outer(step, midway))

    @classmethod
    def _of_sums(
        cls, n_rows: int, log_likelihood: float, sums: Doubles, origin: Doubles, form: Covariance
    ) -> "Statistics":
        """From the kernels' (M, cells)."""
        D = origin.shape[1]
        first, second = sums[:, :D], form.unpack(sums[:, D:-1], D)
        return cls(n_rows, log_likelihood, sums[:, -1], origin, first, second)

    def _scaled(self, weight: float) -> "Statistics":
        counts, first, second = self.counts * weight, self.first * weight, self.second * weight
        return Statistics(
            self.n_rows, self.log_likelihood * weight, counts, self.origin, first, second
        )
