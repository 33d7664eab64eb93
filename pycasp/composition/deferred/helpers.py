"""Processes that take chains off this one's threads.

Decoding, and training a small model, are mostly Python, and threads take turns at that. A helper
takes half a second to start, so none is started until chains that it could take have cost as much.
Whatever goes wrong in one, its chain is simply run here.
"""

import atexit
import contextlib
import os
import queue
import threading

from pycasp import config
from pycasp.backends.device import DeviceArray
from pycasp.composition.deferred.helper import Helper
from pycasp.composition.deferred.improving import Chain

WORTH_STARTING, WORTH_SENDING = 0.25, 0.001  # Seconds: of all chains so far, and of each.
_IDLE_SECONDS, _MAX_HELPERS = 60, 16
_ON_HOST = (None, "auto", "openmp", "numpy")


class Helpers:
    """They last from one block to the next, until they are idle or the configuration changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: queue.SimpleQueue[Helper] = queue.SimpleQueue()
        self._settings: object = None
        self._seconds: dict[tuple[str, ...], float] = {}  # That the last chain of each kind took.
        self._total, self._n_wanted, self._are_started = 0.0, 0, False
        self._timer: threading.Timer | None = None

    def begin(self, n_cores: int) -> None:
        """Before a batch."""
        every = [config.settings(component) for component in config.COMPONENTS]
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._settings != (settings := (every, n_cores, os.getpid())):
                self.close()
            are_usable = all(each.backend in _ON_HOST and not each.autotune for each in every)
            self._settings = settings
            self._n_wanted = min(n_cores, _MAX_HELPERS) * (
                are_usable and n_cores > 1 and os.name == "posix"
            )

    def end(self) -> None:
        if self._are_started:
            self._timer = threading.Timer(_IDLE_SECONDS, self.close)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        idle, self._idle = self._idle, queue.SimpleQueue()
        self._are_started, self._total = False, 0
        while not idle.empty():
            idle.get().close()

    def note(self, chain: Chain) -> None:
        """One that has just run."""
        if self._n_wanted and _is_portable(chain):
            seconds = sum(task.record.end - task.record.start for task in chain)
            with self._lock:
                self._seconds[_kind(chain)] = seconds
                self._total += seconds * (seconds >= WORTH_SENDING)
                if self._total >= WORTH_STARTING and not self._are_started:
                    self._are_started = True
                    for _ in range(self._n_wanted):
                        threading.Thread(target=self._start, args=[self._idle], daemon=True).start()

    def perform(self, chain: Chain, worker: str) -> bool:
        """Whether a helper has done it."""
        idle, seconds = self._idle, self._seconds.get(_kind(chain), 0)
        if not (self._n_wanted and seconds >= WORTH_SENDING and _is_portable(chain)):
            return False
        try:
            helper = idle.get_nowait()
        except queue.Empty:
            return False
        try:
            is_done = helper.perform(chain, worker)
        except Exception:  # It has died, or an argument cannot be pickled.
            helper.close()
            return False
        idle.put(helper)
        return is_done

    def _start(self, idle: "queue.SimpleQueue[Helper]") -> None:
        with contextlib.suppress(OSError, EOFError):
            idle.put(Helper())


def _kind(chain: Chain) -> tuple[str, ...]:
    return tuple(task.record.name for task in chain)


def _is_portable(chain: Chain) -> bool:
    values = (cell.value for task in chain for cell in task.inputs)
    return all(task.is_portable for task in chain) and not any(
        isinstance(value, DeviceArray) or getattr(value, "_backend", None) not in _ON_HOST
        for value in values
    )


helpers = Helpers()
atexit.register(helpers.close)
