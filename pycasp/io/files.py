"""Reading a path or a file object, and writing a file so that it is complete or untouched."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeGuard

import xxhash

from pycasp.io import hdfs

# JOINED from files.py:
# Reading a path or a file object, and writing a file so that it is complete or untouched.

File = str | os.PathLike[str] | IO[Any]
"""A path, or an object with `read`. One that can seek is read from its start."""


def is_path_or_file(source: object) -> TypeGuard[File]:
    return isinstance(source, str | os.PathLike) or (
        hasattr(source, "read") and not hasattr(source, "shape")  # Arrays on a device have both.
    )


def display_name(file: File) -> str:
    """For messages."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else f"<{type(file).__name__}>"


@contextlib.contextmanager
def reading(file: File) -> Iterator[IO[Any]]:
    """The file, open at its start. A caller's object is left open, and where it was."""
    if isinstance(file, str | os.PathLike):
        with Path(file).open("rb", buffering=0) as opened:
            yield opened
    elif not hasattr(file, "read"):
        hint = " Wrap a file's content in io.BytesIO." * isinstance(file, bytes | bytearray)
        raise ValueError(f"Expected a path or a file object, not {type(file).__name__}.{hint}")
    elif getattr(file, "closed", False):
        raise ValueError(f"{display_name(file)} has been closed. Give its path, or keep it open.")
    elif getattr(file, "seekable", bool)():
        position = file.tell()
        try:
            file.seek(0)
            yield file
        finally:
            file.seek(position)
    else:
        yield file


def read_whole(file: File) -> bytes | str:
    """Text comes only from an object that was opened for it."""
    with reading(file) as opened:
        content: bytes | str = opened.read()
    return content


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file beside `path`, which takes its place if the block ends well."""
    target = Path(path)
    if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()  # Through a link, not over it.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno is None:  # Not the system's, so it already says what is wrong.
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


# JOINED from stamps.py:
# Telling whether a file has changed.
#
# A stamp costs no reading, and says whether a file must be looked at again. Whether it is the one
# that a result was made from is settled by its content, since copying can keep a size and a time.

_MAX_FILES_IN_FOLDER = 100_000
_CLOCK_TICK_NS = 2_000_000_000  # Some file systems give two changes this close the same time.


class FileStamp(NamedTuple):
    size: int
    modified_ns: int


def file_stamps(
    sources: Iterable[Path | str], hadoop: Sequence[str] | None = None
) -> list[FileStamp | None]:
    """None stands for what is neither a file nor a folder, on a disk or in HDFS."""
    sources = list(sources)
    remote = hdfs.sizes_and_times([str(each) for each in sources if hdfs.is_hdfs(each)], hadoop)
    return [FileStamp(*remote[each]) if each in remote else file_stamp(each) for each in sources]


def file_stamp(path: Path | str) -> FileStamp | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116 (Path would take "" for the working folder.)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return FileStamp(status.st_size, status.st_mtime_ns)
    return None


def file_digest(path: Path | str, size: int = 1 << 62) -> str:
    """Of a file's content, or of its first `size` bytes."""
    hashed = xxhash.xxh3_128()
    with Path(path).open("rb") as file:
        while block := file.read(min(1 << 20, size - file.tell())):
            hashed.update(block)
    return hashed.hexdigest()


def file_sha256(path: Path | str) -> str:
    """Of a file's content. It is noted in the cache, so an unchanged file is not read again."""
    with Path(path).open("rb") as file:
        return _sha256(file, time.time_ns(), file.read)


def read_with_sha256(path: str | os.PathLike[str]) -> tuple[bytes, str]:
    with Path(path).open("rb") as file:
        began, whole = time.time_ns(), file.read()
        return whole, _sha256(file, began, lambda: whole)


def _sha256(file: IO[bytes], began_ns: int, read: Callable[[], bytes]) -> str:
    """Unlike a stamp, the time of a file's last change of status cannot be copied or set back."""
    from pycasp.config import settings
    from pycasp.jit.cache import Cache  # The command imports this module before it needs NumPy.

    def identity() -> tuple[str, bool]:
        s = os.fstat(file.fileno())
        is_settled = stat.S_ISREG(s.st_mode) and s.st_ctime_ns < began_ns - _CLOCK_TICK_NS
        return f"{s.st_dev} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}", is_settled

    cache = Cache(settings().cache_dir)
    note = f"sha256-{xxhash.xxh3_128_hexdigest(os.fsencode(Path(file.name).absolute()))[:24]}"
    (before, is_settled), noted = identity(), cache.read_note(note)
    if is_settled and (match := re.fullmatch(rf'"{before} ([0-9a-f]{{64}})"', noted)):
        return match[1]
    found = hashlib.sha256(read()).hexdigest()
    if identity() == (before, True):
        cache.write_note(note, f'"{before} {found}"')
    return found


def content_digest(source: Path | str, earlier: FileStamp | None) -> str | None:
    """A digest of what was there when it had that stamp, or None if that cannot be known now.

    A folder, or a file in HDFS, goes by stamps alone.
    """
    if earlier is None or hdfs.is_hdfs(source):
        return earlier and repr(tuple(earlier))
    try:
        found = _of_folder(Path(source)) if Path(source).is_dir() else file_digest(source)
    except OSError:
        return None
    return found if file_stamp(source) == earlier else None


def _of_folder(folder: Path) -> str | None:
    below = (Path(place, name) for place, _, names in os.walk(folder) for name in names)
    files = sorted(itertools.islice(below, _MAX_FILES_IN_FOLDER))
    listing = [(file.relative_to(folder).as_posix(), file_stamp(file)) for file in files]
    return (
        xxhash.xxh3_128_hexdigest(ascii(listing).encode())
        if len(files) < _MAX_FILES_IN_FOLDER
        else None
    )
