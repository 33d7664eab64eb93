"""Work on many recordings, in which one that fails is named and the rest are still done."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pycasp
from pycasp import PyCASPError, PyCASPWarning

INPUT_ERRORS = (ValueError, OSError, MemoryError)
"""What one bad input can raise."""

Value = TypeVar("Value")


class RefusalError(PyCASPError):
    """The work was not begun, because it would lose a file or its arguments do not go together."""


def _warn_of_failure(source: Path | str, error: Exception) -> None:
    warnings.warn(f"Leaving out {source}: {error}", PyCASPWarning, stacklevel=6)


class Batch:
    """`runner` and `options` are those of `pycasp.map`. `report` is told of each failure."""

    def __init__(
        self,
        runner: str | None = None,
        options: Mapping[str, Any] | None = None,
        report: Callable[[Path | str, Exception], object] = _warn_of_failure,
    ) -> None:
        self.failures: dict[Path | str, Exception] = {}
        self.options = dict(options or {})
        self._runner, self._report = runner, report

    def map(
        self,
        function: Callable[..., Value],
        sources: Sequence[Path | str],
        items: Iterable[Any] | None = None,
        /,
        *,
        in_order: bool = False,
        **keywords: Any,
    ) -> Iterator[tuple[int, Value]]:
        """The index and the value of each source that succeeds, as it finishes or else `in_order`.

        The function is given each source or, if it needs more, the item with the same index.
        """
        data = sources if items is None else items
        outcomes = pycasp.map_outcomes(
            function, data, runner=self._runner, options=self.options, **keywords
        )
        with contextlib.closing(outcomes):
            for outcome in _in_order(outcomes) if in_order else outcomes:
                source = sources[outcome.index]
                for warning in outcome.warnings:
                    warnings.warn(naming(source, str(warning)), type(warning), stacklevel=4)
                if isinstance(outcome.error, PyCASPError) and self._runner in (None, "inline"):
                    raise outcome.error  # The fault is the machine's, so the rest would fail too.
                if outcome.error is None:
                    yield outcome.index, outcome.value
                else:
                    self.fail(source, outcome.error)

    @contextlib.contextmanager
    def attempt(self, source: Path | str) -> Iterator[None]:
        """A block in which bad input fails only this source, as when its result is written."""
        try:
            yield
        except BrokenPipeError:  # Nobody is reading, so the rest need not be done.
            raise
        except INPUT_ERRORS as error:
            self.fail(source, error)

    def fail(self, source: Path | str, error: Exception) -> None:
        self.failures[source] = error
        self._report(source, error)


def explain(error: Exception) -> str:
    """The message for a user. An error that no bad input should raise also has its type."""
    if not isinstance(error, (*INPUT_ERRORS, PyCASPError)):
        return f"{type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "Out of memory."


def naming(source: Path | str, message: str) -> str:
    """The message, after the file's name unless it has that already."""
    is_named = re.search(rf"(?<!\S){re.escape(str(source))}[:,.]?(?!\S)", message)
    return message if is_named else f"{source}: {message}"


def _in_order(outcomes: "Iterable[pycasp.Outcome]") -> "Iterator[pycasp.Outcome]":
    early, wanted = {}, 0
    for outcome in outcomes:
        early[outcome.index] = outcome
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1
