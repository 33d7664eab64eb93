"""The CPU back end: vectorised OpenMP C, built for this processor."""

import platform
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from pycasp import __version__
from pycasp.backends import forks
from pycasp.backends.base import Buffer, Choice, HostBackend, Problem, Spec, SpecT, Target
from pycasp.backends.threads import available_cores, brief_spinning
from pycasp.backends.tuner import Tuner
from pycasp.config import Settings
from pycasp.errors import CompilerError
from pycasp.jit.cache import Cache
from pycasp.jit.compiler import Compiler
from pycasp.jit.library import Library
from pycasp.jit.processor import this_processor
from pycasp.jit.render import render
from pycasp.jit.tuning import Records

# Never -ffast-math: linking with it changes floating point for the whole process.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fPIC", "-shared")

_WORK_PER_CORE = 1 << 32


class OpenMPBackend(HostBackend):
    """Raises CompilerError when it is made, unless a small library builds and loads."""

    name = "openmp"

    def __init__(self, settings: Settings) -> None:
        self._template_path = settings.template_path
        self._compiler = Compiler.find(settings.compiler)
        self._cache = Cache(settings.cache_dir)
        self._libraries: dict[Spec, Library] = {}
        forks.look_for_inherited_threads()
        with brief_spinning():
            self._flags, self._probe = self._find_flags()
            self._probe.call("start_openmp")
        self.target = Target(self._probe.call("vector_bits"), self._probe.call("vector_registers"))
        self.autotune = settings.autotune
        if "-fopenmp" in self._flags:
            self.threads = settings.threads or available_cores()
            forks.guard(lambda: bool(self._probe.call("stop_threads")))
        self._cores = min(self.threads, available_cores())
        self.work_per_launch = _WORK_PER_CORE * self._cores

        machine = this_processor(), self.threads, self._compiler.identity, self._flags
        records = Records(self._cache, (*machine, self._template_path, __version__))
        self._tuner = Tuner(records, self.target)

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        library = self._libraries.get(spec) or self._build(spec)
        if library.call(kernel, 1 if forks.threads_would_hang else self.threads, *arguments):
            raise MemoryError(f"No memory for the work space of {kernel}. Try fewer threads.")

    def choose(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        return self._tuner.choose(problem)

    def tune(
        self, problem: Problem[SpecT], trial: Callable[[SpecT], Callable[[], object]]
    ) -> Choice[SpecT]:
        return self._tuner.tune(problem, trial, self._build_together)

    def tuned(self) -> Mapping[str, str]:
        return {r.problem: f"{r.winner} ({r.reason})" for r in self._tuner.records.every()}

    def describe(self) -> dict[str, str]:
        threaded = "-fopenmp" in self._flags
        return {
            "threads": str(self.threads) if threaded else "1 (the compiler lacks OpenMP)",
            "processor": this_processor().name,
            "vectors": f"{self.target.vector_registers} of {self.target.vector_bits} bits",
            "compiler": f"{' '.join(self._compiler.command)} ({self._probe.call('compiler')})",
            "flags": " ".join(self._flags),
            "cache": f"{self._cache.folder} (libraries: {len(self._cache.entries())})",
        }

    def _build(self, spec: Spec) -> Library:
        template = f"openmp/{spec.template}.c.mako"
        source = render(template, spec.variables(self.target), self._template_path)
        self._libraries[spec] = self._cache.load(spec.template, source, self._compiler, self._flags)
        return self._libraries[spec]

    def _build_together(self, specs: Sequence[Spec]) -> None:
        pool = ThreadPoolExecutor(self._cores)
        try:
            list(pool.map(self._build, [spec for spec in specs if spec not in self._libraries]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the rest.

    def _find_flags(self) -> tuple[tuple[str, ...], Library]:
        """The best flags that this compiler takes, and the probe library built with them."""
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        native = "-march=native" if is_x86 else "-mcpu=native"
        extras = [(native, "-fopenmp"), ("-fopenmp",), (native,), ()]
        choices = [(*_FLAGS, *extra) for extra in extras]
        source = render("openmp/probe.c.mako", {})
        for flags in choices:
            if probe := self._cache.find("probe", source, self._compiler, flags):
                return flags, probe
        for flags in choices[:-1]:
            try:
                return flags, self._cache.load("probe", source, self._compiler, flags)
            except CompilerError:
                continue
        return choices[-1], self._cache.load("probe", source, self._compiler, choices[-1])
