"""A task of a `map`: some of its items, done in turn on one node, with a share of that node.

An engine sees only lines of text: one line goes into a task, and one comes out for each item. The
task hands each item to a worker process. Only the partitions of a distributed training run in the
engine's own processes, which keep them in memory from one pass to the next.
"""

import base64
import contextlib
import functools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pycasp.composition.changes import SharedValues, Watch, parts_of
from pycasp.composition.workers import Outcome, Payload, Worker, attempt, decode, encode
from pycasp.errors import PyCASPWarning
from pycasp.io.files import fetch_from_hdfs, is_hdfs

GPUS = "CUDA_VISIBLE_DEVICES"

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MAX_SLOTS = 4096
_ITEMS_AT_ONCE = 16  # They share the start of a JVM, and the node's temporary folder.

_Copies = Mapping[str, str | OSError]
"""For each HDFS file that an item names, the path of its copy or the reason why there is none."""


class Entry(NamedTuple):
    place: int
    item: bytes
    """A pickle of the item and of the number of its parts."""
    uris: list[str]


@dataclass(frozen=True)
class JobSpec:
    """What is the same for every task of a job."""

    payload: Payload
    timeout: float | None
    status_seconds: float
    hadoop: list[str] | None
    threads: int | None
    """None leaves the number to the engine."""
    is_seeded: bool = False
    """Whether the program has called `np.random.seed`."""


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
    """Keeps a worker for a job's items, with these variables added to its environment."""

    def __init__(self, job_spec: JobSpec, variables: dict[str, str]) -> None:
        self._job_spec, self._variables = job_spec, variables
        self._worker: Worker | None = None
        self._is_cancelled = False

    def process(self, item: bytes, copies: _Copies) -> bytes:
        """The encoded outcome. A crash gets a second try, as its cause may lie in another job."""
        failure: OSError
        for _ in range(2):
            try:
                answer: bytes = self._ready_worker().ask((item, copies), self._job_spec.timeout)
                return answer
            except ChildProcessError as error:
                failure = ChildProcessError(f"{error} It was tried twice.")
            except TimeoutError as error:
                failure = error.with_traceback(None)
                break
        return encode(Outcome(0, None, error=failure))

    def cancel(self) -> None:
        """Make `process` give up. Any thread may call this."""
        self._is_cancelled = True
        if self._worker is not None:
            self._worker.interrupt()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _ready_worker(self) -> Worker:
        if self._worker is None or not self._worker.is_open:
            self._worker = Worker(os.environ | self._variables)
            if self._is_cancelled:
                self._worker.interrupt()
            self._worker.ask(functools.partial(_set_up, self._job_spec, GPUS in self._variables))
        return self._worker


def _set_up(job_spec: JobSpec, has_own_gpu: bool) -> Callable[[tuple[bytes, _Copies]], bytes]:
    """Runs in a worker, and returns the function that answers an item."""
    warnings.simplefilter("always", PyCASPWarning)

    def open_payload(payload: Payload) -> SharedValues:
        loaded: list[Any] = []
        function = payload.open(has_own_gpu=has_own_gpu, found=loaded)
        return SharedValues(function, loaded, payload.sources, is_seeded=job_spec.is_seeded)

    def answer(request: tuple[bytes, _Copies]) -> bytes:
        parts: list[Any] = []

        def call(message: bytes) -> Any:
            item, n_parts = pickle.loads(message)
            watch = Watch(parts_of(item))
            value, contents = shared.call(localised(item, request[1])), watch.new_contents()
            if len(watch.parts) == n_parts:  # Or else the caller numbers the parts differently.
                parts.extend(watch.parts)
            elif contents:
                raise ValueError(
                    "The function changed an item that pickling does not copy exactly, so the "
                    "change cannot be brought back. Have the function return what it makes."
                )
            return value, contents

        outcome = attempt(call, 0, request[0])
        return encode(outcome, parts, shared.locked)

    opened = attempt(open_payload, 0, job_spec.payload)
    shared = opened.value
    return answer if opened.error is None else lambda _: encode(opened)


# A task's share of its node.


@contextlib.contextmanager
def node_share(threads: int, gpus: list[str] | None = None) -> Iterator[dict[str, str]]:
    """The environment variables that limit a process to these threads and to one GPU."""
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
    """The lowest number that no other task on this node holds, in any job of any user.

    The number is held as the name of a socket that accepts nothing. Linux frees the name when the
    process ends, however it ends, and needs no folder that all the tasks can write.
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


# Copies of the files in HDFS that items name.


def uris_in(item: Any) -> list[str]:
    return [part for part in (item if isinstance(item, tuple) else [item]) if is_hdfs(part)]


def staged(uris: Sequence[list[str]], command: Sequence[str] | None) -> Iterator[_Copies]:
    """The copies for each item in turn, which may be removed once the next item's are taken."""
    for first in range(0, len(uris), _ITEMS_AT_ONCE):
        some = uris[first : first + _ITEMS_AT_ONCE]
        if not any(some):
            yield from ({} for _ in some)
            continue
        with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
            copies = fetch_from_hdfs([uri for own in some for uri in own], Path(folder), command)
            yield from ({uri: copies[uri] for uri in own} for own in some)


def localised(item: Any, copies: _Copies) -> Any:
    """The item with its copies' paths. Raises OSError if a copy could not be made."""
    if not copies:
        return item
    for copy in copies.values():
        if isinstance(copy, OSError):
            raise copy
    if not isinstance(item, tuple):
        return copies[item]
    parts = [copies[part] if is_hdfs(part) else part for part in item]
    return getattr(item, "_make", tuple)(parts)


# Partitions that an engine keeps in its own processes, from one pass over them to the next.

Work = Callable[[Iterable[Any]], Any]
_Opener = Callable[[], Callable[[Any], Any]]
"""Makes the process like the caller's, and gives the function that loads a group."""

# Such a process serves many tasks, so it keeps its share of the node, and its payload.
_held = contextlib.ExitStack()
_variables: dict[str, str] = {}
_opened: list[tuple[Payload, Callable[[Any], Any]]] = []


def load_partition(opener: _Opener, group: Any) -> Iterator[Outcome | bytes]:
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


def visit_partition(opener: _Opener, work: Work, records: Iterable[Outcome | bytes]) -> list[bytes]:
    """The encoded outcome of some work on what `load_partition` gave."""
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


def open_once(payload: Payload, threads: int, gpus: list[str] | None) -> Callable[[Any], Any]:
    if not _variables:
        _variables.update(_held.enter_context(node_share(threads, gpus)))
        os.environ.update(_variables)
    if not _opened or _opened[0][0] != payload:
        _opened[:] = [(payload, payload.open(has_own_gpu=GPUS in _variables))]
    return _opened[0][1]
