"""The kernels in NumPy, a block at a time. The templates' headers describe their arguments."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pycasp.specializers.custom.program import Program, Step, Values, interpret
from pycasp.specializers.shapes import parts_of

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
KINDS = tuple(UFUNCS)

_PIECE = 1 << 15  # Elements, unless that would make too many pieces.
_ENOUGH_PIECES = 256
_MIN_ROWS = 64  # Of a slice, which keeps the partial results small beside the data.
_BLOCK = 1 << 15


class Plan(NamedTuple):
    """The values are (outer, length, inner), and the middle axis is reduced.

    A piece is `group` of the outer indices, a slice of `rows` of the length, and `columns` of the
    inner indices. Each slice leaves a row of partial results, (outer x inner).
    """

    outer: int
    length: int
    inner: int
    group: int
    rows: int
    columns: int

    @classmethod
    def of(cls, outer: int, length: int, inner: int, tile: int) -> "Plan":
        chunks = parts_of(inner, tile)
        columns = inner if chunks == 1 else parts_of(inner, 16 * chunks) * 16  # Whole vectors.
        slices = parts_of(_ENOUGH_PIECES, outer * chunks)
        rows = min(max(parts_of(length, slices), _PIECE // columns, _MIN_ROWS), length)
        return cls(outer, length, inner, max(_PIECE // (length * columns), 1), rows, columns)

    @property
    def n_slices(self) -> int:
        return parts_of(self.length, self.rows)

    @property
    def n_pieces(self) -> int:
        return parts_of(self.outer, self.group) * self.n_slices * parts_of(self.inner, self.columns)

    def piece(self, number: int) -> tuple[range, range, range]:
        """Its outer indices, rows and columns."""
        number, chunk = divmod(number, parts_of(self.inner, self.columns))
        group, part = divmod(number, self.n_slices)
        return (
            range(self.outer)[group * self.group :][: self.group],
            range(self.length)[part * self.rows :][: self.rows],
            range(self.inner)[chunk * self.columns :][: self.columns],
        )


def spans(count: int, step: int) -> Iterator[tuple[int, int]]:
    """range(count), as starts and stops."""
    step = max(step, 1)
    return ((start, min(start + step, count)) for start in range(0, count, step))


@dataclass(frozen=True)
class ElementwiseTwins:
    program: Program

    def map_values(self, first: int, last: int, out: Values, *given: Values) -> None:
        for start, stop in spans(last - first, _BLOCK):
            positions = np.arange(first + start, first + stop)
            out[first + start : first + stop] = self._values(given, positions)

    def reduce_values(
        self, kind: int, shape: Values, first: int, last: int, out: Values, *given: Values
    ) -> None:
        plan, ufunc = Plan(*shape.tolist()), UFUNCS[KINDS[kind]]
        for outer, rows, columns in map(plan.piece, range(first, last)):
            o, c = (np.arange(each.start, each.stop) for each in (outer, columns))
            total: Any = None
            for start, stop in spans(len(rows), _BLOCK // (len(o) * len(c))):
                r = np.arange(rows.start + start, rows.start + stop)
                positions = (o[:, None] * plan.length + r)[..., None] * plan.inner + c
                values = np.broadcast_to(self._values(given, positions), positions.shape)
                part = ufunc.reduce(values, axis=1, dtype=np.float64)
                total = part if total is None else ufunc(total, part)
            out[rows.start // plan.rows, o[:, None] * plan.inner + c] = total

    def _values(self, given: Sequence[Values], positions: Values) -> Any:
        return interpret(self.program, given[0].dtype, functools.partial(_fetch, given, positions))


@dataclass(frozen=True)
class StencilTwins:
    program: Program
    boundary: str

    def apply_stencil(
        self, fill: float, top: int, bottom: int, left: int, right: int, out: Values, *given: Values
    ) -> None:
        def fetch(i: Values, j: Values, step: Step) -> Any:
            if step.operation != "tap":
                return _fetch(given, i[:, None] * out.shape[1] + j, step)
            k, down, across = step.detail
            return self._tap(given[2 + k].reshape(out.shape), i + down, j + across, fill)

        for a, b in spans(bottom - top, _BLOCK // (right - left)):
            for c, d in spans(right - left, _BLOCK):
                rows, columns = np.arange(top + a, top + b), np.arange(left + c, left + d)
                values = interpret(self.program, out.dtype, functools.partial(fetch, rows, columns))
                out[top + a : top + b, left + c : left + d] = values

    def _tap(self, values: Values, i: Values, j: Values, fill: float) -> Any:
        """The values in the rows i and the columns j, which may lie beyond the array."""
        shape = values.shape
        inside = [(index >= 0) & (index < n) for index, n in zip((i, j), shape, strict=True)]
        values = values[:, j[0] : j[-1] + 1] if inside[1].all() else values
        values = values[i[0] : i[-1] + 1] if inside[0].all() else values[self._fold(i, shape[0])]
        values = values if inside[1].all() else values.take(self._fold(j, shape[1]), axis=1)
        if self.boundary == "constant":
            return np.where(inside[0][:, None] & inside[1], values, values.dtype.type(fill))
        return values

    def _fold(self, index: Values, n: int) -> Any:
        """The index within the array that stands for each of these."""
        if self.boundary == "repeat":
            return index % n
        if self.boundary == "mirror" and n > 1:
            return n - 1 - abs(index % (2 * n - 2) - (n - 1))
        return index.clip(0, n - 1)


def _fetch(given: Sequence[Values], positions: Values, step: Step) -> Any:
    captured, layouts, *vectors = given
    if step.operation == "captured":
        return captured[step.detail]
    first, n_axes, *axes = layouts[step.detail].tolist()
    offsets = first
    for length, stride in zip(axes[: 2 * n_axes - 2 : 2], axes[1::2], strict=False):
        rest = positions // length
        offsets = offsets + (positions - rest * length) * stride if stride else offsets
        positions = rest
    stride = axes[2 * n_axes - 1]
    return vectors[step.detail].take(offsets + positions * stride if stride else offsets)
