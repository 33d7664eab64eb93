"""The online half: adapt the model to a query, take candidates, and rank them exactly."""

import contextlib
import itertools
import numbers
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycasp_apps.common.database import Kept
from pycasp_apps.common.vectors import unit
from pycasp_apps.music import lookup, reading, store, upkeep
from pycasp_apps.music.landmarks import Landmarks, Recordings
from pycasp_apps.music.model import Adapted, Model
from pycasp_apps.music.names import Tags, fold
from pycasp_apps.music.sound import Floats, Outline
from pycasp_apps.music.store import FORMAT, Database, Ids, Song

_WIDENING, _SONGS_AT_ONCE = 4, 32


@dataclass(frozen=True)
class Query:
    artists: Sequence[str] = ()
    titles: Sequence[str] = ()
    albums: Sequence[str] = ()
    files: Sequence[Path] = ()
    songs: Sequence[int] = ()
    top: int = 10
    max_per_artist: int | None = None
    other_artists: bool = False

    def __post_init__(self) -> None:
        if not (self.artists or self.titles or self.albums or self.files or self.songs):
            raise ValueError("Say what to recommend from: an artist, an album, a title or a song.")
        _check_count("top", self.top)
        if self.max_per_artist is not None:
            _check_count("max_per_artist", self.max_per_artist)


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")


class _Seed(NamedTuple):
    """One of a query's own songs."""

    tags: Tags
    outline: Outline
    landmarks: Landmarks
    adapted: Adapted


@dataclass
class _Space:
    version: int
    digest: bytes
    model: Model
    loaded: upkeep.Loaded


class Recommender:
    """Keeps the model and the search in memory, and follows the file as it is indexed again."""

    def __init__(self, path: Path, *, stays_open: bool = False) -> None:
        self.path = path.absolute()
        self._kept: Kept | None = [] if stays_open else None
        self._space: _Space | None = None
        self._lock = threading.Lock()

    def transaction(self) -> contextlib.AbstractContextManager[Database]:
        return FORMAT.transaction(self.path, kept=self._kept)

    def load(self) -> None:
        """Do now what the first query would."""
        with self.transaction() as database:
            self._current(database)

    def recommend(self, database: Database, query: Query) -> list[tuple[Song, float]]:
        """Songs and their cosines with the query, nearest first."""
        space = self._current(database)
        seeds = self._seeds(database, space, query)
        vector = unit(space.model.pool([seed.adapted for seed in seeds]))
        ranked = self._ranked(database, space, vector, query.top + len(seeds))
        return list(itertools.islice(_varied(database, ranked, seeds, query), query.top))

    def _current(self, database: Database) -> _Space:
        row = database.execute("SELECT version, digest FROM models WHERE is_ready").fetchone()
        if row is None or not store.last_adapted(database, row[0]):
            raise self._unfinished(database)
        version, digest = row
        with self._lock:
            space = self._space
            if space is None or (space.version, space.digest) != row:
                self._space = None  # So that two are never in memory.
                model, loaded = (
                    upkeep.model(database, version),
                    upkeep.load_search(database, version),
                )
                space = self._space = _Space(version, digest, model, loaded)
            space.loaded = upkeep.extended(database, version, space.loaded)
            return space

    def _unfinished(self, database: Database) -> ValueError:
        if database.execute("SELECT 1 FROM songs").fetchone():
            return ValueError(
                f"The indexing of {self.path} has not finished. Wait for it, or if it was stopped, "
                "run `pycasp music index` again."
            )
        return ValueError(f"There are no songs in {self.path}. Add some with `pycasp music index`.")

    def _seeds(self, database: Database, space: _Space, query: Query) -> list[_Seed]:
        songs = lookup.named(database, query.artists, query.titles, query.albums)
        songs += [lookup.numbered(database, number) for number in query.songs]
        seeds = [self._stored(database, space, song) for song in songs]
        seeds += [self._from_file(database, space, file) for file in query.files]
        return list({(seed.outline, seed.tags): seed for seed in seeds}.values())

    def _stored(self, database: Database, space: _Space, song: Song) -> _Seed:
        if (adapted := store.adapted(database, space.version, song.sound)) is None:
            raise self._unfinished(database)
        return _Seed(song.tags, song.outline, store.landmarks(database)(song.sound), adapted)

    def _from_file(self, database: Database, space: _Space, file: Path) -> _Seed:
        """A file is decoded only if its sound is not in the library."""
        kind = store.kind(database)
        reading.check_readable(kind)
        tags, fingerprint, sound = reading.read(file, kind=kind, known=store.Fingerprints(database))
        if sound is not None:
            return _Seed(tags, sound.outline, sound.landmarks, space.model.adapt(sound.features))
        song, *_ = store.songs(database, "fingerprint = ?", [fingerprint])
        return self._stored(database, space, song)

    def _ranked(
        self, database: Database, space: _Space, vector: Floats, count: int
    ) -> Iterator[tuple[Song, float]]:
        """Every song, nearest first. The search is widened for as long as more are wanted."""
        seen: set[int] = set()
        is_last = False
        while not is_last:
            with self._lock:
                count = min(count, space.loaded.last_sound)
                candidates = space.loaded.search.candidates(vector, count)
            if is_last := len(candidates) < count or count == space.loaded.last_sound:
                candidates = np.arange(1, space.loaded.last_sound + 1)
            ids, scores = _scores(database, space.version, candidates, vector)
            order = np.argsort(-scores, kind="stable")[: None if is_last else count]
            ranked = zip(ids[order].tolist(), scores[order].tolist(), strict=True)
            unseen = ((sound, score) for sound, score in ranked if sound not in seen)
            while some := dict(itertools.islice(unseen, _SONGS_AT_ONCE)):
                seen.update(some)
                clause = f"sound IN ({','.join('?' * len(some))}) ORDER BY path DESC"
                first = {song.sound: song for song in store.songs(database, clause, [*some])}
                yield from ((first[sound], some[sound]) for sound in some if sound in first)
            count *= _WIDENING


def _scores(database: Database, version: int, sounds: Ids, vector: Floats) -> tuple[Ids, Floats]:
    ids, scores = [sounds[:0]], [vector[:0]]
    for some, vectors in store.vectors_of(database, version, sounds):
        ids.append(some)
        scores.append(unit(vectors) @ vector)
    return np.concatenate(ids), np.concatenate(scores)


def _varied(
    database: Database, ranked: Iterable[tuple[Song, float]], seeds: Sequence[_Seed], query: Query
) -> Iterator[tuple[Song, float]]:
    """Those that repeat no seed or earlier song, within the query's limits on artists."""
    outlines, recordings, names = list[Outline](), Recordings(), set[tuple[str, str]]()

    def keep(tags: Tags, outline: Outline, landmarks: Landmarks) -> None:
        outlines.append(outline)
        recordings.add(landmarks)
        names.add((fold(tags.artist), fold(tags.title)))

    for seed in seeds:
        keep(seed.tags, seed.outline, seed.landmarks)
    barred = {fold(name) for seed in seeds for name in seed.tags.artists if query.other_artists}
    taken, landmarks_of = Counter[str](), store.landmarks(database)
    for song, score in ranked:
        artists = [*map(fold, song.tags.artists)]
        is_full = any(each in barred or taken[each] == query.max_per_artist for each in artists)
        is_namesake = (fold(song.tags.artist), fold(song.tags.title)) in names
        if is_full or (is_namesake and song.tags.names_one_song):
            continue
        landmarks = landmarks_of(song.sound)
        if not any(map(song.outline.matches, outlines)) and landmarks not in recordings:
            keep(song.tags, song.outline, landmarks)
            taken.update(artists)
            yield song, score
