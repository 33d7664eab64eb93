"""LIBSVM's text formats: tables of `label index:value ...` lines, and model files."""

import bz2
import gzip
import itertools
import lzma
import math
import operator
import os
import re
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.io.files import File, atomic_write, display_name
from pycasp.io.text import below_heading, filled_lines, quoted_excerpt, read_text, split_cells

_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_ENTRY = rf"[0-9]{{1,18}}:{_NUMBER}"
_ROW = re.compile(rf"{_NUMBER}(?:\s+{_ENTRY})*")
_LIKE_A_ROW = re.compile(r"^\s*[-+.0-9]|[0-9]:")
_MAX_DENSE_BYTES = 1 << 32


def read_libsvm(
    path: File, n_features: int | None = None, *, sparse: bool = False, zero_based: bool = False
) -> tuple[Any, NDArray[Any]]:
    """The float64 rows and the labels of a LIBSVM table, which may be compressed.

    Give `n_features` for a test file, which may never use the highest index. The rows are a SciPy
    CSR array if `sparse`. The labels are integers, unless one is not whole.
    """
    if not (n_features is None or (hasattr(n_features, "__index__") and 0 < n_features < 2**62)):
        raise ValueError(f"n_features must be a whole number, 1 or more, not {n_features!r}.")
    first = 0 if zero_based else 1
    labels, values, indices, starts = array("d"), array("d"), array("q"), array("q", [0])
    for where, line in _lines(path):
        label, row_indices, row_values = _parse(where, line)
        if row_indices:
            _check_indices(where, row_indices, first, n_features)
        labels.append(label)
        indices.extend(row_indices)
        values.extend(row_values)
        starts.append(len(values))
    if not labels:
        raise ValueError(f"{display_name(path)} has no rows.")

    y, columns = np.array(labels), np.array(indices) - first
    y = y.astype(np.int64) if (y == y.round()).all() and abs(y).max() < 2**53 else y
    shape = len(y), int(n_features or columns.max(initial=0) + 1)
    if sparse:
        from scipy.sparse import csr_array

        return csr_array((np.array(values), columns, np.array(starts)), shape).sorted_indices(), y
    if math.prod(shape) * 8 > max(_MAX_DENSE_BYTES, 32 * len(values)):
        raise ValueError(
            f"{display_name(path)} has {shape[0]:,} rows of {shape[1]:,} features, mostly zeros, "
            f"which would fill {math.prod(shape) * 8e-9:,.0f} GB. Pass sparse=True."
        )
    x = np.zeros(shape)
    x[np.repeat(np.arange(len(y)), np.diff(starts)), columns] = values
    return x, y


def write_model(
    path: str | os.PathLike[str],
    header: Mapping[str, Sequence[object]],
    coefficients: NDArray[Any],
    starts: NDArray[Any],
    columns: NDArray[Any],
    values: NDArray[Any],
) -> None:
    """Write the header's entries that have values, and then a line for each support vector.

    The support vectors are the rows of a CSR matrix, which is given as `starts`, `columns` and
    `values`.
    """
    if columns.max(initial=0) >= 2**31 - 1:
        raise ValueError("LIBSVM's indices end at 2**31 - 1, and this model has more features.")
    with atomic_write(path) as file:
        for key, fields in header.items():
            if fields:
                file.write(f"{key} {' '.join(map(str, fields))}\n".encode())
        file.write(b"SV\n")
        for row, (start, stop) in zip(coefficients, itertools.pairwise(starts), strict=True):
            entries = zip(columns[start:stop].tolist(), values[start:stop].tolist(), strict=True)
            fields = [*row.tolist(), *(f"{column + 1}:{value}" for column, value in entries)]
            file.write(f"{' '.join(map(str, fields))}\n".encode())


def _lines(file: File) -> Iterator[tuple[str, str]]:
    """Where each row is in the file, and its cells joined by single spaces."""
    content = read_text(file, warns=False, preprocess=_decompressed)
    lines = (line for line in filled_lines(content, display_name(file)) if not line.is_commented)
    rows = (line._replace(text=line.text.partition("#")[0]) for line in lines)
    for row in below_heading(rows, lambda text: bool(_LIKE_A_ROW.search(text))):
        if cells := split_cells(row.text, lambda cells: _ROW.fullmatch(" ".join(cells))):
            yield row.where, " ".join(cells)


def _decompressed(content: bytes, name: str) -> bytes:
    for magic, decompress in _DECOMPRESSORS.items():
        if content.startswith(magic):
            try:
                return decompress(content)
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise ValueError(
                    f"{name} is damaged or cut short: {error}. Fetch it again."
                ) from None
    return content


def _parse(where: str, line: str) -> tuple[float, list[int], list[float]]:
    if not _ROW.fullmatch(line):
        label, *entries = line.split()
        if not re.fullmatch(_NUMBER, label):
            raise ValueError(
                f"{where}: expected one number as the label, as in `1 3:0.5 7:1`, but found "
                f"{quoted_excerpt(label)}. Start a line that is not a row with #."
            )
        bad = next((entry for entry in entries if not re.fullmatch(_ENTRY, entry)), line)
        raise ValueError(
            f"{where}: expected index:value, such as 3:0.5, but found {quoted_excerpt(bad)}."
        )
    fields = line.replace(":", " ").split()
    numbers = list(map(float, fields[::2]))
    if math.inf in numbers or -math.inf in numbers:
        raise ValueError(f"{where}: a number is too large for float64. Scale the table down.")
    return numbers[0], list(map(int, fields[1::2])), numbers[1:]


def _check_indices(where: str, indices: list[int], first: int, n_features: int | None) -> None:
    if not all(map(operator.lt, indices, indices[1:])):
        indices = sorted(indices)
        for index, after in itertools.pairwise(indices):
            if index == after:
                raise ValueError(f"{where}: the index {index} appears twice. Remove one.")
    if indices[0] < first:
        raise ValueError(f"{where}: LIBSVM's indices start at 1, not 0. Pass zero_based=True.")
    if n_features is not None and indices[-1] - first >= n_features:
        raise ValueError(
            f"{where}: the index {indices[-1]} is past the {n_features} features that were asked "
            "for. Raise n_features, for the training file too."
        )
