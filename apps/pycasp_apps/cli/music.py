"""pycasp music"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp.io import format_json
from pycasp_apps.cli.batch import (
    files_from_option,
    find_inputs,
    finish,
    runner_options,
    start_batch,
)
from pycasp_apps.cli.common import Group, aligned, emit, json_option, tell, warn

if TYPE_CHECKING:
    from pycasp_apps.music import Changes, Recommendation, Song


_m3u_option = click.option(
    "--m3u", "as_m3u", is_flag=True, help="Print the songs as a UTF-8 playlist, to save as .m3u8."
)


@click.group(cls=Group)
def music() -> None:
    """Recommend songs from your collection, by their sound.

    First make a library with `index`. Then ask for similar songs with `recommend`, or in a browser
    with `serve`.
    """


@music.command()
@click.argument("library", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, type=Path)
@files_from_option
@click.option("--prune", is_flag=True, help="Forget the songs whose files were deleted.")
@click.option(
    "--force",
    is_flag=True,
    help="With --prune, also forget the songs whose whole disk or folder is missing.",
)
@click.option(
    "--relearn",
    is_flag=True,
    help="Learn the library's model of sound again. No song is decoded again.",
)
@click.option(
    "--search",
    type=click.Choice(["auto", "exact", "faiss", "lsh"], case_sensitive=False),
    help="How this library finds similar songs from now on. auto searches exactly until the "
    "library is large.",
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
    """Add songs to a library, or make a new library.

    LIBRARY is one file. Each PATH is an audio file, a Million Song Dataset file or a folder. Only
    new and changed songs are decoded. A run that is stopped keeps what it has done.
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


@music.command()
@click.argument("library", type=Path)
@click.option(
    "--artist",
    metavar="NAME",
    multiple=True,
    help="Recommend music like this artist's. Part of the name is enough.",
)
@click.option(
    "--album",
    metavar="NAME",
    multiple=True,
    help="Recommend music like this album. Add --artist to say whose it is.",
)
@click.option(
    "--title",
    metavar="TITLE",
    multiple=True,
    help="Recommend music like this song. Add --artist to say whose it is.",
)
@click.option(
    "--like",
    metavar="FILE",
    multiple=True,
    type=Path,
    help="Recommend music like this audio file, which need not be in the library.",
)
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(min=1),
    default=10,
    help="Print this many songs. The default is 10.",
)
@click.option(
    "--max-per-artist",
    metavar="N",
    type=click.IntRange(min=1),
    help="Print at most N songs by any one artist.",
)
@click.option(
    "--other-artists", is_flag=True, help="Leave out the artists whose songs you asked about."
)
@json_option
@_m3u_option
def recommend(library: Path, as_json: bool, as_m3u: bool, **query: Any) -> None:
    """Print the songs that sound most like those that you name.

    Repeat --artist, --album, --title or --like to ask about several together, each counting
    equally. Letter case, accents and punctuation in names do not matter.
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


@music.command("list", runs_kernels=False)
@click.argument("library", type=Path)
@click.argument("words", metavar="[WORD]...", nargs=-1)
@click.option(
    "--artist", metavar="NAME", default="", help="List only the songs whose artist has these words."
)
@click.option(
    "--album", metavar="NAME", default="", help="List only the songs whose album has these words."
)
@json_option
@_m3u_option
def list_songs(
    library: Path, words: tuple[str, ...], as_json: bool, as_m3u: bool, **fields: str
) -> None:
    """Print the songs in a library.

    Give words to list only the songs that have every WORD in their artist, title, album, album
    artist or composer.
    """
    from pycasp_apps.music import Library

    _check_one_form(as_json, as_m3u)
    if not (songs := Library(library).songs(" ".join(words), **fields)):
        warn("No song matches.")
    _print(songs, ("artist", "album", "title"), as_json, as_m3u)


@music.command()
@click.argument("library", type=Path)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    show_default=True,
    help="The address to listen on.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    show_default=True,
    help="The port to listen on. 0 takes any free port.",
)
def serve(library: Path, host: str, port: int) -> None:
    """Serve a page to search, recommend and play songs."""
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
        emit(format_json([{name: _value(s, name) for name in vars(s)} for s in songs]))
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
