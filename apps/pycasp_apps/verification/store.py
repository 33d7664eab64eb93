"""The store: one SQLite file, whose transactions make a write all or nothing, one at a time.

The speech itself is kept beside the models, as cepstra, so a later release can train better ones
without the audio.
"""

import contextlib
import hashlib
import itertools
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pycasp import GMM
from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.verification.background import Background
from pycasp_apps.verification.pieces import Piece, seconds_in
from pycasp_apps.verification.supervectors import Space
from pycasp_apps.verification.voiceprint import Voiceprint

_SCHEMA = """
CREATE TABLE spaces (number INTEGER PRIMARY KEY, models BLOB NOT NULL);  -- From 1, the folds.
CREATE TABLE voices (number INTEGER PRIMARY KEY, pieces BLOB NOT NULL);
CREATE TABLE speakers (name TEXT PRIMARY KEY, seconds REAL NOT NULL, voiceprint BLOB NOT NULL);
CREATE TABLE clips (name TEXT, digest TEXT, pieces BLOB NOT NULL, PRIMARY KEY (name, digest));
"""
FORMAT = Format(
    "speaker store",
    "pycasp verify init",
    b"PCsv",
    version=2,
    schema=_SCHEMA,
    extractor="voice-cepstra-1",
    extractor_in_1="voice-cepstra-1",
    migrations={},
)
_VOICEPRINT_IN_1 = "direction", "mean", "deviation", "centre", "n_pieces"
_PARAMETERS = "weights", "means", "covars"
_MAIN_MODELS = "SELECT models FROM spaces WHERE number = 0"


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(self, path: Path) -> None:
        self.path, self._identity = path.absolute(), b""
        with self._transaction() as database:
            (self.n_voices,) = database.execute("SELECT count(*) FROM voices").fetchone()
            (self._identity,) = column(database, _MAIN_MODELS)
            self.space = _space(self._identity)

    def background(self) -> Background:
        with self._transaction() as database:
            voices = column(database, "SELECT pieces FROM voices ORDER BY number")
            _, *folds = column(database, "SELECT models FROM spaces ORDER BY number")
            return Background(list(map(_pieces, voices)), self.space, list(map(_space, folds)))

    def seconds(self) -> dict[str, float]:
        with self._transaction() as database:
            return dict(database.execute("SELECT name, seconds FROM speakers ORDER BY name"))

    def voiceprints(self) -> dict[str, Voiceprint]:
        with self._transaction() as database:
            rows = database.execute("SELECT name, voiceprint FROM speakers ORDER BY name")
            return {name: _voiceprint(blob) for name, blob in rows}

    def add(
        self, name: str, clips: Sequence[list[Piece]], train: Callable[[list[Piece]], Voiceprint]
    ) -> None:
        """Keep the clips that are new, and `train` on all that the speaker then has."""
        with self._transaction(write=True) as database:
            for clip in clips:
                digest = hashlib.sha256(np.concatenate(clip).tobytes()).hexdigest()
                row = name, digest, _pack_pieces(clip)
                database.execute("INSERT OR IGNORE INTO clips VALUES (?, ?, ?)", row)
            kept = database.execute(
                "SELECT pieces FROM clips WHERE name = ? ORDER BY digest", [name]
            )
            pieces = [piece for (blob,) in kept for piece in _pieces(blob)]
            speaker = name, seconds_in(pieces), pack(train(pieces)._asdict())
            database.execute("INSERT OR REPLACE INTO speakers VALUES (?, ?, ?)", speaker)

    def remove(self, name: str) -> None:
        with self._transaction(write=True) as database:
            database.execute("DELETE FROM clips WHERE name = ?", [name])
            database.execute("DELETE FROM speakers WHERE name = ?", [name])

    @contextlib.contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with FORMAT.transaction(self.path, write=write) as database:
            database.execute("PRAGMA secure_delete = ON")  # A voice that is removed is wiped.
            if self._identity and column(database, _MAIN_MODELS) != [self._identity]:
                raise ValueError(f"{self.path} has been replaced by another store. Open it again.")
            if write and column(database, "PRAGMA integrity_check") != ["ok"]:
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")
            yield database


def create(path: Path, background: Background) -> None:
    with FORMAT.creation(path) as database:
        spaces = map(_pack_space, [background.space, *background.folds])
        database.executemany("INSERT INTO spaces VALUES (?, ?)", enumerate(spaces))
        voices = map(_pack_pieces, background.voices)
        database.executemany("INSERT INTO voices VALUES (?, ?)", enumerate(voices))


def _pack_pieces(pieces: Sequence[Piece]) -> bytes:
    return pack(dict(zip(_numbered("piece"), pieces, strict=False)))


def _pieces(blob: bytes) -> list[Piece]:
    arrays = unpack(blob, _numbered("piece"))
    return [arrays[name] for name in itertools.islice(_numbered("piece"), len(arrays))]


def _pack_space(space: Space) -> bytes:
    arrays = (array for model in space.models for array in model.get_parameters())
    return pack(dict(zip(_numbered(*_PARAMETERS), arrays, strict=False)))


def _space(blob: bytes) -> Space:
    arrays = unpack(blob, _numbered(*_PARAMETERS))
    views = ([arrays[f"{name}_{n}"] for name in _PARAMETERS] for n in range(len(arrays) // 3))
    return Space(tuple(GMM(m.shape[0], m.shape[1], (w, m, v)) for w, m, v in views))


def _voiceprint(blob: bytes) -> Voiceprint:
    direction, mean, deviation, centre, n_pieces = unpack(blob, _VOICEPRINT_IN_1).record(Voiceprint)
    return Voiceprint(direction, float(mean), float(deviation), centre, int(n_pieces))


def _numbered(*names: str) -> Iterator[str]:
    return (f"{name}_{n}" for n in itertools.count() for name in names)
