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
from pycasp_apps.verification import migrations
from pycasp_apps.verification.background import Background
from pycasp_apps.verification.pieces import Piece, UBMs, Voice, seconds_in

_Record = TypeVar("_Record", bound=NamedTuple)

_SCHEMA = (
    # The UBMs. Number 0 is trained on all the voices, and the others are the folds.
    "CREATE TABLE spaces (number INTEGER PRIMARY KEY, models BLOB NOT NULL)",
    "CREATE TABLE voices (number INTEGER PRIMARY KEY, pieces BLOB NOT NULL)",
    "CREATE TABLE clips (name TEXT, digest TEXT, pieces BLOB NOT NULL, PRIMARY KEY (name, digest))",
    "CREATE TABLE speakers (name TEXT PRIMARY KEY, seconds REAL NOT NULL)",
    "CREATE TABLE method (name TEXT NOT NULL)",  # Without a row, the method is "auto".
    "CREATE TABLE sources (name TEXT, digest TEXT, source TEXT NOT NULL, "
    "PRIMARY KEY (name, digest))",
    # What a model computed for each speaker, and under the name "" for the whole store. The kind is
    # the name of the record's class, so those classes and their fields cannot be renamed.
    "CREATE TABLE records (kind TEXT, model TEXT, name TEXT, arrays BLOB NOT NULL, "
    "PRIMARY KEY (kind, model, name))",
)
FORMAT = Format(
    "speaker store",
    "pycasp verify init",
    b"PCsv",
    version=3,
    schema=";".join(_SCHEMA),
    extractor="voice-cepstra-1",
    extractor_in_1="voice-cepstra-1",
    migrations={2: migrations.TO_3},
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
        self.database, self._execute = database, database.execute

    def seconds(self) -> dict[str, float]:
        return dict(self._execute("SELECT name, seconds FROM speakers ORDER BY name"))

    def digests(self, name: str) -> list[str]:
        """The digests of a speaker's clips, in the order of `clips`."""
        rows = self._execute("SELECT digest FROM clips WHERE name = ? ORDER BY digest", [name])
        return [digest for (digest,) in rows]

    def clips(self, name: str) -> list[StoredClip]:
        query = (
            "SELECT digest, source, pieces FROM clips LEFT JOIN sources USING (name, digest) "
            "WHERE name = ? ORDER BY digest"
        )
        rows = self._execute(query, [name])
        return [StoredClip(digest, source, _unpack_pieces(blob)) for digest, source, blob in rows]

    def add_clip(self, name: str, clip: StoredClip) -> None:
        key = name, clip.digest
        self._execute("INSERT INTO clips VALUES (?, ?, ?)", (*key, _pack_pieces(clip.pieces)))
        if clip.source is not None:
            self._execute("INSERT INTO sources VALUES (?, ?, ?)", (*key, clip.source))

    def remove_clip(self, name: str, digest: str) -> None:
        self._execute("DELETE FROM clips WHERE name = ? AND digest = ?", (name, digest))
        self._execute("DELETE FROM sources WHERE name = ? AND digest = ?", (name, digest))

    def reset_speaker(self, name: str, clips: list[StoredClip]) -> None:
        """Record that a speaker now has these clips, and drop every model's voiceprint of them."""
        self._execute("DELETE FROM records WHERE name = ?", [name])
        self._execute("DELETE FROM speakers WHERE name = ?", [name])
        if clips:
            seconds = seconds_in([piece for clip in clips for piece in clip.pieces])
            self._execute("INSERT INTO speakers VALUES (?, ?)", (name, seconds))

    def records(self, kind: type[_Record], model: str) -> dict[str, _Record]:
        query = "SELECT name, arrays FROM records WHERE kind = ? AND model = ?"
        rows = self._execute(query, (kind.__name__, model))
        return {name: _unpack_record(kind, blob) for name, blob in rows}

    def put(self, record: NamedTuple, model: str, name: str = "") -> None:
        row = type(record).__name__, model, name, pack(record._asdict())
        self._execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", row)


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(self, path: Path) -> None:
        self.path, self._identity = path.absolute(), b""
        self._background: Background | None = None
        with self.transaction() as tables:
            database = tables.database
            (self.n_voices,) = column(database, "SELECT count(*) FROM voices")
            (self.method,) = database.execute("SELECT name FROM method").fetchone() or ["auto"]
            (self._identity,) = column(database, _MAIN_MODELS)
            (first,) = column(database, "SELECT pieces FROM voices LIMIT 1")
            self.ubms = _unpack_ubms(self._identity)
            self.has_banks = _unpack_pieces(first)[0].banks is not None

    def background(self) -> Background:
        """The background never changes, so it is read only once."""
        if self._background is None:
            with self.transaction() as tables:
                blobs = column(tables.database, "SELECT pieces FROM voices ORDER BY number")
                _, *folds = column(tables.database, "SELECT models FROM spaces ORDER BY number")
                voices = list(map(_unpack_pieces, blobs))
                self._background = Background(voices, self.ubms, list(map(_unpack_ubms, folds)))
        return self._background

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Tables]:
        with FORMAT.transaction(self.path, write=write) as database:
            database.execute("PRAGMA secure_delete = ON")  # A removed voice is overwritten.
            if self._identity and column(database, _MAIN_MODELS) != [self._identity]:
                raise ValueError(f"{self.path} has been replaced by another store. Open it again.")
            if write and column(database, "PRAGMA integrity_check") != ["ok"]:
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")
            migrations.add_missing_tables(database)
            yield Tables(database)


@contextlib.contextmanager
def creation(path: Path, background: Background, method: str) -> Iterator[Tables]:
    with FORMAT.creation(path) as database:
        spaces = map(_pack_ubms, [background.ubms, *background.folds])
        database.executemany("INSERT INTO spaces VALUES (?, ?)", enumerate(spaces))
        voices = map(_pack_pieces, background.voices)
        database.executemany("INSERT INTO voices VALUES (?, ?)", enumerate(voices))
        database.execute("INSERT INTO method VALUES (?)", [method])
        yield Tables(database)


def _pack_pieces(pieces: Voice) -> bytes:
    return pack(dict(zip(_numbered("piece", "banks"), itertools.chain(*pieces), strict=False)))


def _unpack_pieces(blob: bytes) -> Voice:
    arrays = unpack(blob, _numbered("piece"))
    count = sum(name.startswith("piece") for name in arrays)
    return [Piece(arrays[f"piece_{n}"], arrays.get(f"banks_{n}")) for n in range(count)]


def _pack_ubms(ubms: UBMs) -> bytes:
    arrays = (array for model in ubms.models for array in model.get_parameters())
    return pack(dict(zip(_numbered(*_PARAMETERS), arrays, strict=False)))


def _unpack_ubms(blob: bytes) -> UBMs:
    arrays = unpack(blob, _numbered(*_PARAMETERS))
    views = ([arrays[f"{name}_{n}"] for name in _PARAMETERS] for n in range(len(arrays) // 3))
    return UBMs(tuple(GMM(m.shape[0], m.shape[1], (w, m, v)) for w, m, v in views))


def _unpack_record(kind: type[_Record], blob: bytes) -> _Record:
    arrays = unpack(blob, ()).record(kind)
    return kind._make(array if array.ndim else array.item() for array in arrays)


def _numbered(*names: str) -> Iterator[str]:
    return (f"{name}_{n}" for n in itertools.count() for name in names)
