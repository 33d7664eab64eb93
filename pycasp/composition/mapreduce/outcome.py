"""What became of one item, and how that crosses from one process to another."""

import contextlib
import pickle
import platform
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from pycasp.errors import recorded_warnings


@dataclass(frozen=True)
class Outcome:
    index: int
    """The item's place in the data."""
    item: Any
    value: Any = None
    error: Exception | None = None
    warnings: tuple[Warning, ...] = ()
    node: str = field(default_factory=platform.node)


class RemoteTraceback(Exception):
    """Stands as the cause of an error from another process, to show where it was raised."""


def attempt(function: Callable[[Any], Any], index: int, item: Any) -> Outcome:
    value, failure = None, None
    with recorded_warnings() as caught:
        try:
            value = function(item)
        except Exception as error:
            failure = error
        except SystemExit as error:
            failure = RuntimeError(f"The function called exit({error.code!r}).")
    return Outcome(index, item, value, failure, tuple(caught.values()))


def encode(outcome: Outcome) -> bytes:
    """Without the item, which the caller has."""
    error, trace = outcome.error, ""
    if error is not None:
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        error = _portable(error, RuntimeError)
    issued = tuple(_portable(warning, UserWarning) for warning in outcome.warnings)
    try:
        return bytes(cloudpickle.dumps((outcome.value, error, trace, issued, outcome.node)))
    except Exception as cause:
        error = ValueError(f"The result cannot be pickled: {cause}. Return plain values or arrays.")
        return encode(replace(outcome, value=None, error=error))


def decode(
    message: bytes, index: int, item: Any, loads: Callable[[bytes], Any] = pickle.loads
) -> Outcome:
    try:
        value, error, trace, issued, node = loads(message)
        if trace:
            error.__cause__ = RemoteTraceback(f"on {node}\n{trace}")
    except Exception as cause:
        return Outcome(index, item, error=ValueError(f"The result cannot be unpickled: {cause}."))
    return Outcome(index, item, value, error, issued, node)


def _portable(error: Exception, stand_in: type[Exception]) -> Exception:
    """An exception whose constructor does not take its own `args` is lost in pickling."""
    with contextlib.suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return stand_in(f"{type(error).__name__}: {error}")
