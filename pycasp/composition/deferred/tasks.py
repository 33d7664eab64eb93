"""A deferred call, and the values that pass between such calls."""

import contextvars
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pycasp.deferral import Model, Operation


class Site(NamedTuple):
    """Where the program made a call."""

    file: str
    line: int
    function: str


@dataclass(eq=False)
class Record:
    """What is kept of a task once it has run."""

    number: int
    """Its place in the program."""
    name: str
    site: Site
    after: list[int]
    """The tasks whose results it uses."""
    start: float = 0.0
    end: float = 0.0
    worker: str = ""
    """Empty if it never ran on its own."""
    device: str = ""


@dataclass(eq=False)
class Cell:
    """A result, or one version of a model. It is freed with the last proxy or task that has it."""

    maker: int = -1
    value: Any = None
    is_numeric: bool = False
    is_exposed: bool = False
    """The program has had its value, and may have changed that."""
    last_reader: int = -1
    n_readers: int = 0
    proxy: weakref.ref[Any] | None = None

    @property
    def is_held(self) -> bool:
        """Whether the program can still ask for it."""
        return self.proxy is None or self.proxy() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (self.maker, self.value)


@dataclass(eq=False)
class Task:
    operation: Operation
    record: Record
    given: Any
    """(function, arguments, keywords), with cells in place of what is not known yet."""
    inputs: list[Cell]
    result: Cell
    versions: list[tuple[Model, Cell | None, Cell]]
    """Each model that it changes, with the version before and the one after."""
    context: contextvars.Context
    is_portable: bool
    """Whether another process would give the same."""
    fused: list["Task"] = field(default_factory=list)
    """Those before it that run in its kernel."""
    is_done: bool = False
    error: BaseException | None = None
    warnings: tuple[Warning, ...] = ()


class Made(NamedTuple):
    """Stands for `make(*parts)`, to be called when the task runs."""

    make: Callable[..., Any]
    parts: tuple[Any, ...]


def filled(given: Any, value_of: Callable[[Cell], Any]) -> Any:
    if type(given) is Cell:
        return value_of(given)
    if type(given) is Made:
        return given.make(*(filled(part, value_of) for part in given.parts))
    return given
