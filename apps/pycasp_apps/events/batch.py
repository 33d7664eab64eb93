"""Work on many recordings through `pycasp.map`, in which one that fails does not stop the rest."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pycasp
from pycasp import Outcome, PyCASPError, PyCASPWarning

Value = TypeVar("Value")


class Listener(Protocol):
    def accept(self, path: Path | str, outcome: Outcome) -> bool:
        """Tell what went wrong with a file. Whether it has a value."""

    def fail(self, path: Path | str, error: Exception) -> None:
        """Tell why a file is left out."""


class Warner:
    """The listener for Python: it tells each fault in a warning that names the file."""

    def __init__(self) -> None:
        self.failures: dict[str, Exception] = {}

    def accept(self, path: Path | str, outcome: Outcome) -> bool:
        for warning in outcome.warnings:
            warnings.warn(f"{path}: {warning}", type(warning), stacklevel=5)
        if outcome.error is not None:
            self.fail(path, outcome.error)
        return outcome.error is None

    def fail(self, path: Path | str, error: Exception) -> None:
        self.failures[str(path)] = error
        warnings.warn(f"Leaving out {path}: {error}", PyCASPWarning, stacklevel=6)


@dataclass(frozen=True)
class Running:
    """Where a batch runs, and who hears of its faults."""

    listener: Listener
    runner: str | None = None
    options: Mapping[str, Any] | None = None

    def results(
        self, function: Callable[..., Value], paths: Sequence[Path | str], **keywords: Any
    ) -> Iterator[tuple[int, Value]]:
        """The place and the value of each path that succeeds, as it finishes."""
        outcomes = pycasp.map_outcomes(
            function, paths, runner=self.runner, options=self.options, **keywords
        )
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome.error, PyCASPError) and self.runner in (None, "inline"):
                    raise outcome.error  # The fault is the machine's, so the rest would fail too.
                if self.listener.accept(outcome.item, outcome):
                    yield outcome.index, outcome.value
