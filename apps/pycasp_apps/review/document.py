"""The file of turns that is being corrected: its versions, backups and conflicts."""

import contextlib
import glob
import hashlib
import itertools
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import Turn
from pycasp.io import TurnFile, atomic_write, checked_turn, decode_text, parse_turns
from pycasp_apps.common.turns import id_of, original_of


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
    """One recording's turns in a file, which keeps its format and everything else that it holds.

    Each save starts from the last version that this object did not write itself. So a turn that is
    deleted, saved and brought back has its words again, and undoing every edit restores every byte.
    """

    def __init__(self, path: Path, recording: Path) -> None:
        self.path, self._recording, self._lock = path, recording, threading.Lock()
        self._written: set[str] = set()
        self._id = ""
        self._latest = b""  # The content as it was last read or written.
        self._start_from(path.read_bytes())

    def read(self) -> Version:
        with self._lock:
            if (content := self.path.read_bytes()) != self._latest:
                self._start_from(content)
            recordings = parse_turns(decode_text(content, str(self.path)), str(self.path))
            turns = [checked_turn(*turn) for turn in recordings.get(self._id, [])]
            return Version(_digest(content), turns, self._base.is_annotated(self._id))

    def save(self, turns: Sequence[Turn], edited: str, own: str = "") -> Saved:
        """Replace the version with the digest `edited`, or save beside it to avoid any loss.

        `own` is the digest of what this editor last wrote. Any other version is backed up before it
        is replaced. Raises ConflictError if the file is no longer the version `edited`.
        """
        with self._lock:
            if (before := self._unchanged(edited)) != self._latest:
                self._start_from(before)
            if (after := self._base.with_turns(self._id, turns, self._recording)) is None:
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
        """Save under a new name, for edits that conflict with the file."""
        with self._lock:
            return self._save_copy(turns, "").path

    def newer_copies(self) -> list[Path]:
        """The copies that were saved beside the file since it was last changed."""
        stem, changed = self.path.stem, self.path.stat().st_mtime_ns
        return [
            path
            for path in sorted(self.path.parent.glob(f"{glob.escape(stem)}.copy*"))
            if original_of(path.stem) == stem and path.stat().st_mtime_ns >= changed
        ]

    def _save_copy(self, turns: Sequence[Turn], own: str) -> Saved:
        content, suffix = self._base.with_turns(self._id, turns, self._recording), self.path.suffix
        if content is None:
            content, suffix = self._base.with_only_turns(self._id, turns, self._recording)
        path = self._free_path(f"{self.path.stem}.copy", suffix, content, own)
        self._write(path, content)
        return Saved(_digest(self._latest), _digest(content), path)

    def _start_from(self, content: bytes) -> None:
        base = TurnFile(content, self.path)
        if not self._id or (base.recordings and self._id not in base.recordings):
            self._id = id_of(self._recording, base.recordings, self.path)
        self._base, self._latest = base, content

    def _unchanged(self, edited: str) -> bytes:
        """The file's content, which must still have the digest `edited`."""
        if not self.path.is_file() or _digest(content := self.path.read_bytes()) != edited:
            raise ConflictError(f"{self.path.name} has been changed by something else.")
        return content

    def _free_path(self, stem: str, suffix: str, content: bytes, own: str = "") -> Path:
        return free_path(self.path, stem, suffix, content, {own} & self._written)

    def _write(self, path: Path, content: bytes, check: Callable[[], object] = bool) -> None:
        write_like(self.path, path, content, check)
        if path.suffix != ".orig":
            self._written.add(_digest(content))


def free_path(
    beside: Path, stem: str, suffix: str, content: bytes, spare: Iterable[str] = ()
) -> Path:
    """The first numbered name that is free, has this content already, or has a `spare` digest."""
    names = (f"{stem}{f'.{n}' * (n > 1)}{suffix}" for n in itertools.count(1))
    digests = {_digest(content), *spare}
    return next(
        path
        for path in map(beside.with_name, names)
        if not path.exists() or (path.is_file() and _digest(path.read_bytes()) in digests)
    )


def write_like(
    original: Path, path: Path, content: bytes, check: Callable[[], object] = bool
) -> None:
    """Write atomically, with the permissions of the original file.

    `check` runs just before the file is replaced, and can prevent that by raising an error.
    """
    try:
        with atomic_write(path) as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(original, file.name)
            file.write(content)
            check()
    except OSError as error:
        raise OSError(
            f"Cannot write {path.name} in {path.absolute().parent}: {error.strerror}. Make "
            "room there, or allow writing, and save again. Your edits are still here."
        ) from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
