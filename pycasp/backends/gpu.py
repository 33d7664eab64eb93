"""What the GPU back ends share: running a kernel of `templates/gpu` from Python.

A spec that runs on a GPU has `launchers`: for each twin, a Python function with the same name and
arguments, after a `Call`. A launcher plans the grids and runs the kernels. A spec whose kernels
need float64 for any data also has `float64_user`, its name in the error on a device without it.

A kernel's signature is read from its source, which is written as `gpu/kernel.h.mako` describes. A
dialect makes the kernel's entry point from the signature, and each launch is checked against it.
"""

import functools
import importlib
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pycasp.backends.base import Buffer, Choice, Problem, Spec, SpecT, Trial, folder_of
from pycasp.backends.compiling import CompilingBackend
from pycasp.backends.device import GPU, Device, DeviceArray, NoFloat64Error
from pycasp.config import Settings
from pycasp.errors import BackendError, CompilerError, how_to_install
from pycasp.jit.compiler import Toolchain
from pycasp.jit.render import Source, render

Value = DeviceArray | int | float | None
"""What a field is given. None is a null pointer."""

Grid = tuple[int, int, int]
Plan = NDArray[np.int64]
"""A row for each of several launches: the kernel's number, its blocks, and its last argument."""


class Kernels(Protocol):
    """The built kernels of one template."""

    source: str


KernelsT = TypeVar("KernelsT", bound=Kernels)


@dataclass(frozen=True)
class Call:
    """One call of a launcher, which takes all its work space before it runs any kernel."""

    device: Device
    _start: Callable[[str, Grid | Plan, Sequence[Any]], None]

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
        """Queue a kernel on enough blocks for `count` threads."""
        self.run(kernel, -(-count // self.gpu.threads), *arguments)

    def run_stages(self, plan: Plan, *arguments: Any) -> None:
        """Queue some of the kernels stage_0, stage_1, ..., which have the same parameters."""
        self._start("stage_0", np.ascontiguousarray(plan, np.int64), (*arguments, 0))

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
        return int(min(self.device.capacity // 8, self.device.largest_array))

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        """Wait only for the previous launch, so that the host works while the device does."""
        self.device.check_process()
        if (launcher := getattr(getattr(spec, "launchers", None), kernel, None)) is None:
            raise BackendError(
                f"The {self.name} back end has no launcher for {kernel}. Give its spec one among "
                "its `launchers`, or choose the openmp back end."
            )

        def start(name: str, grid: Grid | Plan, given: Sequence[Any]) -> None:
            kernels = self._library(spec)
            values = signatures(kernels.source)[name].bind(given)
            if fault := (
                self._start(kernels, name, grid, values)
                if isinstance(grid, tuple)
                else self._start_stages(kernels, grid, values[:-1])
            ):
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

    def _start_stages(self, kernels: KernelsT, plan: Plan, values: Sequence[Value]) -> str:
        for number, blocks, last in plan.tolist():
            if fault := self._start(kernels, f"stage_{number}", (blocks, 1, 1), [*values, last]):
                return fault
        return ""


def import_bindings(name: str, backend: str) -> Any:
    """Import the package that reaches a device. `name` is spelt as in messages, such as CuPy."""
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


# The kernels' signatures, which are read from their source

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_KERNEL = re.compile(r"^(?:KERNEL|BOUNDED_KERNEL\((.*)\))\s+void (\w+)\(([^)]*)\)", re.MULTILINE)
_STRUCT = re.compile(r"^typedef struct \{([^}]*)\} (\w+);", re.MULTILINE)
_REAL = re.compile(r"^typedef (float|double) real;", re.MULTILINE)
_TYPE = re.compile(r"\s*((?:(?:GLOBAL|LOCAL|const) )*(\w+))\s(.*)", re.DOTALL)
_NAME = re.compile(r"\s*(\*?)(?:restrict )?(\w+)(?:\[(\d+)\])?\s*")
NUMBERS: dict[str, Callable[[Any], np.generic]] = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "int64_t": np.int64,
}
_LIMITS = {"int": 1 << 31, "int64_t": 1 << 63}
_WHOLE_NUMBERS, _ANY_NUMBERS = (int, np.integer), (int, float, np.number)
_RESIDENT_BLOCKS = "2"


class Field(NamedTuple):
    """A number or a pointer, by itself or in a struct."""

    name: str
    type: str
    c_type: str | None
    """The type of the number or of the array's elements, or None if those are structs."""
    is_array: bool


class Parameter(NamedTuple):
    name: str
    type: str
    initializer: str
    """The C expression that rebuilds the parameter from its fields."""


@dataclass(frozen=True)
class Signature:
    name: str
    resident_blocks: str
    shared: str | None
    """The type of its shared memory."""
    parameters: tuple[Parameter, ...]
    fields: tuple[Field, ...]

    def bind(self, arguments: Iterable[Any]) -> list[Value]:
        """A value for each field. A struct is given as a tuple. Raises TypeError."""
        given = _flattened(arguments)
        if len(given) != len(self.fields):
            raise TypeError(f"{self.name} takes {len(self.fields)} values, not {len(given)}.")
        return list(map(self._value, self.fields, given))

    def _value(self, field: Field, given: Any) -> Value:
        if field.is_array:
            if given is None:
                return None
            wanted = NUMBERS.get(field.c_type or "")
            if isinstance(given, DeviceArray) and wanted in (None, given.dtype.type):
                return None if 0 in given.shape else given
        elif limit := _LIMITS.get(field.c_type or ""):
            if isinstance(given, _WHOLE_NUMBERS) and -limit <= int(given) < limit:
                return int(given)
        elif isinstance(given, _ANY_NUMBERS):
            return float(given)
        kind = f"an array of {given.dtype}" if isinstance(given, DeviceArray) else repr(given)
        raise TypeError(f"{self.name} takes {field.type} as {field.name}, not {kind}.")


def _flattened(arguments: Iterable[Any]) -> list[Any]:
    values = []
    for argument in arguments:
        if isinstance(argument, tuple):
            values += _flattened(argument)
        else:
            values.append(argument)
    return values


@functools.lru_cache(maxsize=256)
def signatures(source: str) -> Mapping[str, Signature]:
    """The signature of each kernel in a rendered template, by the kernel's name."""
    source = _COMMENT.sub("", source)
    structs = {name: members for members, name in _STRUCT.findall(source)}
    c_types = {name: name for name in NUMBERS} | {"wide": "double"}
    if real := _REAL.search(source):
        c_types["real"] = real[1]
    return {
        name: _signature(name, blocks or _RESIDENT_BLOCKS, declared.split(","), structs, c_types)
        for blocks, name, declared in _KERNEL.findall(source)
    }


def _signature(
    kernel: str,
    blocks: str,
    declarations: list[str],
    structs: Mapping[str, str],
    c_types: Mapping[str, str],
) -> Signature:
    fields: list[Field] = []

    def declared(text: str) -> Iterator[tuple[str, str, str, int]]:
        """Each name, with its whole type, its plain type, and its length if it is an array."""
        types = _TYPE.fullmatch(text)
        for each in types[3].split(",") if types else [""]:
            if not (types and (parts := _NAME.fullmatch(each))):
                raise CompilerError(f"The kernel {kernel} cannot take `{text.strip()}`.")
            yield parts[2], f"{types[1]} {parts[1]}".strip(), types[2], int(parts[3] or 0)

    def initializer(name: str, whole: str, plain: str, length: int) -> str:
        if length:
            parts = [initializer(f"{name}_{k}", whole, plain, 0) for k in range(length)]
        elif (is_array := whole.startswith("GLOBAL")) or whole in c_types:
            fields.append(Field(f"{name}_", whole, c_types.get(plain), is_array))
            return f"ARRAY({whole}, {name}_)" if is_array else f"{name}_"
        elif whole in structs:
            members = (each for text in structs[whole].split(";")[:-1] for each in declared(text))
            parts = [initializer(f"{name}_{each[0]}", *each[1:]) for each in members]
        else:
            raise CompilerError(
                f"The kernel {kernel} cannot take `{whole} {name}`. It can take GLOBAL pointers, "
                f"{', '.join(c_types)}, and structs of those."
            )
        return f"{{{', '.join(parts)}}}"

    given = [each for text in declarations for each in declared(text)]
    shared = given.pop(0)[2] if given[0][1].startswith("LOCAL") else None
    parameters = tuple(Parameter(*each[:2], initializer(*each)) for each in given)
    return Signature(kernel, blocks, shared, parameters, tuple(fields))
