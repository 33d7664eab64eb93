"""The CUDA templates on a simulated GPU, whose memory is the host's but is never a user's array.

`templates/simulator` runs its kernels.
"""

import contextlib
import ctypes
import functools
import shutil
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from pycasp.backends.base import Spec
from pycasp.backends.device import GPU, Device, DeviceArray
from pycasp.backends.gpu import DeviceBackend
from pycasp.config import Settings
from pycasp.errors import CompilerError
from pycasp.jit.compiler import Compiler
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
    backend_name, name = "cuda-sim", "simulated"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        # The tightest limits of any card that we build for, and few blocks, which run in turn.
        self.target, self.capacity = GPU(75, 1, 64 << 10), 1 << 31
        self._launches = 0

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

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def zero(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    @contextlib.contextmanager
    def stream(self, arrays: Sequence[DeviceArray]) -> Iterator[int]:
        """The address of a `Stream`. Every other launch runs its threads backwards."""
        with _one_at_a_time:
            self._launches += 1
            regions = [(a.address, a.nbytes, not a.read_only) for a in arrays]
            stream = np.array([self._launches % 2, len(regions), *np.ravel(regions)], np.int64)
            yield stream.ctypes.data

    def wait_for(self, stream: int) -> None:
        pass  # Nothing here runs in the background.


simulator = functools.cache(Simulator)


def simulator_that_holds(address: int) -> Simulator | None:
    for start, (size, number) in list(_allocations.items()):
        if start <= address < start + size:
            return simulator(number)
    return None


class SimulatedBackend(DeviceBackend):
    name = "cuda-sim"
    work_per_launch = 1 << 28
    steps_per_second = 10_000

    def __init__(self, settings: Settings) -> None:
        if (path := shutil.which("g++")) is None:
            raise CompilerError("The cuda-sim back end needs g++, which was not found. Install it.")
        compiler = Compiler.of([path], "kernel.cu")
        super().__init__(settings, simulator(settings.cuda_device_id), compiler, _SIMULATOR_FLAGS)

    def source(self, spec: Spec) -> Source:
        variables, kernels = {"gpu": self.target}, super().source(spec)
        header = Source.of_template("simulator/simulator.h.mako", variables, self._template_path)
        return Source(header.key + kernels.key, lambda: f"{header.text()}\n{kernels.text()}")


BACKEND = SimulatedBackend
