"""Keeping OpenMP from hanging in a forked child.

A child has OpenMP's record of its threads but not the threads, and would wait for them for ever.
So the parent stops them before it forks. Where that cannot be done, or was not, the child and its
own children use one thread.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

_STAT = Path("/proc/self/stat")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

threads_would_hang = False
_stoppers: list[Callable[[], bool]] = []
_stopped = True


def guard(stop_threads: Callable[[], bool]) -> None:
    """Have `stop_threads` called before every fork. It returns whether the threads stopped."""
    if not _stoppers and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_in_child)
    _stoppers.append(stop_threads)


def look_for_inherited_threads() -> None:
    """Call this before loading OpenMP. Another library may have used it, in an unguarded parent."""
    global threads_would_hang
    if not _stoppers and _was_forked():
        try:
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)  # LLVM's starts afresh in a child.
        except OSError:
            return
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
