"""Finding songs by their names."""

from collections.abc import Sequence
from typing import Literal

from pycasp_apps.music import names, store
from pycasp_apps.music.names import fold
from pycasp_apps.music.store import Database, Song

_MAX_WORDS = 20


class NotFoundError(ValueError):
    """No song in the library is the one that was asked for."""


def named(database: Database, artists: Sequence[str], titles: Sequence[str]) -> list[Song]:
    """The artists' songs, or those with the titles, or with both those titles by those artists."""
    by_artists = [song for artist in artists for song in _having(database, "artist", artist)]
    if not titles:
        return by_artists
    if not artists:
        return [song for title in titles for song in _having(database, "title", title)]
    theirs: dict[str, list[Song]] = {}
    for song in by_artists:
        theirs.setdefault(fold(song.tags.title), []).append(song)
    for title in titles:
        if fold(title) not in theirs:
            near = [theirs[key][0].tags.title for key in names.nearest(fold(title), theirs)]
            raise _miss(f'No song by {" or ".join(artists)} has the title "{title}".', near)
    return [song for title in titles for song in theirs[fold(title)]]


def numbered(database: Database, number: int) -> Song:
    if not (0 < number < 2**63 and (found := store.songs(database, "songs.id = ?", [number]))):
        raise NotFoundError(f"There is no song {number} in the library.")
    return found[0]


def containing(database: Database, text: str, limit: int) -> list[Song]:
    """The first songs whose names hold every word of the text, sorted by artist and title."""
    words = fold(text).split()[:_MAX_WORDS]
    tests = ["instr(artist_key || ' ' || title_key || ' ' || album_key, ?)"] * len(words)
    found = store.songs(database, f"{' AND '.join(tests) or 'TRUE'} LIMIT ?", [*words, limit])
    return sorted(found, key=lambda song: (not song.tags.artist, *map(fold, song.tags)))


def _having(database: Database, field: Literal["artist", "title"], name: str) -> list[Song]:
    if not (key := fold(name)):
        raise ValueError(f"The {field} is empty. Give a name.")
    if found := store.songs(database, f"{field}_key = ?", [key]):
        return found
    # A slip of the fingers spares one end of a name, so a large library need not be compared whole.
    rows = database.execute(
        f"SELECT DISTINCT {field}_key FROM songs"
        f" WHERE substr({field}_key, 1, 2) = ? OR substr({field}_key, -2) = ?"
        f" OR instr({field}_key, ?)",
        [key[:2], key[-2:], key],
    )
    near = names.nearest(key, (other for (other,) in rows))
    songs = [store.songs(database, f"{field}_key = ? LIMIT 1", [other])[0] for other in near]
    raise _miss(f'No song has the {field} "{name}".', [getattr(s.tags, field) for s in songs])


def _miss(message: str, near: Sequence[str]) -> NotFoundError:
    quoted = " or ".join(f'"{name}"' for name in near)
    return NotFoundError(f"{message} Did you mean {quoted}?" if near else message)
