"""A program run by NumPy, a step at a time. This is what each operation means."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.custom.program import GUARDED, Program, Step

Array = NDArray[Any]

_NUMPY_NAMES = {
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
    "select": "where",
    "fabs": "absolute",
    **{name: f"arc{name[1:]}" for name in "asin acos atan atan2 asinh acosh atanh".split()},  # noqa: SIM905
}


def run(program: Program, dtype: np.dtype[Any], fetch: Callable[[Step], Any]) -> Any:
    """`fetch` gives the values of an input, a tap or a captured number, which must broadcast."""
    values: dict[int, Any] = {}
    last_uses = _last_uses(program)
    for place, step in enumerate(program.steps):
        operation, operands = step.operation, [values[k] for k in step.operands]
        if operation == "literal":
            values[place] = dtype.type(float.fromhex(step.detail))
        elif operation == "truth":
            values[place] = step.detail
        elif operands:
            result = _function(operation)(*operands[: GUARDED.get(operation)])
            values[place] = result if result.dtype == bool else result.astype(dtype, copy=False)
        else:
            values[place] = fetch(step)
        for done in {k for k in step.operands if last_uses[k] == place}:
            del values[done]
    return values[len(program.steps) - 1]


@functools.lru_cache(maxsize=64)
def _last_uses(program: Program) -> dict[int, int]:
    return {k: place for place, step in enumerate(program.steps) for k in step.operands}


@functools.cache
def _function(operation: str) -> Callable[..., Any]:
    own: dict[str, Callable[..., Any]] = {"remainder": _remainder, "pow": _pow}
    if operation in own:
        return own[operation]
    if operation in ("erf", "erfc", "gamma", "lgamma"):
        from scipy import special

        if operation == "lgamma":
            return lambda x: np.where(  # SciPy's is wrong for -inf, and for subnormal numbers.
                abs(x) < 1e-30, -np.log(abs(x)), special.gammaln(np.where(np.isinf(x), np.inf, x))
            )
        return getattr(special, operation)  # type: ignore[no-any-return]
    return getattr(np, _NUMPY_NAMES.get(operation, operation))  # type: ignore[no-any-return]


def _pow(x: Array, y: Array) -> Any:
    """NumPy takes a lone exponent of 0.5 for a square root, which differs at -0 and -inf."""
    if np.size(y) == 1 and y == 0.5:
        return np.where(np.isinf(x), np.inf, np.sqrt(x) + 0)
    return np.power(x, y)


def _remainder(x: Array, y: Array) -> Any:
    """IEEE's: from the nearest multiple of y, or from the even one of two."""
    a, b = np.abs(x), np.abs(y)
    above = np.fmod(a, b)
    below, is_odd = b - above, np.fmod(a, b + b) >= b
    return np.copysign(1, x) * np.where((below < above) | (below == above) & is_odd, -below, above)
