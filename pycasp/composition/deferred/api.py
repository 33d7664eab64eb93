"""`pycasp.deferred` and `pycasp.defer`."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, TypeVar, overload

from pycasp import deferral
from pycasp.composition.deferred.graph import EarlierError, Graph
from pycasp.errors import BackendError, how_to_install

_Function = TypeVar("_Function", bound=Callable[..., Any])


def deferred() -> AbstractContextManager[Graph]:
    """A block in which calls return proxies, and those that are independent run at once.

    Its results are those of the same code without it. Leaving it waits for everything.
    """
    if importlib.util.find_spec("dask") is None:
        raise BackendError(f"pycasp.deferred needs dask. {how_to_install('dask')}")
    return _Block()


class _Block(AbstractContextManager[Graph]):
    def __enter__(self) -> Graph:
        deferral.settle()  # Any block around this one.
        self._graph = Graph(sys._getframe(1))
        self._token = deferral.current.set(self._graph)
        return self._graph

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        deferral.current.reset(self._token)
        self._graph.close(is_interrupted=isinstance(error, KeyboardInterrupt))
        if isinstance(error, EarlierError):
            raise error.error from error.error.__cause__


@overload
def defer(function: _Function, /, *, pure: bool = False) -> _Function: ...
@overload
def defer(*, pure: bool = False) -> Callable[[_Function], _Function]: ...
def defer(function: Any = None, /, *, pure: bool = False) -> Any:
    """The same function, whose calls in a `deferred` block are tasks.

    It may change any model that it is given, so its calls on one model take turns. `pure` promises
    that it changes none, and that the same arguments give the same result.
    """
    if function is None:
        return functools.partial(defer, pure=pure)
    if not callable(function):
        raise ValueError(f"defer takes a function, as in defer(f)(x), not {function!r}.")
    return deferral.deferrable(changes_models=not pure, is_users=True)(function)
