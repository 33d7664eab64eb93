"""Feature files: HTK, NumPy's .npy, and Kaldi's archives and scripts.

A file's first bytes and its size tell its format. A header may claim anything, so every claim is
checked against the size of the file before memory is allocated.
"""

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

_HEAD_BYTES = 4096

_Reader = Callable[[], NDArray[Any]]


class Utterances:
    """The (frames, D) arrays of a feature file, in its order. Made by `read_features`.

    Each is read whenever it is asked for, so no array is kept and no file stays open.
    """

    def __init__(
        self, entries: Iterable[tuple[str, _Reader]], hop_seconds: float | None = None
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
    with _open_regular(path) as file:
        size, head = _bytes_left(file), file.read(_HEAD_BYTES)
        file.seek(0)
        if head.startswith(npy_format.MAGIC_PREFIX):
            _npy_header(file, str(path))
            return Utterances([(path.stem, partial(_npy_frames, path))])
        if (key := _KEY.match(head)) and _starts_matrix(head[key.end() :]):
            return Utterances(_ark_entries(file, path))
        if _is_sphinx(head, size):
            raise ValueError(
                f"{path} holds CMU Sphinx cepstra, which do not say how many values make a frame. "
                "Save them as an array of (frames, features) with np.save."
            )
        if _find_htk_header(head, size):
            hop_seconds = _htk_header(file, str(path)).hop_ticks / _TICKS_PER_SECOND
            return Utterances([(path.stem, partial(_htk_frames, path))], hop_seconds or None)
    if _is_scp(head, path):
        return Utterances(_scp_entries(path))
    raise FormatError(
        f"{path} is {'not' if size else 'empty, and so not'} a feature file: HTK, .npy, or Kaldi "
        "ark or scp. For audio, use pycasp.mfcc."
    )


def _is_sphinx(head: bytes, size: int) -> bool:
    """A Sphinx file is a count and then that many floats. HTK uses its suffix, .mfc, too."""
    counts = int.from_bytes(head[:4], "big"), int.from_bytes(head[:4], "little")
    return any(count and 4 + 4 * count == size for count in counts)


def _open_regular(path: Path) -> BufferedReader:
    """Open a file. A pipe or a device raises OSError, and is neither waited for nor read."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(f"{path} is not a regular file, and features must be read more than once.")
    return path.open("rb")


def _bytes_left(file: BinaryIO) -> int:
    return max(os.fstat(file.fileno()).st_size - file.tell(), 0)


def _check_bytes_left(file: BinaryIO, where: str, n_bytes: int) -> None:
    if n_bytes > (left := _bytes_left(file)):
        raise ValueError(
            f"{where} is cut short or damaged: it needs {n_bytes:,} more bytes, and the file has "
            f"{left:,}. Copy or make the file again."
        )


def _read_array(file: BinaryIO, where: str, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """Read the next values, in this machine's byte order, if the file is long enough for them."""
    stored = np.dtype(dtype)
    _check_bytes_left(file, where, math.prod(shape) * stored.itemsize)
    values = np.fromfile(file, stored, math.prod(shape)).reshape(shape)
    return values if stored.isnative else values.byteswap(inplace=True).view(stored.newbyteorder())


# HTK: a header of 12 bytes, and then frames of floats or of scaled integers

_HTK_HEADER_BYTES = 12
_TICKS_PER_SECOND = 10_000_000

# A header's parameter kind is a base kind, of which PLP is the last, and flags above it.
_BASE, _LAST_BASE = 0o77, 11
_COMPRESSED, _CHECKSUM, _QUANTISED = 0o2000, 0o10000, 0o40000
_NOT_FLOATS = {0: "a waveform", 5: "IREFC integers", 10: "DISCRETE symbols"}
_SCALE_ROWS = 4  # A compressed file counts its scales and offsets as this many frames.


class _HTKHeader(NamedTuple):
    order: str
    n_rows: int
    hop_ticks: int
    row_bytes: int
    kind: int

    def accounts_for(self, size: int) -> bool:
        spare = size - _HTK_HEADER_BYTES - self.n_rows * self.row_bytes
        return spare == 0 or (spare == 2 and bool(self.kind & _CHECKSUM))


def _htk_frames(path: Path) -> NDArray[Any]:
    with _open_regular(path) as file:
        order, n_rows, _, row_bytes, kind = _htk_header(file, name := str(path))
        if not kind & _COMPRESSED:
            return _read_array(file, name, f"{order}f4", n_rows, row_bytes // 4)
        scales, offsets = _read_array(file, name, f"{order}f4", 2, row_bytes // 2)
        codes = _read_array(file, name, f"{order}i2", n_rows - _SCALE_ROWS, row_bytes // 2)
    with np.errstate(all="ignore"):  # The frames' user checks that they are finite.
        frames: NDArray[np.float32] = codes + offsets
        frames /= scales
    return frames


def _find_htk_header(head: bytes, size: int) -> _HTKHeader | None:
    """HTK has no signature, so a header must match the file's size, or else look typical."""
    if len(head) < _HTK_HEADER_BYTES:
        return None
    # HTK writes big-endian, unless it is told to use the machine's own order.
    headers = [_HTKHeader(order, *struct.unpack_from(f"{order}IIHH", head)) for order in "><"]
    headers = [
        header
        for header in headers
        if header.hop_ticks <= 10 * _TICKS_PER_SECOND
        and header.row_bytes > 0
        and header.row_bytes % 2 == 0
        and header.kind & _BASE <= _LAST_BASE
    ]
    exact = [header for header in headers if header.accounts_for(size)]
    # The start of an audio file, such as an ID3 tag, could pass the tests above. But audio begins
    # with a signature in text, and real hops are whole tenths of a millisecond.
    is_signed = all(0x20 <= byte < 0x7F for byte in head[:3])
    typical = [each for each in headers if each.hop_ticks and each.hop_ticks % 1000 == 0]
    return next(iter(exact if exact or is_signed else typical), None)


def _htk_header(file: BinaryIO, name: str) -> _HTKHeader:
    """Read the header. Raises ValueError unless the frames that follow it can be read."""
    size = _bytes_left(file)
    header = _find_htk_header(file.read(_HTK_HEADER_BYTES), size)
    if header is None:
        raise ValueError(f"{name} has changed since it was opened, and is no longer an HTK file.")
    content = "VQ indices" if header.kind & _QUANTISED else _NOT_FLOATS.get(header.kind & _BASE)
    if content:
        raise ValueError(
            f"{name} is an HTK file that holds {content}. Convert it with HCopy to a kind of "
            "plain features, such as MFCC."
        )
    _check_bytes_left(file, name, header.n_rows * header.row_bytes)
    is_compressed = header.kind & _COMPRESSED
    is_whole = header.n_rows >= _SCALE_ROWS if is_compressed else header.row_bytes % 4 == 0
    if not (is_whole and header.accounts_for(size)):
        raise ValueError(
            f"{name} is damaged: its HTK header gives {header.n_rows:,} frames of "
            f"{header.row_bytes} bytes, which does not suit its kind and its {size:,} bytes. Copy "
            "or make the file again."
        )
    return header


# NumPy: NumPy itself parses the header, and a pickle is never loaded

_MAX_NPY_HEADER = 1 << 14
_MAX_BYTES_LOADED = 1 << 26  # A larger array is mapped, so it need not fit in memory.


def _npy_frames(path: Path) -> NDArray[Any]:
    with _open_regular(path) as file:
        shape, by_column, dtype = _npy_header(file, str(path))
        stored = shape[::-1] if by_column else shape
        if math.prod(shape) * dtype.itemsize <= _MAX_BYTES_LOADED:
            values = _read_array(file, str(path), dtype, *stored)
        else:
            values = np.memmap(file, dtype, "r", file.tell(), stored)
    return values.T if by_column else values


def _npy_header(file: BinaryIO, name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read the shape, whether the order is column-major, and the dtype. The values come next."""
    head = io.BytesIO(file.read(_MAX_NPY_HEADER))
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
    _check_bytes_left(file, name, math.prod(shape) * dtype.itemsize)
    return (int(shape[0]), int(shape[1])), by_column, dtype


# Kaldi archives: any number of binary, compressed or text matrices, each after its key

_LOOK_AHEAD = 1024  # Bytes: enough for any key.
_KEY = re.compile(rb"(?:\s|\xef\xbb\xbf)*([^\x00-\x20]+)[ \t]")
_BINARY = re.compile(rb"\0B(FM|DM|CM|CM2|CM3|FV|DV) ")
_TEXT = re.compile(rb"\s*\[")
_TEXT_NUMBERS = re.compile(rb"\s*\[\s+(?:\]|[-+.\d]|nan|inf)", re.IGNORECASE)

_ELEMENTS = {b"FM": "<f4", b"DM": "<f8", b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}
_QUARTILE_CODES = (0, 64, 192, 255)  # In a CM: a column's least value, quartiles and greatest.


class _MatrixHeader(NamedTuple):
    kind: bytes
    n_rows: int
    n_columns: int
    low: float = 0.0
    span: float = 0.0

    @property
    def n_bytes(self) -> int:
        column = self.n_rows * np.dtype(_ELEMENTS[self.kind]).itemsize + 8 * (self.kind == b"CM")
        return self.n_columns * column


def _starts_matrix(head: bytes) -> bool:
    return bool(_BINARY.match(head) or _TEXT_NUMBERS.match(head))


def _read_matrix(path: Path, offset: int, where: str) -> NDArray[Any]:
    with _open_regular(path) as file:
        _check_bytes_left(file, where, offset)
        file.seek(offset)
        header = _matrix_header(file, where)
        if header is None:
            return _parse_matrix(_matrix_text(file, where), where)
        if header.kind.startswith(b"CM"):
            with np.errstate(all="ignore"):  # The frames' user checks that they are finite.
                return _decompress_matrix(file, where, header).astype(np.float32)
        return _read_array(file, where, _ELEMENTS[header.kind], header.n_rows, header.n_columns)


def _ark_entries(file: BufferedReader, path: Path) -> Iterator[tuple[str, _Reader]]:
    while key := _take(file, _KEY):
        name = key[1].decode(errors="surrogateescape")
        where = f"{path}, at utterance {name!r},"
        yield name, partial(_read_matrix, path, file.tell(), where)
        if header := _matrix_header(file, where):
            file.seek(header.n_bytes, os.SEEK_CUR)
        else:
            _matrix_text(file, where)
    end = file.tell()
    if file.read(_LOOK_AHEAD).replace(codecs.BOM_UTF8, b"").strip() or _bytes_left(file):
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


def _matrix_header(file: BufferedReader, where: str) -> _MatrixHeader | None:
    """Move to a matrix's values, and return its header, or None if the matrix is text."""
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
        low, span, *shape = struct.unpack("<ffii", _read_array(file, where, "u1", 16).data)
        header = _MatrixHeader(kind, shape[0], shape[1], low, span)
    else:  # Each count follows a byte that gives its width.
        shape = list(struct.unpack("<xixi", _read_array(file, where, "u1", 10).data))
        header = _MatrixHeader(kind, *shape)
    if min(header.n_rows, header.n_columns) < 0 or (header.n_rows and not header.n_columns):
        raise ValueError(f"{where} is damaged: it claims {header.n_rows} x {header.n_columns}.")
    _check_bytes_left(file, where, header.n_bytes)
    return header


def _decompress_matrix(
    file: BufferedReader, where: str, header: _MatrixHeader
) -> NDArray[np.float64]:
    """Codes are spread evenly over the range or, in a CM, between each column's quartiles."""

    def spread(dtype: str, *shape: int) -> NDArray[np.float64]:
        step = header.span / np.iinfo(dtype).max
        return header.low + step * _read_array(file, where, dtype, *shape).astype(np.float64)

    if header.kind != b"CM":
        return spread(_ELEMENTS[header.kind], header.n_rows, header.n_columns)
    quartiles = spread("<u2", header.n_columns, 4)
    codes = _read_array(file, where, "u1", header.n_columns, header.n_rows)
    values = np.empty((header.n_rows, header.n_columns))
    for column, own_codes, own_quartiles in zip(values.T, codes, quartiles, strict=True):
        column[:] = np.interp(own_codes, _QUARTILE_CODES, own_quartiles)
    return values


def _matrix_text(file: BufferedReader, where: str) -> bytes:
    """Read a text matrix up to its closing bracket, and move past the bracket."""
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


def _parse_matrix(text: bytes, where: str) -> NDArray[np.float32]:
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


# Kaldi scripts: lines of `key archive:offset`, which say where each utterance's matrix is

# A range of rows, and perhaps of columns, may follow. It includes both ends, and ":" is all.
_RANGE = r"\d{1,18}:\d{1,18}|:"
_SCP_LINE = re.compile(
    r"(?P<key>\S+)\s+(?P<file>[^\s\0](?:[^\0]*?[^\s\0])??)(?::(?P<offset>\d{1,18}))?"
    rf"(?:\[(?P<rows>{_RANGE})(?:,(?P<columns>{_RANGE}))?\])?"
)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
_MAX_LINE = 8192
_ROWS_FORGIVEN = 3  # Kaldi lets a range overshoot, as ranges are made from rounded times.


def _is_scp(head: bytes, path: Path) -> bool:
    """Whether the file is text whose first line is a command or the place of a matrix."""
    if b"\0\0" in head:  # As in the header of nearly any audio.
        return False
    try:
        text = decode_text(head, str(path)).strip()
    except ValueError:
        return False
    line = _SCP_LINE.fullmatch(re.split("[\r\n]", text)[0].strip())
    if line is None or _CONTROL.search(text):
        return False
    if line["file"].endswith("|") or (line["offset"] and re.search("[./]", line["file"])):
        return True
    with contextlib.suppress(OSError), _open_regular(_find_archive(line["file"], path)) as file:
        file.seek(min(int(line["offset"] or 0), _bytes_left(file)))
        return _starts_matrix(file.read(64))
    return False


def _scp_entries(path: Path) -> Iterator[tuple[str, _Reader]]:
    archives: dict[str, tuple[Path, int]] = {}
    for row in filled_lines(read_text(path), str(path)):
        where = f"{row.where}:"
        line = _parse_scp_line(row.text.strip(), where)
        if line["file"] not in archives:
            archives[line["file"]] = _with_size(_find_archive(line["file"], path), where)
        (archive, size), offset = archives[line["file"]], int(line["offset"] or 0)
        if offset >= size:
            raise ValueError(
                f"{where} {archive} has only {size:,} bytes. It is cut short, or the script "
                "was made for another version of it."
            )
        yield line["key"], partial(_scp_frames, archive, offset, where, *line.groups()[-2:])


def _parse_scp_line(text: str, where: str) -> re.Match[str]:
    if text.endswith("|"):
        raise ValueError(
            f"{where} this is a command, and PyCASP runs none. Write the features to an archive "
            "first, as with copy-feats scp:feats.scp ark:feats.ark."
        )
    if len(text) > _MAX_LINE or not (line := _SCP_LINE.fullmatch(text)):
        raise ValueError(f"{where} expected `key archive:offset`, not {quoted_excerpt(text)}.")
    return line


def _find_archive(name: str, script: Path) -> Path:
    """Look beside the script, and then in the working folder, which is where Kaldi looks."""
    beside = script.parent / name
    return Path(name).absolute() if not beside.exists() and Path(name).exists() else beside


def _with_size(archive: Path, where: str) -> tuple[Path, int]:
    try:
        with _open_regular(archive) as file:
            return archive, _bytes_left(file)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{where} there is no {archive}. Give its whole path, or one from the script's folder "
            "or the working folder."
        ) from None


def _scp_frames(
    archive: Path, offset: int, where: str, rows: str | None, columns: str | None
) -> NDArray[Any]:
    matrix = _read_matrix(archive, offset, f"{where} {archive}")
    n_rows, n_columns = matrix.shape
    return matrix[
        _range_as_slice(rows, n_rows, _ROWS_FORGIVEN, where),
        _range_as_slice(columns, n_columns, 0, where),
    ]


def _range_as_slice(text: str | None, length: int, forgiven: int, where: str) -> slice:
    if text is None or text == ":":
        return slice(None)
    first, last = map(int, text.split(":"))
    if not (first <= last < length + forgiven and first < length):
        raise ValueError(f"{where} the range {text} does not lie within 0:{length - 1}.")
    return slice(first, last + 1)
