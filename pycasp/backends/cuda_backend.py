"""The CUDA templates on a real GPU. CuPy holds its memory and its streams, and nvcc compiles."""

import contextlib
import functools
import importlib.util
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pycasp.backends.device import FORKED, GPU, Device, DeviceArray
from pycasp.backends.gpu import STEPS_PER_SECOND, DeviceBackend
from pycasp.config import Settings
from pycasp.errors import BackendError, CompilerError
from pycasp.jit.compiler import Compiler

INSTALL = 'pip install ".[cuda]" in your clone of PyCASP'

# CUDA's error codes.
_NO_MEMORY, _NOT_INITIALISED, _OLD_DRIVER, _NO_DEVICE = 2, 3, 35, 100


class Card(Device):
    """Raises BackendError, naming what is missing, unless CuPy can reach the card."""

    backend_name = "cuda"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self._cuda = cuda = _cupy().cuda
        with _explained():
            count = cuda.runtime.getDeviceCount()
            if number >= count:
                raise BackendError(
                    f"cuda_device_id is {number}, but CUDA sees {count} GPUs here, numbered from "
                    "0. Correct it, or CUDA_VISIBLE_DEVICES."
                )
            facts = cuda.runtime.getDeviceProperties(number)
        self.name, self.capacity = facts["name"].decode(), facts["totalGlobalMem"]
        architecture = 10 * facts["major"] + facts["minor"]
        self.target = GPU(
            architecture, facts["multiProcessorCount"], facts["sharedMemPerBlockOptin"]
        )

    def _allocate(self, size: int) -> tuple[int, object] | None:
        with self.stream():
            try:
                # Its pool gives back what it holds before it fails.
                memory = self._cuda.alloc(size)
            except MemoryError:
                return None
            except self._cuda.runtime.CUDARuntimeError as error:  # As without a pool.
                if error.status == _NO_MEMORY:
                    return None
                raise
        return memory.ptr, memory

    def copy(self, to: int, source: int, size: int) -> None:
        runtime = self._cuda.runtime
        with self.stream() as stream:
            runtime.memcpyAsync(to, source, size, runtime.memcpyDefault, stream)
            runtime.streamSynchronize(stream)

    def zero(self, address: int, size: int) -> None:
        with self.stream() as stream:
            self._cuda.runtime.memsetAsync(address, 0, size, stream)
            self._cuda.runtime.streamSynchronize(stream)

    @contextlib.contextmanager
    def stream(self, arrays: Sequence[DeviceArray] = ()) -> Iterator[int]:
        """CuPy's current one, so that our work follows the user's. Their device is put back."""
        with _explained(), self._cuda.Device(self.number):
            yield self._cuda.get_current_stream().ptr

    def wait_for(self, stream: int) -> None:
        with self.stream():
            self._cuda.runtime.streamSynchronize(stream)


card = functools.cache(Card)


def card_that_holds(address: int) -> Card:
    cuda = _cupy().cuda
    with _explained():
        number = cuda.runtime.pointerGetAttributes(address).device
    if number < 0:
        raise ValueError("The array claims to be on a GPU, but CUDA does not know its address.")
    return card(number)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "is not installed" if absent else f"failed to load ({' '.join(str(error).split())})"
        raise BackendError(
            f"The CUDA back end needs CuPy, which {cause}. Run: {INSTALL}"
        ) from error
    return cupy


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    runtime = _cupy().cuda.runtime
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


class CUDABackend(DeviceBackend):
    """Raises BackendError when it is made, naming what is missing."""

    name = "cuda"
    work_per_launch = 1 << 38
    steps_per_second = STEPS_PER_SECOND

    def __init__(self, settings: Settings) -> None:
        device, nvcc = card(settings.cuda_device_id), find_nvcc()
        super().__init__(settings, device, nvcc, nvcc_flags(nvcc, device.target))


def find_nvcc() -> Compiler:
    """The one that CUDACXX names; or else that of NVIDIA's wheels, CUDA_HOME or PATH."""
    if named := os.environ.get("CUDACXX", "").strip():
        places, fix = [named], f"CUDACXX is {named!r}: correct it, or unset it."
    else:
        wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
        homes = [*(f"{folder}/cu13" for folder in wheels), os.environ.get("CUDA_HOME")]
        places = [
            *(f"{home}/bin/nvcc" for home in homes if home),
            "nvcc",
            "/usr/local/cuda/bin/nvcc",
        ]
        fix = f"Set CUDACXX to its path, or run: {INSTALL}"
    for path in filter(None, map(shutil.which, places)):
        return Compiler.of([path], "kernel.cu")
    raise CompilerError(f"The CUDA back end needs nvcc, which was not found. {fix}")


def nvcc_flags(nvcc: Compiler, target: GPU) -> tuple[str, ...]:
    """The run-time library is linked in. In NVIDIA's wheels, nvcc must be told where it is."""
    libraries = Path(nvcc.command[0]).resolve().parent.parent / "lib"
    code = f"-gencode=arch=compute_{target.architecture},code=sm_{target.architecture}"
    # Without these, nvcc 13.0 fails on the headers of glibc 2.42 and later.
    glibc = "-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"
    return "-std=c++17", "-O2", *glibc, code, "-shared", "-Xcompiler=-fPIC", f"-L{libraries}"


BACKEND = CUDABackend
