"""pycasp events detect"""

import html
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp.io import json_array
from pycasp_apps.cli.batch import (
    Input,
    check_plot,
    files_from_option,
    find_inputs,
    finish,
    mirrored,
    only_a_folder,
    picture,
    runner_options,
    start_quick_batch,
)
from pycasp_apps.cli.common import (
    Command,
    emit,
    force_option,
    json_option,
    tabbed,
)

if TYPE_CHECKING:
    from pycasp_apps.common.batch import Batch
    from pycasp_apps.events import Event
    from pycasp_apps.events.classifier import Model
    from pycasp_apps.events.features import Description


Row = dict[str, Any]


@click.command(cls=Command)
@click.argument("model_path", metavar="MODEL", type=Path)
@click.argument("files", metavar="FILE...", nargs=-1)
@files_from_option
@click.option("--timeline", is_flag=True, help="Give each event, with its start and its end.")
@json_option
@click.option(
    "--format",
    type=click.Choice(["txt", "json", "vtt"]),
    help="txt (default), json, or vtt, which is the timeline as WebVTT captions.",
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=only_a_folder,
    help="Write DIR/<name>.<format> for each file.",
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
    help="Draw the line where this share of right labels is given up, and not at a score.",
)
@runner_options
@force_option
def detect(
    model_path: Path,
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
    """Name what is heard in files, in folders of them, or in the videos of an index.

    There is a line for each label that occurs in a file: the path, the label and the score, with
    tabs between. A file with none has the label none. With --timeline there is a line for each
    event, with its start and its end.
    """
    from pycasp_apps.cli.results import Results, check_places
    from pycasp_apps.events import detector
    from pycasp_apps.events.index import FORMAT

    if as_json and format not in (None, "json"):
        raise click.UsageError(f"--json and --format {format} ask for different things. Drop one.")
    format = format or ("json" if as_json else "txt")
    timeline = timeline or format == "vtt" or plot is not None
    given = find_inputs(files, files_from, in_hdfs_too=True)
    index = given[0].path if len(given) == 1 and FORMAT.is_of(given[0].path) else None
    inputs = given if index is None else _videos_in(index)
    if format == "vtt" and output is None and len(inputs) > 1:
        raise click.UsageError("Several WebVTT files cannot share standard output. Add -o DIR.")
    if plot is not None:
        check_plot(plot, len(inputs))
    trained = detector.load(model_path)
    threshold = trained.calibration.threshold(miss_rate)

    places = [(output and mirrored(file, output, format), picture(file, plot)) for file in inputs]
    written = [(f.path, p) for f, own in zip(inputs, places, strict=True) for p in own if p]
    read = [
        model_path,
        *(file.path for file in [*given, *inputs]),
        *map(Path, filter(None, [files_from])),
    ]
    check_places(written, read)
    about = {path: source for source, path in written}
    (results := Results(force=force)).claim([*about], about)

    batch, printed = start_quick_batch(len(inputs), **where), list[Row]()
    how: dict[str, Any] = {"model": trained, "threshold": threshold, "with_times": timeline}
    if index is None:
        sources = [file.source for file in inputs]
        answers = batch.map(_listen, sources, in_order=output is None, **how)
    else:
        answers = _recalled(index, inputs, batch, **how)
    for k, (found, levels) in answers:
        file, (destination, png_path) = inputs[k], places[k]
        rows = [_row(file, event, timeline) for event in found]
        with batch.attempt(file.source):
            if destination is None:
                printed += rows
            else:
                results.write(destination, _text(rows, format))
            if png_path is not None and len(levels):
                from pycasp_apps.events.plot import save_timeline

                with results.writing(png_path) as png:
                    save_timeline(found, levels.astype(float), png, title=file.path.name)
    if output is None and (len(batch.failures) < len(inputs) or format == "json"):
        emit(_text(printed, format))
    finish(batch)


def _videos_in(index: Path) -> list[Input]:
    from pycasp.io import is_hdfs
    from pycasp_apps.events.index import Store

    if not (paths := Store(index).paths()):
        raise ValueError(f"{index} holds no videos. Add some with `pycasp events index`.")
    top = os.path.commonpath([Path("/", path).parent for path in paths])
    return [
        Input(Path(path), Path("/", path).relative_to(top), path if is_hdfs(path) else None)
        for path in paths
    ]


def _listen(path: Path | str, *, model: "Model", **how: Any) -> "tuple[list[Event], Any]":
    """The work on one file, which another process can run."""
    from pycasp_apps.events.detector import hear

    return _judged(hear(path, None, model.features), model, **how)


def _recalled(
    index: Path, videos: Sequence[Input], batch: "Batch", *, model: "Model", **how: Any
) -> "Iterator[tuple[int, tuple[list[Event], Any]]]":
    from pycasp_apps.events.index import Store

    places = {str(video.source): k for k, video in enumerate(videos)}
    for path, heard in Store(index).descriptions(model.features, batch.fail):
        if path in places:
            yield places[path], _judged(heard, model, **how)


def _judged(
    heard: "Description", model: "Model", threshold: float, with_times: bool
) -> "tuple[list[Event], Any]":
    """With the levels, for a picture."""
    from pycasp_apps.events.classifier import timeline, whole

    return (timeline if with_times else whole)(model, heard, threshold), heard.levels


def _row(file: Input, event: "Event", with_times: bool) -> Row:
    row = {"path": str(file.source), "label": event.label, "score": event.score}
    return row | ({"start": event.start, "end": event.end} if with_times else {})


def _text(rows: Sequence[Row], format: str) -> str:
    from pycasp.io import printable
    from pycasp_apps.transcripts.cues import timestamp

    if format == "json":
        return json_array(rows)
    if format == "vtt":  # Captions put sounds in brackets.
        return "WEBVTT\n" + "".join(
            f"\n{timestamp(row['start'], '.')} --> {timestamp(row['end'], '.')}\n"
            f"[{html.escape(printable(row['label']), quote=False)}]\n"
            for row in rows
        )
    cells = ([f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    return tabbed(cells)
