"""The GPU templates on an NVIDIA card. CuPy holds its memory, and nvcc compiles.

All our work goes on the card's default stream, which keeps it in order whichever thread asks.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pycasp.backends.device import FORKED, GPU, Device, DeviceArray
from pycasp.backends.gpu import DeviceBackend, Grid, Plan, Value, import_bindings
from pycasp.backends.threads import PIECE_BYTES, memory_threads
from pycasp.config import Settings
from pycasp.errors import BackendError, CompilerError, how_to_install
from pycasp.jit.compiler import Compiler, Library

# CUDA's error codes.
_NO_MEMORY, _NOT_INITIALISED, _OLD_DRIVER, _NO_DEVICE = 2, 3, 35, 100

_DEFAULT_STREAM = 0

_FIRST_WITH_TF32 = 80  # The architecture.

_FLOAT64_RATIO = 87  # cudaDevAttrSingleToDoublePrecisionPerfRatio

# Copies go through pinned memory in batches: the host fills one while the card takes another.
_BATCH_BYTES, _MAX_PINNED_BYTES = 8 * PIECE_BYTES, 24 * PIECE_BYTES


class Card(Device):
    """Raises BackendError, naming what is missing, unless CuPy can reach the card."""

    backend_name, setting = "cuda", "cuda_device_id"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self._cuda = cuda = _cupy().cuda
        with _explained(cuda.runtime):
            count = cuda.runtime.getDeviceCount()
            if number >= count:
                raise BackendError(
                    f"cuda_device_id is {number}, but CUDA sees {count} GPUs here, numbered from "
                    "0. Correct it, or CUDA_VISIBLE_DEVICES."
                )
            facts = cuda.runtime.getDeviceProperties(number)
            self.float64_slowdown = cuda.runtime.deviceGetAttribute(_FLOAT64_RATIO, number)
        self.name, self.capacity = facts["name"].decode(), facts["totalGlobalMem"]
        self.architecture = 10 * facts["major"] + facts["minor"]
        sizes = facts["multiProcessorCount"], facts["sharedMemPerBlockOptin"]
        self.target = GPU(*sizes, has_tensor_cores=self.architecture >= _FIRST_WITH_TF32)
        self._lock = threading.Lock()
        self._paced: Any = None
        self._batches: collections.deque[tuple[Any, Any]] = collections.deque()
        """Pinned memory that the card may still be reading, each with the event that ends that."""

    @contextlib.contextmanager
    def current(self) -> Iterator[Any]:
        """CUDA's run-time, on this card. The thread's own card is put back, if it had one.

        CuPy's `with Device(n)` would go back to card 0 in any case, and so take memory there.
        """
        runtime = self._cuda.runtime
        try:  # It is entered several times for each launch, so it nests no other generator.
            before = runtime.getDevice() if self._cuda.driver.ctxGetCurrent() else self.number
            runtime.setDevice(self.number)
            try:
                yield runtime
            finally:
                if before != self.number:
                    runtime.setDevice(before)
        except runtime.CUDARuntimeError:
            with _explained(runtime):
                raise

    def _allocate(self, size: int) -> tuple[int, object] | None:
        with self.current() as runtime, self._cuda.Stream.null:
            try:
                # Its pool gives back what it holds before it fails.
                memory = self._cuda.alloc(size)
            except MemoryError:
                return None
            except runtime.CUDARuntimeError as error:  # As without a pool.
                if error.status == _NO_MEMORY:
                    return None
                raise
        return memory.ptr, memory

    def write(self, to: DeviceArray, values: NDArray[Any]) -> None:
        total = values.nbytes
        with self.current() as runtime, self._lock, memory_threads(total // PIECE_BYTES) as each:
            for first in range(0, total, _BATCH_BYTES):
                size = min(_BATCH_BYTES, total - first)
                self._free_batches(_MAX_PINNED_BYTES - size)
                pinned = self._cuda.alloc_pinned_memory(size)
                _move(each, pinned.ptr, values.ctypes.data + first, size)
                self._copy(runtime, to.address + first, pinned.ptr, size)
                self._batches.append((self._event(), pinned))

    def read(self, source: DeviceArray, values: NDArray[Any]) -> None:
        total = values.nbytes
        with self.current() as runtime, memory_threads(total // PIECE_BYTES) as each:
            pinned = self._cuda.alloc_pinned_memory(min(_BATCH_BYTES, total))
            for first in range(0, total, _BATCH_BYTES):
                size = min(_BATCH_BYTES, total - first)
                self._copy(runtime, pinned.ptr, source.address + first, size)
                runtime.streamSynchronize(_DEFAULT_STREAM)
                _move(each, values.ctypes.data + first, pinned.ptr, size)

    def copy(self, to: DeviceArray, source: DeviceArray) -> None:
        with self.current() as runtime:
            self._copy(runtime, to.address, source.address, to.nbytes)

    def zero(self, array: DeviceArray) -> None:
        with self.current() as runtime:
            runtime.memsetAsync(array.address, 0, array.nbytes, _DEFAULT_STREAM)

    def pace(self) -> None:
        with self.current():
            earlier, self._paced = self._paced, self._event()
            if earlier is not None:
                earlier.synchronize()

    def finish(self) -> None:
        self.wait_for(_DEFAULT_STREAM)

    def release(self) -> None:
        super().release()
        with self.current():
            _cupy().get_default_memory_pool().free_all_blocks()

    def wait_for(self, stream: int) -> None:
        """Wait for a stream, which may belong to another library."""
        with self.current() as runtime:
            runtime.streamSynchronize(stream)

    @staticmethod
    def _copy(runtime: Any, to: int, source: int, size: int) -> None:
        runtime.memcpyAsync(to, source, size, runtime.memcpyDefault, _DEFAULT_STREAM)

    def _event(self) -> Any:
        event = self._cuda.Event(disable_timing=True)
        event.record(self._cuda.Stream.null)
        return event

    def _free_batches(self, max_bytes: int) -> None:
        """Free the batches that the card has read, and wait for more while over `max_bytes`."""
        batches = self._batches
        while batches and (batches[0][0].done or sum(p.size() for _, p in batches) > max_bytes):
            batches[0][0].synchronize()
            batches.popleft()


card = functools.cache(Card)


def card_that_holds(address: int) -> Card:
    cuda = _cupy().cuda
    with _explained(cuda.runtime):
        number = cuda.runtime.pointerGetAttributes(address).device
    if number < 0:
        raise ValueError("The array claims to be on a GPU, but CUDA does not know its address.")
    return card(number)


def _move(each: Callable[..., Iterator[Any]], to: int, source: int, size: int) -> None:
    def piece(first: int) -> None:
        ctypes.memmove(to + first, source + first, min(PIECE_BYTES, size - first))

    list(each(piece, range(0, size, PIECE_BYTES)))


def _cupy() -> Any:
    return import_bindings("CuPy", "CUDA")


@contextlib.contextmanager
def _explained(runtime: Any) -> Iterator[None]:
    try:
        yield
    except runtime.CUDARuntimeError as error:
        message = f"CUDA failed: {error}. If it goes on failing, restart the program."
        if error.status == _NO_DEVICE:
            message = "CUDA finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        elif error.status == _NOT_INITIALISED:
            message = f"CUDA cannot start ({error}). Most likely, {FORKED}"
        elif error.status == _OLD_DRIVER and (version := runtime.driverGetVersion()):
            message = (
                f"NVIDIA's driver is for CUDA {version // 1000}, and too old for this CuPy. Update "
                f"it, or install cupy-cuda{version // 1000}x and an nvcc of that version."
            )
        elif error.status == _OLD_DRIVER:
            message = (
                "The CUDA back end needs NVIDIA's driver, which was not found. Install it, or in "
                "a container pass the GPU in."
            )
        raise BackendError(message) from error


class CUDADialect(DeviceBackend[Library]):
    """A back end that queues kernels through the functions of `cuda_entries.mako`."""

    dialect = "cuda"

    def _start(self, kernels: Library, name: str, grid: Grid, values: Sequence[Value]) -> str:
        return self._call(kernels, name, [*grid, *values])

    def _start_stages(self, kernels: Library, plan: Plan, values: Sequence[Value]) -> str:
        """In one call, since after each Python may wait milliseconds for its other threads."""
        return self._call(kernels, "stages", [plan.ctypes.data, len(plan), *values])

    @abstractmethod
    def _call(self, kernels: Library, name: str, values: Sequence[Value]) -> str: ...


class CUDABackend(CUDADialect):
    """Raises BackendError when it is made, naming what is missing."""

    name = "cuda"
    work_per_launch = 1 << 38

    def __init__(self, settings: Settings) -> None:
        device, nvcc = card(settings.cuda_device_id), find_nvcc()
        super().__init__(settings, device, nvcc, _nvcc_flags(nvcc, device.architecture))
        self._card = device

    def _call(self, kernels: Library, name: str, values: Sequence[Value]) -> str:
        with self._card.current():
            return call_entry(kernels, name, self.device.number, _DEFAULT_STREAM, values)


def call_entry(
    library: Library, name: str, device: int, stream: int, values: Sequence[Value]
) -> str:
    words = [v.address if isinstance(v, DeviceArray) else 0 if v is None else v for v in values]
    return str(library.call(f"launch_{name}", device, stream, *words))


def find_nvcc() -> Compiler:
    """The nvcc that CUDACXX names, or else that of NVIDIA's wheels, CUDA_HOME or PATH."""
    if named := os.environ.get("CUDACXX", "").strip():
        places, fix = [named], f"CUDACXX is {named!r}: correct it, or unset it."
    else:
        wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
        homes = [*(f"{folder}/cu13" for folder in wheels), os.environ.get("CUDA_HOME")]
        in_homes = [f"{home}/bin/nvcc" for home in homes if home]
        places = [*in_homes, "nvcc", "/usr/local/cuda/bin/nvcc"]
        fix = f"Set CUDACXX to its path, or install it. {how_to_install('cuda')}"
    for path in filter(None, map(shutil.which, places)):
        return Compiler.of([path], "kernel.cu")
    raise CompilerError(f"The CUDA back end needs nvcc, which was not found. {fix}")


def _nvcc_flags(nvcc: Compiler, architecture: int) -> tuple[str, ...]:
    """The run-time library is linked in. In NVIDIA's wheels, nvcc must be told where it is."""
    libraries = Path(nvcc.command[0]).resolve().parent.parent / "lib"
    code = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    # Without these, nvcc 13.0 fails on the headers of glibc 2.42 and later.
    glibc = "-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"
    return "-std=c++17", "-O2", *glibc, code, "-shared", "-Xcompiler=-fPIC", f"-L{libraries}"


BACKEND = CUDABackend
