"""Lowering a Python function to a program, by partial evaluation of its syntax tree.

Whatever is the same for every element is worked out now, by Python, and the rest becomes steps.
Loops are unrolled and calls are inlined. Branches become selects (if-conversion): elements part
ways at an `if`, `break`, `continue` or `return`, and where their paths meet again, each variable
is selected by the path that its element took.
"""

import ast
import builtins
import contextlib
import copy
import functools
import inspect
import linecache
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from pycasp.errors import CompilerError, recorded_warnings
from pycasp.specializers.custom.program import GUARDED, MAX_INPUTS, TRUTHS, Builder, Lowered

_MAX_STEPS = 20_000  # A compiler takes some tens of seconds over so many.
_MAX_ITERATIONS = 20_000
_MAX_OFFSET = 1 << 40
_MAX_HISTORY = 300  # Lines typed at the prompt.

_SEQUENCES = (tuple, list, range, np.ndarray)

Tree = ast.FunctionDef | ast.Lambda

trees: dict[Hashable, Tree] = {}
"""The trees found so far and those that came in pickles, by their bytecode and line numbers."""


class Unsupported(Exception):
    """The reason that something cannot be compiled. The lowering adds the file and the line."""


class Undefined(Unsupported):
    """A name has no value. It may get one before the function is called."""


class Callee:
    """A decorated function that others may call."""

    __wrapped__: FunctionType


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
"""What an expression stands for while a function is lowered."""

TRUE, FALSE = Known(True), Known(False)


class Snapshot(NamedTuple):
    """A function as it was when it was lowered, and the means to tell if it still is."""

    lowered: Lowered
    signature: inspect.Signature
    n_dimensions: int | None
    """How many offsets a stencil's arrays are indexed by."""
    reads: "Reads"
    trees: dict[Hashable, Tree]

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """What each parameter is given, in order. Raises TypeError as a plain call would."""
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return bound.arguments

    def take_output(self, keywords: dict[str, Any]) -> Any:
        """Remove `out` from the keywords, unless the function has a parameter of that name."""
        return None if "out" in self.signature.parameters else keywords.pop("out", None)


def lower(function: FunctionType, *, as_stencil: bool) -> Snapshot:
    """Raises CompilerError, with the file, the line and the reason, if it cannot be done."""
    context, signature = _Context(), inspect.signature(function, follow_wrapped=False)
    names: dict[str, Value] = {
        name: Window(k) if as_stencil else context.steps.add("input", detail=k)
        for k, name in enumerate(signature.parameters)
    }
    try:
        result = _Body(context, function, names, TRUE).run()
    except RecursionError:
        reason = "it is nested too deeply. Split its longest expression."
        raise _cannot_compile(function, reason) from None
    if not 0 < len(signature.parameters) <= MAX_INPUTS:
        raise _cannot_compile(function, f"it must have from 1 to {MAX_INPUTS} parameters.")
    if as_stencil and context.n_dimensions is None:
        reason = "it indexes no array, as in a[-1]. Make it elementwise instead."
        raise _cannot_compile(function, reason)
    lowered = context.steps.builder.finish(context.steps.number(result), len(signature.parameters))
    return Snapshot(lowered, signature, context.n_dimensions, context.reads, context.trees)


def _cannot_compile(function: FunctionType, reason: str, line: int | None = None) -> CompilerError:
    place = f"{function.__code__.co_filename}, line {line or function.__code__.co_firstlineno}"
    return CompilerError(f"{place}: cannot compile {function.__name__}: {reason}")


class _Context:
    """What the lowering of a function shares with that of each function which it calls."""

    def __init__(self) -> None:
        self.steps, self.reads = _Steps(), Reads()
        self.trees: dict[Hashable, Tree] = {}
        self.callers: list[FunctionType] = []
        self.n_dimensions: int | None = None


class _Path(NamedTuple):
    live: Value
    names: dict[str, Value]


class _Body:
    """One call of a function. Each kind of syntax node has a method, under its own name."""

    def __init__(
        self, context: _Context, function: FunctionType, names: dict[str, Value], live: Value
    ) -> None:
        self.context, self.steps, self.function = context, context.steps, function
        self.is_outermost = not context.callers
        self.names = names
        """The local variables that are sure to have values here."""
        self.live = live
        """The execution mask: it is true for the elements for which Python would be here."""
        self.returns: list[tuple[Value, Value]] = []
        """The mask and the value of each `return`."""
        self.breaks: list[_Path] = []
        self.continues: list[_Path] = []

    def run(self) -> Value:
        context, function = self.context, self.function
        for part in ("__code__", "__defaults__", "__kwdefaults__"):  # IPython's reload sets them.
            context.reads.attribute(function, part)
        key = _bytecode(function.__code__), tuple(function.__code__.co_lines())
        tree = context.trees[key] = trees[key] = trees.get(key) or _find_tree(function)
        if tree.args.vararg or tree.args.kwarg:
            raise self._error(tree, "*args and **kwargs are not supported. Name each parameter.")
        body = tree.body
        if not isinstance(body, list):
            body = [ast.copy_location(ast.Return(body), body)]
        for statement in body:
            self._check_syntax(statement, statement)

        context.callers.append(function)
        self._block(body)
        context.callers.pop()
        if self.live is not FALSE:
            raise self._error(body[-1], "it may end here with no value. Return one on every path.")
        result = self.returns[-1][1]
        try:
            for live, value in reversed(self.returns[:-1]):
                result = self.steps.select(live, value, result)
        except Unsupported as unsupported:
            raise self._error(body[-1], f"its returns differ in kind: {unsupported}") from None
        return result

    def _error(self, node: ast.stmt | ast.expr, reason: object) -> CompilerError:
        text = ast.unparse(node).partition("\n")[0][:100]
        return _cannot_compile(self.function, f"{reason}\n    {text}", node.lineno)

    def _check_syntax(self, node: ast.AST, place: ast.stmt | ast.expr) -> None:
        """Refuse any node that cannot be compiled, even if it would never run."""
        place, kind = node if isinstance(node, ast.stmt | ast.expr) else place, type(node).__name__
        if not isinstance(node, _ALLOWED):
            raise self._error(place, _REASONS.get(kind, f"`{kind.lower()}` is not supported."))
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            raise self._error(place, "only local variables can be assigned to. Return the result.")
        if isinstance(node, ast.keyword) and node.arg is None:
            raise self._error(place, "unpacking with ** is not supported. Name each value.")
        for child in ast.iter_child_nodes(node):
            if child is not getattr(node, "annotation", None):
                self._check_syntax(child, place)

    # ---- Statements ----

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            try:
                if self.live is not FALSE:
                    getattr(self, f"_{type(node).__name__.lower()}")(node)
            except Unsupported as unsupported:
                raise self._error(node, unsupported) from unsupported

    def _leave(self) -> _Path:
        path, self.live = _Path(self.live, dict(self.names)), FALSE
        return path

    def _join(self, paths: Sequence[_Path]) -> None:
        """Go on from where these paths meet, with only the variables that all of them have."""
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
        value = self._value(node.value)
        for target in node.targets:
            self._store(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._store(node.target, self._value(node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        value = self._operate(node.op, self._value(node.target), self._value(node.value))
        self._store(node.target, value)

    def _expr(self, node: ast.Expr) -> None:
        self._value(node.value)

    def _pass(self, node: ast.Pass) -> None:
        pass

    def _return(self, node: ast.Return) -> None:
        value = Known(None) if node.value is None else self._value(node.value)
        if self.is_outermost:
            self.steps.number(value)  # So that an error names this line.
        self.returns.append((self._leave().live, value))

    def _break(self, node: ast.Break) -> None:
        self.breaks.append(self._leave())

    def _continue(self, node: ast.Continue) -> None:
        self.continues.append(self._leave())

    def _if(self, node: ast.If) -> None:
        steps, truth = self.steps, self.steps.truth(self._value(node.test))
        before, ends, all_remain = self._leave(), [], True
        for taken, body in ((truth, node.body), (steps.negate(truth), node.orelse)):
            self.live = live = steps.both(before.live, taken)
            self.names = dict(before.names)
            self._block(body)
            all_remain &= self.live == live
            ends.append(self._leave())
        self._join(ends)
        self.live = before.live if all_remain else self.live

    def _for(self, node: ast.For) -> None:
        outer, live, n_returns = (self.breaks, self.continues), self.live, len(self.returns)
        self.breaks = []
        for value in _elements(self._value(node.iter)):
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

    # ---- Expressions ----

    def _value(self, node: ast.expr) -> Value:
        try:
            result: Value = getattr(self, f"_{type(node).__name__.lower()}")(node)
        except Unsupported as unsupported:
            raise self._error(node, unsupported) from unsupported
        return result

    @contextlib.contextmanager
    def _only_where(self, truth: Value) -> Iterator[None]:
        before, self.live = self.live, self.steps.both(self.live, truth)
        yield
        self.live = before

    def _constant(self, node: ast.Constant) -> Value:
        return Known(node.value)

    def _tuple(self, node: ast.Tuple) -> Value:
        return tuple(map(self._value, node.elts))

    def _name(self, node: ast.Name) -> Value:
        if node.id in self.names:
            return self.names[node.id]
        if node.id in self.function.__code__.co_varnames:
            raise Unsupported(
                f"{node.id} may have no value here. Assign it a number on every path."
            )
        return self.context.reads.name(self.function, node.id)

    def _attribute(self, node: ast.Attribute) -> Value:
        if not isinstance(owner := self._value(node.value), Known):
            raise Unsupported(f"{_describe(owner)} has no attributes here.")
        if owner.value is math and node.attr in ("pi", "e", "tau", "inf", "nan"):
            return Known(getattr(math, node.attr))
        try:
            return self.context.reads.attribute(owner.value, node.attr)
        except AttributeError as error:
            raise Unsupported(f"{error}.") from None

    def _subscript(self, node: ast.Subscript) -> Value:
        whole, index = self._value(node.value), self._value(node.slice)
        parts = []
        for part in index if isinstance(index, tuple) else [index]:
            if not isinstance(part, Known):
                raise Unsupported(f"an index must be a constant, not {_describe(part)}.")
            parts.append(part.value)
        key = tuple(parts) if isinstance(index, tuple) else parts[0]
        if isinstance(whole, Window):
            return self._tap(whole, key if isinstance(key, tuple) else (key,))
        try:
            if isinstance(whole, tuple):
                return whole[operator.index(key)]  # type: ignore[arg-type]
            if isinstance(whole, Known) and isinstance(whole.value, (*_SEQUENCES, dict)):
                return Known.of(whole.value[key], whole.is_captured)  # type: ignore[index]
        except (LookupError, TypeError) as error:
            raise Unsupported(f"the index {key!r} does not fit: {error}.") from None
        raise Unsupported(
            f"{_describe(whole)} cannot be indexed. To read neighbours, write a stencil."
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
        return self._operate(node.op, self._value(node.left), self._value(node.right))

    def _unaryop(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.steps.negate(self.steps.truth(self._value(node.operand)))
        return self._operate(node.op, self._value(node.operand))

    def _compare(self, node: ast.Compare) -> Value:
        truth: Value = TRUE
        left = self._value(node.left)
        for comparison, operand in zip(node.ops, node.comparators, strict=True):
            if truth is not FALSE:
                holds = self._operate(comparison, left, left := self._value(operand))
                truth = self.steps.both(truth, self.steps.truth(holds))
        return truth

    def _boolop(self, node: ast.BoolOp) -> Value:
        """`a and b` is b if a is true, and otherwise a itself."""
        steps, is_and = self.steps, isinstance(node.op, ast.And)
        result = self._value(node.values[0])
        for operand in node.values[1:]:
            goes_on = steps.truth(result) if is_and else steps.negate(steps.truth(result))
            if goes_on is FALSE:
                break
            with self._only_where(goes_on):
                value = self._value(operand)
            if steps.is_truth(result) and steps.is_truth(value):
                result = (steps.both if is_and else steps.either)(result, value)
            else:
                result = steps.select(goes_on, value, result)
        return result

    def _ifexp(self, node: ast.IfExp) -> Value:
        if isinstance(truth := self.steps.truth(self._value(node.test)), Known):
            return self._value(node.body if truth is TRUE else node.orelse)
        with self._only_where(truth):
            chosen = self._value(node.body)
        with self._only_where(self.steps.negate(truth)):
            return self.steps.select(truth, chosen, self._value(node.orelse))

    # ---- Calls ----

    def _call(self, node: ast.Call) -> Value:
        if not isinstance(callee := self._value(node.func), Known):
            raise Unsupported(f"{_describe(callee)} cannot be called.")
        values = [self._value(each) for each in node.args]
        keywords = {str(each.arg): self._value(each.value) for each in node.keywords}
        if not _is_built_in(callee.value):
            return self._inline(callee.value, values, keywords)
        if keywords:
            raise Unsupported(f"{callee.value.__name__} is not supported with keywords.")
        return self._operate(callee.value, *values)

    def _inline(
        self, function: Any, values: Sequence[Value], keywords: Mapping[str, Value]
    ) -> Value:
        """Inline a function that is written in Python."""
        function = function.__wrapped__ if isinstance(function, Callee) else function
        if not isinstance(function, FunctionType):
            raise Unsupported(_why_not(function))
        if function in self.context.callers:
            raise Unsupported("recursion is not supported. Use a for loop over a constant range.")
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            given = signature.bind(*values, **keywords).arguments
        except TypeError as error:
            raise Unsupported(f"the call does not fit {function.__name__}: {error}.") from None
        names = {name: Known.of(p.default, True) for name, p in signature.parameters.items()}
        return _Body(self.context, function, names | given, self.live).run()

    def _operate(self, function: Any, *values: Value) -> Value:
        """Call a built-in, or apply the node of an operator."""
        steps, function = self.steps, _OPERATORS.get(type(function), function)
        if (folded := _fold(function, values)) is not None:
            return folded
        name, count = function.__name__, len(values)
        if function in (min, max):
            return self._extreme(function, values)
        if function in _MIRRORED:
            return steps.apply(_MIRRORED[function], *reversed(values))
        if function in _PLAIN and count == _PLAIN[function][1]:
            return steps.apply(_PLAIN[function][0], *values)
        if function in _WRITTEN and count == 2:
            return self._inline(_WRITTEN[function], values, {})
        if name == "pow" and count == 2 and (quick := _quick_power(values[1])):
            return self._inline(quick, [Varying(steps.number(values[0]))], {})
        if count == GUARDED.get(name):
            return steps.add(name, *map(steps.number, values), steps.place_of(self.live))
        if count == 1:
            if function in _ROUNDINGS:  # They give an int, whose zero has no sign.
                return steps.apply("add", steps.apply(_ROUNDINGS[function], *values), Known(0))
            if name in _OF_MATH:
                return self._inline(_OF_MATH[name], values, {})
            if function is bool:
                return steps.truth(values[0])
            if function in (float, operator.pos):
                return Varying(steps.number(values[0]))
        if function is len and count == 1 and isinstance(values[0], tuple):
            return Known(len(values[0]))
        if function is range:
            given = " and ".join(map(_describe, values)) or "nothing"
            raise Unsupported(f"range needs constant whole numbers, and is given {given}.")
        raise Unsupported(
            f"{name} is not supported with {count} argument{'s' * (count != 1)} like this."
        )

    def _extreme(self, function: Any, values: Sequence[Value]) -> Value:
        """As in Python, a later value wins only if it compares better, so a first NaN stays."""
        if len(values) == 1 and isinstance(values[0], tuple) and values[0]:
            values = values[0]
        elif len(values) < 2:
            raise Unsupported(f"{function.__name__} needs two numbers or more.")
        beats = operator.lt if function is min else operator.gt

        def better(best: Value, value: Value) -> Value:
            truth = self.steps.truth(self._operate(beats, value, best))
            return self.steps.select(truth, value, best)

        return functools.reduce(better, values)


def _elements(value: Value) -> Sequence[Value]:
    if isinstance(value, tuple):
        return value
    if not (isinstance(value, Known) and isinstance(value.value, _SEQUENCES)):
        raise Unsupported(f"a constant range or a tuple is needed here, not {_describe(value)}.")
    if len(value.value[: _MAX_ITERATIONS + 1]) > _MAX_ITERATIONS:
        raise Unsupported(
            f"loops are unrolled, so none may have over {_MAX_ITERATIONS:,} iterations."
        )
    return [Known.of(each, value.is_captured) for each in value.value]


def _why_not(function: object) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, np.ufunc):
        like = {"maximum": "max", "minimum": "min", "absolute": "abs", "power": "pow"}.get(name)
        twin = name.replace("arc", "a")
        like = like or (f"math.{twin}" if _is_built_in(vars(math).get(twin)) else "math")
        return f"NumPy's {name} is not supported. Use {like}."
    return (
        f"{name} cannot be called here. Call abs, min, max, pow, round, int, float, bool, a "
        "function of math, or an elementwise or plain function of your own."
    )


def _fold(function: Any, values: Sequence[Value]) -> Known | None:
    """Constant folding, by Python. If Python raises, it is left to steps, which give inf or NaN."""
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
        return _POWERS.get(exponent.value)
    return None


# ---- Recording steps ----


class _Steps:
    """Operations on values. A *truth* is a boolean: TRUE, FALSE or the result of a step."""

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
        if not (isinstance(value, Known) and isinstance(value.value, Real)):
            raise Unsupported(f"a number is needed here, not {_describe(value)}.")
        try:
            number = float(value.value)
        except OverflowError:
            number = -math.inf if value.value < 0 else math.inf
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


def _describe(value: Value) -> str:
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
    return isinstance(a.value, Real) and repr(a.value) == repr(b.value)


# ---- What a function reads from outside ----


class Reads:
    """The outer names and attributes that a lowering has read, to tell when one has changed."""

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
    """A copy to compare later. Two are equal only if a function cannot tell their values apart."""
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
    # Any other object is compared by identity, and is held so that its id is not given to another.
    # Each attribute that is read from it has its own stamp.
    return id(value), value


# ---- Finding a function's syntax tree ----
# Text is never trusted, since a file may have been edited since it was imported and a line may hold
# two lambdas. A tree is taken only if it compiles to the very bytecode that the function runs.


def _find_tree(function: FunctionType) -> Tree:
    """The tree, with the running code's line numbers. Raises CompilerError if there is none."""
    code = function.__code__
    for text in _texts(function):
        with recorded_warnings():  # Python has already given any about this text.
            if (tree := _match(text, code)) is not None:
                return ast.increment_lineno(copy.deepcopy(tree), code.co_firstlineno - _start(tree))
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        reason = "it is async. Write a plain function."
    elif linecache.getlines(code.co_filename):
        reason = (
            "the source there is not what Python is running. If the file has changed, reload it. "
            "If pytest has rewritten an assert in the function, remove the assert."
        )
    else:
        reason = "Python has not kept its source. Define it in a file, or in IPython or a notebook."
    raise _cannot_compile(function, reason)


def _texts(function: FunctionType) -> Iterator[str]:
    """The texts that may hold the function's definition, the likeliest first."""
    file = function.__code__.co_filename
    yield "".join(linecache.getlines(file, function.__globals__))
    with contextlib.suppress(OSError):  # This reads a changed file again.
        yield "".join(inspect.findsource(function)[0])
    if file == "<string>":  # python -c
        yield from sys.orig_argv[1:]
    if file == "<stdin>" and (readline := sys.modules.get("readline")):  # The prompt, until 3.13.
        last = readline.get_current_history_length()
        numbers = range(max(last - _MAX_HISTORY, 0) + 1, last + 1)
        lines = [readline.get_history_item(number) or "" for number in numbers]
        starts = [k for k, line in enumerate(lines) if not line[:1].isspace()]
        for start, stop in reversed(list(zip(starts, [*starts[1:], None], strict=False))):
            yield "\n".join(lines[start:stop])
            above = lines[start - 1] if start and lines[start - 1].startswith("@") else ""
            yield "\n".join([above, *lines[start:stop]])


def _match(text: str, code: CodeType) -> Tree | None:
    module, definitions = _parse(text)
    named = definitions.get(code.co_name, [])
    for tree, statement in sorted(named, key=lambda d: abs(_start(d[0]) - code.co_firstlineno)):
        # Bytecode depends on what was imported in the same unit: a file, or in IPython a statement.
        for unit in (module, statement):
            with contextlib.suppress(SyntaxError):
                if _bytecode(_compile(tree, _imports(unit), code.co_freevars)) == _bytecode(code):
                    return tree
    return None


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> tuple[ast.Module, dict[str, list[tuple[Tree, ast.stmt]]]]:
    """The module, and its functions by name, each with the top-level statement that holds it."""
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):
        module = ast.Module([], [])
    definitions: dict[str, list[tuple[Tree, ast.stmt]]] = {}
    for statement in module.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                name = getattr(node, "name", "<lambda>")
                definitions.setdefault(name, []).append((node, statement))
    return module, definitions


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    """The imports that bind global names."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from [node] * (getattr(node, "module", "") != "__future__")
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _compile(tree: Tree, imports: Iterator[ast.stmt], closure: tuple[str, ...]) -> CodeType:
    """The tree's code, as if within a function that holds its closure. Nothing is run."""
    outer = ast.parse(f"def _outer({', '.join(closure)}): pass").body[0]
    assert isinstance(outer, ast.FunctionDef)
    if isinstance(tree, ast.Lambda):
        outer.body = [ast.copy_location(ast.Expr(tree), tree)]
    else:
        outer.body = [tree] if tree.name in closure else [ast.Global([tree.name]), tree]
    module = ast.fix_missing_locations(ast.Module([*imports, outer], []))
    code: CodeType = compile(module, "", "exec", dont_inherit=True)
    for _ in range(2):
        code = [each for each in code.co_consts if isinstance(each, CodeType)][-1]
    return code


def _bytecode(code: CodeType) -> Hashable:
    constants = tuple(
        _bytecode(each) if isinstance(each, CodeType) else repr(each)
        for each in code.co_consts
        if not (isinstance(each, str) and "<locals>" in each)  # 3.10's names of inner functions.
    )
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, counts


def _start(tree: Tree) -> int:
    return min(node.lineno for node in [tree, *getattr(tree, "decorator_list", [])])


# ---- Python's operators, built-ins and math functions ----
# Those that C lacks, or gives another meaning, are written here in the Python that we compile. They
# are never run as Python, so where Python would raise they give infinity or NaN.


def _modulo(a: float, b: float) -> float:
    """It has the sign of b, where fmod has that of a."""
    rest = math.fmod(a, b)
    if rest == 0:
        return math.copysign(0.0, b)
    return rest + b if (rest < 0) != (b < 0) else rest


def _floor_divide(a: float, b: float) -> float:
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


def _log_to_base(x: float, base: float) -> float:
    return math.log(x) / math.log(base)


_POWERS: dict[float, Callable[[float], float]] = {
    -1: lambda x: 1 / x,
    0.5: lambda x: math.inf if x == -math.inf else math.sqrt(x) + 0.0,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
"""Exponents that have a quicker way than pow."""


_OF_MATH: dict[str, Callable[[float], float]] = {
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "exp2": lambda x: 2**x,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}

_WATCHED = (Real, str, type(None), dict, *_SEQUENCES)  # `_stamp` sees no change in others.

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
    operator.mod: _modulo,
    operator.floordiv: _floor_divide,
    math.log: _log_to_base,
}
_OTHERS = (operator.pos, operator.pow, pow, min, max, float, bool, range, len)
_FUNCTIONS = (*_MATH, *_PLAIN, *_MIRRORED, *_ROUNDINGS, *_WRITTEN, *_OTHERS)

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

_ALLOWED = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr, ast.Pass),
    *(ast.If, ast.For, ast.Break, ast.Continue),
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Not, ast.And, ast.Or, *_OPERATORS, ast.expr_context),
)

_LOOP = "Use a for loop over a constant range."
_REFUSED = [
    ("While", "a while loop", f"{_LOOP} It may break."),
    ("ListComp SetComp DictComp GeneratorExp", "a comprehension", _LOOP),
    ("List Set Dict", "a list, set or dict", "Use a tuple, or make it outside the function."),
    ("Slice", "a slice", "Take one element at a time."),
    ("Lambda FunctionDef AsyncFunctionDef ClassDef", "an inner definition", "Move it outside."),
    ("Import ImportFrom", "an import", "Move it outside the function."),
    ("Global Nonlocal", "global or nonlocal", "Names outside can be read without it."),
    ("Try TryStar Raise Assert", "try, raise or assert", "Test with if, and return math.nan."),
    ("BitAnd BitOr BitXor Invert LShift RShift", "a bitwise operator", "Use and, or and not."),
    ("Is IsNot In NotIn", "is or in", "Compare with == or !=."),
    ("NamedExpr", "the := operator", "Assign in a statement of its own."),
    ("Starred", "unpacking with *", "Name each value."),
    ("Yield YieldFrom", "yield", "Return one number."),
    ("MatMult", "the @ operator", _LOOP),
    ("JoinedStr", "an f-string", "Compute only with numbers."),
]
_REASONS = {
    kind: f"{what} is not supported. {fix}"
    for kinds, what, fix in _REFUSED
    for kind in kinds.split()
}


def _is_built_in(function: object) -> bool:
    return any(function is each for each in _FUNCTIONS)
