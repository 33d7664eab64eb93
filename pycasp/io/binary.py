"""Reading from files whose headers may claim anything."""

import math
import os
import stat
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray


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
