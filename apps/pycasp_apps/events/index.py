"""The public class for a collection of videos."""

import heapq
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from pycasp_apps.common.batch import Batch
from pycasp_apps.common.files import hdfs_media_files, is_hdfs, media_files
from pycasp_apps.events.search import METHODS, Match, times
from pycasp_apps.events.soundtrack import soundtrack
from pycasp_apps.events.store import Store, Videos
from pycasp_apps.events.vocabulary import Vocabulary
from pycasp_apps.speech.frames import Source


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
