"""What an expression stands for while a function is lowered, and what it reads from outside."""

import builtins
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np

from pycasp.specializers.custom.program import TRUTHS, Builder

_MAX_STEPS = 20_000  # A compiler takes some tens of seconds over so many.

SEQUENCES = (tuple, list, range, np.ndarray)


class Unsupported(Exception):
    """Why something cannot be compiled. The lowering adds where."""


@dataclass(frozen=True, eq=False)
class Known:
    """Any Python object that is the same for every element."""

    value: Any
    is_captured: bool = False
    """Whether it depends on something outside the function."""

    @classmethod
    def of(cls, value: object, is_captured: bool) -> "Known":
        is_scalar = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
        return cls(np.asarray(value).item() if is_scalar else value, is_captured)


@dataclass(frozen=True)
class Varying:
    """The result of a step."""

    place: int


@dataclass(frozen=True)
class Window:
    """A stencil's parameter, which may be indexed by offsets."""

    input: int


Value = Known | Varying | Window | tuple["Value", ...]

TRUE, FALSE = Known(True), Known(False)


def is_constant(value: Value) -> bool:
    return isinstance(value, Known) and isinstance(value.value, Real)


class Steps:
    """Operations on values. Truths that are known are always TRUE or FALSE, and need no step."""

    def __init__(self) -> None:
        self.builder = Builder()
        self._captured: dict[Known, int] = {}

    def add(self, operation: str, *operands: int, detail: object = None) -> Varying:
        if len(self.builder.steps) > _MAX_STEPS:
            raise Unsupported(
                f"with its loops unrolled it has over {_MAX_STEPS:,} operations. Shorten them, or "
                "loop in Python around the call."
            )
        return Varying(self.builder.add(operation, *operands, detail=detail))

    def apply(self, operation: str, *numbers: Value) -> Varying:
        return self.add(operation, *map(self.number, numbers))

    def number(self, value: Value) -> int:
        """The place of a step that gives this value as a number."""
        if isinstance(value, Window):
            return self.builder.add("input", detail=value.input)
        if isinstance(value, Varying):
            if not self.is_truth(value):
                return value.place
            return self.builder.add("select", value.place, *map(self.builder.literal, (1.0, 0.0)))
        if not (isinstance(value, Known) and is_constant(value)):
            raise Unsupported(f"a number is needed here, not {describe(value)}.")
        try:
            number = float(value.value)
        except OverflowError:
            number = math.inf if value.value > 0 else -math.inf
        if not value.is_captured:
            return self.builder.literal(number)
        if value not in self._captured:
            self._captured[value] = self.builder.capture(number)
        return self._captured[value]

    def is_truth(self, value: Value) -> bool:
        return isinstance(value, Varying) and self.builder.steps[value.place].operation in TRUTHS

    def truth(self, value: Value) -> Value:
        """bool(value)."""
        if isinstance(value, Known) and isinstance(value.value, Real | str | None):
            return TRUE if value.value else FALSE
        return value if self.is_truth(value) else self.apply("not_equal", value, Known(0))

    def place_of(self, truth: Value) -> int:
        if isinstance(truth, Varying):
            return truth.place
        return self.builder.add("truth", detail=truth is TRUE)

    def negate(self, truth: Value) -> Value:
        if isinstance(truth, Varying):
            return self.add("not", truth.place)
        return FALSE if truth is TRUE else TRUE

    def both(self, a: Value, b: Value) -> Value:
        if isinstance(a, Varying) and isinstance(b, Varying):
            return self.add("and", a.place, b.place)
        return b if a is TRUE or b is FALSE else a

    def either(self, a: Value, b: Value) -> Value:
        if isinstance(a, Varying) and isinstance(b, Varying):
            return self.add("or", a.place, b.place)
        return b if a is FALSE or b is TRUE else a

    def select(self, truth: Value, a: Value, b: Value) -> Value:
        """a if truth else b."""
        if truth is TRUE or a == b or _are_one_literal(a, b):
            return a
        if truth is FALSE:
            return b
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(self.select(truth, *pair) for pair in zip(a, b, strict=True))
        return self.add("select", self.place_of(truth), self.number(a), self.number(b))


def describe(value: Value) -> str:
    if isinstance(value, Varying | Window):
        return "a number that varies from element to element"
    if isinstance(value, tuple):
        return "a tuple"
    if isinstance(value.value, np.ndarray):
        return "an array (pass it as an argument, or index it)"
    if isinstance(value.value, Real | str | None):
        return repr(value.value)
    return f"an object of type {type(value.value).__name__}"


def _are_one_literal(a: Value, b: Value) -> bool:
    if not (isinstance(a, Known) and isinstance(b, Known)) or a.is_captured or b.is_captured:
        return False
    return is_constant(a) and repr(a.value) == repr(b.value)


class Undefined(Unsupported):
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
