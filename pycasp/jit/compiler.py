"""Building C into a shared library for this processor, and calling that library.

A source declares its own interface. Each function marked EXPORT can be called, and takes its
arrays as the structs of `arrays.h.mako`, so that a pointer never travels without its shape and
cffi refuses an array of the wrong element type.
"""

import functools
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar, cast

import _cffi_backend
import numpy as np
from numpy.typing import NDArray

from pycasp.errors import CompilerError

_ARRAY_TYPE = re.compile(r"^typedef struct \{[^}]*\} \w+_array;", re.MULTILINE)
_EXPORT = re.compile(r"^EXPORT ([^{;]+)", re.MULTILINE)
_ELEMENTS = {
    np.dtype(np.float32): "float[]",
    np.dtype(np.float64): "double[]",
    np.dtype(np.int64): "int64_t[]",
    np.dtype(np.int32): "int32_t[]",
    np.dtype(np.int16): "int16_t[]",
    np.dtype(np.int8): "int8_t[]",
    np.dtype(np.uint8): "uint8_t[]",
}

# Unloading the last library that uses OpenMP would unmap the code that its idle threads run.
_NEVER_UNLOADED: list[Any] = []

_USUAL_NAMES = ("gcc", "cc", "clang")

_CPUINFO = Path("/proc/cpuinfo")

# What -march=native depends on, as x86, Arm, POWER and RISC-V kernels name it.
_FIELDS = (
    *("vendor_id", "cpu family", "model", "flags"),
    *("CPU implementer", "CPU part", "Features"),
    *("cpu", "isa"),
)

Loaded = TypeVar("Loaded", covariant=True)


class Toolchain(Protocol[Loaded]):
    """What the cache needs to build a source in a folder, and to load the result."""

    products: ClassVar[tuple[str, ...]]
    """The names of the files that it makes."""

    @property
    def identity(self) -> str:
        """Changes when the compiler does."""

    @property
    def source_name(self) -> str: ...

    def build(self, folder: Path, source: str, flags: Sequence[str]) -> tuple[bool, str]:
        """Compile the source, which is also a file in the folder. Returns success and the log."""

    def load(self, folder: Path, source: str, flags: Sequence[str]) -> Loaded:
        """Load what `build` made. Raises OSError if the system refuses."""


@dataclass(frozen=True)
class Compiler:
    """A program that makes shared libraries."""

    command: tuple[str, ...]
    identity: str
    """The compiler's path, size and date, which identify it without running it."""
    source_name: str
    products: ClassVar[tuple[str, ...]] = "kernel.so", "interface.py"

    def __str__(self) -> str:
        return " ".join(self.command)

    @classmethod
    def find(cls, setting: str | None) -> "Compiler":
        """The compiler that `setting` (the value of CC) names, or the first usual one on PATH."""
        if setting is None:
            words = [name for name in _USUAL_NAMES if shutil.which(name)][:1]
            if not words:
                raise CompilerError("No C compiler was found. Install gcc or clang, or set CC.")
        else:
            words = _split(setting)
        program = shutil.which(words[0])
        if program is None:
            raise CompilerError(
                f"CC names the compiler {words[0]!r}, which was not found. Correct CC or unset it."
            )
        return cls.of([program, *words[1:]], "kernel.c")

    @classmethod
    def of(cls, words: Sequence[str], source_name: str) -> "Compiler":
        command = (str(Path(words[0]).absolute()), *words[1:])
        # In "ccache gcc", each word is a program.
        programs = [Path(found).resolve() for word in command if (found := shutil.which(word))]
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in programs]
        return cls(command, repr((command, stamps)), source_name)

    def build(self, folder: Path, source: str, flags: Sequence[str]) -> tuple[bool, str]:
        library, interface = (folder / name for name in self.products)
        command = [*self.command, *flags, "-o", str(library), str(folder / self.source_name)]
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            return False, f"$ {shlex.join(command)}\n{error}\n"
        log = f"$ {shlex.join(command)}\n{result.stdout.decode(errors='replace')}"
        if result.returncode:
            log += f"(exit status {result.returncode})\n"
        if built := result.returncode == 0 and library.is_file():
            _write_interface(source, interface)
        return built, log

    def load(self, folder: Path, source: str, flags: Sequence[str]) -> "Library":
        library, interface = (folder / name for name in self.products)
        return Library(library, interface, source)


def _split(setting: str) -> list[str]:
    """CC may be one path with spaces in it, or a command with arguments."""
    if shutil.which(setting):
        return [setting]
    try:
        return shlex.split(setting)
    except ValueError as error:
        raise CompilerError(f"Cannot read CC={setting!r}: {error}. Correct CC.") from None


def _write_interface(source: str, path: Path) -> None:
    """Write the prototypes as a Python module, so that loading the library needs no C parser."""
    import cffi

    ffi, prototypes = cffi.FFI(), [f"{prototype};" for prototype in _EXPORT.findall(source)]
    try:
        ffi.cdef("\n".join([*_ARRAY_TYPE.findall(source), *prototypes]))
    except cffi.CDefError as error:
        raise CompilerError(
            f"The parameters of an EXPORT function must have C's own types, not typedefs: {error}"
        ) from error
    ffi.set_source(path.stem, None)
    ffi.compile(str(path.parent))


class Library:
    """A loaded shared library. Raises OSError if the system will not load it."""

    def __init__(self, path: Path, interface: Path, source: str) -> None:
        self.source = source
        exec(interface.read_bytes(), module := dict[str, Any]())
        self._ffi: _cffi_backend.FFI = module["ffi"]
        self._elements = {dtype: self._ffi.typeof(name) for dtype, name in _ELEMENTS.items()}
        self._handle = self._ffi.dlopen(str(path), getattr(_cffi_backend, "RTLD_NODELETE", 0))
        _NEVER_UNLOADED.append(self._handle)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function, without the GIL. A returned C string comes back as text."""
        converted = [self._array(a) if isinstance(a, np.ndarray) else a for a in arguments]
        result = getattr(self._handle, function)(*converted)
        if isinstance(result, self._ffi.CData):
            return os.fsdecode(self._ffi.string(result))
        return result

    def _array(self, array: NDArray[Any]) -> tuple[object, int, int]:
        """With more than two axes, the first gives the rows and all the others the columns."""
        flags, shape = array.flags, array.shape
        if not (flags.c_contiguous and flags.aligned and shape):
            raise TypeError(
                "A kernel takes only aligned, row-major arrays of one axis or more. Pass a copy "
                "from np.ascontiguousarray."
            )
        if (element := self._elements.get(array.dtype)) is None:
            raise TypeError(
                f"A kernel cannot take an array of {array.dtype}. Convert it to one of "
                f"{', '.join(map(str, _ELEMENTS))}."
            )
        return self._ffi.from_buffer(element, cast("bytes", array)), shape[0], math.prod(shape[1:])


@dataclass(frozen=True)
class Processor:
    name: str
    features: str
    """Equal for two machines only if each can run what was compiled natively for the other."""


@functools.cache
def this_processor() -> Processor:
    try:
        first_core = _CPUINFO.read_text(errors="replace").split("\n\n")[0]
    except OSError:
        first_core = ""
    pairs = (line.partition(":") for line in first_core.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    # Where the system does not list the features, only this host may share our libraries.
    features = [fields[key] for key in _FIELDS if key in fields] or [platform.node()]
    return Processor(
        name=fields.get("model name", platform.machine()),
        features=" ".join([platform.system(), platform.machine(), *features]),
    )
