"""What training leaves, and the decisions that it makes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer, Target
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import share
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.rows import max_bytes_copied
from pycasp.specializers.shapes import fixed_features
from pycasp.specializers.svm.kernel import PRECOMPUTED, Kernel
from pycasp.specializers.svm.spec import SVMSpec
from pycasp.specializers.svm.table import Table, Tables

# JOINED from layout.py:
# How kernel values are worked out for some rows: in what precision, and by which product.

# A sparse product does a term at about half the speed of a dense one.
_MAX_SPARSE_DENSITY, _MIN_SPARSE_FEATURES = 1 / 3, 32
_ALWAYS_AFFORDABLE_BYTES = 1 << 22

# The most that rounding in kernel values may add to a decision value, by the bytes of a number.
# The estimate of it is high by some tens of times. Margins are 1 wide.
_MAX_NOISE = {4: 1e-2, 8: 1e-7}
_MIN_SCALE = 1e3  # Small coefficients are no excuse for poor kernel values.
_MAX_MAGNITUDE = {4: 1e30, 8: 1e100}  # With room for the sums and squares that follow.


class Points(NamedTuple):
    """Rows on a device, as a kernel's five arguments. `tiles.h.mako` describes them."""

    dense: Buffer
    starts: Buffer
    columns: Buffer
    values: Buffer
    norms: Buffer


@dataclass(frozen=True)
class Layout:
    spec: SVMSpec
    n_features: int
    terms: int
    """What one product costs, in multiply-adds."""
    used_columns: Indices | None = None
    """For rows with more columns than values: the columns to keep. All others become one more."""

    @classmethod
    def choose(
        cls, backend: Backend, table: Table, kernel: Kernel, scale: float, dtype: Any
    ) -> "Layout":
        """The cheapest that is exact enough, for coefficients whose 2-norm is at most `scale`.

        It goes by the values, and not by whether they came in a sparse matrix. A GPU skips zeros
        only in rows that are too large to make dense.
        """
        if kernel is PRECOMPUTED:
            return cls(SVMSpec(kernel.name, None, 8, "lookup", csr=False), 0, 1)
        D, density = table.n_features, table.density()
        term = kernel.custom.program if kernel.custom else None  # It need not be 0 at a zero.
        few_values = density <= _MAX_SPARSE_DENSITY and D >= _MIN_SPARSE_FEATURES and not term
        csr = table.is_sparse and few_values and len(table) * D * 8 > _ALWAYS_AFFORDABLE_BYTES
        skips_zeros = csr or (few_values and isinstance(backend.target, Target))
        products = ["sparse" if skips_zeros else "dense"]
        if kernel.name == "gaussian" and not csr:
            products.append("direct")
        options = [(size, p) for size in (4, 8) for p in products if size >= dtype.itemsize]
        exact = (o for o in options if _is_exact(table, kernel, max(scale, _MIN_SCALE), *o))
        itemsize, product = next(exact, options[-1])

        sparse = product == "sparse"
        spec = SVMSpec(kernel.name, None if sparse else fixed_features(D), itemsize, product, csr)
        if term:
            return cls(replace(spec, term=term), D, D * term.cost)
        terms = int(2 * density * D) + 1 if sparse else D
        if csr and table.x.nnz < D:
            used = np.unique(table.x.indices).astype(np.int64)
            return cls(spec, len(used) + 1, terms, used)
        return cls(spec, D, terms)

    def for_planes(self, dtype: Any, sparse: bool) -> "Layout":
        """For a product with planes, which takes rows as they come."""
        csr = sparse or self.used_columns is not None
        product, D = ("sparse", None) if csr else ("dense", fixed_features(self.n_features))
        return replace(self, spec=SVMSpec("linear", D, dtype.itemsize, product, csr))

    @property
    def work(self) -> int:
        """What one kernel value costs, in float32 multiply-adds."""
        return (self.terms + 32) * self.spec.itemsize // 4

    def upload(self, backend: Backend, table: Table, *, pivots: bool, tiles: bool) -> Points:
        """The forms of the rows that they need for these roles."""
        dtype, sparse = np.dtype(f"f{self.spec.itemsize}"), self.spec.product == "sparse"
        table = table.astype(dtype)
        dense: Any = np.empty((0, self.n_features), dtype)
        starts, columns, values = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, dtype)
        if not self.spec.csr and (tiles or not sparse):
            dense = table.x.toarray() if table.is_sparse else table.x
        if (self.spec.csr and tiles) or (sparse and pivots):
            starts, columns, values = compress(table.x)
            columns = self.narrow(columns)
        with np.errstate(over="ignore"):
            norms = table.norms.astype(dtype, copy=False)
        if self.spec.product == "lookup":
            norms = np.arange(len(table), dtype=dtype)
        rows = Buffer(dense) if isinstance(dense, DeviceArray) else share(backend, dense)
        return Points(rows, *map(backend.upload, (starts, columns, values, norms)))

    def narrow(self, columns: Indices) -> Indices:
        if (used := self.used_columns) is None:
            return columns
        places = used.searchsorted(columns)
        return np.where(np.append(used, [-1])[places] == columns, places, len(used))


def compress(x: Any) -> tuple[Indices, Indices, Any]:
    """The starts, columns and values of a matrix's CSR form."""
    if not isinstance(x, np.ndarray):
        return x.indptr.astype(np.int64), x.indices.astype(np.int64), x.data
    places, firsts = np.flatnonzero(x != 0), np.arange(len(x) + 1) * x.shape[1]
    starts, values = places.searchsorted(firsts), x.take(places)
    places -= np.repeat(firsts[:-1], np.diff(starts))
    return starts, places, values


def check_size(table: Table, kernel: Kernel, total_cost: float) -> float:
    """The bound on |K|. Raises ValueError if training could overflow."""
    bound = kernel.bound(norm := float(table.norms.max()))
    if not max(norm, kernel.gamma, bound, total_cost, bound * total_cost) < _MAX_MAGNITUDE[8]:
        raise ValueError(
            f"The {kernel.name} kernel would overflow: X has a row of length {norm**0.5:.3g}, and "
            f"the costs may add up to {total_cost:.3g}. Scale the columns of X to about -1 to 1, "
            "or lower cost, gamma or degree."
        )
    return bound


def _is_exact(table: Table, kernel: Kernel, scale: float, itemsize: int, product: str) -> bool:
    norm = float(table.norms.max(initial=0))
    size = kernel.bound(norm)
    magnitudes = norm, size, kernel.gamma, 1 / kernel.gamma, abs(kernel.coef0), 1 / (norm or 1)
    if kernel.name == "gaussian" and product != "direct":
        size += kernel.gamma * norm  # |x|^2 + |z|^2 - 2 x.z cancels.
    noise = float(np.finfo(f"f{itemsize}").epsneg) * scale * size
    return noise <= _MAX_NOISE[itemsize] and max(magnitudes) < _MAX_MAGNITUDE[itemsize]


# JOINED from sums.py:
# Weighted sums of kernel values: decision functions, and the updates of a gradient.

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


# JOINED from machine.py:
# What training leaves, and the decisions that it makes.


@dataclass(frozen=True)
class Machine:
    """A decision function for each pair of classes, which is positive for the pair's first."""

    kernel: Kernel
    classes: NDArray[Any]
    vectors: Table
    """The support vectors, class by class."""
    counts: Indices
    """How many each class has."""
    support: Indices
    """Their rows in the training data."""
    weights: Weights
    """(pairs, support vectors): y alpha."""
    biases: Doubles
    sigmoids: Doubles | None = None
    """(pairs, 2): the slope and offset that make a decision value a probability."""


class Decider:
    """A machine on a device, for rows of one precision that are all dense or all sparse."""

    def __init__(self, backend: Backend, machine: Machine, dtype: Any, sparse: bool) -> None:
        kernel, vectors, weights = machine.kernel, machine.vectors, machine.weights
        with np.errstate(over="ignore"):
            scale = np.bincount(weights.row_numbers(), weights.values**2, 1).max() ** 0.5
        precision = np.promote_types(dtype, vectors.x.dtype)
        layout = Layout.choose(backend, vectors, kernel, scale, precision)
        if can_collapse(layout, weights.n_rows, len(vectors)):
            planes = collapse(vectors, weights, layout)
            layout = layout.for_planes(dtype, sparse)
            self._sums = Sums.linear(backend, layout, planes, machine.biases)
        else:
            x = layout.upload(backend, vectors, pivots=True, tiles=False)
            every = np.arange(len(vectors))
            self._sums = Sums.over(backend, layout, kernel, x, every, weights, machine.biases)
        self._backend, self._layout, self._custom = backend, layout, kernel.custom

    def decide(self, tables: Tables) -> Iterator[tuple[slice, Doubles]]:
        """The (rows, pairs) decision values of each part of the rows."""
        layout, max_rows = self._layout, self._sums.rows_per_launch
        if not layout.spec.csr:
            max_rows = min(max_rows, max_bytes_copied(self._backend) // (8 * layout.n_features) + 1)
        for place, table in tables.parts(self._backend, max_rows, on_host=layout.spec.csr):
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
