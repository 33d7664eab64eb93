"""Work on many recordings, in which one that fails is named and the rest are still done."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pycasp
from pycasp import Outcome, PyCASPError, PyCASPWarning

INPUT_ERRORS = (ValueError, OSError, MemoryError)
"""What one bad input can raise."""

Value = TypeVar("Value")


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
        """The place and the value of each source that succeeds, as it finishes or else `in_order`.

        The function is given each source or, if it needs more, the item in the same place.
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
        """For a step that is done here, such as writing a result."""
        try:
            yield
        except BrokenPipeError:  # Nobody is reading, so the rest need not be done.
            raise
        except INPUT_ERRORS as error:
            self.fail(source, error)

    def fail(self, source: Path | str, error: Exception) -> None:
        self.failures[source] = error
        self._report(source, error)


def naming(source: Path | str, message: str) -> str:
    """The message, after the file's name unless it has that already."""
    is_named = re.search(rf"(?<!\S){re.escape(str(source))}[:,.]?(?!\S)", message)
    return message if is_named else f"{source}: {message}"


def _in_order(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    early, wanted = {}, 0
    for outcome in outcomes:
        early[outcome.index] = outcome
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1
