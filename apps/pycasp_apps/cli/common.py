"""What the commands share: common options, and how results and faults are printed."""

import os
import signal
import sys
import threading
import unicodedata
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

import pycasp
from pycasp.io import printable
from pycasp_apps.common.batch import INPUT_ERRORS, RefusalError, explain
from pycasp_apps.common.results import encoded

if TYPE_CHECKING:
    from pycasp_apps.verification.verifier import Verifier


TERMINATING_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP") if hasattr(signal, n)]

false_accept_option = click.option(
    "--false-accept",
    metavar="RATE",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.01,
    show_default=True,
    help="The fraction of strangers that may be mistaken for an enrolled speaker.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the results as a JSON array."
)
force_option = click.option(
    "--force",
    is_flag=True,
    help="Overwrite files even if PyCASP did not write them, or if they have been edited.",
)


def _configuration_options(runs_kernels: bool = True) -> list[click.Parameter]:
    """Options that may stand before or after any subcommand, and are listed where they matter."""

    def remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta[f"pycasp.{option.name}"] = value

    kept: dict[str, Any] = {"callback": remember, "expose_value": False}
    backends = (
        "Compute with this back end: auto (default), openmp, cuda, opencl, cuda-sim or numpy."
    )
    return [
        click.Option(["--config"], metavar="FILE", help="Read settings from a YAML file.", **kept),
        click.Option(["--backend"], metavar="NAME", help=backends, hidden=not runs_kernels, **kept),
    ]


class Command(click.Command):
    """Applies the configuration, and reports a warning or a user's error in one line."""

    def __init__(self, *arguments: Any, runs_kernels: bool = True, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += _configuration_options(runs_kernels)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(), _tidy_when_terminated():
            warnings.simplefilter("always", pycasp.PyCASPWarning)
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            try:
                _configure(ctx.meta.get("pycasp.config"), ctx.meta.get("pycasp.backend"))
                return super().invoke(ctx)
            except BrokenPipeError:  # As in `| head`, which click ends quietly.
                raise
            except RefusalError as error:
                raise click.UsageError(_harmless(str(error)), ctx) from error
            except (pycasp.PyCASPError, *INPUT_ERRORS) as error:
                raise click.ClickException(_harmless(explain(error))) from error
            except click.UsageError as error:
                raise click.UsageError(_harmless(error.format_message()), ctx) from error


class Group(click.Group):
    """Lists its commands in the order of their use, each with the whole of its first sentence.

    `sections` gives the commands by heading, for a group that has many.
    """

    command_class = Command

    def __init__(
        self,
        *arguments: Any,
        sections: Mapping[str, Sequence[click.Command]] = {},
        runs_kernels: bool = True,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        for command in chain(*sections.values()):
            self.add_command(command)
        self.params += _configuration_options(runs_kernels)
        self._sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in (
            self._sections or {"Commands": [*self.commands.values()]}
        ).items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{c.name:<{width}}", c.get_short_help_str(sys.maxsize)) for c in commands]
                )


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only once half-written files are removed."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in TERMINATING_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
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


def _harmless(message: str) -> str:
    """Without the escape codes that a file's name may hold."""
    return "\n".join(map(printable, message.split("\n")))


def _configure(file: str | None, backend: str | None) -> None:
    if backend is not None:
        from pycasp import experimental

        try:
            os.environ["PYCASP_BACKEND"] = experimental.backend_name(backend)
        except pycasp.ConfigurationError as error:
            raise click.BadParameter(str(error), param_hint="--backend") from error
    if file is not None:
        pycasp.configure(file)
    pycasp.settings()  # A faulty setting stops the command before any work.


def is_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def open_verifier(store: Path, method: str | None) -> "Verifier":
    """The verifier of a speaker store, in which someone must be enrolled."""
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


def emit(text: str | bytes) -> None:
    """Write UTF-8 to standard output, whatever the terminal's encoding."""
    with _above_bars(sys.stdout):
        click.echo(encoded(text), nl=False)
