"""The CUDA source on a simulated GPU, whose memory is the host's but is never a user's array.

`templates/simulator` runs its kernels.
"""

import ctypes
import functools
import shutil
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Spec
from pycasp.backends.cuda_backend import CUDADialect, call_entry
from pycasp.backends.device import GPU, Device, DeviceArray
from pycasp.backends.gpu import Value
from pycasp.config import Settings
from pycasp.errors import CompilerError
from pycasp.jit.compiler import Compiler, Library
from pycasp.jit.render import Source

_ALIGNMENT = 256  # As cudaMalloc's.
_NAN_BYTE = 0xFF  # And -1 in an integer.

_one_at_a_time = threading.Lock()  # A library's fibres are shared by every caller.
_allocations: dict[int, tuple[int, int]] = {}
"""The size and the device's number, by address."""


# The sanitizers only add the calls that report each access. The simulator answers them itself.
_SIMULATOR_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O2", "-march=native", "-fPIC", "-shared", "-fno-exceptions"),
    *("-fvisibility=hidden", "-fno-strict-aliasing", "-fno-tree-loop-distribute-patterns"),
    *("-fsanitize=thread,bounds-strict,alignment", "--param=tsan-instrument-func-entry-exit=0"),
    *("-nodefaultlibs", "-Wl,--no-as-needed,-z,defs,-Bsymbolic", "-lm", "-lc", "-lgcc"),
)


class Simulator(Device):
    backend_name, setting, name = "cuda-sim", "cuda_device_id", "simulated"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        # The tightest limits of any card that we build for, and few blocks, which run in turn.
        self.target, self.capacity = GPU(1, 64 << 10, has_tensor_cores=True), 1 << 31

    @property
    def used(self) -> int:
        return sum(size for size, number in list(_allocations.values()) if number == self.number)

    def _allocate(self, size: int) -> tuple[int, object] | None:
        if self.used + size > self.capacity:
            return None
        memory = np.full(size + _ALIGNMENT, _NAN_BYTE, np.uint8)
        address = memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
        _allocations[address] = size, self.number
        weakref.finalize(memory, _allocations.pop, address)
        return address, memory

    def write(self, to: DeviceArray, values: NDArray[Any]) -> None:
        ctypes.memmove(to.address, values.ctypes.data, to.nbytes)

    def read(self, source: DeviceArray, values: NDArray[Any]) -> None:
        ctypes.memmove(values.ctypes.data, source.address, source.nbytes)

    def copy(self, to: DeviceArray, source: DeviceArray) -> None:
        ctypes.memmove(to.address, source.address, to.nbytes)

    def zero(self, array: DeviceArray) -> None:
        ctypes.memset(array.address, 0, array.nbytes)

    # Nothing here runs in the background.

    def pace(self) -> None:
        pass

    def finish(self) -> None:
        pass

    def wait_for(self, stream: int) -> None:
        pass


simulator = functools.cache(Simulator)


def simulator_that_holds(address: int) -> Simulator | None:
    for first, (size, number) in list(_allocations.items()):
        if first <= address < first + size:
            return simulator(number)
    return None


class SimulatedBackend(CUDADialect):
    name = "cuda-sim"
    work_per_launch = 1 << 28
    steps_per_second = 10_000

    def __init__(self, settings: Settings) -> None:
        if (path := shutil.which("g++")) is None:
            raise CompilerError("The cuda-sim back end needs g++, which was not found. Install it.")
        compiler = Compiler.of([path], "kernel.cu")
        super().__init__(settings, simulator(settings.cuda_device_id), compiler, _SIMULATOR_FLAGS)
        self._backwards = False

    def source(self, spec: Spec) -> Source:
        variables, kernels = {"gpu": self.target}, super().source(spec)
        header = Source.of_template("simulator/simulator.h.mako", variables, self._template_path)
        return Source(header.key + kernels.key, lambda: f"{header.text()}\n{kernels.text()}")

    def _call(self, kernels: Library, name: str, values: Sequence[Value]) -> str:
        """Its stream is a `Stream`'s address. Every other launch runs its threads backwards."""
        arrays = [value for value in values if isinstance(value, DeviceArray)]
        regions = np.ravel([(a.address, a.nbytes, not a.read_only) for a in arrays])
        with _one_at_a_time:
            self._backwards = not self._backwards
            stream = np.array([self._backwards, len(arrays), *regions], np.int64)
            return call_entry(kernels, name, self.device.number, stream.ctypes.data, values)


BACKEND = SimulatedBackend
