"""The calls of one block, in the program's order.

Calls gather until a value is needed, and then go to Dask as a batch. A task never changes a model:
it makes the next version of it. Tasks finish in any order, but they *retire* in the program's, and
only then does a model take its new version, a warning appear or an error come out. So an error
leaves what the sequential program would have.
"""

import contextvars
import copy
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NoReturn

from pycasp import deferral
from pycasp.backends.device import DeviceArray
from pycasp.composition.deferred import performing, running, syntax
from pycasp.composition.deferred.capture import CannotWait, Capture
from pycasp.composition.deferred.proxy import Proxy
from pycasp.composition.deferred.tasks import Cell, Made, Record, Site, Task
from pycasp.composition.memory import fetch
from pycasp.deferral import Model, Operation, resolved

# A batch's, and those of the inputs that it has copied. More would be fresh pages, which are slow.
_MAX_TASKS, _BYTES_FOR_A_CORE = 2048, 16 << 20
_OWN_MODULES = (deferral.__name__, Proxy.__module__, __name__)


class EarlierError(BaseException):
    """Carries a task's error out of the block. The handlers on the way were not around its call."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Graph:
    """What `with pycasp.deferred() as graph` gives."""

    def __init__(self, opener: FrameType) -> None:
        self._around: dict[FrameType, int] = {}  # The frames outside the block, and their lines.
        frame: FrameType | None = opener
        while frame is not None:
            self._around[frame], frame = frame.f_lineno, frame.f_back
        self._records: list[Record] = []
        self._unretired: deque[Task] = deque()
        self._gathered: list[Task] = []
        self._snapshots: dict[Hashable, Cell] = {}
        self._n_bytes = 0
        self._made: weakref.WeakValueDictionary[Hashable, Cell] = weakref.WeakValueDictionary()
        self._versions: dict[int, tuple[Model, Cell]] = {}  # The latest, by the model's id.
        self._hidden: dict[int, tuple[Model, Model]] = {}  # Each with its retired version.
        self._dropped: list[tuple[range, BaseException]] = []
        self._runner, self._lock = running.Runner(), threading.RLock()

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of the tasks: when and where each ran, and whose results it used."""
        from pycasp.composition.deferred.drawing import draw

        self.settle()
        draw(self._records, path)

    def call(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """The proxy of a new task, or the value of a call that cannot wait."""
        site, may_wait = self._site()
        if site is not None:
            with self._lock:
                try:
                    if may_wait:
                        return self._defer(operation, arguments, keywords, site)
                except CannotWait:
                    pass
                self.settle()
        arguments, keywords = resolved(arguments), resolved(keywords)
        if site is None:
            return operation.function(*arguments, **keywords)
        self._records.append(
            record := Record(len(self._records), _name(operation, arguments), site, [])
        )
        token = deferral.current.set(None)
        try:
            with performing.recorded(record, "the program"):
                value = operation.function(*arguments, **keywords)
        finally:
            deferral.current.reset(token)
        # As a proxy, a large array need not be copied for the next call.
        is_new = not operation.is_users and "out" not in keywords
        if may_wait and is_new and performing.is_array(value):
            return self._proxy(Cell(record.number, value, is_numeric=True))
        return value

    def settle(self, model: Model | None = None) -> None:
        if performing.is_in_task():
            raise RuntimeError(
                f"A deferred function reached a {type(model).__name__} that another call changes, "
                "through an object that PyCASP cannot look into. Pass the model as an argument."
            )
        with self._lock:
            if model is None:
                self._wait(len(self._records))
                self._versions.clear()
            elif id(model) in self._hidden:
                self._wait(self._versions[id(model)][1].maker)

    def value_of(self, cell: Cell) -> Any:
        if not cell.is_exposed:
            if performing.is_in_task():
                raise RuntimeError(
                    "A deferred function reached a proxy through an object that PyCASP cannot look "
                    "into. Pass the proxy as an argument."
                )
            with self._lock:
                self._wait(max(cell.maker, cell.last_reader))  # The program may change it now.
                for numbers, error in self._dropped:
                    if cell.maker in numbers:
                        raise error
                if isinstance(cell.value, DeviceArray):
                    cell.value = fetch(cell.value)
                cell.is_exposed = True
        return cell.value

    def close(self, *, is_interrupted: bool) -> None:
        self._around.clear()
        try:
            if is_interrupted:
                self._drop(KeyboardInterrupt())
            self.settle()
        finally:
            self._runner.close()

    def snapshot(self, stamp: Hashable, make: Callable[[], Any], n_bytes: int) -> Cell:
        """One copy serves all the calls of a batch that are given the same values."""
        if stamp not in self._snapshots:
            self._snapshots[stamp], self._n_bytes = Cell(value=make()), self._n_bytes + n_bytes
        return self._snapshots[stamp]

    def version(self, model: Model) -> Cell:
        known = self._versions.get(id(model))
        if known is None or not (id(model) in self._hidden or model._is_same(known[1].value)):
            known = self._versions[id(model)] = model, Cell(value=model._twin())
        return known[1]

    def _site(self) -> tuple[Site | None, bool]:
        """None for a call that PyCASP makes itself. Also whether no handler awaits its error."""
        frame: FrameType | None = sys._getframe(2)
        site, may_wait = None, True
        while frame is not None:
            module, code = frame.f_globals.get("__name__", ""), frame.f_code
            if module not in _OWN_MODULES:
                if module.partition(".")[0] in ("pycasp", "pycasp_apps"):
                    return None, False
                site = site or Site(code.co_filename, frame.f_lineno, code.co_name)
                may_wait &= syntax.catching_from(code, frame.f_lineno) <= self._around.get(frame, 0)
                if frame in self._around:
                    return site, may_wait
            frame = frame.f_back
        return None, False  # Another thread, with a copy of the block's context.

    def _defer(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any], site: Site
    ) -> Any:
        capture = Capture(self, operation)
        given, inputs, key = capture.call(arguments, keywords), capture.inputs, tuple(capture.key)
        if any(cell.maker in numbers for numbers, _ in self._dropped for cell in inputs):
            raise CannotWait
        number, changed = (
            len(self._records),
            capture.models.values() if operation.changes_models else (),
        )
        is_repeatable = not (operation.changes_models or operation.gives_model)
        result = Cell(number, is_numeric=not operation.is_users)
        if (
            is_repeatable
            and (earlier := self._made.setdefault(key, result)) is not result
            and not earlier.is_exposed
        ):
            operation = Operation(copy.deepcopy)
            given, inputs = Made(_copy_of, (earlier,)), [earlier]

        versions: list[tuple[Model, Cell | None, Cell]] = [
            (m, old, Cell(number)) for m, old in changed
        ]
        if operation.gives_model:
            before = self._hidden.get(id(arguments[0]), (None, arguments[0]))[1]
            versions = [(before._twin(), None, result)]
        for model, _, new in versions:
            self._hide(model, new)
        for cell in inputs:
            cell.last_reader, cell.n_readers = number, cell.n_readers + 1
        record = Record(
            number, _name(operation, arguments), site, sorted({c.maker for c in inputs} - {-1})
        )
        task = Task(
            operation,
            record,
            given,
            inputs,
            result,
            versions,
            contextvars.copy_context(),
            capture.is_portable,
        )
        self._records.append(record)
        self._unretired.append(task)
        is_full = self._n_bytes > _BYTES_FOR_A_CORE * self._runner.n_cores and not record.after
        if self._gathered and (is_full or len(self._gathered) >= _MAX_TASKS):
            self._wait(self._gathered[0].record.number - 1)
            self._send()
        self._gathered.append(task)
        return versions[0][0] if operation.gives_model else self._proxy(result)

    def _proxy(self, cell: Cell) -> Proxy:
        cell.proxy = weakref.ref(proxy := Proxy(self, cell))
        return proxy

    def _hide(self, model: Model, newest: Cell) -> None:
        if id(model) not in self._hidden:
            self._hidden[id(model)] = model, model._twin()
            vars(model)["_awaits"] = self
            for name in model._state:
                del vars(model)[name]
        self._versions[id(model)] = model, newest

    def _show(self, model: Model) -> None:
        vars(model).update(vars(self._hidden.pop(id(model))[1]))
        del vars(model)["_awaits"], self._versions[id(model)]

    def _send(self) -> None:
        tasks, self._gathered, self._snapshots, self._n_bytes = self._gathered, [], {}, 0
        self._made.clear()
        self._runner.start(tasks)

    def _wait(self, number: int) -> None:
        """Retire the tasks up to this one."""
        try:
            while self._unretired and (task := self._unretired[0]).record.number <= number:
                if self._gathered and self._gathered[0] is task:
                    self._send()
                self._runner.wait(task)
                self._retire(task)
        except BaseException as error:
            self._drop(error)
            if self._around and isinstance(error, Exception):
                raise EarlierError(error) from None
            raise

    def _retire(self, task: Task) -> None:
        for model, _, new in task.versions:
            if new.value is not None:  # A function of the user's may train a model, and then fail.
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
        """The sequential program would never have made the calls that have not retired."""
        if self._unretired:
            self._dropped.append(
                (range(self._unretired[0].record.number, len(self._records)), error)
            )
        for model, _ in list(self._hidden.values()):
            self._show(model)
        self._unretired.clear()
        self._gathered, self._snapshots, self._n_bytes = [], {}, 0
        self._made.clear()
        self._runner.cancel(wait=not isinstance(error, KeyboardInterrupt))


def _copy_of(value: Any) -> tuple[Any, ...]:
    return None, (value,), {}


def _name(operation: Operation, arguments: tuple[Any, ...]) -> str:
    if getattr(operation.function, "__name__", "") == "__call__":
        return str(getattr(arguments[0], "__name__", type(arguments[0]).__name__))
    name = getattr(operation.function, "__qualname__", None) or type(operation.function).__name__
    return str(getattr(operation.function, "__name__", name) if "<locals>" in name else name)


def _raise_at(site: Site, error: BaseException) -> NoReturn:
    """With the line that made the call in its traceback."""
    code = compile("\n" * (site.line - 1) + "raise error", site.file, "exec")
    exec(code.replace(co_name=site.function), {"error": error})
    raise error
