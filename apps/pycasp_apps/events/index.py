"""The index of videos, and its SQLite file.

Each video is committed as it is finished, so a kill loses only those in hand. A change to the
videos drops the vocabulary in the same transaction, so one that is there is never out of date.
"""

import heapq
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from pycasp_apps.common import filetable
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.common.files import hdfs_media_files, is_hdfs, media_files
from pycasp_apps.common.filetable import FileTable
from pycasp_apps.events.search import (
    METHODS,
    Match,
    Passages,
    Sounds,
    Soundtrack,
    Vocabulary,
    soundtrack,
    times,
)
from pycasp_apps.speech.frames import Source

_VIDEOS = f"CREATE TABLE videos ({filetable.COLUMNS}, soundtrack BLOB NOT NULL)"
_SCHEMA = f"""
{_VIDEOS};
{";".join(filetable.SCHEMA)};
CREATE TABLE vocabulary (words_asked_for INTEGER, arrays BLOB);  -- One row.
INSERT INTO vocabulary VALUES (NULL, NULL);
"""
# Format 1 had absolute paths, and stamps such as "12 bytes, changed at 34 ns".
_FROM_1 = (
    "ALTER TABLE videos RENAME TO videos_1",
    _VIDEOS,
    "INSERT INTO videos SELECT path, CAST(stamp AS INTEGER),"
    " CAST(substr(stamp, instr(stamp, ' at ') + 4) AS INTEGER), soundtrack FROM videos_1",
    "DROP TABLE videos_1",
    *filetable.SCHEMA,
)
_SOUNDTRACK_IN_1 = "supervectors", "turns", "owners", "spans", "textures"
_VOCABULARY_IN_1 = "sound_scale", "centres", "rarities", "texture_scale"
FORMAT = Format(
    "event index",
    "pycasp events index",
    b"PCei",
    version=2,
    schema=_SCHEMA,
    extractor="lfcc-supervectors-1, textures-1",
    extractor_in_1="lfcc-supervectors-1, textures-1",
    migrations={1: _FROM_1},
)

Videos = Iterator[tuple[str, Soundtrack]]
Result = TypeVar("Result")


class Index:
    """Videos that can be searched by their sound. With `create`, a missing file is made."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self._store = Store(Path(path), create=create)

    def paths(self) -> list[str]:
        """The videos, in order."""
        return self._store.paths()

    def add(
        self,
        *paths: str | os.PathLike[str],
        runner: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> dict[str, Exception]:
        """Index those of these files and folders that are new or have changed.

        A file that fails is named in a warning, and returned with its error. `runner` and
        `options` are `pycasp.map`'s.
        """
        named, sources = [os.fspath(path) for path in paths], list[Path | str]()
        for path in named:
            sources += hdfs_media_files(path) if is_hdfs(path) else media_files([path])
        self._store.add(named, sources, batch := Batch(runner, options))
        return {str(source): error for source, error in batch.failures.items()}

    def remove(self, *paths: str | os.PathLike[str]) -> None:
        """Forget videos, or folders of them. The files need not exist."""
        self._store.remove([os.fspath(path) for path in paths])

    def relearn(self, words: int | None = None) -> None:
        """Learn a vocabulary of this size, and keep to it. None lets it grow with the index."""
        self._store.relearn(None if words is None else _count("words", words))

    def search(
        self, source: Source, *, rate: int | None = None, top: int = 10, method: str = "texture"
    ) -> list[Match]:
        """The closest videos to a path, or to mono samples with their `rate`, closest first."""
        if method not in METHODS:
            raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}, not {method!r}.")
        top, query = _count("top", top), soundtrack(source, rate)

        def closest(vocabulary: Vocabulary, videos: Videos) -> list[Match]:
            compare = METHODS[method](query, vocabulary)
            scored = ((path, *compare(video)) for path, video in videos)
            best = heapq.nlargest(top, scored, key=lambda row: row[1])
            return [Match(path, round(score, 4), times(spans)) for path, score, spans in best]

        return self._store.read(closest)


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}.")
    return int(value)


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        if create:
            FORMAT.ensure(path)
        with FORMAT.transaction(path):
            self.path = path.absolute()

    def paths(self) -> list[str]:
        with FORMAT.transaction(self.path) as database:
            return sorted(FileTable(database, "videos").paths().values())

    def add(self, named: Collection[str], sources: Sequence[Path | str], batch: Batch) -> int:
        """Index those of the sources that are new or have changed, and say how many that was."""
        with FORMAT.transaction(self.path, write=True) as database:
            FileTable(database, "videos").prepare(named, sources)
        with FORMAT.transaction(self.path) as database:
            wanted, _ = FileTable(database, "videos").changed(sources)
        n_added = 0
        for k, (sounds, passages) in batch.map(soundtrack, [entry.source for entry in wanted]):
            row = *wanted[k].values, pack(sounds._asdict() | passages._asdict())
            with FORMAT.transaction(self.path, write=True) as database:
                database.execute("INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?)", row)
                database.execute("UPDATE vocabulary SET arrays = NULL")
            n_added += 1
        with FORMAT.transaction(self.path, write=True) as database:
            _keep_vocabulary(database)
        return n_added

    def remove(self, paths: Collection[str]) -> int:
        """Forget these videos, and all below these folders, and say how many that was."""
        with FORMAT.transaction(self.path, write=True) as database:
            (files := FileTable(database, "videos")).prepare([], [])
            known, unwanted = files.paths(), set()
            for top in paths:
                folder = (top if is_hdfs(top) else os.path.realpath(top)).removesuffix("/") + "/"
                found = {stored for stored, name in known.items() if name.startswith(folder)}
                if not (found := found | ({files.stored(top)} & known.keys())):
                    raise ValueError(f"{top} is not in the index {self.path}. Nothing was removed.")
                unwanted |= found
            files.forget(unwanted)
            database.execute("UPDATE vocabulary SET arrays = NULL")
            _keep_vocabulary(database)
        return len(unwanted)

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
    files = FileTable(database, "videos")
    for path, blob in database.execute("SELECT path, soundtrack FROM videos ORDER BY path"):
        arrays = unpack(blob, _SOUNDTRACK_IN_1)
        yield files.absolute(path), Soundtrack(arrays.record(Sounds), arrays.record(Passages))


def _kept_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    blob = column(database, "SELECT arrays FROM vocabulary")[0]
    return None if blob is None else unpack(blob, _VOCABULARY_IN_1).record(Vocabulary)


def _new_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    if column(database, "SELECT count(*) FROM videos") == [0]:
        return None
    n_words = column(database, "SELECT words_asked_for FROM vocabulary")[0]
    return Vocabulary.learn((video for _, video in _videos(database)), n_words)


def _keep_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    vocabulary = _kept_vocabulary(database)
    if vocabulary is None and (vocabulary := _new_vocabulary(database)):
        database.execute("UPDATE vocabulary SET arrays = ?", [pack(vocabulary._asdict())])
    return vocabulary
