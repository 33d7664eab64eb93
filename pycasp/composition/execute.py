"""Running a batch of deferred calls.

Compiled functions in a row are fused, and tasks that only follow each other are joined into chains.
Dask's threaded scheduler then runs the chains, each in a thread or in a worker process.
"""

import atexit
import contextlib
import contextvars
import functools
import math
import os
import queue
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pycasp
from pycasp import config, deferral
from pycasp.backends import threads
from pycasp.backends.device import DeviceArray
from pycasp.composition import pipeline
from pycasp.composition.memory import checksum, fetch, is_plain_array
from pycasp.composition.workers import Payload, Worker
from pycasp.deferral import Model, Operation
from pycasp.errors import recorded_warnings


class Site(NamedTuple):
    """Where the program made a call."""

    file: str
    line: int
    function: str


@dataclass(eq=False)
class Record:
    """What is kept of a task once it has run."""

    number: int
    """Its place in the program."""
    name: str
    site: Site
    after: list[int]
    """The tasks whose results it uses."""
    start: float = 0.0
    end: float = 0.0
    worker: str = ""
    """Empty if it never ran on its own."""
    device: str = ""


@dataclass(eq=False)
class Cell:
    """A result, or one version of a model. It is freed with the last proxy or task that has it."""

    maker: int = -1
    value: Any = None
    is_numeric: bool = False
    is_exposed: bool = False
    """The program has been given the value, and may have changed it."""
    last_reader: int = -1
    n_readers: int = 0
    proxy: weakref.ref[Any] | None = None

    @property
    def is_held(self) -> bool:
        """Whether the program can still ask for the value."""
        return self.proxy is None or self.proxy() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (self.maker, self.value)


@dataclass(eq=False)
class Task:
    operation: Operation
    record: Record
    call: Any
    """Once it is `_filled`, the user's function or None, the arguments and the keywords."""
    inputs: list[Cell]
    result: Cell
    versions: list[tuple[Model, Cell | None, Cell]]
    """Each model that it changes, with the version before and the one after."""
    context: contextvars.Context
    is_portable: bool
    """Whether another process would give the same result."""
    fused: list["Task"] = field(default_factory=list)
    """The earlier tasks that run in its kernel."""
    is_done: bool = False
    error: BaseException | None = None
    warnings: tuple[Warning, ...] = ()


class Recipe(NamedTuple):
    """Stands for `make(*parts)`, which is called when the task runs. A part may be a cell."""

    make: Callable[..., Any]
    parts: tuple[Any, ...]


Chain = list[Task]
"""Tasks that run one after the other, in one place. Dask sees them as one task."""


class Scheduler:
    """Runs one batch at a time, in a thread of its own so that Ctrl-C still reaches the program."""

    def __init__(self) -> None:
        self.n_cores = threads.thread_count()
        self._pool = ThreadPoolExecutor(self.n_cores, "thread")
        self._changed = threading.Condition()
        self._cores = threads.Cores(self.n_cores)
        self._batch: threading.Thread | None = None
        self._awaited: Task | None = None

    def start(self, tasks: Sequence[Task]) -> None:
        if self._batch is not None:
            self._batch.join()
        self._cores = cores = threads.Cores(self.n_cores)
        self._batch = threading.Thread(target=self._run, args=(_chains(tasks), cores), daemon=True)
        self._batch.start()

    def wait(self, task: Task) -> None:
        if not task.is_done:
            with self._changed:
                self._awaited = task
                self._changed.wait_for(lambda: task.is_done)
                self._awaited = None

    def cancel(self, *, wait: bool) -> None:
        """No more tasks begin, and those that have begun stop at their next kernel."""
        self._cores.is_cancelled, batch, self._batch = True, self._batch, None
        if wait and batch is not None:
            batch.join()

    def close(self) -> None:
        self.cancel(wait=True)
        self._pool.shutdown(wait=False)

    def _run(self, chains: list[Chain], cores: threads.Cores) -> None:
        from dask import threaded
        from dask.task_spec import Task as DaskTask, TaskRef

        first_failure, n_left = math.inf, len(chains)

        def run(chain: Chain, *_: None) -> None:
            nonlocal first_failure, n_left
            worker = threading.current_thread().name.replace("_", " ")
            if chain[0].record.number < first_failure and not cores.is_cancelled:
                with cores.task(chain[0].operation.takes_every_core):
                    # The only chain that is left can have all the cores, if it stays here.
                    if n_left == 1 or not _workers.run(chain, worker):
                        share = threads.shared_cores.get()
                        for task in chain:
                            task.context.run(threads.shared_cores.set, share)
                            task.context.run(_execute, task, worker)
                            if task.error is not None:
                                first_failure = min(first_failure, task.record.number)
                                break
                if len(chains) > 2 * self.n_cores:
                    _workers.note(chain)
            n_left -= 1
            self._finish(chain)

        # Dask breaks ties by running the greatest key first, so give that to the earliest call.
        keys = {c[-1].record.number: f"task-{10**12 - 1 - c[0].record.number}" for c in chains}
        graph = {}
        for chain, key in zip(chains, keys.values(), strict=True):
            before = (TaskRef(keys[k]) for k in _awaited_by(chain[0]) if k in keys)
            graph[key] = DaskTask(key, functools.partial(run, chain), *before)
        try:
            _workers.begin(self.n_cores)
            with threads.blas_threads(1):
                threaded.get(graph, list(graph), pool=self._pool)
        except BaseException as error:  # Or the program would wait for ever.
            for chain in (chain for chain in chains if not chain[0].is_done):
                (chain[0].fused or chain)[0].error = error
                self._finish(chain)
        _workers.end()

    def _finish(self, chain: Chain) -> None:
        with self._changed:
            for each in (each for task in chain for each in (*task.fused, task)):
                each.call, each.inputs, each.result = None, [], Cell()  # So they can be freed.
                each.is_done = True
            if self._awaited is not None and self._awaited.is_done:
                self._changed.notify_all()


# Fusing and chaining.


def _chains(tasks: Sequence[Task]) -> list[Chain]:
    """A task is chained to the only task that it awaits, if it is that task's only follower."""
    left = _fused(tasks)
    awaited = {number: _awaited_by(task) & left.keys() for number, task in left.items()}
    n_followers = Counter(k for own in awaited.values() for k in own)
    by_last: dict[int, Chain] = {}
    for number, task in left.items():
        chain = []
        if len(awaited[number]) == 1 and n_followers[k := min(awaited[number])] == 1:
            chain = by_last.pop(k) if _may_chain(task) and _may_chain(left[k]) else []
        by_last[number] = [*chain, task]
    return list(by_last.values())


def _awaited_by(task: Task) -> set[int]:
    return {k for part in (*task.fused, task) for k in part.record.after}


def _may_chain(task: Task) -> bool:
    return not (task.operation.is_users or task.operation.takes_every_core)


def _fused(tasks: Sequence[Task]) -> dict[int, Task]:
    """Move a compiled function into the kernel of the next, if nothing else needs its result."""
    left = {task.record.number: task for task in tasks}
    for task in filter(_may_fuse, tasks):
        last = task.call[1][-1]
        if type(last) is Cell and last.n_readers == 1 and not last.is_held:
            earlier = left.get(last.maker)
            if earlier is not None and _may_fuse(earlier):
                del left[last.maker]
                task.fused, earlier.fused = [*earlier.fused, earlier], []
    return left


def _may_fuse(task: Task) -> bool:
    """The task's input must be its last positional argument, as a Pipeline's stage's is."""
    return pipeline.may_fuse(task.operation.function) and len(task.call[1]) > 1


# Running one task.

_in_task = contextvars.ContextVar("pycasp.task", default=False)
is_in_task = _in_task.get


def _execute(task: Task, worker: str) -> None:
    """Keep the result, error and warnings in the task. Call this in a context of its own."""
    deferral.current.set(None)
    _in_task.set(True)
    with recorded_warnings() as caught:
        try:
            with timed(task.record, worker):
                task.result.value = value = _fused_value(task) if task.fused else _value(task)
            if isinstance(value, DeviceArray):
                task.record.device = f"{value.device.backend_name} {value.device.number}"
        except BaseException as error:
            task.error = error
    task.warnings = tuple(caught.values())


@contextlib.contextmanager
def timed(record: Record, worker: str) -> Iterator[None]:
    record.start, record.worker = time.perf_counter(), worker
    try:
        yield
    finally:
        record.end = time.perf_counter()


def _value(task: Task) -> Any:
    operation = task.operation
    values: dict[Cell, Any] = {}
    copies: list[tuple[Any, Any]] = []
    for _, old, new in task.versions:
        if old is not None:
            new.value = values[old] = old.value._shallow_copy()

    def value_of(cell: Cell) -> Any:
        if cell not in values:
            value = cell.value
            if isinstance(value, DeviceArray) and operation.on_device is None:
                value = fetch(value)
            # Other tasks share the cell, and a user's function may keep or return what it is given.
            if operation.is_users and is_plain_array(value):
                copies.append((value, value := value.copy("K")))
            elif operation.is_users and isinstance(value, Model):
                copies.append((value, value := value._shallow_copy()))
            values[cell] = value
        return values[cell]

    function, arguments, keywords = _filled(task.call, value_of)
    if not operation.is_users:
        return (operation.on_device or operation.function)(*arguments, **keywords)
    copies += [(a, a.copy()) for a in (*arguments, *keywords.values()) if type(a) in (list, dict)]
    result = function(*arguments, **keywords)
    if not all(_is_unchanged(*pair) for pair in copies):
        raise ValueError(
            f"{task.record.name} is declared pure, but it changed an array, a list, a dictionary "
            "or a model that it was given. Have it return the new value, or remove pure=True."
        )
    return result


def _fused_value(task: Task) -> Any:
    calls, inputs = [], []
    for each in (*task.fused, task):
        _, arguments, keywords = _filled(each.call, lambda cell: cell.value)
        calls.append(pipeline.Call(each.operation.function, arguments[:-1], keywords))
        inputs.append(arguments[-1])
    try:
        return pipeline.run_fused(calls, inputs[0])
    except Exception:  # Run the calls one by one, to find which of them failed.
        for each in task.fused:
            try:
                each.result.value = _value(each)
            except Exception as error:
                each.error = error
                raise
        return _value(task)


def _filled(given: Any, value_of: Callable[[Cell], Any]) -> Any:
    if type(given) is Cell:
        return value_of(given)
    if type(given) is Recipe:
        return given.make(*_filled(given.parts, value_of))
    if is_container(given):
        return map_container(lambda part: _filled(part, value_of), given)
    return given


def is_container(value: Any) -> bool:
    kind = type(value)
    return kind in (list, tuple, dict) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def map_container(function: Callable[[Any], Any], container: Any) -> Any:
    if (kind := type(container)) is dict:
        return {key: function(value) for key, value in container.items()}
    return getattr(kind, "_make", kind)(map(function, container))


def _is_unchanged(a: Any, b: Any) -> bool:
    """Compare an array, a model, a list or a dictionary with a copy that was made of it."""
    if is_plain_array(a):
        return checksum(a) == checksum(b)
    if isinstance(a, Model):
        return a._has_state_of(b)
    if type(a) is dict:
        return a.keys() == b.keys() and all(a[key] is b[key] for key in a)
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


# Worker processes.

_WORTH_STARTING, _WORTH_SENDING = 0.25, 0.001  # Seconds: of all chains so far, and of one chain.
_IDLE_SECONDS, _MAX_WORKERS = 60, 16
_ON_HOST = (None, "auto", "openmp", "numpy")
# Each chain frees what the next needs, and fresh pages cost more than a small model does.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class _WorkerPool:
    """Runs chains in other processes, since decoding and small models hold Python's global lock.

    A worker takes half a second to start, so none is started until the chains that it could have
    run have cost nearly as much. Workers last from one block to the next, until they are idle or
    the configuration changes. Whatever goes wrong in a worker, its chain is simply run here.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._settings: object = None
        self._seconds: dict[tuple[str, ...], float] = {}  # Of the last chain of each kind.
        self._total, self._n_wanted, self._are_started = 0.0, 0, False
        self._timer: threading.Timer | None = None

    def begin(self, n_cores: int) -> None:
        """Call this before each batch."""
        every = [config.settings(component) for component in config.COMPONENTS]
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._settings != (settings := (every, n_cores, os.getpid())):
                self.close()
            are_usable = all(each.backend in _ON_HOST and not each.autotune for each in every)
            self._settings = settings
            are_usable &= n_cores > 1 and os.name == "posix"
            self._n_wanted = min(n_cores, _MAX_WORKERS) if are_usable else 0

    def end(self) -> None:
        if self._are_started:
            self._timer = threading.Timer(_IDLE_SECONDS, self.close)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        idle, self._idle = self._idle, queue.SimpleQueue()
        self._are_started, self._total = False, 0
        while not idle.empty():
            idle.get().kill()

    def note(self, chain: Chain) -> None:
        """Note how long a chain took, and start the workers once they would pay."""
        if self._n_wanted and _is_portable(chain):
            seconds = sum(task.record.end - task.record.start for task in chain)
            with self._lock:
                self._seconds[_kind(chain)] = seconds
                self._total += seconds * (seconds >= _WORTH_SENDING)
                if self._total >= _WORTH_STARTING and not self._are_started:
                    self._are_started = True
                    start = functools.partial(_start_worker, self._idle)
                    for _ in range(self._n_wanted):
                        threading.Thread(target=start, daemon=True).start()

    def run(self, chain: Chain, thread: str) -> bool:
        """Whether a worker has run the chain, with no error and no warning."""
        idle, seconds = self._idle, self._seconds.get(_kind(chain), 0)
        if not (self._n_wanted and seconds >= _WORTH_SENDING and _is_portable(chain)):
            return False
        try:
            worker = idle.get_nowait()
            answers = worker.ask([_request(task, chain) for task in chain])
        except Exception:  # None is idle, this one has died, or an argument cannot be pickled.
            return False
        idle.put(worker)
        if answers is None:
            return False
        for task, (record, *values) in zip(chain, answers, strict=True):
            task.record.start, task.record.end = record.start, record.end
            task.record.worker = f"{thread}'s process"
            for cell, value in zip(_outputs(task), values, strict=True):
                cell.value = value
        return True


_workers = _WorkerPool()
atexit.register(_workers.close)


def _kind(chain: Chain) -> tuple[str, ...]:
    return tuple(task.record.name for task in chain)


def _is_portable(chain: Chain) -> bool:
    values = (cell.value for task in chain for cell in task.inputs)
    return all(task.is_portable for task in chain) and not any(
        isinstance(value, DeviceArray) or getattr(value, "_backend", None) not in _ON_HOST
        for value in values
    )


def _start_worker(idle: "queue.SimpleQueue[Worker]") -> None:
    # With the same thread count it chooses the same kernels, although it runs them on one thread.
    variables = {"OMP_NUM_THREADS": str(threads.thread_count()), "OPENBLAS_NUM_THREADS": "1"}
    with contextlib.suppress(OSError):
        worker = Worker(_KEEP_MEMORY | dict(os.environ) | variables, is_quiet=True)
        worker.ask(functools.partial(_set_up_worker, Payload.of(_answer), pycasp.__file__))
        idle.put(worker)


def _set_up_worker(payload: Payload, package_file: str) -> Callable[[Any], Any]:
    if pycasp.__file__ != package_file:
        raise ImportError("The worker has another copy of PyCASP than the program has.")
    warnings.simplefilter("always")
    answer = payload.open(has_own_gpu=False)
    pycasp.GMM, pycasp.mfcc, pycasp.load_audio  # noqa: B018 (They are imported on first use.)
    return answer


def _request(task: Task, chain: Chain) -> tuple[Task, bool]:
    """The task as a worker needs it, and whether anything outside the chain wants its result."""
    n_inside = sum(cell is task.result for each in chain for cell in each.inputs)
    versions = [(None, old, new) for _, old, new in task.versions]
    own = replace(task, versions=versions, context=None)  # type: ignore[arg-type]
    return own, task.result.is_held or task.result.n_readers > n_inside


def _answer(requests: list[tuple[Task, bool]]) -> list[tuple[Any, ...]] | None:
    answers = []
    with threads.Cores(1).task(takes_all=False):
        for task, is_wanted in requests:
            contextvars.copy_context().run(_execute, task, "")
            if task.error is not None or task.warnings:  # These must meet the program's filters.
                return None
            result, *versions = (cell.value for cell in _outputs(task))
            answers.append((task.record, result if is_wanted else None, *versions))
    return answers


def _outputs(task: Task) -> list[Cell]:
    return [task.result, *(new for *_, new in task.versions)]
