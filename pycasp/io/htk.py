"""HTK parameter files: a header of 12 bytes, and then frames of floats or of scaled integers."""

import struct
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.io.binary import bytes_left, check_holds, open_regular, read_array
from pycasp.io.utterances import Utterances

_HEADER_BYTES = 12
_TICKS_PER_SECOND = 10_000_000

# A kind is a base, up to PLP, and flags.
_BASE, _LAST_BASE = 0o77, 11
_COMPRESSED, _CHECKSUM, _QUANTISED = 0o2000, 0o10000, 0o40000
_NOT_FLOATS = {0: "a waveform", 5: "IREFC integers", 10: "DISCRETE symbols"}
_SCALE_ROWS = 4  # A compressed file counts its scales and offsets as so many frames.


class _Header(NamedTuple):
    order: str
    n_rows: int
    hop_ticks: int
    row_bytes: int
    kind: int

    def accounts_for(self, size: int) -> bool:
        spare = size - _HEADER_BYTES - self.n_rows * self.row_bytes
        return spare == 0 or (spare == 2 and bool(self.kind & _CHECKSUM))


def recognises(head: bytes, size: int) -> bool:
    return _find_header(head, size) is not None


def read(path: Path) -> Utterances:
    with open_regular(path) as file:
        hop_seconds = _header(file, str(path)).hop_ticks / _TICKS_PER_SECOND
    return Utterances([(path.stem, partial(_frames, path))], hop_seconds or None)


def _frames(path: Path) -> NDArray[Any]:
    with open_regular(path) as file:
        order, n_rows, _, row_bytes, kind = _header(file, name := str(path))
        if not kind & _COMPRESSED:
            return read_array(file, name, f"{order}f4", n_rows, row_bytes // 4)
        scales, offsets = read_array(file, name, f"{order}f4", 2, row_bytes // 2)
        codes = read_array(file, name, f"{order}i2", n_rows - _SCALE_ROWS, row_bytes // 2)
    with np.errstate(all="ignore"):  # Whatever takes the frames checks that they are finite.
        frames: NDArray[np.float32] = codes + offsets
        frames /= scales
    return frames


def _find_header(head: bytes, size: int) -> _Header | None:
    """HTK has no signature. A header must account for the file's size, or else look typical."""
    if len(head) < _HEADER_BYTES:
        return None
    # HTK writes big-endian, unless it is told to use the machine's own order.
    headers = [_Header(order, *struct.unpack_from(f"{order}IIHH", head)) for order in "><"]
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


def _header(file: BinaryIO, name: str) -> _Header:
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
