"""The public class for an index of videos."""

import heapq
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pycasp.io import File, NoSoundError, is_hdfs
from pycasp_apps.common import database
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import FileTable, Format, column, pack, unpack, version_of
from pycasp_apps.common.files import files_in, hdfs_media_files, media_files
from pycasp_apps.events.features import (
    Description,
    Features,
    SilentError,
    check_audible,
    samples_of,
)
from pycasp_apps.events.search import (
    METHODS,
    Match,
    Passages,
    Sounds,
    Soundtrack,
    Vocabulary,
    sounds_in,
)
from pycasp_apps.speech.frames import Source

# JOINED from store.py:
# The SQLite file of an index.
#
# Each video is committed as it is finished, so a kill loses only those in hand. A change to the
# videos drops the vocabulary in the same transaction, so one that is there is never out of date.

_EXTRACTOR = "lfcc-supervectors-1, textures-1, foreground-1"
_VIDEOS = f"CREATE TABLE videos ({database.COLUMNS}, soundtrack BLOB NOT NULL)"  # Empty if silent.
_NEW_IN_3 = (
    "ALTER TABLE videos ADD description BLOB",  # NULL if it was indexed in an earlier format.
    "CREATE TABLE features (network BLOB)",  # One row. NULL stands for textures.
    "INSERT INTO features VALUES (NULL)",
)
_SCHEMA = f"""
{";".join([_VIDEOS, *database.SCHEMA, *_NEW_IN_3])};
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
    *database.SCHEMA,
)
_SOUNDTRACK_IN_1 = "supervectors", "turns", "owners", "spans", "textures"
_VOCABULARY_IN_1 = "sound_scale", "centres", "rarities"
FORMAT = Format(
    "event index",
    "pycasp events index",
    b"PCei",
    version=3,
    schema=_SCHEMA,
    extractor=_EXTRACTOR,
    extractor_in_1="lfcc-supervectors-1, textures-1",
    migrations={1: _FROM_1, 2: (*_NEW_IN_3, f"UPDATE extractor SET name = '{_EXTRACTOR}'")},
)
_NOTHING = Description(np.empty((0, 0), np.float16), *np.empty((2, 0), np.int8))

Videos = Iterator[tuple[str, Soundtrack]]
Result = TypeVar("Result")


class Changes(NamedTuple):
    indexed: int
    silent: int
    unchanged: int


def soundtrack(source: Source, rate: int | None, features: Features) -> Soundtrack:
    heard = features.describe(samples := samples_of(source, rate))
    check_audible(heard.levels)
    return Soundtrack(sounds_in(samples), heard)


def _blobs(source: Path | str, *, features: Features) -> tuple[bytes, bytes]:
    """The work on one video, which another process can run."""
    try:
        sounds, heard = soundtrack(source, None, features)
    except (SilentError, NoSoundError):
        return b"", b""
    return pack(sounds._asdict()), pack(heard._asdict())


class Store:
    """Holds nothing open between calls, so it always sees what other processes have written."""

    def __init__(
        self, path: Path, *, create: bool = False, features: Features | None = None
    ) -> None:
        """`features` are for an index that is still empty. Any other must have them already."""
        if create:
            FORMAT.ensure(path)
        self.path = path.absolute()
        with FORMAT.transaction(path) as database:
            if features is None or _features(database) == features:
                return
        with FORMAT.transaction(path, write=True) as database:
            if database.execute("SELECT 1 FROM videos").fetchone():
                raise ValueError(
                    f"{path} was made with other features. Leave out --features to go on with "
                    "those, or make a new index."
                )
            database.execute("UPDATE features SET network = ?", [features.network])

    def features(self) -> Features:
        with FORMAT.transaction(self.path) as database:
            return _features(database)

    def paths(self) -> list[str]:
        with FORMAT.transaction(self.path) as database:
            return sorted(FileTable(database, "videos").paths().values())

    def add(self, named: Collection[str], sources: Sequence[Path | str], batch: Batch) -> Changes:
        """Index those of the sources that are new or have changed, and any of an earlier format."""
        with FORMAT.transaction(self.path, write=True) as database:
            FileTable(database, "videos").prepare(named, sources)
        with FORMAT.transaction(self.path) as database:
            files, features = FileTable(database, "videos"), _features(database)
            wanted, n_unchanged = files.changed(sources, "description IS NULL")
        n_silent = n_done = 0
        for k, blobs in batch.map(_blobs, [entry.source for entry in wanted], features=features):
            with FORMAT.transaction(self.path, write=True) as database:
                row = *wanted[k].values, *blobs
                database.execute("INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?, ?)", row)
                database.execute("UPDATE vocabulary SET arrays = NULL")
            n_silent, n_done = n_silent + (not blobs[0]), n_done + 1
        with FORMAT.transaction(self.path, write=True) as database:
            _keep_vocabulary(database)
        return Changes(n_done - n_silent, n_silent, n_unchanged)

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
        """What `reader` makes of the videos that have sound, which come one at a time."""
        with FORMAT.transaction(self.path) as database:
            if vocabulary := _kept_vocabulary(database) or _new_vocabulary(database):
                return reader(vocabulary, ((path, own) for path, own in _videos(database) if own))
        raise ValueError(f"{self.path} holds no videos with sound. Add some with `{FORMAT.maker}`.")

    def descriptions(
        self, features: Features, fail: Callable[[str, Exception], None]
    ) -> Iterator[tuple[str, Description]]:
        """For a model with these features. `fail` is told of each video that has none."""
        with FORMAT.transaction(self.path) as database:
            if _features(database) != features:
                raise ValueError(
                    f"{self.path} and the model were made with different features. Give both the "
                    "same --features, or detect in the videos themselves."
                )
            for path, own in _videos(database):
                heard = _NOTHING if own is None else own.heard
                if isinstance(heard, Description):
                    yield path, heard
                else:
                    advice = f"Run `{FORMAT.maker}` again while the video is there."
                    fail(path, ValueError(f"An earlier release kept too little of it. {advice}"))


def _features(database: sqlite3.Connection) -> Features:
    query = "SELECT network FROM features"
    return Features(column(database, query)[0] if version_of(database) >= 3 else None)


def _videos(database: sqlite3.Connection) -> Iterator[tuple[str, Soundtrack | None]]:
    """In the order of their paths, so the order in which they were added changes nothing."""
    files, third = (
        FileTable(database, "videos"),
        "description" if version_of(database) >= 3 else "NULL",
    )
    for path, blob, description in database.execute(
        f"SELECT path, soundtrack, {third} FROM videos ORDER BY path"
    ):
        if not blob:
            yield files.absolute(path), None
            continue
        arrays = unpack(blob, _SOUNDTRACK_IN_1)
        heard = (
            unpack(description, ()).record(Description) if description else arrays.record(Passages)
        )
        yield files.absolute(path), Soundtrack(arrays.record(Sounds), heard)


def _kept_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    blob = column(database, "SELECT arrays FROM vocabulary")[0]
    return None if blob is None else unpack(blob, _VOCABULARY_IN_1).record(Vocabulary)


def _new_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    rows = database.execute("SELECT soundtrack FROM videos WHERE length(soundtrack) ORDER BY path")
    sounds = [unpack(blob, _SOUNDTRACK_IN_1).record(Sounds) for (blob,) in rows]
    n_words = column(database, "SELECT words_asked_for FROM vocabulary")[0]
    return Vocabulary.learn(sounds, n_words) if sounds else None


def _keep_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    vocabulary = _kept_vocabulary(database)
    if vocabulary is None and (vocabulary := _new_vocabulary(database)):
        database.execute("UPDATE vocabulary SET arrays = ?", [pack(vocabulary._asdict())])
    return vocabulary


# JOINED from index.py:
# The public class for an index of videos.


class Index:
    """Videos that can be searched by their sound. With `create`, a missing file is made.

    `features` is an ONNX network to use in place of textures. The index keeps a copy of it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = False,
        features: str | os.PathLike[str] | None = None,
    ) -> None:
        own = None if features is None else Features.of(features)
        self._store = Store(Path(path), create=create, features=own)

    def paths(self) -> list[str]:
        """The videos in order, with those that are silent."""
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
        self,
        source: Source | Sequence[File],
        *,
        rate: int | None = None,
        top: int = 10,
        method: str = "texture",
    ) -> list[Match]:
        """The closest videos to a path, a list of paths, or mono samples with their `rate`."""
        if method not in METHODS:
            raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}, not {method!r}.")
        top, features = _count("top", top), self._store.features()
        sources: Sequence[Any] = files_in(source) or [source]
        return closest(
            self._store, [soundtrack(each, rate, features) for each in sources], top, method
        )


def closest(store: Store, queries: Sequence[Soundtrack], top: int, method: str) -> list[Match]:
    features = store.features()

    def read(vocabulary: Vocabulary, videos: Videos) -> list[Match]:
        comparison, matches = METHODS[method](queries, features, vocabulary), []
        scored = ((path, *comparison.of(video)) for path, video in videos)
        for path, score, times in heapq.nlargest(top, scored, key=lambda row: row[1]):
            matches.append(Match(path, round(score, 4), times()))
            matches[-1].is_good = score >= comparison.good
        return matches

    return store.read(read)


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}.")
    return int(value)
