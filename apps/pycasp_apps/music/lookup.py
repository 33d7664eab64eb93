"""Finding songs by their names."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pycasp_apps.music import names, store
from pycasp_apps.music.names import Tags, fold, spellings, words
from pycasp_apps.music.store import IN_ORDER, Database, Song

Field = Literal["artist", "title", "album"]

_MAX_WORDS, _MAX_CHOICES = 20, 5
_MANY = 20_000  # Matches. Any more are quicker to pick from the ordered index than to sort.


class NotFoundError(ValueError):
    """No song in the library is the one that was asked for."""


class Page(NamedTuple):
    songs: list[Song]
    total: int


def listed(
    database: Database, text: str = "", *, offset: int = 0, limit: int = -1, **fields: str
) -> Page:
    """The songs with every word of the text, and of each field in that field, by artist and album.

    A word may be cut short. If none begins like it, it is looked for inside other words too.
    """
    clause, values, total = _matching(database, {"": text, **fields})
    index = "NOT INDEXED" if total < _MANY else ""
    clause = clause if index else clause.replace("id IN", "+id IN")
    page = f"SELECT id FROM songs {index} WHERE {clause} ORDER BY {IN_ORDER} LIMIT ? OFFSET ?"
    found = store.songs(database, f"songs.id IN ({page})", [*values, limit, min(offset, total)])
    return Page(sorted(found, key=_place), total)


def named(
    database: Database, artists: Sequence[str], titles: Sequence[str], albums: Sequence[str]
) -> list[Song]:
    """The songs that have one of the artists, one of the albums and one of the titles, of those
    that are given. Each name must be some such song's."""
    given: dict[Field, Sequence[str]] = {"artist": artists, "album": albums, "title": titles}
    songs, where = None, ""
    for field, wanted in given.items():
        if wanted:
            songs = [s for name in wanted for s in _having(database, field, name, songs, where)]
            where += f" {'by' if field == 'artist' else 'on'} {' or '.join(wanted)}"
    return songs or []


def numbered(database: Database, number: int) -> Song:
    if not (0 < number < 2**63 and (found := store.songs(database, "songs.id = ?", [number]))):
        raise NotFoundError(f"There is no song {number} in the library.")
    return found[0]


def _place(song: Song) -> tuple[bool, str, str, bytes]:
    return not song.tags.artist, fold(song.tags.artist), fold(song.tags.album), song.path


def _matching(database: Database, texts: dict[str, str]) -> tuple[str, list[str], int]:
    """A clause, its values, and the number of songs that it selects."""
    phrases = [
        f'{field and field + ":"}("{"".join(own)}"* OR ({" AND ".join(own)}*))'
        for field, text in texts.items()
        for own in spellings(text)[:_MAX_WORDS]
    ]  # These words are in lower case and hold no punctuation, so none can be an operator.
    if phrases and store.has_words_and_landmarks(database):
        values, source = [" AND ".join(phrases)], "FROM words WHERE words MATCH ?"
        if count := database.execute(f"SELECT count(*) {source}", values).fetchone()[0]:
            return f"id IN (SELECT rowid {source})", values, count
    every = "artist_key || ' ' || title_key || ' ' || album_key"
    tests = [
        (f"instr({f'{field}_key' if field else every}, ?)", piece)
        for field, text in texts.items()
        for piece in fold(text).split()[:_MAX_WORDS]
    ]
    clause, values = " AND ".join(test for test, _ in tests), [piece for _, piece in tests]
    query = f"SELECT count(*) FROM songs {clause and 'WHERE'} {clause}"
    return clause or "TRUE", values, database.execute(query, values).fetchone()[0]


def _having(
    database: Database, field: Field, name: str, among: list[Song] | None, where: str
) -> list[Song]:
    """With that name, however it is punctuated, or else by the one artist whose name holds it."""
    if not (key := fold(name)):
        raise ValueError(f"The {field} is empty. Give a name.")
    if among is None:
        if field == "title" and (songs := store.songs(database, "title_key = ?", [key])):
            return songs
        clause, values, _ = _matching(database, {field: name})
        near = store.songs(database, f"songs.id IN (SELECT id FROM songs WHERE {clause})", values)
    by_name: dict[str, list[Song]] = {}
    for song in near if among is None else among:
        for own in _names(song.tags, field):
            by_name.setdefault(own, []).append(song)

    fitting = [own for own in by_name if _joined(own) == _joined(name)]
    if not fitting and field == "artist":
        fitting = _one_artist(name, by_name)
    if fitting:
        return list({song.id: song for own in fitting for song in by_name[own]}.values())
    others = {fold(own): own for own in by_name or _resembling(database, field, key)}
    quoted = " or ".join(f'"{others[other]}"' for other in names.nearest(key, others))
    message = f'No song{where} has the {field} "{name}".'
    raise NotFoundError(f"{message} Did you mean {quoted}?" if quoted else message)


def _names(tags: Tags, field: Field) -> set[str]:
    return {getattr(tags, field), *(tags.artists if field == "artist" else [])}


def _joined(name: str) -> str:
    return "".join(map("".join, spellings(name))) or fold(name)


def _one_artist(part: str, by_name: dict[str, list[Song]]) -> list[str]:
    """The spellings of the one who is meant. A whole word counts for more than part of one."""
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
    """A slip of the fingers spares one end of a name, so a library need not be compared whole."""
    test = f"substr({field}_key, 1, 2) = ? OR substr({field}_key, -2) = ?"
    rows = database.execute(f"SELECT DISTINCT {field} FROM songs WHERE {test}", [key[:2], key[-2:]])
    return [name for (name,) in rows]
