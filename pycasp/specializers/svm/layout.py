"""How kernel values are worked out for some rows: in what precision, and by which product."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pycasp.backends.base import Backend, Buffer, Target
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import share
from pycasp.specializers.arguments import Indices
from pycasp.specializers.shapes import fixed_features
from pycasp.specializers.svm.kernel import PRECOMPUTED, Kernel
from pycasp.specializers.svm.spec import SVMSpec
from pycasp.specializers.svm.table import Table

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
