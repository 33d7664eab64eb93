"""Arrays that may be on a device: taking in other libraries', and a few things to do to them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.backends.base import Backend, Buffer, Hardware
from pycasp.backends.device import DeviceArray
from pycasp.backends.gpu import Call

_C_TYPES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}


class _Launchers:
    def count_not_finite(self, call: Call, x: DeviceArray, count: DeviceArray) -> None:
        """The count is above 0 if any is not."""
        size = math.prod(x.shape)
        threads = min(size, 2 * call.gpu.full_grid * call.gpu.threads)
        call.run_threads(f"check_{_c_type(call, x)}", threads, x, size, count)

    def squared_norms(self, call: Call, x: DeviceArray, norms: DeviceArray) -> None:
        call.run_threads(f"square_{_c_type(call, x)}", len(x) * call.gpu.warp, x, *x.shape, norms)

    def take(self, call: Call, x: DeviceArray, rows: DeviceArray, out: DeviceArray) -> None:
        kernel, width = f"take_{_c_type(call, x)}_as_{_c_type(call, out)}", math.prod(x.shape[1:])
        call.run_threads(kernel, len(out) * width, x, rows, len(out), width, out)


def _c_type(call: Call, array: DeviceArray) -> str:
    if array.dtype == np.float64:
        call.require_float64()
    return _C_TYPES[array.dtype]


@dataclass(frozen=True)
class ArraysSpec:
    """On the host, NumPy itself does these things, so they have no twins."""

    template: str = "arrays"
    twins: object = None
    launchers: ClassVar[object] = _Launchers()

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return {"real": "float"}


def is_on_device(data: object) -> bool:
    return isinstance(data, DeviceArray) or hasattr(data, "__cuda_array_interface__")


def adopt(data: Any) -> Any:
    """An array with the CUDA array interface, such as CuPy's, as a DeviceArray in place.

    One that kernels cannot read as it is, for its type or its strides, is downloaded instead.
    Anything without that interface comes back as it is.
    """
    if (facts := getattr(data, "__cuda_array_interface__", None)) is None:
        return data
    shape, dtype, address = tuple(facts["shape"]), np.dtype(facts["typestr"]), facts["data"][0]
    if facts.get("mask") is not None:
        raise ValueError("The array has masked values. Remove or fill them first.")
    if math.prod(shape) == 0:
        return np.empty(shape, dtype)
    from pycasp.backends.cuda_backend import card_that_holds
    from pycasp.backends.cuda_sim_backend import simulator_that_holds

    device = simulator_that_holds(address) or card_that_holds(address)
    if facts.get("stream") is not None:
        device.wait_for(facts["stream"])

    packed = tuple(math.prod(shape[k + 1 :]) * dtype.itemsize for k in range(len(shape)))
    strides = tuple(facts.get("strides") or packed)
    is_packed = all(a == b or n == 1 for a, b, n in zip(strides, packed, shape, strict=True))
    if is_packed and dtype in _C_TYPES and address % dtype.itemsize == 0:
        return DeviceArray(device, address, data, shape, dtype, read_only=True)
    reaches = [stride * (n - 1) for stride, n in zip(strides, shape, strict=True)]
    back, size = sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + dtype.itemsize
    span = DeviceArray(device, address + back, data, (size,), np.dtype(np.uint8)).read()
    return np.ndarray(shape, dtype, span.data, -back, strides)


def concatenate(backend: Backend, parts: Sequence[Buffer]) -> NDArray[Any] | DeviceArray:
    """One or more results, joined along their first axis. They stay on any device."""
    first, *others = results = [backend.result(part) for part in parts]
    if not others:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(cast("list[NDArray[Any]]", results))
    whole, row = first.device.empty((sum(map(len, results)), *first.shape[1:]), first.dtype), 0
    for part in results:
        whole[row : (row := row + len(part))].write(part)
    return whole


def is_finite(backend: Backend, x: NDArray[Any] | DeviceArray) -> bool:
    if isinstance(x, np.ndarray):
        return bool(np.isfinite(x).all())
    if x.is_finite is None:
        count = backend.zeros((1,), np.int64)
        backend.launch(ArraysSpec(), "count_not_finite", Buffer(x), count)
        x.is_finite = not backend.download(count)[0]
    return x.is_finite


def squared_norms(backend: Backend, x: DeviceArray) -> NDArray[np.float64]:
    norms = backend.empty((len(x),), np.float64)
    backend.launch(ArraysSpec(), "squared_norms", Buffer(x), norms)
    return backend.download(norms)


def take(
    backend: Backend, x: DeviceArray, rows: NDArray[np.int64] | None, dtype: DTypeLike | None = None
) -> DeviceArray:
    """A copy of these rows, or of all, in x's precision or in another."""
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    out = backend.empty((len(x if rows is None else rows), *x.shape[1:]), dtype)
    which = backend.upload(np.empty(0, np.int64) if rows is None else rows)
    backend.launch(ArraysSpec(), "take", Buffer(x), which, out)
    return cast("DeviceArray", out)
