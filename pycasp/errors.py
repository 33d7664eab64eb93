"""What PyCASP raises and warns with, besides ValueError for bad data and OSError for files."""

import inspect
import os
import warnings


class PyCASPError(Exception):
    """A fault in the configuration, the compiler or the device."""


class ConfigurationError(PyCASPError):
    """A setting is unknown, or has a value that cannot be used."""


class BackendError(PyCASPError):
    """The back end that was asked for cannot run here."""


class CompilerError(BackendError):
    """There is no compiler, or a kernel failed to build or to load."""


class FormatError(ValueError):
    """A file is in none of the formats that were looked for, as against in one and damaged."""


class PyCASPWarning(UserWarning):
    """The work goes on, but not quite as asked: on a slower back end, say."""


def warn(message: str) -> None:
    """Issue a PyCASPWarning that points at the line where the user's code called PyCASP."""
    ours = __file__.removesuffix(os.sep + "errors.py") + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PyCASPWarning, stacklevel=level)
