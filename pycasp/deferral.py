"""The marks by which functions and models take part in `pycasp.deferred`.

The work is done by `composition.deferred`, which is not imported until it is used. Outside a block
the marks cost nothing.
"""

import functools
import importlib
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Model = TypeVar("_Model", bound="Model")


class Operation(NamedTuple):
    """A function, and what it does besides computing its result from its arguments."""

    function: Callable[..., Any]
    on_device: Callable[..., Any] | None = None
    """A form of the function that takes DeviceArrays and may return one."""
    changes_models: bool = False
    """It changes its first argument, which is a model or a list of models."""
    gives_model: bool = False
    """It returns a changed copy of its first argument."""
    reads_file: bool = False
    """Its first argument may be a path."""
    takes_every_core: bool = False
    is_users: bool = False
    """It was given to `pycasp.defer`."""
    has_unknown_effects: bool = False
    """It may read or change anything, so it can never be postponed."""

    def __reduce__(self) -> tuple[Any, ...]:
        """PyCASP's own go by name. Pickle would look the function up, and find its wrapper."""
        name = getattr(self.function, "__module__", ""), getattr(self.function, "__qualname__", "")
        return (_operation_named, name) if _operations.get(name) is self else (Operation, (*self,))


_operations: dict[tuple[str, str], Operation] = {}


def _operation_named(module: str, name: str) -> Operation:
    importlib.import_module(module)
    return _operations[module, name]


class Block(Protocol):
    def call(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any: ...

    def settle(self, model: "Model | None" = None) -> None:
        """Wait for the calls that change this model, or for all calls."""


current: ContextVar[Block | None] = ContextVar("pycasp.deferred", default=None)


def deferrable(**effects: Any) -> Callable[[_Function], _Function]:
    """Marks a function or method whose calls in a block become tasks. See `Operation`."""

    def mark(function: _Function) -> _Function:
        operation = Operation(function, **effects)
        if not operation.is_users:
            _operations[function.__module__, function.__qualname__] = operation

        # cloudpickle may copy this wrapper with its globals, and could not copy `current`.
        @functools.wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return _call(operation, arguments, keywords)

        return cast("_Function", wrapper)

    return mark


def _call(operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if (block := current.get()) is not None:
        return block.call(operation, arguments, keywords)
    return operation.function(*resolved(arguments), **resolved(keywords))


def settle() -> None:
    """Wait for all deferred calls, before making a change that they must not see."""
    if (block := current.get()) is not None:
        block.settle()


class Pending:
    """The base class of proxies, which may outlive their block."""

    __slots__ = ()
    were_made: ClassVar[bool] = False

    def _result(self) -> Any:
        raise NotImplementedError


def resolved(value: Any) -> Any:
    """The value with its proxies replaced by their results, in lists, tuples and dictionaries too.

    Lists and dictionaries are edited in place, so that later changes to them reach their owner.
    """
    return _resolved(value, set()) if Pending.were_made else value


def _resolved(value: Any, seen: set[int]) -> Any:
    if issubclass(kind := type(value), Pending):
        return value._result()
    if kind is tuple:
        parts = tuple(_resolved(part, seen) for part in value)
        return value if all(map(operator.is_, parts, value)) else parts
    if kind in (list, dict) and id(value) not in seen:
        seen.add(id(value))
        for key, part in enumerate(value) if kind is list else value.items():
            if (result := _resolved(part, seen)) is not part:
                value[key] = result
    return value


class Constant:
    """An argument that can give a task a form of itself that will never change."""

    def _as_it_is(self) -> Any:
        return self


class Hint(NamedTuple):
    """A part of a pickle that says only where work is best done. A fingerprint leaves it out."""

    value: float


class Model:
    """A model's `_state` attributes are replaced and never edited, so a shallow copy is a snapshot.

    While a task has yet to change them they are removed, and reading one waits for that task.
    """

    _state: ClassVar[tuple[str, ...]]

    def _shallow_copy(self: _Model) -> _Model:
        vars(copy := object.__new__(type(self))).update(self._settled())
        return copy

    def _has_state_of(self, copy: "Model") -> bool:
        return vars(self)[self._state[0]] is vars(copy)[self._state[0]]

    def _settled(self) -> dict[str, Any]:
        if (block := vars(self).get("_awaits")) is not None:
            block.settle(self)
        return vars(self)

    def _wait_for_state(self, name: str) -> Any:
        if name in self._state and name in self._settled():
            return vars(self)[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._state[-1] in self._settled():  # __init__ has ended, since it sets this one last.
            settle()  # If an earlier call fails, the plain program would never have come here.
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._settled())


# Set outside the class, or type checkers would allow a model any attribute.
setattr(Model, "__getattr__", Model._wait_for_state)  # noqa: B010
