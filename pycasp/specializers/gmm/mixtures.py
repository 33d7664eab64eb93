"""Several mixtures as one, so that a NumPy call or a launch serves them all. One is a stack too."""

import itertools
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import Factors, type_of
from pycasp.specializers.gmm.records import Parameters, Statistics

# With less than this share of one row, a component has nothing to estimate from.
STARVED = 1e-10


class Mixtures:
    """K mixtures of one covariance type and feature count, with their components end to end."""

    def __init__(self, params: Parameters, floors: Doubles, sizes: Sequence[int]) -> None:
        self.params, self.form = params, type_of(params.covars)
        self.floors = floors
        """(components, 1): the least variance that training leaves."""
        self.sizes = sizes
        self.edges = [0, *itertools.accumulate(sizes)]
        self.terms: dict[np.dtype[Any], Any] = {}
        """What has been made of them for the kernels, by precision."""

    @classmethod
    def of(cls, params: Parameters, variance_floor: float) -> "Mixtures":
        size = len(params.weights)
        return cls(params, np.full((size, 1), variance_floor), [size])

    @classmethod
    def joined(cls, stacks: Sequence["Mixtures"]) -> "Mixtures":
        if len(stacks) == 1:
            return stacks[0]
        params = map(np.concatenate, zip(*(stack.params for stack in stacks), strict=True))
        floors = np.concatenate([stack.floors for stack in stacks])
        return cls(Parameters(*params), floors, [n for stack in stacks for n in stack.sizes])

    def apart(self) -> list[Parameters]:
        return [
            Parameters(*(array[first:last] for array in self.params))
            for first, last in itertools.pairwise(self.edges)
        ]

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value for each mixture, as something that broadcasts over the components."""
        return values if len(self.sizes) == 1 else values.repeat(self.sizes, axis=0)

    @cached_property
    def factors(self) -> Factors:
        return self.form.factors(self.params.covars)

    @cached_property
    def log_weights(self) -> Doubles:
        return np.log(self.params.weights)

    def maximised(self, stats: Statistics, mean_weight: float = 1.0) -> "Mixtures":
        """The M-step. A starved component keeps its mean and covariance, with next to no weight."""
        counts = np.maximum(stats.counts, STARVED * mean_weight)
        offsets = stats.first / counts[:, None]
        means = stats.origin + offsets
        covars = self.form.covariances(stats.second, counts[:, None], offsets)
        starved = stats.counts < counts
        if np.count_nonzero(starved):
            means[starved], covars[starved] = (
                self.params.means[starved],
                self.params.covars[starved],
            )
        weights = counts / self.spread(np.add.reduceat(counts, self.edges[:-1]))
        covars = self.form.floored(covars, self.floors)
        return Mixtures(Parameters(weights, means, covars), self.floors, self.sizes)

    def adapted(self, stats: Statistics, relevance: float, which: Collection[str]) -> "Mixtures":
        """The M-step for some of one mixture's parameters, which count for `relevance` rows each.

        These are equations 11 to 14 of Reynolds, Quatieri and Dunn (2000). The covariances are
        about the new means, where the paper's difference of squares would lose digits.
        """
        (weights, means, covars), form, counts = self.params, self.form, stats.counts[:, None]
        totals = np.maximum(counts + relevance, STARVED)
        if "means" in which:
            means = means + (stats.first + counts * (stats.origin - means)) / totals
        if "weights" in which:
            shares = stats.counts / max(stats.counts.sum(), STARVED)
            weights = weights + (shares - weights) * stats.counts / totals[:, 0]
            weights = weights / weights.sum()
        if "covars" in which:
            moves = means - self.params.means
            prior = ((covars + form.outer(moves, moves)).T * (totals - counts)[:, 0]).T
            covars = form.covariances(prior + stats._about(means)[1], totals, 0 * moves)
            covars = form.floored(covars, self.floors)
        adapted = Mixtures(Parameters(weights, means, covars), self.floors, self.sizes)
        if "covars" not in which:
            adapted.factors = self.factors
        return adapted

    def draw(self, n_rows: int, rng: np.random.Generator) -> Doubles:
        """Rows from a single mixture, in no order."""
        weights, means, covars = self.params
        labels = rng.choice(len(weights), n_rows, p=weights / weights.sum())
        rows = rng.standard_normal((n_rows, means.shape[1]))
        for m, own in enumerate(members(labels, len(weights))):
            rows[own] = means[m] + self.form.colour(rows[own], covars[m])
        return rows

    def replaced(self, other: "Mixtures", which: NDArray[np.bool_]) -> "Mixtures":
        """These mixtures, with `other`'s in the place of some."""
        kept = (~which).repeat(self.sizes)
        params = Parameters(*map(np.array, other.params))
        for array, own in zip(params, self.params, strict=True):
            array[kept] = own[kept]
        return Mixtures(params, self.floors, self.sizes)


def members(labels: NDArray[np.int64], n_components: int) -> list[NDArray[np.intp]]:
    """The numbers of the rows that have each label."""
    ends = np.bincount(labels, minlength=n_components).cumsum()
    return np.split(labels.argsort(kind="stable"), ends[:-1])
