"""Searching a folder of transcripts, with SQLite's full-text search.

The index is a hidden file in the folder. It holds nothing that the transcripts do not, so it is
brought up to date at each search, and made again if it is damaged or from another release.
"""

import contextlib
import os
import re
import sqlite3
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pycasp import PyCASPWarning
from pycasp.io import TURN_SUFFIXES, file_stamp, looks_like_turns, read_text
from pycasp_apps.common.turns import transcripts_below, turns_beside, turns_of
from pycasp_apps.transcripts.cues import join_lines, spaced
from pycasp_apps.transcripts.transcript import Transcript

INDEX_FILE = ".pycasp-search"

_VERSION = 1
_SCHEMA = f"""
CREATE TABLE files (id INTEGER PRIMARY KEY, name BLOB UNIQUE, stamp TEXT);
CREATE VIRTUAL TABLE passages USING fts5(
    words, text UNINDEXED, start UNINDEXED, stop UNINDEXED, speaker UNINDEXED,
    tokenize = "unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
);
PRAGMA user_version = {_VERSION};
"""
_ROWS_PER_FILE = 1 << 24  # A passage's row number tells its file, and its place there.


class Passage(NamedTuple):
    """One speaker's sentence or subtitle."""

    file: Path
    """The transcript."""
    start: float
    end: float
    speaker: str | None
    text: str


def search(
    folder: str | os.PathLike[str], words: str, *, speaker: str | None = None
) -> list[Passage]:
    """The passages that have all the words, in the transcripts below a folder, in order.

    Case and accents are ignored. Words in double quotes must come together, and a word that ends
    in * may go on. `speaker` is a name, or some whole words of one.
    """
    if not (folder := Path(folder)).is_dir():
        raise ValueError(f"There is no folder {folder}. Name the one that holds the transcripts.")
    if not (query := _query(words)):
        raise ValueError(f"There is nothing to search for in {words!r}. Give a word or a number.")
    with _index(folder) as database:
        names = dict(database.execute("SELECT id, name FROM files"))
        if not database.execute("SELECT 1 FROM passages LIMIT 1").fetchone():
            raise ValueError(
                f"There are no transcripts in {folder}. Run `pycasp transcribe` first."
            )
        columns = "rowid, start, stop, speaker, text"
        rows = database.execute(f"SELECT {columns} FROM passages WHERE words MATCH ?", [query])
        found = [
            Passage(folder / os.fsdecode(names[k // _ROWS_PER_FILE]), *rest) for k, *rest in rows
        ]
    if speaker is not None:
        found = [each for each in found if _name(speaker) in _name(each.speaker or "")]
    return sorted(found, key=lambda each: each[:2])


def _name(text: str) -> str:
    plain = (
        c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c)
    )
    return f" {' '.join(''.join(plain).replace('_', ' ').split())} "


def _query(words: str) -> str:
    """Every term is quoted, so that nothing which the user types is an operator."""
    terms = []
    for phrase, word in re.findall(r'["“]([^"”]*)["”]|([^\s"]+)', words):
        if any(map(str.isalnum, text := _searchable(phrase or word))):
            terms.append(f'"{text}"{"*" * text.rstrip().endswith("*")}')
    return " ".join(terms)


def _searchable(text: str) -> str:
    """In scripts without spaces, each character counts as a word."""
    return (
        spaced(unicodedata.normalize("NFKC", _storable(text))).replace('"', " ").replace("\0", " ")
    )


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


@contextlib.contextmanager
def _index(folder: Path) -> Iterator[sqlite3.Connection]:
    """The folder's own index or, where none can be written, one in memory."""
    try:
        try:
            database = _updated(folder / INDEX_FILE, folder)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            (folder / INDEX_FILE).unlink()
            database = _updated(folder / INDEX_FILE, folder)
    except (OSError, sqlite3.OperationalError):
        database = _updated(None, folder)
    with contextlib.closing(database):
        yield database


def _updated(path: Path | None, folder: Path) -> sqlite3.Connection:
    if path is not None:
        path.touch(0o600)  # The transcripts themselves may be private.
    with contextlib.ExitStack() as stack:
        stack.callback((database := sqlite3.connect(path or ":memory:")).close)
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) == 0:
            database.executescript(_SCHEMA)
        elif version != _VERSION:
            raise sqlite3.DatabaseError("it is from another release")
        with database:
            _update(database, folder)
        stack.pop_all()
    return database


def _update(database: sqlite3.Connection, folder: Path) -> None:
    files = {os.fsencode(x[0].relative_to(folder)): x for x in transcripts_below(folder)}
    stamps = {name: _stamp(paths) for name, paths in files.items()}
    for id, name, stamp in database.execute("SELECT id, name, stamp FROM files").fetchall():
        if stamps.get(name) == stamp:
            del files[name]
            continue
        rows = id * _ROWS_PER_FILE, (id + 1) * _ROWS_PER_FILE
        database.execute("DELETE FROM passages WHERE rowid >= ? AND rowid < ?", rows)
        database.execute("DELETE FROM files WHERE id = ?", [id])
    for name, paths in files.items():
        try:
            passages = next(filter(None, map(_passages, paths)), [])
        except (ValueError, OSError) as error:
            warnings.warn(f"Not searching {paths[0]}: {error}", PyCASPWarning, stacklevel=6)
            continue
        id = database.execute(
            "INSERT INTO files VALUES (NULL, ?, ?)", [name, stamps[name]]
        ).lastrowid
        database.executemany(
            "INSERT INTO passages (rowid, words, text, start, stop, speaker) VALUES (?,?,?,?,?,?)",
            ((k, *row) for k, row in enumerate(passages, (id or 0) * _ROWS_PER_FILE)),
        )


def _stamp(paths: list[Path]) -> str:
    """It changes with the transcript, and with any file of turns beside it."""
    beside = [*paths, *map(paths[0].with_suffix, TURN_SUFFIXES.values())]
    return repr([stamp and tuple(stamp) for stamp in map(file_stamp, beside)])


def _passages(path: Path) -> list[tuple[object, ...]]:
    """The speakers are those of the turns beside the transcript, which may have been corrected."""
    if looks_like_turns(text := read_text(path)) or (
        path.suffix.lower() == ".json" and not re.search('"(text|word)"', text)
    ):
        return []
    beside = turns_beside(path)
    parts = Transcript(path).phrases(turns_of(path, beside[0]) if beside else None)
    rows = [(_storable(join_lines([x.text])), x) for x in parts]
    return [
        (_searchable(text), text, x.start, x.end, x.speaker and _storable(x.speaker))
        for text, x in rows
    ]
