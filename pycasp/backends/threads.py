"""How many threads to use, and how they share the cores with BLAS and with other programs."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from threadpoolctl import ThreadpoolController

_CGROUPS = Path("/sys/fs/cgroup")

# For GCC's run-time library, in turns of a loop (about 0.1 ms), and for LLVM's, in milliseconds.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}


def available_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota() or cores or 1)


def _quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        try:
            quota, period = " ".join((_CGROUPS / name).read_text() for name in names).split()
            if int(quota) > 0:  # No limit is "max" in v2, and -1 in v1.
                return math.ceil(int(quota) / int(period))
        except (OSError, ValueError):
            continue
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
