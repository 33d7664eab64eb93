"""Which SVM kernels are wanted: their precision, their product, and plain SMO or working sets.

`Layout` chooses the precision and the product from the data, and `Shape` holds the rule and the
candidates for the size of a working set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pycasp.backends.base import Backend, Buffer, Choice, Hardware, Target
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import share
from pycasp.specializers.arguments import Indices
from pycasp.specializers.custom.program import Program, c_variables
from pycasp.specializers.shapes import (
    RegisterBlock,
    bucket_name,
    fixed_features,
    lanes,
    row_variables,
)
from pycasp.specializers.svm import gpu
from pycasp.specializers.svm.kernel import PRECOMPUTED, Kernel
from pycasp.specializers.svm.table import Table, csr_parts
from pycasp.specializers.svm.twins import Twins

WORKING_SET_SIZES = (256, 512, 1024, 2048, 4096)
MAX_TRIAL_ROWS = 1 << 14
"""Tuning times a larger problem on a sample of its rows."""

_TILE_VECTORS = 8
_ROWS_FOR_EACH_CACHED = 6  # Fewer workers are faster, if each could not cache one row in so many.
_VECTORS_OF_A_WORKER, _MIN_CACHED_ROWS, _PADDING = 11, 8, 64

# A sparse product does a term at about half the speed of a dense one.
_MAX_SPARSE_DENSITY, _MIN_SPARSE_FEATURES = 1 / 3, 32
_ALWAYS_AFFORDABLE_BYTES = 1 << 22

# The most that rounding in kernel values may add to a decision value, by the bytes of a number.
# Margins are 1 wide, and our estimate of the rounding is some tens of times too high.
_MAX_NOISE = {4: 1e-2, 8: 1e-7}
_MIN_SCALE = 1e3  # Kernel values should be accurate even if the coefficients are small.
_MAX_MAGNITUDE = {4: 1e30, 8: 1e100}  # With room for the sums and squares that follow.


@dataclass(frozen=True)
class SVMSpec:
    kernel: str
    n_features: int | None
    itemsize: int
    product: str
    """How a *pivot*, which is the point of one row of the kernel matrix, meets the other points.

    "dense" is a dot product, "sparse" skips the pivot's zeros, and "direct" subtracts before it
    squares. A custom kernel is "dense", with its term in place of each multiplication. For a
    precomputed one, "lookup" reads the matrix, and each point has its number in place of its norm.
    """
    csr: bool
    """Whether tiles are made from CSR rows."""
    working_set: int | None = field(default=None, compare=False)
    """How many rows SMO works on at a time, or None for all. One library serves any."""
    term: Program | None = None
    """What a custom kernel sums over the features."""
    template = "svm"
    float64_user = "The SVM"

    def __str__(self) -> str:
        return f"working sets of {self.working_set}" if self.working_set else "plain SMO"

    @property
    def twins(self) -> object:
        return Twins(self.kernel, self.product == "direct", self.term)

    @property
    def launchers(self) -> object:
        return gpu.Launchers(self.itemsize)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        rules = self.rules(target)
        tiling, copies = rules.variables(self.n_features, self.product, bool(self.term))
        term = c_variables(self.term, self.itemsize, copies) if self.term else {}
        return {"kernel": self.kernel, "csr": self.csr, **tiling, **term}

    def rules(self, target: Hardware) -> "_CPURules | gpu.Rules":
        return target.dispatch(_CPURules, gpu.Rules, self.itemsize)


class Points(NamedTuple):
    """Rows on a device, as a kernel's five arguments. `tiles.h.mako` describes them."""

    dense: Buffer
    starts: Buffer
    columns: Buffer
    values: Buffer
    norms: Buffer


@dataclass(frozen=True)
class Layout:
    """How the kernel values of some rows are computed, and the form in which the rows are held."""

    spec: SVMSpec
    n_features: int
    terms: int
    """What one product costs, in multiply-adds."""
    used_columns: Indices | None = None
    """The columns to keep, if there are more columns than values. The rest share one column."""

    @classmethod
    def choose(
        cls, backend: Backend, table: Table, kernel: Kernel, scale: float, dtype: Any
    ) -> "Layout":
        """The cheapest that is exact enough, for coefficients whose 2-norm is at most `scale`.

        The choice depends on the values, and not on whether they came in a sparse matrix. A GPU
        skips zeros only in rows that are too large to make dense.
        """
        if kernel is PRECOMPUTED:
            return cls(SVMSpec(kernel.name, None, 8, "lookup", csr=False), 0, 1)
        D, density = table.n_features, table.density()
        term = kernel.custom.program if kernel.custom else None  # A zero may not be skipped.
        few_values = density <= _MAX_SPARSE_DENSITY and D >= _MIN_SPARSE_FEATURES and not term
        csr = table.is_sparse and few_values and len(table) * D * 8 > _ALWAYS_AFFORDABLE_BYTES
        skips_zeros = csr or (few_values and backend.target.has_cheap_branches)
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
        """For a product with hyperplanes, which takes the rows in their own precision and form."""
        csr = sparse or self.used_columns is not None
        product, D = ("sparse", None) if csr else ("dense", fixed_features(self.n_features))
        return replace(self, spec=SVMSpec("linear", D, dtype.itemsize, product, csr))

    def upload(self, backend: Backend, table: Table, *, pivots: bool, tiles: bool) -> Points:
        """Upload the forms that the rows need in order to serve as pivots, in tiles, or both."""
        dtype, sparse = np.dtype(f"f{self.spec.itemsize}"), self.spec.product == "sparse"
        table = table.astype(dtype)
        dense: Any = np.empty((0, self.n_features), dtype)
        starts, columns, values = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, dtype)
        if not self.spec.csr and (tiles or not sparse):
            dense = table.x.toarray() if table.is_sparse else table.x
        if (self.spec.csr and tiles) or (sparse and pivots):
            starts, columns, values = csr_parts(table.x)
            columns = self.narrow(columns)
        with np.errstate(over="ignore"):
            norms = table.norms.astype(dtype, copy=False)
        if self.spec.product == "lookup":
            norms = np.arange(len(table), dtype=dtype)
        rows = Buffer(dense) if isinstance(dense, DeviceArray) else share(backend, dense)
        return Points(rows, *map(backend.upload, (starts, columns, values, norms)))

    def narrow(self, columns: Indices) -> Indices:
        """Renumber columns as `used_columns` says."""
        if (used := self.used_columns) is None:
            return columns
        places = used.searchsorted(columns)
        return np.where(np.append(used, [-1])[places] == columns, places, len(used))


def check_overflow(table: Table, kernel: Kernel, total_cost: float) -> float:
    """Returns the bound on |K|. Raises ValueError if training could overflow."""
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


@dataclass(frozen=True)
class Shape:
    """The problems that share a size of working set. `max_rows` is a pair's rows, rounded up."""

    spec: SVMSpec
    n_features: int
    max_rows: int
    kind: str
    """One of "two classes", "several classes", "one class" or "regression"."""
    ruled: int | None
    """The size of working set that the rule gives, or None for plain SMO."""

    def __str__(self) -> str:
        spec = self.spec
        rows = f"{bucket_name(self.max_rows)} rows in a pair"
        kernel = f"custom, of cost {spec.term.cost}" if spec.term else spec.kernel
        return (
            f"SVM, {kernel}, float{8 * spec.itemsize}, {spec.product}, D = {self.n_features}, "
            f"{self.kind}, {rows}{', beyond the cache' * bool(self.ruled)}"
        )

    def rule(self, target: Hardware) -> Choice[SVMSpec]:
        reason = "its kernel rows would not fit" if self.ruled else "its kernel rows all fit"
        return Choice(replace(self.spec, working_set=self.ruled), f"by rule: {reason} in the cache")

    def candidates(self, target: Hardware) -> list[SVMSpec]:
        sizes = [size for size in WORKING_SET_SIZES if 4 * size <= self.max_rows]
        is_sampled = self.max_rows > MAX_TRIAL_ROWS
        timed = self.spec.rules(target).working_sets(sizes, self.ruled, is_sampled)
        return [replace(self.spec, working_set=n) for n in dict.fromkeys([self.ruled, *timed])]


@dataclass(frozen=True)
class _CPURules:
    """How the SVM is tiled for a CPU, and what its solver needs. `gpu.Rules` has the same names."""

    target: Target
    itemsize: int
    shares_rows = True
    """Whether pairs of classes can share the part of a kernel row that lies within one class."""

    def variables(
        self, n_features: int | None, product: str, is_custom: bool
    ) -> tuple[dict[str, object], int]:
        """What the template is rendered with, and how many times it inlines a custom term."""
        height = 2 if is_custom else 6  # The term needs registers too.
        block = RegisterBlock(height, 4 if self.target.vector_registers >= 32 else 2)
        tiling = row_variables(self.target, self.itemsize, n_features, self._tile_rows())
        return tiling | {"product": product, "block": block}, height * block.vectors + _TILE_VECTORS

    def max_variables(self, cached: int) -> int:
        """The largest problem for plain SMO, if the cache holds every row of so many variables."""
        return cached

    def packed_rows(self, n_rows: int, n_groups: int) -> int:
        """The solver packs dense rows into tiles once, and starts each group on a new tile."""
        return n_rows + n_groups * self._tile_rows()

    def workers(self, backend: Backend, n: int, n_problems: int, n_bytes: int) -> tuple[int, int]:
        """How many problems of up to n variables to solve at once, and the words for each."""
        min_bytes = n * n * self.itemsize // _ROWS_FOR_EACH_CACHED + 1
        workers = max(min(backend.threads, n_problems, n_bytes // min_bytes), 1)
        n += -n % _PADDING
        row_bytes = n * self.itemsize
        # A quarter of a worker's rows are packed copies, so it needs a third more to hold them all.
        rows = min(n_bytes // workers // row_bytes, n + n // 3 + 2)
        cache_words = max(rows, _MIN_CACHED_ROWS) * row_bytes // 8
        return workers, _VECTORS_OF_A_WORKER * n + cache_words + _PADDING

    def working_sets(
        self, sizes: list[int], ruled: int | None, is_sampled: bool
    ) -> Sequence[int | None]:
        """The sizes that tuning times. On a sample of the rows, plain SMO would seem too fast."""
        return sizes if is_sampled else [*sizes, None]

    def _tile_rows(self) -> int:
        return _TILE_VECTORS * lanes(self.target, self.itemsize)
