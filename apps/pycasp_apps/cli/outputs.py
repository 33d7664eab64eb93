"""Where a command's results go, and making sure beforehand that writing them loses nothing."""

import importlib.util
import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from pycasp_apps.cli.batch import Input


def names_a_file(path: Path) -> bool:
    """For an option that takes a file or a folder, either of which may not exist yet."""
    return bool(path.suffix) and not path.is_dir()


def check_plot(plot: Path, n_inputs: int) -> None:
    if names_a_file(plot):
        if plot.suffix.lower() != ".png":
            raise click.UsageError(f"--plot takes FILE.png or a folder, not {plot}.")
        if n_inputs > 1:
            raise click.UsageError(
                f"{n_inputs} recordings cannot share one picture. Give --plot a folder instead."
            )
    if importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException(
            '--plot needs matplotlib. In your clone of PyCASP, run: pip install ".[plot]"'
        )


def mirrored(file: Input, folder: Path, ending: str) -> Path:
    return folder / file.relative.parent / f"{file.relative.stem}.{ending}"


def prepare(outputs: Iterable[tuple[Path, Path]], inputs: Iterable[Path]) -> None:
    """Make the folders for (source, destination) pairs, unless a destination is taken."""
    protected = {_identity(path): path for path in inputs}
    sources: dict[str, Path] = {}
    folders = set()
    for source, destination in outputs:
        identity = _identity(destination)
        if identity in protected:
            raise click.UsageError(
                f"The result for {source} would overwrite the input {protected[identity]}. "
                "Write it somewhere else."
            )
        if identity in sources:
            raise click.UsageError(
                f"{sources[identity]} and {source} would both be written to {destination}. "
                "Rename one, or give the folder that holds both, whose subfolders are mirrored."
            )
        nearest = next(folder for folder in destination.parents if folder.exists())
        if not nearest.is_dir():
            raise click.UsageError(f"Results need a folder, but {nearest} is a file.")
        sources[identity] = source
        folders.add(destination.parent)
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)


def are_current(results: Iterable[Path | None], sources: Iterable[Path | None]) -> bool:
    """Whether the results are there, and no older than any source that is on a disk."""
    changed = max((path.stat().st_mtime for path in sources if path and path.exists()), default=0)
    return all(path.is_file() and path.stat().st_mtime >= changed for path in results if path)


def json_array(rows: Sequence[dict[str, Any]]) -> str:
    """An array with a row on each line."""
    lines = ",\n".join(f"  {json.dumps(row, ensure_ascii=False)}" for row in rows)
    return f"[\n{lines}\n]\n" if rows else "[]\n"


def emit(text: str, destination: Path | None) -> None:
    """Write UTF-8, whatever the terminal's encoding, to a file or else to standard output."""
    from tqdm import tqdm

    from pycasp_apps.common.files import replacing

    # A file name's bytes that are not UTF-8 become \udcXX, which in JSON reads back as they were.
    data = text.encode(errors="backslashreplace")
    if destination is None:
        with tqdm.external_write_mode(sys.stdout):
            click.echo(data, nl=False)
    else:
        with replacing(destination) as file:
            file.write(data)


def _identity(path: Path) -> str:
    """The same for two names of one file, even if it does not exist yet."""
    real = os.path.realpath(path)
    if sys.platform in ("darwin", "win32"):  # Their disks usually ignore case.
        real = unicodedata.normalize("NFC", real).casefold()
    return real
