"""Memory that is not the host's: a device, its arrays, and the count of what crosses over."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.errors import BackendError

FORKED = (
    "the GPU was opened before this process was forked, and cannot be used in it. Start workers "
    'with spawn, as in multiprocessing.get_context("spawn").'
)


class DeviceFullError(BackendError, MemoryError):
    """An allocation failed, with nothing left to evict."""


class NoFloat64Error(BackendError):
    """The work needs float64, and the device has none."""


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class GPU:
    """What a specializer needs to know about a card. `Target` explains what the two both have."""

    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block may ask for."""
    warp: int = 32
    """How many threads are quickest when they take the same branches."""
    warps: int = 8
    """How many warps each of our blocks has."""
    has_float64: bool = True
    has_tensor_cores: bool = False
    """Whether a warp can multiply small matrices of TF32 and of float16, as NVIDIA's do."""

    shares_host_memory: ClassVar[bool] = False
    reads_any_strides: ClassVar[bool] = False  # Adjacent threads must read adjacent numbers.
    has_cheap_branches: ClassVar[bool] = False  # The threads of a warp move in step.

    def dispatch(
        self,
        cpu: Callable[..., object],
        gpu: Callable[Concatenate["GPU", Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        return gpu(self, *arguments, **keywords)

    def vector_variables(self, itemsize: int) -> dict[str, object]:
        """A GPU's templates declare no vectors, since each thread is a lane."""
        return {}

    @property
    def threads(self) -> int:
        return self.warp * self.warps

    @property
    def full_grid(self) -> int:
        """Enough blocks to keep it busy."""
        return 4 * self.multiprocessors


@dataclass(eq=False)
class Transfers:
    """Copies to a device and back from it."""

    uploads: int = 0
    downloads: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0


counters: list[Transfers] = []
"""The counters of the `transfers` blocks that are open."""


class Device(ABC):
    """A card or its simulator. It does its work in order, but may return before that is done."""

    backend_name: str
    setting: str
    """The key of the configuration that holds its number."""
    name: str
    target: GPU
    capacity: int
    """Its memory, in bytes."""
    largest_array: float = math.inf
    float64_slowdown: int = 2
    """How many times as fast as float64 its float32 is."""

    def __init__(self, number: int) -> None:
        self.number, self._process = number, os.getpid()
        self.evict: Callable[[], bool] = lambda: False
        """Frees one cached array, and returns whether there was one to free."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> "DeviceArray":
        self.check_process()
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self.largest_array:
            raise DeviceFullError(
                f"The GPU ({self.name}) has no room for an array of {size / 1e6:,.1f} MB, as it "
                f"allows {self.largest_array / 1e6:,.0f} MB at most. Use a smaller model or fewer "
                "rows, or choose the openmp back end."
            )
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
        return size <= min(self.capacity * 3 // 4, self.largest_array)

    def release(self) -> None:
        """Give other programs all the memory that can be spared."""
        self.check_process()
        while self.evict():
            pass

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise BackendError(f"The {self.backend_name} back end cannot go on: {FORKED}")

    @abstractmethod
    def _allocate(self, size: int) -> tuple[int, object] | None:
        """An address and what keeps it allocated, or None if there is no room."""

    @abstractmethod
    def write(self, to: "DeviceArray", values: NDArray[Any]) -> None:
        """Upload values that are row-major and not empty. They may change once this returns."""

    @abstractmethod
    def read(self, source: "DeviceArray", values: NDArray[Any]) -> None:
        """Download into `values`, and wait until they have arrived."""

    @abstractmethod
    def copy(self, to: "DeviceArray", source: "DeviceArray") -> None: ...

    @abstractmethod
    def zero(self, array: "DeviceArray") -> None: ...

    @abstractmethod
    def pace(self) -> None:
        """Wait for the work that was queued before the last call of this.

        A short queue holds little work space, and lets Ctrl-C be seen soon.
        """

    @abstractmethod
    def finish(self) -> None:
        """Wait for all the work."""


@dataclass(eq=False)
class DeviceArray:
    """A row-major array on a device. It is the buffer of a back end that has one."""

    device: Device
    address: int
    """In OpenCL, this counts from the start of the buffer that is its `owner`."""
    owner: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_only: bool = False
    host: NDArray[np.int64] | None = None
    """The indices that it was uploaded from, by which a launcher can plan its grids."""
    is_finite: bool | None = None
    """Whether every value is finite, or None until that has been checked."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        """A view of adjacent rows."""
        start, stop, _ = rows.indices(len(self))
        size = math.prod(self.shape[1:])
        return self.view(start * size, (max(stop - start, 0), *self.shape[1:]))

    @property
    def indices(self) -> NDArray[np.int64]:
        return self.read() if self.host is None else self.host

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, first: int, shape: tuple[int, ...]) -> "DeviceArray":
        """A view of the elements from `first` on."""
        address, finite = self.address + first * self.dtype.itemsize, self.is_finite or None
        same = self.dtype, self.read_only
        return DeviceArray(self.device, address, self.owner, shape, *same, is_finite=finite)

    def reshape(self, *shape: int) -> "DeviceArray":
        return self.view(0, shape)

    def write(self, values: "NDArray[Any] | DeviceArray") -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise TypeError("A copy must have the shape and the type of its place.")
        self.device.check_process()
        if not self.nbytes:
            return
        if isinstance(values, DeviceArray):
            self.device.copy(self, values)
            return
        self.device.write(self, np.ascontiguousarray(values))
        for counter in counters:
            counter.uploads += 1
            counter.bytes_uploaded += self.nbytes

    def read(self) -> NDArray[Any]:
        self.device.check_process()
        values = np.empty(self.shape, self.dtype)
        if self.nbytes:
            self.device.read(self, values)
            for counter in counters:
                counter.downloads += 1
                counter.bytes_downloaded += self.nbytes
        return values
