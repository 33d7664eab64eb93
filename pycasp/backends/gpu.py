"""What the back ends that have a device share.

A spec that runs on a GPU has `launchers`: for each twin, a Python function of the same name and
arguments, after a `Call`. It plans the grids, and runs the kernels of `templates/gpu`. If
they need float64 whatever the data's type, its `float64_user` is what a refusal calls them.
"""

import importlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pycasp.backends.base import Buffer, Choice, Problem, Spec, SpecT, Trial, folder_of
from pycasp.backends.compiling import CompilingBackend
from pycasp.backends.device import GPU, Device, DeviceArray, NoFloat64Error
from pycasp.backends.signatures import Value, signatures
from pycasp.config import Settings
from pycasp.errors import BackendError, how_to_install
from pycasp.jit.compiler import Toolchain
from pycasp.jit.render import Source, render

Grid = tuple[int, int, int]


class Kernels(Protocol):
    """A template's, once they are built."""

    source: str


KernelsT = TypeVar("KernelsT", bound=Kernels)


@dataclass(frozen=True)
class Call:
    """One call of a launcher, which takes all its work space before it runs any kernel."""

    device: Device
    _start: Callable[[str, Grid, Sequence[Any]], None]

    @property
    def gpu(self) -> GPU:
        return self.device.target

    def take(self, count: int, dtype: DTypeLike) -> DeviceArray:
        """Work space, which lasts until the kernels that were given it are done."""
        return self.device.empty((count,), dtype)

    def table(self, indices: ArrayLike) -> DeviceArray:
        """A plan for kernels to read. Like their arguments, it is not counted as a transfer."""
        values = np.ascontiguousarray(indices, np.int64)
        table = self.device.empty(values.shape, np.int64)
        if values.size:
            self.device.write(table, values)
        table.read_only = True
        return table

    def run(self, kernel: str, blocks: int | Sequence[int], *arguments: Any) -> None:
        """Queue a kernel on a grid of up to three axes. A struct is given as a tuple."""
        x, y, z, *_ = *map(int, blocks if isinstance(blocks, Sequence) else [blocks]), 1, 1
        if x and y and z:
            self._start(kernel, (x, y, z), arguments)

    def run_threads(self, kernel: str, count: int, *arguments: Any) -> None:
        """The same, with enough blocks for so many threads."""
        self.run(kernel, -(-count // self.gpu.threads), *arguments)

    def require_float64(self) -> None:
        if not self.gpu.has_float64:
            raise _no_float64(self.device)


class DeviceBackend(CompilingBackend[KernelsT]):
    device: Device
    target: GPU
    dialect: ClassVar[str]
    steps_per_second = 250_000  # Each waits for two barriers and two loads from far memory.

    def __init__(
        self,
        settings: Settings,
        device: Device,
        compiler: Toolchain[KernelsT],
        flags: Sequence[str],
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
            self.device.zero(array)
        return Buffer(array)

    def download(self, buffer: Buffer) -> NDArray[Any]:
        return cast("DeviceArray", buffer).read()

    def result(self, buffer: Buffer) -> DeviceArray:
        return cast("DeviceArray", buffer)

    def work_space(self, on_the_host: int) -> int:
        return self.device.capacity // 8

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        """It waits only for the launch before, so the host prepares one while the last runs."""
        self.device.check_process()
        if (launcher := getattr(getattr(spec, "launchers", None), kernel, None)) is None:
            raise BackendError(
                f"The {self.name} back end has no launcher for {kernel}. Give its spec one among "
                "its `launchers`, or choose the openmp back end."
            )

        def start(name: str, grid: Grid, given: Sequence[Any]) -> None:
            kernels = self._library(spec)
            values = signatures(kernels.source)[name].bind(given)
            if fault := self._start(kernels, name, grid, values):
                raise BackendError(
                    f"{kernel} failed on the GPU ({self.device.name}): {fault}. Check that its "
                    "driver is up to date, or choose the openmp back end."
                )

        launcher(Call(self.device, start), *arguments)
        self.device.pace()

    def source(self, spec: Spec) -> Source:
        if not self.target.has_float64:
            user = getattr(spec, "float64_user", None)
            if user or spec.variables(self.target).get("real") == "double":
                raise _no_float64(self.device, user)
        return gpu_source(spec, self.target, self.dialect, self._template_path)

    def tune(self, problem: Problem[SpecT], trial: Trial[SpecT]) -> Choice[SpecT]:
        def finished(spec: SpecT) -> Callable[[], object]:
            work = trial(spec)
            return lambda: (work(), self.device.finish())

        return super().tune(problem, finished)

    def describe(self) -> dict[str, str]:
        device, gpu = self.device, self.target
        return {
            "device": f"{device.number}: {device.name}, {device.capacity / 1e9:.0f} GB",
            "compute units": str(gpu.multiprocessors),
            "blocks": f"{gpu.warps} warps of {gpu.warp}, sharing {gpu.shared_bytes >> 10} KB",
            **super().describe(),
        }

    @abstractmethod
    def _start(self, kernels: KernelsT, name: str, grid: Grid, values: Sequence[Value]) -> str:
        """Queue one kernel. Returns what went wrong, if anything did."""


def import_bindings(name: str, backend: str) -> Any:
    """The package through which a back end reaches its device, by its name with its capitals."""
    try:
        return importlib.import_module(name.lower())
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == name.lower()
        cause = "is not installed" if absent else f"failed to load ({' '.join(str(error).split())})"
        raise BackendError(
            f"The {backend} back end needs {name}, which {cause}. {how_to_install(backend.lower())}"
        ) from error


def gpu_source(spec: Spec, gpu: GPU, dialect: str, template_path: Path | None = None) -> Source:
    """A template in one dialect, with an entry for each of its kernels."""
    variables = {**spec.variables(gpu), "gpu": gpu, "dialect": dialect}
    template = f"gpu/{spec.template}.c.mako"
    kernels = Source.of_template(template, variables, template_path, folder_of(spec))

    def text() -> str:
        found = {"kernels": signatures(body := kernels.text()).values()}
        return f"{body}\n{render(f'gpu/dialects/{dialect}_entries.mako', found, template_path)}"

    return Source.of_text(text()) if template_path or folder_of(spec) else Source(kernels.key, text)


def _no_float64(device: Device, user: str | None = None) -> NoFloat64Error:
    fix = "Choose" if user else "Convert it to float32, or choose"
    return NoFloat64Error(
        f"{user or 'Data in float64'} needs a device with float64 (cl_khr_fp64), which "
        f"{device.name} lacks. {fix} the openmp back end."
    )
