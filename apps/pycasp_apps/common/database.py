"""The applications' SQLite files: marked, versioned, and changed all or nothing.

Arrays are held as .npz archives, which have checksums and no pickle.
"""

import contextlib
import io
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PATIENCE_SECONDS = 120  # For another writer.


@dataclass(frozen=True)
class Format:
    noun: str
    """What users call such a file, as in "speaker store"."""
    maker: str
    """The command that makes one."""
    mark: bytes
    """Four bytes, for SQLite's application_id."""
    version: int
    schema: str

    @contextlib.contextmanager
    def transaction(self, path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Committed if the block ends well. SQLite's errors become ValueError or OSError."""
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no {self.noun} at {path}. Make one with `{self.maker}`."
            )
        address = f"{path.absolute().as_uri()}?mode=rw"  # Which never makes a file.
        with (
            self._explained(path),
            contextlib.closing(sqlite3.connect(address, PATIENCE_SECONDS, uri=True)) as database,
        ):
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if column(database, "PRAGMA application_id") != [int.from_bytes(self.mark, "big")]:
                raise sqlite3.DatabaseError("it lacks the mark of one")
            (version,) = column(database, "PRAGMA user_version")
            if version > self.version:
                raise ValueError(
                    f"{path} is {self._one} of format {version}, and this PyCASP reads format "
                    f"{self.version}. Upgrade PyCASP."
                )
            yield database
            database.commit()

    @contextlib.contextmanager
    def creation(self, path: Path) -> Iterator[sqlite3.Connection]:
        """A new database to fill. The file appears whole, and only where there was none."""
        self.check_vacant(path)
        with tempfile.TemporaryDirectory(prefix=".pycasp-", dir=path.absolute().parent) as folder:
            draft = Path(folder, "draft")
            with self._explained(path), contextlib.closing(sqlite3.connect(draft)) as database:
                database.execute(f"PRAGMA application_id = {int.from_bytes(self.mark, 'big')}")
                database.execute(f"PRAGMA user_version = {self.version}")
                database.executescript(self.schema)
                yield database
                database.commit()
            self.check_vacant(path)
            path.touch(exist_ok=False)  # Of two that race, this lets one through.
            # The journal of a file that was killed and then deleted would be played into this one.
            Path(f"{path}-journal").unlink(missing_ok=True)
            draft.replace(path)

    def check_vacant(self, path: Path) -> None:
        """Raise now what `creation` would raise later."""
        if path.exists() or path.is_symlink():
            raise FileExistsError(
                f"{path} already exists, and a new {self.noun} never replaces anything. "
                "Choose another name, or delete it yourself."
            )
        if not path.absolute().parent.is_dir():
            raise FileNotFoundError(
                f"There is no folder {path.parent} to put the {self.noun} in. Make it."
            )
        if not os.access(path.absolute().parent, os.W_OK):
            raise PermissionError(f"Cannot write in the folder {path.parent}. Choose another.")

    @property
    def _one(self) -> str:
        return f"{'an' if self.noun[0] in 'aeiou' else 'a'} {self.noun}"

    @contextlib.contextmanager
    def _explained(self, path: Path) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            said = str(error)
            if "locked" in said:
                raise OSError(
                    f"Another program is holding {path}. Try again when it ends."
                ) from error
            if any(cause in said for cause in ("readonly", "disk is full", "I/O", "unable to")):
                raise OSError(
                    f"Cannot use {path}: {error}. Check the free space, and the permissions of the "
                    "file and its folder."
                ) from error
            raise ValueError(
                f"{path} is damaged, or is not {self._one}: {error}. It has not been changed. "
                f"Restore a copy, or make a new one with `{self.maker}`."
            ) from error


def column(database: sqlite3.Connection, query: str) -> list[Any]:
    """The values that a query gives. In a sound file there is at least one."""
    if values := [value for (value,) in database.execute(query)]:
        return values
    raise sqlite3.DatabaseError("rows are missing")


def pack(arrays: Sequence[Any]) -> bytes:
    archive = io.BytesIO()
    np.savez(archive, *arrays)
    return archive.getvalue()


def unpack(blob: bytes) -> list[Any]:
    """Call it inside a transaction, which explains any damage."""
    try:
        with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
            return [archive[f"arr_{number}"] for number in range(len(archive.files))]
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise sqlite3.DatabaseError("some of its arrays cannot be read") from error
