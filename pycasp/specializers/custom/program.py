"""What a function is lowered to: straight-line steps, which every back end can run.

Loops are unrolled, calls are inlined, and both sides of a branch are worked out and one selected.
A step gives a number or a truth, and refers to its operands by their places.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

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

_GUARDED_COST = 30


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    detail: Any = None
    """Of an "input", or a "captured" number, which it is. Of a "tap", the input and the offsets in
    rows and columns. Of a "literal", its `float.hex`. Of a "truth", its value."""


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
    def taps(self) -> list[tuple[int, int, int]]:
        return sorted(step.detail for step in self.steps if step.operation == "tap")

    @cached_property
    def plain_inputs(self) -> list[int]:
        """Those that it reads without an offset."""
        return sorted(step.detail for step in self.steps if step.operation == "input")


class Lowered(NamedTuple):
    program: Program
    captured: tuple[float, ...] = ()
    """Floats from outside the function. They are arguments, so a new value needs no new build."""


class Builder:
    """Collects steps, each once however often it is asked for."""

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
        """The steps that lead to this result."""
        needed = {result}
        for place in range(result, -1, -1):
            if place in needed:
                needed.update(self.steps[place].operands)
        places = {old: new for new, old in enumerate(sorted(needed))}
        steps = (self.steps[old] for old in places)
        moved = tuple(s._replace(operands=tuple(places[k] for k in s.operands)) for s in steps)
        return Lowered(Program(moved, n_inputs), tuple(self._captured))
