"""The public API, and the queries behind it: finding songs by name, and recommending by sound.

To recommend, the model is adapted to each artist, album or song in the query, and their directions
are averaged. The search index gives candidates, and those are ranked exactly. Duplicates and songs
beyond the limits on artists are then left out.
"""

import contextlib
import difflib
import itertools
import numbers
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import Kept
from pycasp_apps.common.files import media_files
from pycasp_apps.common.numerics import unit
from pycasp_apps.music import indexing, migrations, reading, store
from pycasp_apps.music.features import Floats, Ids, Landmarks, Outline, Recordings
from pycasp_apps.music.indexing import Changes, Loaded
from pycasp_apps.music.model import Adapted, Model
from pycasp_apps.music.reading import Details, Tags, fold, spellings, words
from pycasp_apps.music.store import FORMAT, IN_ORDER, Database, SongRow

PathLike = str | os.PathLike[str]


def index(
    library: PathLike,
    *paths: PathLike,
    prune: bool = False,
    force: bool = False,
    relearn: bool = False,
    search: str | None = None,
    runner: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Changes:
    """Add the new and changed songs among these files and folders to a library, or make one.

    A file that cannot be used is skipped, and is in the result's `failures`. `prune` forgets songs
    whose files were deleted, and with `force` those on missing disks too. `relearn` learns the
    model again. `search` is "auto", "exact", "faiss" or "lsh", and is remembered. `runner` and
    `options` are those of `pycasp.map`, except that "workers" is "auto" unless it is given.
    """
    batch = Batch(runner, {"workers": "auto", **(options or {})}, report=lambda *_: None)
    named, files = list(map(Path, paths)), media_files(paths)
    return indexing.update(
        Path(library), named, files, batch, prune=prune, force=force, relearn=relearn, search=search
    )


@dataclass(frozen=True)
class Song:
    path: Path
    artist: str
    title: str
    album: str
    seconds: float


@dataclass(frozen=True)
class Recommendation:
    path: Path
    score: float
    """From -1 to 1. Higher is closer, and unrelated songs score about 0."""
    artist: str
    title: str
    album: str
    seconds: float


class Library:
    """A library that `index` made. It holds no file open, and threads may share it."""

    def __init__(self, path: PathLike) -> None:
        self._recommender = Recommender(Path(path))
        len(self)  # Raises if it is not a library.

    def __len__(self) -> int:
        with self._recommender.transaction() as database:
            return int(database.execute("SELECT count(*) FROM songs").fetchone()[0])

    def songs(self, words: str = "", *, artist: str = "", album: str = "") -> list[Song]:
        """The songs whose names have all these words or their starts, by artist and album."""
        with self._recommender.transaction() as database:
            found, _ = list_songs(database, words, artist=artist, album=album)
            pairs = zip(store.files(database, found), found, strict=True)
        return [Song(file, *song.tags, song.outline.seconds) for file, song in pairs]

    def recommend(
        self,
        *,
        artist: str | Iterable[str] = (),
        title: str | Iterable[str] = (),
        album: str | Iterable[str] = (),
        like: PathLike | Iterable[PathLike] = (),
        top: int = 10,
        max_per_artist: int | None = None,
        other_artists: bool = False,
    ) -> list[Recommendation]:
        """The songs that sound most like all of these, each counting equally, nearest first.

        `artist`, `album` and `title` name songs in the library, which must match each that is
        given. The files in `like` need not be in it. The query's own songs and duplicates are left
        out, and with `other_artists` so are its artists. A name that matches nothing, or is part
        of several artists' names, raises ValueError.
        """
        files = [Path(file) for file in _several(like)]
        names = _several(artist), _several(title), _several(album)
        query = Query(*names, files, (), top, max_per_artist, other_artists)
        with self._recommender.transaction() as database:
            found = self._recommender.recommend(database, query)
            files = store.files(database, (song for song, _ in found))
        return [
            Recommendation(file, score, *song.tags, song.outline.seconds)
            for file, (song, score) in zip(files, found, strict=True)
        ]


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str | os.PathLike) else list(given)


# Playlists in the extended M3U format.


class Entry(NamedTuple):
    place: Path | str
    """An absolute path, so that the list plays wherever it is saved, or else a web address."""
    artist: str
    title: str
    seconds: float


def m3u(entries: Iterable[Entry]) -> bytes:
    lines = [b"#EXTM3U"]
    for place, artist, title, seconds in entries:
        lines.append(f"#EXTINF:{seconds:.0f},{' - '.join(filter(None, [artist, title]))}".encode())
        line = os.fsencode(place)
        lines.append(line if line.splitlines() == [line] else Path(place).as_uri().encode())
    return b"\n".join([*lines, b""])


# Finding songs by their names.

Field = Literal["artist", "title", "album"]

_MAX_WORDS, _MAX_CHOICES = 20, 5
_MANY = 20_000  # Matches. Any more are quicker to pick from the ordered index than to sort.


class NotFoundError(ValueError):
    """No song in the library is the one that was asked for."""


def list_songs(
    database: Database, text: str = "", *, offset: int = 0, limit: int = -1, **fields: str
) -> tuple[list[SongRow], int]:
    """A page of the songs that match, by artist and album, and the number that match in all.

    A song must have every word of the text, and of each field in that field. A word may be cut
    short. If none begins like it, it is looked for inside other words too.
    """
    clause, values, total = _matching(database, {"": text, **fields})
    index = "NOT INDEXED" if total < _MANY else ""
    clause = clause if index else clause.replace("id IN", "+id IN")
    page = f"SELECT id FROM songs {index} WHERE {clause} ORDER BY {IN_ORDER} LIMIT ? OFFSET ?"
    found = store.songs(database, f"songs.id IN ({page})", [*values, limit, min(offset, total)])
    return sorted(found, key=_place), total


def _named_songs(
    database: Database, artists: Sequence[str], titles: Sequence[str], albums: Sequence[str]
) -> list[list[SongRow]]:
    """The songs that match one of the artists, one of the albums and one of the titles.

    They are grouped by title if titles are given, or else by album, or else by artist.
    An empty list matches anything. A name that no such song has raises NotFoundError.
    """
    given: dict[Field, Sequence[str]] = {"artist": artists, "album": albums, "title": titles}
    groups, songs, where = list[list[SongRow]](), None, ""
    for field, wanted in given.items():
        if wanted:
            groups = [_having(database, field, name, songs, where) for name in wanted]
            songs = [song for group in groups for song in group]
            where += f" {'by' if field == 'artist' else 'on'} {' or '.join(wanted)}"
    return groups


def song_by_id(database: Database, number: int) -> SongRow:
    if (found := store.song(database, number)) is None:
        raise NotFoundError(f"There is no song {number} in the library.")
    return found


def _place(song: SongRow) -> tuple[bool, str, str, bytes]:
    return not song.tags.artist, fold(song.tags.artist), fold(song.tags.album), song.path


def _matching(database: Database, texts: dict[str, str]) -> tuple[str, list[str], int]:
    """A clause, its values, and the number of songs that it selects."""
    phrases = [
        f'{field and field + ":"}("{"".join(own)}"* OR ({" AND ".join(own)}*))'
        for field, text in texts.items()
        for own in spellings(text)[:_MAX_WORDS]
    ]  # These words are in lower case and hold no punctuation, so none can be an operator.
    if phrases and migrations.has_words_and_landmarks(database):
        values, source = [" AND ".join(phrases)], "FROM words WHERE words MATCH ?"
        if count := database.execute(f"SELECT count(*) {source}", values).fetchone()[0]:
            return f"id IN (SELECT rowid {source})", values, count
    credits = f"SELECT credits_key FROM {migrations.details_table(database)} WHERE song = songs.id"
    every = f"artist_key || ' ' || title_key || ' ' || album_key || ' ' || ifnull(({credits}), '')"
    tests = [
        (f"instr({f'{field}_key' if field else every}, ?)", piece)
        for field, text in texts.items()
        for piece in fold(text).split()[:_MAX_WORDS]
    ]
    clause, values = " AND ".join(test for test, _ in tests), [piece for _, piece in tests]
    query = f"SELECT count(*) FROM songs {clause and 'WHERE'} {clause}"
    return clause or "TRUE", values, database.execute(query, values).fetchone()[0]


def _having(
    database: Database, field: Field, name: str, among: list[SongRow] | None, where: str
) -> list[SongRow]:
    """The songs with that name, however it is punctuated. Part of an artist's name will do."""
    if not (key := fold(name)):
        raise ValueError(f"The {field} is empty. Give a name.")
    if among is None:
        if field == "title" and (songs := store.songs(database, "title_key = ?", [key])):
            return songs
        clause, values, _ = _matching(database, {field: name})
        near = store.songs(database, f"songs.id IN (SELECT id FROM songs WHERE {clause})", values)
    by_name: dict[str, list[SongRow]] = {}
    for song in near if among is None else among:
        for own in {getattr(song.tags, field), *(song.tags.artists if field == "artist" else [])}:
            by_name.setdefault(own, []).append(song)

    fitting = [own for own in by_name if _joined(own) == _joined(name)]
    if not fitting and field == "artist":
        fitting = _one_artist(name, by_name)
    if fitting:
        return list({song.id: song for own in fitting for song in by_name[own]}.values())
    others = {fold(own): own for own in by_name or _resembling(database, field, key)}
    quoted = " or ".join(f'"{others[other]}"' for other in _nearest(key, list(others)))
    message = f'No song{where} has the {field} "{name}".'
    raise NotFoundError(f"{message} Did you mean {quoted}?" if quoted else message)


def _nearest(key: str, keys: list[str]) -> list[str]:
    """Up to three folded names: those that contain `key`, and then those that are spelt like it."""
    containing = sorted((other for other in keys if key in other), key=len)
    return list(dict.fromkeys(containing + difflib.get_close_matches(key, keys, 3)))[:3]


def _joined(name: str) -> str:
    return "".join(map("".join, spellings(name))) or fold(name)


def _one_artist(part: str, by_name: dict[str, list[SongRow]]) -> list[str]:
    """The spellings of the one artist whose name has this part. Whole words are preferred."""
    single = [own for own, (song, *_) in by_name.items() if own in song.tags.artists]
    fitting = [own for own in single if {*words(part)} <= {*words(own)}] or [
        own for own in single if all(_joined(piece) in _joined(own) for piece in part.split())
    ]
    if len(choices := sorted({_joined(own): own for own in fitting}.values())) > 1:
        shown = ", ".join(f'"{own}"' for own in choices[:_MAX_CHOICES])
        more = f" and {len(choices) - _MAX_CHOICES:,} more" * (len(choices) > _MAX_CHOICES)
        raise ValueError(f'"{part}" is part of the names {shown}{more}. Give more of one.')
    return fitting


def _resembling(database: Database, field: Field, key: str) -> list[str]:
    """Names that start or end like the key, since a typing error seldom changes both ends."""
    test = f"substr({field}_key, 1, 2) = ? OR substr({field}_key, -2) = ?"
    rows = database.execute(f"SELECT DISTINCT {field} FROM songs WHERE {test}", [key[:2], key[-2:]])
    return [name for (name,) in rows]


# Recommending.

_WIDENING, _SONGS_AT_ONCE = 4, 32
Scored = tuple[SongRow, float]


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
    details: Details
    outline: Outline
    landmarks: Landmarks
    adapted: Adapted


class _Space(NamedTuple):
    digest: bytes
    model: Model
    loaded: Loaded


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
        """Load the model and the search now, so that the first query need not."""
        with self.transaction() as database:
            self._current(database)

    def recommend(self, database: Database, query: Query) -> list[Scored]:
        """Songs and their cosines with the query, nearest first."""
        space = self._current(database)
        groups = self._seeds(database, space, query)
        pooled = [space.model.pool([seed.adapted for seed in group]) for group in groups]
        vector = unit(unit(np.array(pooled)).sum(axis=0))
        seeds = [seed for group in groups for seed in group]
        ranked = self._ranked(database, space.loaded, vector, query.top + len(seeds))
        return list(itertools.islice(_filtered(database, ranked, seeds, query), query.top))

    def _current(self, database: Database) -> _Space:
        row = database.execute("SELECT version, digest FROM models WHERE is_ready").fetchone()
        if row is None or not store.last_adapted(database, row[0]):
            raise self._unfinished(database)
        version, digest = row
        with self._lock:
            if self._space is None or (self._space.loaded.version, self._space.digest) != row:
                self._space = None  # So that two are never in memory.
                model = indexing.load_model(database, version)
                self._space = _Space(digest, model, indexing.load_search(database, version))
            self._space.loaded.extend(database)
            return self._space

    def _unfinished(self, database: Database) -> ValueError:
        if database.execute("SELECT 1 FROM songs").fetchone():
            return ValueError(
                f"The indexing of {self.path} has not finished. Wait for it, or if it was stopped, "
                "run `pycasp music index` again."
            )
        return ValueError(f"There are no songs in {self.path}. Add some with `pycasp music index`.")

    def _seeds(self, database: Database, space: _Space, query: Query) -> list[list[_Seed]]:
        """A group for each artist, album, song or file that was asked about, without repeats."""
        named = _named_songs(database, query.artists, query.titles, query.albums)
        named += [[song_by_id(database, number)] for number in query.songs]
        groups = [[self._stored(database, space, song) for song in songs] for songs in named]
        groups += [[self._from_file(database, space, file)] for file in query.files]
        keyed = [{(seed.outline, seed.tags): seed for seed in group} for group in groups]
        return list({frozenset(group): list(group.values()) for group in keyed}.values())

    def _stored(self, database: Database, space: _Space, song: SongRow) -> _Seed:
        if (adapted := store.adapted(database, space.loaded.version, song.sound)) is None:
            raise self._unfinished(database)
        landmarks = store.landmarks(database)(song.sound)
        return _Seed(song.tags, song.details, song.outline, landmarks, adapted)

    def _from_file(self, database: Database, space: _Space, file: Path) -> _Seed:
        """A file is decoded only if its sound is not in the library."""
        kind = store.kind(database)
        reading.check_readable(kind)
        known = store.Fingerprints(database)
        tags, details, fingerprint, sound = reading.read(file, kind=kind, known=known)
        if sound is not None:
            adapted = space.model.adapt(sound.features)
            return _Seed(tags, details, sound.outline, sound.landmarks, adapted)
        song, *_ = store.songs(database, "fingerprint = ?", [fingerprint])
        return self._stored(database, space, song)

    def _ranked(
        self, database: Database, loaded: Loaded, vector: Floats, count: int
    ) -> Iterator[Scored]:
        """Every song, nearest first. The search is widened for as long as more are wanted."""
        seen: set[int] = set()
        is_last = False
        while not is_last:
            with self._lock:
                count = min(count, loaded.last_sound)
                candidates = loaded.search.candidates(vector, count)
            if is_last := len(candidates) < count or count == loaded.last_sound:
                candidates = np.arange(1, loaded.last_sound + 1)
            ids, scores = _scores(database, loaded.version, candidates, vector)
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


def _are_two_tracks(a: SongRow, b: SongRow | _Seed) -> bool:
    """Whether they have different places on one album, as the movements of a work do."""
    tracks, album = {a.details.track, b.details.track} - {""}, fold(a.tags.album)
    return len(tracks) == 2 and bool(album) and album == fold(b.tags.album)


def _filtered(
    database: Database, ranked: Iterable[Scored], seeds: Sequence[_Seed], query: Query
) -> Iterator[Scored]:
    """The songs that repeat no seed or earlier song, within the query's limits on artists."""
    outlines, recordings = list[Outline](), Recordings()
    by_name = defaultdict[tuple[str, str], list[SongRow | _Seed]](list)

    def namesakes(song: SongRow | _Seed) -> list[SongRow | _Seed]:
        return by_name[fold(song.tags.artist), fold(song.tags.title)]

    def keep(song: SongRow | _Seed, landmarks: Landmarks) -> None:
        outlines.append(song.outline)
        recordings.add(landmarks)
        namesakes(song).append(song)

    for seed in seeds:
        keep(seed, seed.landmarks)
    barred = {fold(name) for seed in seeds for name in seed.tags.artists if query.other_artists}
    taken, landmarks_of = Counter[str](), store.landmarks(database)
    for song, score in ranked:
        artists = [*map(fold, song.tags.artists)]
        is_full = any(each in barred or taken[each] == query.max_per_artist for each in artists)
        is_repeat = any(not _are_two_tracks(song, other) for other in namesakes(song))
        if is_full or (is_repeat and song.tags.names_one_song):
            continue
        landmarks = landmarks_of(song.sound)
        if not any(map(song.outline.matches, outlines)) and landmarks not in recordings:
            keep(song, landmarks)
            taken.update(artists)
            yield song, score
