"""A call's arguments: checked, broadcast, and laid out for a kernel without being expanded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from pycasp import backends
from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import GPU, DeviceArray
from pycasp.composition.arrays import adopt
from pycasp.composition.memory import share
from pycasp.specializers.arguments import real_array
from pycasp.specializers.sources import precision

Array = NDArray[Any] | DeviceArray

_MAX_EXACT = 1 << 53


MAX_INPUTS = 32  # A kernel keeps a tile of each on its stack.


@dataclass(frozen=True)
class Operands:
    arrays: list[Array]
    shape: tuple[int, ...]
    """What they broadcast to."""
    dtype: np.dtype[Any]
    """The precision of the arithmetic. As in NumPy, Python's own numbers have no say in it."""

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> "Operands":
        arrays = [_as_array(name, value) for name, value in given.items()]
        try:
            shape = np.broadcast_shapes(*(array.shape for array in arrays))
        except ValueError:
            shapes = ", ".join(
                f"{name} is {a.shape}" for name, a in zip(given, arrays, strict=True)
            )
            raise ValueError(
                f"The arguments cannot be broadcast together: {shapes}. From the last axis back, "
                "their lengths must be equal or 1."
            ) from None
        pairs = zip(arrays, given.values(), strict=True)
        sizes = (precision(a.dtype).itemsize for a, v in pairs if type(v) not in (bool, int, float))
        return cls(arrays, shape, np.dtype(f"f{max(sizes, default=8)}"))

    def backend(self, name: str | None) -> Backend:
        devices = (array.device for array in self.arrays if isinstance(array, DeviceArray))
        return backends.select_near(next(devices, None), "Custom", name)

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

    def output(
        self, backend: Backend, out: NDArray[Any], order: Sequence[int], shape: tuple[int, ...]
    ) -> Buffer | None:
        """`out` in this shape, if a kernel can write straight to it while it reads the arrays."""
        view = np.asarray(out).transpose(order)
        hosted = (array for array in self.arrays if isinstance(array, np.ndarray))
        is_apart = not any(np.may_share_memory(out, array) for array in hosted)
        is_plain = view.dtype == self.dtype and view.flags.c_contiguous and view.flags.aligned
        return backend.borrow(view.reshape(shape)) if is_apart and is_plain else None

    def place(
        self, backend: Backend, order: Sequence[int], packed: Sequence[int] = ()
    ) -> list[Buffer]:
        """A table of layouts, and then each array as a vector. `operands.h.mako` describes them.

        Elements are counted through the axes in `order`. The `packed` arrays are made row-major.
        """
        buffers, layouts = [], np.zeros((len(self.arrays), 2 + 2 * max(len(order), 1)), np.int64)
        for k, array in enumerate(self.arrays):
            buffer, first, strides = _place(backend, array, self.dtype, k in packed)
            strides = [0] * (len(self.shape) - len(strides)) + strides
            axes = _merge([(self.shape[axis], strides[axis]) for axis in reversed(order)])
            layouts[k, : 2 + len(axes)] = first, len(axes) // 2, *axes
            buffers.append(buffer)
        return [backend.upload(layouts), *buffers]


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
    if isinstance(backend.target, GPU):  # Neighbouring threads must read neighbouring elements.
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
    """Lengths and strides in turn, with each axis that only continues the last made one with it."""
    merged: list[int] = []
    for length, stride in axes:
        if merged and stride == merged[-2] * merged[-1]:
            merged[-2] *= length
        elif length > 1:
            merged += length, stride
    return merged or [1, 0]
