"""What a deferred call returns."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pycasp import deferral
from pycasp.composition.deferred.tasks import Cell
from pycasp.deferral import Operation, Pending, resolved

if TYPE_CHECKING:
    from pycasp.composition.deferred.graph import Graph

_REDUCTIONS = ("sum", "mean", "std", "var", "min", "max", "argmin", "argmax")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")


class Proxy(Pending):
    """It acts as its value. Arithmetic, ufuncs and reductions of it are deferred in their turn,
    since each makes something new. Anything else waits for the value."""

    __slots__ = ("__weakref__", "_cell", "_graph")
    __array_priority__ = 100
    _cell: Cell
    _graph: "Graph"

    def __init__(self, graph: "Graph", cell: Cell) -> None:
        Pending.are_about = True
        object.__setattr__(self, "_graph", graph)
        object.__setattr__(self, "_cell", cell)

    def _result(self) -> Any:
        return self._graph.value_of(self._cell)

    def _later(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        is_open = deferral.current.get() is self._graph
        if is_open and self._cell.is_numeric and not self._cell.is_exposed:
            return self._graph.call(Operation(function), arguments, keywords)
        return function(*resolved(arguments), **resolved(keywords))

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS and self._cell.is_numeric:
            return lambda axis=None, **more: self._later(getattr(np, name), self, axis, **more)
        if name == "__cuda_array_interface__" or name.startswith("__array_"):
            raise AttributeError(name)
        return getattr(self._result(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._result(), dtype) if copy else np.asarray(self._result(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__":
            return self._later(ufunc, *inputs, **keywords)
        return getattr(ufunc, method)(*resolved(inputs), **resolved(keywords))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copy.copy, (self._result(),)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._result()(*arguments, **keywords)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._result())


def _define(
    name: str, function: Callable[..., Any], *, may_wait: bool, swaps: bool = False
) -> None:
    def method(self: Proxy, *others: Any) -> Any:
        arguments = (*others, self) if swaps else (self, *others)
        return self._later(function, *arguments) if may_wait else function(*resolved(arguments))

    setattr(Proxy, f"__{name}__", functools.wraps(function, ("__doc__",), ())(method))


for _name in (*_ARITHMETIC, *_BITWISE):
    _define(_name, getattr(operator, f"__{_name}__"), may_wait=True)
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), may_wait=True, swaps=True)
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"), may_wait=False)
for _name in ("neg", "pos", "abs", "invert"):
    _define(_name, getattr(operator, _name), may_wait=True)
for _name in (
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "index",
    "contains",
    "getitem",
    "setitem",
    "delitem",
):
    _define(_name, getattr(operator, _name), may_wait=False)
_function: Any
for _function in (
    *(bool, int, float, complex, str, bytes, repr, format, hash, len, iter, next, reversed, round),
    *(divmod, dir, setattr, delattr, math.floor, math.ceil, math.trunc),
):
    _define(_function.__name__, _function, may_wait=False)
