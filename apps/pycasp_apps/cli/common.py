"""What every subcommand shares: the configuration options, and how faults are told."""

import os
import sys
import warnings
from typing import Any

import click

import pycasp


def configuration_options() -> list[click.Parameter]:
    """Options that may stand before or after the subcommand."""

    def remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta[f"pycasp.{option.name}"] = value

    return [
        click.Option([flag], metavar=metavar, help=text, callback=remember, expose_value=False)
        for flag, metavar, text in [
            ("--config", "FILE", "A YAML configuration file."),
            ("--backend", "NAME", "auto, openmp, cuda, cuda-sim or numpy."),
        ]
    ]


class Command(click.Command):
    """Applies the configuration, and tells of a warning or a user's error in one line."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += configuration_options()

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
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


def warn(message: str) -> None:
    tell(f"Warning: {message}")


def tell(message: str) -> None:
    """Print a line on standard error, above any progress bars."""
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stderr):
        click.echo(_harmless(message), err=True)


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "Out of memory."


def _harmless(message: str) -> str:
    """Without the escape codes that a file's name may hold."""
    from pycasp_apps.common.text import printable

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
