"""What PyCASP raises and warns with, besides ValueError for bad data and OSError for files."""

import contextlib
import inspect
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class PyCASPError(Exception):
    """A fault in the configuration, the compiler or the device."""


class ConfigurationError(PyCASPError):
    """A setting is unknown, or has a value that cannot be used."""


class BackendError(PyCASPError):
    """The back end or the runner that was asked for cannot run here."""


class CompilerError(BackendError):
    """There is no compiler, or a kernel failed to build or to load."""


class MapError(PyCASPError):
    """Some items of a `map` failed. The rest were done."""

    results: list[Any]
    """In the order of the data, with None for each failure."""
    failures: list[Any]
    """Their `Outcome`s."""

    def __init__(self, message: str, results: list[Any], failures: list[Any]) -> None:
        super().__init__(message)
        self.results, self.failures = results, failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.results, self.failures)


class FormatError(ValueError):
    """A file is in none of the formats that were looked for, as against in one and damaged."""


class PyCASPWarning(UserWarning):
    """The work goes on, but not quite as asked: on a slower back end, say."""


class FallbackWarning(PyCASPWarning):
    """`auto` could not use the fastest back end. A `map` gathers its nodes' into one."""


def how_to_install(extra: str) -> str:
    """The sentence that ends an error about a missing optional package."""
    return f'In your clone of PyCASP, run: pip install ".[{extra}]"'


def warn(message: str, category: type[PyCASPWarning] = PyCASPWarning) -> None:
    """Issue a PyCASPWarning that points at the line where the user's code called PyCASP."""
    ours = __file__.removesuffix(os.sep + "errors.py") + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class _Recorder:
    """Stands in for `warnings.showwarning` while any thread is recording."""

    def __init__(self) -> None:
        self._lock, self._show = threading.Lock(), warnings.showwarning
        self._records: dict[int, list[dict[object, Warning]]] = {}  # A stack for each thread.

    def __call__(self, message: Any, category: Any, *place: Any, **more: Any) -> None:
        if stack := self._records.get(threading.get_ident()):
            warning = message if isinstance(message, Warning) else category(message)
            stack[-1].setdefault((category, str(message), *place[:2]), warning)
            _forget_shown()
        else:
            self._show(message, category, *place, **more)

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[object, Warning]]:
        thread, record = threading.get_ident(), dict[object, Warning]()
        with self._lock:
            if warnings.showwarning is not self:
                self._show, warnings.showwarning = warnings.showwarning, self
            self._records.setdefault(thread, []).append(record)
        _forget_shown()
        try:
            yield record
        finally:
            with self._lock:
                self._records[thread].pop()
                if not self._records[thread]:
                    del self._records[thread]
                if not self._records and warnings.showwarning is self:
                    warnings.showwarning = self._show


class _Unused(Warning):
    pass


def _forget_shown() -> None:
    """Python shows a warning once from each line, until its filters are touched."""
    warnings.simplefilter("default", _Unused, append=True)


recorded_warnings = _Recorder().recording
"""A block whose warnings are kept, each once, instead of being shown.

Unlike `warnings.catch_warnings`, it leaves those of other threads alone.
"""
