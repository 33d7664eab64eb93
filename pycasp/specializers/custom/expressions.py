"""Lowering expressions. What is known is worked out now, by Python, and the rest becomes steps."""

import ast
import contextlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from pycasp.errors import CompilerError
from pycasp.specializers.custom import operations, source
from pycasp.specializers.custom.values import (
    FALSE,
    SEQUENCES,
    TRUE,
    Known,
    Reads,
    Steps,
    Unsupported,
    Value,
    Window,
    describe,
)

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MAX_OFFSET = 1 << 40


@dataclass
class Context:
    """What the lowering of a function shares with those of the functions that it calls."""

    steps: Steps = field(default_factory=Steps)
    reads: Reads = field(default_factory=Reads)
    trees: dict[Any, source.Tree] = field(default_factory=dict)
    callers: list[FunctionType] = field(default_factory=list)
    n_dimensions: int | None = None
    """How many offsets a stencil's arrays are indexed by."""


@dataclass
class Expressions(ABC):
    context: Context
    function: FunctionType
    names: dict[str, Value]
    """The local variables that are sure to have values here."""
    live: Value
    """The truth that is true for the elements for which Python would be here."""

    @abstractmethod
    def call(self, function: Any, values: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        """Inline a function that is written in Python."""

    @property
    def steps(self) -> Steps:
        return self.context.steps

    def fault(self, node: ast.stmt | ast.expr, reason: object) -> CompilerError:
        text = ast.unparse(node).partition("\n")[0][:100]
        return CompilerError(
            source.unsupported(self.function, node.lineno, f"{reason}\n    {text}")
        )

    def value(self, node: ast.expr) -> Value:
        try:
            result: Value = getattr(self, f"_{type(node).__name__.lower()}")(node)
        except Unsupported as unsupported:
            raise self.fault(node, unsupported) from unsupported
        return result

    def operate(self, function: Any, *values: Value) -> Value:
        """`function` is a built-in, or the node of an operator."""
        function = _OPERATORS.get(type(function), function)
        return operations.apply(
            self.steps, function, values, self.live, lambda f, given: self.call(f, given, {})
        )

    @contextlib.contextmanager
    def _only_where(self, truth: Value) -> Iterator[None]:
        before, self.live = self.live, self.steps.both(self.live, truth)
        yield
        self.live = before

    def _constant(self, node: ast.Constant) -> Value:
        return Known(node.value)

    def _tuple(self, node: ast.Tuple) -> Value:
        return tuple(map(self.value, node.elts))

    def _name(self, node: ast.Name) -> Value:
        if node.id in self.names:
            return self.names[node.id]
        if node.id in self.function.__code__.co_varnames:
            raise Unsupported(
                f"{node.id} may have no value here. Assign it a number on every path."
            )
        return self.context.reads.name(self.function, node.id)

    def _attribute(self, node: ast.Attribute) -> Value:
        if not isinstance(owner := self.value(node.value), Known):
            raise Unsupported(f"{describe(owner)} has no attributes here.")
        if owner.value is math and node.attr in ("pi", "e", "tau", "inf", "nan"):
            return Known(getattr(math, node.attr))
        try:
            return self.context.reads.attribute(owner.value, node.attr)
        except AttributeError as error:
            raise Unsupported(f"{error}.") from None

    def _subscript(self, node: ast.Subscript) -> Value:
        whole, index = self.value(node.value), self.value(node.slice)
        parts = []
        for part in index if isinstance(index, tuple) else [index]:
            if not isinstance(part, Known):
                raise Unsupported(f"an index must be a constant, not {describe(part)}.")
            parts.append(part.value)
        key = tuple(parts) if isinstance(index, tuple) else parts[0]
        if isinstance(whole, Window):
            return self._tap(whole, key if isinstance(key, tuple) else (key,))
        try:
            if isinstance(whole, tuple):
                return whole[operator.index(key)]  # type: ignore[arg-type]
            if isinstance(whole, Known) and isinstance(whole.value, (*SEQUENCES, dict)):
                return Known.of(whole.value[key], whole.is_captured)  # type: ignore[index]
        except (LookupError, TypeError) as error:
            raise Unsupported(f"the index {key!r} does not fit: {error}.") from None
        raise Unsupported(
            f"{describe(whole)} cannot be indexed. To read neighbours, write a stencil."
        )

    def _tap(self, window: Window, offsets: tuple[Any, ...]) -> Value:
        if not all(isinstance(each, int) and abs(each) < _MAX_OFFSET for each in offsets):
            raise Unsupported("a stencil's offsets must be whole numbers, under 2**40 in size.")
        if len(offsets) not in (1, 2) or self.context.n_dimensions not in (None, len(offsets)):
            raise Unsupported(
                "a stencil indexes its arrays by one offset throughout, or else by two."
            )
        self.context.n_dimensions = len(offsets)
        return self.steps.add("tap", detail=(window.input, *map(int, (0, *offsets)[-2:])))

    def _binop(self, node: ast.BinOp) -> Value:
        return self.operate(node.op, self.value(node.left), self.value(node.right))

    def _unaryop(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.steps.negate(self.steps.truth(self.value(node.operand)))
        return self.operate(node.op, self.value(node.operand))

    def _compare(self, node: ast.Compare) -> Value:
        truth: Value = TRUE
        left = self.value(node.left)
        for comparison, operand in zip(node.ops, node.comparators, strict=True):
            if truth is not FALSE:
                holds = self.operate(comparison, left, left := self.value(operand))
                truth = self.steps.both(truth, self.steps.truth(holds))
        return truth

    def _boolop(self, node: ast.BoolOp) -> Value:
        """`a and b` is b if a is true, and otherwise a itself."""
        steps, is_and, result = self.steps, isinstance(node.op, ast.And), self.value(node.values[0])
        for operand in node.values[1:]:
            goes_on = steps.truth(result) if is_and else steps.negate(steps.truth(result))
            if goes_on is FALSE:
                break
            with self._only_where(goes_on):
                value = self.value(operand)
            if steps.is_truth(result) and steps.is_truth(value):
                result = (steps.both if is_and else steps.either)(result, value)
            else:
                result = steps.select(goes_on, value, result)
        return result

    def _ifexp(self, node: ast.IfExp) -> Value:
        if isinstance(truth := self.steps.truth(self.value(node.test)), Known):
            return self.value(node.body if truth is TRUE else node.orelse)
        with self._only_where(truth):
            chosen = self.value(node.body)
        with self._only_where(self.steps.negate(truth)):
            return self.steps.select(truth, chosen, self.value(node.orelse))

    def _call(self, node: ast.Call) -> Value:
        if not isinstance(callee := self.value(node.func), Known):
            raise Unsupported(f"{describe(callee)} cannot be called.")
        values = [self.value(each) for each in node.args]
        keywords = {str(each.arg): self.value(each.value) for each in node.keywords}
        if not operations.is_built_in(callee.value):
            return self.call(callee.value, values, keywords)
        if keywords:
            raise Unsupported(f"{callee.value.__name__} is not supported with keywords.")
        return self.operate(callee.value, *values)
