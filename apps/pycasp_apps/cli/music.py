"""pycasp music"""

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
)
from pycasp_apps.cli.common import (
    Command,
    aligned,
    configuration_options,
    emit,
    tell,
    warn,
)

if TYPE_CHECKING:
    from pycasp_apps.music import Changes, Recommendation, Song


_json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
_m3u_option = click.option("--m3u", "as_m3u", is_flag=True, help="Print a playlist.")


@click.group(params=configuration_options())
def music() -> None:
    """Recommend songs from a collection, by their sound.

    Make a LIBRARY file with index, and then ask it with recommend, or in a browser with serve.
    """


@music.command(cls=Command)
@click.argument("library", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, type=Path)
@files_from_option
@click.option("--prune", is_flag=True, help="Forget the songs whose files were deleted.")
@click.option(
    "--force", is_flag=True, help="With --prune, also those whose disk or folder is missing."
)
@click.option("--relearn", is_flag=True, help="Learn the model again. Nothing is decoded.")
@click.option(
    "--search",
    type=click.Choice(["auto", "exact", "faiss", "lsh"], case_sensitive=False),
    help="How to find neighbours from now on. auto is exact until the library is large.",
)
@runner_options
def index(
    library: Path,
    paths: tuple[Path, ...],
    files_from: str | None,
    runner: str | None,
    workers: int | None,
    timeout: float | None,
    **options: Any,
) -> None:
    """Add songs to a library, or make one.

    PATH is an audio file, a Million Song Dataset file, or a folder. Only new and changed songs are
    decoded, on all cores. A run that is stopped keeps what it has done.
    """
    from pycasp_apps.music import Library, indexing

    if options["force"] and not options["prune"]:
        raise click.UsageError("--force goes with --prune.")
    is_upkeep = options["prune"] or options["relearn"] or options["search"]
    if library.is_dir() or (is_upkeep and not paths and files_from is None):
        inputs = []
    else:
        inputs = find_inputs(paths, files_from)
    batch = start_batch(len(inputs) or 2, runner=runner, workers=workers or "auto", timeout=timeout)
    named, files = {file.named for file in inputs}, [file.path for file in inputs]
    changes = indexing.update(library, named, files, batch, **options)
    tell(_summary(library, len(Library(library)), changes))
    finish(batch)


@music.command(cls=Command)
@click.argument("library", type=Path)
@click.option(
    "--artist",
    metavar="NAME",
    multiple=True,
    help="Like this artist's songs. Part of a name will do.",
)
@click.option("--album", metavar="NAME", multiple=True, help="Like this album, by any --artist.")
@click.option("--title", metavar="TITLE", multiple=True, help="Like this song, by any --artist.")
@click.option(
    "--like",
    metavar="FILE",
    multiple=True,
    type=Path,
    help="Like this file, in the library or not.",
)
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(min=1),
    default=10,
    help="How many. The default is 10.",
)
@click.option(
    "--max-per-artist", metavar="N", type=click.IntRange(min=1), help="At most N by any one artist."
)
@click.option("--other-artists", is_flag=True, help="Leave out the query's own artists.")
@_json_option
@_m3u_option
def recommend(library: Path, as_json: bool, as_m3u: bool, **query: Any) -> None:
    """Print the songs that sound most like some others.

    Repeat --artist, --album, --title or --like to ask about several songs together. Names may be
    in any case, and without their accents and punctuation.
    """
    if not (query["artist"] or query["album"] or query["title"] or query["like"]):
        raise click.UsageError(
            "Say what to recommend from: give --artist, --album, --title or --like."
        )
    _check_one_form(as_json, as_m3u)
    from pycasp_apps.music import Library

    songs = Library(library).recommend(**query)
    if not songs:
        warn("There is nothing to recommend: the query leaves out every song in the library.")
    _print(songs, ("score", "artist", "title"), as_json, as_m3u)


@music.command("list", cls=Command)
@click.argument("library", type=Path)
@click.argument("words", metavar="[WORD]...", nargs=-1)
@click.option("--artist", metavar="NAME", default="", help="Only by artists with these words.")
@click.option("--album", metavar="NAME", default="", help="Only on albums with these words.")
@_json_option
@_m3u_option
def list_songs(
    library: Path, words: tuple[str, ...], as_json: bool, as_m3u: bool, **fields: str
) -> None:
    """Print a library's songs, or those whose artist, title or album have every WORD."""
    from pycasp_apps.music import Library

    _check_one_form(as_json, as_m3u)
    if not (songs := Library(library).songs(" ".join(words), **fields)):
        warn("No song matches.")
    _print(songs, ("artist", "album", "title"), as_json, as_m3u)


@music.command(cls=Command)
@click.argument("library", type=Path)
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="Where to listen."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    show_default=True,
    help="0 takes any that is free.",
)
def serve(library: Path, host: str, port: int) -> None:
    """Search, recommend and play in a browser."""
    from pycasp_apps.common import extras

    for module in ("starlette", "uvicorn"):
        extras.require(module, "Serving")
    from pycasp_apps.music import server

    def announce(address: str, is_local: bool) -> None:
        if not is_local:
            warn("There is no password: anyone who can reach this machine can play every song.")
        tell(f"Serving {library} at {address} until Ctrl-C.")

    server.serve(library, host, port, announce)


def _summary(library: Path, n_songs: int, changes: "Changes") -> str:
    counts = {
        "added": changes.added,
        "moved, copied or retagged": changes.recognised,
        "read again for this release": changes.upgraded,
        "unchanged": changes.unchanged,
        "pruned": changes.pruned,
        "failed": len(changes.failures),
    }
    done = "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return (
        f"{library} has {n_songs:,} song{'s' * (n_songs != 1)}{f': {done}' if done else ''}."
        + " Learned its model." * changes.relearned
    )


def _check_one_form(as_json: bool, as_m3u: bool) -> None:
    if as_json and as_m3u:
        raise click.UsageError("Give --json or --m3u, but not both.")


def _print(
    songs: "Sequence[Recommendation | Song]", columns: Sequence[str], as_json: bool, as_m3u: bool
) -> None:
    from pycasp_apps.music.library import Entry, m3u

    if as_m3u:
        click.echo(m3u(Entry(s.path, s.artist, s.title, s.seconds) for s in songs), nl=False)
    elif as_json:
        emit(json_array([{name: _value(s, name) for name in vars(s)} for s in songs]))
    elif songs:
        here, rows = Path.cwd(), [[*map(str.title, columns), "Path"]]
        for song in songs:
            cells = (getattr(song, name) for name in columns)
            path = song.path.relative_to(here) if song.path.is_relative_to(here) else song.path
            rows.append([*(c if isinstance(c, str) else f"{c:5.2f}" for c in cells), str(path)])
        emit(aligned(rows))


def _value(song: "Recommendation | Song", name: str) -> str | float:
    value = getattr(song, name)
    return round(value, 4 if name == "score" else 2) if isinstance(value, float) else str(value)
