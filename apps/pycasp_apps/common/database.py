"""The applications' SQLite files: marked, versioned, and changed all or nothing.

Arrays are held by name in .npz archives, which have checksums and no pickle. A file of an older
format is read as it is, and is upgraded by the first change to it.
"""

import contextlib
import io
import os
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote

import numpy as np

PATIENCE_SECONDS = 120  # For another writer.

_EXTRACTOR = "CREATE TABLE extractor (name TEXT NOT NULL)"

Record = TypeVar("Record", bound=NamedTuple)
Kept = list[tuple[int, sqlite3.Connection]]
"""Connections that a server uses again, each with its file's inode."""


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
    extractor: str
    """The name of the features that are stored. Any change to them needs a new one."""
    extractor_in_1: str
    """Format 1 did not say. Until it is upgraded, a file may still hold these."""
    migrations: Mapping[int, Sequence[str | Callable[[sqlite3.Connection], None]]]
    """By version, the statements and the functions that lead to the next."""
    is_private: bool = False
    """Whether a new file is for its owner alone. SQLite gives a journal its file's permissions."""

    @contextlib.contextmanager
    def transaction(
        self, path: Path, *, write: bool = False, kept: Kept | None = None
    ) -> Iterator[sqlite3.Connection]:
        """Committed if the block ends well. SQLite's errors become ValueError or OSError."""
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no {self.noun} at {path}. Make one with `{self.maker}`."
            )
        with self._explained(path), _connection(path, kept) as database:
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if column(database, "PRAGMA application_id") != [int.from_bytes(self.mark, "big")]:
                raise sqlite3.DatabaseError("it lacks the mark of one")
            version = version_of(database)
            if version > self.version:
                raise ValueError(
                    f"{path} is {self._one} of format {version}, and this PyCASP reads format "
                    f"{self.version}. Upgrade PyCASP."
                )
            self._check_extractor(path, database, version)
            if write and self.is_private:
                _close_to_others(path)
            if write and version < self.version:
                self._upgrade(database, version)
            yield database
            database.commit()

    def is_of(self, path: Path) -> bool:
        """Whether the file has this format's mark."""
        if not (path.is_file() and os.access(path, os.R_OK)):
            return False
        with path.open("rb") as file:
            header = file.read(72)
        return header.startswith(b"SQLite format 3") and header[68:] == self.mark

    def ensure(self, path: Path) -> None:
        """Make an empty one, unless there is a file. Any number of processes may race to do so."""
        if not path.is_file():
            try:
                with self.creation(path):
                    pass
            except FileExistsError:
                if not path.is_file():
                    raise

    @contextlib.contextmanager
    def creation(self, path: Path) -> Iterator[sqlite3.Connection]:
        """A new database to fill. The file appears whole, and only where there was none."""
        self.check_vacant(path)
        # The journal of a file that was killed and then deleted would be played into this one.
        Path(f"{path}-journal").unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pycasp-", dir=path.absolute().parent) as folder:
            (draft := Path(folder, "draft")).touch(0o600 if self.is_private else 0o644)
            with self._explained(path), contextlib.closing(sqlite3.connect(draft)) as database:
                self._fill(database)
                yield database
                database.commit()
            self.check_vacant(path)
            _publish(draft, path)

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

    def _fill(self, database: sqlite3.Connection) -> None:
        database.executescript(f"{_EXTRACTOR}; {self.schema}")
        database.execute("INSERT INTO extractor VALUES (?)", [self.extractor])
        database.execute(f"PRAGMA application_id = {int.from_bytes(self.mark, 'big')}")
        database.execute(f"PRAGMA user_version = {self.version}")

    def _upgrade(self, database: sqlite3.Connection, version: int) -> None:
        if version == 1:
            database.execute(_EXTRACTOR)
            database.execute("INSERT INTO extractor VALUES (?)", [self.extractor_in_1])
        for older in range(version, self.version):
            for step in self.migrations.get(older, ()):
                if callable(step):
                    step(database)
                else:
                    database.execute(step)
        database.execute(f"PRAGMA user_version = {self.version}")

    def _check_extractor(self, path: Path, database: sqlite3.Connection, version: int) -> None:
        found = self.extractor_in_1
        if version > 1:
            found = column(database, "SELECT name FROM extractor")[0]
        if found not in (self.extractor, version < self.version and self.extractor_in_1):
            raise ValueError(
                f"{path} holds the features {found!r}, and this PyCASP makes {self.extractor!r}. "
                f"Use the release that made it, or make a new one with `{self.maker}`."
            )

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


@contextlib.contextmanager
def _connection(path: Path, kept: Kept | None) -> Iterator[sqlite3.Connection]:
    inode, database = path.stat().st_ino, None
    with contextlib.suppress(IndexError):
        own, database = (kept or []).pop()
        if own != inode:  # The file has been made anew.
            database.close()
            database = None
    database = database or sqlite3.connect(
        _address(path.absolute()), timeout=PATIENCE_SECONDS, uri=True, check_same_thread=False
    )
    with contextlib.ExitStack() as stack:
        stack.callback(database.close)
        yield database
        if kept is not None:
            stack.pop_all()
            kept.append((inode, database))


def _address(path: PurePath) -> str:
    """One that never makes a file. Even its slashes are quoted, so that SQLite gets the path as it
    is. In the usual form, it would refuse the server's name in a Windows network path."""
    return f"file:{quote(os.fsencode(path), safe='')}?mode=rw"


def _close_to_others(path: Path) -> None:
    """Earlier releases let everyone read. The group keeps its access, which may be meant."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IRWXO:
        with contextlib.suppress(OSError):  # Only the owner may, and not on every file system.
            path.chmod(mode & ~stat.S_IRWXO)


def _publish(draft: Path, path: Path) -> None:
    """Of two that race, this lets one through, and raises FileExistsError for the other."""
    try:
        path.hardlink_to(draft)
    except FileExistsError:
        raise
    except OSError:  # FAT has no links. There the file is empty for a moment.
        path.touch(exist_ok=False)
        draft.replace(path)


def version_of(database: sqlite3.Connection) -> int:
    """Inside a transaction that only reads, it may be older than its format's."""
    return int(column(database, "PRAGMA user_version")[0])


def column(database: sqlite3.Connection, query: str) -> list[Any]:
    """The values that a query gives. In a sound file there is at least one."""
    if values := [value for (value,) in database.execute(query)]:
        return values
    raise sqlite3.DatabaseError("rows are missing")


class Arrays(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise sqlite3.DatabaseError(f"it lacks the array {name}")

    def record(self, kind: type[Record], prefix: str = "") -> Record:
        """With each field from the array of its name."""
        return kind._make(self[prefix + name] for name in kind._fields)


def pack(arrays: Mapping[str, Any]) -> bytes:
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    return archive.getvalue()


def unpack(blob: bytes, order_in_1: Iterable[str]) -> Arrays:
    """Format 1 numbered its arrays, and `order_in_1` names those. They are never written again.

    Call it inside a transaction, which explains any damage.
    """
    try:
        with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
            if "arr_0" not in archive:
                return Arrays(archive)
            numbered = (archive[f"arr_{number}"] for number in range(len(archive.files)))
            return Arrays(zip(order_in_1, numbered, strict=False))
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise sqlite3.DatabaseError("some of its arrays cannot be read") from error
