"""What the commands that take many recordings share: their options, inputs and results' names."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import click

import pycasp
from pycasp.io import read_path_list, resolve_listed_path
from pycasp_apps.cli.common import tell
from pycasp_apps.common import extras
from pycasp_apps.common.batch import Batch, explain, naming
from pycasp_apps.common.files import Input, inputs_in, is_kaldi_list

_FILES_WORTH_WORKERS = 16  # They take about a second to start.
_RESULT_ENDINGS = {
    *("rttm", "json", "csv", "tsv", "txt", "textgrid", "eaf", "srt", "vtt", "docx"),
    *("wav", "flac", "mp3", "ogg", "png"),
}

_Count = TypeVar("_Count")

files_from_option = click.option(
    "--files-from",
    metavar="LIST",
    help="Also take the files listed in LIST, one on each line. Their paths are relative to "
    "the list. Give - to read the list from standard input.",
)


def runner_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command `runner`, `workers` and `timeout`."""
    for option in (
        click.option(
            "--timeout",
            metavar="SECONDS",
            type=click.FloatRange(min=0, min_open=True),
            help="Give up on a file that takes longer than this.",
        ),
        click.option(
            "--workers",
            metavar="N",
            type=click.IntRange(min=1),
            help="Work on this many files at once on this machine.",
        ),
        click.option(
            "--runner",
            type=click.Choice(["inline", "local", "dask", "hadoop", "spark"], case_sensitive=False),
            help="Where the work runs: inline in this process, local in other processes on this "
            "machine, or on a cluster. The default is the configured runner, or else inline.",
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
) -> Batch:
    """A batch that reports each failure at once, with a bar for several files on a terminal."""

    def report(source: Path | str, error: Exception) -> None:
        tell(f"Error: {naming(source, explain(error))}")

    given = {
        "workers": workers,
        "timeout": timeout,
        "progress": n_files > 1 and sys.stderr.isatty(),
    }
    return Batch(runner, {name: v for name, v in given.items() if v is not None}, report)


def start_quick_batch(
    n_files: int, *, runner: str | None, workers: int | None, timeout: float | None
) -> Batch:
    """A batch that gives each core a file, for work too light to keep several threads busy."""
    usual = default_workers(runner, "auto" if n_files >= _FILES_WORTH_WORKERS else 1)
    return start_batch(n_files, runner=runner, workers=workers or usual, timeout=timeout)


def default_workers(runner: str | None, wanted: _Count) -> _Count | None:
    """What a command would like, unless a runner or the configuration decides."""
    configured = pycasp.map_options()
    is_free = (runner or configured.get("runner", "inline")) == "inline"
    return wanted if is_free and "workers" not in configured else None


def finish(batch: Batch) -> None:
    """Exit with status 1 if any file failed."""
    if batch.failures:
        raise click.exceptions.Exit(1)


def find_inputs(
    paths: Sequence[Path | str], files_from: str | None, *, in_hdfs_too: bool = False
) -> list[Input]:
    """The recordings that a command's arguments and its --files-from stand for, each once."""

    if not paths and files_from is None:
        raise click.UsageError("Missing argument: give files, folders or --files-from LIST.")
    inputs: dict[tuple[Path, str | None], Input] = {}
    for given in [*paths, *([] if files_from is None else _listed(files_from))]:
        for file in inputs_in(os.fspath(given), in_hdfs_too):
            inputs.setdefault((file.path.absolute(), file.id), file)
    return list(inputs.values())


def _listed(name: str) -> list[str]:
    if is_kaldi_list(Path(name)):
        return [name]
    file = sys.stdin.buffer if name == "-" else name
    if not (rows := read_path_list(file)):
        where = "standard input" if name == "-" else name
        raise ValueError(f"There are no paths in {where}. Put one on each line.")
    return [resolve_listed_path(file, row.cells[0]) for row in rows]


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


def picture(file: Input, plot: Path | None) -> Path | None:
    return plot if plot is None or names_a_file(plot) else file.mirrored(plot, "png")
