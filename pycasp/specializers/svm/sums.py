"""Weighted sums of kernel values: decision functions, and the updates of a gradient."""

from typing import Any, NamedTuple

import numpy as np

from pycasp.backends.base import Backend
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.layout import Layout, Points, compress
from pycasp.specializers.svm.table import Table

_ROWS_FOR_A_THREAD = 128  # The largest tile.
_MAX_RESULTS, _MAX_PLANE_VALUES = 1 << 21, 1 << 22


class Weights(NamedTuple):
    """A CSR matrix, with a row for each sum and a column for each pivot. Columns are in order."""

    starts: Indices
    columns: Indices
    values: Doubles

    @classmethod
    def one_row(cls, values: Doubles) -> "Weights":
        return cls(np.array([0, len(values)]), np.arange(len(values)), values)

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    def row_numbers(self) -> Indices:
        return np.repeat(np.arange(self.n_rows), np.diff(self.starts))

    def dense(self, n_columns: int) -> Doubles:
        matrix = np.zeros((self.n_rows, n_columns))
        matrix[self.row_numbers(), self.columns] = self.values
        return matrix


class Sums:
    """f[s](z) = offsets[s] + the sum over p of weights[s, p] K(x[pivots[p]], z)."""

    def __init__(
        self, backend: Backend, layout: Layout, offsets: Doubles, work: int, *launch: Any
    ) -> None:
        self.backend, self.layout, self._n_sums = backend, layout, len(offsets)
        self._launch = launch
        rows = min(backend.work_per_launch // max(work, 1), _MAX_RESULTS // len(offsets))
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
        work = len(pivots) * layout.work + 2 * len(weights.values)
        return cls(backend, layout, offsets, work, "svm_sum", *kernel.arguments, *x, *arrays)

    @classmethod
    def linear(cls, backend: Backend, layout: Layout, planes: Doubles, offsets: Doubles) -> "Sums":
        arrays = map(backend.upload, (planes, offsets))
        return cls(backend, layout, offsets, 8 * len(planes) * layout.terms, "svm_planes", *arrays)

    def at(self, z: Points, members: Indices) -> Doubles:
        """(members, sums)."""
        parts = []
        for start in range(0, len(members), self.rows_per_launch):
            some = members[start : start + self.rows_per_launch]
            out = self.backend.empty((len(some), self._n_sums), np.float64)
            self.backend.launch(self.layout.spec, *self._launch, *z, self.backend.upload(some), out)
            parts.append(self.backend.download(out))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def can_collapse(layout: Layout, n_sums: int, n_pivots: int) -> bool:
    """Whether linear sums are better held as planes than as their pivots."""
    room = max(_MAX_PLANE_VALUES, 2 * n_pivots * layout.terms)
    return layout.spec.kernel == "linear" and n_sums * layout.n_features <= room


def collapse(pivots: Table, weights: Weights, layout: Layout | None = None) -> Doubles:
    """The one vector that each linear sum is a product with, in the layout's columns if given."""
    planes = np.empty((weights.n_rows, (layout or pivots).n_features))
    for plane, start, stop in zip(planes, weights.starts, weights.starts[1:], strict=False):
        x, values = pivots.x[weights.columns[start:stop]], weights.values[start:stop]
        if pivots.is_sparse:
            starts, columns, entries = compress(x)
            terms = entries * np.repeat(values, np.diff(starts))
            plane[:] = np.bincount(layout.narrow(columns) if layout else columns, terms, len(plane))
        else:  # BLAS would wake its own threads, and give other bits with more of them.
            plane[:] = np.einsum("p,pd->d", values, x)
    return planes
