"""The Pipe-and-Filter pattern, and the marks by which components offer to take part in it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from numpy.typing import NDArray

from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import fetch
from pycasp.deferral import deferrable, resolved

_P = ParamSpec("_P")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """A stage, as a plain function and what it is given besides its input, which goes last."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


_Fuser = Callable[[Sequence[Call], Any], tuple[Any, int]]

_offers: dict[object, Callable[..., Any]] = {}  # The forms that may return a DeviceArray.
_trainers: set[object] = set()
_fusers: dict[object, _Fuser] = {}
_public: dict[object, Callable[..., Any]] = {}  # By the function that a deferred call runs.


def consumer(function: _Function) -> _Function:
    """Marks a function or method whose data may be a DeviceArray."""
    return _offer(function)


def trainer(function: _Function) -> _Function:
    """Marks a consumer that changes its model, and has nothing else for a next stage."""
    _trainers.add(public := _offer(function, changes_models=True))
    return public


def producer(function: Callable[_P, NDArray[Any] | DeviceArray]) -> Callable[_P, NDArray[Any]]:
    """Marks a consumer whose result may stay on a device. A plain call downloads it."""
    return _offer(function)  # type: ignore[return-value]


def analyser(function: Callable[_P, NDArray[Any] | DeviceArray]) -> Callable[_P, NDArray[Any]]:
    """Marks a producer whose data may be the path of a recording."""
    return _offer(function, reads_file=True)  # type: ignore[return-value]


def adapter(function: _Function) -> _Function:
    """Marks a consumer that gives a changed copy of its model."""
    return _offer(function, gives_model=True)


def sharing_threads(function: _Function) -> _Function:
    """Marks a producer that shares its work among threads of its own, on every core."""
    return _offer(function, takes_every_core=True)


def _offer(function: _Function, **effects: bool) -> _Function:
    """Offer a function to Pipeline and `deferred`. `effects` are fields of an `Operation`."""

    @functools.wraps(function)
    def plain(*arguments: Any, **keywords: Any) -> Any:
        return _on_host(function(*arguments, **keywords))

    public = deferrable(on_device=function, **effects)(plain)
    _offers[public], _public[plain] = function, public
    return cast("_Function", public)


def fuser(*functions: object) -> Callable[[_Fuser], _Fuser]:
    """Marks what runs a stage that is one of `functions`, with any later stages that it can fuse.

    It is given the stages from that one on and their input. It returns their result and how many
    it ran. The input and the result may be DeviceArrays.
    """

    def mark(run: _Fuser) -> _Fuser:
        _fusers.update(dict.fromkeys(functions, run))
        return run

    return mark


class Pipeline:
    """Functions of one argument, each given the result of the one before.

    Between PyCASP's own functions and methods, which `functools.partial` may give their other
    arguments, results stay on the device. Any other function gets NumPy arrays. A `train` stage
    hands its own input to the next. Elementwise stages in a row, with any reduction after them, run
    as one kernel.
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
        return _on_host(_run([_as_call(stage) for stage in self._stages], resolved(X)))


def may_fuse(function: Callable[..., Any]) -> bool:
    """Whether a deferred call of this function can share a kernel with its neighbours."""
    return inspect.isfunction(function) and _public.get(function) in _fusers


def run_fused(calls: Sequence[Call], X: Any) -> Any:
    """Run deferred calls that each `may_fuse`, as the stages of a Pipeline."""
    return _run([call._replace(function=_public[call.function]) for call in calls], X)


def _run(calls: list[Call], X: Any) -> Any:
    while calls:
        (function, arguments, keywords), count = calls[0], 1
        key = function if inspect.isfunction(function) else None
        if key in _fusers:
            result, count = _fusers[key](calls, X)
        elif key in _offers:
            result = _offers[key](*arguments, X, **keywords)
        else:
            X = _on_host(X)
            result = function(*arguments, X, **keywords)
        X = X if key in _trainers else result
        del calls[:count]
    return result


def _as_call(stage: Callable[..., Any]) -> Call:
    if type(stage) is functools.partial:
        function, arguments, keywords = _as_call(stage.func)
        return Call(function, (*arguments, *stage.args), keywords | stage.keywords)
    if inspect.ismethod(stage):
        return _as_call(functools.partial(stage.__func__, stage.__self__))
    if inspect.isfunction(method := type(stage).__call__) and method in _offers:
        return Call(method, (stage,), {})
    return Call(stage, (), {})


def _on_host(value: Any) -> Any:
    return fetch(value) if isinstance(value, DeviceArray) else value
