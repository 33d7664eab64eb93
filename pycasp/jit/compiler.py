"""Finding and running a compiler, and the processor that it builds for."""

import functools
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, TypeVar

from pycasp.errors import CompilerError
from pycasp.jit.library import Library, write_interface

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
        """Returns whether that worked, and the log. The source is in the folder too."""

    def load(self, folder: Path, source: str, flags: Sequence[str]) -> Loaded:
        """Raises OSError if the system will not load it."""


@dataclass(frozen=True)
class Compiler:
    """A program that makes shared libraries."""

    command: tuple[str, ...]
    identity: str
    """It is read from its files, so a warm start runs nothing."""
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
            write_interface(source, interface)
        return built, log

    def load(self, folder: Path, source: str, flags: Sequence[str]) -> Library:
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
