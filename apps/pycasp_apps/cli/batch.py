"""What the commands that take many recordings share: finding them, and going on after a fault."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import click

from pycasp_apps.cli.common import INPUT_ERRORS, explain, tell, warn

Item = TypeVar("Item")

files_from_option = click.option(
    "--files-from",
    metavar="LIST",
    help="Also take the paths in this file, one a line, relative to it. - is standard input.",
)


class Input(NamedTuple):
    path: Path
    relative: Path
    """Its place below the folder in which it was found, or else just its name."""


def find_inputs(paths: Sequence[Path], files_from: str | None) -> list[Input]:
    """The recordings that a command's arguments and its --files-from stand for, each once."""
    from pycasp_apps.files import media_files

    if not paths and files_from is None:
        raise click.UsageError("Missing argument: give files, folders or --files-from LIST.")
    inputs: dict[Path, Input] = {}
    for given in [*paths, *([] if files_from is None else _listed(files_from))]:
        for path in media_files([given]):
            relative = Path(path.name) if path == given else path.relative_to(given)
            inputs.setdefault(path.absolute(), Input(path, relative))
    return list(inputs.values())


def _listed(name: str) -> list[Path]:
    from pycasp_apps.files import stream_lines, text_lines

    if name == "-":
        name, folder = "standard input", Path()
        lines = stream_lines(cast(BufferedReader, sys.stdin.buffer), name)
    else:  # A pipe, as from the shell's <(...), lies in no folder of the user's.
        folder = Path(name).parent if Path(name).is_file() else Path()
        lines = text_lines(name)
    paths = []
    for number, line in lines:
        if "\0" in line:
            raise ValueError(f"{name}, line {number}: expected UTF-8 text with one path a line.")
        line = os.fsdecode(line.encode())  # As an argument would be, even in an ASCII locale.
        if line.strip() and os.path.lexists(folder / line):
            paths.append(folder / line)
        elif (typed := line.strip()) and not typed.startswith("#"):
            paths.append(folder / typed.strip('"'))  # Windows quotes a path that it copies.
    if not paths:
        raise ValueError(f"There are no paths in {name}. Put one on each line.")
    return paths


class Batch:
    """Work on many files, in which one that fails is named and the rest are still done.

    Loop over `progress(files)`, do each inside `with attempt(path)`, and then call `finish()`.
    """

    def __init__(self) -> None:
        self.n_failed = 0

    def progress(self, items: Sequence[Item]) -> Iterator[Item]:
        """The items, with a bar if there are several and standard error is a terminal."""
        if len(items) > 1 and sys.stderr.isatty():
            from tqdm import tqdm

            yield from tqdm(items, unit="file", leave=False)
        else:
            yield from items

    @contextlib.contextmanager
    def attempt(self, path: Path) -> Iterator[None]:
        """Tell the block's warnings, and any error that the input caused, naming the file."""

        def named(message: str) -> str:
            is_named = re.search(rf"(?<!\S){re.escape(str(path))}[:,.]?(?!\S)", message)
            return message if is_named else f"{path}: {message}"

        show: Callable[..., Any] = warnings.showwarning
        warnings.showwarning = lambda message, *_, **__: warn(named(str(message)))
        try:
            yield
        except BrokenPipeError:  # Nobody is reading, so the rest need not be done.
            raise
        except INPUT_ERRORS as error:
            tell(f"Error: {named(explain(error))}")
            self.n_failed += 1
        finally:
            warnings.showwarning = show

    def finish(self) -> None:
        """Exit with status 1 if any file failed."""
        if self.n_failed:
            raise click.exceptions.Exit(1)
