"""The CPU back end: vectorised OpenMP C, built for this processor."""

import contextlib
import os
import platform
import sys
import threading
from pathlib import Path

from pycasp.backends import threads
from pycasp.backends.base import INTEGER_PRODUCTS, Buffer, HostBackend, Spec, Target, folder_of
from pycasp.backends.compiling import CompilingBackend
from pycasp.config import Settings
from pycasp.errors import CompilerError
from pycasp.jit.cache import Cache
from pycasp.jit.compiler import Compiler, Library, this_processor
from pycasp.jit.render import Source

# Never -ffast-math: linking with it changes floating point for the whole process.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fPIC", "-shared")

_WORK_PER_CORE = 1 << 32

# Apple's clang comes without OpenMP's library. Conda, Homebrew and MacPorts put it here.
_LIBOMP_FOLDERS = (
    f"{sys.prefix}/lib",
    "/opt/homebrew/opt/libomp/lib",
    "/usr/local/opt/libomp/lib",
    "/opt/local/lib/libomp",
)

_callers: set[int] = set()
"""The threads that are in a kernel now."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callers.clear)


class OpenMPBackend(CompilingBackend[Library], HostBackend):
    """Raises CompilerError when it is made, unless a small library builds and loads."""

    name = "openmp"
    target: Target

    def __init__(self, settings: Settings) -> None:
        compiler = Compiler.find(settings.compiler)
        threads.detect_inherited_threads()
        with threads.brief_spinning():
            flags, self._probe = _find_flags(compiler, Cache(settings.cache_dir))
            self._probe.call("start_openmp")
        bits, registers = self._probe.call("vector_bits"), self._probe.call("vector_registers")
        products = INTEGER_PRODUCTS[self._probe.call("integer_products")]
        self.target = Target(bits, registers, products)
        if "-fopenmp" in flags:
            self.threads = settings.threads or threads.available_cores()
            threads.stop_before_fork(lambda: bool(self._probe.call("stop_threads")))
        self.work_per_launch = _WORK_PER_CORE * min(self.threads, threads.available_cores())
        super().__init__(settings, compiler, flags, (this_processor(), self.threads))

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        wanted = 1 if threads.threads_would_hang else self.threads
        if (cores := threads.shared_cores.get()) is None:
            library, caller = self._library(spec), threading.get_ident()
            # A kernel that another Python thread is running, such as a network's, has a core.
            granted = max(wanted - len(_callers), 1)
            try:
                _callers.add(caller)
                has_failed = library.call(kernel, granted, *arguments)
            finally:
                _callers.discard(caller)
        else:
            with cores.borrowed(wanted) as granted:
                has_failed = self._library(spec).call(kernel, granted, *arguments)
        if has_failed:
            raise MemoryError(f"No memory for the work space of {kernel}. Try fewer threads.")

    def source(self, spec: Spec) -> Source:
        template = f"openmp/{spec.template}.c.mako"
        variables = spec.variables(self.target)
        return Source.of_template(template, variables, self._template_path, folder_of(spec))

    def describe(self) -> dict[str, str]:
        threaded, facts = "-fopenmp" in self._flags, super().describe()
        facts["compiler"] += f" ({self._probe.call('compiler')})"
        fix = ": run `brew install libomp`" if platform.system() == "Darwin" else ""
        return {
            "threads": str(self.threads) if threaded else f"1 (the compiler lacks OpenMP{fix})",
            "processor": this_processor().name,
            "vectors": f"{self.target.vector_registers} of {self.target.vector_bits} bits",
            **facts,
        }


def _find_flags(compiler: Compiler, cache: Cache) -> tuple[tuple[str, ...], Library]:
    """The best flags that this compiler takes, and the probe library built with them."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    native = "-march=native" if is_x86 else "-mcpu=native"
    openmp = [("-fopenmp",), *_for_apples_clang(), ()]
    choices = [(*_FLAGS, *tuned, *threaded) for threaded in openmp for tuned in ([native], [])]
    source = Source.of_template("openmp/probe.c.mako", {})
    for flags in choices:
        if probe := cache.find("probe", source, compiler, flags):
            return flags, probe
    for flags in choices[:-1]:
        with contextlib.suppress(CompilerError):
            return flags, cache.load("probe", source, compiler, flags)
    return choices[-1], cache.load("probe", source, compiler, choices[-1])


def _for_apples_clang() -> list[tuple[str, ...]]:
    """Apple's clang refuses -fopenmp, but its preprocessor takes that flag."""
    if platform.system() != "Darwin":
        return []
    # Wheels such as scikit-learn's bring a copy of their own, and a second would end the process.
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")
    found = [folder for folder in _LIBOMP_FOLDERS if Path(folder, "libomp.dylib").exists()][:1]
    places = [flag for folder in found for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    return [("-Xpreprocessor", "-fopenmp", *places, "-lomp")]


BACKEND = OpenMPBackend
