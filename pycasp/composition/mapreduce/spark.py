"""What runs in Spark's executors: a task of a job, and the passes of a session."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pycasp.composition.mapreduce import node, task
from pycasp.composition.mapreduce.outcome import Outcome, attempt, decode, encode
from pycasp.composition.mapreduce.payload import Payload

# Spark keeps a Python process for many tasks, so it keeps its share of the node, and its payload.
_held = contextlib.ExitStack()
_shared: dict[str, str] = {}
_opened: list[tuple[Payload, Callable[[Any], Any]]] = []


def run_task(job_spec: Any, line: str) -> Iterator[str]:
    """`job_spec` is a broadcast of its text."""
    return task.run(task.from_text(job_spec.value), line, *_granted())


def load(payload: Any, group: Any) -> Iterator[Outcome | bytes]:
    """The group's contents as outcomes, and then any failure, encoded.

    Spark would answer an exception with more attempts, and then with a Java stack trace.
    """

    def contents() -> Iterator[Any]:
        yield from _open(payload.value)(group)

    stream = contents()
    while (outcome := attempt(lambda _: next(stream, None), 0, None)).value is not None:
        yield outcome
    if outcome.error is not None:
        yield encode(outcome)


def visit(
    payload: Any, work: Callable[[Iterable[Any]], Any], records: Iterable[Outcome | bytes]
) -> list[bytes]:
    """The encoded outcome of some work on what `load` gave."""
    issued: list[Warning] = []

    def contents() -> Iterator[Any]:
        _open(payload.value)
        for record in records:
            outcome = decode(record, 0, None) if isinstance(record, bytes) else record
            if outcome.error is not None:
                raise outcome.error
            issued.extend(outcome.warnings)
            yield outcome.value

    outcome = attempt(work, 0, contents())
    return [encode(replace(outcome, warnings=(*issued, *outcome.warnings)))]


def _open(payload: Payload) -> Callable[[Any], Any]:
    if not _shared:
        _shared.update(_held.enter_context(node.share(*_granted())))
        os.environ.update(_shared)
    if not _opened or _opened[0][0] != payload:
        _opened[:] = [(payload, payload.open(has_own_gpu=node.GPUS in _shared))]
    return _opened[0][1]


def _granted() -> tuple[int, list[str] | None]:
    """This task's cores and any GPUs."""
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    return max(int(context.cpus()), 1), None if gpus is None else list(gpus.addresses)
