"""The library's SQLite file: its tables, and the rows that go into and come out of them.

A *song* is a file with its tags, and a *sound* is what was decoded. They are separate so that a
file can move, be copied or be retagged and keep its sound.

A new song's id is the first bits of its sound's fingerprint, followed by a number that tells copies
apart. So a queue or a link names the same music in a library that was built again, and an id never
passes to other music.
"""

import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from pycasp_apps.common import database
from pycasp_apps.common.database import Entry, FileTable, Format, column, pack, unpack
from pycasp_apps.music import migrations
from pycasp_apps.music.features import NO_LANDMARKS, Features, Floats, Ids, Landmarks, Outline
from pycasp_apps.music.model import Adapted
from pycasp_apps.music.reading import Details, Kind, Reading, Tags, fold, searchable

Database = sqlite3.Connection

IN_ORDER = "artist_key = '', artist_key, album_key, path"
"""The order of a listing. Files' names mostly begin with their tracks' numbers."""

_SCHEMA = f"""
CREATE TABLE settings (kind TEXT NOT NULL, search TEXT NOT NULL);
INSERT INTO settings VALUES ('audio', 'auto');

CREATE TABLE songs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    {database.COLUMNS}, sound INTEGER NOT NULL,
    artist TEXT NOT NULL, title TEXT NOT NULL, album TEXT NOT NULL,
    artist_key TEXT NOT NULL, title_key TEXT NOT NULL, album_key TEXT NOT NULL);
CREATE INDEX songs_by_sound ON songs (sound);
CREATE INDEX songs_by_artist ON songs (artist_key, title_key);
CREATE INDEX songs_by_title ON songs (title_key);
CREATE INDEX songs_in_order ON songs ({IN_ORDER});
{";".join(database.SCHEMA)};

-- The rowid is the song's id. The words are already folded and cut, so SQLite splits at spaces.
CREATE VIRTUAL TABLE words USING fts5 (artist, title, album, credits,
    tokenize = 'ascii', detail = column, columnsize = 0, prefix = '1 2');
CREATE TRIGGER forget_words AFTER DELETE ON songs BEGIN DELETE FROM words WHERE rowid = old.id; END;

CREATE TABLE details (
    song INTEGER PRIMARY KEY, album_artist TEXT NOT NULL, composer TEXT NOT NULL,
    track TEXT NOT NULL, credits_key TEXT NOT NULL);
CREATE TRIGGER forget_details AFTER DELETE ON songs
    BEGIN DELETE FROM details WHERE song = old.id; END;

CREATE TABLE sounds (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- Never used again, so a search may keep a stale one.
    fingerprint INTEGER NOT NULL UNIQUE, seconds REAL NOT NULL, outline BLOB NOT NULL);
CREATE TABLE features (sound INTEGER PRIMARY KEY, arrays BLOB NOT NULL);
CREATE TABLE landmarks (sound INTEGER PRIMARY KEY, keys_and_frames BLOB NOT NULL);

CREATE TABLE models (
    version INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB NOT NULL,
    n_sounds INTEGER NOT NULL, last_sound INTEGER NOT NULL,  -- What it was learned from.
    is_ready INTEGER NOT NULL, arrays BLOB NOT NULL);
CREATE TABLE vectors (  -- Added in order of sound.
    model INTEGER, sound INTEGER, counts BLOB NOT NULL, vector BLOB NOT NULL,
    PRIMARY KEY (model, sound));
CREATE TABLE searches (
    model INTEGER PRIMARY KEY, method TEXT NOT NULL, last_sound INTEGER NOT NULL,
    arrays BLOB NOT NULL);
"""
FORMAT = Format(
    "music library",
    "pycasp music index",
    b"PCml",
    version=4,
    schema=_SCHEMA,
    extractor="song-features-1",
    extractor_in_1=migrations.EXTRACTOR_IN_1,
    migrations=migrations.STEPS,
)

_HALF = np.dtype("<f2")  # Three digits are plenty for a cosine.
_ROWS_AT_ONCE = 4096
_ID_BITS, _COPY_BITS = 53, 8  # JavaScript's numbers hold 53 bits exactly.
_DROPPED_BITS = 64 - _ID_BITS + _COPY_BITS  # Those of a fingerprint that are not in an id.


class SongRow(NamedTuple):
    id: int
    path: bytes
    """As it is stored."""
    sound: int
    tags: Tags
    details: Details
    outline: Outline


def kind(database: Database) -> Kind:
    return cast(Kind, column(database, "SELECT kind FROM settings")[0])


def songs(database: Database, clause: str, values: Sequence[object] = ()) -> list[SongRow]:
    """`clause` is SQL of ours, which follows WHERE. Anything of a user's goes in `values`."""
    rows = database.execute(
        "SELECT songs.id, path, sound, seconds, outline, artist, title, album,"
        " ifnull(album_artist, ''), ifnull(composer, ''), ifnull(track, '')"
        " FROM songs JOIN sounds ON sounds.id = sound"
        f" LEFT JOIN {migrations.details_table(database)} ON song = songs.id WHERE {clause}",
        values,
    )
    return [
        SongRow(number, path, sound, Tags(*texts[:3]), Details(*texts[3:]), Outline(seconds, bits))
        for number, path, sound, seconds, bits, *texts in rows
    ]


def song(database: Database, number: int) -> SongRow | None:
    """The song with this id or, if that file has left the library, another with the same sound."""
    if not 0 <= number < 2**_ID_BITS:
        return None
    first = (number >> _COPY_BITS << _DROPPED_BITS) - 2**63
    same_sound = "fingerprint BETWEEN ? AND ?", [first, first + 2**_DROPPED_BITS - 1]
    found = songs(database, "songs.id = ?", [number]) or songs(database, *same_sound)
    return found[0] if found else None


def files(database: Database, of: Iterable[SongRow]) -> list[Path]:
    table = FileTable(database, "songs")
    return [Path(table.absolute(song.path)) for song in of]


def put_song(database: Database, entry: Entry, reading: Reading) -> bool:
    """Store a song. Returns False if its sound is neither in the reading nor in the library."""
    tags, details, fingerprint, sound = reading
    if (found := _find_sound(database, fingerprint)) is None:
        if sound is None:
            return False
        row = fingerprint, *sound.outline
        found = database.execute("INSERT INTO sounds VALUES (NULL, ?, ?, ?)", row).lastrowid
        halves = {name: array.astype(_HALF) for name, array in sound.features._asdict().items()}
        database.execute("INSERT INTO features VALUES (?, ?)", [found, pack(halves)])
    if sound is not None and kind(database) == "audio":
        blob = sound.landmarks.astype("<u4").tobytes()
        database.execute("REPLACE INTO landmarks VALUES (?, ?)", [found, blob])
    number = _song_id(database, entry.path, found, fingerprint)
    # Not by REPLACE, which would run no triggers.
    database.execute("DELETE FROM songs WHERE id = ? OR path = ?", [number, entry.path])
    database.execute(
        "INSERT INTO songs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [number, *entry.values, found, *tags, *map(fold, tags)],
    )
    statement = "REPLACE INTO details VALUES (?, ?, ?, ?, ?)"
    database.execute(statement, [number, *details, fold(details.credits)])
    put_words(database, number, tags, details.credits)
    return True


def _song_id(database: Database, path: bytes, sound: int | None, fingerprint: int) -> int:
    """The id that the song already has, at this path or at one that it has left, or a new one."""
    copies = dict(database.execute("SELECT path, id FROM songs WHERE sound = ?", [sound]))
    if path in copies:
        return int(copies[path])
    if copies and (left := list(filter(FileTable(database, "songs").is_missing, copies))):
        name = b"/" + path.rpartition(b"/")[2]
        return int(copies[max(left, key=lambda old: old.endswith(name))])
    first = (fingerprint + 2**63) >> _DROPPED_BITS << _COPY_BITS
    query = "SELECT 1 FROM songs WHERE id = ?"
    return next(n for n in itertools.count(first) if not database.execute(query, [n]).fetchone())


def put_words(database: Database, song: int, tags: Tags, credits: str = "") -> None:
    query = "REPLACE INTO words (rowid, artist, title, album, credits) VALUES (?, ?, ?, ?, ?)"
    database.execute(query, [song, *map(searchable, [*tags, credits])])


def landmarks(database: Database) -> Callable[[int], Landmarks]:
    """A function from a sound's id to its landmarks."""
    if kind(database) != "audio" or not migrations.has_words_and_landmarks(database):
        return lambda sound: NO_LANDMARKS

    def of_sound(sound: int) -> Landmarks:
        query = "SELECT keys_and_frames FROM landmarks WHERE sound = ?"
        (blob,) = database.execute(query, [sound]).fetchone() or (b"",)
        return np.frombuffer(blob, "<u4", len(blob) // 8 * 2).reshape(2, -1)

    return of_sound


def _find_sound(database: Database, fingerprint: object) -> int | None:
    row = database.execute("SELECT id FROM sounds WHERE fingerprint = ?", [fingerprint]).fetchone()
    return None if row is None else int(row[0])


def features(blob: bytes) -> Features:
    arrays = unpack(blob, migrations.ARRAYS_IN_1["features"]).record(Features)
    return Features(*(array.astype(np.float32) for array in arrays))


def put_vector(database: Database, model: int, sound: int, adapted: Adapted) -> None:
    blobs = (array.astype(_HALF).tobytes() for array in adapted)
    database.execute("INSERT INTO vectors VALUES (?, ?, ?, ?)", [model, sound, *blobs])


def last_adapted(database: Database, model: int) -> int:
    query = "SELECT max(sound) FROM vectors WHERE model = ?"
    return int(database.execute(query, [model]).fetchone()[0] or 0)


def adapted(database: Database, model: int, sound: int) -> Adapted | None:
    query = "SELECT counts, vector FROM vectors WHERE model = ? AND sound = ?"
    row = database.execute(query, [model, sound]).fetchone()
    return row and Adapted(*(_matrix([blob])[0] for blob in row))


def vectors_after(database: Database, model: int, sound: int) -> Iterator[tuple[Ids, Floats]]:
    """The later sounds' ids and vectors, in order and a block at a time."""
    query = "SELECT sound, vector FROM vectors WHERE model = ? AND sound > ? ORDER BY sound"
    cursor = database.execute(query, [model, sound])
    while rows := cursor.fetchmany(_ROWS_AT_ONCE):
        yield _block(rows)


def vectors_of(database: Database, model: int, sounds: Ids) -> Iterator[tuple[Ids, Floats]]:
    """The ids and vectors of those of these sounds that are still there, a block at a time."""
    for first in range(0, len(sounds), _ROWS_AT_ONCE):
        some = sounds[first : first + _ROWS_AT_ONCE].tolist()
        marks = ",".join("?" * len(some))
        query = f"SELECT sound, vector FROM vectors WHERE model = ? AND sound IN ({marks})"
        if rows := database.execute(query, [model, *some]).fetchall():
            yield _block(rows)


def _block(rows: list[tuple[int, bytes]]) -> tuple[Ids, Floats]:
    ids, blobs = zip(*rows, strict=True)
    return np.array(ids, np.int64), _matrix(blobs)


def _matrix(blobs: Sequence[bytes]) -> Floats:
    try:
        return np.frombuffer(b"".join(blobs), _HALF).reshape(len(blobs), -1).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise sqlite3.DatabaseError("some of its vectors cannot be read") from error


class Fingerprints:
    """The fingerprints of a library's sounds, as a container that queries the file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def __contains__(self, fingerprint: object) -> bool:
        return _find_sound(self._database, fingerprint) is not None
