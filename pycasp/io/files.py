"""Reading a path or a file object, and writing a file so that it is complete or untouched."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeGuard

File = str | os.PathLike[str] | IO[Any]
"""A path, or an object with `read`. One that can seek is read from its start."""


def is_file(source: object) -> TypeGuard[File]:
    return isinstance(source, str | os.PathLike) or (
        hasattr(source, "read") and not hasattr(source, "shape")  # Arrays on a device have both.
    )


def name_of(file: File) -> str:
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
        raise ValueError(f"{name_of(file)} has been closed. Give its path, or keep it open.")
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
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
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
