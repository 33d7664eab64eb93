"""A user's data, checked: the rows, dense or sparse, with their labels and their costs."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pycasp.backends.base import Backend
from pycasp.composition import memory
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_number,
    greatest_weight,
    not_finite,
    one_weight_each,
    real_array,
)
from pycasp.specializers.rows import max_bytes_copied, open_source, precision

MAX_CLASSES = 1024  # Half a million pairs.
_SAMPLED_ROWS = 64

ClassWeight = Mapping[Any, float] | str | None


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


# ---- Labels and costs ----


def as_labels(y: Any, n_rows: int) -> NDArray[Any]:
    """One label for each row. Labels of mixed types keep their types."""
    if memory.is_on_device(y):
        labels = real_array("y", y)
    elif hasattr(y, "__array__"):
        if isinstance(y, np.ma.MaskedArray) and np.any(y.mask):
            raise ValueError("y has masked labels. Remove those rows first.")
        labels = np.asarray(y)
    elif isinstance(y, Iterable) and not isinstance(y, str | bytes | Mapping | Set):
        labels = _as_array(list(y))
    else:
        raise ValueError(f"y must be a sequence of labels, not a {type(y).__name__}.")
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        advice = " For one-hot rows, pass y.argmax(axis=1)." * (labels.ndim == 2)
        raise ValueError(
            f"y must have one label for each of the {n_rows} rows of X, not the shape "
            f"{labels.shape}.{advice}"
        )
    return labels.ravel()


def encode_labels(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """The distinct labels in order, and for each row the index of its label."""
    try:
        if labels.dtype == object:
            classes, codes = _unique_objects(labels)
        else:
            classes, codes = np.unique(labels, return_inverse=True)
        missing = np.flatnonzero(classes != classes)
    except TypeError as error:
        raise ValueError(f"y has a label that cannot be compared with others: {error}.") from None
    if len(missing):
        row = np.flatnonzero(np.isin(codes, missing))[0]
        raise ValueError(f"y has NaN in row {row}. Remove the rows that have no label.")
    if len(classes) < 2:
        found = f"only the class {classes.tolist()[0]!r}" if len(classes) else "no rows"
        raise ValueError(f"Training needs at least two classes, but y has {found}.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes)} different labels, and the limit is {MAX_CLASSES}. If they are "
            "measurements, put them in bins. Otherwise train one model for each against the rest."
        )
    return classes, codes


def row_costs(
    classes: NDArray[Any],
    codes: Indices,
    cost: float,
    class_weight: ClassWeight,
    sample_weight: ArrayLike | None,
) -> tuple[Doubles, Doubles]:
    """Each row's sample weight, and its C: the product of that, its class's weight and `cost`."""
    own = np.ones(len(codes))
    if sample_weight is not None:
        greatest_weight(own := one_weight_each(sample_weight, len(codes)).astype(np.float64))
    totals = np.bincount(codes, own)
    if isinstance(class_weight, str) and class_weight == "balanced":
        factors = totals.mean() / np.where(totals > 0, totals, np.inf)
    elif class_weight is None or isinstance(class_weight, Mapping):
        factors = _class_factors(classes, class_weight or {})
    else:
        raise ValueError(
            f'class_weight must map labels to weights, or be "balanced", not {class_weight!r}.'
        )
    with np.errstate(over="ignore"):
        costs = own * factors[codes] * cost
    for label in classes[np.bincount(codes, costs) == 0].tolist():
        raise ValueError(
            f"Every row of the class {label!r} has a weight of 0. Give it some weight, or leave "
            "its rows out."
        )
    return own, costs


def _as_array(items: list[Any]) -> NDArray[Any]:
    """An array of one of NumPy's own types, or of objects if that would change a label."""
    kinds = set(map(type, items))
    if len(kinds) == 1 and isinstance(items[0], np.generic):
        return np.array(items)
    if kinds <= {int, float} or kinds in ({str}, {bytes}, {bool}, {list}):
        labels = np.array(items)
        if labels.tolist() == items:
            return labels
    return np.fromiter(items, object, len(items))


def _unique_objects(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    try:
        ordered = sorted(set(labels))
    except TypeError:  # Any order will do, so long as the order of the rows plays no part in it.
        ordered = sorted(set(labels), key=lambda label: (type(label).__name__, repr(label)))
    places = {label: place for place, label in enumerate(ordered)}
    codes = np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))
    return np.fromiter(ordered, object, len(ordered)), codes


def _class_factors(classes: NDArray[Any], class_weight: Mapping[Any, float]) -> Doubles:
    factors = np.ones(len(classes))
    places = {label: place for place, label in enumerate(classes)} if class_weight else {}
    for label, weight in class_weight.items():
        if label not in places:
            raise ValueError(
                f"class_weight has the label {label!r}, which is not in y. Its classes include "
                f"{', '.join(map(repr, classes[:5].tolist()))}."
            )
        factors[places[label]] = finite_number(f"class_weight[{label!r}]", weight, minimum=0)
    return factors
