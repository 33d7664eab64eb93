"""Running a program over arrays: for each element, reduced along axes, or as a stencil."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pycasp.backends.base import Backend, Buffer, Hardware
from pycasp.backends.device import GPU
from pycasp.specializers.custom.operands import Array, Operands
from pycasp.specializers.custom.program import Lowered, Program, c_variables
from pycasp.specializers.custom.twins import (
    KINDS,
    UFUNCS,
    ElementwiseTwins,
    Plan,
    StencilTwins,
    spans,
)
from pycasp.specializers.shapes import WARP, WARPS, number_variables

_MAX_LINE = 64


Axes = int | tuple[int, ...] | None


def tile(target: Hardware) -> int:
    """The elements that are worked out at once: by a GPU's block, or in a core's nearest cache."""
    return WARP * WARPS if isinstance(target, GPU) else 1024


@dataclass(frozen=True)
class ElementwiseSpec:
    program: Program
    itemsize: int

    @property
    def template(self) -> str:
        return "elementwise"

    @property
    def twins(self) -> object:
        return ElementwiseTwins(self.program)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return _template_variables(self.program, self.itemsize, target)


class Line(NamedTuple):
    """Taps that lie near each other in one row of one input, from column `first` to `last`."""

    input: int
    row: int
    first: int
    last: int


@dataclass(frozen=True)
class StencilSpec:
    program: Program
    itemsize: int
    boundary: str

    @property
    def template(self) -> str:
        return "stencil"

    @property
    def twins(self) -> object:
        return StencilTwins(self.program, self.boundary)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        lines: list[Line] = []
        for k, row, column in self.program.taps:
            if lines and lines[-1][:2] == (k, row) and column - lines[-1].first < _MAX_LINE:
                lines[-1] = lines[-1]._replace(last=column)
            else:
                lines.append(Line(k, row, column, column))
        _, rows, columns = zip((0, 0, 0), *self.program.taps, strict=True)
        reach = {"UP": -min(rows), "DOWN": max(rows), "LEFT": -min(columns), "RIGHT": max(columns)}
        own = {"boundary": self.boundary, "lines": lines, "reach": reach}
        return _template_variables(self.program, self.itemsize, target) | own


def _template_variables(program: Program, itemsize: int, target: Hardware) -> dict[str, object]:
    facts = "n_inputs", "n_calls", "plain_inputs", "cost"
    own = {name: getattr(program, name) for name in facts} | {"tile": tile(target)}
    return number_variables(target, itemsize) | c_variables(program, itemsize) | own


def map_values(backend: Backend, lowered: Lowered, operands: Operands) -> Any:
    """The result lies in memory as the largest argument does. With no axes it is a scalar."""
    shape, dtype = operands.shape, operands.dtype
    if not (size := math.prod(shape)):
        return np.empty(shape, dtype)
    order = [*range(len(shape))] if isinstance(backend.target, GPU) else operands.memory_order()
    spec, out = ElementwiseSpec(lowered.program, dtype.itemsize), backend.empty((size,), dtype)
    given = _arguments(backend, lowered, operands, order)
    for span in spans(size, _elements_per_launch(backend, lowered)):
        backend.launch(spec, "map_values", *span, out, *given)
    if not shape:
        return backend.download(out)[0]
    result = backend.result(out).reshape(*(shape[axis] for axis in order))
    return result.transpose(np.argsort(order)) if isinstance(result, np.ndarray) else result


def reduce_values(
    backend: Backend, lowered: Lowered, operands: Operands, kind: str, axis: Axes, keepdims: bool
) -> Any:
    """Sums are float64, and the others have the operands' precision."""
    shape, reduced = operands.shape, _axes(axis, len(operands.shape))
    order = operands.memory_order()
    kept = [axis for axis in order if axis not in reduced]
    n_outer = max((order.index(axis) + 1 - len(reduced) for axis in reduced), default=0)
    parts = kept[:n_outer], [axis for axis in order if axis in reduced], kept[n_outer:]
    outer, length, inner = (math.prod(shape[axis] for axis in part) for part in parts)
    if not length and kind != "sum":
        raise ValueError(f"There is no {kind} of no values, and the shape is {shape}.")

    if outer * length * inner:
        plan = Plan.of(outer, length, inner, tile(backend.target))
        spec = ElementwiseSpec(lowered.program, operands.dtype.itemsize)
        out = backend.empty((plan.n_slices, outer * inner), np.float64)
        task = KINDS.index(kind), backend.upload(np.array(plan, np.int64))
        given = _arguments(backend, lowered, operands, [axis for part in parts for axis in part])
        step = _elements_per_launch(backend, lowered) // (plan.group * plan.rows * plan.columns)
        for span in spans(plan.n_pieces, max(step, backend.threads)):
            backend.launch(spec, "reduce_values", *task, *span, out, *given)
        slices = backend.download(out)
        with np.errstate(all="ignore"):
            totals = slices[0] if len(slices) == 1 else UFUNCS[kind].reduce(slices)
    else:
        totals = np.zeros(outer * inner)
    result = totals.reshape([shape[axis] for axis in kept]).transpose(np.argsort(kept))
    result = np.expand_dims(result, reduced) if keepdims else result
    return result.astype(np.float64 if kind == "sum" else operands.dtype, copy=False)[()]


def apply_stencil(
    backend: Backend, lowered: Lowered, operands: Operands, boundary: str, fill: float
) -> Array:
    """The operands have one or two axes, and those that are indexed have the full shape."""
    shape, dtype = operands.shape, operands.dtype
    if not math.prod(shape):
        return np.empty(shape, dtype)
    height, width = (1, *shape)[-2:]
    spec = StencilSpec(lowered.program, dtype.itemsize, boundary)
    indexed = [k for k, _, _ in lowered.program.taps]
    given = _arguments(backend, lowered, operands, list(range(len(shape))), indexed)
    out, limit = backend.empty((height, width), dtype), _elements_per_launch(backend, lowered)
    for rows in spans(height, limit // width):
        for columns in spans(width, limit):
            backend.launch(spec, "apply_stencil", fill, *rows, *columns, out, *given)
    return backend.result(out).reshape(*shape)


def _arguments(
    backend: Backend,
    lowered: Lowered,
    operands: Operands,
    order: list[int],
    packed: list[int] | None = None,
) -> list[Buffer]:
    with np.errstate(over="ignore"):
        captured = backend.upload(np.array(lowered.captured, operands.dtype))
    return [captured, *operands.place(backend, order, packed or [])]


def _elements_per_launch(backend: Backend, lowered: Lowered) -> int:
    """Python sees Ctrl-C between launches. Memory costs an element some tens of operations."""
    return backend.work_per_launch // (lowered.program.cost + 32)


def _axes(axis: Axes, n_axes: int) -> list[int]:
    if axis is None:
        return list(range(n_axes))
    try:
        given = [operator.index(each) for each in (axis if isinstance(axis, tuple) else [axis])]
        axes = sorted({range(n_axes)[each] for each in given})
        if len(axes) == len(given):
            return axes
    except (TypeError, IndexError):
        pass
    raise ValueError(
        f"axis must be None, or one or more of the {n_axes} axes of the arguments, not {axis!r}."
    )
