"""Mixtures on the host: the M-step, MAP adaptation, and the table of terms that kernels take.

Several mixtures are stacked as one `Mixtures`, so that a NumPy call or a launch serves them all. A
single mixture is a stack of one. Its terms are chosen so that float32 does not lose digits.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import RELATIVE_FLOOR, Factors, type_of
from pycasp.specializers.gmm.records import Parameters, Statistics
from pycasp.specializers.rows import Matrix

# With less than this share of one row, a component has nothing to estimate from.
MIN_COUNT = 1e-10

BIAS, CUTOFF, FAR, ORIGIN = range(4)
"""The columns of a table of terms. After the origin come the shift and the scale."""

# A variance taken from moments about a point k deviations from the mean loses k^2 units in the
# last place. These limits on k^2, by item size, keep that to about 1e-4 and 1e-10.
_MAX_LOSS = {4: 30.0**2, 8: 1000.0**2}

# A row may be left out of a component's sums if its posterior is under this share of the
# component's weight. All such rows together come to less than that share of its count, which is
# 16 units in the last place, and less than the error of the posteriors themselves.
_NEGLIGIBLE = {4: 2.0**-20, 8: 2.0**-49}

# That holds while the count is about what the weight predicted. If it is this many times less, and
# the weight predicted more than `_FEW_ROWS`, the rows that were left out are needed after all.
_MAX_SHORTFALL = 1000

# No pass is repeated for a component that has under half a row, or one that has under so many rows
# and under this share of all the rows. Its variances are then good to 1e-4 of what they were
# before, and the next step puts that right.
_FEW_ROWS, _SMALL_SHARE = 16, 2.0**-12


class Terms(NamedTuple):
    table: Matrix
    """A row for each component. `gmm.c.mako` gives the maths."""
    origin: Doubles
    far: NDArray[np.bool_] | None
    """Which components have an origin of their own, or None if none has."""

    @classmethod
    def of(cls, table: Matrix, n_features: int) -> "Terms":
        origin, far = table[:, ORIGIN : ORIGIN + n_features], table[:, FAR] != 0
        return cls(table, origin.astype(np.float64), far if far.any() else None)


class Mixtures:
    """K mixtures of one covariance type and feature count, with their components end to end."""

    def __init__(self, params: Parameters, floors: Doubles, sizes: Sequence[int]) -> None:
        self.params, self.form = params, type_of(params.covars)
        self.floors = floors
        """(components, 1): the least variance that training leaves."""
        self.sizes = sizes
        self.edges = [0, *itertools.accumulate(sizes)]
        self._terms: dict[np.dtype[Any], Terms] = {}

    @classmethod
    def of(cls, params: Parameters, variance_floor: float) -> "Mixtures":
        size = len(params.weights)
        return cls(params, np.full((size, 1), variance_floor), [size])

    @classmethod
    def concatenate(cls, stacks: Sequence["Mixtures"]) -> "Mixtures":
        if len(stacks) == 1:
            return stacks[0]
        params = map(np.concatenate, zip(*(stack.params for stack in stacks), strict=True))
        floors = np.concatenate([stack.floors for stack in stacks])
        return cls(Parameters(*params), floors, [n for stack in stacks for n in stack.sizes])

    def split(self) -> list[Parameters]:
        return [
            Parameters(*(array[first:last] for array in self.params))
            for first, last in itertools.pairwise(self.edges)
        ]

    def per_component(self, values: NDArray[Any]) -> NDArray[Any]:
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
        counts = np.maximum(stats.counts, MIN_COUNT * mean_weight)
        offsets = stats.first / counts[:, None]
        means = stats.origin + offsets
        covars = self.form.covariances(stats.second, counts[:, None], offsets)
        starved = stats.counts < counts
        if np.count_nonzero(starved):
            means[starved] = self.params.means[starved]
            covars[starved] = self.params.covars[starved]
        weights = counts / self.per_component(np.add.reduceat(counts, self.edges[:-1]))
        covars = self.form.floored(covars, self.floors)
        return Mixtures(Parameters(weights, means, covars), self.floors, self.sizes)

    def adapted(self, stats: Statistics, relevance: float, which: Collection[str]) -> "Mixtures":
        """The M-step for some of one mixture's parameters, which count for `relevance` rows each.

        These are equations 11 to 14 of Reynolds, Quatieri and Dunn (2000). The covariances are
        about the new means, where the paper's difference of squares would lose digits.
        """
        (weights, means, covars), form, counts = self.params, self.form, stats.counts[:, None]
        totals = np.maximum(counts + relevance, MIN_COUNT)
        if "means" in which:
            means = map_means(means, stats.origin, stats.first, counts, relevance, MIN_COUNT)
        if "weights" in which:
            shares = stats.counts / max(stats.counts.sum(), MIN_COUNT)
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

    def sample(self, n_rows: int, rng: np.random.Generator) -> Doubles:
        """Rows from a single mixture, in no order."""
        weights, means, covars = self.params
        labels = rng.choice(len(weights), n_rows, p=weights / weights.sum())
        rows = rng.standard_normal((n_rows, means.shape[1]))
        for m, own in enumerate(members(labels, len(weights))):
            rows[own] = means[m] + self.form.colour(rows[own], covars[m])
        return rows

    def replaced(self, other: "Mixtures", which: NDArray[np.bool_]) -> "Mixtures":
        """These mixtures, with `other`'s in the place of some."""
        if which.all():
            return other  # With any factors that it has worked out.
        kept = (~which).repeat(self.sizes)
        params = Parameters(*map(np.array, other.params))
        for array, own in zip(params, self.params, strict=True):
            array[kept] = own[kept]
        return Mixtures(params, self.floors, self.sizes)

    def terms_of(self, dtype: np.dtype[Any]) -> Terms:
        """Choose each component's origin, and fold everything that is the same for every row."""
        if dtype in self._terms:
            return self._terms[dtype]
        means = self.params.means
        # Unlike their mean, the median is not drawn away from the many by one distant component.
        medians = [
            np.sort(means[first:last], axis=0)[(last - first) // 2]
            for first, last in itertools.pairwise(self.edges)
        ]
        # Overflow is reported once, from the results, and a weight of 0 has a logarithm that works.
        with np.errstate(all="ignore"):
            centres = self.per_component(np.array(medians, dtype))
            far = self._is_far(means - centres, dtype.itemsize)
            origin = centres if far is None else np.where(far[:, None], means, centres)
            self._terms[dtype] = self._fold(dtype, origin, far)
        return self._terms[dtype]

    def refined_terms(self, terms: Terms, counts: Doubles, estimate: "Mixtures") -> Terms | None:
        """Terms for a second pass, or None if all the sums of the first pass can be trusted.

        Origins and cutoffs come from the model, which may be a poor guide to a component's rows, as
        in a first step or a collapse. Such a component is summed again from every row, about its
        new mean.
        """
        dtype, offsets = terms.table.dtype, estimate.params.means - terms.origin
        imprecise = estimate._is_far(offsets, dtype.itemsize)
        shrank = self.params.weights > _MAX_SHORTFALL * estimate.params.weights
        if imprecise is None and not np.count_nonzero(shrank):
            return None

        n_rows = self.per_component(np.add.reduceat(counts, self.edges[:-1]))
        redone = shrank & (self.params.weights * n_rows >= _FEW_ROWS)
        if imprecise is not None:
            if terms.far is not None:  # Those were summed in double.
                losses = offsets[terms.far] ** 2 * estimate.factors.precisions[terms.far]
                imprecise[terms.far] = (losses > _MAX_LOSS[8]).any(axis=1)
            redone |= imprecise & (counts >= (n_rows * _SMALL_SHARE).clip(0.5, _FEW_ROWS))
        if not np.count_nonzero(redone):
            return None

        origin = np.where(redone[:, None], estimate.params.means, terms.origin)
        refined = self._fold(dtype, origin, redone if terms.far is None else redone | terms.far)
        refined.table[redone, CUTOFF] = 0
        return refined

    def _is_far(self, offsets: Doubles, itemsize: int) -> NDArray[np.bool_] | None:
        """Which components would lose digits about origins this far off, or None if none would.

        One whose features all but determine each other loses them about any origin.
        """
        factors = self.factors
        too_far = offsets * offsets * factors.precisions > _MAX_LOSS[itemsize] - factors.inflation
        return np.asarray(too_far.any(axis=1)) if np.count_nonzero(too_far) else None

    def _fold(self, dtype: np.dtype[Any], origin: Matrix, far: NDArray[np.bool_] | None) -> Terms:
        (weights, means, covars), factors = self.params, self.factors
        M, D = means.shape
        table = np.empty((M, ORIGIN + 2 * D + covars[0].size), dtype)
        table[:, ORIGIN : ORIGIN + D] = origin
        rounded = table[:, ORIGIN : ORIGIN + D].astype(np.float64)
        table[:, ORIGIN + D : ORIGIN + 2 * D] = self.form.apply(factors.scale, rounded - means)
        table[:, ORIGIN + 2 * D :] = factors.scale.reshape(M, -1)
        bias = D / 2 * math.log(math.pi) - np.log(factors.diagonal).sum(axis=1) - self.log_weights
        table[:, BIAS] = np.minimum(bias, np.finfo(dtype).max)  # A weight may be 0.
        table[:, CUTOFF] = weights * _NEGLIGIBLE[dtype.itemsize]
        table[:, FAR] = 0 if far is None else far
        return Terms(table, rounded, far)


def limits(itemsize: int) -> dict[str, float]:
    """The constants that `steps.h.mako` shares with this module."""
    return {
        "MAX_LOSS": _MAX_LOSS[itemsize],
        "MAX_DOUBLE_LOSS": _MAX_LOSS[8],
        "FEW_ROWS": _FEW_ROWS,
        "SMALL_SHARE": _SMALL_SHARE,
        "NEGLIGIBLE": _NEGLIGIBLE[itemsize],
        "MAX_SHORTFALL": _MAX_SHORTFALL,
        "MIN_COUNT": MIN_COUNT,
        "RELATIVE_FLOOR": RELATIVE_FLOOR,
    }


def map_means(
    prior: Matrix, origin: Matrix, first: Matrix, counts: Matrix, relevance: float, min_count: float
) -> Doubles:
    """The MAP estimate of the means, from (M, 1) counts and the first moments about `origin`."""
    pull = first + counts * (origin - prior)
    return np.asarray(prior + pull / np.maximum(counts + relevance, min_count))


def members(labels: NDArray[np.int64], n_components: int) -> list[NDArray[np.intp]]:
    """The numbers of the rows that have each label."""
    ends = np.bincount(labels, minlength=n_components).cumsum()
    return np.split(labels.argsort(kind="stable"), ends[:-1])
