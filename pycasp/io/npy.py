"""NumPy's .npy files. NumPy parses the header, and a pickle is never loaded."""

import io
import math
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from pycasp.io.binary import check_holds, open_regular, read_array
from pycasp.io.utterances import Utterances

_MAX_HEADER = 1 << 14
_MAX_BYTES_LOADED = 1 << 26  # A larger array is mapped, so it need not fit in memory.


def recognises(head: bytes) -> bool:
    return head.startswith(npy_format.MAGIC_PREFIX)


def read(path: Path) -> Utterances:
    with open_regular(path) as file:
        _header(file, str(path))
    return Utterances([(path.stem, partial(_frames, path))])


def _frames(path: Path) -> NDArray[Any]:
    with open_regular(path) as file:
        shape, by_column, dtype = _header(file, str(path))
        stored = shape[::-1] if by_column else shape
        if math.prod(shape) * dtype.itemsize <= _MAX_BYTES_LOADED:
            values = read_array(file, str(path), dtype, *stored)
        else:
            values = np.memmap(file, dtype, "r", file.tell(), stored)
    return values.T if by_column else values


def _header(file: BinaryIO, name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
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
