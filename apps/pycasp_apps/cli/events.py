"""pycasp events"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp.io import json_array
from pycasp_apps.cli.batch import (
    files_from_option,
    find_inputs,
    finish,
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
from pycasp_apps.cli.events_detect import detect

if TYPE_CHECKING:
    from pycasp_apps.common.batch import Batch
    from pycasp_apps.events import Match
    from pycasp_apps.events.classifier import Model


_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(1, 1 << 31)}
_features_option = click.option(
    "--features",
    metavar="MODEL.onnx",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An embedding network of your own, to use in place of textures.",
)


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
@_features_option
@runner_options
def index(
    index: Path, paths: tuple[str, ...], files_from: str | None, features: Path | None, **where: Any
) -> None:
    """Add video or audio files, or folders of them, to an index.

    INDEX is made if need be. Files that are in it and have not changed are skipped, so after an
    interruption, run the same command again.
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


@events.command(cls=Command)
@click.argument("index", type=Path)
@click.option(
    "--like",
    metavar="FILE",
    type=Path,
    required=True,
    multiple=True,
    help="A clip or a video. It can be repeated.",
)
@click.option("--top", **_COUNT, default=10, help="How many videos to give. The default is 10.")
@click.option("--good-only", is_flag=True, help="Leave out those that are no closer than chance.")
@click.option(
    "--method",
    type=click.Choice(["texture", "thesis"]),
    default="texture",
    help="texture (default), or the TF-IDF weighted sounds of Gonina's thesis.",
)
@click.option("--export", metavar="DIR", type=Path, help="Save the good matches' moments as clips.")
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
    """Print the videos that sound most like some files.

    Each line has the path, the score, the seconds that match, and good or poor, with tabs between.
    """
    from pycasp_apps.events.index import Store, closest, soundtrack

    store, batch = Store(index), start_batch(1, runner="inline", workers=1)
    queries = [own for _, own in batch.map(soundtrack, like, rate=None, features=store.features())]
    finish(batch)
    matches = [
        each for each in closest(store, queries, top, method) if each.is_good or not good_only
    ]
    if not (good := [match for match in matches if match.is_good]):
        tell("No video is closer than chance would make it.")
    if as_json:
        emit(json_array([match._asdict() | {"is_good": match.is_good} for match in matches]))
    else:
        emit(tabbed(map(_cells, matches)))
    if export is not None and good:
        _export(good, export, [index, *like], force, batch)
    finish(batch)


def _cells(match: "Match") -> list[str]:
    times = " ".join(f"{start:.1f}-{end:.1f}" for start, end in match.times)
    return [match.path, f"{match.score:.3f}", times, "good" if match.is_good else "poor"]


def _export(
    matches: "Sequence[Match]", folder: Path, read: Sequence[Path], force: bool, batch: "Batch"
) -> None:
    """Each name begins with its video's rank, so videos of one name do not clash."""
    from pycasp_apps.cli.results import Results, check_places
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
@click.argument("labels", metavar="LABELS...", nargs=-1, required=True, type=Path)
@_features_option
@runner_options
def train(destination: Path, labels: tuple[Path, ...], features: Path | None, **where: Any) -> None:
    """Train a model on labelled clips, and print its accuracy.

    \b
    LABELS is any of:
    - a folder with a subfolder of clips for each label;
    - a table with the columns path and label, and perhaps start, end and fold;
    - turns beside their recording, such as Audacity's labels, or a folder of such.

    In a folder, a recording's turns win over its subfolder's name.

    Put clips of one recording in one fold, or the cross-validation will flatter the model.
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
    from pycasp.io import printable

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


events.add_command(detect)
