"""One task: its share of the node, and its items, given in turn to a supervised worker.

An engine sees only lines of text: one in for a task, and one out for each item.
"""

import base64
import contextlib
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from pycasp.composition.mapreduce import worker
from pycasp.composition.mapreduce.payload import Copies, Payload, staged
from pycasp.composition.mapreduce.worker import Outcome, encode

GPUS = "CUDA_VISIBLE_DEVICES"

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MAX_SLOTS = 4096


_LOOK_SECONDS = 0.2
_EXIT_SECONDS = 5


@contextlib.contextmanager
def node_share(threads: int, gpus: list[str] | None = None) -> Iterator[dict[str, str]]:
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


class Entry(NamedTuple):
    place: int
    item: bytes
    uris: list[str]


@dataclass(frozen=True)
class JobSpec:
    """The same for every task of a job."""

    payload: Payload
    timeout: float | None
    status_seconds: float
    hadoop: list[str] | None
    threads: int | None
    """None leaves that to the engine."""


def to_text(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def from_text(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def run(job_spec: JobSpec, line: str, threads: int, gpus: list[str] | None = None) -> Iterator[str]:
    """`threads` and `gpus` are what the engine has granted."""
    entries: list[Entry] = from_text(line.rpartition("\t")[2])  # Hadoop puts a key in front.
    copies = staged([entry.uris for entry in entries], job_spec.hadoop)
    with (
        node_share(job_spec.threads or threads, gpus) as variables,
        contextlib.closing(Supervisor(job_spec, variables)) as supervisor,
    ):
        for own, entry in zip(copies, entries, strict=True):
            answer = supervisor.process(entry.item, own)
            yield f"{entry.place}\t{base64.b64encode(answer).decode()}"


def parse(line: bytes) -> tuple[int, bytes]:
    """An item's place and its encoded outcome, from a line that `run` gave."""
    place, answer = line.split()
    return int(place), base64.b64decode(answer)


class Supervisor:
    """Keeps a worker process, whose environment has these variables besides."""

    def __init__(self, job_spec: JobSpec, variables: dict[str, str]) -> None:
        self._job_spec, self._variables = job_spec, variables
        self._child: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False

    def process(self, item: bytes, copies: Copies) -> bytes:
        """The encoded outcome. A crash gets a second try, as the cause may lie in another job."""
        try:
            try:
                return self._ask((item, copies), self._job_spec.timeout)
            except ChildProcessError:
                return self._ask((item, copies), self._job_spec.timeout)
        except (ChildProcessError, TimeoutError) as error:
            return encode(Outcome(0, None, error=error.with_traceback(None)))

    def cancel(self) -> None:
        """From any thread: make `process` give up."""
        self._is_cancelled = True

    def close(self) -> None:
        if self._child is not None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._send(None)
                self._child.wait(_EXIT_SECONDS)
            self._kill()

    def _ask(self, request: Any, timeout: float | None) -> bytes:
        if self._child is None:
            self._start()
        try:
            with contextlib.suppress(BrokenPipeError):
                self._send(request)
            answer = self._wait(timeout)
        except BaseException:
            self._kill()
            raise
        if answer is None:
            raise ChildProcessError(_cause_of_death(self._kill()))
        return answer

    def _start(self) -> None:
        self._child = child = subprocess.Popen(
            [sys.executable, "-c", f"import {worker.__name__} as worker; worker.main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(sys.executable).parent,  # Python would import from the working folder.
            env=os.environ | self._variables,
            start_new_session=True,
        )
        self._requests = cast("IO[bytes]", child.stdin)
        self._answers = worker.listen(cast("IO[bytes]", child.stdout), at_end=lambda: None)
        self._ask((self._job_spec.payload, GPUS in self._variables), None)

    def _send(self, message: Any) -> None:
        worker.send(self._requests, message)

    def _wait(self, timeout: float | None) -> bytes | None:
        """None if the worker has died, though a child of its own may be keeping the pipe open."""
        assert self._child is not None
        deadline = time.monotonic() + (timeout or math.inf)
        while not self._is_cancelled and (left := deadline - time.monotonic()) > 0:
            had_died = self._child.poll() is not None
            try:
                answer: bytes | None = self._answers.get(timeout=min(left, _LOOK_SECONDS))
            except queue.Empty:
                answer = None
                if not had_died:
                    continue
            if answer is None:  # Let it finish dying, so that the cause is its own.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(_EXIT_SECONDS)
            return answer
        raise TimeoutError(f"It was stopped after the time-out of {timeout or 0:g} s.")

    def _kill(self) -> int:
        child, self._child = self._child, None
        assert child is not None
        worker.kill_group(child.pid)
        with contextlib.suppress(OSError):
            self._requests.close()
        return child.wait()


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"Its process exited with status {status}, twice."
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    hint = " It may have run out of memory." if name == "SIGKILL" else ""
    return f"Its process was killed by {name}, twice.{hint}"
