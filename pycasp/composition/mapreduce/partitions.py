"""Contents that an engine keeps in its own processes, between one pass over them and the next."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pycasp.composition.mapreduce import task
from pycasp.composition.mapreduce.payload import Payload
from pycasp.composition.mapreduce.worker import Outcome, attempt, decode, encode

Work = Callable[[Iterable[Any]], Any]
Opener = Callable[[], Callable[[Any], Any]]
"""Makes the process like the caller's, and gives the function that loads a group."""

# Such a process serves many tasks, so it keeps its share of the node, and its payload.
_held = contextlib.ExitStack()
_shared: dict[str, str] = {}
_opened: list[tuple[Payload, Callable[[Any], Any]]] = []


def load(opener: Opener, group: Any) -> Iterator[Outcome | bytes]:
    """The group's contents as outcomes, and then any failure, encoded.

    An engine would answer an exception with more attempts, and then with its own stack trace.
    """

    def contents() -> Iterator[Any]:
        yield from opener()(group)

    stream = contents()
    while (outcome := attempt(lambda _: next(stream, None), 0, None)).value is not None:
        yield outcome
    if outcome.error is not None:
        yield encode(outcome)


def visit(opener: Opener, work: Work, records: Iterable[Outcome | bytes]) -> list[bytes]:
    """The encoded outcome of some work on what `load` gave."""
    issued: list[Warning] = []

    def contents() -> Iterator[Any]:
        opener()
        for record in records:
            outcome = decode(record, 0, None) if isinstance(record, bytes) else record
            if outcome.error is not None:
                raise outcome.error
            issued.extend(outcome.warnings)
            yield outcome.value

    outcome = attempt(work, 0, contents())
    return [encode(replace(outcome, warnings=(*issued, *outcome.warnings)))]


def opened(payload: Payload, threads: int, gpus: list[str] | None) -> Callable[[Any], Any]:
    if not _shared:
        _shared.update(_held.enter_context(task.node_share(threads, gpus)))
        os.environ.update(_shared)
    if not _opened or _opened[0][0] != payload:
        _opened[:] = [(payload, payload.open(has_own_gpu=task.GPUS in _shared))]
    return _opened[0][1]
