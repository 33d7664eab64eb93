"""What a function is lowered to, and how that becomes NumPy calls or statements of C.

A program is a straight line of steps. Loops are unrolled, calls are inlined, and both sides of a
branch are worked out and one selected. A step gives a number or a truth, and refers to its operands
by their places. `interpret` defines what each operation means.

The C serves OpenMP and GPUs alike. Each has a header, `custom/python.h.mako`, that defines the
types `number` and `truth` and the `py_` functions: on vectors for the one, and on single values for
the other. None of the user's text, not even a name, gets into the source.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TRUTHS = frozenset({"less", "less_equal", "equal", "not_equal", "and", "or", "not", "truth"})

GUARDED = {
    **dict.fromkeys(("exp", "expm1", "log", "log2", "log10", "log1p", "cbrt"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("erf", "erfc", "gamma", "lgamma"), 1),
    **dict.fromkeys(("pow", "atan2", "hypot", "fmod", "remainder", "nextafter"), 2),
}
"""The costly functions of `math`, and how many numbers each takes. One more operand is a truth, the
guard. Where that is false, the result is not used and need not be worked out."""

MAX_INPUTS = 32  # A kernel keeps a tile of each on its stack.
_GUARDED_COST = 30

Values = NDArray[Any]

_NUMPY_NAMES = {
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
    "select": "where",
    "fabs": "absolute",
    **{name: f"arc{name[1:]}" for name in "asin acos atan atan2 asinh acosh atanh".split()},  # noqa: SIM905
}

_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
}
_MAX_INLINED_CALLS = 16  # With more, the compiler's time grows faster than the kernel's shrinks.


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    detail: Any = None
    """An "input" or a "captured" number has its index here, and a "tap" has its input with the
    offsets in rows and columns. A "literal" has its `float.hex`, and a "truth" has its value."""


class Reach(NamedTuple):
    """How far a stencil's taps lie from its result."""

    up: int
    down: int
    left: int
    right: int


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    """The last is the result."""
    n_inputs: int

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.steps, self.n_inputs)  # A hash holds for one process only.

    @cached_property
    def _hash(self) -> int:
        return hash(self.steps)

    @cached_property
    def n_calls(self) -> int:
        return sum(step.operation in GUARDED for step in self.steps)

    @cached_property
    def cost(self) -> int:
        """Roughly, in instructions."""
        return len(self.steps) + _GUARDED_COST * self.n_calls

    @cached_property
    def last_uses(self) -> dict[int, int]:
        return {k: place for place, step in enumerate(self.steps) for k in step.operands}

    @cached_property
    def taps(self) -> list[tuple[int, int, int]]:
        return sorted(step.detail for step in self.steps if step.operation == "tap")

    @cached_property
    def reach(self) -> Reach:
        _, rows, columns = zip((0, 0, 0), *self.taps, strict=True)
        return Reach(-min(rows), max(rows), -min(columns), max(columns))

    @cached_property
    def tapped_inputs(self) -> list[int]:
        return sorted({k for k, _, _ in self.taps})

    @cached_property
    def plain_inputs(self) -> list[int]:
        """The inputs that it reads without an offset."""
        return sorted(step.detail for step in self.steps if step.operation == "input")


class Lowered(NamedTuple):
    program: Program
    captured: tuple[float, ...] = ()
    """Floats from outside the function. They are arguments, so a new value needs no new build."""


class Builder:
    """Collects steps. A step that is added again is shared, as a common subexpression."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[Step, int] = {}
        self._captured: list[float] = []

    def add(self, operation: str, *operands: int, detail: object = None) -> int:
        step = Step(operation, operands, detail)
        if step not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return self._places[step]

    def literal(self, value: float) -> int:
        return self.add("literal", detail=value.hex())

    def capture(self, value: float) -> int:
        self._captured.append(value)
        return self.add("captured", detail=len(self._captured) - 1)

    def inline(self, lowered: Lowered, inputs: Sequence[int], *, freeze: bool = False) -> int:
        """Add another program, and give its result. `freeze` makes its captured numbers literal."""
        places: list[int] = []
        for operation, operands, detail in lowered.program.steps:
            if operation == "input":
                places.append(inputs[detail])
            elif operation == "captured":
                places.append((self.literal if freeze else self.capture)(lowered.captured[detail]))
            else:
                places.append(self.add(operation, *(places[k] for k in operands), detail=detail))
        return places[-1]

    def finish(self, result: int, n_inputs: int) -> Lowered:
        """The program of only those steps that lead to this result."""
        needed = {result}
        for place in range(result, -1, -1):
            if place in needed:
                needed.update(self.steps[place].operands)
        places = {old: new for new, old in enumerate(sorted(needed))}
        steps = (self.steps[old] for old in places)
        moved = tuple(s._replace(operands=tuple(places[k] for k in s.operands)) for s in steps)
        return Lowered(Program(moved, n_inputs), tuple(self._captured))


def interpret(program: Program, dtype: np.dtype[Any], fetch: Callable[[Step], Any]) -> Any:
    """`fetch` gives the values of an input, a tap or a captured number, which must broadcast."""
    values: dict[int, Any] = {}
    for place, step in enumerate(program.steps):
        operation, operands = step.operation, [values[k] for k in step.operands]
        if operation == "literal":
            values[place] = dtype.type(float.fromhex(step.detail))
        elif operation == "truth":
            values[place] = step.detail
        elif operands:
            result = _numpy_function(operation)(*operands[: GUARDED.get(operation)])
            values[place] = result if result.dtype == bool else result.astype(dtype, copy=False)
        else:
            values[place] = fetch(step)
        for done in {k for k in step.operands if program.last_uses[k] == place}:
            del values[done]
    return values[len(program.steps) - 1]


@functools.cache
def _numpy_function(operation: str) -> Callable[..., Any]:
    if own := {"remainder": _remainder, "pow": _pow}.get(operation):
        return own
    if operation in ("erf", "erfc", "gamma", "lgamma"):
        from scipy import special

        if operation == "lgamma":
            return lambda x: np.where(  # SciPy's is wrong for -inf, and for subnormal numbers.
                abs(x) < 1e-30, -np.log(abs(x)), special.gammaln(np.where(np.isinf(x), np.inf, x))
            )
        return getattr(special, operation)  # type: ignore[no-any-return]
    return getattr(np, _NUMPY_NAMES.get(operation, operation))  # type: ignore[no-any-return]


def _pow(x: Values, y: Values) -> Any:
    """NumPy takes a lone exponent of 0.5 for a square root, which differs at -0 and -inf."""
    if np.size(y) == 1 and y == 0.5:
        return np.where(np.isinf(x), np.inf, np.sqrt(x) + 0)
    return np.power(x, y)


def _remainder(x: Values, y: Values) -> Any:
    """IEEE's: from the nearest multiple of y, or from the even one of two."""
    a, b = np.abs(x), np.abs(y)
    above = np.fmod(a, b)
    below, is_odd = b - above, np.fmod(a, b + b) >= b
    return np.copysign(1, x) * np.where((below < above) | (below == above) & is_odd, -below, above)


def c_variables(program: Program, itemsize: int, copies: int = 1) -> dict[str, object]:
    """What `common/function.h.mako` is rendered with, in a kernel that inlines it so many times."""
    return {
        "statements": [_statement(k, step, itemsize) for k, step in enumerate(program.steps)],
        "result": f"v{len(program.steps) - 1}",
        "guarded": GUARDED,
        "inline_maths": program.n_calls * copies <= _MAX_INLINED_CALLS,
    }


def _statement(place: int, step: Step, itemsize: int) -> str:
    kind = "truth" if step.operation in TRUTHS else "number"
    return f"const {kind} v{place}{{way}} = {_expression(step, itemsize)};"


def _expression(step: Step, itemsize: int) -> str:
    operation, places, detail = step
    operands = [f"v{k}{{way}}" for k in places]
    if operation in _OPERATORS:
        return _OPERATORS[operation].format(*operands)
    if operation == "input":
        return f"INPUT{{way}}({detail:d})"
    if operation == "tap":
        return "TAP({:d}, {:d}, {:d})".format(*detail)
    if operation == "captured":
        return f"py_number(captured[{detail:d}])"
    if operation == "literal":
        return f"py_number({_literal(float.fromhex(detail), itemsize)})"
    if operation == "truth":
        return f"py_truth({detail:d})"
    return f"py_{operation}({', '.join(operands)})"


def _literal(value: float, itemsize: int) -> str:
    with np.errstate(over="ignore"):
        value = float(np.float32(value)) if itemsize == 4 else value
    if math.isfinite(value):
        return repr(value)
    return "-" * (math.copysign(1, value) < 0) + ("NAN" if math.isnan(value) else "INFINITY")
