"""A trained SVM, and its decision values, votes and probabilities for new rows.

A decision function is a weighted sum of kernel values. SMO updates its gradient by the same sums.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend
from pycasp.specializers.arguments import Doubles, Indices, read_only
from pycasp.specializers.rows import max_bytes_copied
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.spec import Layout, Points
from pycasp.specializers.svm.table import Table, TableReader, csr_parts

_MIN_PROBABILITY = 1e-7  # As in LIBSVM. It keeps the coupling well posed.
_MAX_COUPLED_VALUES = 1 << 20
_ROWS_FOR_A_THREAD = 128  # The largest tile.
_MAX_RESULTS, _MAX_PLANE_VALUES = 1 << 21, 1 << 22


class Weights(NamedTuple):
    """A CSR matrix with sorted columns: a row for each sum, and a column for each kernel value."""

    starts: Indices
    columns: Indices
    values: Doubles

    @classmethod
    def one_row(cls, values: Doubles) -> "Weights":
        return cls(np.array([0, len(values)]), np.arange(len(values)), values)

    @classmethod
    def of_sv_coef(cls, table: Doubles, counts: Indices) -> "Weights":
        """The reverse of `Machine.sv_coef`."""
        k = len(counts)
        columns, rows = table.T.nonzero()
        own = np.arange(k).repeat(counts)[columns]
        first, second = np.minimum(own, rows), np.maximum(own, rows + 1)
        pairs = first * (2 * k - first - 3) // 2 + second - 1
        order = pairs.argsort(kind="stable")
        starts = pairs[order].searchsorted(np.arange(k * (k - 1) // 2 + 1))
        return cls(starts, columns[order], table[rows, columns][order])

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    def row_numbers(self) -> Indices:
        return np.repeat(np.arange(self.n_rows), np.diff(self.starts))

    def dense(self, n_columns: int) -> Doubles:
        matrix = np.zeros((self.n_rows, n_columns))
        matrix[self.row_numbers(), self.columns] = self.values
        return matrix


@dataclass(frozen=True)
class Machine:
    """LIBSVM's `svm_model`. Each pair of classes has a function that is positive for its first."""

    kernel: Kernel
    classes: NDArray[Any]
    vectors: Table
    """The support vectors, class by class."""
    counts: Indices
    """How many support vectors each class has: LIBSVM's `nSV`."""
    support: Indices
    """Their rows in the training data: `sv_indices`."""
    weights: Weights
    """(pairs, support vectors): the coefficients y alpha."""
    biases: Doubles
    """(pairs,): minus LIBSVM's `rho`."""
    sigmoids: Doubles | None = None
    """(pairs, 2): the slope and offset of Platt scaling, which are minus `probA` and `probB`."""

    def sv_coef(self) -> Doubles:
        """The weights in LIBSVM's form: a support vector has one for each class but its own."""
        weights, k = self.weights, len(self.counts)
        own = np.arange(k).repeat(self.counts)[weights.columns]
        other = all_pairs(k).sum(axis=1)[weights.row_numbers()] - own
        table = np.zeros((k - 1, len(self.support)))
        table[other - (other > own), weights.columns] = weights.values
        return table


@functools.lru_cache(maxsize=8)
def all_pairs(n_classes: int) -> Indices:
    """The one-against-one pairs, in LIBSVM's order: (0, 1), (0, 2), ..., (1, 2), ..."""
    numbers = np.arange(n_classes)
    return read_only(np.argwhere(numbers[:, None] < numbers))


class DecisionFunction:
    """A machine's functions on a device, for rows of one precision, either dense or sparse."""

    def __init__(self, backend: Backend, machine: Machine, dtype: Any, sparse: bool) -> None:
        kernel, vectors, weights = machine.kernel, machine.vectors, machine.weights
        with np.errstate(over="ignore"):
            scale = np.bincount(weights.row_numbers(), weights.values**2, 1).max() ** 0.5
        precision = np.promote_types(dtype, vectors.x.dtype)
        layout = Layout.choose(backend, vectors, kernel, scale, precision)
        if prefers_hyperplanes(layout, weights.n_rows, len(vectors)):
            planes = hyperplanes(vectors, weights, layout)
            layout = layout.for_planes(dtype, sparse)
            self._sums = Sums.linear(backend, layout, planes, machine.biases)
        else:
            x = layout.upload(backend, vectors, pivots=True, tiles=False)
            every = np.arange(len(vectors))
            self._sums = Sums.over(backend, layout, kernel, x, every, weights, machine.biases)
        self._backend, self._layout, self._custom = backend, layout, kernel.custom

    def __call__(self, reader: TableReader) -> Iterator[tuple[slice, Doubles]]:
        """The (rows, pairs) decision values of each part of the rows."""
        layout, max_rows = self._layout, self._sums.rows_per_launch
        if not layout.spec.csr:
            max_rows = min(max_rows, max_bytes_copied(self._backend) // (8 * layout.n_features) + 1)
        for place, table in reader.parts(self._backend, max_rows, on_host=layout.spec.csr):
            z = layout.upload(self._backend, table, pivots=False, tiles=True)
            values = self._sums.at(z, np.arange(len(table)))
            if self._custom:
                self._custom.check_finite(values)
            if not np.isfinite(values).all():
                row = place.start + np.argwhere(~np.isfinite(values))[0, 0]
                raise ValueError(
                    f"Row {row} of X is so large that its kernel values overflow. Scale it as the "
                    "training rows were scaled."
                )
            yield place, values


def vote(decisions: Doubles, n_classes: int) -> Indices:
    """The class that wins the most pairs in each row. A tie goes to the first, as in LIBSVM."""
    wins = np.ascontiguousarray((decisions > 0).T)
    votes, start = np.zeros((n_classes, len(decisions)), np.int16), 0
    for first in range(n_classes - 1):
        its_pairs = wins[start : (start := start + n_classes - 1 - first)]
        votes[first] += its_pairs.sum(axis=0, dtype=np.int16)
        votes[first + 1 :] += ~its_pairs
    return votes.argmax(axis=0)  # type: ignore[no-any-return]


def probabilities(decisions: Doubles, sigmoids: Doubles, n_classes: int) -> Doubles:
    """(N, classes), from (N, pairs) decision values: LIBSVM's `svm_predict_probability`."""
    z = decisions * sigmoids[:, 0] + sigmoids[:, 1]
    if n_classes == 2:
        return sigmoid(np.hstack([z, -z]))
    parts = np.array_split(z, len(z) * n_classes**2 // _MAX_COUPLED_VALUES + 1)
    wins = (sigmoid(part).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY) for part in parts)
    return np.vstack([_couple(each, n_classes) for each in wins])


def _couple(wins: Doubles, k: int) -> Doubles:
    """Pairwise coupling, by the second method of Wu, Lin and Weng (2004).

    It finds the p that sums to 1 and has the least sum of (r[b, a] p[a] - r[a, b] p[b])^2.
    """
    (a, b), r, every = all_pairs(k).T, np.zeros((len(wins), k, k)), np.arange(k)
    r[:, a, b], r[:, b, a] = wins, 1 - wins
    q = -r * r.swapaxes(1, 2)
    q[:, every, every] = np.square(r).sum(axis=1)
    # Adding 1 everywhere changes nothing where p sums to 1, and makes q positive definite.
    p = np.linalg.solve(q + 1, np.ones((len(wins), k, 1)))[..., 0].clip(min=0)
    return p / p.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


def sigmoid(z: Doubles) -> Doubles:
    return np.exp(-np.logaddexp(0, -z))


# ---- Weighted sums of kernel values ----


class Sums:
    """f[s](z) = offsets[s] + the sum over p of weights[s, p] K(x[pivots[p]], z)."""

    def __init__(
        self, backend: Backend, layout: Layout, n_sums: int, work: int, *launch: Any
    ) -> None:
        self._backend, self._spec, self._n_sums, self._launch = backend, layout.spec, n_sums, launch
        rows = min(backend.work_per_launch // max(work, 1), _MAX_RESULTS // n_sums)
        unit = _ROWS_FOR_A_THREAD * backend.threads
        self.rows_per_launch = max(rows // unit, 1) * unit

    @classmethod
    def over(
        cls,
        backend: Backend,
        layout: Layout,
        kernel: Kernel,
        x: Points,
        pivots: Indices,
        weights: Weights,
        offsets: Doubles,
    ) -> "Sums":
        arrays = map(backend.upload, (pivots, *weights, offsets))
        cost = (layout.terms + 32) * layout.spec.itemsize // 4  # Of a value, in float32 operations.
        work = len(pivots) * cost + 2 * len(weights.values)
        return cls(backend, layout, len(offsets), work, "svm_sum", *kernel.arguments, *x, *arrays)

    @classmethod
    def linear(cls, backend: Backend, layout: Layout, planes: Doubles, offsets: Doubles) -> "Sums":
        arrays, work = map(backend.upload, (planes, offsets)), 8 * len(planes) * layout.terms
        return cls(backend, layout, len(offsets), work, "svm_planes", *arrays)

    def at(self, z: Points, members: Indices) -> Doubles:
        """(members, sums): the value of each sum at these rows of z."""
        parts = []
        for start in range(0, len(members), self.rows_per_launch):
            some = members[start : start + self.rows_per_launch]
            out = self._backend.empty((len(some), self._n_sums), np.float64)
            self._backend.launch(self._spec, *self._launch, *z, self._backend.upload(some), out)
            parts.append(self._backend.download(out))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def prefers_hyperplanes(layout: Layout, n_sums: int, n_pivots: int) -> bool:
    """Whether the sums are linear, and their hyperplanes are small enough to use instead."""
    room = max(_MAX_PLANE_VALUES, 2 * n_pivots * layout.terms)
    return layout.spec.kernel == "linear" and n_sums * layout.n_features <= room


def hyperplanes(pivots: Table, weights: Weights, layout: Layout | None = None) -> Doubles:
    """For each linear sum, w = the sum of weights[p] pivots[p], in any layout's columns."""
    planes = np.empty((weights.n_rows, (layout or pivots).n_features))
    for plane, start, stop in zip(planes, weights.starts, weights.starts[1:], strict=False):
        x, values = pivots.x[weights.columns[start:stop]], weights.values[start:stop]
        if pivots.is_sparse:
            starts, columns, entries = csr_parts(x)
            terms = entries * np.repeat(values, np.diff(starts))
            plane[:] = np.bincount(layout.narrow(columns) if layout else columns, terms, len(plane))
        else:  # BLAS would wake its own threads, and give other bits with more of them.
            plane[:] = np.einsum("p,pd->d", values, x)
    return planes
