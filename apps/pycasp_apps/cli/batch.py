"""What the commands that take many recordings share: their options, inputs and results' names."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from pycasp import PyCASPError
from pycasp_apps.cli.common import (
    explain,
    tell,
)
from pycasp_apps.common import extras

if TYPE_CHECKING:
    from pycasp_apps.common.batch import Batch


_FILES_WORTH_WORKERS = 16  # They take about a second to start.
_RESULT_ENDINGS = {
    *("rttm", "json", "csv", "tsv", "txt", "textgrid", "eaf", "srt", "vtt"),
    *("wav", "flac", "mp3", "ogg", "png"),
}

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
            type=click.Choice(["inline", "local", "dask", "hadoop", "spark"], case_sensitive=False),
            help="Where the work runs. The default is the configured runner, or else inline.",
        ),
    ):
        command = option(command)
    return command


def start_batch(
    n_files: int,
    *,
    runner: str | None = None,
    workers: int | str | None = None,
    timeout: float | None = None,
) -> "Batch":
    """It tells of each failure at once, and has a bar if there are several files and a terminal."""
    from pycasp_apps.common.batch import Batch, naming

    def report(source: Path | str, error: Exception) -> None:
        tell(f"Error: {naming(source, cause(error))}")

    given = {
        "workers": workers,
        "timeout": timeout,
        "progress": n_files > 1 and sys.stderr.isatty(),
    }
    return Batch(runner, {name: v for name, v in given.items() if v is not None}, report)


def start_quick_batch(
    n_files: int, *, runner: str | None, workers: int | None, timeout: float | None
) -> "Batch":
    """For work that is too light to keep several threads busy, so that each core takes a file."""
    is_shared = runner in (None, "inline") and n_files >= _FILES_WORTH_WORKERS
    return start_batch(
        n_files, runner=runner, workers=workers or ("auto" if is_shared else None), timeout=timeout
    )


def cause(error: Exception) -> str:
    from pycasp_apps.common.batch import INPUT_ERRORS

    is_expected = isinstance(error, (*INPUT_ERRORS, PyCASPError))
    return explain(error) if is_expected else f"{type(error).__name__}: {error}"


def finish(batch: "Batch") -> None:
    """Exit with status 1 if any file failed."""
    if batch.failures:
        raise click.exceptions.Exit(1)


class Input(NamedTuple):
    path: Path
    relative: Path
    """Its place below the folder in which it was found, or else just its name."""
    uri: str | None = None
    """For a file in HDFS, whose `path` only gives it a name."""
    named: str = ""
    """The argument or the line of a list that led to it."""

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
    from pycasp.io import is_hdfs
    from pycasp_apps.common.files import hdfs_media_files, media_files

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
        yield Input(path, relative, source if isinstance(source, str) else None, given)


def _listed(name: str) -> list[str]:
    from pycasp.io import locate, read_list

    file = sys.stdin.buffer if name == "-" else name
    if not (rows := read_list(file)):
        where = "standard input" if name == "-" else name
        raise ValueError(f"There are no paths in {where}. Put one on each line.")
    return [locate(file, row.cells[0]) for row in rows]


def names_a_file(path: Path) -> bool:
    """For an option that takes a file or a folder, either of which may not exist yet."""
    return bool(path.suffix) and not path.is_dir()


def names_a_result(path: Path) -> bool:
    """Whether it has the ending of a result. A folder such as out.v2 or 2024.05 does not."""
    return names_a_file(path) and path.suffix.lower().removeprefix(".") in _RESULT_ENDINGS


def file_or_folder(typed: str) -> Path:
    """The value of -o. A last slash means a folder, which is made now because a Path forgets it."""
    if names_a_result(path := Path(typed)) and typed.endswith(("/", os.sep)):
        try:
            path.mkdir(parents=True)
        except OSError as error:
            raise ValueError(f"cannot make the folder {path}: {error.strerror}.") from None
    return path


def only_a_folder(typed: str) -> Path:
    if names_a_result(path := file_or_folder(typed)):
        raise ValueError(f"give a folder. {path} looks like the name of one file.")
    return path


def check_plot(plot: Path, n_inputs: int) -> None:
    if names_a_file(plot):
        if plot.suffix.lower() != ".png":
            raise click.UsageError(f"--plot takes FILE.png or a folder, not {plot}.")
        if n_inputs > 1:
            raise click.UsageError(
                f"{n_inputs} recordings cannot share one picture. Give --plot a folder instead."
            )
    extras.require("matplotlib", "--plot")


def mirrored(file: Input, folder: Path, ending: str) -> Path:
    return folder / file.relative.parent / f"{file.relative.stem}.{ending}"


def picture(file: Input, plot: Path | None) -> Path | None:
    return plot if plot is None or names_a_file(plot) else mirrored(file, plot, "png")
