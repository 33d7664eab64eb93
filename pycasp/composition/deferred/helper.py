"""One helper process, and what it is sent. Arrays go straight from memory to its socket."""

import contextvars
import os
import pickle
import socket
import subprocess
import sys
import warnings
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import pycasp
from pycasp import config
from pycasp.backends import threads
from pycasp.composition.deferred.improving import Chain
from pycasp.composition.deferred.performing import perform
from pycasp.composition.deferred.tasks import Cell, Task

_SOCKET_BYTES = 4 << 20
# Each chain frees what the next needs, and fresh pages cost more than a small model does.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class Helper:
    """It ends when its socket is closed. Methods raise OSError or EOFError if it has died."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        for each in (ours, theirs):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        # With as many threads as we have, it makes the same choices of kernel. It uses only one.
        n_threads = threads.thread_count()
        variables = {"OMP_NUM_THREADS": str(n_threads), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as h; h.main({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=Path(sys.executable).parent,  # Python would import from the working folder.
                env=_KEEP_MEMORY | dict(os.environ) | variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection, self._owner = Connection(ours.detach()), os.getpid()
        _send(self._connection, config.as_mapping())
        if _received(self._connection) != pycasp.__file__:
            raise OSError("The helper has another PyCASP.")

    def perform(self, chain: Chain, worker: str) -> bool:
        """False if a task failed or warned. Then nothing is kept."""
        _send(self._connection, [_sendable(task, chain) for task in chain])
        if (answers := _received(self._connection)) is None:
            return False
        for task, (record, *values) in zip(chain, answers, strict=True):
            task.record.start, task.record.end = record.start, record.end
            task.record.worker = f"{worker}'s helper"
            for cell, value in zip(_outputs(task), values, strict=True):
                cell.value = value
        return True

    def close(self) -> None:
        self._connection.close()
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    for name in config.OWN_VARIABLES:
        os.environ.pop(name, None)
    config.configure(_received(connection))
    warnings.simplefilter("always")
    pycasp.GMM, pycasp.mfcc, pycasp.load_audio  # noqa: B018 (They are imported on first use.)
    _send(connection, pycasp.__file__)
    with threads.Cores(1).task(takes_all=False):
        while True:
            _send(connection, _answers(_received(connection)))


def _answers(tasks: list[tuple[Task, bool]]) -> list[tuple[Any, ...]] | None:
    answers = []
    for task, is_wanted in tasks:
        contextvars.copy_context().run(perform, task, "")
        if task.error is not None or task.warnings:  # The program's own filters must see those.
            return None
        result, *versions = (cell.value for cell in _outputs(task))
        answers.append((task.record, result if is_wanted else None, *versions))
    return answers


def _sendable(task: Task, chain: Chain) -> tuple[Task, bool]:
    """With whether anything outside the chain wants its result."""
    n_inside = sum(cell is task.result for each in chain for cell in each.inputs)
    versions = [(None, old, new) for _, old, new in task.versions]
    own = replace(task, versions=versions, context=None)  # type: ignore[arg-type]
    return own, task.result.is_held or task.result.n_readers > n_inside


def _outputs(task: Task) -> list[Cell]:
    return [task.result, *(new for *_, new in task.versions)]


def _send(connection: Connection, value: Any) -> None:
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes > 1 << 14:
            large.append(raw)
        return raw.nbytes <= 1 << 14

    head = pickle.dumps(value, 5, buffer_callback=is_small)
    connection.send((head, [view.nbytes for view in large]))
    for view in large:
        while view:
            view = view[os.write(connection.fileno(), view) :]


def _received(connection: Connection) -> Any:
    head, sizes = connection.recv()
    buffers = [np.empty(size, np.uint8).data for size in sizes]
    for view in buffers:
        while view:
            if not (count := os.readv(connection.fileno(), [view])):
                raise EOFError
            view = view[count:]
    return pickle.loads(head, buffers=buffers)
