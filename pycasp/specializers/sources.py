"""Where rows come from: one array, which may be a memory map, or a collection of arrays."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.specializers.arguments import real_array
from pycasp.specializers.intervals import Intervals, count_rows, first_rows, gather

Matrix = NDArray[np.floating[Any]]
Data = ArrayLike | Iterable[ArrayLike]

MOST_BYTES_COPIED = 1 << 24
"""What has to be converted or joined is copied whole up to this size, and otherwise in pieces."""


class Source(ABC):
    """Rows whose shape and type have been checked, but not their values."""

    n_rows: int
    n_features: int
    dtype: np.dtype[Any]
    """float32 or float64: the precision that they are computed in."""
    whole: Matrix | None = None
    """All of them as a kernel takes them, unless that would need a large copy."""

    @abstractmethod
    def read(self, pieces: Iterable[Intervals]) -> Iterator[Matrix]:
        """The rows of each piece, as a kernel takes them."""

    @abstractmethod
    def locate(self, row: int) -> tuple[str, int]:
        """What the user calls the array that holds a row, and the row's number there."""

    def _copy_if_small(self) -> None:
        if self.n_rows * self.n_features * self.dtype.itemsize <= MOST_BYTES_COPIED:
            (self.whole,) = self.read([first_rows(self.n_rows)])


def open_source(data: Data, n_features: int | None) -> Source:
    """Raises ValueError unless the data has `n_features` columns, or any one number if None."""
    if isinstance(data, Iterator):
        raise ValueError(
            "X is an iterator, which can be read only once. Pass list(X), or an object whose "
            "__iter__ starts again each time."
        )
    if isinstance(data, Mapping):
        raise ValueError("X is a mapping. Pass its arrays, as X.values().")
    if isinstance(data, Iterable) and _holds_matrices(data):
        return Collection(data, n_features)
    return OneArray(data, n_features)


class OneArray(Source):
    def __init__(self, data: Any, n_features: int | None) -> None:
        self._x = x = _as_matrix("X", data, n_features)
        (self.n_rows, self.n_features), self.dtype = x.shape, precision(x)
        if x.dtype == self.dtype and x.flags.c_contiguous and x.flags.aligned:
            self.whole = x
        else:
            self._copy_if_small()

    def read(self, pieces: Iterable[Intervals]) -> Iterator[Matrix]:
        for piece in pieces:
            yield np.require(gather(self._x, piece), self.dtype, ["C", "ALIGNED"])

    def locate(self, row: int) -> tuple[str, int]:
        return "X", row


class Collection(Source):
    """Arrays that stand for their concatenation, of which only one need exist at a time.

    Each reading goes through them from the first, so its rows must be in rising order.
    """

    def __init__(self, arrays: Iterable[Any], n_features: int | None) -> None:
        self._arrays, self._lengths = arrays, []
        self.dtype = np.dtype(np.float32)
        for number, array in enumerate(arrays):
            x = _as_matrix(f"X[{number}]", array, n_features)
            n_features = self.n_features = x.shape[1]
            self.dtype = np.promote_types(self.dtype, precision(x))
            self._lengths.append(len(x))
        if not self._lengths:
            raise _changed()
        self.n_rows = sum(self._lengths)
        self._copy_if_small()

    def read(self, pieces: Iterable[Intervals]) -> Iterator[Matrix]:
        arrays = self._again()
        first, x = 0, np.empty((0, 0))  # `first` is the row that x starts at.
        for piece in pieces:
            result, done = np.empty((count_rows(piece), self.n_features), self.dtype), 0
            for start, stop in piece.tolist():
                while start < stop:
                    while start >= first + len(x):
                        first, x = first + len(x), next(arrays)
                    run = x[start - first : stop - first]
                    result[done : done + len(run)] = run
                    start, done = start + len(run), done + len(run)
            yield result

    def locate(self, row: int) -> tuple[str, int]:
        number = int(np.cumsum(self._lengths).searchsorted(row, side="right"))
        return f"X[{number}]", row - sum(self._lengths[:number])

    def _again(self) -> Iterator[NDArray[Any]]:
        for number, (length, array) in enumerate(zip(self._lengths, self._arrays, strict=False)):
            x = _as_matrix(f"X[{number}]", array, self.n_features)
            if len(x) != length:
                break
            yield x
        raise _changed()  # Nothing asks for an array past the last row.


def _changed() -> ValueError:
    return ValueError(
        "X gave different arrays when it was read again. A collection is read several times, and "
        "must give the same arrays in the same order each time."
    )


def _holds_matrices(data: Iterable[Any]) -> bool:
    if hasattr(data, "shape") or hasattr(data, "__array__"):
        return False
    first = next(iter(data), None)
    if first is None:
        raise ValueError("X is empty. Pass an array of rows, or a collection of one or more.")
    try:
        return np.ndim(first) >= 2
    except ValueError:  # It is ragged, which the check of one array explains.
        return False


def precision(x: NDArray[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32 if x.dtype.kind == "f" and x.dtype.itemsize <= 4 else np.float64)


def _as_matrix(name: str, data: ArrayLike, n_features: int | None) -> NDArray[Any]:
    x = real_array(name, data)
    if x.ndim != 2 or not (x.shape[1] or n_features):
        advice = f" Use {name}.reshape(-1, 1) for one feature, or .reshape(1, -1) for one row."
        raise ValueError(
            f"{name} must have the shape (rows, {n_features or 'features'}), not {x.shape}."
            + advice * (x.ndim == 1)
        )
    if n_features not in (None, x.shape[1]):
        fix = (
            f"Pass {name}.T." if len(x) == n_features else "Use the features that it was made for."
        )
        raise ValueError(f"{name} has {x.shape[1]} columns, but the model has {n_features}. {fix}")
    return x
