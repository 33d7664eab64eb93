"""The table of a collection's files: where each lies, whether it has changed, and if it is gone.

Paths are stored from the database's own folder, and that folder is stored too. So a database can be
moved with its files or without them.
"""

import functools
import os
import sqlite3
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import PyCASPWarning
from pycasp.io import Stamp, is_hdfs, stamp, stamps

COLUMNS = "path BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, modified_ns INTEGER NOT NULL"
"""Those of an application's table. A path is the file system's own bytes, with slashes."""

SCHEMA = (
    "CREATE TABLE home (folder BLOB NOT NULL)",  # Where the database was when paths were written.
    "CREATE TABLE roots (path BLOB NOT NULL UNIQUE)",  # The folders that were named to be indexed.
    # Those above the files, by absolute path, and whether a disk was mounted there.
    "CREATE TABLE folders (path BLOB PRIMARY KEY, is_mount INTEGER NOT NULL)",
)

_UNKNOWN = Stamp(-1, -1)
_FILES_TRIED = 1000


class Entry(NamedTuple):
    source: Path | str
    path: bytes
    """As it is stored."""
    stamp: Stamp
    is_outdated: bool = False
    """It has not changed, but an earlier release kept too little of it."""

    @property
    def values(self) -> tuple[bytes, int, int]:
        """For `COLUMNS`."""
        return self.path, *self.stamp


class FileTable:
    """For the length of one transaction. `name` is that of a table with `COLUMNS`."""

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
        """After a move, its place from the new folder or the old: the one more nearly there."""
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
        """Begin an update with these files, which were found in those `named` by the user."""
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
        """Those that are new or have changed, each once, and how many others there are. After them
        comes every file that is still there and whose row meets the SQL condition `outdated`.

        Stamps are taken first, so a file that changes while it is read is read again next time.
        """
        rows = self._database.execute(f"SELECT path, size, modified_ns FROM {self._name}")
        known = {path: (size, modified) for path, size, modified in rows}
        found = {self.stored(source): source for source in sources}
        entries = [
            Entry(source, path, own or _UNKNOWN)
            for (path, source), own in zip(found.items(), stamps(found.values()), strict=True)
            if own is None or known.get(path) != own
        ]
        wanted = {entry.path for entry in entries}
        older = self._column(f"SELECT path FROM {self._name} WHERE {outdated} ORDER BY path")
        for path in (path for path in older if path not in wanted):
            file = self.absolute(path)
            if own := stamp(source := found.get(path) or (file if is_hdfs(file) else Path(file))):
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
        """Forget the files that were deleted, or with `force` all that are missing. How many.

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
        """Those of these files that went with a whole disk or root, and which that is."""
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
        """The folders that were named. After a move, one without its files is a namesake."""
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
