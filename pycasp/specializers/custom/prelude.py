"""Operations that C lacks or gives another meaning, written in the Python that we compile.

They are never run as Python, so where that would raise they give infinity or NaN.
"""

import math
from collections.abc import Callable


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
