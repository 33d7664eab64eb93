"""What PyCASP raises and warns with, besides ValueError for bad data and OSError for files."""

import inspect
import os
import warnings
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
    """NumPy runs, as there is no working compiler. A `map` gathers its nodes' into one."""


def warn(message: str, category: type[PyCASPWarning] = PyCASPWarning) -> None:
    """Issue a PyCASPWarning that points at the line where the user's code called PyCASP."""
    ours = __file__.removesuffix(os.sep + "errors.py") + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
