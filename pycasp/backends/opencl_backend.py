"""The GPU templates on any maker's device, through PyOpenCL."""

import collections
import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.device import GPU, Device, DeviceArray
from pycasp.backends.gpu import NUMBERS, DeviceBackend, Grid, Value, import_bindings, signatures
from pycasp.config import Settings
from pycasp.errors import BackendError

_MIN_WARP, _MIN_WARPS, _MAX_WARPS, _MAX_THREADS = 8, 4, 8, 256
_MIN_SHARED_BYTES = 32 << 10  # What OpenCL promises of any device that is not embedded.
_MAX_SHARED_BYTES = 64 << 10  # A CPU offers more, but it would not stay in the nearest cache.
_SHARED_BYTES_FOR_A_THREAD = 192  # With less, a tile of rows has no room beside a block's results.

_WORK_PER_UNIT = 1 << 29  # A launch must end well before a display's watchdog would stop it.

_MAX_FILL_BYTES = 1 << 30  # NVIDIA's driver fails on 2 GiB or more.

_PROBE = "__kernel void probe(__global float *x) { x[get_global_id(0)] = 0; }"

_building = threading.Lock()  # The filters of warnings belong to the whole process.


def _pyopencl() -> Any:
    return import_bindings("PyOpenCL", "OpenCL")


def _usable_devices() -> list[Any]:
    """PyOpenCL's devices, in the order of their numbers: cards, built-in GPUs, and the rest."""
    cl, devices = _pyopencl(), []
    with contextlib.suppress(cl.Error):  # As when there is no driver.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):  # As when a driver finds none of its own.
                devices += platform.get_devices()
    usable = (d for d in devices if d.available and d.compiler_available and d.endian_little)
    return sorted(usable, key=lambda d: (not d.type & cl.device_type.GPU, d.host_unified_memory))


def blocks_for(preferred: int, max_threads: int, shared_bytes: int) -> tuple[int, int] | None:
    """The threads in a warp and the warps in a block, from a device's preferred multiple of threads
    and its limits. Both are powers of 2. It is None if the limits are too tight for our kernels."""
    limit = min(max_threads, _MAX_THREADS, shared_bytes // _SHARED_BYTES_FOR_A_THREAD)
    if limit < _MIN_WARP * _MIN_WARPS or shared_bytes < _MIN_SHARED_BYTES:
        return None
    threads, warp = (1 << n.bit_length() - 1 for n in (limit, max(preferred, _MIN_WARP)))
    warp = min(warp, threads // _MIN_WARPS)
    return warp, min(threads // warp, _MAX_WARPS)


class OpenCLDevice(Device):
    """Raises BackendError, naming what is missing, unless it can run our kernels."""

    backend_name, setting = "opencl", "opencl_device_id"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self._cl = cl = _pyopencl()
        if not (devices := _usable_devices()):
            raise BackendError(
                "OpenCL finds no device. Install your GPU's OpenCL driver: on Debian and Ubuntu, "
                "intel-opencl-icd for Intel's, or mesa-opencl-icd and RUSTICL_ENABLE=radeonsi for "
                "AMD's. `clinfo -l` should then list it."
            )
        self.choices = ", ".join(f"{k}: {each.name.strip()}" for k, each in enumerate(devices))
        if number >= len(devices):
            raise BackendError(
                f"opencl_device_id is {number}, but the devices are {self.choices}. Correct it."
            )
        self.facts = facts = devices[number]
        self.name = facts.name.strip()
        self.capacity, self.largest_array = facts.global_mem_size, facts.max_mem_alloc_size
        with self._explained():
            self.context = cl.Context([facts])
            self._queue = cl.CommandQueue(self.context)
            probe = cl.Kernel(self.built(cl.Program(self.context, _PROBE), ()), "probe")
            wanted = cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE
            self.target = self._target(probe.get_work_group_info(wanted, facts))
        self._used = 0
        self._changes: collections.deque[int] = collections.deque()
        """Pending changes to `_used`. A buffer may die at any moment, so it takes no lock."""
        self._lock = threading.Lock()
        self._paced: Any = None

    def _target(self, preferred: int) -> GPU:
        facts = self.facts
        max_threads = min(facts.max_work_group_size, facts.max_work_item_sizes[0])
        if (blocks := blocks_for(preferred, max_threads, facts.local_mem_size)) is None:
            raise BackendError(
                f"{self.name} allows work-groups of {max_threads} and {facts.local_mem_size >> 10} "
                f"KB of local memory, but the kernels need {_MIN_WARP * _MIN_WARPS} and "
                f"{_MIN_SHARED_BYTES >> 10} KB. Set opencl_device_id to another ({self.choices}), "
                "or choose the openmp back end."
            )
        shared_bytes = min(facts.local_mem_size, _MAX_SHARED_BYTES)
        has_float64 = "cl_khr_fp64" in facts.extensions.split()
        return GPU(facts.max_compute_units, shared_bytes, *blocks, has_float64)

    @property
    def used(self) -> int:
        with self._lock:
            while self._changes:
                self._used += self._changes.popleft()
            return self._used

    def _allocate(self, size: int) -> tuple[int, object] | None:
        """A driver may take the memory only when it is first used, so we count it ourselves."""
        cl = self._cl
        if self.used + size > self.capacity:
            return None
        with self._explained():
            try:
                memory = _Memory(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size))
                cl.enqueue_migrate_mem_objects(
                    self._queue, [memory.buffer], cl.mem_migration_flags.CONTENT_UNDEFINED
                )
            except cl.MemoryError:
                return None
        self._changes.append(size)
        weakref.finalize(memory, self._changes.append, -size)
        return 0, memory

    def write(self, to: DeviceArray, values: NDArray[Any]) -> None:
        with self._explained():
            self._cl.enqueue_copy(self._queue, _buffer(to), values, dst_offset=to.address)

    def read(self, source: DeviceArray, values: NDArray[Any]) -> None:
        with self._explained():
            self._cl.enqueue_copy(self._queue, values, _buffer(source), src_offset=source.address)

    def copy(self, to: DeviceArray, source: DeviceArray) -> None:
        place = {"byte_count": to.nbytes, "src_offset": source.address, "dst_offset": to.address}
        with self._explained():
            self._cl.enqueue_copy(self._queue, _buffer(to), _buffer(source), **place)

    def zero(self, array: DeviceArray) -> None:
        pattern = np.zeros(1, array.dtype)
        with self._explained():
            for first in range(0, array.nbytes, _MAX_FILL_BYTES):
                place = array.address + first, min(array.nbytes - first, _MAX_FILL_BYTES)
                self._cl.enqueue_fill_buffer(self._queue, _buffer(array), pattern, *place)

    def pace(self) -> None:
        with self._explained():
            earlier, self._paced = self._paced, self._cl.enqueue_marker(self._queue)
            self._queue.flush()
            if earlier is not None:
                earlier.wait()

    def finish(self) -> None:
        with self._explained():
            self._queue.finish()

    def start(self, program: "Program", name: str, grid: Grid, values: Sequence[Value]) -> str:
        """Queue one of the entries of `opencl_entries.mako`. Returns any error."""
        arguments: list[object] = []
        with np.errstate(over="ignore"):  # As C makes a float of a double.
            for field, value in zip(signatures(program.source)[name].fields, values, strict=True):
                if isinstance(value, DeviceArray):
                    arguments += _buffer(value), np.int64(value.address)
                elif value is None:
                    arguments += None, np.int64(0)
                else:
                    arguments.append(NUMBERS[str(field.c_type)](value))
        threads = self.target.threads
        try:
            with self._lock:  # A kernel holds its arguments until it is queued.
                kernel = program.kernel(name)
                kernel(self._queue, (grid[0] * threads, *grid[1:]), (threads, 1, 1), *arguments)
        except self._cl.Error as error:
            return str(error)
        return ""

    def built(self, program: Any, flags: Sequence[str]) -> Any:
        """PyOpenCL would warn of anything that a compiler says, and some talk when all is well."""
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore", self._cl.CompilerWarning)
            return program.build(list(flags), cache_dir=False)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise BackendError(
                f"OpenCL failed on {self.name}: {error}. If it goes on failing, update the driver "
                "or choose the openmp back end."
            ) from error


opencl_device = functools.cache(OpenCLDevice)


class _Memory:
    """A buffer, in something that can be referred to weakly."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer


def _buffer(array: DeviceArray) -> Any:
    assert isinstance(array.owner, _Memory)
    return array.owner.buffer


class Program:
    def __init__(self, program: Any, source: str) -> None:
        self.source = source
        self.kernel = functools.cache(lambda name: _pyopencl().Kernel(program, f"{name}_entry"))


class Driver:
    """A device's own compiler, as a `Toolchain`.

    A driver with a cache of its own is given the source each time, and its binary is left empty.
    Asked for a binary, such a driver would compile every kernel, and not just those that run.
    """

    source_name = "kernel.cl"
    products: ClassVar[tuple[str, ...]] = ("kernel.bin",)

    def __init__(self, device: OpenCLDevice) -> None:
        from pyopencl.characterize import has_src_build_cache

        self._cl, self._device, facts = _pyopencl(), device, device.facts
        self._has_cache = has_src_build_cache(facts)
        self.identity = repr((str(self), facts.platform.version, facts.name, facts.version))
        self._fresh: dict[Path, Any] = {}

    def __str__(self) -> str:
        return f"{self._device.facts.platform.name} {self._device.facts.driver_version}"

    def build(self, folder: Path, source: str, flags: Sequence[str]) -> tuple[bool, str]:
        cl, device, log = self._cl, self._device, f"{self}: {' '.join(flags)}\n"
        try:
            program = self._fresh[folder] = device.built(cl.Program(device.context, source), flags)
            binary = b"" if self._has_cache else program.get_info(cl.program_info.BINARIES)[0]
        except cl.Error as error:
            return False, f"{log}{error}\n"
        (folder / self.products[0]).write_bytes(binary)
        return True, log + program.get_build_info(device.facts, cl.program_build_info.LOG)

    def load(self, folder: Path, source: str, flags: Sequence[str]) -> Program:
        if (fresh := self._fresh.pop(folder, None)) is not None:
            return Program(fresh, source)
        binary, device = (folder / self.products[0]).read_bytes(), self._device
        given = ([device.facts], [binary]) if binary else (source,)
        try:
            return Program(device.built(self._cl.Program(device.context, *given), flags), source)
        except self._cl.Error as error:
            raise OSError(str(error)) from error


class OpenCLBackend(DeviceBackend[Program]):
    """Raises BackendError when it is made, naming what is missing."""

    name = dialect = "opencl"
    device: OpenCLDevice

    def __init__(self, settings: Settings, device: OpenCLDevice | None = None) -> None:
        device = device or opencl_device(settings.opencl_device_id)
        device.check_process()
        self.work_per_launch = _WORK_PER_UNIT * device.target.multiprocessors
        flags = ["-cl-std=CL1.2", "-w"]
        exact = _pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        if device.facts.single_fp_config & exact:
            flags.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if not device.target.has_float64:
            flags.append("-cl-single-precision-constant")
        super().__init__(settings, device, Driver(device), flags)

    def describe(self) -> dict[str, str]:
        float64 = "yes" if self.target.has_float64 else "no, so no SVM and only float32 data"
        return {"devices": self.device.choices, **super().describe(), "float64": float64}

    def _start(self, kernels: Program, name: str, grid: Grid, values: Sequence[Value]) -> str:
        return self.device.start(kernels, name, grid, values)


BACKEND = OpenCLBackend
