"""The public decorators, `elementwise` and `stencil`, and the fusion of their calls in a Pipeline.

A function is lowered when it is decorated, and again whenever a value that it reads has changed.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, overload

import cloudpickle
import numpy as np

from pycasp import config
from pycasp.composition.pipeline import Call, consumer, fuser, producer
from pycasp.deferral import Constant
from pycasp.errors import CompilerError
from pycasp.specializers.arguments import is_number, one_of
from pycasp.specializers.custom.launches import Array, Axes, Launch, Operands
from pycasp.specializers.custom.lowering import Callee, Reads, Snapshot, Undefined, lower, trees
from pycasp.specializers.custom.program import MAX_INPUTS, Builder, Lowered
from pycasp.specializers.custom.twins import KINDS

_BOUNDARIES = ("mirror", "clamp", "repeat", "constant")


class Function(Constant):
    """What the two kinds share: keeping the lowering up to date, and pickling."""

    __name__: str
    __wrapped__: Any  # A FunctionType, which mypy would take for a method.
    _is_stencil: ClassVar[bool] = False
    _pinned: "tuple[Snapshot, Function] | None" = None

    def __init_subclass__(cls) -> None:
        # With cloudpickle, the function goes in the same pickle as its callers, to share globals.
        cloudpickle.Pickler.dispatch_table[cls] = cls._reduce_for_cloudpickle

    def __init__(self, function: Callable[..., Any], *, backend: str | None = None) -> None:
        if not isinstance(function, FunctionType):
            raise ValueError(
                f"Only a function that is written with def or lambda can be compiled, not "
                f"{function!r}. Give any options by keyword."
            )
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._backend = None if backend is None else config.backend_name(backend)
        self._snapshot: Snapshot | None = None
        try:
            self._current()
        except CompilerError as error:
            if not isinstance(error.__cause__, Undefined):
                raise

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"

    def _as_it_is(self) -> "Function":
        """A copy that keeps the values which its outer names have now."""
        snapshot = self._current()
        if self._pinned is None or self._pinned[0] is not snapshot:
            vars(own := object.__new__(type(self))).update(vars(self))
            own._snapshot = snapshot._replace(reads=Reads())
            self._pinned = snapshot, own
        return self._pinned[1]

    def _current(self) -> Snapshot:
        if (snapshot := self._snapshot) is None or not snapshot.reads.are_current():
            snapshot = self._snapshot = lower(self.__wrapped__, as_stencil=self._is_stencil)
        return snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle would look the wrapped function up by name, and find this wrapper."""
        return pickle.loads, (cloudpickle.dumps(self),)

    def _reduce_for_cloudpickle(self) -> tuple[Any, ...]:
        """Its syntax trees go with it, since the other process may have no source."""
        own = self._current().trees
        return _revive, (type(self), own), vars(self) | {"_snapshot": None, "_pinned": None}


def _revive(kind: type[Function], own_trees: dict[Any, Any]) -> Function:
    trees.update(own_trees)
    return kind.__new__(kind)


class Elementwise(Function, Callee):
    """A function of numbers, compiled to run on arrays that broadcast as for a NumPy ufunc.

    The arithmetic is float32 if every array is, and otherwise float64. Where Python would raise, as
    on dividing by zero, the result is infinity or NaN. Names from outside the function are looked
    up at every call. `backend` names what runs it, and is by default the configured one.
    A call writes to the array `out`, if it is given one.
    """

    @producer
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        out = self._current().take_output(keywords) if keywords else None
        return self._chain(arguments, keywords).launch().map_values(out)

    @consumer
    def sum(
        self, /, *arguments: Any, axis: Axes = None, keepdims: bool = False, **keywords: Any
    ) -> Any:
        """The float64 sum of the results along `axis`, without an array of them."""
        return self._chain(arguments, keywords).launch().reduce_values("sum", axis, keepdims)

    @consumer
    def min(
        self, /, *arguments: Any, axis: Axes = None, keepdims: bool = False, **keywords: Any
    ) -> Any:
        """The least of the results along `axis`, or NaN if there is one."""
        return self._chain(arguments, keywords).launch().reduce_values("min", axis, keepdims)

    @consumer
    def max(
        self, /, *arguments: Any, axis: Axes = None, keepdims: bool = False, **keywords: Any
    ) -> Any:
        """The greatest of the results along `axis`, or NaN if there is one."""
        return self._chain(arguments, keywords).launch().reduce_values("max", axis, keepdims)

    def _chain(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> "_Chain":
        snapshot = self._current()
        operands = Operands.check(snapshot.bind(arguments, keywords))
        return _Chain(snapshot.lowered, operands, self._backend)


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


class Stencil(Function):
    """A function that indexes arrays by offsets from an element, compiled to run at every element.

    Beyond the ends of a b c d, `boundary` gives "mirror": c b | a b c d | c b; "clamp": a a | ... |
    d d; "repeat": c d | ... | a b; or "constant": `fill`. Arguments that are not indexed broadcast
    to the shape of those that are. Otherwise it behaves like an `Elementwise`.
    """

    _is_stencil = True

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        boundary: str = "mirror",
        fill: float = 0.0,
        backend: str | None = None,
    ) -> None:
        self._boundary = one_of("boundary", boundary, _BOUNDARIES)
        if not is_number(fill) or (fill != 0 and boundary != "constant"):
            raise ValueError(
                f'fill is a number that goes with boundary="constant", but it is {fill!r} and the '
                f"boundary is {boundary!r}."
            )
        self._fill = float(fill)
        super().__init__(function, backend=backend)

    @producer
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Array:
        snapshot = self._current()
        out = snapshot.take_output(keywords)
        given, lowered = snapshot.bind(arguments, keywords), snapshot.lowered
        operands, names = Operands.check(given), list(given)
        if len(operands.shape) != snapshot.n_dimensions:
            raise ValueError(
                f"{self.__name__} is a {snapshot.n_dimensions}-D stencil, but is given the shape "
                f"{operands.shape}. Index by one offset for each axis, as a[-1, 0] for two."
            )
        for k in {k for k, _, _ in lowered.program.taps}:
            if operands.arrays[k].shape != operands.shape:
                raise ValueError(
                    f"{names[k]} is indexed, so it must have the shape of the result, "
                    f"{operands.shape}, and not {operands.arrays[k].shape}."
                )
        launch = operands.launch(lowered, self._backend)
        return launch.apply_stencil(self._boundary, self._fill, out)


@overload
def stencil(
    function: Callable[..., Any],
    /,
    *,
    boundary: str = "mirror",
    fill: float = 0.0,
    backend: str | None = None,
) -> Stencil: ...
@overload
def stencil(
    *, boundary: str = "mirror", fill: float = 0.0, backend: str | None = None
) -> Callable[[Callable[..., Any]], Stencil]: ...
def stencil(
    function: Any = None,
    /,
    *,
    boundary: str = "mirror",
    fill: float = 0.0,
    backend: str | None = None,
) -> Any:
    """Make a function of neighbours a `Stencil`.

    Raises CompilerError, with the file, the line and the reason, if it cannot be compiled.
    """
    one_of("boundary", boundary, _BOUNDARIES)
    make = functools.partial(Stencil, boundary=boundary, fill=fill, backend=backend)
    return make if function is None else make(function)


# ---- Fusion in a Pipeline ----


class _Chain(NamedTuple):
    """One elementwise call, or several that are fused into one program, with the arguments."""

    lowered: Lowered
    operands: Operands
    backend: str | None

    def launch(self) -> Launch:
        return self.operands.launch(self.lowered, self.backend)

    def then(
        self, lowered: Lowered, given: Mapping[str, Any], backend: str | None
    ) -> "_Chain | None":
        """This chain followed by a program, which is given the chain itself for one parameter.

        It is None if fusing them would change the result, as when their precisions differ.
        """
        mine, slot = self.operands, [value is self for value in given.values()].index(True)
        stand_in = np.broadcast_to(mine.dtype.type(0), mine.shape)
        theirs = Operands.check({k: stand_in if v is self else v for k, v in given.items()})
        arrays = [*mine.arrays, *theirs.arrays[:slot], *theirs.arrays[slot + 1 :]]
        if (theirs.dtype, backend) != (mine.dtype, self.backend) or len(arrays) > MAX_INPUTS:
            return None
        joined = _fuse(self.lowered, lowered, slot)
        return _Chain(joined, Operands(arrays, theirs.shape, mine.dtype), backend)


def _fuse(first: Lowered, second: Lowered, slot: int) -> Lowered:
    builder, n_first = Builder(), first.program.n_inputs
    n_inputs = n_first + second.program.n_inputs - 1
    inputs = [builder.add("input", detail=k) for k in range(n_inputs)]
    others = inputs[n_first:]
    others.insert(slot, builder.inline(first, inputs[:n_first]))
    return builder.finish(builder.inline(second, others), n_inputs)


_METHODS: dict[object, str] = {getattr(Elementwise, kind): kind for kind in KINDS}
_OF_NUMPY = [(np.sum, "sum"), (np.min, "min"), (np.amin, "min"), (np.max, "max"), (np.amax, "max")]


@fuser(Elementwise.__call__, *_METHODS)
def _run_fused(calls: Sequence[Call], X: Any) -> tuple[Any, int]:
    """Run the first of these stages, and as many of the next as fit into the same kernel."""
    chain: _Chain | None = None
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
                    return chain.launch().map_values(), count
                chain = longer
            if kind:
                return chain.launch().reduce_values(kind, *how), count + 1
            if out is not None:
                return chain.launch().map_values(out), count + 1
            continue

        assert chain is not None
        kind = next((kind for reduction, kind in _OF_NUMPY if reduction is function), None)
        if kind is None or arguments or not keywords.keys() <= {"axis", "keepdims"}:
            return chain.launch().map_values(), count
        how = keywords.get("axis"), keywords.get("keepdims", False)
        with np.errstate(over="ignore"):
            result = chain.launch().reduce_values(kind, *how).astype(chain.operands.dtype)
        return result, count + 1
    assert chain is not None
    return chain.launch().map_values(), len(calls)
