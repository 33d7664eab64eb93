"""Functions of numbers that run on whole arrays, alone or fused in a Pipeline."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from pycasp.composition.pipeline import Call, consumer, fuser, producer
from pycasp.specializers.arguments import is_number
from pycasp.specializers.custom import launches
from pycasp.specializers.custom.function import Function
from pycasp.specializers.custom.launches import Axes
from pycasp.specializers.custom.lowering import Callee
from pycasp.specializers.custom.operands import MAX_INPUTS, Operands
from pycasp.specializers.custom.program import Builder, Lowered


class Chain(NamedTuple):
    lowered: Lowered
    operands: Operands
    backend: str | None

    @classmethod
    def of(cls, lowered: Lowered, given: Mapping[str, Any], backend: str | None) -> "Chain":
        return cls(lowered, Operands.check(given), backend)

    def run(self, launch: Callable[..., Any], *options: object) -> Any:
        return launch(self.operands.backend(self.backend), self.lowered, self.operands, *options)

    def write(self, out: Any) -> Any:
        if out is not None:
            self.operands.check_output(out)
        return self.run(launches.map_values, out)

    def then(
        self, lowered: Lowered, given: Mapping[str, Any], backend: str | None
    ) -> "Chain | None":
        """With a program that is given this chain itself for one parameter.

        None if that would not give what the two give in turn, as when the precision changes.
        """
        mine, slot = self.operands, [value is self for value in given.values()].index(True)
        stand_in = np.broadcast_to(mine.dtype.type(0), mine.shape)
        theirs = Operands.check({k: stand_in if v is self else v for k, v in given.items()})
        arrays = [*mine.arrays, *theirs.arrays[:slot], *theirs.arrays[slot + 1 :]]
        if (theirs.dtype, backend) != (mine.dtype, self.backend) or len(arrays) > MAX_INPUTS:
            return None
        joined = _join(self.lowered, lowered, slot)
        return Chain(joined, Operands(arrays, theirs.shape, mine.dtype), backend)


def _join(first: Lowered, second: Lowered, slot: int) -> Lowered:
    builder, n_first = Builder(), first.program.n_inputs
    n_inputs = n_first + second.program.n_inputs - 1
    inputs = [builder.add("input", detail=k) for k in range(n_inputs)]
    others = inputs[n_first:]
    others.insert(slot, builder.inline(first, inputs[:n_first]))
    return builder.finish(builder.inline(second, others), n_inputs)


class Elementwise(Function, Callee):
    """A function of numbers, compiled to run on arrays that broadcast as for a NumPy ufunc.

    The arithmetic is float32 if every array is, and otherwise float64. Where Python would raise, as
    on dividing by zero, the result is infinity or NaN. Names from outside the function are looked
    up at every call. `backend` names what runs it, and is by default the configured one.
    A call writes to the array `out`, if it is given one.
    """

    def __init__(self, function: Callable[..., Any], *, backend: str | None = None) -> None:
        super().__init__(function, backend)

    @producer
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        out = self._current().take_output(keywords) if keywords else None
        return self._chain(arguments, keywords).write(out)

    @consumer
    def sum(
        self, /, *arguments: Any, axis: Axes = None, keepdims: bool = False, **keywords: Any
    ) -> Any:
        """The float64 sum of the results along `axis`, without an array of them."""
        return self._chain(arguments, keywords).run(launches.reduce_values, "sum", axis, keepdims)

    @consumer
    def min(
        self, /, *arguments: Any, axis: Axes = None, keepdims: bool = False, **keywords: Any
    ) -> Any:
        """The least of the results along `axis`, or NaN if there is one."""
        return self._chain(arguments, keywords).run(launches.reduce_values, "min", axis, keepdims)

    @consumer
    def max(
        self, /, *arguments: Any, axis: Axes = None, keepdims: bool = False, **keywords: Any
    ) -> Any:
        """The greatest of the results along `axis`, or NaN if there is one."""
        return self._chain(arguments, keywords).run(launches.reduce_values, "max", axis, keepdims)

    def _chain(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Chain:
        snapshot = self._current()
        return Chain.of(snapshot.lowered, snapshot.bind(arguments, keywords), self._backend)


@overload
def elementwise(function: Callable[..., Any], /, *, backend: str | None = None) -> Elementwise: ...
@overload
def elementwise(*, backend: str | None = None) -> Callable[[Callable[..., Any]], Elementwise]: ...
def elementwise(function: Any = None, /, *, backend: str | None = None) -> Any:
    """Make a function of numbers an `Elementwise`.

    Raises CompilerError, with the file, the line and the reason, if it cannot be compiled.
    """
    make = functools.partial(Elementwise, backend=backend)
    return make if function is None else make(function)


def of_two_numbers(function: object) -> Lowered:
    """For an SVM's kernel: its program, with any parameters after two set to their defaults."""
    if isinstance(function, Elementwise):
        snapshot, builder = function._current(), Builder()
        with contextlib.suppress(TypeError):
            defaults = list(snapshot.bind([0, 0], {}).values())[2:]
            if all(map(is_number, defaults)):
                inputs = [builder.add("input", detail=k) for k in range(2)]
                inputs += [builder.literal(float(value)) for value in defaults]
                return builder.finish(builder.inline(snapshot.lowered, inputs), 2)
    raise ValueError(
        f"A kernel of your own must be a function of two numbers that is decorated with "
        f"@pycasp.elementwise, not {function!r}."
    )


_METHODS: dict[object, str] = {
    Elementwise.sum: "sum",
    Elementwise.min: "min",
    Elementwise.max: "max",
}
_OF_NUMPY = [(np.sum, "sum"), (np.min, "min"), (np.amin, "min"), (np.max, "max"), (np.amax, "max")]


@fuser(Elementwise.__call__, *_METHODS)
def _run_fused(calls: Sequence[Call], X: Any) -> tuple[Any, int]:
    """Run the first of these stages, and as many of the next as fit into the same kernel."""
    chain: Chain | None = None
    for count, (function, arguments, keywords) in enumerate(calls):
        if function is Elementwise.__call__ or any(function is method for method in _METHODS):
            self, kind, keywords = arguments[0], _METHODS.get(function), dict(keywords)
            how = (keywords.pop("axis", None), keywords.pop("keepdims", False)) if kind else ()
            out = None if kind or not keywords else self._current().take_output(keywords)
            if chain is None:
                chain = self._chain([*arguments[1:], X], keywords)
            else:
                snapshot = self._current()
                given = snapshot.bind([*arguments[1:], chain], keywords)
                if (longer := chain.then(snapshot.lowered, given, self._backend)) is None:
                    return chain.run(launches.map_values), count
                chain = longer
            if kind:
                return chain.run(launches.reduce_values, kind, *how), count + 1
            if out is not None:
                return chain.write(out), count + 1
            continue

        assert chain is not None
        kind = next((kind for reduction, kind in _OF_NUMPY if reduction is function), None)
        if kind is None or arguments or not keywords.keys() <= {"axis", "keepdims"}:
            return chain.run(launches.map_values), count
        how = keywords.get("axis"), keywords.get("keepdims", False)
        with np.errstate(over="ignore"):
            result = chain.run(launches.reduce_values, kind, *how).astype(chain.operands.dtype)
        return result, count + 1
    assert chain is not None
    return chain.run(launches.map_values), len(calls)
