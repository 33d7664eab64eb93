"""Compiled libraries on disk, shared by every process that uses the same folder.

An entry is a folder, `<name>-<key>`, with the source, what the compiler made of it, their checksum
and the build log. It is made under another name and renamed into place, so there are no locks, and
a process that is killed or loses a race leaves nothing that could block or mislead the next one. A
note is one small file, `<name>-<key>.json`, and is made in the same way.

An entry's modification time is when it was last loaded, and a full cache drops the least recently
used. Notes are never dropped, since they are tiny and tuning is slow.
"""

import atexit
import contextlib
import errno
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from pycasp.config import user_folder
from pycasp.errors import CompilerError, warn
from pycasp.jit.compiler import Loaded, Toolchain, this_processor
from pycasp.jit.render import Source

MAX_BYTES = 500_000_000  # Some thousands of libraries for a processor, or hundreds for a GPU.

_CHECKSUM, _LOG = "kernel.sha256", "build.log"
_DATA, _DATA_CHECKSUM = "data", "data.sha256"

# The folder may hold other people's files too, and only what has these names is ours to remove.
_OURS = re.compile(r"[^.].*-[0-9a-f]{24}(\.failed|\.json)?")
_SCRATCH = re.compile(r"\.building-[0-9a-f]{32}")
_ABANDONED_SECONDS = 3600


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder or user_folder(platformdirs.user_cache_path)

    def entries(self) -> list[Path]:
        """The folders of the libraries that have been built."""
        return sorted(path.parent for path in self.folder.glob(f"[!.]*/{_CHECKSUM}"))

    def contents(self) -> list[Path]:
        """Libraries, failed builds, notes, and old scratch folders of killed processes."""
        found = []
        for path in sorted(self.folder.glob("*")) if self.folder.is_absolute() else []:
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name) or (
                    _SCRATCH.fullmatch(path.name)
                    and time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS
                ):
                    found.append(path)
        return found

    @staticmethod
    def usage(path: Path) -> tuple[float, int]:
        """When one of the contents was last used, and its bytes."""
        try:
            files = path.iterdir() if path.is_dir() else [path]
            return path.lstat().st_mtime, sum(file.lstat().st_size for file in files)
        except OSError:  # Another process has just replaced it, or it is damaged.
            return 0.0, 0

    def clear(self) -> int:
        """Remove the contents, and say how many there were. Running programs are not disturbed."""
        contents = self.contents()
        for path in contents:
            _remove(path)
            if os.path.lexists(path):
                raise PermissionError(errno.EACCES, "Could not be removed", str(path))
        return len(contents)

    def read_note(self, name: str) -> str:
        """Its text, which is empty if it cannot be read."""
        return _text(self.folder / f"{name}.json") if self.folder.is_absolute() else ""

    def notes(self, kind: str) -> list[str]:
        return [_text(path) for path in self.contents() if path.match(f"{kind}-*.json")]

    def write_note(self, name: str, text: str) -> None:
        """A note only saves time, so a failure to write it is ignored."""
        scratch = self._scratch_folder()
        with contextlib.suppress(OSError):
            (scratch / name).write_text(text, encoding="utf-8")
            _publish(scratch / name, scratch.with_name(f"{name}.json"))
        _remove(scratch)

    def read_data(self, name: str) -> bytes | None:
        """An entry that is data and not a library, if a sound copy is there."""
        entry = self.folder / name
        with contextlib.suppress(OSError):
            content = (entry / _DATA).read_bytes() if self.folder.is_absolute() else b""
            if content and _data_checksum(name, content) == (entry / _DATA_CHECKSUM).read_bytes():
                with contextlib.suppress(OSError):
                    os.utime(entry)
                return content
        return None

    def write_data(self, name: str, content: bytes) -> None:
        """As with a note, a failure to write the entry is ignored."""
        self._trim()
        scratch = self._scratch_folder()
        with contextlib.suppress(OSError):
            (scratch / _DATA).write_bytes(content)
            (scratch / _DATA_CHECKSUM).write_bytes(_data_checksum(name, content))
            _publish(scratch, scratch.with_name(name))
        _remove(scratch)

    def find(
        self, name: str, source: Source, compiler: Toolchain[Loaded], flags: Sequence[str]
    ) -> Loaded | None:
        """Load the library if it has been built and is undamaged."""
        if not self.folder.is_absolute():  # No code is ever loaded from the working folder.
            return None
        entry = self.folder / _entry_name(name, source, compiler, flags)
        with contextlib.suppress(OSError):
            # The loader would crash on a library that was cut short, so it must not see one.
            text = _text(entry / compiler.source_name)
            if _checksum(entry, source, text, compiler) == (entry / _CHECKSUM).read_bytes():
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    os.utime(entry)
                return compiler.load(entry, text, flags)
        return None

    def load(
        self, name: str, source: Source, compiler: Toolchain[Loaded], flags: Sequence[str]
    ) -> Loaded:
        """Load the library, building it first if need be."""
        if library := self.find(name, source, compiler, flags):
            return library
        text = source.text()
        self._trim()
        scratch = self._scratch_folder()
        entry = scratch.with_name(_entry_name(name, source, compiler, flags))
        copy = scratch.with_name(_scratch_name())
        try:
            (scratch / compiler.source_name).write_text(text, encoding="utf-8")
            built, log = compiler.build(scratch, text, flags)
            if not built:
                entry = entry.with_name(f"{entry.name}.failed")
            log = log.replace(str(scratch), str(entry))
            (scratch / _LOG).write_text(log, encoding="utf-8", errors="replace")
            if not built:
                _publish(scratch, entry)
                raise CompilerError(
                    f"Could not compile {entry / compiler.source_name}:\n{log.rstrip()}"
                )
            (scratch / _CHECKSUM).write_bytes(_checksum(scratch, source, text, compiler))
            # No other process can take the library away from here. A copy goes into the cache,
            # since Windows will not rename a folder whose library is loaded.
            library = compiler.load(scratch, text, flags)
            if not self.find(name, source, compiler, flags):
                copy.mkdir()
                for file in scratch.iterdir():
                    shutil.copyfile(file, copy / file.name)
                _publish(copy, entry)
            return library
        except OSError as error:
            raise CompilerError(
                f"Could not store and load a kernel in {entry.parent}: {error}. The disk may be "
                "full, or may forbid running code (noexec). Set PYCASP_CACHE_DIR to another folder."
            ) from error
        finally:
            _remove(scratch)  # On Windows a loaded library stays, for a later trim to remove.
            _remove(copy)

    def _trim(self) -> None:
        total = 0
        folders = [(*self.usage(path), path) for path in self.contents() if path.suffix != ".json"]
        for _, size, path in sorted(folders, reverse=True):
            if (total := total + size) > MAX_BYTES or _SCRATCH.fullmatch(path.name):
                _remove(path)

    def _scratch_folder(self) -> Path:
        name = _scratch_name()
        with contextlib.suppress(OSError):
            if self.folder.is_absolute():  # With no home, the default is "~/...", unexpanded.
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self.folder / name).mkdir()
                return self.folder / name
        scratch = _temporary_cache(self.folder) / name
        scratch.mkdir(parents=True)
        return scratch


def _scratch_name() -> str:
    return f".building-{uuid.uuid4().hex}"


def _entry_name(name: str, source: Source, compiler: Toolchain[Any], flags: Sequence[str]) -> str:
    parts = (source.key, compiler.identity, tuple(flags), this_processor().features)
    return f"{name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:24]}"


def _checksum(entry: Path, source: Source, text: str, compiler: Toolchain[Any]) -> bytes:
    """It covers the key too, so that a sound library under the wrong name does not pass."""
    content = b"".join((entry / name).read_bytes() for name in compiler.products)
    return _data_checksum(source.key + text, content)


def _data_checksum(name: str, content: bytes) -> bytes:
    (hashed := hashlib.sha256(name.encode())).update(content)
    return hashed.hexdigest().encode()


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _publish(scratch: Path, entry: Path) -> None:
    """Rename `scratch` to `entry`, in place of any damaged entry of that name."""
    try:
        scratch.rename(entry)
    except OSError:
        _remove(entry)
        with contextlib.suppress(OSError):  # Another process has just published the same thing.
            scratch.rename(entry)


@functools.cache
def _temporary_cache(unwritable: Path) -> Path:
    """A private folder that lasts as long as this process."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="pycasp-"))
    except OSError as error:
        raise CompilerError(
            f"Neither {unwritable} nor a temporary folder can be written to. Set "
            "PYCASP_CACHE_DIR to a folder that can."
        ) from error
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Forked children inherit this handler.
            shutil.rmtree(folder, ignore_errors=True)

    warn(
        f"Cannot write to the cache folder {unwritable}, so kernels are compiled again in every "
        "run. Set PYCASP_CACHE_DIR, or cache_dir in the configuration, to a folder that you own."
    )
    return folder
