"""Working out one task's result, in this process or in a helper."""

import contextlib
import contextvars
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from pycasp import deferral
from pycasp.backends.device import DeviceArray
from pycasp.composition import pipeline
from pycasp.composition.deferred.tasks import Cell, Record, Task, filled
from pycasp.composition.memory import checksum, fetch
from pycasp.deferral import Model
from pycasp.errors import recorded_warnings

_in_task = contextvars.ContextVar("pycasp.task", default=False)
is_in_task = _in_task.get


def perform(task: Task, worker: str) -> None:
    """Its error and its warnings are kept in it. Run it in a context of its own."""
    deferral.current.set(None)
    _in_task.set(True)
    with recorded_warnings() as caught:
        try:
            with recorded(task.record, worker):
                task.result.value = value = _fused_value(task) if task.fused else _value(task)
            if isinstance(value, DeviceArray):
                task.record.device = f"{value.device.backend_name} {value.device.number}"
        except BaseException as error:
            task.error = error
    task.warnings = tuple(caught.values())


def _value(task: Task) -> Any:
    operation = task.operation
    own: dict[int, Any] = {}
    for _, old, new in task.versions:
        if old is not None:
            new.value = own[id(old)] = old.value._twin()

    def value_of(cell: Cell) -> Any:
        if id(cell) not in own:
            value = cell.value
            if isinstance(value, DeviceArray) and operation.on_device is None:
                value = fetch(value)
            if operation.is_users and (is_array(value) or isinstance(value, Model)):
                # A copy of its own, since it may keep it or return it.
                lent.append((value, value := value.copy("K") if is_array(value) else value._twin()))
            own[id(cell)] = value
        return own[id(cell)]

    lent: list[tuple[Any, Any]] = []
    function, arguments, keywords = filled(task.given, value_of)
    if not operation.is_users:
        return (operation.on_device or operation.function)(*arguments, **keywords)
    lists = [
        (each, each.copy())
        for each in (*arguments, *keywords.values())
        if type(each) in (list, dict)
    ]
    result = function(*arguments, **keywords)
    if not all(is_same(*pair) for pair in (*lent, *lists)):
        raise ValueError(
            f"{task.record.name} changed an array, a list or a model that it was given, after the "
            "program had gone on without the change. Return the new value, or do not defer it. A "
            "function that changes a model must not be pure."
        )
    return result


def _fused_value(task: Task) -> Any:
    calls = []
    for each in (*task.fused, task):
        _, arguments, keywords = filled(each.given, lambda cell: cell.value)
        calls.append(
            (pipeline.Call(each.operation.function, arguments[:-1], keywords), arguments[-1])
        )
    try:
        return pipeline.run_fused([call for call, _ in calls], calls[0][1])
    except Exception:  # Singly, to find which of the calls it was.
        for each in task.fused:
            try:
                each.result.value = _value(each)
            except Exception as error:
                each.error = error
                raise
        return _value(task)


@contextlib.contextmanager
def recorded(record: Record, worker: str) -> Iterator[None]:
    record.start, record.worker = time.perf_counter(), worker
    try:
        yield
    finally:
        record.end = time.perf_counter()


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def is_same(a: Any, b: Any) -> bool:
    """Of an array, a model, a list or a dictionary, and a copy that was made of it."""
    if is_array(a):
        return checksum(a) == checksum(b)
    if isinstance(a, Model):
        return a._is_same(b)
    if type(a) is dict:
        return a.keys() == b.keys() and all(a[key] is b[key] for key in a)
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
