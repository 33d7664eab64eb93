"""Running a program over arrays: for each element, reduced along axes, or as a stencil."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import GPU
from pycasp.specializers.custom.operands import Array, Operands
from pycasp.specializers.custom.program import Lowered
from pycasp.specializers.custom.spec import FunctionSpec, Shape, StencilSpec
from pycasp.specializers.custom.twins import KINDS, UFUNCS, Plan, spans

Axes = int | tuple[int, ...] | None

_TRIAL_COLUMNS, _TRIAL_WORK = 4096, 1 << 27


def map_values(
    backend: Backend,
    lowered: Lowered,
    operands: Operands,
    out: NDArray[Any] | None = None,
    spec: FunctionSpec | None = None,
) -> Any:
    """The result is `out`, or lies in memory as the largest argument does, or is a scalar."""
    shape, dtype = operands.shape, operands.dtype
    if not (size := math.prod(shape)):
        return np.empty(shape, dtype) if out is None else out
    order = [*range(len(shape))] if isinstance(backend.target, GPU) else operands.memory_order()
    spec = spec or _spec(backend, lowered, operands)
    direct = None if out is None else operands.output(backend, out, order, (size,))
    values = backend.empty((size,), dtype) if direct is None else direct
    given = _arguments(backend, lowered, operands, order)
    for span in spans(size, _elements_per_launch(backend, lowered)):
        backend.launch(spec, "map_values", *span, values, *given)
    if direct is not None:
        return out
    if not shape:
        value = backend.download(values)[0]
        return value if out is None else _stored(value, out)
    result = backend.result(values) if out is None else backend.download(values)
    result = result.reshape(*(shape[axis] for axis in order))
    result = result.transpose(np.argsort(order)) if isinstance(result, np.ndarray) else result
    return result if out is None else _stored(result, out)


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
        spec = _spec(backend, lowered, operands)
        plan = Plan.of(outer, length, inner, spec.tile)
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
    backend: Backend,
    lowered: Lowered,
    operands: Operands,
    boundary: str,
    fill: float,
    out: NDArray[Any] | None = None,
    spec: FunctionSpec | None = None,
) -> Array:
    """The operands have one or two axes, and those that are indexed have the full shape."""
    shape, dtype, order = operands.shape, operands.dtype, [*range(len(operands.shape))]
    if not math.prod(shape):
        return np.empty(shape, dtype) if out is None else out
    height, width = (1, *shape)[-2:]
    spec = spec or _spec(backend, lowered, operands, boundary)
    given = _arguments(backend, lowered, operands, order, lowered.program.tapped_inputs)
    direct = None if out is None else operands.output(backend, out, order, (height, width))
    values = backend.empty((height, width), dtype) if direct is None else direct
    limit = _elements_per_launch(backend, lowered)
    for rows in spans(height, limit // width):
        for columns in spans(width, limit):
            backend.launch(spec, "apply_stencil", fill, *rows, *columns, values, *given)
    if out is None:
        return backend.result(values).reshape(*shape)
    return _stored(backend.download(values).reshape(shape), out) if direct is None else out


def trial(backend: Backend, lowered: Lowered, spec: FunctionSpec) -> Callable[[], object]:
    """The function of made-up arrays, for tuning."""
    program, dtype = lowered.program, np.dtype(f"f{spec.itemsize}")
    shape = _TRIAL_WORK // (_TRIAL_COLUMNS * (program.cost + 32)) + 1, _TRIAL_COLUMNS
    x, out = np.random.default_rng(0).random(shape, dtype), np.empty(shape, dtype)
    operands = Operands([x] * program.n_inputs, shape, dtype)
    if isinstance(spec, StencilSpec):
        return lambda: apply_stencil(backend, lowered, operands, spec.boundary, 0.0, out, spec)
    return lambda: map_values(backend, lowered, operands, out, spec)


def _spec(
    backend: Backend, lowered: Lowered, operands: Operands, boundary: str | None = None
) -> FunctionSpec:
    shape = Shape(lowered.program, operands.dtype.itemsize, boundary)
    return backend.best(shape, lambda spec: trial(backend, lowered, spec))


def _stored(result: Any, out: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        out[...] = result
    return out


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
