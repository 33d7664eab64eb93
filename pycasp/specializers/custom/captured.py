"""What a function reads from outside itself, and whether any of that has changed since."""

import builtins
import functools
from collections.abc import Callable
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np

from pycasp.specializers.custom.values import Known, Refusal


class Undefined(Refusal):
    """A name has no value. It may get one before the function is called."""


class Reads:
    def __init__(self) -> None:
        self._stamps: list[tuple[Callable[[], object], object]] = []
        self._values: dict[object, tuple[object, Known]] = {}

    def name(self, function: FunctionType, name: str) -> Known:
        """From its closure, its module or the built-ins."""
        return self._read(_look_up, function, name)

    def attribute(self, owner: object, name: str) -> Known:
        return self._read(getattr, owner, name)

    def are_current(self) -> bool:
        try:
            return all(_stamp(read()) == stamp for read, stamp in self._stamps)
        except (Undefined, AttributeError):
            return False

    def _read(self, how: Callable[[Any, str], object], owner: object, name: str) -> Known:
        if (key := (how, id(owner), name)) not in self._values:
            read = functools.partial(how, owner, name)
            self._stamps.append((read, _stamp(value := read())))
            self._values[key] = owner, Known.of(value, is_captured=True)
        return self._values[key][1]


def _look_up(function: FunctionType, name: str) -> object:
    try:
        if name in (closure := function.__code__.co_freevars):
            return (function.__closure__ or ())[closure.index(name)].cell_contents
        if name in function.__globals__:
            return function.__globals__[name]
        return vars(builtins)[name]
    except (KeyError, ValueError):
        raise Undefined(f"the name {name!r} is not defined.") from None


def _stamp(value: object) -> object:
    """Equal only for values that a function cannot tell apart, whatever is edited in place."""
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, Real | str | range):
        return type(value), value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, np.ndarray):
        return _stamp(value.tolist())
    if isinstance(value, tuple | list):
        return type(value), [_stamp(each) for each in value]
    if isinstance(value, dict):
        return type(value), {key: _stamp(each) for key, each in value.items()}
    return _Same(value)


class _Same:
    """An object by its identity. Whatever is read from it is a read of its own."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value
