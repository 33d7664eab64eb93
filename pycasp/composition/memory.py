"""The memory map: which of the host's arrays and models have copies on a device.

A copy is reused only if what it came from cannot have changed, or if a checksum of every byte still
matches. A read-only flag is no proof, since an earlier view can still write. The map refers to its
owners weakly, so a copy is freed when its owner dies, and the oldest go when the device is full.

The file ends with the few operations that components need on arrays that are on a device.
"""

import contextlib
import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from pycasp.backends import device
from pycasp.backends.base import Backend, Buffer, Hardware
from pycasp.backends.device import Device, DeviceArray, DeviceFullError, Transfers
from pycasp.backends.gpu import Call
from pycasp.backends.threads import PIECE_BYTES, memory_threads

_Value = TypeVar("_Value")

_MAX_HASHED_PIECES = 16
_HASHED_AT_ONCE = 1 << 16  # Elements, for an array that is not contiguous.


class _Entry(NamedTuple):
    owner: weakref.ref[Any]
    stamp: Hashable
    value: Any


class _MemoryMap:
    """One device's copies, least recently used first. Each use of its dictionary is atomic."""

    def __init__(self, device: Device | None) -> None:
        self._entries: OrderedDict[tuple[int, Hashable], _Entry] = OrderedDict()
        if device is not None:
            device.evict = self._evict

    def get(
        self, owner: object, key: Hashable, make: Callable[[], _Value], stamp: Hashable = None
    ) -> _Value:
        """What was made for this owner, key and stamp. If there is none, it is made now."""
        entry = self._entries.pop((id(owner), key), None)
        if entry is not None and entry.owner() is owner and entry.stamp == stamp:
            self._entries[id(owner), key] = entry
            return cast("_Value", entry.value)
        del entry  # Its memory may be needed.
        self.put(owner, key, value := make(), stamp)
        return value

    def has(self, owner: object, key: Hashable) -> bool:
        return (id(owner), key) in self._entries

    def put(self, owner: object, key: Hashable, value: object, stamp: Hashable = None) -> None:
        """`value` must not refer to `owner`, or neither would ever be freed."""
        place, entries = (id(owner), key), self._entries
        reference = weakref.ref(owner, lambda _: entries.pop(place, None))
        entries[place] = _Entry(reference, stamp, value)

    def _evict(self) -> bool:
        with contextlib.suppress(KeyError):
            return bool(self._entries.popitem(last=False))
        return False


_map_of = functools.cache(_MemoryMap)


def is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def checksum(array: NDArray[Any]) -> Hashable:
    """128 bits of XXH3 for each piece, and the shape and type that give the bytes their meaning."""
    step = max(PIECE_BYTES // max(array.itemsize, 1), array.size // _MAX_HASHED_PIECES) + 1

    def digest_from(first: int) -> bytes:
        digest = xxhash.xxh3_128()
        for part in _elements(array, first, min(first + step, array.size)):
            digest.update(np.ascontiguousarray(part).view(np.uint8).data)
        return digest.digest()

    with memory_threads(len(firsts := range(0, array.size, step))) as each:
        return b"".join(each(digest_from, firsts)), array.shape, array.dtype


def _elements(array: NDArray[Any], first: int, stop: int) -> Iterable[Any]:
    """The elements at these places in row-major order, as vectors."""
    if array.flags.c_contiguous:
        return [np.asarray(array).reshape(-1)[first:stop]]
    flags: Any = ["external_loop", "buffered", "ranged"]
    parts = np.nditer(array, flags, order="C", buffersize=_HASHED_AT_ONCE)
    parts.iterrange = first, stop  # type: ignore[misc]
    return parts


def copy_of(
    device: Device, array: NDArray[Any], dtype: np.dtype[Any], make: Callable[[], DeviceArray]
) -> DeviceArray:
    """A user's array on the device, as `dtype`. `make` is called unless a current copy is there."""
    for resident in list(_residents.values()):
        if (whole := resident.array) is array:
            return resident.copy(device, dtype, make)
        first = _place_in(whole, array) if dtype == array.dtype else None
        if first is not None and device.might_hold(whole.nbytes):
            upload = functools.partial(device.upload, whole)
            with contextlib.suppress(DeviceFullError):
                return resident.copy(device, dtype, upload).view(first, array.shape)
    copies = _map_of(device)
    if copies.has(array, dtype):
        return copies.get(array, dtype, make, checksum(array))
    with memory_threads(array.nbytes // PIECE_BYTES) as each:  # Nothing waits for the checksum.
        copy, stamp = each(lambda work: work(), [make, lambda: checksum(array)])
    copies.put(array, dtype, copy, stamp)
    return cast("DeviceArray", copy)


def share(backend: Backend, array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> Buffer:
    """`backend.upload` of a row-major copy in `dtype`, unless the device has a current one."""
    if backend.device is None:
        return backend.upload(_packed(array, dtype or array.dtype))
    return Buffer(_shared_on(backend.device, array, dtype or array.dtype))


def shared_if_room(device: Device, array: NDArray[Any], dtype: np.dtype[Any]) -> DeviceArray | None:
    """As `share`, but None unless the copy leaves room for results a few times as large."""
    if device.might_hold(4 * array.size * dtype.itemsize):
        with contextlib.suppress(DeviceFullError):
            return _shared_on(device, array, dtype)
    return None


def _shared_on(device: Device, array: NDArray[Any], dtype: np.dtype[Any]) -> DeviceArray:
    return copy_of(device, array, dtype, lambda: device.upload(_packed(array, dtype)))


def _packed(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C", "ALIGNED"])


def share_constant(backend: Backend, array: NDArray[Any]) -> Buffer:
    """`share`, for an array of floats that is a model's own and never changes."""
    if backend.device is None:
        return backend.upload(array)
    return cached(backend, array, None, lambda: backend.upload(array))


def cached(backend: Backend, owner: object, key: Hashable, make: Callable[[], _Value]) -> _Value:
    """What `make` puts on a back end for an owner that never changes. It is kept while it fits."""
    return _map_of(backend.device).get(owner, (backend, key), make)


def remember_rows(
    backend: Backend, array: NDArray[Any], whole: Buffer, rows: NDArray[np.int64]
) -> None:
    """Note that an array is these rows of a buffer, so that it need never be uploaded."""
    if backend.holds(whole):
        remember(array, take(backend, whole, rows, array.dtype))


def remember(array: NDArray[Any], copy: DeviceArray) -> None:
    """Note that the device already has this array, as when it was computed there."""
    copy.read_only = True
    _map_of(copy.device).put(array, array.dtype, copy, checksum(array))


def fetch(copy: DeviceArray) -> NDArray[Any]:
    """Download a result, in such a way that the next component need not upload it again."""
    remember(array := copy.read(), copy)
    return array


# The Iterator pattern: arrays that stay on the device across a loop, and a count of copies.


class _Resident(NamedTuple):
    array: NDArray[Any]
    checksum: Hashable

    def check(self) -> None:
        if checksum(self.array) != self.checksum:
            raise ValueError(
                "A resident array was changed inside its block, so the results may come from its "
                "old values. Change it outside the block."
            )

    def copy(
        self, device: Device, dtype: np.dtype[Any], make: Callable[[], DeviceArray]
    ) -> DeviceArray:
        def check_and_make() -> DeviceArray:  # Or new values would keep the old checksum.
            self.check()
            return make()

        return _map_of(device).get(self.array, dtype, check_and_make, self.checksum)


_residents: dict[object, _Resident] = {}
"""The arrays that `resident` vouches for now."""


@contextlib.contextmanager
def resident(*arrays: Any) -> Iterator[None]:
    """Inside the block these arrays are read-only, and stay on a device that has room.

    They are checked on entry, on upload and on exit, so that other calls need not check them. If
    one was changed all the same, through an earlier view, that raises ValueError.
    """
    for array in arrays:
        if not (
            is_on_device(array) or (isinstance(array, np.ndarray) and array.dtype.kind in "biuf")
        ):
            raise ValueError(
                f"resident takes arrays of numbers, and was given a {type(array).__name__}. "
                "Convert it with np.asarray, and use the result inside the block."
            )
    held = [_Resident(array, checksum(array)) for array in arrays if isinstance(array, np.ndarray)]
    with contextlib.ExitStack() as stack:
        for each in held:
            if each.array.flags.writeable and _unlock(each.array):
                each.array.flags.writeable = False
                stack.callback(_unlock, each.array)
            _residents[token := object()] = each
            stack.callback(_residents.pop, token)
        yield
        for each in held:
            each.check()


@contextlib.contextmanager
def transfers() -> Iterator[Transfers]:
    """Count the copies to and from devices that any thread makes inside the block."""
    device.counters.append(counter := Transfers())
    try:
        yield counter
    finally:
        device.counters.remove(counter)


def _unlock(array: NDArray[Any]) -> bool:
    """Make it writeable, if NumPy lets us. For a view, its base must be so for that moment."""
    base = array.base
    locked = [base] if isinstance(base, np.ndarray) and not base.flags.writeable else []
    try:
        for each in (*locked, array):
            each.flags.writeable = True
    except ValueError:
        return False
    finally:
        for each in locked:
            each.flags.writeable = False
    return True


def _place_in(whole: NDArray[Any], part: NDArray[Any]) -> int | None:
    """The element at which `part` starts, if it is an unbroken run of the whole."""
    if not (whole.flags.c_contiguous and part.flags.c_contiguous and whole.dtype == part.dtype):
        return None
    first, rest = divmod(part.ctypes.data - whole.ctypes.data, part.itemsize)
    return first if rest == 0 and 0 <= first <= whole.size - part.size else None


# Arrays on a device, those of other libraries included.

_C_TYPES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}


class _Launchers:
    def count_not_finite(self, call: Call, x: DeviceArray, count: DeviceArray) -> None:
        """The count is above 0 if any element is not finite."""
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

    An array that kernels cannot read as it is, for its type or its strides, is downloaded instead.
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
