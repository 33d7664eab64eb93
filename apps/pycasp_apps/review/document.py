"""The file of turns that is being corrected."""

import codecs
import contextlib
import glob
import hashlib
import itertools
import shutil
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import Turn
from pycasp.io import (
    TURN_SUFFIXES,
    Layout,
    NoPlaceError,
    TurnsByRecording,
    atomic_write,
    checked_turn,
    decode_text,
    format_of,
    format_turns,
    media_in,
    parse_turns,
    turn_format_for_path,
)
from pycasp_apps.common.turns import id_of, original_of

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class ConflictError(Exception):
    """The file is no longer the version that the edits were made to."""


class Version(NamedTuple):
    digest: str
    turns: list[Turn]
    is_annotated: bool
    """Whether turns have words or the like, which joining two of them would lose."""


class Saved(NamedTuple):
    version: str
    """The digest of the file as it is now."""
    written: str
    """The digest of what was written, to be given with the same editor's next save."""
    path: Path
    backup: Path | None = None


class Document:
    """One recording's turns. The file keeps its format, and all else that it holds.

    Each save starts from the last version that was not written here. So a turn that is deleted,
    saved and brought back has its words again, and undoing every edit restores every byte.
    """

    def __init__(self, path: Path, recording: Path) -> None:
        self.path, self._recording, self._lock = path, recording, threading.Lock()
        self._written: set[str] = set()
        self._id, self._latest = "", b""  # The content as it was last read or written.
        self._start_from(path.read_bytes())

    def read(self) -> Version:
        with self._lock:
            if (content := self.path.read_bytes()) != self._latest:
                self._start_from(content)
            turns = [checked_turn(*turn) for turn in self._parsed(content).get(self._id, [])]
            return Version(_digest(content), turns, self._is_annotated())

    def save(self, turns: Sequence[Turn], edited: str, own: str = "") -> Saved:
        """In place of the version with the digest `edited`, or beside it if anything would be lost.

        `own` is what this editor last wrote. Any other version is kept before it is replaced.
        """
        with self._lock:
            if (before := self._unchanged(edited)) != self._latest:
                self._start_from(before)
            if (after := self._rewritten(turns)) is None:
                return self._save_copy(turns, own)._replace(version=edited)
            backup = None
            if after != before:
                if edited != own or own not in self._written:
                    backup = self._free_path(self.path.name, ".orig", before)
                    self._write(backup, before)
                self._write(self.path, after, lambda: self._unchanged(edited))
            self._latest = after
            return Saved(_digest(after), _digest(after), self.path, backup)

    def save_copy(self, turns: Sequence[Turn]) -> Path:
        """Under a new name, for edits that conflict with the file."""
        with self._lock:
            return self._save_copy(turns, "").path

    def newer_copies(self) -> list[Path]:
        """Those that were saved beside the file since it was last changed."""
        stem, changed = self.path.stem, self.path.stat().st_mtime_ns
        return [
            path
            for path in sorted(self.path.parent.glob(f"{glob.escape(stem)}.copy*"))
            if original_of(path.stem) == stem and path.stat().st_mtime_ns >= changed
        ]

    def _save_copy(self, turns: Sequence[Turn], own: str) -> Saved:
        content, ending = self._rewritten(turns), self.path.suffix
        if content is None:
            content = self._encoded(self._formatted({self._id: sorted(turns)}, self._format))
            if not self._holds(content, {self._id: list(turns)}):  # JSON can hold any turn.
                content = self._encoded(self._formatted({self._id: sorted(turns)}, "json"))
                ending = TURN_SUFFIXES["json"]
        path = self._free_path(f"{self.path.stem}.copy", ending, content, own)
        self._write(path, content)
        return Saved(_digest(self._latest), _digest(content), path)

    def _start_from(self, content: bytes) -> None:
        text = decode_text(content, str(self.path), warns=True)
        recordings = parse_turns(text, str(self.path))
        if not self._id or (recordings and self._id not in recordings):
            self._id = id_of(self._recording, recordings, self.path)
        self._base = self._latest = content
        self._text, self._recordings = text, recordings
        self._format = format_of(text) if text.strip() else _format_if_empty(self.path)

    def _unchanged(self, edited: str) -> bytes:
        if not self.path.is_file() or _digest(content := self.path.read_bytes()) != edited:
            raise ConflictError(f"{self.path.name} has been changed by something else.")
        return content

    def _parsed(self, content: bytes) -> TurnsByRecording:
        return parse_turns(decode_text(content, str(self.path)), str(self.path))

    def _layout(self) -> Layout:
        return Layout.of(self._text, self.path, self._recordings, self._id)

    def _is_annotated(self) -> bool:
        try:
            return bool(self._recordings.get(self._id)) and self._layout().is_annotated()
        except NoPlaceError:
            return False

    def _rewritten(self, turns: Sequence[Turn]) -> bytes | None:
        """The whole file with these turns, if it can hold them."""
        wanted = self._recordings | {self._id: sorted(turns)}
        if _comparable(wanted) == _comparable(self._recordings):
            return self._base
        with contextlib.suppress(NoPlaceError):
            for content in self._encodings(self._text_with(wanted)):
                if self._holds(content, wanted):
                    return content
        return None

    def _text_with(self, wanted: TurnsByRecording) -> str:
        as_written = self._formatted(self._recordings, self._format).removeprefix("\ufeff")
        if self._text.strip() in ("", as_written.strip()):
            return self._formatted(wanted, self._format)  # It holds nothing but turns.
        if not self._recordings and self._format == "rttm":
            return f"{self._text.rstrip()}\n{self._formatted(wanted, 'rttm')}"
        return self._layout().rewritten(wanted[self._id])

    def _formatted(self, recordings: TurnsByRecording, format: str) -> str:
        media = {self._id: self._recording, **media_in(self._text, str(self.path))}
        return format_turns(recordings, format, media, self.path.parent)

    def _encodings(self, text: str) -> Iterator[bytes]:
        """The file's own first, so that the program which wrote the file can still read it."""
        if self._format != "eaf":  # Its first line names UTF-8.
            with contextlib.suppress(UnicodeError):
                for mark, encoding in _MARKS.items():
                    if self._base.startswith(mark):
                        yield mark + text.removeprefix("\ufeff").encode(encoding)
                if not self._base.isascii() and self._text.encode("cp1252") == self._base:
                    yield text.encode("cp1252")
        yield self._encoded(text)

    def _encoded(self, text: str) -> bytes:
        """A spreadsheet needs a mark to read UTF-8."""
        if format_of(text) == "csv" and not text.isascii() and not self._is_bare_utf8():
            text = "\ufeff" + text.removeprefix("\ufeff")
        return text.encode(errors="backslashreplace")

    def _is_bare_utf8(self) -> bool:
        return not self._base.isascii() and self._text.encode(errors="replace") == self._base

    def _holds(self, content: bytes, wanted: TurnsByRecording) -> bool:
        try:
            return _comparable(self._parsed(content)) == _comparable(wanted)
        except ValueError:
            return False

    def _free_path(self, stem: str, ending: str, content: bytes, own: str = "") -> Path:
        """The first of this kind that is free, has this content already, or is the editor's own."""
        names = (f"{stem}{f'.{n}' * (n > 1)}{ending}" for n in itertools.count(1))
        spare = {_digest(content)} | ({own} & self._written)
        return next(
            path
            for path in map(self.path.with_name, names)
            if not path.exists() or (path.is_file() and _digest(path.read_bytes()) in spare)
        )

    def _write(self, path: Path, content: bytes, check: Callable[[], object] = bool) -> None:
        """Whole or not at all, and no less private than the file. `check` runs last."""
        try:
            with atomic_write(path) as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(self.path, file.name)
                file.write(content)
                check()
        except OSError as error:
            raise OSError(
                f"Cannot write {path.name} in {path.absolute().parent}: {error.strerror}. Make "
                "room there, or allow writing, and save again. Your edits are still here."
            ) from error
        if path.suffix != ".orig":
            self._written.add(_digest(content))


def _comparable(recordings: TurnsByRecording) -> dict[str, list[Turn]]:
    """As reading a file would give them, where names that look the same are one."""
    return {
        id: sorted(checked_turn(a, b, unicodedata.normalize("NFKC", name)) for a, b, name in turns)
        for id, turns in recordings.items()
        if turns
    }


def _format_if_empty(path: Path) -> str:
    try:
        return turn_format_for_path(path)
    except ValueError:
        return "rttm"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
