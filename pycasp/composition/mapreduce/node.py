"""A task's share of its node: some of the cores, and one of the GPUs."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

GPUS = "CUDA_VISIBLE_DEVICES"

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MAX_SLOTS = 4096


@contextlib.contextmanager
def share(threads: int, gpus: list[str] | None = None) -> Iterator[dict[str, str]]:
    """The environment variables that hold a process to it. `gpus` are any that it was granted."""
    variables = dict.fromkeys(_THREAD_COUNTS, str(threads))
    if os.environ.get("HOME") == "/home/":  # YARN's default, where no cache can be written.
        import pwd

        with contextlib.suppress(KeyError):
            variables["HOME"] = pwd.getpwuid(os.getuid()).pw_dir
    with contextlib.ExitStack() as held:
        if gpus := gpus or _visible_gpus():
            variables[GPUS] = gpus[held.enter_context(_slot()) % len(gpus)]
        yield variables


def _visible_gpus() -> list[str]:
    if GPUS in os.environ:
        return [name for name in os.environ[GPUS].split(",") if name]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.split()


@contextlib.contextmanager
def _slot() -> Iterator[int]:
    """The lowest number that no other task on this node holds, whichever job or user it is of.

    It is held as the name of a socket that accepts nothing. Linux frees that when the process ends,
    however it ends, and it needs no folder that all the tasks can write.
    """
    if sys.platform == "linux":
        with socket.socket(socket.AF_UNIX) as claim:
            for number in range(_MAX_SLOTS):
                try:
                    claim.bind(f"\0pycasp-gpu-slot-{number}")
                except OSError:
                    continue
                yield number
                return
    yield os.getpid()
