"""What the subcommands of `pycasp events` share."""

from typing import TYPE_CHECKING

import click

from pycasp_apps.cli.batch import Batch, map_options

if TYPE_CHECKING:
    from pycasp_apps.events.batch import Running

FILES_WORTH_WORKERS = 16  # They take about a second to start.

json_option = click.option("--json", "as_json", is_flag=True, help="Print one array of objects.")


def running(
    batch: Batch, n_files: int, *, runner: str | None, workers: int | None, timeout: float | None
) -> "Running":
    from pycasp_apps.events.batch import Running

    options = map_options(n_files, workers, timeout)
    if runner in (None, "inline") and n_files >= FILES_WORTH_WORKERS:
        options.setdefault("workers", "auto")
    return Running(batch, runner, options)
