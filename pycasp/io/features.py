"""Any feature file, known by its first bytes and its size."""

import codecs
import contextlib
import io
import math
import operator
import os
import re
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, SupportsIndex

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import DTypeLike, NDArray

from pycasp.errors import FormatError
from pycasp.io.text import decode_text, filled_lines, quoted_excerpt, read_text

# JOINED from utterances.py:
# What every kind of feature file is read as.

Reader = Callable[[], NDArray[Any]]


class Utterances:
    """The (frames, D) arrays of a feature file, in its order. Made by `read_features`.

    Each is read whenever it is asked for, so no array is kept and no file stays open.
    """

    def __init__(
        self, entries: Iterable[tuple[str, Reader]], hop_seconds: float | None = None
    ) -> None:
        self._names, self._readers = zip(*entries, strict=True)
        self._hop_seconds = hop_seconds

    def __repr__(self) -> str:
        return f"<Utterances: {len(self)}, from {self._names[0]!r}>"

    @property
    def names(self) -> tuple[str, ...]:
        """Each utterance's id, or the file's stem in a format that has none."""
        return self._names

    @property
    def hop_seconds(self) -> float | None:
        """The time from one frame to the next, if the file gives it."""
        return self._hop_seconds

    def __len__(self) -> int:
        return len(self._readers)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: SupportsIndex) -> NDArray[Any]:
        if not isinstance(position, SupportsIndex):
            raise TypeError(
                f"Utterances are found by position, not by {type(position).__name__}. For a name, "
                "use names.index(name)."
            )
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no position {position} in {len(self)} utterances.")
        frames: NDArray[Any] = self._readers[position]()
        # Kaldi gives an empty utterance no columns either, and so it would not join the others.
        return frames.reshape(0, self._n_features) if frames.shape == (0, 0) else frames

    @cached_property
    def _n_features(self) -> int:
        return next(filter(None, (read().shape[1] for read in self._readers)), 0)


# JOINED from binary.py:
# Reading from files whose headers may claim anything.


def open_regular(path: Path) -> BufferedReader:
    """Raises OSError for a pipe or a device, without waiting for it or taking anything from it."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(f"{path} is not a regular file, and features must be read more than once.")
    return path.open("rb")


def bytes_left(file: BinaryIO) -> int:
    return max(os.fstat(file.fileno()).st_size - file.tell(), 0)


def check_holds(file: BinaryIO, where: str, n_bytes: int) -> None:
    if n_bytes > (left := bytes_left(file)):
        raise ValueError(
            f"{where} is cut short or damaged: it needs {n_bytes:,} more bytes, and the file has "
            f"{left:,}. Copy or make the file again."
        )


def read_array(file: BinaryIO, where: str, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """The next values, in this machine's byte order. Nothing is allocated unless they are there."""
    stored = np.dtype(dtype)
    check_holds(file, where, math.prod(shape) * stored.itemsize)
    values = np.fromfile(file, stored, math.prod(shape)).reshape(shape)
    return values if stored.isnative else values.byteswap(inplace=True).view(stored.newbyteorder())


# JOINED from htk.py:
# HTK parameter files: a header of 12 bytes, and then frames of floats or of scaled integers.

_HEADER_BYTES = 12
_TICKS_PER_SECOND = 10_000_000

# A kind is a base, up to PLP, and flags.
_BASE, _LAST_BASE = 0o77, 11
_COMPRESSED, _CHECKSUM, _QUANTISED = 0o2000, 0o10000, 0o40000
_NOT_FLOATS = {0: "a waveform", 5: "IREFC integers", 10: "DISCRETE symbols"}
_SCALE_ROWS = 4  # A compressed file counts its scales and offsets as so many frames.


# JOINED: `_Header` clashed and was renamed by a tool; name it well, or merge the two.
class _HeaderHtk(NamedTuple):
    order: str
    n_rows: int
    hop_ticks: int
    row_bytes: int
    kind: int

    def accounts_for(self, size: int) -> bool:
        spare = size - _HEADER_BYTES - self.n_rows * self.row_bytes
        return spare == 0 or (spare == 2 and bool(self.kind & _CHECKSUM))


# JOINED: `recognises` clashed and was renamed by a tool; name it well, or merge the two.
def recognises_htk(head: bytes, size: int) -> bool:
    return _find_header(head, size) is not None


# JOINED: `read` clashed and was renamed by a tool; name it well, or merge the two.
def read_htk(path: Path) -> Utterances:
    with open_regular(path) as file:
        hop_seconds = _header_htk(file, str(path)).hop_ticks / _TICKS_PER_SECOND
    return Utterances([(path.stem, partial(_frames_htk, path))], hop_seconds or None)


# JOINED: `_frames` clashed and was renamed by a tool; name it well, or merge the two.
def _frames_htk(path: Path) -> NDArray[Any]:
    with open_regular(path) as file:
        order, n_rows, _, row_bytes, kind = _header_htk(file, name := str(path))
        if not kind & _COMPRESSED:
            return read_array(file, name, f"{order}f4", n_rows, row_bytes // 4)
        scales, offsets = read_array(file, name, f"{order}f4", 2, row_bytes // 2)
        codes = read_array(file, name, f"{order}i2", n_rows - _SCALE_ROWS, row_bytes // 2)
    with np.errstate(all="ignore"):  # Whatever takes the frames checks that they are finite.
        frames: NDArray[np.float32] = codes + offsets
        frames /= scales
    return frames


def _find_header(head: bytes, size: int) -> _HeaderHtk | None:
    """HTK has no signature. A header must account for the file's size, or else look typical."""
    if len(head) < _HEADER_BYTES:
        return None
    # HTK writes big-endian, unless it is told to use the machine's own order.
    headers = [_HeaderHtk(order, *struct.unpack_from(f"{order}IIHH", head)) for order in "><"]
    headers = [
        header
        for header in headers
        if header.hop_ticks <= 10 * _TICKS_PER_SECOND
        and header.row_bytes > 0
        and header.row_bytes % 2 == 0
        and header.kind & _BASE <= _LAST_BASE
    ]
    exact = [header for header in headers if header.accounts_for(size)]
    # An ID3 tag, for one, could pass the other tests. But audio's signatures are text, and hops
    # are whole tenths of a millisecond.
    is_signed = all(0x20 <= byte < 0x7F for byte in head[:3])
    typical = [each for each in headers if each.hop_ticks and each.hop_ticks % 1000 == 0]
    return next(iter(exact if exact or is_signed else typical), None)


# JOINED: `_header` clashed and was renamed by a tool; name it well, or merge the two.
def _header_htk(file: BinaryIO, name: str) -> _HeaderHtk:
    """Raises ValueError unless the frames that follow it can be read."""
    size = bytes_left(file)
    header = _find_header(file.read(_HEADER_BYTES), size)
    if header is None:
        raise ValueError(f"{name} has changed since it was opened, and is no longer an HTK file.")
    content = "VQ indices" if header.kind & _QUANTISED else _NOT_FLOATS.get(header.kind & _BASE)
    if content:
        raise ValueError(
            f"{name} is an HTK file that holds {content}. Convert it with HCopy to a kind of "
            "plain features, such as MFCC."
        )
    check_holds(file, name, header.n_rows * header.row_bytes)
    is_compressed = header.kind & _COMPRESSED
    is_whole = header.n_rows >= _SCALE_ROWS if is_compressed else header.row_bytes % 4 == 0
    if not (is_whole and header.accounts_for(size)):
        raise ValueError(
            f"{name} is damaged: its HTK header gives {header.n_rows:,} frames of "
            f"{header.row_bytes} bytes, which does not suit its kind and its {size:,} bytes. Copy "
            "or make the file again."
        )
    return header


# JOINED from npy.py:
# NumPy's .npy files. NumPy parses the header, and a pickle is never loaded.

_MAX_HEADER = 1 << 14
_MAX_BYTES_LOADED = 1 << 26  # A larger array is mapped, so it need not fit in memory.


# JOINED: `recognises` clashed and was renamed by a tool; name it well, or merge the two.
def recognises_npy(head: bytes) -> bool:
    return head.startswith(npy_format.MAGIC_PREFIX)


# JOINED: `read` clashed and was renamed by a tool; name it well, or merge the two.
def read_npy(path: Path) -> Utterances:
    with open_regular(path) as file:
        _header_npy(file, str(path))
    return Utterances([(path.stem, partial(_frames_npy, path))])


# JOINED: `_frames` clashed and was renamed by a tool; name it well, or merge the two.
def _frames_npy(path: Path) -> NDArray[Any]:
    with open_regular(path) as file:
        shape, by_column, dtype = _header_npy(file, str(path))
        stored = shape[::-1] if by_column else shape
        if math.prod(shape) * dtype.itemsize <= _MAX_BYTES_LOADED:
            values = read_array(file, str(path), dtype, *stored)
        else:
            values = np.memmap(file, dtype, "r", file.tell(), stored)
    return values.T if by_column else values


# JOINED: `_header` clashed and was renamed by a tool; name it well, or merge the two.
def _header_npy(file: BinaryIO, name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the values go column by column, and their type. They come next."""
    head = io.BytesIO(file.read(_MAX_HEADER))
    try:
        is_short = npy_format.read_magic(head) == (1, 0)
        parse = npy_format.read_array_header_1_0 if is_short else npy_format.read_array_header_2_0
        shape, by_column, dtype = parse(head)
    except Exception as error:  # NumPy lets through whatever Python's own parsers raise.
        raise ValueError(f"{name} has a damaged .npy header. Save the array again.") from error
    if dtype.kind not in "iuf":
        kind = "pickled objects, which could run code" if dtype.hasobject else f"values of {dtype}"
        raise ValueError(f"{name} holds {kind}. Save a plain array of real numbers.")
    if len(shape) != 2 or not (shape[0] >= 0 and 0 < shape[1] < 2**31):
        raise ValueError(f"{name} has the shape {shape}. Save an array of (frames, features).")
    file.seek(head.tell())
    check_holds(file, name, math.prod(shape) * dtype.itemsize)
    return (int(shape[0]), int(shape[1])), by_column, dtype


# JOINED from ark.py:
# Kaldi's archives: any number of matrices, binary, compressed or text, each after its key.

_LOOK_AHEAD = 1024  # Bytes: enough for any key.
_KEY = re.compile(rb"(?:\s|\xef\xbb\xbf)*([^\x00-\x20]+)[ \t]")
_BINARY = re.compile(rb"\0B(FM|DM|CM|CM2|CM3|FV|DV) ")
_TEXT = re.compile(rb"\s*\[")
_TEXT_NUMBERS = re.compile(rb"\s*\[\s+(?:\]|[-+.\d]|nan|inf)", re.IGNORECASE)

_ELEMENTS = {b"FM": "<f4", b"DM": "<f8", b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}
_QUARTILE_CODES = (0, 64, 192, 255)  # In a CM: a column's least value, quartiles and greatest.


class _Header(NamedTuple):
    kind: bytes
    n_rows: int
    n_columns: int
    low: float = 0.0
    span: float = 0.0

    @property
    def n_bytes(self) -> int:
        column = self.n_rows * np.dtype(_ELEMENTS[self.kind]).itemsize + 8 * (self.kind == b"CM")
        return self.n_columns * column


# JOINED: `recognises` clashed and was renamed by a tool; name it well, or merge the two.
def recognises_ark(head: bytes) -> bool:
    key = _KEY.match(head)
    return key is not None and starts_matrix(head[key.end() :])


def starts_matrix(head: bytes) -> bool:
    return bool(_BINARY.match(head) or _TEXT_NUMBERS.match(head))


# JOINED: `read` clashed and was renamed by a tool; name it well, or merge the two.
def read_ark(path: Path) -> Utterances:
    with open_regular(path) as file:
        return Utterances(_entries_ark(file, path))


def read_matrix(path: Path, offset: int, where: str) -> NDArray[Any]:
    with open_regular(path) as file:
        check_holds(file, where, offset)
        file.seek(offset)
        header = _header(file, where)
        if header is None:
            return _parse_ark(_text(file, where), where)
        if header.kind.startswith(b"CM"):
            with np.errstate(all="ignore"):  # Whatever takes the frames checks them.
                return _expand(file, where, header).astype(np.float32)
        return read_array(file, where, _ELEMENTS[header.kind], header.n_rows, header.n_columns)


# JOINED: `_entries` clashed and was renamed by a tool; name it well, or merge the two.
def _entries_ark(file: BufferedReader, path: Path) -> Iterator[tuple[str, Reader]]:
    while key := _take(file, _KEY):
        name = key[1].decode(errors="surrogateescape")
        where = f"{path}, at utterance {name!r},"
        yield name, partial(read_matrix, path, file.tell(), where)
        if header := _header(file, where):
            file.seek(header.n_bytes, os.SEEK_CUR)
        else:
            _text(file, where)
    end = file.tell()
    if file.read(_LOOK_AHEAD).replace(codecs.BOM_UTF8, b"").strip() or bytes_left(file):
        raise ValueError(
            f"{path} is cut short or damaged: no utterance starts at byte {end:,}. Copy or make "
            "the file again."
        )


def _take(file: BufferedReader, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
    """Move past the pattern, if it comes next."""
    start = file.tell()
    match = pattern.match(file.read(_LOOK_AHEAD))
    file.seek(start + (match.end() if match else 0))
    return match


def _header(file: BufferedReader, where: str) -> _Header | None:
    """Move to a matrix's values, and describe them unless they are text."""
    if not (token := _take(file, _BINARY)):
        if _take(file, _TEXT):
            return None
        raise ValueError(
            f"{where} has no Kaldi matrix at byte {file.tell():,}. It is damaged, or the script "
            "was made for another version of the archive."
        )
    if (kind := token[1]) not in _ELEMENTS:
        raise ValueError(f"{where} holds a vector. Features are matrices of (frames, features).")
    if kind.startswith(b"CM"):
        low, span, *shape = struct.unpack("<ffii", read_array(file, where, "u1", 16).data)
        header = _Header(kind, shape[0], shape[1], low, span)
    else:  # Each count follows a byte that gives its width.
        header = _Header(kind, *struct.unpack("<xixi", read_array(file, where, "u1", 10).data))
    if min(header.n_rows, header.n_columns) < 0 or (header.n_rows and not header.n_columns):
        raise ValueError(f"{where} is damaged: it claims {header.n_rows} x {header.n_columns}.")
    check_holds(file, where, header.n_bytes)
    return header


def _expand(file: BufferedReader, where: str, header: _Header) -> NDArray[np.float64]:
    """A compressed matrix. Codes are spread evenly, or in a CM between each column's quartiles."""

    def spread(dtype: str, *shape: int) -> NDArray[np.float64]:
        step = header.span / np.iinfo(dtype).max
        return header.low + step * read_array(file, where, dtype, *shape).astype(np.float64)

    if header.kind != b"CM":
        return spread(_ELEMENTS[header.kind], header.n_rows, header.n_columns)
    quartiles = spread("<u2", header.n_columns, 4)
    codes = read_array(file, where, "u1", header.n_columns, header.n_rows)
    values = np.empty((header.n_rows, header.n_columns))
    for column, own_codes, own_quartiles in zip(values.T, codes, quartiles, strict=True):
        column[:] = np.interp(own_codes, _QUARTILE_CODES, own_quartiles)
    return values


def _text(file: BufferedReader, where: str) -> bytes:
    """What lies before the closing bracket, and move past that."""
    parts = []
    while block := file.peek():
        part, bracket, _ = block.partition(b"]")
        if b"[" in part:
            break
        parts.append(part)
        file.seek(len(part) + len(bracket), os.SEEK_CUR)
        if bracket:
            return b"".join(parts)
    raise ValueError(f"{where} is cut short or damaged: its matrix has no closing bracket.")


# JOINED: `_parse` clashed and was renamed by a tool; name it well, or merge the two.
def _parse_ark(text: bytes, where: str) -> NDArray[np.float32]:
    rows: list[list[bytes]] = list(filter(None, map(bytes.split, text.splitlines())))
    values = []
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"{where} has {len(row)} values in row {number}, but {len(rows[0])} in row 1."
            )
        try:
            values.append(np.fromiter(map(float, row), np.float64))
        except ValueError as error:
            raise ValueError(f"{where} has more than numbers in row {number}: {error}.") from None
    with np.errstate(over="ignore"):
        return np.array(values or np.empty((0, 0)), np.float32)


# JOINED from scp.py:
# Kaldi's scripts: lines of `key archive:offset`, which say where each utterance's matrix lies.

# A range of rows, and perhaps of columns, may follow. It includes both ends, and ":" is all.
_RANGE = r"\d{1,18}:\d{1,18}|:"
_LINE = re.compile(
    r"(?P<key>\S+)\s+(?P<file>[^\s\0](?:[^\0]*?[^\s\0])??)(?::(?P<offset>\d{1,18}))?"
    rf"(?:\[(?P<rows>{_RANGE})(?:,(?P<columns>{_RANGE}))?\])?"
)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
_MAX_LINE = 8192
_ROWS_FORGIVEN = 3  # Kaldi lets a range overshoot, as ranges are made from rounded times.


def recognises(head: bytes, path: Path) -> bool:
    """Whether this is text, and its first line a command or the place of a matrix."""
    if b"\0\0" in head:  # As in the header of nearly any audio.
        return False
    try:
        text = decode_text(head, str(path)).strip()
    except ValueError:
        return False
    line = None if _CONTROL.search(text) else _LINE.fullmatch(re.split("[\r\n]", text)[0].strip())
    if line is None:
        return False
    if line["file"].endswith("|") or (line["offset"] and re.search("[./]", line["file"])):
        return True
    with contextlib.suppress(OSError), open_regular(_find(line["file"], path)) as file:
        file.seek(min(int(line["offset"] or 0), bytes_left(file)))
        return starts_matrix(file.read(64))
    return False


def read(path: Path) -> Utterances:
    return Utterances(_entries(path))


def _entries(path: Path) -> Iterator[tuple[str, Reader]]:
    archives: dict[str, tuple[Path, int]] = {}
    for row in filled_lines(read_text(path), str(path)):
        where = f"{row.where}:"
        line = _parse(row.text.strip(), where)
        if line["file"] not in archives:
            archives[line["file"]] = _measure(_find(line["file"], path), where)
        (archive, size), offset = archives[line["file"]], int(line["offset"] or 0)
        if offset >= size:
            raise ValueError(
                f"{where} {archive} has only {size:,} bytes. It is cut short, or the script "
                "was made for another version of it."
            )
        yield line["key"], partial(_frames, archive, offset, where, *line.groups()[-2:])


def _parse(text: str, where: str) -> re.Match[str]:
    if text.endswith("|"):
        raise ValueError(
            f"{where} this is a command, and PyCASP runs none. Write the features to an archive "
            "first, as with copy-feats scp:feats.scp ark:feats.ark."
        )
    if len(text) > _MAX_LINE or not (line := _LINE.fullmatch(text)):
        raise ValueError(f"{where} expected `key archive:offset`, not {quoted_excerpt(text)}.")
    return line


def _find(name: str, script: Path) -> Path:
    """Beside the script, or else from the working folder, which is Kaldi's own rule."""
    beside = script.parent / name
    return Path(name).absolute() if not beside.exists() and Path(name).exists() else beside


def _measure(archive: Path, where: str) -> tuple[Path, int]:
    try:
        with open_regular(archive) as file:
            return archive, bytes_left(file)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{where} there is no {archive}. Give its whole path, or one from the script's folder "
            "or the working folder."
        ) from None


def _frames(
    archive: Path, offset: int, where: str, rows: str | None, columns: str | None
) -> NDArray[Any]:
    matrix = read_matrix(archive, offset, f"{where} {archive}")
    n_rows, n_columns = matrix.shape
    return matrix[_slice(rows, n_rows, _ROWS_FORGIVEN, where), _slice(columns, n_columns, 0, where)]


def _slice(text: str | None, length: int, forgiven: int, where: str) -> slice:
    if text is None or text == ":":
        return slice(None)
    first, last = map(int, text.split(":"))
    if not (first <= last < length + forgiven and first < length):
        raise ValueError(f"{where} the range {text} does not lie within 0:{length - 1}.")
    return slice(first, last + 1)


# JOINED from features.py:
# Any feature file, known by its first bytes and its size.

_HEAD_BYTES = 4096


def read_features(path: str | os.PathLike[str]) -> Utterances:
    """The utterances of an HTK file, a NumPy .npy file, or a Kaldi archive or script.

    The content decides the format, and the values are read only when they are asked for. Raises
    FormatError for any other kind of file, such as audio, and ValueError for one that is damaged.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"read_features needs a path, not {type(path).__name__}, since it opens the file again "
            "for each utterance. Save it to a file first."
        )
    path = Path(path).absolute()
    with open_regular(path) as file:
        size, head = bytes_left(file), file.read(_HEAD_BYTES)
    if recognises_npy(head):
        return read_npy(path)
    if recognises_ark(head):
        return read_ark(path)
    if _is_sphinx(head, size):
        raise ValueError(
            f"{path} holds CMU Sphinx cepstra, which do not say how many values make a frame. "
            "Save them as an array of (frames, features) with np.save."
        )
    if recognises_htk(head, size):
        return read_htk(path)
    if recognises(head, path):
        return read(path)
    raise FormatError(
        f"{path} is {'not' if size else 'empty, and so not'} a feature file: HTK, .npy, or Kaldi "
        "ark or scp. For audio, use pycasp.mfcc."
    )


def _is_sphinx(head: bytes, size: int) -> bool:
    """Such a file is a count, and then that many floats. Its ending, .mfc, is also HTK's."""
    counts = int.from_bytes(head[:4], "big"), int.from_bytes(head[:4], "little")
    return any(count and 4 + 4 * count == size for count in counts)
