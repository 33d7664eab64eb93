"""The index's SQLite file.

Each video is committed as it is finished, so a kill loses only those in hand. A change to the
videos drops the vocabulary in the same transaction, so one that is there is never out of date.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.common.files import is_hdfs
from pycasp_apps.events.batch import Running
from pycasp_apps.events.soundtrack import Passages, Sounds, Soundtrack, soundtrack
from pycasp_apps.events.vocabulary import Vocabulary

_SCHEMA = """
-- A path is the file system's own bytes. The stamp tells whether the file has changed.
CREATE TABLE videos (path BLOB NOT NULL UNIQUE, stamp TEXT NOT NULL, soundtrack BLOB NOT NULL);
CREATE TABLE vocabulary (words_asked_for INTEGER, arrays BLOB);  -- One row.
INSERT INTO vocabulary VALUES (NULL, NULL);
"""
FORMAT = Format("event index", "pycasp events index", b"PCei", 1, _SCHEMA)

Videos = Iterator[tuple[str, Soundtrack]]
Result = TypeVar("Result")


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        if create and not path.is_file():
            with FORMAT.creation(path):
                pass
        with FORMAT.transaction(path):
            self.path = path.absolute()

    def stamps(self) -> dict[str, str]:
        """By name, in order."""
        with FORMAT.transaction(self.path) as database:
            rows = database.execute("SELECT path, stamp FROM videos ORDER BY path")
            return {os.fsdecode(path): stamp for path, stamp in rows}

    def add(self, sources: Sequence[Path | str], running: Running) -> int:
        """Index those that are new or have changed, and say how many that was."""
        known = self.stamps()
        stamps = {source: _stamp(source) for source in {_name(s): s for s in sources}.values()}
        wanted = [source for source, stamp in stamps.items() if known.get(_name(source)) != stamp]
        n_added = 0
        for k, (sounds, passages) in running.results(soundtrack, wanted):
            row = os.fsencode(_name(wanted[k])), stamps[wanted[k]], pack([*sounds, *passages])
            with FORMAT.transaction(self.path, write=True) as database:
                database.execute("INSERT OR REPLACE INTO videos VALUES (?, ?, ?)", row)
                database.execute("UPDATE vocabulary SET arrays = NULL")
            n_added += 1
        with FORMAT.transaction(self.path, write=True) as database:
            _keep_vocabulary(database)
        return n_added

    def remove(self, paths: Collection[Path | str]) -> int:
        """Forget these videos, and all below these folders, and say how many that was."""
        known, names = self.stamps(), set()
        for top in map(_name, paths):
            folder = f"{top.removesuffix('/')}/"
            if not (found := {name for name in known if name == top or name.startswith(folder)}):
                raise ValueError(f"{top} is not in the index {self.path}. Nothing was removed.")
            names |= found
        with FORMAT.transaction(self.path, write=True) as database:
            rows = [[os.fsencode(name)] for name in names]
            database.executemany("DELETE FROM videos WHERE path = ?", rows)
            database.execute("UPDATE vocabulary SET arrays = NULL")
            _keep_vocabulary(database)
        return len(names)

    def relearn(self, n_words: int | None) -> int:
        """The number of words that are learned."""
        with FORMAT.transaction(self.path, write=True) as database:
            database.execute("UPDATE vocabulary SET words_asked_for = ?, arrays = NULL", [n_words])
            vocabulary = _keep_vocabulary(database)
        return len(vocabulary.centres) if vocabulary else 0

    def read(self, reader: Callable[[Vocabulary, Videos], Result]) -> Result:
        """What `reader` makes of the videos, which come one at a time."""
        with FORMAT.transaction(self.path) as database:
            if vocabulary := _kept_vocabulary(database) or _new_vocabulary(database):
                return reader(vocabulary, _videos(database))
        raise ValueError(f"{self.path} holds no videos. Add some with `{FORMAT.maker}`.")


def _videos(database: sqlite3.Connection) -> Videos:
    """In the order of their paths, so the order in which they were added changes nothing."""
    for path, blob in database.execute("SELECT path, soundtrack FROM videos ORDER BY path"):
        *sounds, spans, textures = unpack(blob)
        yield os.fsdecode(path), Soundtrack(Sounds(*sounds), Passages(spans, textures))


def _kept_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    blob = column(database, "SELECT arrays FROM vocabulary")[0]
    return None if blob is None else Vocabulary(*unpack(blob))


def _new_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    if column(database, "SELECT count(*) FROM videos") == [0]:
        return None
    n_words = column(database, "SELECT words_asked_for FROM vocabulary")[0]
    return Vocabulary.learn((video for _, video in _videos(database)), n_words)


def _keep_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    vocabulary = _kept_vocabulary(database)
    if vocabulary is None and (vocabulary := _new_vocabulary(database)):
        database.execute("UPDATE vocabulary SET arrays = ?", [pack(vocabulary)])
    return vocabulary


def _name(source: Path | str) -> str:
    """Absolute. Links are kept, since their names are those that the user knows."""
    return str(source) if is_hdfs(source) else os.path.abspath(source)  # noqa: PTH100


def _stamp(source: Path | str) -> str:
    if is_hdfs(source):  # Asking would start a JVM for each file.
        return "hdfs"
    try:
        status = Path(source).stat()
    except OSError:  # Reading it will say why.
        return "unreadable"
    return f"{status.st_size} bytes, changed at {status.st_mtime_ns} ns"
