"""How many threads to use, how they share the cores, and how they survive a fork."""

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from pycasp import config

_CGROUPS = Path("/sys/fs/cgroup")

# For GCC's run-time library, in turns of a loop (about 0.1 ms), and for LLVM's, in milliseconds.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}

PIECE_BYTES = 1 << 21
"""Enough to be worth a thread, when copying or hashing."""
_MAX_MEMORY_THREADS, _MIN_PIECES = 8, 8  # More threads gain little, and fewer pieces nothing.


def available_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota(_CGROUPS) or cores or 1)


def thread_count() -> int:
    """What the configuration asks for, or else one for each core."""
    return config.settings().threads or available_cores()


@contextlib.contextmanager
def memory_threads(n_pieces: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` for work that is bound by memory and lets go of the GIL. Its threads end with it."""
    count = min(thread_count(), _MAX_MEMORY_THREADS) if n_pieces >= _MIN_PIECES else 1
    if count == 1 or not threading.main_thread().is_alive():  # Then Python starts no more pools.
        yield map
        return
    with ThreadPoolExecutor(count) as pool:
        yield pool.map


@functools.cache
def _quota(cgroups: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            if int(quota) > 0:  # No limit is "max" in v2, and -1 in v1.
                return math.ceil(int(quota) / int(period))
    return None


@contextlib.contextmanager
def brief_spinning() -> Iterator[None]:
    """If OpenMP starts inside this block, its waiting threads will soon sleep.

    By default they spin for milliseconds, on a core that the thread they wait for may need: two
    diarizations on two cores then each take twenty times as long as one. The only control is the
    environment at start-up. It is put back afterwards, and a user's own setting is left alone.
    """
    chosen = any(name in os.environ for name in (*_BRIEF_SPIN, "OMP_WAIT_POLICY"))
    ours = {} if chosen else _BRIEF_SPIN
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)


class Cores:
    """Shares cores between tasks and the threads of their kernels, so that none has two at once.

    A task holds one core. For the length of a kernel it borrows its share of those that are idle.
    """

    def __init__(self, count: int) -> None:
        self._count = self._n_free = count
        self._n_tasks = 0
        self._freed = threading.Condition()
        self.is_cancelled = False

    @contextlib.contextmanager
    def task(self, takes_all: bool) -> Iterator[None]:
        wanted = self._count if takes_all else 1
        with self._freed:
            self._n_tasks += 1
            self._freed.wait_for(lambda: self._n_free >= wanted)
            self._n_free -= wanted
        token = shared_cores.set(None if takes_all else self)
        try:
            yield
        finally:
            shared_cores.reset(token)
            self._give_back(wanted, n_tasks=1)

    @contextlib.contextmanager
    def borrowed(self, wanted: int) -> Iterator[int]:
        """Borrow idle cores for one kernel, and yield the number of threads that it may use."""
        if self.is_cancelled:
            raise KeyboardInterrupt
        with self._freed:
            more = min(wanted - 1, self._n_free, self._count // self._n_tasks - 1)
            self._n_free -= (more := max(more, 0))
        try:
            yield 1 + more
        finally:
            if more:
                self._give_back(more)

    def _give_back(self, count: int, n_tasks: int = 0) -> None:
        with self._freed:
            self._n_free, self._n_tasks = self._n_free + count, self._n_tasks - n_tasks
            self._freed.notify_all()


shared_cores: ContextVar[Cores | None] = ContextVar("pycasp.cores", default=None)
"""The cores that the running deferred task shares with the others."""


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_limit_in_force = threading.Lock()


@contextlib.contextmanager
def blas_threads(limit: int) -> Iterator[None]:
    """Hold BLAS to `limit` threads, unless it is being held already.

    The limit is the whole process's. Were two Python threads each to set and restore it, the
    later could restore the earlier one's limit for good.
    """
    if not _limit_in_force.acquire(blocking=False):
        yield
        return
    try:
        current = [library.num_threads for library in _blas().lib_controllers]
        with _blas().limit(limits=min([limit, *current])):
            yield
    finally:
        _limit_in_force.release()


def single_threaded_blas() -> contextlib.AbstractContextManager[None]:
    """A block in which BLAS wakes no threads. They would spin on, where a kernel wants to run."""
    return blas_threads(1)


# A forked child has OpenMP's record of its threads but not the threads, and would wait for them for
# ever. So the parent stops them before it forks. Where that cannot be done, or was not, the child
# and its own children use one thread.

_STAT = Path("/proc/self/stat")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

threads_would_hang = False
_stoppers: list[Callable[[], bool]] = []
_stopped = True


def stop_before_fork(stop_threads: Callable[[], bool]) -> None:
    """Have `stop_threads` called before every fork. It returns whether the threads stopped."""
    if not _stoppers and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_in_child)
    _stoppers.append(stop_threads)


def detect_inherited_threads() -> None:
    """Call this before loading OpenMP. Another library may have used it, in an unguarded parent."""
    global threads_would_hang
    if not _stoppers and _was_forked():
        with contextlib.suppress(OSError):
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)  # LLVM's starts afresh in a child.
            threads_would_hang = True


def _was_forked() -> bool:
    try:
        fields_after_name = _STAT.read_bytes().rpartition(b")")[2].split()
        return bool(int(fields_after_name[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


def _before_fork() -> None:
    global _stopped
    # Stopping inherited threads would wait for them too.
    _stopped = not threads_would_hang and all(stop() for stop in _stoppers)


def _in_child() -> None:
    global threads_would_hang
    threads_would_hang = not _stopped
