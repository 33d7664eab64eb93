"""pycasp events"""

import html
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp.io import format_json, is_hdfs, printable
from pycasp_apps.cli.batch import (
    check_plot,
    files_from_option,
    find_inputs,
    finish,
    only_a_folder,
    picture,
    runner_options,
    start_batch,
    start_quick_batch,
)
from pycasp_apps.cli.common import Group, emit, force_option, json_option, tabbed, tell
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.files import Input
from pycasp_apps.common.results import Results, check_places

if TYPE_CHECKING:
    from pycasp_apps.events import Event, Match
    from pycasp_apps.events.classifier import Model
    from pycasp_apps.events.features import Description


_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(1, 1 << 31)}
_features_option = click.option(
    "--features",
    metavar="MODEL.onnx",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Describe the sound with an embedding network of your own, instead of PyCASP's "
    "sound textures.",
)


@click.group(cls=Group)
def events() -> None:
    """Find videos, and moments in them, by their sound.

    To search by example, add your videos to an index with `index`, and then use `search`. To name
    the sounds in a file, `train` a model on labelled clips, and then use `detect`.
    """


@events.command()
@click.argument("index", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1)
@files_from_option
@_features_option
@runner_options
def index(
    index: Path, paths: tuple[str, ...], files_from: str | None, features: Path | None, **where: Any
) -> None:
    """Add video or audio files, or folders of them, to an index.

    INDEX is one file, which is made if it does not exist. Files that are indexed already and have
    not changed are skipped, so after an interruption you can run the same command again.
    """
    from pycasp_apps.events.features import Features
    from pycasp_apps.events.index import Store

    inputs = find_inputs(paths, files_from, in_hdfs_too=True)
    sources = [file.source for file in inputs]
    store = Store(index, create=True, features=None if features is None else Features.of(features))
    batch = start_quick_batch(len(sources), **where)
    n_indexed, n_silent, n_unchanged = store.add({file.named for file in inputs}, sources, batch)
    tell(
        f"{n_indexed} indexed, {f'{n_silent} silent, ' * bool(n_silent)}{n_unchanged} unchanged, "
        f"{len(batch.failures)} failed. {index} holds {len(store.paths())}."
    )
    finish(batch)


@events.command()
@click.argument("index", type=Path)
@click.option(
    "--like",
    metavar="FILE",
    type=Path,
    required=True,
    multiple=True,
    help="An example of the sound, in an audio or video file. You can repeat this option.",
)
@click.option("--top", **_COUNT, default=10, help="Print this many videos. The default is 10.")
@click.option(
    "--good-only", is_flag=True, help="Leave out the videos that match no better than chance."
)
@click.option(
    "--method",
    type=click.Choice(["texture", "thesis"]),
    default="texture",
    help="texture (default) compares sound textures. thesis compares TF-IDF weighted audio "
    "words, as in Gonina (2013).",
)
@click.option(
    "--export",
    metavar="DIR",
    type=Path,
    help="Save the matching moments of the good matches as clips in DIR.",
)
@json_option
@force_option
def search(
    index: Path,
    like: tuple[Path, ...],
    top: int,
    good_only: bool,
    method: str,
    export: Path | None,
    as_json: bool,
    force: bool,
) -> None:
    """Print the videos that sound most like an example.

    Each line has four fields, separated by tabs: the path, the score, the seconds that match, and
    the word good or poor.
    """
    from pycasp_apps.events.index import Store, closest, example

    store, batch = Store(index), start_batch(1, runner="inline", workers=1)
    queries = [own for _, own in batch.map(example, like, rate=None, features=store.features())]
    finish(batch)
    matches = [
        each for each in closest(store, queries, top, method) if each.is_good or not good_only
    ]
    if not (good := [match for match in matches if match.is_good]):
        tell("No video matches better than chance.")
    if as_json:
        emit(format_json([match._asdict() | {"is_good": match.is_good} for match in matches]))
    else:
        emit(tabbed(map(_cells, matches)))
    if export is not None and good:
        _export(good, export, [index, *like], force, batch)
    finish(batch)


def _cells(match: "Match") -> list[str]:
    times = " ".join(f"{start:.1f}-{end:.1f}" for start, end in match.times)
    return [match.path, f"{match.score:.3f}", times, "good" if match.is_good else "poor"]


def _export(
    matches: "Sequence[Match]", folder: Path, read: Sequence[Path], force: bool, batch: Batch
) -> None:
    """Each name begins with its video's rank, so videos of one name do not clash."""
    from pycasp_apps.events import moments

    clips: dict[Path, tuple[Path, float, float]] = {}
    for rank, (place, _, times) in enumerate(matches, 1):
        with batch.attempt(video := Path(place)):
            for span in times:
                clips[folder / f"{rank:02}_{moments.name_of(video, *span)}"] = video, *span
    videos = [Path(match.path) for match in matches]
    check_places([(video, path) for path, (video, *_) in clips.items()], [*read, *videos])
    (results := Results(force=force)).claim(list(clips))
    for path, (video, start, end) in clips.items():
        with batch.attempt(video), results.writing(path) as file:
            moments.save(video, start, end, file, path)
    tell(f"Wrote {(n := sum(path.exists() for path in clips))} clip{'s' * (n != 1)} in {folder}.")


@events.command("list", runs_kernels=False)
@click.argument("index", type=Path)
def list_videos(index: Path) -> None:
    """Print the paths of the videos in an index."""
    from pycasp_apps.events import Index

    emit(tabbed([path] for path in Index(index).paths()))


@events.command(runs_kernels=False)
@click.argument("index", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def remove(index: Path, paths: tuple[str, ...]) -> None:
    """Take videos, or folders of them, out of an index.

    No file is deleted.
    """
    from pycasp_apps.events.index import Store

    tell(f"Removed {Store(index).remove(paths)} from {index}. No file was deleted.")


@events.command()
@click.argument("index", type=Path)
@click.option(
    "--words", **_COUNT, help="The number of audio words. By default it grows with the index."
)
def relearn(index: Path, words: int | None) -> None:
    """Learn an index's audio words again.

    The audio words are what `search --method thesis` compares. No video is decoded again.
    """
    from pycasp_apps.events.index import Store

    tell(f"Learned {Store(index).relearn(words)} words for the sounds in {index}.")


@events.command()
@click.argument("destination", metavar="MODEL", type=Path)
@click.argument("labels", metavar="LABELS...", nargs=-1, required=True, type=Path)
@_features_option
@runner_options
def train(destination: Path, labels: tuple[Path, ...], features: Path | None, **where: Any) -> None:
    """Train a model on labelled clips, and print its accuracy.

    \b
    LABELS can be:
    - a folder with a subfolder of clips for each label;
    - a table with the columns path and label, and optionally start, end and fold;
    - a file of turns beside its recording, such as Audacity's labels;
    - a folder of such recordings and files of turns.

    If a recording in a subfolder has a file of turns, the turns give its labels.

    Put all the clips from one recording in the same fold, or the cross-validated accuracy will be
    too high.
    """
    from pycasp_apps.events import detector, training
    from pycasp_apps.events.features import Features
    from pycasp_apps.events.labels import read_labels

    detector.check_destination(destination)
    absent: dict[Path, Exception] = {}
    clips = read_labels(labels, absent.__setitem__)
    batch = start_quick_batch(len(clips), **where)
    for path, error in absent.items():
        batch.fail(path, error)
    trained = training.train(clips, Features.of(features), batch)
    detector.save(trained, destination)
    emit(_report(trained))
    finish(batch)


def _report(model: "Model") -> str:

    counts, labels = model.confusion, list(map(printable, model.labels))
    name_width, cell_width = max(map(len, labels)), len(str(max(counts.max(), len(counts))))

    def line(name: str, cells: Sequence[object]) -> str:
        return f"{name:<{name_width + 4}}{''.join(f'{cell:>{cell_width + 2}}' for cell in cells)}"

    rows = [
        f"{line(f'{k + 1:>3} {label}', counts[k].tolist())}  {counts[k, k] / counts[k].sum():4.0%}"
        for k, label in enumerate(labels)
        if counts[k].any()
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


# Detecting events with a trained model.

Row = dict[str, Any]


@events.command()
@click.argument("model_path", metavar="MODEL", type=Path)
@click.argument("files", metavar="FILE...", nargs=-1)
@files_from_option
@click.option("--timeline", is_flag=True, help="Print each event with its start and end.")
@json_option
@click.option(
    "--format",
    type=click.Choice(["txt", "json", "vtt"]),
    help="The output format: txt (default), json, or vtt for the timeline as WebVTT captions.",
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=only_a_folder,
    help="Write the result to DIR/<name>.<format> for each file, instead of printing it.",
)
@click.option(
    "--plot",
    metavar="FILE.png|DIR",
    type=Path,
    help="Also draw the timeline, in FILE.png or in DIR/<name>.png for each file.",
)
@click.option(
    "--miss-rate",
    metavar="RATE",
    type=click.FloatRange(0, 1, max_open=True),
    help="Set the threshold so that this fraction of true events is missed.",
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
    """Name the sounds in files, with a trained model.

    Each FILE is an audio or video file, a folder of them, or an index of videos. There is a line
    for each label that occurs in a file, with the path, the label and the score separated by tabs.
    A file in which nothing is found gets the label none.
    """
    from pycasp_apps.events import detector
    from pycasp_apps.events.index import FORMAT

    if os.access(model_path, os.R_OK) and not detector.FORMAT.is_of(model_path):
        raise click.UsageError(
            f"The model is missing: {model_path} is not an event model. Name a model before the "
            "files. `pycasp events train MODEL LABELS...` makes one."
        )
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

    places = [(output and file.mirrored(output, format), picture(file, plot)) for file in inputs]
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
        answers = batch.map(_detect_in_file, sources, in_order=output is None, **how)
    else:
        answers = _detect_in_index(index, inputs, batch, **how)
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
    from pycasp_apps.events.index import Store

    if not (paths := Store(index).paths()):
        raise ValueError(f"{index} holds no videos. Add some with `pycasp events index`.")
    top = os.path.commonpath([Path("/", path).parent for path in paths])
    return [
        Input(Path(path), Path("/", path).relative_to(top), path if is_hdfs(path) else None)
        for path in paths
    ]


def _detect_in_file(path: Path | str, *, model: "Model", **how: Any) -> "tuple[list[Event], Any]":
    """The work on one file, which another process can run."""
    from pycasp_apps.events.detector import describe

    return _events_and_levels(describe(path, None, model.features), model, **how)


def _detect_in_index(
    index: Path, videos: Sequence[Input], batch: Batch, *, model: "Model", **how: Any
) -> "Iterator[tuple[int, tuple[list[Event], Any]]]":
    from pycasp_apps.events.index import Store

    places = {str(video.source): k for k, video in enumerate(videos)}
    for path, description in Store(index).descriptions(model.features, batch.fail):
        if path in places:
            yield places[path], _events_and_levels(description, model, **how)


def _events_and_levels(
    description: "Description", model: "Model", threshold: float, with_times: bool
) -> "tuple[list[Event], Any]":
    """The levels are for a plot."""
    from pycasp_apps.events.classifier import clip_events, timeline

    return (timeline if with_times else clip_events)(
        model, description, threshold
    ), description.levels


def _row(file: Input, event: "Event", with_times: bool) -> Row:
    row = {"path": str(file.source), "label": event.label, "score": event.score}
    return row | ({"start": event.start, "end": event.end} if with_times else {})


def _text(rows: Sequence[Row], format: str) -> str:
    from pycasp_apps.transcripts.cues import timestamp

    if format == "json":
        return format_json(rows)
    if format == "vtt":  # Captions put sounds in brackets.
        return "WEBVTT\n" + "".join(
            f"\n{timestamp(row['start'], '.')} --> {timestamp(row['end'], '.')}\n"
            f"[{html.escape(printable(row['label']), quote=False)}]\n"
            for row in rows
        )
    cells = ([f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    return tabbed(cells)
