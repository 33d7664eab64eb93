"""The applications' SQLite files: marked, versioned, and changed all or nothing.

Arrays are held by name in .npz archives, which have checksums and no pickle. A file of an older
format is read as it is, and is upgraded by the first change to it.
"""

import contextlib
import functools
import io
import os
import sqlite3
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote

import numpy as np

from pycasp import PyCASPWarning
from pycasp.io import FileStamp, file_stamp, file_stamps, is_hdfs

PATIENCE_SECONDS = 120  # How long to wait for another writer.

_EXTRACTOR = "CREATE TABLE extractor (name TEXT NOT NULL)"

Record = TypeVar("Record", bound=NamedTuple)
Kept = list[tuple[int, sqlite3.Connection]]
"""Connections that a server uses again, each with its file's inode."""


@dataclass(frozen=True)
class Format:
    """One kind of file, such as the speaker store: its schema, its version and its migrations."""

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
    """The name of the features in files of format 1, which did not store that name."""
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
    """A URI that opens the file, and never creates one.

    Even the slashes are quoted, or SQLite would refuse the server's name in a Windows network path.
    """
    return f"file:{quote(os.fsencode(path), safe='')}?mode=rw"


def _close_to_others(path: Path) -> None:
    """Earlier releases let everyone read. The group keeps its access, which may be meant."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IRWXO:
        with contextlib.suppress(OSError):  # Only the owner may, and not on every file system.
            path.chmod(mode & ~stat.S_IRWXO)


def _publish(draft: Path, path: Path) -> None:
    """Give the draft its name. If two processes race, the second gets FileExistsError."""
    try:
        path.hardlink_to(draft)
    except FileExistsError:
        raise
    except OSError:  # FAT has no links. There the file is empty for a moment.
        path.touch(exist_ok=False)
        draft.replace(path)


def version_of(database: sqlite3.Connection) -> int:
    """The file's version. In a transaction that only reads, an old file keeps its old version."""
    return int(column(database, "PRAGMA user_version")[0])


def column(database: sqlite3.Connection, query: str) -> list[Any]:
    """The values that a query gives. A file with none is damaged."""
    if values := [value for (value,) in database.execute(query)]:
        return values
    raise sqlite3.DatabaseError("rows are missing")


class Arrays(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise sqlite3.DatabaseError(f"it lacks the array {name}")

    def record(self, kind: type[Record], prefix: str = "") -> Record:
        """A named tuple, with each field taken from the array of that name."""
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


# The table of a collection's files: where each lies, whether it has changed, and if it is gone.
# Paths are stored relative to the database's own folder, and that folder is stored too. So a
# database can be moved with its files or without them.

COLUMNS = "path BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, modified_ns INTEGER NOT NULL"
"""The columns that an application's table needs. A path is the system's bytes, with slashes."""

SCHEMA = (
    "CREATE TABLE home (folder BLOB NOT NULL)",  # Where the database was when paths were written.
    "CREATE TABLE roots (path BLOB NOT NULL UNIQUE)",  # The folders that were named to be indexed.
    # The folders above the files, by absolute path, and whether a disk was mounted at each.
    "CREATE TABLE folders (path BLOB PRIMARY KEY, is_mount INTEGER NOT NULL)",
)

_UNKNOWN = FileStamp(-1, -1)
_FILES_TRIED = 1000


class Entry(NamedTuple):
    source: Path | str
    path: bytes
    """As it is stored."""
    stamp: FileStamp
    is_outdated: bool = False
    """It has not changed, but an earlier release kept too little of it."""

    @property
    def values(self) -> tuple[bytes, int, int]:
        """For `COLUMNS`."""
        return self.path, *self.stamp


class FileTable:
    """The files in the table `name`, which has `COLUMNS`. It lasts for one transaction."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self._name = database, name
        (file,) = self._column("SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE seq = 0")
        self._folder = Path(os.fsdecode(file)).resolve().parent
        has_home = self._column("SELECT 1 FROM sqlite_master WHERE name = 'home'")
        homes = self._column("SELECT folder FROM home") if has_home else []
        self._home = Path(os.fsdecode(homes[0])) if homes else None
        self._real = functools.cache(Path.resolve)
        self._relative = functools.cache(lambda folder: Path(os.path.relpath(folder, self._folder)))

    def absolute(self, stored: bytes) -> str:
        """The file's path. After a move, it is sought from the database's new and old folders."""
        if is_hdfs(path := os.fsdecode(stored)):
            return path
        here = os.path.normpath(self._folder / path)
        if self._home in (None, self._folder) or os.path.lexists(here):
            return here
        # A file that is missing from a collection that came along has been deleted from it.
        roots = self._came_along
        if next((roots[above] for above in Path(here).parents if above in roots), False):
            return here
        return min(os.path.normpath(self._home / path), here, key=_depth_missing)

    def stored(self, source: Path | str) -> bytes:
        """Links to folders are followed, so that a file has one path. Its own name is kept."""
        if is_hdfs(source):
            return os.fsencode(source)
        file = Path(source).absolute()
        return os.fsencode((self._relative(self._real(file.parent)) / file.name).as_posix())

    def paths(self) -> dict[bytes, str]:
        """Each stored path, and its absolute one."""
        return {p: self.absolute(p) for p in self._column(f"SELECT path FROM {self._name}")}

    def prepare(self, named: Iterable[Path | str], sources: Iterable[Path | str]) -> None:
        """Begin an update with the `sources`, which lie in the paths that the user `named`."""
        if self._home != self._folder:
            self._move_home()
        roots = [Path(path).resolve() for path in named if _is_folder(path)]
        self._each("REPLACE INTO roots VALUES (?)", map(self._of_folder, roots))
        found = {Path(file).absolute().parent for file in sources if not is_hdfs(file)}
        real = map(self._real, filter(_is_folder, found))
        folders = {above for each in real for above in [each, *each.parents]}
        rows = ((os.fsencode(folder), os.path.ismount(folder)) for folder in folders)
        self._database.executemany("REPLACE INTO folders VALUES (?, ?)", rows)

    def changed(
        self, sources: Sequence[Path | str], outdated: str = "FALSE"
    ) -> tuple[list[Entry], int]:
        """The sources that are new or have changed, each once, and the number of the others.

        The list ends with every file that is still there and whose row meets the SQL condition
        `outdated`.

        Stamps are taken first, so a file that changes while it is read is read again next time.
        """
        rows = self._database.execute(f"SELECT path, size, modified_ns FROM {self._name}")
        known = {path: (size, modified) for path, size, modified in rows}
        found = {self.stored(source): source for source in sources}
        entries = [
            Entry(source, path, own or _UNKNOWN)
            for (path, source), own in zip(found.items(), file_stamps(found.values()), strict=True)
            if own is None or known.get(path) != own
        ]
        wanted = {entry.path for entry in entries}
        older = self._column(f"SELECT path FROM {self._name} WHERE {outdated} ORDER BY path")
        for path in (path for path in older if path not in wanted):
            file = self.absolute(path)
            if own := file_stamp(
                source := found.get(path) or (file if is_hdfs(file) else Path(file))
            ):
                entries.append(Entry(source, path, own, is_outdated=True))
        return entries, len(found.keys() - {entry.path for entry in entries})

    def is_missing(self, stored: bytes) -> bool:
        try:
            if not is_hdfs(path := self.absolute(stored)):
                Path(path).stat()
        except OSError as error:  # One that is forbidden, or on a failing disk, may yet come back.
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def prune(self, *, force: bool) -> int:
        """Forget the deleted files, or with `force` all the missing ones, and return their number.

        A file is only away, and is kept, if its disk is not mounted or the folder in which it was
        indexed is missing or empty.
        """
        paths = self.paths()
        missing = [path for path in paths if self.is_missing(path)]
        if missing and len(missing) == len(paths) and not force:
            raise FileNotFoundError(
                f"Nothing was pruned, because every file is missing, such as {paths[missing[0]]}. "
                "Connect their disk, or index the folder that they are in now."
            )
        away = {} if force else self._away(missing)
        if away:
            warnings.warn(
                f"{min(away.values())} is missing or empty, as if its disk were unplugged, so "
                f"{len(away):,} of the missing files are kept. If they are gone for good, add "
                "--force.",
                PyCASPWarning,
                stacklevel=4,
            )
        self.forget(path for path in missing if path not in away)
        return len(missing) - len(away)

    def forget(self, stored: Iterable[bytes]) -> None:
        self._each(f"DELETE FROM {self._name} WHERE path = ?", stored)

    def _away(self, missing: Iterable[bytes]) -> dict[bytes, Path]:
        """Each of these files that vanished with a whole disk or root, and that disk or root."""
        roots, rows = self.roots(), self._database.execute("SELECT * FROM folders")
        was_mount = {Path(os.fsdecode(path)): is_mount for path, is_mount in rows}

        @functools.cache
        def lost_above(folder: Path) -> Path | None:
            above = [folder, *folder.parents]
            for each in above:
                if was_mount.get(each) and not os.path.ismount(each):
                    return each
            root = next((each for each in above if each in roots), None)
            if root is None and folder in was_mount and _is_folder(folder):
                return None  # Its files were named one by one, and its disk is there.
            return None if _has_entries(root or folder) else root or folder

        places = {path: lost_above(Path(self.absolute(path)).parent) for path in missing}
        return {path: place for path, place in places.items() if place}

    @functools.cached_property
    def _came_along(self) -> dict[Path, bool]:
        """After a move, each root's place from the new folder, and whether its files are there."""
        found, query = {}, f"SELECT path FROM {self._name} WHERE path > ? AND path < ? LIMIT ?"
        for root in self._column("SELECT path FROM roots"):
            prefix = b"" if root == b"." else root + b"/"
            rows = self._database.execute(query, [prefix, prefix + b"\xff", _FILES_TRIED])
            files = (self._folder / os.fsdecode(path) for (path,) in rows)
            place = Path(os.path.normpath(self._folder / os.fsdecode(root)))
            found[place] = any(map(os.path.lexists, files))
        return found

    def _move_home(self) -> None:
        """Write every path afresh, from the folder that the database is in now."""
        rows = self._database.execute(f"SELECT rowid, path FROM {self._name}").fetchall()
        places = ((self.stored(self.absolute(path)), path, row) for row, path in rows)
        moved = [(new, row) for new, old, row in places if new != old]
        roots = [self._of_folder(root) for root in self.roots()]
        self._database.execute("DELETE FROM roots")
        self._each("REPLACE INTO roots VALUES (?)", roots)
        # First to values that no path can have, since one may be taking another's place.
        update = f"UPDATE OR REPLACE {self._name} SET path = ? WHERE rowid = ?"
        self._database.executemany(update, [*((row, row) for _, row in moved), *moved])
        self._database.execute("DELETE FROM home")
        self._database.execute("INSERT INTO home VALUES (?)", [os.fsencode(self._folder)])
        self._home = self._folder

    def roots(self) -> set[Path]:
        """The folders that were named. After a move, one that lacks its files is another folder."""
        found = set()
        for root in self._column("SELECT path FROM roots"):
            found.add(place := Path(self.absolute(root)))
            if self._home not in (None, self._folder) and not self._came_along.get(place, True):
                found.add(Path(os.path.normpath(self._home / os.fsdecode(root))))
        return found

    def _of_folder(self, folder: Path) -> bytes:
        return os.fsencode(self._relative(folder).as_posix())

    def _column(self, query: str) -> list[bytes]:
        return [value for (value,) in self._database.execute(query)]

    def _each(self, statement: str, values: Iterable[object]) -> None:
        self._database.executemany(statement, ([value] for value in values))


def _is_folder(path: Path | str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path's raises if the name is too long.)


def _depth_missing(path: str) -> int:
    return sum(not os.path.lexists(folder) for folder in [Path(path), *Path(path).parents])


def _has_entries(folder: Path) -> bool:
    try:
        return any(not entry.name.startswith(".") for entry in folder.iterdir())
    except OSError:
        return False
