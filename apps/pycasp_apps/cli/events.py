"""pycasp events"""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp_apps.cli.batch import (
    Input,
    check_plot,
    files_from_option,
    find_inputs,
    finish,
    mirrored,
    picture,
    runner_options,
    start_batch,
    start_quick_batch,
)
from pycasp_apps.cli.common import (
    Command,
    configuration_options,
    emit,
    force_option,
    json_option,
    tabbed,
    tell,
)
from pycasp_apps.common.text import json_array

if TYPE_CHECKING:
    from pycasp_apps.events import Event
    from pycasp_apps.events.classifier import Model


_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(1, 1 << 31)}


Row = dict[str, Any]


@click.group(params=configuration_options())
def events() -> None:
    """Find videos, and moments in them, by their sound.

    \b
    With no labels: index videos, and search for those that sound like an example.
    With labels: train a model on clips, and detect their events in other files.
    """


@events.command(cls=Command)
@click.argument("index", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1)
@files_from_option
@runner_options
def index(index: Path, paths: tuple[str, ...], files_from: str | None, **where: Any) -> None:
    """Add video or audio files, or folders of them, to an index.

    INDEX is made if need be. Files that are in it and have not changed are skipped, so after an
    interruption, run the same command again.
    """
    from pycasp_apps.events.index import Store

    inputs = find_inputs(paths, files_from, in_hdfs_too=True)
    sources = [file.source for file in inputs]
    store, batch = Store(index, create=True), start_quick_batch(len(sources), **where)
    n_added = store.add({file.named for file in inputs}, sources, batch)
    n_failed = len(batch.failures)
    tell(
        f"{n_added} indexed, {len(sources) - n_added - n_failed} unchanged, {n_failed} failed. "
        f"{index} holds {len(store.paths())}."
    )
    finish(batch)


@events.command(cls=Command)
@click.argument("index", type=Path)
@click.option("--like", metavar="FILE", type=Path, required=True, help="A clip or a video.")
@click.option("--top", **_COUNT, default=10, help="How many videos to give. The default is 10.")
@click.option(
    "--method",
    type=click.Choice(["texture", "thesis"]),
    default="texture",
    help="texture (default), or the TF-IDF weighted sounds of Gonina's thesis.",
)
@json_option
def search(index: Path, like: Path, top: int, method: str, as_json: bool) -> None:
    """Print the videos that sound most like a file.

    Each line has the path, the score and the seconds that match, with tabs between.
    """
    from pycasp_apps.events import Index

    batch = start_batch(1, runner="inline", workers=1)
    for _, matches in batch.map(Index(index).search, [like], top=top, method=method):
        rows = (
            (path, f"{score:.3f}", " ".join(f"{a:.1f}-{b:.1f}" for a, b in times))
            for path, score, times in matches
        )
        emit(json_array([match._asdict() for match in matches]) if as_json else tabbed(rows))
    finish(batch)


@events.command("list", cls=Command)
@click.argument("index", type=Path)
def list_videos(index: Path) -> None:
    """Print the paths in an index."""
    from pycasp_apps.events import Index

    emit(tabbed([path] for path in Index(index).paths()))


@events.command(cls=Command)
@click.argument("index", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def remove(index: Path, paths: tuple[str, ...]) -> None:
    """Take videos, or folders of them, out of an index."""
    from pycasp_apps.events.index import Store

    tell(f"Removed {Store(index).remove(paths)} from {index}. No file was deleted.")


@events.command(cls=Command)
@click.argument("index", type=Path)
@click.option("--words", **_COUNT, help="Its size. By default it grows with the index.")
def relearn(index: Path, words: int | None) -> None:
    """Learn an index's vocabulary again, without decoding."""
    from pycasp_apps.events.index import Store

    tell(f"Learned {Store(index).relearn(words)} words for the sounds in {index}.")


@events.command(cls=Command)
@click.argument("destination", metavar="MODEL", type=Path)
@click.argument("labels", metavar="LABELS.csv", type=Path)
@runner_options
def train(destination: Path, labels: Path, **where: Any) -> None:
    """Train a model on labelled clips, and print its accuracy.

    LABELS.csv has the columns path and label, and may have fold. Paths are relative to it. Put
    clips of one recording in one fold, or the cross-validation will flatter the model.
    """
    from pycasp_apps.events import detector, training
    from pycasp_apps.events.detector import read_labels

    detector.check_destination(destination)
    absent: dict[Path, Exception] = {}
    clips = read_labels(labels, absent.__setitem__)
    batch = start_quick_batch(len(clips), **where)
    for path, error in absent.items():
        batch.fail(path, error)
    trained = training.train(clips, batch)
    detector.save(trained, destination)
    emit(_report(trained))
    finish(batch)


def _report(model: "Model") -> str:
    from pycasp_apps.common.text import printable

    counts, labels = model.confusion, list(map(printable, model.labels))
    name_width, cell_width = max(map(len, labels)), len(str(max(counts.max(), len(counts))))

    def line(name: str, cells: Sequence[object]) -> str:
        return f"{name:<{name_width + 4}}{''.join(f'{cell:>{cell_width + 2}}' for cell in cells)}"

    rows = [
        f"{line(f'{k + 1:>3} {label}', counts[k].tolist())}  {counts[k, k] / counts[k].sum():4.0%}"
        for k, label in enumerate(labels)
    ]
    lines = [
        f"Cross-validated accuracy: {model.accuracy:.1%} "
        f"({counts.trace()} of {counts.sum()} clips, in {model.n_folds} folds)",
        "",
        "Confusion matrix: a row for each true label, and a column for each label found.",
        line("", range(1, len(counts) + 1)),
        *rows,
    ]
    return "".join(f"{each}\n" for each in lines)


@events.command(cls=Command)
@click.argument("model_file", metavar="MODEL", type=Path)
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
@force_option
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
    from pycasp_apps.events import detector

    if as_json and format not in (None, "json"):
        raise click.UsageError(f"--json and --format {format} ask for different things. Drop one.")
    format = format or ("json" if as_json else "txt")
    timeline = timeline or format == "vtt" or plot is not None
    inputs = find_inputs(files, files_from, in_hdfs_too=True)
    if format == "vtt" and output is None and len(inputs) > 1:
        raise click.UsageError("Several WebVTT files cannot share standard output. Add -o DIR.")
    if plot is not None:
        check_plot(plot, len(inputs))
    trained = detector.load(model_file)
    if miss_rate is None:
        miss_rate = detector.TIMELINE_MISS_RATE if timeline else detector.MISS_RATE
    threshold = trained.calibration.threshold(miss_rate)

    places = [(output and mirrored(file, output, format), picture(file, plot)) for file in inputs]
    written = [(f.path, p) for f, own in zip(inputs, places, strict=True) for p in own if p]
    read = [model_file, *(file.path for file in inputs), *map(Path, filter(None, [files_from]))]
    check_places(written, read)
    (results := Results(force=force)).claim([path for _, path in written])

    batch, printed = start_quick_batch(len(inputs), **where), list[Row]()
    for k, (found, levels) in batch.map(
        _listen,
        [file.source for file in inputs],
        in_order=output is None,
        model=trained,
        threshold=threshold,
        with_times=timeline,
        with_levels=plot is not None,
    ):
        file, (destination, png_path) = inputs[k], places[k]
        rows = [_row(file, event, timeline) for event in found]
        with batch.attempt(file.source):
            if destination is None:
                printed += rows
            else:
                results.write(destination, _text(rows, format))
            if png_path is not None:
                from pycasp_apps.events.plot import save_timeline

                with results.writing(png_path) as png:
                    save_timeline(found, levels, png, title=file.path.name)
    if output is None and (len(batch.failures) < len(inputs) or format == "json"):
        emit(_text(printed, format))
    finish(batch)


def _listen(
    path: Path | str, *, model: "Model", threshold: float, with_times: bool, with_levels: bool
) -> "tuple[list[Event], Any]":
    """The work on one file, which another process can run."""
    from pycasp_apps.events.features import levels, powers
    from pycasp_apps.events.timeline import timeline, whole

    power = powers(path, None)
    found = timeline(model, power, threshold) if with_times else [whole(model, power, threshold)]
    return found, levels(power) if with_levels else None


def _row(file: Input, event: "Event", with_times: bool) -> Row:
    row = {"path": str(file.source), "label": event.label, "score": event.score}
    return row | ({"start": event.start, "end": event.end} if with_times else {})


def _text(rows: Sequence[Row], format: str) -> str:
    from pycasp_apps.common.text import printable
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
