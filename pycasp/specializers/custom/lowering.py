"""Lowering a whole function: its statements, and the functions that it calls.

Elements part ways at an `if`, `break`, `continue` or `return`. Each way is a `_Path`, and where
paths meet again, each variable is selected by the path that its element took.
"""

import ast
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from pycasp.specializers.custom import operations, source
from pycasp.specializers.custom.expressions import Context, Expressions
from pycasp.specializers.custom.program import Lowered
from pycasp.specializers.custom.values import (
    FALSE,
    SEQUENCES,
    TRUE,
    Known,
    Unsupported,
    Value,
    Window,
    describe,
)

_MAX_TURNS = 20_000


class Callee:
    """A decorated function that others may call."""

    __wrapped__: FunctionType


class _Path(NamedTuple):
    live: Value
    names: dict[str, Value]


def lower(function: FunctionType, context: Context, *, as_stencil: bool) -> Lowered:
    """Raises CompilerError, with the file, the line and the reason, if it cannot be done."""
    steps, parameters = context.steps, signature_of(function).parameters
    names: dict[str, Value] = {
        name: Window(k) if as_stencil else steps.add("input", detail=k)
        for k, name in enumerate(parameters)
    }
    result = _Body(context, function, names, TRUE).run(is_outermost=True)
    return steps.builder.finish(steps.number(result), len(parameters))


def signature_of(function: FunctionType) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=False)


@dataclass
class _Body(Expressions):
    is_outermost: bool = False
    returns: list[tuple[Value, Value]] = field(default_factory=list)
    """Where each `return` is reached, and its value."""
    breaks: list[_Path] = field(default_factory=list)
    continues: list[_Path] = field(default_factory=list)

    def run(self, *, is_outermost: bool = False) -> Value:
        context, function, self.is_outermost = self.context, self.function, is_outermost
        for part in ("__code__", "__defaults__", "__kwdefaults__"):  # IPython's reload sets them.
            context.reads.attribute(function, part)
        tree = context.trees[source.key_of(function.__code__)] = source.tree_of(function)
        for node, reason in source.faults(tree):
            raise self.fault(node, reason)
        body = tree.body
        if not isinstance(body, list):
            body = [ast.copy_location(ast.Return(body), body)]

        context.callers.append(function)
        self._block(body)
        context.callers.pop()
        if self.live is not FALSE:
            raise self.fault(body[-1], "it may end here with no value. Return one on every path.")
        result = self.returns[-1][1]
        try:
            for live, value in reversed(self.returns[:-1]):
                result = self.steps.select(live, value, result)
        except Unsupported as unsupported:
            raise self.fault(body[-1], f"its returns differ in kind: {unsupported}") from None
        return result

    def call(self, function: Any, values: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        function = function.__wrapped__ if isinstance(function, Callee) else function
        if not isinstance(function, FunctionType):
            raise Unsupported(_why_not(function))
        if function in self.context.callers:
            raise Unsupported("recursion is not supported. Use a for loop over a constant range.")
        signature = signature_of(function)
        try:
            given = signature.bind(*values, **keywords).arguments
        except TypeError as error:
            raise Unsupported(f"the call does not fit {function.__name__}: {error}.") from None
        names = {name: Known.of(p.default, True) for name, p in signature.parameters.items()}
        return _Body(self.context, function, names | given, self.live).run()

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            try:
                if self.live is not FALSE:
                    getattr(self, f"_{type(node).__name__.lower()}")(node)
            except Unsupported as unsupported:
                raise self.fault(node, unsupported) from unsupported

    def _leave(self) -> _Path:
        path, self.live = _Path(self.live, dict(self.names)), FALSE
        return path

    def _join(self, paths: Sequence[_Path]) -> None:
        """Go on from where these meet. A variable that one of them lacks is lost."""
        paths = [path for path in paths if path.live is not FALSE]
        self.live = FALSE
        for path in paths:
            self.live = self.steps.either(self.live, path.live)
        self.names = paths.pop().names if paths else {}
        for live, names in reversed(paths):
            both = (name for name in self.names if name in names)
            self.names = {n: self.steps.select(live, names[n], self.names[n]) for n in both}

    def _store(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
            return
        assert isinstance(target, ast.Tuple)
        if len(parts := _elements(value)) != len(target.elts):
            raise Unsupported(
                f"{len(parts)} values cannot be assigned to {len(target.elts)} names."
            )
        for each, part in zip(target.elts, parts, strict=True):
            self._store(each, part)

    def _assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self._store(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._store(node.target, self.value(node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        value = self.operate(node.op, self.value(node.target), self.value(node.value))
        self._store(node.target, value)

    def _expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _pass(self, node: ast.Pass) -> None:
        pass

    def _return(self, node: ast.Return) -> None:
        value = Known(None) if node.value is None else self.value(node.value)
        if self.is_outermost:
            self.steps.number(value)  # So that a refusal has this line.
        self.returns.append((self._leave().live, value))

    def _break(self, node: ast.Break) -> None:
        self.breaks.append(self._leave())

    def _continue(self, node: ast.Continue) -> None:
        self.continues.append(self._leave())

    def _if(self, node: ast.If) -> None:
        steps, truth = self.steps, self.steps.truth(self.value(node.test))
        before, ends, nobody_left = self._leave(), [], True
        for taken, body in ((truth, node.body), (steps.negate(truth), node.orelse)):
            self.live = live = steps.both(before.live, taken)
            self.names = dict(before.names)
            self._block(body)
            nobody_left &= self.live == live
            ends.append(self._leave())
        self._join(ends)
        self.live = before.live if nobody_left else self.live

    def _for(self, node: ast.For) -> None:
        outer, live, n_returns = (self.breaks, self.continues), self.live, len(self.returns)
        self.breaks = []
        for value in _elements(self.value(node.iter)):
            if self.live is FALSE:
                break
            self.continues = []
            self._store(node.target, value)
            self._block(node.body)
            self._join([*self.continues, self._leave()])
        breaks, (self.breaks, self.continues) = self.breaks, outer
        self._block(node.orelse)
        self._join([*breaks, self._leave()])
        if len(self.returns) == n_returns and not node.orelse:
            self.live = live


def _elements(value: Value) -> Sequence[Value]:
    if isinstance(value, tuple):
        return value
    if not (isinstance(value, Known) and isinstance(value.value, SEQUENCES)):
        raise Unsupported(f"a constant range or a tuple is needed here, not {describe(value)}.")
    if len(value.value[: _MAX_TURNS + 1]) > _MAX_TURNS:
        raise Unsupported(f"loops are unrolled, so one cannot have over {_MAX_TURNS:,} turns.")
    return [Known.of(each, value.is_captured) for each in value.value]


def _why_not(function: object) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, np.ufunc):
        like = {"maximum": "max", "minimum": "min", "absolute": "abs", "power": "pow"}.get(name)
        twin = name.replace("arc", "a")
        like = like or (f"math.{twin}" if operations.is_built_in(vars(math).get(twin)) else "math")
        return f"NumPy's {name} is not supported. Use {like}."
    return (
        f"{name} cannot be called here. Call abs, min, max, pow, round, int, float, bool, a "
        "function of math, or an elementwise or plain function of your own."
    )
