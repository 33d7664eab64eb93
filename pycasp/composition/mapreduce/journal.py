"""Results kept in a SQLite file as they arrive, so that a batch can be resumed."""

import contextlib
import functools
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pycasp.composition.mapreduce.parcel import pickled

_APPLICATION_ID = int.from_bytes(b"PCMR", "big")
_FORMAT_VERSION = 1


class Journal:
    """A result stands for the function's name, its keywords, the item and any file it names."""

    def __init__(self, path: Path, function: Callable[[Any], Any]) -> None:
        self._path, self._job = path, _identity(function)
        with self._explained():
            self._database = database = sqlite3.connect(path, timeout=60, isolation_level=None)
            try:
                self._prepare()
            except BaseException:
                database.close()
                raise

    def key(self, item: Any) -> bytes:
        parts = item if isinstance(item, tuple) else [item]
        facts = pickled((item, [_file_facts(part) for part in parts]), "An item")
        return hashlib.sha256(self._job + facts).digest()

    def find(self, key: bytes) -> bytes | None:
        with self._explained():
            row = self._database.execute("SELECT outcome FROM done WHERE key = ?", [key]).fetchone()
        return row and row[0]  # type: ignore[no-any-return]

    def keep(self, key: bytes, outcome: bytes) -> None:
        with self._explained():
            self._database.execute("REPLACE INTO done VALUES (?, ?)", [key, outcome])

    def close(self) -> None:
        self._database.close()

    def _prepare(self) -> None:
        run = self._database.execute
        run("BEGIN IMMEDIATE")
        if not run("SELECT 1 FROM sqlite_master").fetchone():
            run(f"PRAGMA application_id = {_APPLICATION_ID}")
            run(f"PRAGMA user_version = {_FORMAT_VERSION}")
            run("CREATE TABLE done (key BLOB PRIMARY KEY, outcome BLOB NOT NULL)")
        run("COMMIT")
        if run("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if run("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
            raise ValueError(f"{self._path} was written by a newer release. Upgrade PyCASP.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(
                f"Cannot keep results in {self._path}: {error}. Name a new file for resume, in a "
                "folder that exists."
            ) from error


def _identity(function: Any) -> bytes:
    """Not the code, which may have been mended since, unless it has no name to go by."""
    if isinstance(function, functools.partial):
        keywords = sorted(function.keywords.items())
        return _identity(function.func) + pickled((function.args, keywords), "A keyword")
    name = getattr(function, "__qualname__", "<lambda>")
    if "<" in name or hasattr(function, "__self__"):
        return pickled(function, "The function")
    return f"{getattr(function, '__module__', '')}.{name}".encode()


def _file_facts(value: Any) -> tuple[int, int] | None:
    if isinstance(value, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            facts = Path(value).stat()
            return facts.st_size, facts.st_mtime_ns
    return None
