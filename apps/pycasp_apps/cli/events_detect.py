"""pycasp events detect"""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp_apps.cli import outputs
from pycasp_apps.cli.batch import (
    Input,
    files_from_option,
    find_inputs,
    finish,
    runner_options,
    start_quick_batch,
)
from pycasp_apps.cli.common import Command

if TYPE_CHECKING:
    from pycasp_apps.events import Event
    from pycasp_apps.events.model import Model

Row = dict[str, Any]


@click.command(cls=Command)
@click.argument("model_file", metavar="MODEL", type=Path)
@click.argument("files", metavar="FILE...", nargs=-1)
@files_from_option
@click.option("--timeline", is_flag=True, help="Give each event, with its start and its end.")
@outputs.json_option
@click.option(
    "--format",
    type=click.Choice(["txt", "json", "vtt"]),
    help="txt (default), json, or vtt, which is the timeline as WebVTT captions.",
)
@click.option(
    "-o", "--output", metavar="DIR", type=Path, help="Write DIR/<name>.<format> for each file."
)
@click.option(
    "--plot",
    metavar="FILE.png|DIR",
    type=Path,
    help="Also draw the timeline, or DIR/<name>.png for each file.",
)
@click.option(
    "--miss-rate",
    metavar="RATE",
    type=click.FloatRange(0, 1, max_open=True),
    help="The share of right labels to give up, so that strange sound is none. The default is "
    "0.02, or 0.05 in a timeline.",
)
@runner_options
@outputs.force_option
def detect(
    model_file: Path,
    files: tuple[str, ...],
    files_from: str | None,
    timeline: bool,
    as_json: bool,
    format: str | None,
    output: Path | None,
    plot: Path | None,
    miss_rate: float | None,
    force: bool,
    **where: Any,
) -> None:
    """Name what is heard in files, or in folders of them.

    Each line has the path, the label and the score, and with --timeline the start and the end, with
    tabs between. Sound unlike any that was trained on is none, and is left out of a timeline.
    """
    from pycasp_apps.cli.results import Results, check_places
    from pycasp_apps.events import model

    if as_json and format not in (None, "json"):
        raise click.UsageError(f"--json and --format {format} ask for different things. Drop one.")
    format = format or ("json" if as_json else "txt")
    timeline = timeline or format == "vtt" or plot is not None
    inputs = find_inputs(files, files_from, in_hdfs_too=True)
    if format == "vtt" and output is None and len(inputs) > 1:
        raise click.UsageError("Several WebVTT files cannot share standard output. Add -o DIR.")
    if plot is not None:
        outputs.check_plot(plot, len(inputs))
    trained = model.load(model_file)
    if miss_rate is None:
        miss_rate = model.TIMELINE_MISS_RATE if timeline else model.MISS_RATE
    least = trained.calibration.least_typicality(miss_rate)

    places = [
        (output and outputs.mirrored(file, output, format), outputs.picture(file, plot))
        for file in inputs
    ]
    written = [(f.path, p) for f, own in zip(inputs, places, strict=True) for p in own if p]
    read = [model_file, *(file.path for file in inputs), *map(Path, filter(None, [files_from]))]
    check_places(written, read)
    (results := Results(force=force)).claim([path for _, path in written])

    batch, printed = start_quick_batch(len(inputs), **where), list[Row]()
    for k, (events, levels) in batch.map(
        _listen,
        [file.source for file in inputs],
        in_order=output is None,
        model=trained,
        least=least,
        with_times=timeline,
        with_levels=plot is not None,
    ):
        file, (destination, picture) = inputs[k], places[k]
        rows = [_row(file, event, timeline) for event in events]
        with batch.attempt(file.source):
            if destination is None:
                printed += rows
            else:
                results.write(destination, _text(rows, format))
            if picture is not None:
                from pycasp_apps.events.plot import save_timeline

                with results.writing(picture) as png:
                    save_timeline(events, levels, png, title=file.path.name)
    if output is None and (len(batch.failures) < len(inputs) or format == "json"):
        outputs.emit(_text(printed, format))
    finish(batch)


def _listen(
    path: Path | str, *, model: "Model", least: float, with_times: bool, with_levels: bool
) -> "tuple[list[Event], Any]":
    """The work on one file, which another process can run."""
    from pycasp_apps.events.spectra import levels, powers
    from pycasp_apps.events.timeline import timeline, whole

    power = powers(path, None)
    events = timeline(model, power, least) if with_times else [whole(model, power, least)]
    return events, levels(power) if with_levels else None


def _row(file: Input, event: "Event", with_times: bool) -> Row:
    row = {"path": str(file.source), "label": event.label, "score": event.score}
    return row | ({"start": event.start, "end": event.end} if with_times else {})


def _text(rows: Sequence[Row], format: str) -> str:
    from pycasp_apps.common.text import printable
    from pycasp_apps.transcripts.cues import timestamp

    if format == "json":
        return outputs.json_array(rows)
    if format == "vtt":  # Captions put sounds in brackets.
        return "WEBVTT\n" + "".join(
            f"\n{timestamp(row['start'], '.')} --> {timestamp(row['end'], '.')}\n"
            f"[{html.escape(printable(row['label']), quote=False)}]\n"
            for row in rows
        )
    cells = ([f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    return outputs.tabbed(cells)
