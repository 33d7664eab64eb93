"""`Index`, the public class for an index of videos, and the index's SQLite file.

Each video is committed as it is finished, so a kill loses only the videos in progress. A change to
the videos drops the vocabulary in the same transaction, so a stored vocabulary is never out of
date.
"""

import heapq
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycasp.io import File, NoSoundError, as_seekable, is_hdfs, is_path_or_file
from pycasp_apps.common import database
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import FileTable, Format, column, pack, unpack
from pycasp_apps.common.files import files_in, hdfs_media_files, media_files
from pycasp_apps.events import migrations, search
from pycasp_apps.events.features import (
    Description,
    Features,
    SilentError,
    check_audible,
    check_in_band,
    samples_of,
)
from pycasp_apps.events.migrations import SOUNDTRACK_ARRAYS_IN_1, Passages
from pycasp_apps.events.search import METHODS, Clusters, Match, Soundtrack, Vocabulary
from pycasp_apps.speech.frames import Source

FORMAT = Format(
    "event index",
    "pycasp events index",
    b"PCei",
    version=3,
    schema=f"""
        CREATE TABLE videos (
            {database.COLUMNS},
            soundtrack BLOB NOT NULL,  -- Empty if the video is silent.
            description BLOB);
        {";".join(database.SCHEMA)};
        CREATE TABLE features (network BLOB);  -- One row. NULL stands for textures.
        INSERT INTO features VALUES (NULL);
        CREATE TABLE vocabulary (words_asked_for INTEGER, arrays BLOB);  -- One row.
        INSERT INTO vocabulary VALUES (NULL, NULL);
    """,
    extractor="lfcc-supervectors-1, textures-1, foreground-1",
    extractor_in_1=migrations.INDEX_EXTRACTOR_IN_1,
    migrations=migrations.INDEX_STEPS,
)
_VOCABULARY_ARRAYS = "sound_scale", "centres", "rarities"  # The stored names of its fields.
_NOTHING = Description(np.empty((0, 0), np.float16), *np.empty((2, 0), np.int8))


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
        """The videos' paths in order, including the silent ones."""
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
        queries = [example(each, rate, features) for each in sources]
        return closest(self._store, queries, top, method)


class Changes(NamedTuple):
    indexed: int
    silent: int
    unchanged: int


def soundtrack(source: Source, rate: int | None, features: Features) -> Soundtrack:
    description = features.describe(samples := samples_of(source, rate))
    check_audible(description.levels)
    return Soundtrack(search.find_clusters(samples), description)


def example(source: Source, rate: int | None, features: Features) -> Soundtrack:
    """What to search for. A sound that cannot be heard would match any noise."""
    with as_seekable(source) if is_path_or_file(source) else nullcontext(source) as own:
        check_in_band(own, rate)
        return soundtrack(own, rate, features)


def _blobs(source: Path | str, *, features: Features) -> tuple[bytes, bytes]:
    """The two columns that are stored for a video. Another process can run this."""
    try:
        clusters, description = soundtrack(source, None, features)
    except (SilentError, NoSoundError):
        return b"", b""
    return pack(clusters._asdict()), pack(description._asdict())


class Store:
    """The index's file. Nothing stays open between calls, so other processes' changes are seen."""

    def __init__(
        self, path: Path, *, create: bool = False, features: Features | None = None
    ) -> None:
        """An empty index adopts `features`. Any other index must have the same ones."""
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
        """Index the sources that are new or changed, and any video from an earlier format."""
        with FORMAT.transaction(self.path, write=True) as database:
            FileTable(database, "videos").prepare(named, sources)
        with FORMAT.transaction(self.path) as database:
            files, features = FileTable(database, "videos"), _features(database)
            wanted, n_unchanged = files.changed(sources, migrations.OUTDATED_VIDEOS)
        n_silent = n_done = 0
        for k, blobs in batch.map(_blobs, [entry.source for entry in wanted], features=features):
            with FORMAT.transaction(self.path, write=True) as database:
                row = *wanted[k].values, *blobs
                database.execute("INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?, ?)", row)
                database.execute("UPDATE vocabulary SET arrays = NULL")
            n_silent, n_done = n_silent + (not blobs[0]), n_done + 1
        with FORMAT.transaction(self.path, write=True) as database:
            _store_vocabulary(database)
        return Changes(n_done - n_silent, n_silent, n_unchanged)

    def remove(self, paths: Collection[str]) -> int:
        """Forget these videos, and all below these folders, and return their number."""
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
            _store_vocabulary(database)
        return len(unwanted)

    def relearn(self, n_words: int | None) -> int:
        """Learn the vocabulary again, and return its size."""
        with FORMAT.transaction(self.path, write=True) as database:
            database.execute("UPDATE vocabulary SET words_asked_for = ?, arrays = NULL", [n_words])
            vocabulary = _store_vocabulary(database)
        return len(vocabulary.centres) if vocabulary else 0

    def descriptions(
        self, features: Features, fail: Callable[[str, Exception], None]
    ) -> Iterator[tuple[str, Description]]:
        """Each video's path and description. `fail` is called for a video that lacks one."""
        with FORMAT.transaction(self.path) as database:
            if _features(database) != features:
                raise ValueError(
                    f"{self.path} and the model were made with different features. Give both the "
                    "same --features, or detect in the videos themselves."
                )
            for path, own in _videos(database):
                description = _NOTHING if own is None else own.description
                if isinstance(description, Description):
                    yield path, description
                else:
                    advice = f"Run `{FORMAT.maker}` again while the video is there."
                    fail(path, ValueError(f"An earlier release kept too little of it. {advice}"))


def closest(store: Store, queries: Sequence[Soundtrack], top: int, method: str) -> list[Match]:
    """The videos with sound that score best. They are read one at a time, in one transaction."""
    with FORMAT.transaction(store.path) as database:
        if not (vocabulary := _stored_vocabulary(database) or _new_vocabulary(database)):
            advice = f"Add some with `{FORMAT.maker}`."
            raise ValueError(f"{store.path} holds no videos with sound. {advice}")
        compare, threshold = METHODS[method](queries, _features(database), vocabulary)
        scored = ((path, *compare(video)) for path, video in _videos(database) if video)
        matches = []
        for path, score, times in heapq.nlargest(top, scored, key=lambda row: row[1]):
            matches.append(Match(path, round(score, 4), times()))
            matches[-1].is_good = score >= threshold
        return matches


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}.")
    return int(value)


def _features(database: sqlite3.Connection) -> Features:
    query = "SELECT network FROM features"
    return Features(None if migrations.is_old(database) else column(database, query)[0])


def _videos(database: sqlite3.Connection) -> Iterator[tuple[str, Soundtrack | None]]:
    """The videos by path, so the order in which they were added changes nothing."""
    files = FileTable(database, "videos")
    third = "NULL" if migrations.is_old(database) else "description"
    query = f"SELECT path, soundtrack, {third} FROM videos ORDER BY path"
    for path, blob, stored in database.execute(query):
        video = None
        if blob:
            arrays = unpack(blob, SOUNDTRACK_ARRAYS_IN_1)
            own = unpack(stored, ()).record(Description) if stored else arrays.record(Passages)
            video = Soundtrack(arrays.record(Clusters), own)
        yield files.absolute(path), video


def _stored_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    if (blob := column(database, "SELECT arrays FROM vocabulary")[0]) is None:
        return None
    arrays = unpack(blob, _VOCABULARY_ARRAYS)
    return Vocabulary._make(arrays[name] for name in _VOCABULARY_ARRAYS)


def _new_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    rows = database.execute("SELECT soundtrack FROM videos WHERE length(soundtrack) ORDER BY path")
    clusters = [unpack(blob, SOUNDTRACK_ARRAYS_IN_1).record(Clusters) for (blob,) in rows]
    n_words = column(database, "SELECT words_asked_for FROM vocabulary")[0]
    return Vocabulary.learn(clusters, n_words) if clusters else None


def _store_vocabulary(database: sqlite3.Connection) -> Vocabulary | None:
    vocabulary = _stored_vocabulary(database)
    if vocabulary is None and (vocabulary := _new_vocabulary(database)):
        arrays = dict(zip(_VOCABULARY_ARRAYS, vocabulary, strict=True))
        database.execute("UPDATE vocabulary SET arrays = ?", [pack(arrays)])
    return vocabulary
