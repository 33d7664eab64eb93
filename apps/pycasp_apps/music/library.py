"""The recommender, from Python."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pycasp_apps.common.batch import Batch
from pycasp_apps.common.files import media_files
from pycasp_apps.music import indexing, lookup, store
from pycasp_apps.music.indexing import Changes
from pycasp_apps.music.recommender import Query, Recommender

__all__ = ["Changes", "Library", "Recommendation", "Song", "index"]

PathLike = str | os.PathLike[str]


def index(
    library: PathLike,
    *paths: PathLike,
    prune: bool = False,
    force: bool = False,
    relearn: bool = False,
    search: str | None = None,
    runner: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Changes:
    """Add the new and changed songs among these files and folders to a library, or make one.

    A file that cannot be used is skipped, and is in the result's `failures`. `prune` forgets songs
    whose files were deleted, and with `force` those on missing disks too. `relearn` learns the
    model again. `search` is "auto", "exact", "faiss" or "lsh", and is remembered. `runner` and
    `options` are those of `pycasp.map`, except that "workers" is "auto" unless it is given.
    """
    batch = Batch(runner, {"workers": "auto", **(options or {})}, report=lambda *_: None)
    return indexing.update(
        Path(library),
        list(map(Path, paths)),
        media_files(paths),
        batch,
        prune=prune,
        force=force,
        relearn=relearn,
        search=search,
    )


@dataclass(frozen=True)
class Song:
    path: Path
    artist: str
    title: str
    album: str
    seconds: float


@dataclass(frozen=True)
class Recommendation:
    path: Path
    score: float
    """From -1 to 1. Higher is closer, and unrelated songs score about 0."""
    artist: str
    title: str
    album: str
    seconds: float


class Library:
    """A library that `index` made. It holds no file open, and threads may share it."""

    def __init__(self, path: PathLike) -> None:
        self._recommender = Recommender(Path(path))
        len(self)  # Raises if it is not a library.

    def __len__(self) -> int:
        with self._recommender.transaction() as database:
            return int(database.execute("SELECT count(*) FROM songs").fetchone()[0])

    def songs(self, words: str = "", *, artist: str = "", album: str = "") -> list[Song]:
        """Those whose names hold all these words, by artist and album. A word may be cut short."""
        with self._recommender.transaction() as database:
            found, _ = lookup.listed(database, words, artist=artist, album=album)
            pairs = zip(store.files(database, found), found, strict=True)
        return [Song(file, *song.tags, song.outline.seconds) for file, song in pairs]

    def recommend(
        self,
        *,
        artist: str | Iterable[str] = (),
        title: str | Iterable[str] = (),
        album: str | Iterable[str] = (),
        like: PathLike | Iterable[PathLike] = (),
        top: int = 10,
        max_per_artist: int | None = None,
        other_artists: bool = False,
    ) -> list[Recommendation]:
        """The songs that sound most like all of these together, nearest first.

        `artist`, `album` and `title` name songs in the library, which must match each that is
        given. The files in `like` need not be in it. The query's own songs and duplicates are left
        out, and with `other_artists` so are its artists. A name that matches nothing, or is part
        of several artists' names, raises ValueError.
        """
        files = [Path(file) for file in _several(like)]
        names = _several(artist), _several(title), _several(album)
        query = Query(*names, files, (), top, max_per_artist, other_artists)
        with self._recommender.transaction() as database:
            found = self._recommender.recommend(database, query)
            files = store.files(database, (song for song, _ in found))
        return [
            Recommendation(file, score, *song.tags, song.outline.seconds)
            for file, (song, score) in zip(files, found, strict=True)
        ]


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str | os.PathLike) else list(given)
