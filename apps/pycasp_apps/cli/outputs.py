"""Where a command's results go, and how they are printed."""

import importlib.util
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from pycasp_apps.cli.batch import Input

json_option = click.option("--json", "as_json", is_flag=True, help="Print one array of objects.")
force_option = click.option(
    "--force", is_flag=True, help="Replace files that PyCASP did not write, or that were changed."
)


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
    require_matplotlib()


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException(
            '--plot needs matplotlib. In your clone of PyCASP, run: pip install ".[plot]"'
        )


def mirrored(file: Input, folder: Path, ending: str) -> Path:
    return folder / file.relative.parent / f"{file.relative.stem}.{ending}"


def picture(file: Input, plot: Path | None) -> Path | None:
    return plot if plot is None or names_a_file(plot) else mirrored(file, plot, "png")


def json_array(rows: Sequence[dict[str, Any]]) -> str:
    """An array with a row on each line."""
    from pycasp_apps.common.text import printable

    lines = ",\n".join(f"  {printable(json.dumps(row, ensure_ascii=False))}" for row in rows)
    return f"[\n{lines}\n]\n" if rows else "[]\n"


def tabbed(rows: Iterable[Iterable[object]]) -> str:
    """A line for each row. No name can break one, or reach the terminal as an escape code."""
    from pycasp_apps.common.text import printable

    return "".join("\t".join(printable(str(cell)) for cell in row) + "\n" for row in rows)


def encoded(text: str) -> bytes:
    """A file name's bytes that are not UTF-8 become \\udcXX, which JSON reads back as they were."""
    return text.encode(errors="backslashreplace")


def emit(text: str) -> None:
    """Write UTF-8 to standard output, whatever the terminal's encoding."""
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stdout):
        click.echo(encoded(text), nl=False)
