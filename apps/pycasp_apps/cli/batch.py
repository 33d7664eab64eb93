"""What the commands that take many recordings share: finding them, and going on after a fault."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import click

from pycasp import PyCASPError
from pycasp_apps.cli.common import INPUT_ERRORS, explain, tell, warn

if TYPE_CHECKING:
    from pycasp import Outcome

Item = TypeVar("Item")

files_from_option = click.option(
    "--files-from",
    metavar="LIST",
    help="Also take the paths in this file, one a line, relative to it. - is standard input.",
)


def runner_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command `runner`, `workers` and `timeout`."""
    for option in (
        click.option(
            "--timeout",
            metavar="SECONDS",
            type=click.FloatRange(min=0, min_open=True),
            help="Give up on a file after this long.",
        ),
        click.option(
            "--workers",
            metavar="N",
            type=click.IntRange(min=1),
            help="How many files this machine works on at once.",
        ),
        click.option(
            "--runner",
            type=click.Choice(["inline", "local", "hadoop", "spark"], case_sensitive=False),
            help="Where the work runs. The default is the configured runner, or else inline.",
        ),
    ):
        command = option(command)
    return command


def map_options(n_files: int, workers: int | None, timeout: float | None) -> dict[str, Any]:
    """Those of `pycasp.map`, with a bar if there are several files and a terminal."""
    given = {
        "workers": workers,
        "timeout": timeout,
        "progress": n_files > 1 and sys.stderr.isatty(),
    }
    return {name: value for name, value in given.items() if value is not None}


class Input(NamedTuple):
    path: Path
    relative: Path
    """Its place below the folder in which it was found, or else just its name."""
    uri: str | None = None
    """For a file in HDFS, whose `path` only gives it a name."""

    @property
    def source(self) -> Path | str:
        return self.uri or self.path


def find_inputs(
    paths: Sequence[Path | str], files_from: str | None, *, in_hdfs_too: bool = False
) -> list[Input]:
    """The recordings that a command's arguments and its --files-from stand for, each once."""

    if not paths and files_from is None:
        raise click.UsageError("Missing argument: give files, folders or --files-from LIST.")
    inputs: dict[Path, Input] = {}
    for given in [*paths, *([] if files_from is None else _listed(files_from))]:
        for file in _found(os.fspath(given), in_hdfs_too):
            inputs.setdefault(file.path.absolute(), file)
    return list(inputs.values())


def _found(given: str, in_hdfs_too: bool) -> Iterator[Input]:
    from pycasp_apps.common.files import hdfs_media_files, is_hdfs, media_files

    # As for rsync, what follows "/./" is the part of a path that is mirrored.
    top, mark, _ = given.rpartition("/./")
    sources: Sequence[Path | str]
    if not is_hdfs(given):
        sources = media_files([given])
    elif in_hdfs_too:
        sources = hdfs_media_files(given.replace("/./", "/"))
    else:
        raise ValueError(f"{given} is in HDFS, and this command needs files on a disk.")
    for source in sources:
        path, root = Path(source), Path(top + mark if mark else given)
        relative = Path(path.name) if path == root else path.relative_to(root)
        yield Input(path, relative, source if isinstance(source, str) else None)


def _listed(name: str) -> list[str]:
    from pycasp_apps.common.files import is_hdfs, listed_lines, stream_lines, text_lines

    if name == "-":
        name, folder = "standard input", Path()
        lines = stream_lines(cast(BufferedReader, sys.stdin.buffer), name)
    else:  # A pipe, as from the shell's <(...), lies in no folder of the user's.
        folder = Path(name).parent if Path(name).is_file() else Path()
        lines = text_lines(name)
    paths = []
    for number, line in listed_lines(lines, folder):
        if "\0" in line:
            raise ValueError(f"{name}, line {number}: expected UTF-8 text with one path a line.")
        line = os.fsdecode(line.encode())  # As an argument would be, even in an ASCII locale.
        # Windows quotes a path that it copies, and a spreadsheet may leave empty cells after it.
        typed = line if os.path.lexists(folder / line) else line.strip().rstrip(";,").strip('"')
        is_whole = is_hdfs(typed) or Path(typed).is_absolute()
        paths.append(typed if is_whole else f"{folder}{os.sep}{typed.removeprefix('./')}")
    if not paths:
        raise ValueError(f"There are no paths in {name}. Put one on each line.")
    return paths


class Batch:
    """Work on many files, in which one that fails is named and the rest are still done.

    Do each inside `with attempt(path)`, or pass its outcome to `accept`, and then call `finish()`.
    """

    def __init__(self) -> None:
        self.failures: dict[Path | str, str] = {}

    def progress(self, items: Sequence[Item]) -> Iterator[Item]:
        """The items, with a bar if there are several and standard error is a terminal."""
        if len(items) > 1 and sys.stderr.isatty():
            from tqdm import tqdm

            yield from tqdm(items, unit="file", leave=False)
        else:
            yield from items

    @contextlib.contextmanager
    def attempt(self, path: Path | str) -> Iterator[None]:
        """Tell the block's warnings, and any error that the input caused, naming the file."""
        show: Callable[..., Any] = warnings.showwarning
        warnings.showwarning = lambda message, *_, **__: warn(_named(path, str(message)))
        try:
            yield
        except BrokenPipeError:  # Nobody is reading, so the rest need not be done.
            raise
        except INPUT_ERRORS as error:
            self.fail(path, error)
        finally:
            warnings.showwarning = show

    def accept(self, path: Path | str, outcome: "Outcome") -> bool:
        """Tell what went wrong with a file in `pycasp.map_outcomes`. Whether it has a value."""
        for warning in outcome.warnings:
            warn(_named(path, str(warning)))
        if outcome.error is not None:
            self.fail(path, outcome.error)
        return outcome.error is None

    def fail(self, path: Path | str, error: Exception) -> None:
        cause = explain(error)
        if not isinstance(error, (*INPUT_ERRORS, PyCASPError)):
            cause = f"{type(error).__name__}: {error}"
        self.failures[path] = cause
        tell(f"Error: {_named(path, cause)}")

    def finish(self) -> None:
        """Exit with status 1 if any file failed."""
        if self.failures:
            raise click.exceptions.Exit(1)


def _named(path: Path | str, message: str) -> str:
    is_named = re.search(rf"(?<!\S){re.escape(str(path))}[:,.]?(?!\S)", message)
    return message if is_named else f"{path}: {message}"
