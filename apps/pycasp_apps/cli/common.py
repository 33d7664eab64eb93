"""What the commands share: common options, and how results and faults are printed."""

import os
import signal
import sys
import threading
import unicodedata
import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

import pycasp
from pycasp.io import printable

if TYPE_CHECKING:
    from pycasp_apps.verification.verifier import Verifier


false_accept_option = click.option(
    "--false-accept",
    metavar="RATE",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.01,
    show_default=True,
    help="The share of strangers that may be accepted.",
)
method_option = click.option(
    "--method",
    type=click.Choice(["auto", "neural", "thesis"]),
    help="neural is the most accurate, and downloads 28 MB once. thesis needs no download. auto is "
    "neural if that can run. The default is what init was given, or else auto.",
)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one array of objects.")
force_option = click.option(
    "--force", is_flag=True, help="Replace files that PyCASP did not write, or that were changed."
)


def configuration_options() -> list[click.Parameter]:
    """Options that may stand before or after the subcommand."""

    def remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta[f"pycasp.{option.name}"] = value

    return [
        click.Option([flag], metavar=metavar, help=text, callback=remember, expose_value=False)
        for flag, metavar, text in [
            ("--config", "FILE", "A YAML configuration file."),
            ("--backend", "NAME", "auto, openmp, cuda, opencl, cuda-sim or numpy."),
        ]
    ]


class Command(click.Command):
    """Applies the configuration, and tells of a warning or a user's error in one line."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += configuration_options()

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(), _tidy_when_terminated():
            warnings.simplefilter("always", pycasp.PyCASPWarning)
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            try:
                _configure(ctx.meta.get("pycasp.config"), ctx.meta.get("pycasp.backend"))
                return super().invoke(ctx)
            except BrokenPipeError:  # As in `| head`, which click ends quietly.
                raise
            except (pycasp.PyCASPError, ValueError, OSError, MemoryError) as error:
                raise click.ClickException(_harmless(explain(error))) from error
            except click.UsageError as error:
                raise click.UsageError(_harmless(error.format_message()), ctx) from error


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only once half-written files are removed."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        raise SystemExit(128 + number)

    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)


def warn(message: str) -> None:
    tell(f"Warning: {message}")


def tell(message: str) -> None:
    """Print a line on standard error, above any progress bars."""
    with _above_bars(sys.stderr):
        click.echo(_harmless(message), err=True)


def _above_bars(stream: TextIO) -> AbstractContextManager[object]:
    """There can be no bar unless tqdm has been imported, which is slow."""
    bars = sys.modules.get("tqdm")
    return bars.tqdm.external_write_mode(stream) if bars else nullcontext()


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "Out of memory."


def _harmless(message: str) -> str:
    """Without the escape codes that a file's name may hold."""
    return "\n".join(map(printable, message.split("\n")))


def _configure(file: str | None, backend: str | None) -> None:
    from pycasp import experimental

    if backend is not None:
        try:
            os.environ["PYCASP_BACKEND"] = experimental.backend_name(backend)
        except pycasp.ConfigurationError as error:
            raise click.BadParameter(str(error), param_hint="--backend") from error
    if file is not None:
        pycasp.configure(file)
    experimental.settings()  # A faulty setting stops the command before any work.


def is_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def open_verifier(store: Path, method: str | None) -> "Verifier":
    """Of a store in which someone is enrolled."""
    from pycasp_apps.verification.gallery import Gallery

    gallery = Gallery(store, method)
    verifier = gallery.everyone()
    if gallery.n_unsaved:
        option = f" --method {method}" if method else ""
        tell(
            f"Worked out {gallery.n_unsaved} of the voiceprints from their stored speech. To save "
            f"that time, run `pycasp verify update{option}` on {store}."
        )
    return verifier


def tabbed(rows: Iterable[Iterable[object]]) -> str:
    """A line for each row. No name can break one, or reach the terminal as an escape code."""
    return "".join("\t".join(printable(str(cell)) for cell in row) + "\n" for row in rows)


def aligned(rows: Iterable[Iterable[object]], numbers: Container[int] = ()) -> str:
    """A table for a terminal. The columns of `numbers` are flush right."""
    table = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]

    def padded(k: int, cell: str) -> str:
        padding = " " * (widths[k] - _width(cell))
        return padding + cell if k in numbers else cell + padding

    return "".join("  ".join(starmap(padded, enumerate(row))).rstrip() + "\n" for row in table)


def _width(text: str) -> int:
    """In a terminal's columns."""
    spacing = (letter for letter in text if not unicodedata.combining(letter))
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in spacing)


def encoded(text: str) -> bytes:
    """A file name's bytes that are not UTF-8 become \\udcXX, which JSON reads back as they were."""
    return text.encode(errors="backslashreplace")


def emit(text: str) -> None:
    """Write UTF-8 to standard output, whatever the terminal's encoding."""
    with _above_bars(sys.stdout):
        click.echo(encoded(text), nl=False)
