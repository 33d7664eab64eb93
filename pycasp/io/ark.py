"""Kaldi's archives: any number of matrices, binary, compressed or text, each after its key."""

import codecs
import os
import re
import struct
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.io.binary import bytes_left, check_holds, open_regular, read_array
from pycasp.io.utterances import Reader, Utterances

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


def recognises(head: bytes) -> bool:
    key = _KEY.match(head)
    return key is not None and starts_matrix(head[key.end() :])


def starts_matrix(head: bytes) -> bool:
    return bool(_BINARY.match(head) or _TEXT_NUMBERS.match(head))


def read(path: Path) -> Utterances:
    with open_regular(path) as file:
        return Utterances(_entries(file, path))


def read_matrix(path: Path, offset: int, where: str) -> NDArray[Any]:
    with open_regular(path) as file:
        check_holds(file, where, offset)
        file.seek(offset)
        header = _header(file, where)
        if header is None:
            return _parse(_text(file, where), where)
        if header.kind.startswith(b"CM"):
            with np.errstate(all="ignore"):  # Whatever takes the frames checks them.
                return _expand(file, where, header).astype(np.float32)
        return read_array(file, where, _ELEMENTS[header.kind], header.n_rows, header.n_columns)


def _entries(file: BufferedReader, path: Path) -> Iterator[tuple[str, Reader]]:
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


def _parse(text: bytes, where: str) -> NDArray[np.float32]:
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
