"""What elementwise functions and stencils share: keeping a lowering current, and pickling it."""

import functools
import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import cloudpickle

from pycasp import config
from pycasp.deferral import Constant
from pycasp.errors import CompilerError
from pycasp.specializers.custom import source
from pycasp.specializers.custom.expressions import Context
from pycasp.specializers.custom.lowering import lower, signature_of
from pycasp.specializers.custom.operands import MAX_INPUTS
from pycasp.specializers.custom.program import Lowered
from pycasp.specializers.custom.values import Reads, Undefined


class Snapshot(NamedTuple):
    """A function as it was when it was lowered, and the means to tell if it still is."""

    lowered: Lowered
    signature: inspect.Signature
    n_dimensions: int | None
    reads: Reads
    trees: dict[Any, source.Tree]

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """What each parameter is given, in order. Raises TypeError as a plain call would."""
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return bound.arguments

    def take_output(self, keywords: dict[str, Any]) -> Any:
        """Removes `out` from them, unless the function has a parameter of that name."""
        return None if "out" in self.signature.parameters else keywords.pop("out", None)


class Function(Constant):
    __name__: str
    __wrapped__: Any  # A FunctionType, which mypy would take for a method.
    _is_stencil: ClassVar[bool] = False
    _pinned: "tuple[Snapshot, Function] | None" = None

    def __init_subclass__(cls) -> None:
        # There the function joins the same pickle as its callers, and so shares their globals.
        cloudpickle.Pickler.dispatch_table[cls] = cls._reduce_for_cloudpickle

    def __init__(self, function: Callable[..., Any], backend: str | None) -> None:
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
        """With the values that its outer names have now."""
        snapshot = self._current()
        if self._pinned is None or self._pinned[0] is not snapshot:
            vars(own := object.__new__(type(self))).update(vars(self))
            own._snapshot = snapshot._replace(reads=Reads())
            self._pinned = snapshot, own
        return self._pinned[1]

    def _current(self) -> Snapshot:
        if (snapshot := self._snapshot) is None or not snapshot.reads.are_current():
            snapshot = self._snapshot = self._lower()
        return snapshot

    def _lower(self) -> Snapshot:
        function, context = self.__wrapped__, Context()
        signature = signature_of(function)
        try:
            lowered = lower(function, context, as_stencil=self._is_stencil)
        except RecursionError:
            raise self._unsupported(
                "it is nested too deeply. Split its longest expression."
            ) from None
        if not 0 < len(signature.parameters) <= MAX_INPUTS:
            raise self._unsupported(f"it must have from 1 to {MAX_INPUTS} parameters.")
        if self._is_stencil and context.n_dimensions is None:
            raise self._unsupported(
                "it indexes no array, as in a[-1]. Make it elementwise instead."
            )
        return Snapshot(lowered, signature, context.n_dimensions, context.reads, context.trees)

    def _unsupported(self, reason: str) -> CompilerError:
        line = self.__wrapped__.__code__.co_firstlineno
        return CompilerError(source.unsupported(self.__wrapped__, line, reason))

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle would look for the function by its name, and find us instead."""
        return pickle.loads, (cloudpickle.dumps(self),)

    def _reduce_for_cloudpickle(self) -> tuple[Any, ...]:
        """Its syntax trees go with it, since the other process may have no source."""
        trees = self._current().trees
        return _revive, (type(self), trees), vars(self) | {"_snapshot": None, "_pinned": None}


def _revive(kind: type[Function], trees: dict[Any, source.Tree]) -> Function:
    source.trees.update(trees)
    return kind.__new__(kind)
