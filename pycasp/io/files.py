"""Files on disk and in HDFS: opening them, writing them, and telling whether they have changed.

A file's stamp is its size and its time of change. A stamp costs no reading, and says whether a file
must be looked at again. Only a digest of the content proves that a file is the one that a result
was made from, since a copy can keep both the size and the time.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import stat
import subprocess
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeGuard

import xxhash

File = str | os.PathLike[str] | IO[Any]
"""A path, or a file object. A file object that can seek is read from its start."""


def is_path_or_file(source: object) -> TypeGuard[File]:
    """Whether `source` is a path or a file object, and not data such as an array of samples."""
    return isinstance(source, str | os.PathLike) or (
        hasattr(source, "read") and not hasattr(source, "shape")  # Arrays on a device have both.
    )


def display_name(file: File) -> str:
    """What to call a file in a message: its path, or else its type, such as `<BytesIO>`."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else f"<{type(file).__name__}>"


@contextlib.contextmanager
def opened_at_start(file: File) -> Iterator[IO[Any]]:
    """Open a path, or rewind a file object. The object is left open, and at its old position."""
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


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open `path` for writing bytes, so that it ends up either complete or unchanged.

    The bytes go to a temporary file beside it, which replaces it if the block raises no error.
    """
    target = Path(path)
    if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()  # Write to the file that a link points to, and keep the link.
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
        if error.errno is None:  # It is not a system error, so it already says what is wrong.
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


# Telling whether a file has changed

MAX_FILES_IN_FOLDER = 100_000
_CLOCK_TICK_NS = 2_000_000_000  # Some file systems give two changes this close the same time.


class FileStamp(NamedTuple):
    """A file's size in bytes, and the time of its last change in nanoseconds."""

    size: int
    modified_ns: int


def file_stamps(
    sources: Iterable[Path | str], hadoop: Sequence[str] | None = None
) -> list[FileStamp | None]:
    """The `file_stamp` of each source. A source may also be an `hdfs://` URI.

    `hadoop` is the command that reaches HDFS, and by default it is looked for.
    """
    sources = list(sources)
    remote = _hdfs_stamps([str(each) for each in sources if is_hdfs(each)], hadoop)
    return [remote.get(str(each)) or file_stamp(each) for each in sources]


def file_stamp(path: Path | str) -> FileStamp | None:
    """The stamp of a file or a folder on disk, or None if there is neither at this path."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116 (Path would take "" for the working folder.)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return FileStamp(status.st_size, status.st_mtime_ns)
    return None


def file_digest(path: Path | str, size: int = 1 << 62) -> str:
    """A fast, non-cryptographic hash of a file's content, or of its first `size` bytes."""
    hashed = xxhash.xxh3_128()
    with Path(path).open("rb") as file:
        while block := file.read(min(1 << 20, size - file.tell())):
            hashed.update(block)
    return hashed.hexdigest()


def file_sha256(path: Path | str) -> str:
    """The SHA-256 of a file's content. It is cached, so an unchanged file is not read again."""
    with Path(path).open("rb") as file:
        return _cached_sha256(file, time.time_ns(), file.read)


def read_with_sha256(path: str | os.PathLike[str]) -> tuple[bytes, str]:
    """A file's content, and its `file_sha256`."""
    with Path(path).open("rb") as file:
        began, whole = time.time_ns(), file.read()
        return whole, _cached_sha256(file, began, lambda: whole)


def _cached_sha256(file: IO[bytes], began_ns: int, read: Callable[[], bytes]) -> str:
    """The cache goes by the file's ctime too, which cannot be copied or set back as mtime can."""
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
    """A digest of the content that a file had when its stamp was `earlier`.

    It is None if the file has changed since then, or cannot be read. For a folder, or a file in
    HDFS, the digest is made from stamps alone.
    """
    if earlier is None or is_hdfs(source):
        return earlier and repr(tuple(earlier))
    try:
        found = _folder_digest(Path(source)) if Path(source).is_dir() else file_digest(source)
    except OSError:
        return None
    return found if file_stamp(source) == earlier else None


def _folder_digest(folder: Path) -> str | None:
    files = sorted(map(Path, itertools.islice(files_below(folder), MAX_FILES_IN_FOLDER)))
    if len(files) == MAX_FILES_IN_FOLDER:
        return None
    listing = [(file.relative_to(folder).as_posix(), file_stamp(file)) for file in files]
    return xxhash.xxh3_128_hexdigest(ascii(listing).encode())


def files_below(folder: Path | str) -> Iterator[str]:
    """Links to folders are followed, but each folder is entered only once."""
    entered = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in entered:
            folders.clear()
        else:
            entered.add(real)
            folders.sort()
            yield from (f"{place}/{name}" for name in names)


# Files in HDFS. The `hadoop` command reaches them, since every node has it ready configured.

_LISTED_FILE = re.compile(rb"^-\S+ .*? \d{4}-\d\d-\d\d \d\d:\d\d (.+?)\r?$", re.MULTILINE)
_STATUS = re.compile(rb"^(\d+) (\d+) (.*?)\r?$", re.MULTILINE)
_FILES_AT_ONCE = 2000  # Their names must fit a command line.


def is_hdfs(value: object) -> bool:
    """Whether `value` is a string that begins with `hdfs://`."""
    return isinstance(value, str) and value.startswith("hdfs://")


def find_hadoop() -> list[str] | None:
    home = os.environ.get("HADOOP_HOME")
    found = (home and shutil.which("hadoop", path=Path(home, "bin"))) or shutil.which("hadoop")
    return [found] if found else None


def hdfs_files(uri: str, command: Sequence[str] | None = None) -> list[str]:
    """The sorted URIs of the files in an HDFS folder and its subfolders, or of the one file `uri`.

    `command` is the `hadoop` command, and by default it is looked for.
    """
    done = _hadoop(command, "-ls", "-R", _literal(uri))
    if done.returncode:
        raise OSError(f"Cannot list {uri}: {_complaint(done, '')}")
    authority = "/".join(uri.split("/")[:3])
    paths = (os.fsdecode(path) for path in _LISTED_FILE.findall(done.stdout))
    return sorted(authority + re.sub("^hdfs:(//[^/]*)?", "", path) for path in paths)


def _hdfs_stamps(uris: Sequence[str], command: Sequence[str] | None) -> dict[str, FileStamp]:
    """Those of the files that exist. Each command starts a JVM, so one asks about many files."""
    found: dict[str, FileStamp] = {}
    for first in range(0, len(uris), _FILES_AT_ONCE):
        some = uris[first : first + _FILES_AT_ONCE]
        try:
            done = _hadoop(command, "-stat", "%b %Y %n", *map(_literal, some))
        except OSError:  # Fetching them will say why.
            break
        asked, told = defaultdict(list), defaultdict(list)
        for uri in some:
            asked[_base_name(uri)].append(uri)
        for size, milliseconds, name in _STATUS.findall(done.stdout):
            told[os.fsdecode(name)].append(FileStamp(int(size), int(milliseconds) * 10**6))
        for name, namesakes in asked.items():  # Hadoop prints only base names, in the order asked.
            if len(told[name]) == len(namesakes):
                found |= zip(namesakes, told[name], strict=True)
    return found


def fetch_from_hdfs(
    uris: Sequence[str], folder: Path, command: Sequence[str] | None
) -> dict[str, str | OSError]:
    """Copy files into `folder`. Each URI gives the path of its copy, or else the error.

    A copy has the name of its original. Each command starts a JVM, so one command copies all the
    files whose names differ.
    """
    calls: list[dict[str, str]] = []
    for uri in dict.fromkeys(uris):
        name = _base_name(uri)
        if (call := next((call for call in calls if name not in call), None)) is None:
            calls.append(call := {})
        call[name] = uri

    copies: dict[str, str | OSError] = {}
    for number, call in enumerate(calls):
        (place := folder / str(number)).mkdir()
        arguments = *map(_literal, call.values()), place.absolute().as_uri()
        try:
            done = _hadoop(command, "-get", *arguments)
        except OSError as error:
            return dict.fromkeys(uris, error)
        for name, uri in call.items():
            copies[uri] = os.fspath(place / name)
            if not (place / name).exists():
                copies[uri] = OSError(f"Cannot copy {uri} from HDFS: {_complaint(done, name)}")
    return copies


def _hadoop(command: Sequence[str] | None, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    if not (command := command or find_hadoop()):
        raise OSError("Files in HDFS need the hadoop command. Set HADOOP_HOME, or put it on PATH.")
    # Java takes the encoding of file names from the locale, and YARN gives a task none.
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    return subprocess.run(
        [*command, "fs", *arguments], stdin=subprocess.DEVNULL, capture_output=True, env=environment
    )


def _base_name(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2]


def _literal(uri: str) -> str:
    """Escape the characters that Hadoop would take for a glob pattern."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", uri)


def _complaint(done: subprocess.CompletedProcess[bytes], name: str) -> str:
    """The line of Hadoop's errors that best explains why it failed on the file `name`."""
    lines = done.stderr.decode(errors="replace").splitlines()
    own = [line.partition(": ")[2] for line in lines if re.match("-?(get|ls): ", line)]
    return [f"status {done.returncode}", *lines, *own, *(x for x in own if name in x)][-1]
