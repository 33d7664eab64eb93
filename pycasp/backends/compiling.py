"""What the back ends that compile have in common: libraries built on first use, and tuning."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from pycasp import __version__
from pycasp.backends.base import Backend, Choice, Hardware, Problem, Spec, SpecT, Trial
from pycasp.backends.threads import available_cores
from pycasp.config import Settings
from pycasp.jit.cache import Cache
from pycasp.jit.compiler import Toolchain, this_processor
from pycasp.jit.render import Source, digest, templates_digest
from pycasp.jit.tuning import Record, Records, time_trials

_NOISE = 1.03  # The rule's choice stands unless another beats it by more than this.

LibraryT = TypeVar("LibraryT")


class Tuner:
    """Chooses among a problem's candidates, by timing them or from an earlier record."""

    def __init__(self, records: Records, target: Hardware) -> None:
        self._records, self._target = records, target
        self._choices: dict[Problem[Any], Choice[Any]] = {}

    def choose(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        """The winner on record, or else the rule's choice. The disk is read once for a problem."""
        if (choice := self._choices.get(problem)) is None:
            choice = self._choices[problem] = self._look_up(problem)
        return choice

    def tune(
        self, problem: Problem[SpecT], trial: Trial[SpecT], build: Callable[[Sequence[SpecT]], None]
    ) -> Choice[SpecT]:
        candidates = self._candidates(problem)
        build(list(candidates.values()))
        seconds = time_trials({name: trial(spec) for name, spec in candidates.items()})

        ruled, winner = str(problem.rule(self._target).spec), min(seconds, key=seconds.__getitem__)
        gain = seconds[ruled] / seconds[winner]
        reason = f"the fastest of {len(seconds)}, {gain:.2f} times as fast as the rule's choice"
        if len(seconds) == 1:
            reason = "the rule's choice is the only candidate"
        elif gain <= _NOISE:
            winner, reason = ruled, f"none of {len(seconds)} clearly beat the rule's choice"
        reason = f"tuned: {reason}"
        self._records.keep(Record(str(problem), winner, reason, seconds))
        choice = self._choices[problem] = Choice(candidates[winner], reason, seconds)
        return choice

    def tuned(self) -> Mapping[str, str]:
        return {r.problem: f"{r.winner} ({r.reason})" for r in self._records.every()}

    def _look_up(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        record = self._records.find(str(problem))
        if record and (spec := self._candidates(problem).get(record.winner)):
            return Choice(spec, record.reason, record.seconds)
        return problem.rule(self._target)

    def _candidates(self, problem: Problem[SpecT]) -> dict[str, SpecT]:
        return {str(spec): spec for spec in problem.candidates(self._target)}


class CompilingBackend(Backend, Generic[LibraryT]):
    """A subclass sets its `target` first. `hardware` tells its timings from other machines'."""

    def __init__(
        self,
        settings: Settings,
        compiler: Toolchain[LibraryT],
        flags: Sequence[str],
        hardware: object,
    ) -> None:
        self._compiler, self._flags, self._cache = compiler, flags, Cache(settings.cache_dir)
        self._template_path, self.autotune = settings.template_path, settings.autotune
        self._builders = min(settings.threads or available_cores(), available_cores())
        self._libraries: dict[Spec, LibraryT] = {}
        self._building: dict[tuple[Spec, int], threading.Lock] = {}
        machine = hardware, compiler.identity, flags, self._template_path, __version__
        self._tuner = Tuner(Records(self._cache, machine), self.target)

    @abstractmethod
    def source(self, spec: Spec) -> Source: ...

    def toolchain_digest(self) -> str:
        """A digest of all that a library depends on besides its spec."""
        templates, processor = templates_digest(self._template_path), this_processor().features
        return digest((self._compiler.identity, tuple(self._flags), processor, templates))

    def choose(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        return self._tuner.choose(problem)

    def tune(self, problem: Problem[SpecT], trial: Trial[SpecT]) -> Choice[SpecT]:
        return self._tuner.tune(problem, trial, self._build_together)

    def tuned(self) -> Mapping[str, str]:
        return self._tuner.tuned()

    def describe(self) -> dict[str, str]:
        return {
            "compiler": str(self._compiler),
            "flags": " ".join(self._flags),
            "cache": f"{self._cache.folder} (libraries: {len(self._cache.entries())})",
        }

    def _library(self, spec: Spec) -> LibraryT:
        if (library := self._libraries.get(spec)) is not None:
            return library
        # Threads that want one library wait for one build. A forked child has locks of its own.
        with self._building.setdefault((spec, os.getpid()), threading.Lock()):
            if spec not in self._libraries:
                how = self.source(spec), self._compiler, self._flags
                self._libraries[spec] = self._cache.load(spec.template, *how)
        return self._libraries[spec]

    def _build_together(self, specs: Sequence[Any]) -> None:
        pool = ThreadPoolExecutor(self._builders)
        try:
            list(pool.map(self._library, set(specs)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the rest.
