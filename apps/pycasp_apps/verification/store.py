"""The store: one SQLite file, whose transactions make a write all or nothing, one at a time.

It keeps the speech itself, as features. Voiceprints are made from that, and each is kept under the
name of the model that made it, so another model or a later release can make its own.
"""

import contextlib
import hashlib
import itertools
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from pycasp import GMM
from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.verification.background import Background, Space
from pycasp_apps.verification.pieces import Piece, Voice, seconds_in

Record = TypeVar("Record", bound=NamedTuple)

_NEW_IN_3 = (
    "TABLE method (name TEXT NOT NULL)",  # Without a row, it is "auto".
    "TABLE sources (name TEXT, digest TEXT, source TEXT NOT NULL, PRIMARY KEY (name, digest))",
    # What a model made: of each speaker, and under the name "", of the whole store.
    "TABLE records (kind TEXT, model TEXT, name TEXT, arrays BLOB NOT NULL, "
    "PRIMARY KEY (kind, model, name))",
)
_SPEAKERS = "CREATE TABLE speakers (name TEXT PRIMARY KEY, seconds REAL NOT NULL)"
_SCHEMA = (
    "CREATE TABLE spaces (number INTEGER PRIMARY KEY, models BLOB NOT NULL)",  # From 1, the folds.
    "CREATE TABLE voices (number INTEGER PRIMARY KEY, pieces BLOB NOT NULL)",
    "CREATE TABLE clips (name TEXT, digest TEXT, pieces BLOB NOT NULL, PRIMARY KEY (name, digest))",
    _SPEAKERS,
    *(f"CREATE {table}" for table in _NEW_IN_3),
)
_WIPE = "PRAGMA secure_delete = ON"  # A voice that is removed is overwritten.
# The voiceprints of formats 1 and 2 let in strangers who shared a channel, so they are made anew.
_TO_3 = (
    _WIPE,
    "ALTER TABLE speakers RENAME TO old",
    _SPEAKERS,
    "INSERT INTO speakers SELECT name, seconds FROM old",
    "DROP TABLE old",
    *(f"CREATE {table}" for table in _NEW_IN_3),
)
FORMAT = Format(
    "speaker store",
    "pycasp verify init",
    b"PCsv",
    version=3,
    schema=";".join(_SCHEMA),
    extractor="voice-cepstra-1",
    extractor_in_1="voice-cepstra-1",
    migrations={2: _TO_3},
    is_private=True,  # Words can be recovered from the features.
)
_PARAMETERS = "weights", "means", "covars"
_MAIN_MODELS = "SELECT models FROM spaces WHERE number = 0"


class StoredClip(NamedTuple):
    digest: str
    source: str | None
    pieces: Voice

    @property
    def id(self) -> str:
        return self.digest[:8]

    @classmethod
    def of(cls, source: str | None, pieces: Voice) -> "StoredClip":
        cepstra = np.concatenate([piece.cepstra for piece in pieces])
        return cls(hashlib.sha256(cepstra.tobytes()).hexdigest(), source, pieces)


class Tables:
    """A store within one transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def seconds(self) -> dict[str, float]:
        return dict(self._execute("SELECT name, seconds FROM speakers ORDER BY name"))

    def digests(self, name: str) -> list[str]:
        """Of a speaker's clips, in the order of `clips`."""
        rows = self._execute("SELECT digest FROM clips WHERE name = ? ORDER BY digest", [name])
        return [digest for (digest,) in rows]

    def clips(self, name: str) -> list[StoredClip]:
        query = (
            "SELECT digest, source, pieces FROM clips LEFT JOIN sources USING (name, digest) "
            "WHERE name = ? ORDER BY digest"
        )
        rows = self._execute(query, [name])
        return [StoredClip(digest, source, _pieces(blob)) for digest, source, blob in rows]

    def add_clip(self, name: str, clip: StoredClip) -> None:
        key = name, clip.digest
        self._execute("INSERT INTO clips VALUES (?, ?, ?)", (*key, _pack_pieces(clip.pieces)))
        if clip.source is not None:
            self._execute("INSERT INTO sources VALUES (?, ?, ?)", (*key, clip.source))

    def remove_clip(self, name: str, digest: str) -> None:
        self._execute("DELETE FROM clips WHERE name = ? AND digest = ?", (name, digest))
        self._execute("DELETE FROM sources WHERE name = ? AND digest = ?", (name, digest))

    def renew(self, name: str, clips: list[StoredClip]) -> None:
        """After a change that leaves a speaker these clips: no model's voiceprint still holds."""
        self._execute("DELETE FROM records WHERE name = ?", [name])
        self._execute("DELETE FROM speakers WHERE name = ?", [name])
        if clips:
            seconds = seconds_in([piece for clip in clips for piece in clip.pieces])
            self._execute("INSERT INTO speakers VALUES (?, ?)", (name, seconds))

    def records(self, kind: type[Record], model: str) -> dict[str, Record]:
        query = "SELECT name, arrays FROM records WHERE kind = ? AND model = ?"
        rows = self._execute(query, (kind.__name__, model))
        return {name: _record(kind, blob) for name, blob in rows}

    def put(self, record: NamedTuple, model: str, name: str = "") -> None:
        row = type(record).__name__, model, name, pack(record._asdict())
        self._execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", row)


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(self, path: Path) -> None:
        self.path, self._identity = path.absolute(), b""
        self._background: Background | None = None
        with self._connection() as database:
            (self.n_voices,) = column(database, "SELECT count(*) FROM voices")
            (self.method,) = database.execute("SELECT name FROM method").fetchone() or ["auto"]
            (self._identity,) = column(database, _MAIN_MODELS)
            (first,) = column(database, "SELECT pieces FROM voices LIMIT 1")
            self.space, self.has_banks = _space(self._identity), _pieces(first)[0].banks is not None

    def background(self) -> Background:
        """It never changes, so it is read only once."""
        if self._background is None:
            with self._connection() as database:
                voices = map(_pieces, column(database, "SELECT pieces FROM voices ORDER BY number"))
                _, *folds = column(database, "SELECT models FROM spaces ORDER BY number")
                self._background = Background(list(voices), self.space, list(map(_space, folds)))
        return self._background

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Tables]:
        with self._connection(write=write) as database:
            yield Tables(database)

    @contextlib.contextmanager
    def _connection(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with FORMAT.transaction(self.path, write=write) as database:
            database.execute(_WIPE)
            if self._identity and column(database, _MAIN_MODELS) != [self._identity]:
                raise ValueError(f"{self.path} has been replaced by another store. Open it again.")
            if write and column(database, "PRAGMA integrity_check") != ["ok"]:
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")
            if column(database, "PRAGMA user_version")[0] < 3:  # It is read as if they were empty.
                for table in _NEW_IN_3:
                    database.execute(f"CREATE TEMP {table}")
            yield database


@contextlib.contextmanager
def creation(path: Path, background: Background, method: str) -> Iterator[Tables]:
    with FORMAT.creation(path) as database:
        spaces = map(_pack_space, [background.space, *background.folds])
        database.executemany("INSERT INTO spaces VALUES (?, ?)", enumerate(spaces))
        voices = map(_pack_pieces, background.voices)
        database.executemany("INSERT INTO voices VALUES (?, ?)", enumerate(voices))
        database.execute("INSERT INTO method VALUES (?)", [method])
        yield Tables(database)


def _pack_pieces(pieces: Voice) -> bytes:
    return pack(dict(zip(_numbered("piece", "banks"), itertools.chain(*pieces), strict=False)))


def _pieces(blob: bytes) -> Voice:
    arrays = unpack(blob, _numbered("piece"))
    count = sum(name.startswith("piece") for name in arrays)
    return [Piece(arrays[f"piece_{n}"], arrays.get(f"banks_{n}")) for n in range(count)]


def _pack_space(space: Space) -> bytes:
    arrays = (array for model in space.models for array in model.get_parameters())
    return pack(dict(zip(_numbered(*_PARAMETERS), arrays, strict=False)))


def _space(blob: bytes) -> Space:
    arrays = unpack(blob, _numbered(*_PARAMETERS))
    views = ([arrays[f"{name}_{n}"] for name in _PARAMETERS] for n in range(len(arrays) // 3))
    return Space(tuple(GMM(m.shape[0], m.shape[1], (w, m, v)) for w, m, v in views))


def _record(kind: type[Record], blob: bytes) -> Record:
    arrays = unpack(blob, ()).record(kind)
    return kind._make(array if array.ndim else array.item() for array in arrays)


def _numbered(*names: str) -> Iterator[str]:
    return (f"{name}_{n}" for n in itertools.count() for name in names)
