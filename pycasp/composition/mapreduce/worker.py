"""The process in which the user's function runs, so that a crash or a hang costs only one item.

It is sent a payload and then items, on standard input, and answers each on standard output.
"""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import IO, Any

from pycasp.composition.mapreduce.outcome import attempt, encode
from pycasp.composition.mapreduce.staging import Copies, localised
from pycasp.errors import PyCASPWarning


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
        return opened.value(localised(pickle.loads(request[0]), request[1]))

    send(answers, b"ready")
    while request := requests.get():
        answer = encode(attempt(run, 0, request))
        sys.stdout.flush()
        send(answers, answer)


if __name__ == "__main__":
    main()
