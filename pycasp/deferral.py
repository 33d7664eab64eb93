"""How functions and models offer themselves to `pycasp.deferred`. Outside a block it costs nothing.

`composition/deferred` does the deferring. It is not imported until a block is opened.
"""

import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Model = TypeVar("_Model", bound="Model")


class Operation(NamedTuple):
    """A function, and what it does besides working out its result from its arguments."""

    function: Callable[..., Any]
    on_device: Callable[..., Any] | None = None
    """The same, but it takes DeviceArrays and may give one."""
    changes_models: bool = False
    gives_model: bool = False
    """A changed copy of its first argument."""
    reads_file: bool = False
    """Its first argument may be a path."""
    takes_every_core: bool = False
    is_users: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Ours go by name. Pickle would look for the function, and find its marked form."""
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
        """Wait for the calls that change this model, or for all."""


current: ContextVar[Block | None] = ContextVar("pycasp.deferred", default=None)


class Pending:
    """What proxies derive from. They may outlive their block."""

    __slots__ = ()
    are_about: ClassVar[bool] = False

    def _result(self) -> Any:
        raise NotImplementedError


def resolved(value: Any) -> Any:
    """With its proxies replaced by their values, in any lists, tuples and dictionaries too."""
    if isinstance(value, Pending):
        return value._result()
    if (kind := type(value)) is dict:
        return {key: resolved(each) for key, each in value.items()} if _has_proxy(value) else value
    return kind(map(resolved, value)) if kind in (list, tuple) and _has_proxy(value) else value


def _has_proxy(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_has_proxy, value.values() if type(value) is dict else value))
    return isinstance(value, Pending)


def deferrable(**effects: Any) -> Callable[[_Function], _Function]:
    """Marks a function or method whose calls in a block become tasks. See `Operation`."""

    def mark(function: _Function) -> _Function:
        operation = Operation(function, **effects)
        if not operation.is_users:
            _operations[function.__module__, function.__qualname__] = operation

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if (block := current.get()) is not None:
                return block.call(operation, arguments, keywords)
            if Pending.are_about:
                arguments, keywords = resolved(arguments), resolved(keywords)
            return function(*arguments, **keywords)

        return cast("_Function", call)

    return mark


def settle() -> None:
    """Before a change that calls which were made earlier must not see."""
    if (block := current.get()) is not None:
        block.settle()


class Constant:
    """An argument that a task can be given as it is now, whatever happens before the task runs."""

    def _as_it_is(self) -> Any:
        return self


class Model:
    """Its `_state` attributes are replaced and never edited, so a shallow copy is a snapshot.

    While a task is still to change them they are taken away, and to ask for one waits.
    """

    _state: ClassVar[tuple[str, ...]]

    def _twin(self: _Model) -> _Model:
        vars(twin := object.__new__(type(self))).update(self._settled())
        return twin

    def _is_same(self, twin: "Model") -> bool:
        return vars(self)[self._state[0]] is vars(twin)[self._state[0]]

    def _settled(self) -> dict[str, Any]:
        if (block := vars(self).get("_awaits")) is not None:
            block.settle(self)
        return vars(self)

    def _wait_for_state(self, name: str) -> Any:
        if name in self._state and name in self._settled():
            return vars(self)[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._state[-1] in self._settled():  # That is the last that __init__ sets.
            settle()  # If an earlier call fails, the program would never have come here.
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._settled())


# Set here, or type checkers would allow a model any attribute.
setattr(Model, "__getattr__", Model._wait_for_state)  # noqa: B010
