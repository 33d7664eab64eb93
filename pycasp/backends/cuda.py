"""The CUDA templates, on a card or on its simulator. `launch.h.mako` is the other side of this."""

import importlib.util
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.backends.base import Buffer, Spec, folder_of
from pycasp.backends.card import INSTALL, card
from pycasp.backends.compiling import CompilingBackend
from pycasp.backends.device import GPU, Device, DeviceArray
from pycasp.backends.simulator import simulator
from pycasp.config import Settings
from pycasp.errors import BackendError, CompilerError
from pycasp.jit.compiler import Compiler
from pycasp.jit.library import Library
from pycasp.jit.render import render

STEPS_PER_SECOND = 250_000  # Each waits for two barriers and two loads from far memory.

# The sanitizers only add the calls that report each access. The simulator answers them itself.
_SIMULATOR_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O2", "-march=native", "-fPIC", "-shared", "-fno-exceptions"),
    *("-fvisibility=hidden", "-fno-strict-aliasing", "-fno-tree-loop-distribute-patterns"),
    *("-fsanitize=thread,bounds-strict,alignment", "--param=tsan-instrument-func-entry-exit=0"),
    *("-nodefaultlibs", "-Wl,--no-as-needed,-z,defs,-Bsymbolic", "-lm", "-lc", "-lgcc"),
)


class DeviceBackend(CompilingBackend):
    device: Device
    target: GPU

    def __init__(
        self, settings: Settings, device: Device, compiler: Compiler, flags: Sequence[str]
    ) -> None:
        self.device, self.target = device, device.target
        super().__init__(settings, compiler, flags, (device.name, device.target))

    def upload(self, array: NDArray[Any]) -> Buffer:
        copy = self.device.upload(array)
        copy.host = np.ascontiguousarray(array) if array.dtype == np.int64 else None
        return Buffer(copy)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return Buffer(self.device.empty(shape, dtype))

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer:
        array = self.device.empty(shape, dtype)
        if array.nbytes:
            self.device.zero(array.address, array.nbytes)
        return Buffer(array)

    def download(self, buffer: Buffer) -> NDArray[Any]:
        return cast("DeviceArray", buffer).read()

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        """A launcher that needs work space does nothing but say how much, and is called again."""
        self.device.check_process()
        library, wanted = self._library(spec), 0
        while more := self._call(library, kernel, arguments, wanted):
            wanted = more

    def source(self, spec: Spec) -> str:
        return cuda_source(spec, self.target, self._template_path)

    def describe(self) -> dict[str, str]:
        device, target = self.device, self.target
        return {
            "device": f"{device.number}: {device.name}, {device.capacity / 1e9:.0f} GB",
            "architecture": f"sm_{target.architecture}, multiprocessors: {target.multiprocessors}",
            **super().describe(),
        }

    def _call(self, library: Library, kernel: str, arguments: Sequence[Any], size: int) -> int:
        space = self.device.empty((size,), np.uint8)
        arrays = [array for array in arguments if isinstance(array, DeviceArray)]
        with self.device.stream([*arrays, space]) as stream:
            context = np.array([self.device.number, stream, space.address, size, 0], np.int64)
            fault = library.call(kernel, context, *arguments)
        if fault:
            raise BackendError(
                f"{kernel} failed on the GPU ({self.device.name}): {fault}. Check that the driver "
                "is as new as nvcc, or choose the openmp back end."
            )
        return int(context[-1])


class CUDABackend(DeviceBackend):
    """Raises BackendError when it is made, naming what is missing."""

    name = "cuda"
    work_per_launch = 1 << 38
    steps_per_second = STEPS_PER_SECOND

    def __init__(self, settings: Settings) -> None:
        device, nvcc = card(settings.cuda_device_id), find_nvcc()
        super().__init__(settings, device, nvcc, nvcc_flags(nvcc, device.target))


class SimulatedBackend(DeviceBackend):
    name = "cuda-sim"
    work_per_launch = 1 << 28
    steps_per_second = 10_000

    def __init__(self, settings: Settings) -> None:
        if (path := shutil.which("g++")) is None:
            raise CompilerError("The cuda-sim back end needs g++, which was not found. Install it.")
        compiler = Compiler.of([path], "kernel.cu")
        super().__init__(settings, simulator(settings.cuda_device_id), compiler, _SIMULATOR_FLAGS)

    def source(self, spec: Spec) -> str:
        header = render("simulator/simulator.h.mako", {"gpu": self.target}, self._template_path)
        return f"{header}\n{super().source(spec)}"


def cuda_source(spec: Spec, target: GPU, template_path: Path | None = None) -> str:
    variables = {**spec.variables(target), "gpu": target, "steps_per_second": STEPS_PER_SECOND}
    return render(f"cuda/{spec.template}.cu.mako", variables, template_path, folder_of(spec))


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
    return "-std=c++17", "-O2", code, "-shared", "-Xcompiler=-fPIC", f"-L{libraries}"
