"""The runner that needs no mrjob: in this process, or in supervised ones beside it."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from pycasp.composition.mapreduce import node
from pycasp.composition.mapreduce.outcome import Outcome, attempt
from pycasp.composition.mapreduce.staging import localised, staged, uris_in
from pycasp.composition.mapreduce.task import Entry, JobSpec, Supervisor


def here(
    function: Callable[[Any], Any], items: Mapping[int, Any], hadoop: list[str] | None
) -> Iterator[Outcome]:
    copies = staged([uris_in(item) for item in items.values()], hadoop)
    for own, (index, item) in zip(copies, items.items(), strict=True):
        outcome = attempt(lambda pair: function(localised(*pair)), index, (item, own))
        yield replace(outcome, item=item)


def beside(
    job_spec: JobSpec, entries: Sequence[Entry], n_workers: int
) -> Iterator[tuple[int, bytes]]:
    """Each entry's place and encoded outcome, as it is finished."""
    idle: queue.SimpleQueue[Supervisor] = queue.SimpleQueue()

    def process(entry: Entry) -> tuple[int, bytes]:
        supervisor = idle.get()
        try:
            (answer,) = (supervisor.process(entry.item, c) for c in staged([entry.uris], hadoop))
            return entry.place, answer
        finally:
            idle.put(supervisor)

    hadoop, waiting = job_spec.hadoop, iter(entries)
    with contextlib.ExitStack() as stack:
        supervisors = []
        for _ in range(n_workers):
            variables = stack.enter_context(node.share(job_spec.threads or 1))
            if n_workers == 1:  # It has the machine to itself, so the configured GPU stands.
                variables.pop(node.GPUS, None)
            supervisors.append(Supervisor(job_spec, variables))
            stack.callback(supervisors[-1].close)
            idle.put(supervisors[-1])
        pool = ThreadPoolExecutor(n_workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        for supervisor in supervisors:
            stack.callback(supervisor.cancel)

        running = {pool.submit(process, e) for e in itertools.islice(waiting, 4 * n_workers)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            running |= {pool.submit(process, e) for e in itertools.islice(waiting, len(done))}
            yield from (future.result() for future in done)
