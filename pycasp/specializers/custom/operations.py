"""Python's operators, built-ins and `math` functions, as steps.

Those that C lacks, or gives another meaning, are written here in the Python that we compile. They
are never run as Python, so where that would raise they give infinity or NaN.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from pycasp.specializers.custom.program import GUARDED
from pycasp.specializers.custom.values import (
    SEQUENCES,
    Known,
    Steps,
    Unsupported,
    Value,
    Varying,
    describe,
)

Inline = Callable[[Any, Sequence[Value]], Value]


def modulo(a: float, b: float) -> float:
    """It has the sign of b, where fmod has that of a."""
    rest = math.fmod(a, b)
    if rest == 0:
        return math.copysign(0.0, b)
    return rest + b if (rest < 0) != (b < 0) else rest


def floor_divide(a: float, b: float) -> float:
    """Not floor(a / b), whose quotient may have been rounded up: 1 // 0.1 is 9."""
    if b == 0:
        return a / b
    rest = math.fmod(a, b)
    quotient = (a - rest) / b
    if rest != 0 and (rest < 0) != (b < 0):
        quotient -= 1
    if quotient == 0:
        return math.copysign(0.0, a / b)
    whole = math.floor(quotient)
    return whole + 1 if quotient - whole > 0.5 else whole


def log_to_base(x: float, base: float) -> float:
    return math.log(x) / math.log(base)


POWERS: dict[float, Callable[[float], float]] = {
    -1: lambda x: 1 / x,
    0.5: lambda x: math.inf if x == -math.inf else math.sqrt(x) + 0.0,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
"""Exponents that have a quicker way than pow."""


OF_MATH: dict[str, Callable[[float], float]] = {
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "exp2": lambda x: 2**x,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}

_WATCHED = (Real, str, type(None), dict, *SEQUENCES)  # A change within anything else goes unseen.

_MATH = [function for name, function in vars(math).items() if callable(function) and name[0] != "_"]

# The operation, and how many numbers it takes.
_PLAIN: dict[object, tuple[str, int]] = {
    operator.add: ("add", 2),
    operator.sub: ("subtract", 2),
    operator.mul: ("multiply", 2),
    operator.truediv: ("divide", 2),
    operator.neg: ("negative", 1),
    operator.lt: ("less", 2),
    operator.le: ("less_equal", 2),
    operator.eq: ("equal", 2),
    operator.ne: ("not_equal", 2),
    abs: ("fabs", 1),
    math.fabs: ("fabs", 1),
    math.sqrt: ("sqrt", 1),
    math.copysign: ("copysign", 2),
}
_MIRRORED: dict[object, str] = {operator.gt: "less", operator.ge: "less_equal"}
_ROUNDINGS: dict[object, str] = {
    math.floor: "floor",
    math.ceil: "ceil",
    math.trunc: "trunc",
    int: "trunc",
    round: "rint",
}
_WRITTEN: dict[object, Callable[[float, float], float]] = {
    operator.mod: modulo,
    operator.floordiv: floor_divide,
    math.log: log_to_base,
}
_OTHERS = (operator.pos, operator.pow, pow, min, max, float, bool, range, len)
_FUNCTIONS = (*_MATH, *_PLAIN, *_MIRRORED, *_ROUNDINGS, *_WRITTEN, *_OTHERS)


def is_built_in(function: object) -> bool:
    return any(function is each for each in _FUNCTIONS)


def apply(
    steps: Steps, function: Any, values: Sequence[Value], guard: Value, inline: Inline
) -> Value:
    """Call a built-in. `inline` lowers a call of a function that is written above."""
    if (folded := _fold(function, values)) is not None:
        return folded
    name, count = function.__name__, len(values)
    if function in (min, max):
        return _extreme(steps, function, values, guard, inline)
    if function in _MIRRORED:
        return steps.apply(_MIRRORED[function], *reversed(values))
    if function in _PLAIN and count == _PLAIN[function][1]:
        return steps.apply(_PLAIN[function][0], *values)
    if function in _WRITTEN and count == 2:
        return inline(_WRITTEN[function], values)
    if name == "pow" and count == 2 and (quick := _quick_power(values[1])):
        return inline(quick, [Varying(steps.number(values[0]))])
    if count == GUARDED.get(name):
        return steps.add(name, *map(steps.number, values), steps.place_of(guard))
    if count == 1:
        if function in _ROUNDINGS:  # They give an int, whose zero has no sign.
            return steps.apply("add", steps.apply(_ROUNDINGS[function], *values), Known(0))
        if name in OF_MATH:
            return inline(OF_MATH[name], values)
        if function is bool:
            return steps.truth(values[0])
        if function in (float, operator.pos):
            return Varying(steps.number(values[0]))
    if function is len and count == 1 and isinstance(values[0], tuple):
        return Known(len(values[0]))
    if function is range:
        given = " and ".join(map(describe, values)) or "nothing"
        raise Unsupported(f"range needs constant whole numbers, and is given {given}.")
    raise Unsupported(
        f"{name} is not supported with {count} argument{'s' * (count != 1)} like this."
    )


def _fold(function: Any, values: Sequence[Value]) -> Known | None:
    """Python's own answer for constants. Where it has none, the steps give infinity or NaN."""
    known = [v for v in values if isinstance(v, Known) and isinstance(v.value, _WATCHED)]
    if len(known) == len(values):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            answer = function(*(each.value for each in known))
            result = Known.of(answer, any(each.is_captured for each in known))
            if isinstance(result.value, Real | range):
                return result
    return None


def _quick_power(exponent: Value) -> Callable[[float], float] | None:
    if isinstance(exponent, Known) and isinstance(exponent.value, int | float):
        return POWERS.get(exponent.value)
    return None


def _extreme(
    steps: Steps, function: Any, values: Sequence[Value], guard: Value, inline: Inline
) -> Value:
    """As in Python, a later value wins only if it compares better, so a first NaN stays."""
    if len(values) == 1 and isinstance(values[0], tuple) and values[0]:
        values = values[0]
    elif len(values) < 2:
        raise Unsupported(f"{function.__name__} needs two numbers or more.")
    beats = operator.lt if function is min else operator.gt

    def better(best: Value, value: Value) -> Value:
        truth = steps.truth(apply(steps, beats, [value, best], guard, inline))
        return steps.select(truth, value, best)

    return functools.reduce(better, values)
