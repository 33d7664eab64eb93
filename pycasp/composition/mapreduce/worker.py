"""The process in which the user's function runs, and the outcomes that it sends back.

A crash or a hang there costs only one item. It is sent a payload and then items, on standard input,
and answers each on standard output.
"""

import contextlib
import faulthandler
import os
import pickle
import platform
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import IO, Any

import cloudpickle

from pycasp.composition.mapreduce import changes
from pycasp.composition.mapreduce.payload import Copies, localised
from pycasp.errors import PyCASPWarning, recorded_warnings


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


def send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def listen(pipe: IO[bytes], at_end: Callable[[], Any]) -> "queue.SimpleQueue[Any]":
    """The messages from a pipe as they come, and last of all what `at_end` gives."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def relay() -> None:
        with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(pipe))
        messages.put(at_end())

    threading.Thread(target=relay, daemon=True).start()
    return messages


def kill_group(leader: int) -> None:
    """End a worker, and any compiler or other program that it has started."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)


def main() -> None:
    # The pipes move aside, so that nothing which the function prints or reads can touch them.
    requests = listen(os.fdopen(os.dup(0), "rb"), at_end=lambda: kill_group(os.getpid()))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("always", PyCASPWarning)

    payload, has_own_gpu = requests.get()
    opened = attempt(lambda _: payload.open(has_own_gpu=has_own_gpu), 0, None)

    def run(request: tuple[bytes, Copies]) -> Any:
        if opened.error is not None:
            raise opened.error
        watch = changes.Watch(item := pickle.loads(request[0]))
        shared = [(model, model._twin()) for model in changes.models_bound_to(opened.value)]
        value = opened.value(localised(item, request[1]))
        for model, before in shared:
            if not model._is_same(before):
                vars(model).update(vars(before))
                raise ValueError(
                    f"The function changed a copy of the {type(model).__name__} that all the "
                    "items share. Put a model in each item, or run it with one worker."
                )
        return value, watch.changes()

    send(answers, b"ready")
    while request := requests.get():
        answer = encode(attempt(run, 0, request))
        sys.stdout.flush()
        send(answers, answer)
