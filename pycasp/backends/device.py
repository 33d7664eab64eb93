"""Memory that is not the host's: a device, its arrays, and the count of what crosses over."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.errors import BackendError

FORKED = (
    "CUDA was started before this process was forked, and cannot be used in it. Start workers "
    'with spawn, as in multiprocessing.get_context("spawn").'
)


class DeviceFullError(BackendError, MemoryError):
    """An allocation failed, with nothing left to evict."""


@dataclass(frozen=True)
class GPU:
    """What a template needs to know about a card."""

    architecture: int
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block may ask for."""


@dataclass(eq=False)
class Transfers:
    """Copies to a device and back from it."""

    uploads: int = 0
    downloads: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0


counters: list[Transfers] = []
"""Those that are counting now."""


class Device(ABC):
    """A card or its simulator. Every method has finished its work when it returns."""

    backend_name: str
    name: str
    target: GPU
    capacity: int
    """Its memory, in bytes."""

    def __init__(self, number: int) -> None:
        self.number, self._process = number, os.getpid()
        self.evict: Callable[[], bool] = lambda: False
        """Gives up something that can be made again, and says whether there was any."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> "DeviceArray":
        self.check_process()
        size = math.prod(shape) * np.dtype(dtype).itemsize
        while (found := self._allocate(size) if size else (0, None)) is None:
            if not self.evict():
                raise DeviceFullError(
                    f"The GPU ({self.name}) has no room for another {size / 1e6:,.1f} MB. Free "
                    "what other programs hold on it, use a smaller model or fewer rows, or choose "
                    "the openmp back end."
                )
        return DeviceArray(self, *found, shape, np.dtype(dtype))

    def upload(self, array: NDArray[Any]) -> "DeviceArray":
        copy = self.empty(array.shape, array.dtype)
        copy.write(array)
        copy.read_only = True
        return copy

    def might_hold(self, size: int) -> bool:
        """Whether so many bytes of data would leave room for a model and its work space."""
        return size <= self.capacity * 3 // 4

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise BackendError(FORKED)

    @abstractmethod
    def _allocate(self, size: int) -> tuple[int, object] | None:
        """An address and what keeps it allocated, or None if there is no room."""

    @abstractmethod
    def copy(self, to: int, source: int, size: int) -> None:
        """Each address may be the host's or the device's."""

    @abstractmethod
    def zero(self, address: int, size: int) -> None: ...

    @abstractmethod
    def stream(self, arrays: Sequence["DeviceArray"]) -> AbstractContextManager[int]:
        """The handle with which a launcher may run kernels on these arrays."""

    @abstractmethod
    def wait_for(self, stream: int) -> None:
        """Wait until another library's stream has done its work."""


@dataclass(eq=False)
class DeviceArray:
    """A row-major array on a device. It is the buffer of a back end that has one."""

    device: Device
    address: int
    owner: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_only: bool = False
    host: NDArray[np.int64] | None = None
    """The indices that it was uploaded from, by which a launcher can plan its grids."""
    is_finite: bool | None = None
    """Once that has been looked at."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        """A view of adjacent rows."""
        start, stop, _ = rows.indices(len(self))
        size = math.prod(self.shape[1:])
        return self.view(start * size, (max(stop - start, 0), *self.shape[1:]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, first: int, shape: tuple[int, ...]) -> "DeviceArray":
        """Of the elements from `first` on."""
        address, finite = self.address + first * self.dtype.itemsize, self.is_finite or None
        same = self.dtype, self.read_only
        return DeviceArray(self.device, address, self.owner, shape, *same, is_finite=finite)

    def reshape(self, *shape: int) -> "DeviceArray":
        return self.view(0, shape)

    def write(self, values: "NDArray[Any] | DeviceArray") -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise TypeError("A copy must have the shape and the type of its place.")
        if isinstance(values, DeviceArray):
            self._copy(self.address, values.address)
        elif self.nbytes:
            values = np.ascontiguousarray(values)
            self._copy(self.address, values.ctypes.data)
            for counter in counters:
                counter.uploads += 1
                counter.bytes_uploaded += self.nbytes

    def read(self) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        self._copy(values.ctypes.data, self.address)
        for counter in counters if self.nbytes else ():
            counter.downloads += 1
            counter.bytes_downloaded += self.nbytes
        return values

    def _copy(self, to: int, source: int) -> None:
        self.device.check_process()
        if self.nbytes:
            self.device.copy(to, source, self.nbytes)
