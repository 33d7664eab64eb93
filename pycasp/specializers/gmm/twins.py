"""The NumPy twins of `gmm.c.mako`, whose header gives the maths and the shapes.

They serve every variant, and leave no row out of a sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, Intervals
from pycasp.specializers.gmm.covariance import DIAGONAL, FULL, Covariance
from pycasp.specializers.gmm.mixtures import BIAS, FAR, ORIGIN, Mixtures, Terms, map_means
from pycasp.specializers.gmm.records import Statistics, as_rows, from_rows
from pycasp.specializers.rows import Matrix, count_rows, cut, gather

Jobs = NDArray[np.int64]

_TABLE_SIZE = 1 << 17  # Elements held at once: few enough to stay in the cache.
_MAX_SUM = 4096  # Rows that are added in the data's own precision.
_NEGLIGIBLE = {4: -50.0, 8: -500.0}  # By item size. Smaller powers of e give subnormal products.


class Mixture(NamedTuple):
    """One job's terms."""

    bias: Matrix
    far: NDArray[np.bool_]
    origin: Matrix
    shift: Matrix
    scale: Matrix


class Twins(ABC):
    form: Covariance

    def gmm_score(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix,
        scores: Matrix,
    ) -> None:  # fmt: skip
        for job, _, g, place, rows in _blocks(x, intervals, offset, jobs, terms):
            scores[job, place] = _posteriors(self.costs(g, rows))[1]

    def gmm_posteriors(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix,
        posteriors: Matrix,
    ) -> None:  # fmt: skip
        for _, _, g, place, rows in _blocks(x, intervals, offset, jobs, terms):
            posteriors[place] = _posteriors(self.costs(g, rows))[0].T

    def gmm_predict(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix,
        labels: NDArray[np.int64],
    ) -> None:  # fmt: skip
        for _, _, g, place, rows in _blocks(x, intervals, offset, jobs, terms):
            costs = self.costs(g, rows)
            labels[place] = np.where(np.isfinite(costs.min(axis=0)), costs.argmin(axis=0), -1)

    def gmm_accumulate(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix,
        weights: Matrix, sums: Matrix, totals: Matrix,
    ) -> None:  # fmt: skip
        for job, components, g, place, rows in _blocks(x, intervals, offset, jobs, terms):
            weight = weights[place] if len(weights) else 1
            posteriors, scores = _posteriors(self.costs(g, rows), weight)
            totals[job] += (scores * weight).sum(dtype=np.float64)
            if len(sums):
                sums[components] += self._sums_about_origins(g, posteriors, rows)

    def gmm_densities(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix,
        densities: Matrix,
    ) -> None:  # fmt: skip
        for _, _, g, place, rows in _blocks(x, intervals, offset, jobs, terms):
            densities[place] = -self.costs(g, rows).T

    def gmm_sum_given(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix,
        posteriors: Matrix, sums: Matrix,
    ) -> None:  # fmt: skip
        for _, _, g, place, rows in _blocks(x, intervals, offset, jobs, terms):
            sums += self._sums_about_origins(g, posteriors[place].T, rows)

    def gmm_terms(self, jobs: Jobs, params: Doubles, terms: Matrix) -> None:
        terms[:] = self._mixtures(jobs, params, terms, np.empty(0)).terms_of(terms.dtype).table

    def gmm_maximise(
        self, jobs: Jobs, params: Doubles, floors: Doubles, terms: Matrix, sums: Doubles,
        estimate: Doubles,
    ) -> None:  # fmt: skip
        mixtures = self._mixtures(jobs, params, terms, floors)
        used = Terms.of(terms, mixtures.params.means.shape[1])
        found = mixtures.maximised(Statistics._of_sums(0, 0, sums, used.origin, self.form))
        found = mixtures.replaced(found, jobs[:, 1] < jobs[:, 2])
        falls_back = mixtures.refined_terms(used, sums[:, -1], found)
        estimate[:] = np.nan if falls_back else as_rows(found.params)

    def gmm_steps(
        self, x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, weights: Matrix,
        params: Doubles, floors: Doubles, first_check: int, tolerance: float, estimates: Doubles,
        likelihoods: Doubles,
    ) -> None:  # fmt: skip
        (M, width), D, counts = params.shape, x.shape[1], jobs[:, 2] - jobs[:, 1]
        terms, likelihoods[:] = np.empty((M, ORIGIN + D + width - 1), x.dtype), np.nan
        for p in range(len(likelihoods)):
            sums = np.zeros((M * (p < len(estimates)), self.form.n_cells(D)))
            self.gmm_terms(jobs, params, terms)
            totals = np.zeros(len(jobs))
            self.gmm_accumulate(x, intervals, offset, jobs, terms, weights, sums, totals)
            if not np.isfinite(totals.sum() + sums.sum()):
                return
            if len(sums):
                before, params = params, estimates[p].reshape(M, width)
                self.gmm_maximise(jobs, before, floors, terms, sums, params)
                if np.isnan(params[0, 0]):
                    return
            likelihoods[p] = totals / counts.clip(1)
            moves = abs(likelihoods[p] - likelihoods[p - 1])[counts > 0]
            if p >= first_check and moves.min() < tolerance:
                return

    def gmm_adapt(
        self, terms: Matrix, sums: Matrix, prior: Matrix, relevance: float, min_count: float,
        means: Matrix,
    ) -> None:  # fmt: skip
        D = prior.shape[1]
        origin = terms[:, ORIGIN : ORIGIN + D]
        means[0] = map_means(prior, origin, sums[:, :D], sums[:, -1:], relevance, min_count).ravel()

    def _sums_about_origins(self, g: Mixture, posteriors: Matrix, rows: Matrix) -> Doubles:
        part = self.sums(posteriors, rows - g.origin[g.far.argmin()]).astype(np.float64)
        for m in np.flatnonzero(g.far):
            own = np.flatnonzero(posteriors[m])
            z = rows[own].astype(np.float64) - g.origin[m]
            part[m] = self.sums(posteriors[m, own][None].astype(np.float64), z)
        return part

    def _mixtures(self, jobs: Jobs, params: Doubles, terms: Matrix, floors: Doubles) -> Mixtures:
        D = terms.shape[1] - ORIGIN - params.shape[1] + 1
        shape = len(params), *self.form.shape(D)
        return Mixtures(from_rows(params, shape), floors, jobs[:, 0].tolist())

    @abstractmethod
    def costs(self, g: Mixture, rows: Matrix) -> Matrix:
        """(M, n)"""

    @abstractmethod
    def sums(self, posteriors: Matrix, z: Matrix) -> Matrix:
        """(M, cells), from (M, n) posteriors and (n, D) rows."""


class _DiagonalTwins(Twins):
    form = DIAGONAL

    def costs(self, g: Mixture, rows: Matrix) -> Matrix:
        # Expanding the square makes the near components' costs one product with the cells.
        constant = g.bias + (g.shift * g.shift).sum(axis=1)
        coefficients = np.column_stack([2 * g.scale * g.shift, g.scale * g.scale, constant])
        costs: Matrix = coefficients @ self._cells(rows - g.origin[g.far.argmin()]).T
        for m in np.flatnonzero(g.far):
            t = (rows - g.origin[m]) * g.scale[m] + g.shift[m]
            costs[m] = g.bias[m] + np.einsum("id,id->i", t, t)
        return costs

    def sums(self, posteriors: Matrix, z: Matrix) -> Matrix:
        return posteriors @ self._cells(z)

    def _cells(self, z: Matrix) -> Matrix:
        return np.hstack([z, z * z, np.ones_like(z[:, :1])])


class _FullTwins(Twins):
    """Products are in float64, since EM magnifies what some BLAS kernels lose in float32."""

    form = FULL

    def costs(self, g: Mixture, rows: Matrix) -> Matrix:
        columns = rows.T.astype(np.float64, order="C")
        costs = np.empty((len(g.bias), len(rows)), rows.dtype)
        for m, scale in enumerate(g.scale.reshape(len(costs), len(columns), len(columns))):
            t = scale @ (columns - g.origin[m, :, None]) + g.shift[m, :, None]
            costs[m] = g.bias[m] + np.einsum("di,di->i", t, t)
        return costs

    def sums(self, posteriors: Matrix, z: Matrix) -> Matrix:
        z = z.astype(np.float64)
        columns, triangle = z.T.copy(), np.tril_indices(z.shape[1])
        products = [((columns * posterior) @ z)[triangle] for posterior in posteriors]
        return np.column_stack([posteriors @ z, products, posteriors.sum(axis=1)])


TWINS = {"diag": _DiagonalTwins(), "full": _FullTwins()}


def _blocks(
    x: Matrix, intervals: Intervals, offset: int, jobs: Jobs, terms: Matrix
) -> Iterator[tuple[int, slice, Mixture, slice, Matrix]]:
    """For each block of each job: the job, its components, its terms, the positions and rows."""
    D, n_rows, first = x.shape[1], count_rows(intervals), 0
    for job, (M, start, stop, _) in enumerate(jobs.tolist()):
        components = slice(first, first := first + M)
        own = terms[components]
        g = Mixture(own[:, BIAS], own[:, FAR] != 0, *np.split(own[:, ORIGIN:], [D, 2 * D], axis=1))
        start, stop = max(start - offset, 0), min(stop - offset, n_rows)
        length = min(max(_TABLE_SIZE // max(M, 2 * D), 256), _MAX_SUM)
        if start < stop:
            for place, piece in cut(intervals, [*range(start, stop, length), stop]):
                yield job, components, g, place, gather(x, piece)


def _posteriors(costs: Matrix, weights: Matrix | int = 1) -> tuple[Matrix, Matrix]:
    """The (M, n) weighted posteriors, written over the costs, and the (n,) scores."""
    least, negligible = costs.min(axis=0), _NEGLIGIBLE[costs.itemsize]
    table = np.subtract(least, costs, out=costs)
    matters = table > negligible
    np.exp(np.maximum(table, negligible, out=table), out=table)
    table *= matters
    total = table.sum(axis=0)
    table *= weights / total
    return table, np.log(total) - least
