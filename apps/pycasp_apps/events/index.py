"""The public class for an index of videos."""

import heapq
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from pycasp.io import File, is_hdfs
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.files import files_in, hdfs_media_files, media_files
from pycasp_apps.events.description import Features
from pycasp_apps.events.search import METHODS, Match, Soundtrack
from pycasp_apps.events.store import Store, Videos, soundtrack
from pycasp_apps.events.words import Vocabulary
from pycasp_apps.speech.frames import Source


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
