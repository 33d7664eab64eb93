"""The memory map: which of the host's arrays and models have copies on a device.

A copy is reused only if what it came from cannot have changed, or if a checksum of every byte still
matches. A read-only flag is no proof, since an earlier view can still write. The map refers to its
owners weakly, so a copy is freed when its owner dies, and the oldest go when the device is full.
"""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import Device, DeviceArray, DeviceFullError
from pycasp.backends.threads import PIECE_BYTES, memory_threads
from pycasp.composition.arrays import take

_Value = TypeVar("_Value")

_HASHED_AT_ONCE = 1 << 16  # Elements, where they have to be gathered.


class Resident(NamedTuple):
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
        def check_and_make() -> DeviceArray:  # Or the copy would outlive the block, mislabelled.
            self.check()
            return make()

        return map_of(device).get(self.array, dtype, check_and_make, self.checksum)


residents: dict[object, Resident] = {}
"""The arrays that `resident` vouches for now."""


class _Entry(NamedTuple):
    owner: weakref.ref[Any]
    stamp: Hashable
    value: Any


class MemoryMap:
    """One device's, least recently used first. Each use of its dictionary is one atomic step."""

    def __init__(self, device: Device | None) -> None:
        self._entries: OrderedDict[tuple[int, Hashable], _Entry] = OrderedDict()
        if device is not None:
            device.evict = self._evict

    def get(
        self, owner: object, key: Hashable, make: Callable[[], _Value], stamp: Hashable = None
    ) -> _Value:
        """What was made for this owner and key, unless its stamp was another or it is gone."""
        entry = self._entries.pop((id(owner), key), None)
        if entry is not None and entry.owner() is owner and entry.stamp == stamp:
            self._entries[id(owner), key] = entry
            return cast("_Value", entry.value)
        del entry  # Its memory may be needed.
        self.put(owner, key, value := make(), stamp)
        return value

    def put(self, owner: object, key: Hashable, value: object, stamp: Hashable = None) -> None:
        """`value` must not refer to `owner`, or neither would ever be freed."""
        place, entries = (id(owner), key), self._entries
        entries[place] = _Entry(
            weakref.ref(owner, lambda _: entries.pop(place, None)), stamp, value
        )

    def _evict(self) -> bool:
        with contextlib.suppress(KeyError):
            return bool(self._entries.popitem(last=False))
        return False


map_of = functools.cache(MemoryMap)


def checksum(array: NDArray[Any]) -> Hashable:
    """128 bits of XXH3 for each piece, and the shape and type that give the bytes their meaning."""
    step = PIECE_BYTES // max(array.itemsize, 1) + 1

    def digest_from(first: int) -> bytes:
        digest = xxhash.xxh3_128()
        for part in _elements(array, first, min(first + step, array.size)):
            digest.update(np.ascontiguousarray(part).view(np.uint8).data)
        return digest.digest()

    with memory_threads(len(firsts := range(0, array.size, step))) as each:
        return b"".join(each(digest_from, firsts)), array.shape, array.dtype


def _elements(array: NDArray[Any], first: int, stop: int) -> Iterable[Any]:
    """Those at these places in row-major order, as vectors."""
    if array.flags.c_contiguous:
        return [np.asarray(array).reshape(-1)[first:stop]]
    flags: Any = ["external_loop", "buffered", "ranged"]
    parts = np.nditer(array, flags, order="C", buffersize=_HASHED_AT_ONCE)
    parts.iterrange = first, stop  # type: ignore[misc]
    return parts


def copy_of(
    device: Device, array: NDArray[Any], dtype: np.dtype[Any], make: Callable[[], DeviceArray]
) -> DeviceArray:
    """A user's array on the device, as `dtype`. `make` is called unless a true copy is there."""
    for resident in list(residents.values()):
        if (whole := resident.array) is array:
            return resident.copy(device, dtype, make)
        first = _place_in(whole, array) if dtype == array.dtype else None
        if first is not None and device.might_hold(whole.nbytes):
            upload = functools.partial(device.upload, whole)
            with contextlib.suppress(DeviceFullError):
                return resident.copy(device, dtype, upload).view(first, array.shape)
    return map_of(device).get(array, dtype, make, checksum(array))


def share(backend: Backend, array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> Buffer:
    """`backend.upload` of a row-major copy in `dtype`, unless the device already has a true one."""
    wanted = dtype or array.dtype

    def packed() -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return np.require(array, wanted, ["C", "ALIGNED"])

    if (device := backend.device) is None:
        return backend.upload(packed())
    return Buffer(copy_of(device, array, wanted, lambda: device.upload(packed())))


def share_constant(backend: Backend, array: NDArray[Any]) -> Buffer:
    """The same, for an array of floats that is a model's own and never changes."""
    if backend.device is None:
        return backend.upload(array)
    return cached(backend, array, None, lambda: backend.upload(array))


def cached(backend: Backend, owner: object, key: Hashable, make: Callable[[], _Value]) -> _Value:
    """What `make` puts on a back end for an owner that never changes. It is kept while it fits."""
    return map_of(backend.device).get(owner, (backend, key), make)


def remember_rows(
    backend: Backend, array: NDArray[Any], whole: Buffer, rows: NDArray[np.int64]
) -> None:
    """Note that an array is these rows of a buffer, so that it need never be uploaded."""
    if backend.holds(whole):
        remember(array, take(backend, whole, rows, array.dtype))


def remember(array: NDArray[Any], copy: DeviceArray) -> None:
    """Note that the device already has this array, as when it was computed there."""
    copy.read_only = True
    map_of(copy.device).put(array, array.dtype, copy, checksum(array))


def fetch(copy: DeviceArray) -> NDArray[Any]:
    """Download a result, in such a way that the next component need not upload it again."""
    remember(array := copy.read(), copy)
    return array


def _place_in(whole: NDArray[Any], part: NDArray[Any]) -> int | None:
    """The element at which `part` starts, if it is an unbroken run of the whole."""
    if not (whole.flags.c_contiguous and part.flags.c_contiguous and whole.dtype == part.dtype):
        return None
    first, rest = divmod(part.ctypes.data - whole.ctypes.data, part.itemsize)
    return first if rest == 0 and 0 <= first <= whole.size - part.size else None
