"""pycasp events"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp_apps.cli.batch import (
    files_from_option,
    find_inputs,
    finish,
    runner_options,
    start_batch,
    start_quick_batch,
)
from pycasp_apps.cli.common import Command, configuration_options, tell
from pycasp_apps.cli.events_detect import detect
from pycasp_apps.cli.outputs import emit, json_array, json_option, tabbed

if TYPE_CHECKING:
    from pycasp_apps.events.model import Model

_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(1, 1 << 31)}


@click.group(commands=[detect], params=configuration_options())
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
    from pycasp_apps.events.store import Store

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
    from pycasp_apps.events.store import Store

    tell(f"Removed {Store(index).remove(paths)} from {index}. No file was deleted.")


@events.command(cls=Command)
@click.argument("index", type=Path)
@click.option("--words", **_COUNT, help="Its size. By default it grows with the index.")
def relearn(index: Path, words: int | None) -> None:
    """Learn an index's vocabulary again, without decoding."""
    from pycasp_apps.events.store import Store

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
    from pycasp_apps.events import model, training
    from pycasp_apps.events.labels import read_labels

    model.check_destination(destination)
    absent: dict[Path, Exception] = {}
    clips = read_labels(labels, absent.__setitem__)
    batch = start_quick_batch(len(clips), **where)
    for path, error in absent.items():
        batch.fail(path, error)
    trained = training.train(clips, batch)
    model.save(trained, destination)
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
