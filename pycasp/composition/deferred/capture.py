"""Taking a call's arguments as they are at the call, so that nothing done later can reach it."""

import dis
import functools
import inspect
import io
import os
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pycasp.composition.deferred import syntax
from pycasp.composition.deferred.proxy import Proxy
from pycasp.composition.deferred.tasks import Cell, Made
from pycasp.composition.memory import checksum
from pycasp.deferral import Constant, Model, Operation

if TYPE_CHECKING:
    from pycasp.composition.deferred.graph import Graph

MAX_BYTES = 8 << 20
"""A call on a larger array is made at once. It can keep the cores busy alone, and a copy would slow
it."""
MAX_FILE_BYTES = 64 << 20

_MAX_ITEMS = 4096
_CONTAINERS = list, tuple, dict
_IMMUTABLE = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, type),
    *(np.number, np.bool_, np.dtype, np.ufunc, os.PathLike),
)


class CannotWait(Exception):
    """The call must be made now."""


class Capture:
    """Of one call. Each method gives what the task is to have, and adds to `key` and `inputs`."""

    def __init__(self, graph: "Graph", operation: Operation) -> None:
        self._graph, self._operation = graph, operation
        self.key: list[Any] = []
        self.inputs: list[Cell] = []
        self.models: dict[int, tuple[Model, Cell]] = {}
        self.is_portable = not operation.is_users
        self._functions: set[types.FunctionType] = set()

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Made:
        function: Any = self._operation.function
        if self._operation.is_users:
            self._refuse_edits(function, arguments, keywords)
            function = self.value(function)
        elif keywords.get("out") is not None or keywords.get("progress"):
            raise CannotWait
        elif self._operation.reads_file:
            if not arguments:
                raise CannotWait
            if issubclass(type(arguments[0]), str | os.PathLike):  # isinstance awaits a proxy.
                arguments = self._file(arguments[0]), *arguments[1:]
        self.key.append(id(self._operation.function))
        return Made(
            _all,
            (
                function if self._operation.is_users else None,
                self.value(arguments),
                self.value(keywords),
            ),
        )

    def value(self, given: Any) -> Any:
        kind = type(given)
        if kind is Made:
            return given
        if kind is Proxy:
            cell = given._cell
            if given._graph is not self._graph or cell.is_exposed or not self._may_take(cell):
                return self.value(given._result())
            return self._input(cell)
        if kind is np.ndarray and not given.dtype.hasobject:
            if given.nbytes > MAX_BYTES:
                raise CannotWait
            stamp = checksum(given), given.strides
            return self._input(self._graph.snapshot(stamp, lambda: given.copy("K"), given.nbytes))
        if isinstance(given, Model):
            return self._input(
                self.models.setdefault(id(given), (given, self._graph.version(given)))[1]
            )
        if kind in _CONTAINERS or (isinstance(given, tuple) and hasattr(kind, "_make")):
            return self._container(given)
        if isinstance(given, Constant):
            given, self.is_portable = given._as_it_is(), False
        elif not isinstance(given, _IMMUTABLE):
            return self._other(given)
        # The task keeps it, so its id is not used again. 1 is not 1.0, nor 0.0 the same as -0.0.
        self.key.append((kind, repr(given)) if isinstance(given, _IMMUTABLE) else id(given))
        return given

    def _may_take(self, cell: Cell) -> bool:
        """A result of the user's may be a model, whose changes could not be followed."""
        return cell.is_numeric or not self._operation.changes_models or not self._operation.is_users

    def _input(self, cell: Cell) -> Cell:
        self.inputs.append(cell)
        self.key.append(id(cell))
        return cell

    def _container(self, given: Any) -> Made:
        if len(given) > _MAX_ITEMS:
            raise CannotWait
        self.key.append((kind := type(given), len(given)))
        if kind is dict:
            self.key.append(keys := tuple(given))
            return Made(functools.partial(_dictionary, keys), (*map(self.value, given.values()),))
        make = _all if kind is tuple else functools.partial(_sequence, kind)
        return Made(make, (*map(self.value, given),))

    def _file(self, path: str | os.PathLike[str]) -> Made:
        """Its bytes now. It may be gone, or be another file, by the time the task runs."""
        try:
            if not os.path.isfile(path) or os.path.getsize(path) > MAX_FILE_BYTES:  # noqa: PTH113, PTH202
                raise CannotWait
            with open(path, "rb") as file:  # noqa: PTH123
                content = file.read()
        except OSError:
            raise CannotWait from None
        stamp = os.fspath(path), checksum(np.frombuffer(content, np.uint8))
        cell = self._graph.snapshot(stamp, lambda: content, len(content))
        return Made(_named_file, (self._input(cell), os.fspath(path)))

    def _other(self, given: Any) -> Any:
        """A component might read it at any time. A user's function shares it with the program."""
        if not self._operation.is_users:
            raise CannotWait
        if isinstance(given, functools.partial):
            parts = map(self.value, (given.func, given.args, given.keywords))
            return Made(lambda f, a, k: functools.partial(f, *a, **k), (*parts,))
        if isinstance(given, types.MethodType):
            return Made(types.MethodType, (self.value(given.__func__), self.value(given.__self__)))
        self.key.append(id(given))
        return self._function(given) if isinstance(given, types.FunctionType) else given

    def _function(self, function: types.FunctionType) -> Any:
        """With the values that its outer names have now, as a loop's variable must."""
        if function in self._functions or not _is_users(
            function.__code__.co_filename, function.__globals__.get("__name__")
        ):
            return function
        self._functions.add(function)
        code, (names, rebinds) = function.__code__, _outer_names(function.__code__)
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # It has not been assigned yet.
            raise CannotWait from None
        outer = {name: function.__globals__[name] for name in names if name in function.__globals__}
        edited = syntax.edited_names(code)
        everything = [*zip(code.co_freevars, cells, strict=True), *outer.items()]
        if rebinds or any(name in edited and _has_data(value) for name, value in everything):
            raise CannotWait
        parts = [self._outer(value) for _, value in everything]
        defaults = map(self._outer, (function.__defaults__, function.__kwdefaults__))
        self._functions.remove(function)
        return Made(functools.partial(_rebuilt, function, list(outer)), (*defaults, *parts))

    def _outer(self, value: Any) -> Any:
        """A plain list may be a log that the function adds to, so it is shared."""
        if type(value) in _CONTAINERS and not _has_data(value):
            self.key.append(object())
            return value
        return self.value(value)

    def _refuse_edits(
        self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        """The program would go on with an argument that the function has yet to change."""
        if isinstance(function, types.FunctionType) and (
            edited := syntax.edited_names(function.__code__)
        ):
            try:
                given = inspect.signature(function).bind(*arguments, **keywords).arguments
            except TypeError:
                raise CannotWait from None
            if any(
                not isinstance(given[name], (*_IMMUTABLE, Model)) for name in edited & given.keys()
            ):
                raise CannotWait


def _all(*parts: Any) -> tuple[Any, ...]:
    return parts


def _sequence(kind: Any, *values: Any) -> Any:
    return getattr(kind, "_make", kind)(values)


def _dictionary(keys: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _named_file(content: bytes, name: str) -> io.BytesIO:
    (file := io.BytesIO(content)).name = name
    return file


def _has_data(value: Any) -> bool:
    if type(value) in _CONTAINERS:
        return any(map(_has_data, value.values() if type(value) is dict else value))
    return type(value) is Proxy or isinstance(value, np.ndarray | Model)


@functools.lru_cache(maxsize=1024)
def _is_users(file: str, module: str | None) -> bool:
    from pycasp.composition.mapreduce.payload import OUR_PACKAGES, is_installed

    return str(module).partition(".")[0] not in OUR_PACKAGES and not is_installed(file)


@functools.lru_cache(maxsize=1024)
def _outer_names(code: types.CodeType) -> tuple[tuple[str, ...], bool]:
    """The globals that it reads, and whether it assigns to any name outside itself."""
    steps = [
        (each.opname, each.argval) for inner in _codes(code) for each in dis.get_instructions(inner)
    ]
    rebinds = any(
        name == "STORE_GLOBAL" or (name == "STORE_DEREF" and value in code.co_freevars)
        for name, value in steps
    )
    return tuple(
        {value: 0 for name, value in steps if name in ("LOAD_GLOBAL", "LOAD_NAME")}
    ), rebinds


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _rebuilt(
    function: types.FunctionType, names: list[str], defaults: Any, keywords: Any, *values: Any
) -> Callable[..., Any]:
    n_cells = len(values) - len(names)
    space = function.__globals__ | dict(zip(names, values[n_cells:], strict=True))
    cells = tuple(map(types.CellType, values[:n_cells]))
    own = types.FunctionType(function.__code__, space, function.__name__, defaults, cells)
    own.__kwdefaults__, own.__dict__ = keywords, function.__dict__
    for cell in cells:  # A function that calls itself.
        cell.cell_contents = own if cell.cell_contents is function else cell.cell_contents
    space.update({name: own for name in names if space[name] is function})
    return own
