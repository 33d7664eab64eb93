"""A user's rows, checked. They may be dense or sparse, and on the host or on a device."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.backends.base import Backend
from pycasp.composition import memory
from pycasp.specializers.arguments import Doubles, Indices, not_finite, real_array
from pycasp.specializers.rows import max_bytes_copied, open_source, precision

MAX_CLASSES = 1024  # Half a million pairs.
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Table:
    """Finite rows of float32 or float64."""

    x: Any
    """A row-major array, a DeviceArray, or a CSR array whose columns are in order and unique."""
    norms: Doubles
    """The squared length of each row, which is infinite if it overflows."""
    backend: Backend | None = None
    """The back end that holds x, if x is a DeviceArray."""

    @classmethod
    def of(cls, x: Any) -> "Table":
        with np.errstate(over="ignore"):
            if not isinstance(x, np.ndarray):
                rows = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
                squares = np.square(x.data, dtype=np.float64)
                return cls(x, np.bincount(rows, squares, x.shape[0]).astype(np.float64))
            norms = np.einsum("ij,ij->i", x, x).astype(np.float64)
            if not (norms.max(initial=0) < np.inf or x.dtype == np.float64):
                norms = np.einsum("ij,ij->i", x, x, dtype=np.float64)
            return cls(x, norms)

    def __len__(self) -> int:
        return len(self.norms)

    @property
    def n_features(self) -> int:
        return int(self.x.shape[1])

    @property
    def is_sparse(self) -> bool:
        return _is_sparse(self.x)

    def density(self) -> float:
        """The share of its values that are not 0. For a dense table it is an estimate."""
        if self.backend:
            return 1.0
        if self.is_sparse:
            return int(self.x.nnz) / max(len(self) * self.n_features, 1)
        sample = self.x[:: len(self) // _SAMPLED_ROWS + 1]
        return int(np.count_nonzero(sample != 0)) / max(int(sample.size), 1)

    def take(self, rows: NDArray[np.int64]) -> "Table":
        """A copy, on the host."""
        if self.backend:
            return Table(memory.fetch(memory.take(self.backend, self.x, rows)), self.norms[rows])
        return Table(self.x[rows], self.norms[rows])

    def astype(self, dtype: DTypeLike) -> "Table":
        if self.x.dtype == dtype:
            return self
        if self.backend:
            return Table(memory.take(self.backend, self.x, None, dtype), self.norms, self.backend)
        return Table.of(self.x.astype(dtype))


class TableReader:
    """Reads whatever a user passes as X, whole or in parts, and checks each part as it comes.

    Rows that are on a device stay there, if they are read for a back end on the same device.
    """

    def __init__(self, data: Any, n_features: int | None = None) -> None:
        self._csr = _as_csr(data, n_features) if _is_sparse(data) else None
        self.is_sparse, self.device = self._csr is not None, None
        if self._csr is None:
            self._source = source = open_source(data, n_features)
            self.n_rows, self.dtype, self.device = source.n_rows, source.dtype, source.device
            self._row_bytes = source.n_features * self.dtype.itemsize
        else:
            self.n_rows, self.dtype = self._csr.shape[0], self._csr.dtype
            self._row_bytes = self._csr.nnz // (self.n_rows + 1) * 16 + 16

    def whole(self, backend: Backend | None = None) -> Table:
        return next(self._read([(0, self.n_rows)], backend))

    def parts(
        self, backend: Backend, max_rows: int, *, on_host: bool
    ) -> Iterator[tuple[slice, Table]]:
        step = min(max_rows, max_bytes_copied(backend) // self._row_bytes + 1)
        spans = [(start, min(start + step, self.n_rows)) for start in range(0, self.n_rows, step)]
        tables = self._read(spans, None if on_host else backend)
        return zip((slice(*span) for span in spans), tables, strict=True)

    def _read(self, spans: list[tuple[int, int]], backend: Backend | None) -> Iterator[Table]:
        if backend and self.device and (placed := self._source.on(backend)) is not None:
            for start, stop in spans:
                x = placed[start:stop]
                table = Table(x, memory.squared_norms(backend, x), backend)
                if not np.isfinite(table.norms).all():
                    self._check_finite(Table(x.read(), table.norms), start)
                yield table
            return
        if (whole := self._csr if self.is_sparse else self._source.whole) is not None:
            parts: Any = (whole[a:b] if b - a < self.n_rows else whole for a, b in spans)
        else:
            parts = self._source.read(np.array([span]) for span in spans)
        for (start, _), part in zip(spans, parts, strict=True):
            table = Table.of(part)
            if not table.is_sparse:
                self._check_finite(table, start)
            yield table

    def _check_finite(self, table: Table, start: int) -> None:
        for row in np.flatnonzero(~np.isfinite(table.norms)).tolist():  # Or the norm overflowed.
            for column in np.flatnonzero(~np.isfinite(table.x[row])).tolist():
                raise not_finite(*self._source.locate(start + row), column, table.x[row, column])


def _is_sparse(data: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # Without it there can be no sparse matrix.
    return sparse is not None and bool(sparse.issparse(data))


def _as_csr(data: Any, n_features: int | None) -> Any:
    from scipy.sparse import csr_array

    if data.ndim != 2 or not data.shape[1]:
        raise ValueError(f"X must have the shape (rows, features), not {data.shape}.")
    if n_features not in (None, data.shape[1]):
        raise ValueError(
            f"X has {data.shape[1]} columns, but the model has {n_features}. Use the features that "
            f"it was made for, and give read_libsvm n_features={n_features}."
        )
    try:
        x = data.copy()
        if hasattr(x, "check_format"):  # SciPy trusts the indices that a matrix was made with.
            x.check_format(full_check=True)
        x = csr_array(x)
    except ValueError as error:
        raise ValueError(f"X is not a valid sparse matrix: {error}") from None
    x = x.astype(precision(real_array("X", x.data).dtype), copy=False)
    x.sum_duplicates()
    for k in np.flatnonzero(~np.isfinite(x.data))[:1]:
        raise not_finite("X", x.indptr.searchsorted(k, "right") - 1, x.indices[k], x.data[k])
    return x


def csr_parts(x: Any) -> tuple[Indices, Indices, Any]:
    """The starts, columns and values of a matrix's CSR form."""
    if not isinstance(x, np.ndarray):
        return x.indptr.astype(np.int64), x.indices.astype(np.int64), x.data
    places, firsts = np.flatnonzero(x != 0), np.arange(len(x) + 1) * x.shape[1]
    starts, values = places.searchsorted(firsts), x.take(places)
    places -= np.repeat(firsts[:-1], np.diff(starts))
    return starts, places, values
