"""The Pipe-and-Filter pattern, and the marks by which components offer to take part in it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from numpy.typing import NDArray

from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import fetch

_P = ParamSpec("_P")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Stage(NamedTuple):
    call: Callable[..., Any]
    """It may return a DeviceArray."""
    takes_device_arrays: bool = True
    hands_on_its_input: bool = False


_offers: dict[object, _Stage] = {}


def consumer(function: _Function) -> _Function:
    """Marks a function or method whose data may be a DeviceArray."""
    _offers[function] = _Stage(function)
    return function


def trainer(function: _Function) -> _Function:
    """Marks a consumer that changes its model, and has nothing else for a next stage."""
    _offers[function] = _Stage(function, hands_on_its_input=True)
    return function


def producer(function: Callable[_P, NDArray[Any] | DeviceArray]) -> Callable[_P, NDArray[Any]]:
    """Marks a consumer whose result may stay on a device. A plain call downloads it."""

    @functools.wraps(function)
    def plain(*arguments: _P.args, **keywords: _P.kwargs) -> NDArray[Any]:
        return _on_host(function(*arguments, **keywords))  # type: ignore[no-any-return]

    _offers[plain] = _Stage(function)
    return plain


class Pipeline:
    """Functions of one argument, each given the result of the one before.

    Between PyCASP's own functions and methods, which `functools.partial` may give their other
    arguments, results stay on the device. Any other function gets NumPy arrays. A `train` stage
    hands its own input to the next.
    """

    def __init__(self, *stages: Callable[[Any], Any]) -> None:
        if not stages:
            raise ValueError("A Pipeline needs at least one stage.")
        for number, stage in enumerate(stages, 1):
            if not callable(stage):
                raise ValueError(
                    f"Stage {number} is {stage!r}, which cannot be called. Give a function, or a "
                    "model's method, as in Pipeline(gmm.train, gmm.score)."
                )
        nested = (stage._stages if isinstance(stage, Pipeline) else [stage] for stage in stages)
        self._stages: list[Callable[[Any], Any]] = [stage for each in nested for stage in each]

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(map(repr, self._stages))})"

    def __call__(self, X: Any) -> Any:
        for stage in map(_as_stage, self._stages):
            X = X if stage.takes_device_arrays else _on_host(X)
            result = stage.call(X)
            X = X if stage.hands_on_its_input else result
        return _on_host(result)


def _as_stage(function: Callable[..., Any]) -> _Stage:
    if type(function) is functools.partial:
        inner = _as_stage(function.func)
        return inner._replace(
            call=functools.partial(inner.call, *function.args, **function.keywords)
        )
    if inspect.ismethod(function):
        return _as_stage(functools.partial(function.__func__, function.__self__))
    offer = _offers.get(function) if inspect.isfunction(function) else None
    return offer or _Stage(function, takes_device_arrays=False)


def _on_host(value: Any) -> Any:
    return fetch(value) if isinstance(value, DeviceArray) else value
