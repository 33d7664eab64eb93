"""All that reads or upgrades formats 1 to 3 of the music library."""

import sqlite3
from collections.abc import Callable, Sequence

from pycasp_apps.common.database import SCHEMA, version_of
from pycasp_apps.music.reading import searchable

# Format 1 named neither its extractor nor its arrays, which it stored in these orders.
EXTRACTOR_IN_1 = "song-features-1"
_GMM = "weights", "means", "covars"
ARRAYS_IN_1 = {
    "features": ("frames", "summary", "drift"),
    "model": (*_GMM, "deviations", "centre", "scales", "directions", "gains"),
    "faiss": ("faiss",),
    "lsh": ("slopes", "offsets", "mixers", "ids", "keys"),
}

OUTDATED_SONGS = (
    "sound NOT IN (SELECT sound FROM landmarks) OR id NOT IN (SELECT song FROM details)"
)
"""The condition for audio files that an upgraded library must read once more."""

_NO_DETAILS = "(SELECT NULL song, '' album_artist, '' composer, '' track, '' credits_key)"


def has_words_and_landmarks(database: sqlite3.Connection) -> bool:
    return version_of(database) >= 3


def details_table(database: sqlite3.Connection) -> str:
    """The table to join, or else a stand-in that matches no song."""
    return "details" if version_of(database) >= 4 else _NO_DETAILS


def has_reranking(faiss_index: object) -> bool:
    """An old library's FAISS index has only the product codes, which rank roughly."""
    import faiss

    return isinstance(faiss_index, faiss.IndexIDMap)


def _fill_words(database: sqlite3.Connection) -> None:
    query = "INSERT INTO words (rowid, artist, title, album) VALUES (?, ?, ?, ?)"
    for number, *tags in database.execute("SELECT id, artist, title, album FROM songs"):
        database.execute(query, [number, *map(searchable, tags)])


STEPS: dict[int, Sequence[str | Callable[[sqlite3.Connection], None]]] = {
    1: SCHEMA,
    2: (
        "CREATE INDEX songs_in_order ON songs (artist_key = '', artist_key, album_key, path)",
        "CREATE TRIGGER forget_words AFTER DELETE ON songs"
        " BEGIN DELETE FROM words WHERE rowid = old.id; END",
        "CREATE TABLE landmarks (sound INTEGER PRIMARY KEY, keys_and_frames BLOB NOT NULL)",
    ),
    3: (
        "DROP TABLE IF EXISTS words",
        "CREATE VIRTUAL TABLE words USING fts5 (artist, title, album, credits,"
        " tokenize = 'ascii', detail = column, columnsize = 0, prefix = '1 2')",
        _fill_words,
        "CREATE TABLE details (song INTEGER PRIMARY KEY, album_artist TEXT NOT NULL,"
        " composer TEXT NOT NULL, track TEXT NOT NULL, credits_key TEXT NOT NULL)",
        "CREATE TRIGGER forget_details AFTER DELETE ON songs"
        " BEGIN DELETE FROM details WHERE song = old.id; END",
    ),
}
