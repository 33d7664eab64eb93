"""All that reads or upgrades formats 1 and 2 of the music library."""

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

OUTDATED_SONGS = "sound NOT IN (SELECT sound FROM landmarks)"
"""The condition for audio files that an upgraded library must decode once more."""


def has_words_and_landmarks(database: sqlite3.Connection) -> bool:
    return version_of(database) >= 3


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
        "CREATE VIRTUAL TABLE words USING fts5 (artist, title, album,"
        " tokenize = 'ascii', detail = column, columnsize = 0, prefix = '1 2')",
        "CREATE TRIGGER forget_words AFTER DELETE ON songs"
        " BEGIN DELETE FROM words WHERE rowid = old.id; END",
        "CREATE TABLE landmarks (sound INTEGER PRIMARY KEY, keys_and_frames BLOB NOT NULL)",
        _fill_words,
    ),
}
