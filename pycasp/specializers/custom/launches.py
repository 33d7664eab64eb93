"""Running a program over arrays: for each element, reduced along axes, or as a stencil.

A call's arguments are checked, and are then broadcast by strides, without being expanded.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from pycasp import backends
from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import adopt, share
from pycasp.specializers.arguments import real_array
from pycasp.specializers.custom.program import Lowered
from pycasp.specializers.custom.spec import FunctionSpec, Shape, StencilSpec
from pycasp.specializers.custom.twins import KINDS, UFUNCS, Plan, spans
from pycasp.specializers.rows import precision

Array = NDArray[Any] | DeviceArray
Axes = int | tuple[int, ...] | None

_MAX_EXACT = 1 << 53
_TRIAL_COLUMNS, _TRIAL_WORK = 4096, 1 << 27


class Operands(NamedTuple):
    """The arguments of one call."""

    arrays: list[Array]
    shape: tuple[int, ...]
    """What they broadcast to."""
    dtype: np.dtype[Any]
    """The precision of the arithmetic. As in NumPy, Python's own numbers do not affect it."""

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> "Operands":
        arrays = [_as_array(name, value) for name, value in given.items()]
        try:
            shape = np.broadcast_shapes(*(array.shape for array in arrays))
        except ValueError:
            named = zip(given, arrays, strict=True)
            shapes = ", ".join(f"{name} is {array.shape}" for name, array in named)
            raise ValueError(
                f"The arguments cannot be broadcast together: {shapes}. From the last axis back, "
                "their lengths must be equal or 1."
            ) from None
        pairs = zip(arrays, given.values(), strict=True)
        sizes = (precision(a.dtype).itemsize for a, v in pairs if type(v) not in (bool, int, float))
        return cls(arrays, shape, np.dtype(f"f{max(sizes, default=8)}"))

    def launch(self, lowered: Lowered, backend: str | None) -> "Launch":
        devices = (array.device for array in self.arrays if isinstance(array, DeviceArray))
        return Launch(backends.select_near(next(devices, None), "Custom", backend), lowered, self)

    def memory_order(self) -> list[int]:
        """The axes, from the slowest to the fastest, as the largest array lies in memory."""
        largest, axes = max(self.arrays, key=lambda a: math.prod(a.shape)), range(len(self.shape))
        if isinstance(largest, DeviceArray) or largest.shape != self.shape or 0 in largest.strides:
            return list(axes)
        return sorted(axes, key=lambda axis: -abs(largest.strides[axis]))

    def check_output(self, out: object) -> None:
        if not (isinstance(out, np.ndarray) and out.dtype.kind == "f" and out.flags.writeable):
            kind = f"an array of {out.dtype}" if isinstance(out, np.ndarray) else type(out).__name__
            kind = "one that is read-only" if kind.startswith("an array of float") else kind
            raise ValueError(
                f"out must be a NumPy array of floats that can be written, not {kind}."
            )
        if out.shape != self.shape:
            raise ValueError(f"out must have the result's shape, {self.shape}, not {out.shape}.")


class Launch(NamedTuple):
    """A program with its operands, and the back end that runs it. Only tuning gives a `spec`."""

    backend: Backend
    lowered: Lowered
    operands: Operands
    spec: FunctionSpec | None = None

    def map_values(self, out: NDArray[Any] | None = None) -> Any:
        """Returns `out`, a scalar, or a new array in the memory order of the largest argument."""
        backend, shape, dtype = self.backend, self.operands.shape, self.operands.dtype
        if out is not None:
            self.operands.check_output(out)
        if not (size := math.prod(shape)):
            return np.empty(shape, dtype) if out is None else out
        is_strided = backend.target.reads_any_strides
        order = self.operands.memory_order() if is_strided else range(len(shape))
        spec, direct = self._spec(), self._output(out, order, (size,))
        values = backend.empty((size,), dtype) if direct is None else direct
        given = self._arguments(order)
        for span in spans(size, self._max_elements()):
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

    def reduce_values(self, kind: str, axis: Axes, keepdims: bool) -> Any:
        """Sums are float64, and the others have the operands' precision."""
        backend, shape, order = self.backend, self.operands.shape, self.operands.memory_order()
        reduced = _axes(axis, len(shape))
        kept = [axis for axis in order if axis not in reduced]
        n_outer = max((order.index(axis) + 1 - len(reduced) for axis in reduced), default=0)
        parts = kept[:n_outer], [axis for axis in order if axis in reduced], kept[n_outer:]
        outer, length, inner = (math.prod(shape[axis] for axis in part) for part in parts)
        if not length and kind != "sum":
            raise ValueError(f"There is no {kind} of no values, and the shape is {shape}.")

        if outer * length * inner:
            spec = self._spec()
            plan = Plan.of(outer, length, inner, spec.tile)
            out = backend.empty((plan.n_slices, outer * inner), np.float64)
            task = KINDS.index(kind), backend.upload(np.array(plan, np.int64))
            given = self._arguments([axis for part in parts for axis in part])
            step = self._max_elements() // (plan.group * plan.rows * plan.columns)
            for span in spans(plan.n_pieces, max(step, backend.threads)):
                backend.launch(spec, "reduce_values", *task, *span, out, *given)
            slices = backend.download(out)
            with np.errstate(all="ignore"):
                totals = slices[0] if len(slices) == 1 else UFUNCS[kind].reduce(slices)
        else:
            totals = np.zeros(outer * inner)
        result = totals.reshape([shape[axis] for axis in kept]).transpose(np.argsort(kept))
        result = np.expand_dims(result, reduced) if keepdims else result
        return result.astype(np.float64 if kind == "sum" else self.operands.dtype, copy=False)[()]

    def apply_stencil(self, boundary: str, fill: float, out: NDArray[Any] | None) -> Array:
        """The operands have one or two axes, and those that are indexed have the full shape."""
        backend, shape, dtype = self.backend, self.operands.shape, self.operands.dtype
        if out is not None:
            self.operands.check_output(out)
        if not math.prod(shape):
            return np.empty(shape, dtype) if out is None else out
        height, width = (1, *shape)[-2:]
        spec, order, limit = self._spec(boundary), range(len(shape)), self._max_elements()
        given, direct = self._arguments(order), self._output(out, order, (height, width))
        values = backend.empty((height, width), dtype) if direct is None else direct
        for rows in spans(height, limit // width):
            for columns in spans(width, limit):
                backend.launch(spec, "apply_stencil", fill, *rows, *columns, values, *given)
        if out is None:
            return backend.result(values).reshape(*shape)
        return _stored(backend.download(values).reshape(shape), out) if direct is None else out

    def _spec(self, boundary: str | None = None) -> FunctionSpec:
        shape = Shape(self.lowered.program, self.operands.dtype.itemsize, boundary)
        return self.spec or self.backend.best(shape, partial(trial, self.backend, self.lowered))

    def _max_elements(self) -> int:
        """Python sees Ctrl-C between launches. Memory costs an element some tens of operations."""
        return self.backend.work_per_launch // (self.lowered.program.cost + 32)

    def _output(self, out: Any, order: Sequence[int], shape: tuple[int, ...]) -> Buffer | None:
        """`out` in this shape, if a kernel can write straight to it while it reads the arrays."""
        if out is None:
            return None
        view, dtype = np.asarray(out).transpose(order), self.operands.dtype
        hosted = (array for array in self.operands.arrays if isinstance(array, np.ndarray))
        is_apart = not any(np.may_share_memory(out, array) for array in hosted)
        is_plain = view.dtype == dtype and view.flags.c_contiguous and view.flags.aligned
        return self.backend.borrow(view.reshape(shape)) if is_apart and is_plain else None

    def _arguments(self, order: Sequence[int]) -> list[Buffer]:
        """The captured numbers, a table of layouts and the arrays, as `operands.h.mako` describes.

        Elements are counted through the axes in `order`. Arrays that a stencil taps are row-major.
        """
        (arrays, shape, dtype), (program, captured) = self.operands, self.lowered
        buffers, layouts = [], np.zeros((len(arrays), 2 + 2 * max(len(order), 1)), np.int64)
        for k, array in enumerate(arrays):
            buffer, first, strides = _place(self.backend, array, dtype, k in program.tapped_inputs)
            strides = [0] * (len(shape) - len(strides)) + strides
            axes = _merge([(shape[axis], strides[axis]) for axis in reversed(order)])
            layouts[k, : 2 + len(axes)] = first, len(axes) // 2, *axes
            buffers.append(buffer)
        with np.errstate(over="ignore"):
            return [*map(self.backend.upload, (np.array(captured, dtype), layouts)), *buffers]


def trial(backend: Backend, lowered: Lowered, spec: FunctionSpec) -> Callable[[], object]:
    """What tuning times: a call on random arrays."""
    program, dtype = lowered.program, np.dtype(f"f{spec.itemsize}")
    shape = _TRIAL_WORK // (_TRIAL_COLUMNS * (program.cost + 32)) + 1, _TRIAL_COLUMNS
    x, out = np.random.default_rng(0).random(shape, dtype), np.empty(shape, dtype)
    launch = Launch(backend, lowered, Operands([x] * program.n_inputs, shape, dtype), spec)
    if isinstance(spec, StencilSpec):
        return lambda: launch.apply_stencil(spec.boundary, 0.0, out)
    return lambda: launch.map_values(out)


def _stored(result: Any, out: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        out[...] = result
    return out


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


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value := adopt(value), DeviceArray):
        return value
    if value is None:
        raise ValueError(f"{name} must be a number or an array of numbers, not None.")
    array = real_array(name, value)
    is_wide = array.dtype.kind in "iu" and array.itemsize == 8 and array.size
    if is_wide and max(int(array.max()), -int(array.min())) > _MAX_EXACT:
        raise ValueError(
            f"{name} has whole numbers beyond 2**53, which float64 cannot hold exactly. Subtract "
            "an origin from them, or convert them to floats yourself if rounding does no harm."
        )
    return array


def _place(
    backend: Backend, array: Array, dtype: np.dtype[Any], packed: bool
) -> tuple[Buffer, int, list[int]]:
    """A vector that holds the array, where its first element is, and its strides in elements."""
    if backend.holds(array) and array.dtype == dtype:
        return Buffer(array.reshape(math.prod(array.shape))), 0, _row_major(array.shape)
    array = array.read() if isinstance(array, DeviceArray) else array
    if 0 in array.strides and not packed:  # It has been broadcast already.
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    if not backend.target.reads_any_strides:
        return _place(backend, cast("DeviceArray", share(backend, array, dtype)), dtype, packed)

    is_usable = array.dtype == dtype and array.flags.aligned and not packed
    if not is_usable or array.flags.c_contiguous or any(s % dtype.itemsize for s in array.strides):
        with np.errstate(over="ignore"):
            vector = np.require(array, dtype, ["C", "ALIGNED"]).reshape(-1)
        return backend.upload(vector), 0, _row_major(array.shape)
    strides = [
        (n > 1) * s // dtype.itemsize for n, s in zip(array.shape, array.strides, strict=True)
    ]
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
    forwards = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
    span = as_strided(forwards, (sum(map(abs, reaches)) + 1,), (dtype.itemsize,), writeable=False)
    return backend.upload(span), -sum(min(reach, 0) for reach in reaches), strides


def _row_major(shape: tuple[int, ...]) -> list[int]:
    return [(n > 1) * math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)]


def _merge(axes: list[tuple[int, int]]) -> list[int]:
    """Lengths and strides in turn. An axis that only continues the one before is merged with it."""
    merged: list[int] = []
    for length, stride in axes:
        if merged and stride == merged[-2] * merged[-1]:
            merged[-2] *= length
        elif length > 1:
            merged += length, stride
    return merged or [1, 0]
