"""The file of turns that is being corrected."""

import hashlib
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import Turn
from pycasp_apps.common.files import replacing
from pycasp_apps.common.text import decode
from pycasp_apps.common.turn_files import (
    Recordings,
    format_named_by,
    format_of,
    format_turns,
    id_of,
    media_in,
    parse_turns,
)


class ConflictError(Exception):
    """The file is no longer the version that the edits were made to."""


class Version(NamedTuple):
    digest: str
    turns: list[Turn]


class Document:
    """One recording's turns. The file keeps its format, and any other recordings that it has."""

    def __init__(self, path: Path, recording: Path) -> None:
        self.path, self._recording, self._lock = path, recording, threading.Lock()
        self._content = path.read_bytes()  # As it was last read or written.
        self._id = id_of(recording, self._parsed(self._content), path)
        self._written: set[str] = set()

    def read(self) -> Version:
        with self._lock:
            content = self.path.read_bytes()
            recordings, self._content = self._parsed(content), content
        if recordings and self._id not in recordings:
            self._id = id_of(self._recording, recordings, self.path)
        return Version(_digest(content), recordings.get(self._id, []))

    def save(self, turns: Sequence[Turn], edited: str) -> tuple[str, Path | None]:
        """In place of the version with that digest. Gives the new digest, and any backup made.

        A version that was not written here is kept beside the file before it is replaced.
        """
        with self._lock:
            before, backup = self._unchanged(edited), None
            after = self._formatted(before, turns)
            if edited not in self._written:
                backup = self._keep(before, ".orig", self.path.name)
            with replacing(self.path) as file:
                file.write(after)
                self._unchanged(edited)  # Again, as late as can be.
            self._content = after
            self._written.add(_digest(after))
            return _digest(after), backup

    def save_copy(self, turns: Sequence[Turn]) -> Path:
        """Under a new name, for edits that conflict with the file."""
        with self._lock:
            content = self._formatted(self._content, turns)
            return self._keep(content, self.path.suffix, f"{self.path.stem}.copy")

    def _unchanged(self, edited: str) -> bytes:
        if not self.path.is_file() or _digest(content := self.path.read_bytes()) != edited:
            raise ConflictError(f"{self.path.name} has been changed by something else.")
        return content

    def _parsed(self, content: bytes) -> Recordings:
        return parse_turns(decode(content, str(self.path)), str(self.path))

    def _formatted(self, like: bytes, turns: Sequence[Turn]) -> bytes:
        text = decode(like, str(self.path))
        format = format_of(text) if text.strip() else _format_if_empty(self.path)
        recordings = self._parsed(like) | {self._id: sorted(turns)}
        media = {self._id: self._recording, **media_in(text, str(self.path))}
        return format_turns(recordings, format, media).encode(errors="backslashreplace")

    def _keep(self, content: bytes, ending: str, stem: str) -> Path:
        """In the first file of this kind that is free, or that has this content already."""
        names = (f"{stem}{f'.{n}' * (n > 1)}{ending}" for n in itertools.count(1))
        path = next(
            path
            for path in map(self.path.with_name, names)
            if not path.exists() or path.read_bytes() == content
        )
        path.touch(self.path.stat().st_mode if self.path.exists() else 0o666)  # No less private.
        with replacing(path) as file:
            file.write(content)
        return path


def _format_if_empty(path: Path) -> str:
    try:
        return format_named_by(path)
    except ValueError:
        return "rttm"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
