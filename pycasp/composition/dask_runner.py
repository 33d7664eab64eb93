"""Dask: a job's tasks as futures, and partitions that stay in the workers between passes.

Everything is a future that Dask can compute again, so a worker that dies loses nothing.
"""

import contextlib
import functools
import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import distributed
from distributed.comm.core import FatalCommClosedError

from pycasp.composition import tasks
from pycasp.composition.runners import Options
from pycasp.composition.tasks import Entry, JobSpec, Work
from pycasp.composition.workers import Outcome, Payload, decode
from pycasp.errors import BackendError

_CONNECT_SECONDS = 10
_PROCESS = uuid.uuid4().hex
_opening = threading.Lock()


def run(
    job_spec: JobSpec, entries: Sequence[Entry], options: Options
) -> Iterator[tuple[int, bytes]]:
    """Each entry's place and encoded outcome, a task at a time."""
    with _client(options) as client, _explained():
        count, spec = options.count_tasks(len(entries)), _sent(client, tasks.to_text(job_spec))
        lines = (tasks.to_text(entries[k::count]) for k in range(count))
        futures = [client.submit(_run_task, spec, line, pure=False) for line in lines]
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                yield from map(tasks.parse, future.result())
        finally:
            client.cancel(futures)


@contextlib.contextmanager
def cached(
    contents: Callable[[Any], Iterable[Any]], groups: Sequence[Any], options: Options
) -> Iterator[Callable[[Work], Iterator[Outcome]]]:
    """Gives a function that does some work on each group's contents, which are loaded once."""
    with _client(options) as client:
        job = _sent(client, (Payload.of(contents), _PROCESS))
        parts = [client.submit(_load, job, _Opaque(group), pure=False) for group in groups]

        def run(work: Work) -> Iterator[Outcome]:
            with _explained():
                futures = [client.submit(_visit, job, work, part, pure=False) for part in parts]
                for index, (answer,) in enumerate(client.gather(futures)):
                    yield decode(answer, index, groups[index])

        try:
            yield run
        finally:
            client.cancel(parts)


class _Opaque:
    """Hides a value, in which Dask would look for tasks and keys. Dask places tasks by its size."""

    def __init__(self, value: Any, n_bytes: int = 0) -> None:
        self.value, self._n_bytes = value, n_bytes

    def __sizeof__(self) -> int:
        return self._n_bytes


def _sent(client: Any, value: Any) -> Any:
    """Send a value once for all the tasks. If it were scattered, it would die with its worker."""
    return client.submit(functools.partial(_Opaque, value), key=f"pycasp-job-{uuid.uuid4().hex}")


def _run_task(spec: _Opaque, line: str) -> list[bytes]:
    worker, lines = distributed.get_worker(), []
    state = worker.state.tasks[worker.get_current_task()]
    for answer in tasks.run(tasks.from_text(spec.value), line, 1):
        lines.append(answer.encode())
        if state.state == "cancelled" or worker.status.name not in ("running", "paused"):
            raise BackendError("The task was stopped.")
    return lines


def _open(job: _Opaque) -> Callable[[Any], Any]:
    payload, sender = job.value
    if sender == _PROCESS:  # A worker among the caller's threads must not configure it again.
        return pickle.loads(payload.function)  # type: ignore[no-any-return]
    with _opening:
        return tasks.open_once(payload, 1, None)


def _load(job: _Opaque, group: _Opaque) -> _Opaque:
    from dask.sizeof import sizeof

    records = list(tasks.load_partition(functools.partial(_open, job), group.value))
    return _Opaque(records, sizeof([getattr(record, "value", record) for record in records]))


def _visit(job: _Opaque, work: Work, part: _Opaque) -> list[bytes]:
    return tasks.visit_partition(functools.partial(_open, job), work, part.value)


@contextlib.contextmanager
def _client(options: Options) -> Iterator[Any]:
    """Without an address, the client's workers are threads of this process.

    They talk without a network, and run `map`'s items in child processes, as all workers do. Dask's
    status pages listen on loopback.
    """
    with contextlib.ExitStack() as stack:
        target, security = options.address or (None, None)
        target = target or stack.enter_context(
            distributed.LocalCluster(
                n_workers=options.workers,
                threads_per_worker=1,
                processes=False,
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
        )
        try:
            client = distributed.Client(
                target, security=security, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (TypeError, RuntimeError, FatalCommClosedError) as error:  # All three concern TLS.
            raise BackendError(
                f"Cannot connect securely to the Dask scheduler at {target}. Give your Client or "
                "cluster as the address, or name the certificates under distributed.comm.tls in "
                f"Dask's configuration. Dask says: {error}"
            ) from error
        except (OSError, ValueError) as error:
            raise BackendError(
                f"No Dask scheduler answers at {target}: {error}. Start one with `dask scheduler`, "
                "or leave out the address to use this machine."
            ) from error
        with client:
            yield client


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """The user's own errors come back as outcomes, so these are the cluster's."""
    try:
        yield
    except Exception as error:
        raise BackendError(
            f"The Dask job failed: {type(error).__name__}: {error}. Its workers need this release "
            "of PyCASP and of Python, and their logs may say more."
        ) from error
