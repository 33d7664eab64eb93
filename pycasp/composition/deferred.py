"""`pycasp.deferred` and `pycasp.defer`: calls return proxies, and are recorded as a graph of tasks.

The design follows Delite (Chafi et al., 2011). Calls gather until a value is needed, and then go to
`execute` as a batch. A task has a snapshot of its arguments, and never changes a model: it makes
the model's next version. Tasks finish in any order, but they *retire* in the program's order, and
only then does a model take its new version, a warning appear or an error come out. So an error
leaves the models as the plain program would have left them.

A call that might give another result if it were postponed is made at once instead.
"""

import contextvars
import copy
import dis
import functools
import importlib.util
import io
import math
import operator
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn, TypeVar, overload

import cloudpickle
import numpy as np

from pycasp import deferral
from pycasp.backends.device import DeviceArray
from pycasp.composition import execute
from pycasp.composition.changes import is_stream
from pycasp.composition.execute import Cell, Recipe, Record, Site, Task
from pycasp.composition.fingerprint import OUR_PACKAGES, is_users_module
from pycasp.composition.memory import checksum, fetch, is_plain_array
from pycasp.composition.workers import unpickled
from pycasp.deferral import Constant, Model, Operation, Pending, resolved
from pycasp.errors import BackendError, how_to_install

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The limits of a batch: its tasks, and the bytes of its snapshots for each core. More bytes would
# need fresh pages, which are slow.
_MAX_TASKS, _BYTES_PER_CORE = 2048, 16 << 20
# A call on more data than this is made at once, since it can keep the cores busy by itself and a
# snapshot would slow it.
_MAX_ARRAY_BYTES, _MAX_FILE_BYTES = 8 << 20, 64 << 20
_MAX_ITEMS, _MAX_PICKLED_OBJECTS = 4096, 20_000

_IMMUTABLE = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, type),
    *(np.number, np.bool_, np.dtype, np.ufunc, os.PathLike),
)


def deferred() -> AbstractContextManager["Graph"]:
    """A block in which calls return proxies, and independent calls run at the same time.

    Its results are those of the same code without it. Leaving it waits for every call.
    """
    if importlib.util.find_spec("dask") is None:
        raise BackendError(f"pycasp.deferred needs dask. {how_to_install('dask')}")
    return _Block()


@overload
def defer(function: _Function, /, *, pure: bool = False) -> _Function: ...
@overload
def defer(*, pure: bool = False) -> Callable[[_Function], _Function]: ...
def defer(function: Any = None, /, *, pure: bool = False) -> Any:
    """The same function, marked for use in a `deferred` block.

    `pure` promises that it changes nothing, and that its result depends only on its arguments and
    outer names. Its calls then become tasks. Otherwise each is made at once, in its turn.
    """
    if function is None:
        return functools.partial(defer, pure=pure)
    if not callable(function):
        raise ValueError(f"defer takes a function, as in defer(f)(x), not {function!r}.")
    return deferral.deferrable(is_users=True, has_unknown_effects=not pure)(function)


class _Block(AbstractContextManager["Graph"]):
    def __enter__(self) -> "Graph":
        deferral.settle()  # Of any block around this one.
        self._graph = Graph(sys._getframe(1))
        self._token = deferral.current.set(self._graph)
        return self._graph

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        deferral.current.reset(self._token)
        self._graph.close(error)


class _EarlierError(BaseException):
    """Unwinds the block after a task has failed, past handlers that were not around its call."""


class _CannotWait(Exception):
    """The call must be made now."""


class Graph:
    """The calls of one block, in the program's order. `with pycasp.deferred()` gives one."""

    def __init__(self, opener: FrameType) -> None:
        # For each frame that was running when the block opened, the handlers that lie outside it.
        self._outer_handlers: dict[FrameType, set[int | None]] = {}
        frame: FrameType | None = opener
        while frame is not None:
            self._outer_handlers[frame] = _handlers_on_entry(frame.f_code, frame.f_lasti)
            frame = frame.f_back
        self._records: list[Record] = []
        self._unretired: deque[Task] = deque()
        self._batch: list[Task] = []
        self._snapshots: dict[Hashable, Cell] = {}
        self._n_snapshot_bytes = 0
        self._results: weakref.WeakValueDictionary[Hashable, Cell] = weakref.WeakValueDictionary()
        self._versions: dict[int, tuple[Model, Cell]] = {}  # The latest, by the model's id.
        self._hidden: dict[int, tuple[Model, Model]] = {}  # Each with its retired version.
        self._failure: BaseException | None = None
        self._first_dropped = math.inf
        self._scheduler, self._lock = execute.Scheduler(), threading.RLock()

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of the tasks: when and where each ran, and whose results it used."""
        self.settle()
        _draw(self._records, path)

    def call(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """The proxy of a new task, or the value of a call that cannot wait."""
        site, may_wait = self._site()
        if site is None:
            return operation.function(*resolved(arguments), **resolved(keywords))
        may_wait &= not operation.has_unknown_effects
        with self._lock:
            try:
                if may_wait and self._failure is None:
                    return self._defer(operation, arguments, keywords, site)
            except _CannotWait:
                pass
            self.settle()
        arguments, keywords = resolved(arguments), resolved(keywords)
        record = Record(len(self._records), _task_name(operation, arguments), site, [])
        self._records.append(record)
        token = deferral.current.set(None)
        try:
            with execute.timed(record, "the program"):
                value = operation.function(*arguments, **keywords)
        finally:
            deferral.current.reset(token)
        # Behind a proxy, a large new array need not be copied for the next call.
        is_new = not operation.is_users and "out" not in keywords
        if may_wait and is_new and is_plain_array(value):
            return self._proxy(Cell(record.number, value, is_numeric=True))
        return value

    def settle(self, model: Model | None = None) -> None:
        _check_not_in_task()
        with self._lock:
            if model is None:
                self._wait(len(self._records))
                self._versions.clear()
            elif id(model) in self._hidden:
                self._wait(self._versions[id(model)][1].maker)

    def value_of(self, cell: Cell) -> Any:
        if not cell.is_exposed:
            _check_not_in_task()
            with self._lock:
                self._wait(max(cell.maker, cell.last_reader))  # The program may change it now.
                if self._failure is not None and cell.maker >= self._first_dropped:
                    raise self._failure
                if isinstance(cell.value, DeviceArray):
                    cell.value = fetch(cell.value)
                cell.is_exposed = True
        return cell.value

    def close(self, error: BaseException | None) -> None:
        """Wait for every task, and raise the error of the first that failed."""
        self._outer_handlers.clear()
        try:
            if isinstance(error, KeyboardInterrupt):
                self._drop(error)
            self.settle()
        finally:
            self._scheduler.close()
        if self._failure is not None and self._failure is not error:
            raise self._failure from self._failure.__cause__

    def snapshot(self, stamp: Hashable, make: Callable[[], Any], n_bytes: int) -> Cell:
        """One copy serves all the calls of a batch that are given the same values."""
        if stamp not in self._snapshots:
            self._snapshots[stamp] = Cell(value=make())
            self._n_snapshot_bytes += n_bytes
        return self._snapshots[stamp]

    def version(self, model: Model) -> Cell:
        known = self._versions.get(id(model))
        if known is None or not (id(model) in self._hidden or model._has_state_of(known[1].value)):
            known = self._versions[id(model)] = model, Cell(value=model._shallow_copy())
        return known[1]

    def _site(self) -> tuple[Site | None, bool]:
        """Where the program made this call, and whether an error from it would leave the block.

        There is no site if PyCASP made the call itself, or if another thread did.
        """
        frame: FrameType | None = sys._getframe(2)
        site, is_unhandled = None, True
        while frame is not None:
            module, code = frame.f_globals.get("__name__", ""), frame.f_code
            if module not in (deferral.__name__, __name__):
                if module.partition(".")[0] in OUR_PACKAGES:
                    break
                site = site or Site(code.co_filename, frame.f_lineno, code.co_name)
                handler = _handler(code, frame.f_lasti)
                if frame in self._outer_handlers:
                    return site, is_unhandled and handler in self._outer_handlers[frame]
                is_unhandled &= handler is None
            frame = frame.f_back
        return None, False

    def _defer(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any], site: Site
    ) -> Any:
        if operation.changes_models or operation.gives_model:  # A model may be behind a proxy.
            arguments = *resolved(arguments[:1]), *arguments[1:]
        capture = _Capture(self)
        call, inputs = capture.call(operation, arguments, keywords), capture.inputs
        number = len(self._records)
        result = Cell(number, is_numeric=not operation.is_users)

        versions: list[tuple[Model, Cell | None, Cell]] = []
        if operation.changes_models:
            versions = [(model, old, Cell(number)) for model, old in capture.models.values()]
        elif operation.gives_model:
            before = self._hidden.get(id(arguments[0]), (None, arguments[0]))[1]
            versions = [(before._shallow_copy(), None, result)]
        elif not operation.is_users:  # A repeated call copies the result of the first.
            key = id(operation.function), *np.geterr().values(), *capture.key
            first = self._results.setdefault(key, result)
            if first is not result and not first.is_exposed:
                operation, call, inputs = Operation(copy.deepcopy), (None, (first,), {}), [first]
        for model, _, new in versions:
            self._hide(model, new)
        for cell in inputs:
            cell.last_reader, cell.n_readers = number, cell.n_readers + 1

        after = sorted({cell.maker for cell in inputs} - {-1})
        record = Record(number, _task_name(operation, arguments), site, after)
        context = contextvars.copy_context()
        task = Task(operation, record, call, inputs, result, versions, context, capture.is_portable)
        self._add(task)
        return versions[0][0] if operation.gives_model else self._proxy(result)

    def _add(self, task: Task) -> None:
        self._records.append(task.record)
        self._unretired.append(task)
        is_full = self._n_snapshot_bytes > _BYTES_PER_CORE * self._scheduler.n_cores
        if self._batch and ((is_full and not task.record.after) or len(self._batch) >= _MAX_TASKS):
            self._wait(self._batch[0].record.number - 1)
            self._scheduler.start(self._take_batch())
        self._batch.append(task)

    def _proxy(self, cell: Cell) -> "Proxy":
        cell.proxy = weakref.ref(proxy := Proxy(self, cell))
        return proxy

    def _hide(self, model: Model, newest: Cell) -> None:
        if id(model) not in self._hidden:
            self._hidden[id(model)] = model, model._shallow_copy()
            vars(model)["_awaits"] = self
            for name in model._state:
                del vars(model)[name]
        self._versions[id(model)] = model, newest

    def _show(self, model: Model) -> None:
        vars(model).update(vars(self._hidden.pop(id(model))[1]))
        del vars(model)["_awaits"], self._versions[id(model)]

    def _take_batch(self) -> list[Task]:
        tasks, self._batch, self._snapshots, self._n_snapshot_bytes = self._batch, [], {}, 0
        self._results.clear()
        return tasks

    def _wait(self, number: int) -> None:
        """Retire the tasks up to this one. After a failure, the block cannot go on."""
        try:
            while self._unretired and (task := self._unretired[0]).record.number <= number:
                if self._batch and self._batch[0] is task:
                    self._scheduler.start(self._take_batch())
                self._scheduler.wait(task)
                self._retire(task)
        except BaseException as error:
            self._drop(error)
            if not isinstance(error, Exception):
                raise
        if self._failure is not None and self._outer_handlers:
            raise _EarlierError

    def _retire(self, task: Task) -> None:
        for model, _, new in task.versions:
            if new.value is not None:
                self._hidden[id(model)] = model, new.value
            if self._versions[id(model)][1] is new:
                self._show(model)
        task.versions, (file, line, _) = [], task.record.site
        for warning in task.warnings:
            warnings.warn_explicit(warning, type(warning), file, line)
        if task.error is not None:
            _raise_at(task.record.site, task.error)
        self._unretired.popleft()

    def _drop(self, error: BaseException) -> None:
        """Forget the calls that have not retired, which the plain program would never have made."""
        self._failure = error
        if self._unretired:
            self._first_dropped = self._unretired[0].record.number
        for model, _ in list(self._hidden.values()):
            self._show(model)
        self._unretired.clear()
        self._take_batch()
        self._scheduler.cancel(wait=not isinstance(error, KeyboardInterrupt))


def _check_not_in_task() -> None:
    if execute.is_in_task():
        raise RuntimeError(
            "A pure function reached a proxy, or a model that is being trained, through a module "
            "whose contents are not copied at the call. Pass the value as an argument."
        )


def _task_name(operation: Operation, arguments: tuple[Any, ...]) -> str:
    if getattr(operation.function, "__name__", "") == "__call__":
        return str(getattr(arguments[0], "__name__", type(arguments[0]).__name__))
    name = getattr(operation.function, "__qualname__", None) or type(operation.function).__name__
    return str(getattr(operation.function, "__name__", name) if "<locals>" in name else name)


def _raise_at(site: Site, error: BaseException) -> NoReturn:
    """With the line that made the call in its traceback."""
    code = compile("\n" * (site.line - 1) + "raise error", site.file, "exec")
    exec(code.replace(co_name=site.function), {"error": error})
    raise error


# Handlers. A task's error comes too late for a `try` or `with` statement that was around its call.


@functools.lru_cache(maxsize=4096)
def _handler(code: CodeType, offset: int) -> int | None:
    """Where the interpreter would jump, for a `try` or `with`, if this instruction raised."""
    if sys.version_info < (3, 11):  # There, each handler is set up by an instruction.
        setups = (step for step in dis.get_instructions(code) if step.opname in _SETUPS)
        return min((s.argval for s in setups if s.offset < offset < s.argval), default=None)
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:
            # Any other target only tidies up, as after a comprehension, and raises again.
            is_statement = dis.opname[code.co_code[entry.target]] == "PUSH_EXC_INFO"
            return int(entry.target) if is_statement else _handler(code, entry.target)
    return None


_SETUPS = "SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH"


@functools.lru_cache(maxsize=1024)
def _handlers_on_entry(code: CodeType, offset: int) -> set[int | None]:
    """The handlers of this instruction and the next, which is inside any `with` that it opens."""
    following = (step.offset for step in dis.get_instructions(code) if step.offset > offset)
    return {_handler(code, offset), _handler(code, next(following, offset))}


# Snapshots.


class _Capture:
    """Takes one call's arguments as they are now, so that nothing done later can reach the task.

    Its methods return what the task is to have, or raise _CannotWait.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.key: list[Any] = []
        """It is equal for calls that have equal arguments."""
        self.inputs: list[Cell] = []
        self.models: dict[int, tuple[Model, Cell]] = {}
        self.is_portable = True

    def call(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if operation.is_users:
            self.is_portable = False
            return _SnapshotPickler(self).recipe((operation.function, arguments, keywords))
        if not arguments or keywords.get("out") is not None or keywords.get("progress"):
            raise _CannotWait
        first = arguments[0]
        is_known = type(first) is not Proxy or not self.is_pending(first)
        if operation.reads_file and is_known and isinstance(first, str | os.PathLike):
            arguments = self._file(resolved(first)), *arguments[1:]
        return None, self.value(arguments), self.value(keywords)

    def value(self, given: Any) -> Any:
        kind = type(given)
        if kind is Recipe:
            return given
        if kind is Proxy:
            cell = given._cell
            return self._input(cell) if self.is_pending(given) else self.value(given._result())
        if is_plain_array(given) and given.nbytes <= _MAX_ARRAY_BYTES:
            stamp = checksum(given), given.strides
            return self._input(self._graph.snapshot(stamp, lambda: given.copy("K"), given.nbytes))
        if isinstance(given, Model | Constant) and kind.__module__.partition(".")[0] != "pycasp":
            raise _CannotWait  # A subclass may depend on anything.
        if isinstance(given, Model):
            _, cell = self.models.setdefault(id(given), (given, self._graph.version(given)))
            return self._input(cell)
        if execute.is_container(given) and len(given) <= _MAX_ITEMS:
            self.key.append((kind, tuple(given) if kind is dict else len(given)))
            return execute.map_container(self.value, given)
        if isinstance(given, Constant):
            given, self.is_portable = given._as_it_is(), False
            self.key.append(id(given))  # The task keeps the object, so its id is not used again.
        elif isinstance(given, _IMMUTABLE):
            self.key.append((kind, repr(given)))  # 1 is not 1.0, and 0.0 is not -0.0.
        else:
            raise _CannotWait
        return given

    def is_pending(self, proxy: "Proxy") -> bool:
        return proxy._graph is self._graph and not proxy._cell.is_exposed

    def _input(self, cell: Cell) -> Cell:
        self.inputs.append(cell)
        self.key.append(id(cell))
        return cell

    def _file(self, name: str | os.PathLike[str]) -> Recipe:
        """Read the file now, since it may be gone or changed by the time that the task runs."""
        try:
            if not (path := Path(name)).is_file() or path.stat().st_size > _MAX_FILE_BYTES:
                raise _CannotWait
            content = path.read_bytes()
        except OSError:
            raise _CannotWait from None
        stamp = os.fspath(name), checksum(np.frombuffer(content, np.uint8))
        cell = self._graph.snapshot(stamp, lambda: content, len(content))
        return Recipe(_named_file, (self._input(cell), os.fspath(name)))


class _SnapshotPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies a pure function with its outer names and its arguments.

    Arrays, models and proxies stay out of the pickle, and are captured as for any other task.
    Libraries' modules and classes stay out too, and are shared with the program.
    """

    def __init__(self, capture: _Capture) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._capture, self._n_objects = capture, 0
        self._parts: list[Any] = []
        self._places: dict[int, tuple[int, Any]] = {}  # Each object is held, to keep its id.

    def recipe(self, value: Any) -> Recipe:
        try:
            self.dump(value)
        except Exception:  # It holds something that cannot be copied, such as a lock.
            raise _CannotWait from None
        return Recipe(unpickled, (self._file.getvalue(), self._parts))

    def persistent_id(self, value: Any) -> int | None:
        self._n_objects += 1
        if self._n_objects > _MAX_PICKLED_OBJECTS:
            raise _CannotWait
        kind = type(value)
        if kind in (str, int, float, tuple, list, dict, FunctionType):
            return None
        if kind is Proxy and not self._capture.is_pending(value):
            return None  # It is pickled as its value.
        # Modules and classes cannot be copied, and the program may change its own. A stream is
        # changed by every use.
        is_captured = issubclass(kind, Proxy | np.ndarray | Model | Constant)
        if not is_captured:
            module = value.__name__ if kind is ModuleType else getattr(value, "__module__", None)
            if is_users_module(module) or is_stream(value):
                raise _CannotWait
            if not (kind in (object, bytes, CodeType, ModuleType) or issubclass(kind, type)):
                return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self._parts), value
            self._parts.append(self._capture.value(value) if is_captured else value)
        return self._places[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType and is_users_module(value.__module__):
            return self._dynamic_function_reduce(value)  # Or an importable one would go by name.
        return super().reducer_override(value)


def _named_file(content: bytes, name: str) -> io.BytesIO:
    (file := io.BytesIO(content)).name = name
    return file


# Proxies.

_REDUCTIONS = ("sum", "mean", "std", "var", "min", "max", "argmin", "argmax")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Proxy(Pending):
    """What a deferred call returns. It acts as its value.

    Arithmetic, ufuncs and reductions are deferred too, since each makes a new value. Any other use
    waits for the value.
    """

    __slots__ = ("__weakref__", "_cell", "_graph")
    __array_priority__ = 100
    _cell: Cell
    _graph: Graph

    def __init__(self, graph: Graph, cell: Cell) -> None:
        Pending.were_made = True
        object.__setattr__(self, "_graph", graph)
        object.__setattr__(self, "_cell", cell)

    def _result(self) -> Any:
        return self._graph.value_of(self._cell)

    def _later(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        is_open = deferral.current.get() is self._graph
        if is_open and self._cell.is_numeric and not self._cell.is_exposed:
            return self._graph.call(Operation(function), arguments, keywords)
        return function(*resolved(arguments), **resolved(keywords))

    def _reduce(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 1:  # One of them may be `out`.
            return getattr(self._result(), name)(*arguments, **keywords)
        return self._later(getattr(np, name), self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS and self._cell.is_numeric:
            return functools.partial(self._reduce, name)
        if name == "__cuda_array_interface__" or name.startswith("__array_"):
            raise AttributeError(name)
        return getattr(self._result(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._result(), dtype) if copy else np.asarray(self._result(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__":
            return self._later(ufunc, *inputs, **keywords)
        return getattr(ufunc, method)(*resolved(inputs), **resolved(keywords))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ((self._result(),), 0)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._result()(*arguments, **keywords)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._result())


def _define(
    name: str, function: Callable[..., Any], *, may_wait: bool, swaps: bool = False
) -> None:
    def method(self: Proxy, *others: Any) -> Any:
        arguments = (*others, self) if swaps else (self, *others)
        return self._later(function, *arguments) if may_wait else function(*resolved(arguments))

    setattr(Proxy, f"__{name}__", functools.wraps(function, ("__doc__",), ())(method))


for _name in (*_ARITHMETIC, *_BITWISE):
    _define(_name, getattr(operator, f"__{_name}__"), may_wait=True)
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), may_wait=True, swaps=True)
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"), may_wait=False)
for _name in ("neg", "pos", "abs", "invert"):
    _define(_name, getattr(operator, _name), may_wait=True)
for _name in (*_COMPARISONS, "index", "contains", "getitem", "setitem", "delitem"):
    _define(_name, getattr(operator, _name), may_wait=False)
_function: Any
for _function in (
    *(bool, int, float, complex, str, bytes, repr, format, hash, len, iter, next, reversed, round),
    *(divmod, dir, setattr, delattr, math.floor, math.ceil, math.trunc, copy.copy),
):
    _define(_function.__name__, _function, may_wait=False)
_define("rdivmod", divmod, may_wait=False, swaps=True)


# The picture of the tasks. It needs the extra `plot`.

_MAX_ARROWS, _MAX_KINDS = 300, 10


def _draw(records: Sequence[Record], path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise BackendError(f"Drawing needs matplotlib. {how_to_install('plot')}") from None
    ran = {record.number: record for record in records if record.worker}
    zero = min((record.start for record in ran.values()), default=0)
    lanes = sorted({_lane(record) for record in ran.values()})
    kinds: dict[str, list[Record]] = {}
    for record in ran.values():
        kind = f"{record.name}, {Path(record.site.file).name}:{record.site.line}"
        kinds.setdefault(kind, []).append(record)

    figure = Figure(
        (11, 1.6 + 0.6 * len(lanes) + 0.1 * min(len(kinds), _MAX_KINDS)), layout="constrained"
    )
    axes = figure.add_subplot()

    def place(record: Record, time: float) -> tuple[float, int]:
        return 1e3 * (time - zero), lanes.index(_lane(record))

    for k, (kind, own) in enumerate(kinds.items()):
        starts, rows = zip(*(place(record, record.start) for record in own), strict=True)
        widths = [1e3 * (record.end - record.start) for record in own]
        label = f"{kind} ({len(own)})".replace("$", r"\$").lstrip("_") if k < _MAX_KINDS else None
        axes.barh(rows, widths, 0.5, left=starts, label=label, edgecolor="white", linewidth=0.5)
    uses = [(ran[k], record) for record in ran.values() for k in record.after if k in ran]
    for maker, user in uses if len(uses) <= _MAX_ARROWS else []:
        arrow = {"arrowstyle": "->", "color": "0.25", "linewidth": 0.6, "alpha": 0.6}
        axes.annotate("", place(user, user.start), place(maker, maker.end), arrowprops=arrow)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set(xlabel="milliseconds", title=f"{len(records)} calls in {len(ran)} tasks")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    if kinds:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:].lower() or "png")
    Path(path).write_bytes(picture.getvalue())


def _lane(record: Record) -> str:
    return f"{record.worker}, on {record.device}" if record.device else record.worker
