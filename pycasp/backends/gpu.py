"""What the back ends that have a device share. `launch.h.mako` is the other side of this."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.backends.base import Buffer, Spec, folder_of
from pycasp.backends.compiling import CompilingBackend
from pycasp.backends.device import GPU, Device, DeviceArray
from pycasp.config import Settings
from pycasp.errors import BackendError
from pycasp.jit.compiler import Compiler
from pycasp.jit.library import Library
from pycasp.jit.render import Source

STEPS_PER_SECOND = 250_000  # Each waits for two barriers and two loads from far memory.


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

    def result(self, buffer: Buffer) -> DeviceArray:
        return cast("DeviceArray", buffer)

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        """A launcher that needs work space does nothing but say how much, and is called again."""
        self.device.check_process()
        library, wanted = self._library(spec), 0
        while more := self._call(library, kernel, arguments, wanted):
            wanted = more

    def source(self, spec: Spec) -> Source:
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


def cuda_source(spec: Spec, target: GPU, template_path: Path | None = None) -> Source:
    variables = {**spec.variables(target), "gpu": target, "steps_per_second": STEPS_PER_SECOND}
    template = f"cuda/{spec.template}.cu.mako"
    return Source.of_template(template, variables, template_path, folder_of(spec))
