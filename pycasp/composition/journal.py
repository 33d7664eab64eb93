"""Results kept in a SQLite file as they arrive, so that a batch can be resumed.

A result that this user's PyCASP wrote bears a signature, and may be any pickle. Any other result
may hold only data, so that someone else's file runs no code.
"""

import collections
import contextlib
import datetime
import functools
import hashlib
import hmac
import io
import itertools
import os
import pickle
import re
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import platformdirs

from pycasp import config
from pycasp.composition.fingerprint import Fingerprint
from pycasp.composition.workers import Outcome, decode, encode, pickled
from pycasp.io import content_digest, file_digest, file_stamp, file_stamps, is_hdfs
from pycasp.io.files import MAX_FILES_IN_FOLDER, FileStamp, files_below
from pycasp.io.rttm import Diarization, Turn

_Function = Callable[[Any], Any]

_APPLICATION_ID = int.from_bytes(b"PCMR", "big")
_FORMAT_VERSION = 2
_FORMAT_1 = "CREATE TABLE done (key BLOB PRIMARY KEY, outcome BLOB NOT NULL)"
_ADDED_IN_2 = (
    "CREATE TABLE results (key BLOB PRIMARY KEY, files BLOB, outcome BLOB, signature BLOB)",
    # A job's fingerprint once it had run, and the one that it had before.
    "CREATE TABLE aliases (after BLOB PRIMARY KEY, before BLOB NOT NULL)",
    "CREATE TABLE format_1 (modified_ns INTEGER)",  # When `done` was last written.
)
_KEY_BYTES = 32


class _Job:
    """A function with its keywords, and the files that the keywords and the configuration name."""

    def __init__(self, function: _Function, journal: Path, hadoop: Sequence[str] | None) -> None:
        settings = config.settings()
        models = settings.segmentation_model, settings.speaker_model
        found = Fingerprint(
            (function, *models, *filter(None, [settings.encoding, settings.asr_model]))
        )
        self.code_files, self._hadoop = found.code_files, hadoop
        self.files: dict[str, tuple[int, str]] = {}
        """The size and the digest of each file that is named."""
        self.stamps: dict[str, FileStamp | None] = {}
        """The files in HDFS, and those inside folders, are compared by size and time."""
        is_known = True
        for name, own in zip(found.strings, file_stamps(found.strings, hadoop), strict=True):
            if own and is_hdfs(name):
                self.stamps[name] = own
            elif own and Path(name).is_dir():
                inside = list(itertools.islice(_files_in(name, journal), MAX_FILES_IN_FOLDER))
                self.stamps |= {file: file_stamp(file) for file in sorted(inside)}
                is_known &= len(inside) < MAX_FILES_IN_FOLDER
            elif own and own.size and os.access(name, os.R_OK):  # An empty one may become a log.
                self.files[name] = own.size, file_digest(name)
        listing = [ascii(self.stamps)] if self.stamps else []
        digest = Fingerprint((found.digest, self.files, *listing)).digest
        self.digest = digest if is_known else os.urandom(len(digest))

    def has_only_grown(self) -> bool:
        """Whether its files still begin as they did, and its folders have only gained files."""
        return file_stamps(self.stamps, self._hadoop) == list(self.stamps.values()) and all(
            file_stamp(name) and file_digest(name, size) == old
            for name, (size, old) in self.files.items()
        )


def _files_in(folder: str, journal: Path) -> Iterator[str]:
    """All but the journal, and SQLite's file beside it."""
    journal = journal.resolve()
    own = journal.name, f"{journal.name}-journal"
    for file in files_below(folder):
        if not (file.endswith(own) and Path(file).resolve() in map(journal.with_name, own)):
            yield file


class Journal:
    """A result is reused when the job, the item and the files that the item names are the same."""

    def __init__(
        self,
        path: Path,
        function: _Function,
        items: Mapping[int, Any],
        hadoop: Sequence[str] | None,
    ) -> None:
        self._path, self._function, self._items, self._hadoop = path, function, items, hadoop
        if isinstance(function, functools.partial):
            pickled(function.keywords, "A keyword")
        self._job, self._secret = _Job(function, path, hadoop), _signing_key()
        self._fingerprints = {}
        for index, item in items.items():
            pickled(item, f"Item {index}")  # Or else only its type would be known.
            found = Fingerprint(item)
            self._fingerprints[index] = found.digest, list(found.strings)
        names = list({name for _, own in self._fingerprints.values() for name in own})
        self._stamps = dict(zip(names, file_stamps(names, hadoop), strict=True))
        written = file_stamp(path)
        with self._explained():
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None)
            try:
                self._prepare(written.modified_ns if written else 0)
                alias = self._one("SELECT before FROM aliases WHERE after = ?", self._job.digest)
                self._name = alias or self._job.digest
            except BaseException:
                self._database.close()
                raise

    def find(self, index: int) -> Outcome | None:
        key = self._key(index)
        with self._explained():
            query = "SELECT files, outcome, signature FROM results WHERE key = ?"
            row = self._database.execute(query, [key]).fetchone()
        if row is None or not all(isinstance(cell, bytes) for cell in row):
            return None
        files, message, signature = row
        if files != self._files(index):
            return None
        is_ours = hmac.compare_digest(self._signature(key + message), signature)
        return self._decoded(index, message, pickle.loads if is_ours else load_data)

    def keep(self, outcome: Outcome) -> None:
        key, message = self._key(outcome.index), encode(replace(outcome, warnings=()))
        row = key, self._files(outcome.index), message, self._signature(key + message)
        with self._explained():
            self._database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", row)

    def note_side_effects(self) -> None:
        """A function that has filled a cache, a log or a folder is still the same function."""
        after = _Job(self._function, self._path, self._hadoop).digest
        if after != self._job.digest and self._job.has_only_grown():
            with self._explained():
                self._database.execute("REPLACE INTO aliases VALUES (?, ?)", [after, self._name])

    def adopt_format_1(self, function: _Function) -> None:
        """Take over the results that format 1 kept for the function as the user gave it.

        They were kept under its name alone, so they count only if its code is older than they are.
        """
        with self._explained():
            if not self._one("SELECT 1 FROM done"):
                return
            written = self._one("SELECT modified_ns FROM format_1")
            files = [*self._job.code_files, *self._job.files, *self._job.stamps]
            stamps = file_stamps(files, self._hadoop)
            if not all(own and own.modified_ns <= written for own in stamps):
                return
            job = _job_in_format_1(function)
            for index, item in self._items.items():
                key = hashlib.sha256(job + _item_in_format_1(item)).digest()
                message = self._one("SELECT outcome FROM done WHERE key = ?", key)
                if message and (outcome := self._decoded(index, message, load_data)):
                    self.keep(outcome)
                    self._database.execute("DELETE FROM done WHERE key = ?", [key])

    def close(self) -> None:
        self._database.close()

    def _key(self, index: int) -> bytes:
        return hashlib.sha256(self._name + self._fingerprints[index][0]).digest()

    def _signature(self, message: bytes) -> bytes:
        return hmac.digest(self._secret, message, "sha256")

    def _files(self, index: int) -> bytes | None:
        """A digest of the files that the item names, or None if one has changed during the job.

        A file that was not there at the start is the function's output, and counts as it is now.
        """
        names = self._fingerprints[index][1]
        there = {name: own for name in names if (own := self._stamps[name] or file_stamp(name))}
        contents = {name: content_digest(name, own) for name, own in there.items()}
        is_known = None not in contents.values() and all(n in there for n in names if is_hdfs(n))
        return Fingerprint(contents).digest if is_known else None

    def _decoded(self, index: int, message: bytes, loads: Callable[[bytes], Any]) -> Outcome | None:
        outcome = decode(message, index, self._items[index], loads)
        return outcome if outcome.error is None else None

    def _one(self, query: str, *values: object) -> Any:
        row = self._database.execute(query, values).fetchone()
        return row and row[0]

    def _prepare(self, modified_ns: int) -> None:
        run = self._database.execute
        run("BEGIN IMMEDIATE")
        if not self._one("SELECT 1 FROM sqlite_master"):
            run(f"PRAGMA application_id = {_APPLICATION_ID}")
            run(_FORMAT_1)
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if (version := self._one("PRAGMA user_version")) > _FORMAT_VERSION:
            raise ValueError(f"{self._path} was written by a newer release. Upgrade PyCASP.")
        if version < _FORMAT_VERSION:
            for statement in _ADDED_IN_2:
                run(statement)
            run("INSERT INTO format_1 VALUES (?)", [modified_ns])
            run(f"PRAGMA user_version = {_FORMAT_VERSION}")
        run("COMMIT")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(
                f"Cannot keep results in {self._path}: {error}. Name a new file for resume, in a "
                "folder that exists."
            ) from error


def _job_in_format_1(function: Any) -> bytes:
    if isinstance(function, functools.partial):
        keywords = sorted(function.keywords.items())
        return _job_in_format_1(function.func) + pickled((function.args, keywords), "A keyword")
    name = getattr(function, "__qualname__", "<lambda>")
    if "<" in name or hasattr(function, "__self__"):
        return pickled(function, "The function")
    return f"{getattr(function, '__module__', '')}.{name}".encode()


def _item_in_format_1(item: Any) -> bytes:
    parts = item if isinstance(item, tuple) else [item]
    found = (
        file_stamp(Path(part)) if isinstance(part, str | os.PathLike) else None for part in parts
    )
    return pickled((item, [own and tuple(own) for own in found]), "An item")


def _signing_key() -> bytes:
    """The key lies among the user's own files. If that is impossible, it is temporary."""
    key = secrets.token_bytes(_KEY_BYTES)
    path = config.user_folder(platformdirs.user_state_path) / "resume.key"
    if path.is_absolute():  # With no home, it would lie in the working folder.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Appending lets jobs that start together all agree on the first key.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            with os.fdopen(descriptor, "a+b", buffering=0) as file:
                if file.tell() < _KEY_BYTES:
                    file.write(key)
                file.seek(0)
                key = (file.read(_KEY_BYTES) + key)[:_KEY_BYTES]
    return key


def load_data(message: bytes) -> Any:
    """Numbers, text, containers, paths, times, turns and arrays. Anything else raises."""
    return _DataUnpickler(io.BytesIO(message)).load()


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MAKERS[f"{module.partition('.')[0]}.{name}"]


class _DataType:
    """Stands in for a dtype, whose own pickle can turn an array's bytes into pointers."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise pickle.UnpicklingError(f"{code} is not a plain type")
        self._dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._dtype = self._dtype.newbyteorder(state[1])

    def array(self, buffer: Any) -> Any:
        return np.frombuffer(bytearray(buffer), self._dtype)


_MAKERS: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (complex, range, slice, set, frozenset)},
    **{f"datetime.{name}": getattr(datetime, name) for name in ("date", "datetime", "timedelta")},
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "pathlib.PosixPath": Path,
    "pathlib.WindowsPath": Path,
    "pathlib.PurePosixPath": PurePosixPath,
    "pathlib.PureWindowsPath": PureWindowsPath,
    "pycasp.Turn": Turn,
    "pycasp.Diarization": Diarization,
    "numpy.dtype": _DataType,
    "numpy.scalar": lambda kind, data: _DataType.array(kind, data)[0],
    "numpy._frombuffer": lambda data, kind, shape, order: _DataType.array(kind, data).reshape(
        shape, order=order
    ),
}
