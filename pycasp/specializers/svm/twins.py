"""The SVM's kernels in NumPy. The templates' headers describe their arguments."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.custom.program import Program
from pycasp.specializers.svm.kernel import Kernel, custom_values

Array = NDArray[Any]

_VALUES_AT_ONCE, _PIVOTS_AT_ONCE = 1 << 18, 1024
_MIN_CURVATURE = 1e-12  # LIBSVM's TAU.
_FIRST_ORDER = 0


class _Points(NamedTuple):
    x: Any
    norms: Array

    @classmethod
    def of(cls, arguments: Sequence[Array]) -> "_Points":
        dense, starts, columns, values, norms = arguments
        if len(dense) == len(norms):
            return cls(dense, norms)
        from scipy.sparse import csr_array

        return cls(csr_array((values, columns, starts), (len(norms), dense.shape[1])), norms)

    def take(self, rows: Array | slice) -> "_Points":
        return _Points(self.x[rows], self.norms[rows])


@dataclass(frozen=True)
class Twins:
    kernel: str
    direct: bool
    term: Program | None = None

    def svm_sum(self, gamma: float, coef0: float, degree: int, *arguments: Array) -> None:
        kernel = Kernel(self.kernel, gamma, coef0, degree)
        pivots, starts, columns, values, offsets = arguments[5:10]
        x, z = _Points.of(arguments[:5]), _Points.of(arguments[10:15])
        members, out = arguments[15:]
        sums = np.repeat(np.arange(len(offsets)), np.diff(starts))
        out[:] = offsets
        for first in range(0, len(pivots), _PIVOTS_AT_ONCE):
            some = x.take(pivots[first : first + _PIVOTS_AT_ONCE])
            theirs = (columns >= first) & (columns < first + _PIVOTS_AT_ONCE)
            used, places = np.unique(sums[theirs], return_inverse=True)
            weights = np.zeros((len(some.norms), len(used)))
            weights[columns[theirs] - first, places] = values[theirs]
            step = _VALUES_AT_ONCE // len(some.norms)
            for start in range(0, len(members), step):
                rows = z.take(members[start : start + step])
                out[start : start + step, used] += self._values(kernel, rows, some) @ weights

    def svm_planes(self, planes: Array, offsets: Array, *arguments: Array) -> None:
        z, (members, out) = _Points.of(arguments[:5]), arguments[5:]
        out[:] = z.x[members] @ planes.T + offsets

    def svm_solve(self, gamma: float, coef0: float, degree: int, *arguments: Any) -> None:
        """Solves every problem in one launch, with no shrinking. "adaptive" is second-order."""
        kernel, x = Kernel(self.kernel, gamma, coef0, degree), _Points.of(arguments[:5])
        members, groups, problems, start, *settings = arguments[5:13]
        works, progress, result, steps = arguments[-4:]
        for number, (a, b, offset, max_steps) in enumerate(problems):
            rows = np.concatenate([members[groups[g] : groups[g + 1]] for g in (a, b)])
            place = slice(offset, offset + len(rows))
            result[:, place] = start[:2, place]
            row = self._cached_rows(kernel, x.take(rows), works.nbytes)
            steps[number] = _smo(row, result[:, place], start[2:, place], max_steps, *settings)
        progress[0] = len(problems)

    def _cached_rows(self, kernel: Kernel, x: _Points, room: int) -> Callable[[int], Array]:
        n = len(x.norms)
        if n * n * x.norms.itemsize <= room // 2 or n * n <= _VALUES_AT_ONCE * 4:
            return self._values(kernel, x, x).__getitem__
        return functools.lru_cache(max(room // (n * x.norms.itemsize), 2))(
            lambda i: self._values(kernel, x, x.take(slice(i, i + 1)))[:, 0]
        )

    def _values(self, kernel: Kernel, a: _Points, b: _Points) -> Array:
        if self.term:
            return custom_values(self.term, a.x, b.x)
        if kernel.name == "precomputed":
            return np.asarray(a.x[:, b.norms.astype(np.int64)])
        if self.direct:
            from scipy.spatial.distance import cdist

            return kernel.apply(cdist(a.x, b.x, "sqeuclidean"))
        products = a.x @ b.x.T
        products = products if isinstance(products, np.ndarray) else products.toarray()
        if kernel.name == "gaussian":
            products *= -2
            products += a.norms[:, None]
            products += b.norms
            np.maximum(products, 0, out=products)
        return kernel.apply(products)


def _smo(
    row: Callable[[int], Array],
    variables: Array,
    constants: Array,
    max_steps: int,
    heuristic: int,
    tolerance: float,
    margin: float,
    epsilon: float,
) -> int:
    """LIBSVM's `Solver::Solve`. It changes the variables in place, and returns the steps taken."""
    (beta, gradient), (lower, upper, diagonal) = variables, constants
    margins = np.minimum(epsilon * (upper - lower), margin)
    may_rise = np.where(upper - beta > margins, 0, -np.inf)
    may_fall = np.where(beta - lower > margins, 0, -np.inf)
    for steps in range(max_steps):
        i = int((gradient + may_rise).argmax())
        slopes = gradient[i] + may_rise[i] - gradient + may_fall
        if not slopes[j := int(slopes.argmax())] >= tolerance:
            return steps
        Ki = row(i)
        if heuristic != _FIRST_ORDER:
            curvatures = np.maximum(diagonal[i] + diagonal - 2 * Ki, _MIN_CURVATURE)
            j = int((slopes * abs(slopes) / curvatures).argmax())
        difference = np.subtract(Ki, row(j), dtype=np.float64)
        curvature = difference[i] - difference[j]
        headroom, footroom = upper[i] - beta[i], beta[j] - lower[j]
        step = min(slopes[j] / (curvature if curvature > 0 else _MIN_CURVATURE), headroom, footroom)
        beta[i] = upper[i] if step == headroom else beta[i] + step
        beta[j] = lower[j] if step == footroom else beta[j] - step
        gradient -= step * difference
        for k in (i, j):
            may_rise[k] = 0 if upper[k] - beta[k] > margins[k] else -np.inf
            may_fall[k] = 0 if beta[k] - lower[k] > margins[k] else -np.inf
    return max_steps
