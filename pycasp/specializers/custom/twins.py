"""The kernels in NumPy, a block at a time. The templates' headers describe their arguments."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pycasp.specializers.custom import interpreter
from pycasp.specializers.custom.interpreter import Array
from pycasp.specializers.custom.plan import KINDS, Plan, spans
from pycasp.specializers.custom.program import Program, Step

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}

_BLOCK = 1 << 15


@dataclass(frozen=True)
class ElementwiseTwins:
    program: Program

    def map_values(self, first: int, last: int, out: Array, *operands: Array) -> None:
        for start, stop in spans(last - first, _BLOCK):
            positions = np.arange(first + start, first + stop)
            out[first + start : first + stop] = self._values(operands, positions)

    def reduce_values(
        self, kind: int, shape: Array, first: int, last: int, out: Array, *operands: Array
    ) -> None:
        plan, ufunc = Plan(*shape.tolist()), UFUNCS[KINDS[kind]]
        for outer, rows, columns in map(plan.piece, range(first, last)):
            o, c = (np.arange(each.start, each.stop) for each in (outer, columns))
            total: Any = None
            for start, stop in spans(len(rows), _BLOCK // (len(o) * len(c))):
                r = np.arange(rows.start + start, rows.start + stop)
                positions = (o[:, None] * plan.length + r)[..., None] * plan.inner + c
                values = np.broadcast_to(self._values(operands, positions), positions.shape)
                part = ufunc.reduce(values, axis=1, dtype=np.float64)
                total = part if total is None else ufunc(total, part)
            out[rows.start // plan.rows, o[:, None] * plan.inner + c] = total

    def _values(self, operands: Sequence[Array], positions: Array) -> Any:
        fetch = functools.partial(_fetch, operands, positions)
        return interpreter.run(self.program, operands[0].dtype, fetch)


@dataclass(frozen=True)
class StencilTwins:
    program: Program
    boundary: str

    def apply_stencil(
        self,
        fill: float,
        top: int,
        bottom: int,
        left: int,
        right: int,
        out: Array,
        *operands: Array,
    ) -> None:
        for a, b in spans(bottom - top, _BLOCK // (right - left)):
            for c, d in spans(right - left, _BLOCK):
                rows, columns = range(top + a, top + b), range(left + c, left + d)
                fetch = functools.partial(self._fetch, operands, out.shape, fill, rows, columns)
                values = interpreter.run(self.program, out.dtype, fetch)
                out[rows.start : rows.stop, columns.start : columns.stop] = values

    def _fetch(
        self,
        operands: Sequence[Array],
        shape: tuple[int, ...],
        fill: float,
        rows: range,
        columns: range,
        step: Step,
    ) -> Any:
        k, down, across = step.detail if step.operation == "tap" else (0, 0, 0)
        i = np.arange(rows.start + down, rows.stop + down)
        j = np.arange(columns.start + across, columns.stop + across)
        if step.operation != "tap":
            return _fetch(operands, i[:, None] * shape[1] + j, step)
        values = operands[2 + k].reshape(shape)
        inside = [(index >= 0) & (index < n) for index, n in zip((i, j), shape, strict=True)]
        values = values[:, j[0] : j[-1] + 1] if inside[1].all() else values
        values = values[i[0] : i[-1] + 1] if inside[0].all() else values[self._fold(i, shape[0])]
        values = values if inside[1].all() else values.take(self._fold(j, shape[1]), axis=1)
        if self.boundary == "constant":
            return np.where(inside[0][:, None] & inside[1], values, values.dtype.type(fill))
        return values

    def _fold(self, index: Array, n: int) -> Any:
        """The index within the array that stands for each of these."""
        if self.boundary == "repeat":
            return index % n
        if self.boundary == "mirror" and n > 1:
            return n - 1 - abs(index % (2 * n - 2) - (n - 1))
        return index.clip(0, n - 1)


def _fetch(operands: Sequence[Array], positions: Array, step: Step) -> Any:
    captured, layouts, *vectors = operands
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
