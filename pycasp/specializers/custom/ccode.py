"""A program as statements of C, which serve OpenMP and CUDA alike.

Each has a header, `custom/python.h.mako`, that defines the types `number` and `truth` and the `py_`
functions: on vectors for the one, and on single values for the other. None of the user's text, not
even a name, gets into the source.
"""

import math
from collections.abc import Iterator

import numpy as np

from pycasp.specializers.custom.program import GUARDED, TRUTHS, Program, Step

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


def variables(program: Program, itemsize: int, copies: int = 1) -> dict[str, object]:
    """What `common/function.h.mako` is rendered with, in a kernel that inlines it so many times."""
    return {
        "statements": list(_statements(program, itemsize)),
        "result": f"v{len(program.steps) - 1}",
        "guarded": GUARDED,
        "inline_maths": program.n_calls * copies <= _MAX_INLINED_CALLS,
    }


def _statements(program: Program, itemsize: int) -> Iterator[str]:
    for place, step in enumerate(program.steps):
        kind = "truth" if step.operation in TRUTHS else "number"
        yield f"const {kind} v{place}{{way}} = {_expression(step, itemsize)};"


def _expression(step: Step, itemsize: int) -> str:
    operation, detail, operands = (
        step.operation,
        step.detail,
        [f"v{k}{{way}}" for k in step.operands],
    )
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
