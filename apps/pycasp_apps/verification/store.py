"""The store: one SQLite file, whose transactions make a write all or nothing, one at a time.

Arrays are held as .npz archives, which have checksums and no pickle. The speech itself is kept
beside the models, as cepstra, so a later release can train better ones without the audio.
"""

import contextlib
import hashlib
import io
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pycasp import GMM
from pycasp_apps.verification.background import Background
from pycasp_apps.verification.pieces import Piece, seconds_in
from pycasp_apps.verification.supervectors import Space
from pycasp_apps.verification.voiceprint import Voiceprint

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"PCsv", "big")
PATIENCE_SECONDS = 120  # For another writer, who needs a second or so for each speaker.

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE spaces (number INTEGER PRIMARY KEY, models BLOB NOT NULL);  -- From 1, the folds.
CREATE TABLE voices (number INTEGER PRIMARY KEY, pieces BLOB NOT NULL);
CREATE TABLE speakers (name TEXT PRIMARY KEY, seconds REAL NOT NULL, voiceprint BLOB NOT NULL);
CREATE TABLE clips (name TEXT, digest TEXT, pieces BLOB NOT NULL, PRIMARY KEY (name, digest));
"""
_MAIN_MODELS = "SELECT models FROM spaces WHERE number = 0"


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute, self._identity = path, path.absolute(), b""
        with self._transaction() as database:
            (self.n_voices,) = database.execute("SELECT count(*) FROM voices").fetchone()
            (self._identity,) = _column(database, _MAIN_MODELS)
            self.space = _space(self._identity)

    def background(self) -> Background:
        with self._transaction() as database:
            voices = _column(database, "SELECT pieces FROM voices ORDER BY number")
            _, *folds = _column(database, "SELECT models FROM spaces ORDER BY number")
            return Background(list(map(_unpack, voices)), self.space, list(map(_space, folds)))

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
                row = name, digest, _pack(clip)
                database.execute("INSERT OR IGNORE INTO clips VALUES (?, ?, ?)", row)
            kept = database.execute(
                "SELECT pieces FROM clips WHERE name = ? ORDER BY digest", [name]
            )
            pieces = [piece for (blob,) in kept for piece in _unpack(blob)]
            speaker = name, seconds_in(pieces), _pack(train(pieces))
            database.execute("INSERT OR REPLACE INTO speakers VALUES (?, ?, ?)", speaker)

    def remove(self, name: str) -> None:
        with self._transaction(write=True) as database:
            database.execute("DELETE FROM clips WHERE name = ?", [name])
            database.execute("DELETE FROM speakers WHERE name = ?", [name])

    @contextlib.contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        if not self._absolute.is_file():
            raise FileNotFoundError(
                f"There is no speaker store at {self.path}. Make one with `pycasp verify init`."
            )
        address = f"{self._absolute.as_uri()}?mode=rw"  # Which never makes a file.
        with (
            _explained(self.path),
            contextlib.closing(sqlite3.connect(address, PATIENCE_SECONDS, uri=True)) as database,
        ):
            database.execute("PRAGMA secure_delete = ON")  # A voice that is removed is wiped.
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            self._check(database, thoroughly=write)
            yield database
            database.commit()

    def _check(self, database: sqlite3.Connection, *, thoroughly: bool) -> None:
        if _column(database, "PRAGMA application_id") != [APPLICATION_ID]:
            raise sqlite3.DatabaseError("it lacks a store's mark")
        (version,) = _column(database, "PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} is a store of format {version}, and this PyCASP reads format "
                f"{FORMAT_VERSION}. Upgrade PyCASP."
            )
        if self._identity and _column(database, _MAIN_MODELS) != [self._identity]:
            raise ValueError(f"{self.path} has been replaced by another store. Open it again.")
        if thoroughly and _column(database, "PRAGMA integrity_check") != ["ok"]:
            raise sqlite3.DatabaseError("it fails SQLite's integrity check")


def check_vacant(path: Path) -> None:
    """Raise now what `create` would raise after the training."""
    if path.exists() or path.is_symlink():
        raise FileExistsError(
            f"{path} already exists, and a new store never replaces anything. "
            "Choose another name, or delete it yourself."
        )
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to put the store in. Make it.")
    if not os.access(path.absolute().parent, os.W_OK):
        raise PermissionError(f"Cannot write in the folder {path.parent}. Choose another.")


def create(path: Path, background: Background) -> None:
    """The file appears whole, and only where there was none."""
    with tempfile.TemporaryDirectory(prefix=".pycasp-", dir=path.absolute().parent) as folder:
        draft = Path(folder, "store")
        with _explained(path), contextlib.closing(sqlite3.connect(draft)) as database:
            database.executescript(_SCHEMA)
            spaces = map(_pack_space, [background.space, *background.folds])
            database.executemany("INSERT INTO spaces VALUES (?, ?)", enumerate(spaces))
            voices = map(_pack, background.voices)
            database.executemany("INSERT INTO voices VALUES (?, ?)", enumerate(voices))
            database.commit()
        check_vacant(path)
        path.touch(exist_ok=False)  # Of two that race, this lets one through.
        # The journal of a store that was killed and then deleted would be played into this one.
        Path(f"{path}-journal").unlink(missing_ok=True)
        draft.replace(path)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if "locked" in str(error):
            raise OSError(f"Another program is holding {path}. Try again when it ends.") from error
        if any(cause in str(error) for cause in ("readonly", "disk is full", "I/O", "unable to")):
            raise OSError(
                f"Cannot use {path}: {error}. Check the free space, and the permissions of the "
                "file and its folder."
            ) from error
        raise ValueError(
            f"{path} is damaged, or is not a speaker store: {error}. It has not been changed. "
            "Restore a copy, or make a new store with `pycasp verify init`."
        ) from error


def _column(database: sqlite3.Connection, query: str) -> list[Any]:
    if values := [value for (value,) in database.execute(query)]:
        return values
    raise sqlite3.DatabaseError("rows are missing")


def _pack(arrays: Sequence[Any]) -> bytes:
    archive = io.BytesIO()
    np.savez(archive, *arrays)
    return archive.getvalue()


def _unpack(blob: bytes) -> list[Any]:
    try:
        with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
            return [archive[f"arr_{number}"] for number in range(len(archive.files))]
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise sqlite3.DatabaseError("some of its arrays cannot be read") from error


def _pack_space(space: Space) -> bytes:
    return _pack([array for model in space.models for array in model.get_parameters()])


def _space(blob: bytes) -> Space:
    arrays = _unpack(blob)
    views = zip(arrays[0::3], arrays[1::3], arrays[2::3], strict=True)
    return Space(tuple(GMM(m.shape[0], m.shape[1], (w, m, v)) for w, m, v in views))


def _voiceprint(blob: bytes) -> Voiceprint:
    direction, mean, deviation, centre, n_pieces = _unpack(blob)
    return Voiceprint(direction, float(mean), float(deviation), centre, int(n_pieces))
