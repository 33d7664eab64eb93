"""A user's data as rows: checked, and cut into pieces that a kernel can take.

A `Source` is where the rows come from: one array, on the host or on a device, or a collection of
arrays. `Rows` picks intervals of a source, which a kernel then visits without a copy.
"""

import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.backends.base import Backend
from pycasp.backends.device import Device, DeviceArray, DeviceFullError
from pycasp.composition import memory
from pycasp.specializers import arguments
from pycasp.specializers.arguments import Indices, Intervals

Matrix = NDArray[np.floating[Any]]
Data = ArrayLike | Iterable[ArrayLike] | DeviceArray

MAX_BYTES_COPIED = 1 << 24
"""What has to be converted or joined is copied whole up to this size, and otherwise in pieces."""

_CHECKED_AT_ONCE = 1 << 17  # Elements; few enough to stay in the cache.

Piece = tuple[slice, Matrix | DeviceArray, Intervals]
"""Some positions, and an array with the intervals of it that hold their rows."""


@dataclass(frozen=True)
class Rows:
    """Some rows of a source, and their weights.

    Values are checked as each piece is handed out, so work on a huge file starts at once.
    """

    source: "Source"
    intervals: Intervals
    count: int
    weights: Matrix | None = None
    """By position, and scaled to a mean of 1, which any precision can hold. None is all 1."""
    mean_weight: float = 1.0

    @classmethod
    def check(
        cls,
        data: Data,
        n_features: int | None,
        intervals: ArrayLike | EllipsisType = ...,
        sample_weight: ArrayLike | None = None,
    ) -> "Rows":
        """All the rows of `data`, or those in `intervals`. Raises ValueError for bad input."""
        source = open_source(data, n_features)
        rows = cls(source, _first_rows(source.n_rows), source.n_rows)
        if intervals is not ...:
            rows = rows.within(arguments.as_intervals(intervals, source.n_rows))
        return rows if sample_weight is None else rows._weighted(sample_weight)

    def within(self, intervals: Intervals) -> "Rows":
        """Other rows of the same source, without weights."""
        if isinstance(self.source, _Collection):
            raise ValueError("Intervals need X as one array. Join its parts, or leave some out.")
        return Rows(self.source, intervals, count_rows(intervals))

    def are_resident(self, backend: Backend) -> bool:
        """Whether kernels can read them all from one array, and not from a copy of each piece."""
        source = self.source
        return source.on(backend) is not None or backend.in_place(source.whole) is not None

    def pieces(self, backend: Backend, edges: Sequence[int]) -> Iterator[Piece]:
        """The rows between each two edges, from 0 to the count. Raises ValueError unless finite."""
        parts = [(slice(0, self.count), self.intervals)]
        if len(edges) != 2:
            parts = list(cut(self.intervals, edges))
        if (placed := self.source.on(backend)) is not None:
            if not memory.is_finite(backend, placed):  # It may be a row that is left out.
                self._check_in_parts(self.intervals)
            yield from ((place, placed, intervals) for place, intervals in parts)
            return
        if (whole := backend.in_place(self.source.whole)) is not None:
            for place, intervals in parts:
                self._check_in_place(whole, intervals, place.stop - place.start)
                yield place, whole, intervals
            return
        copies = self.source.read(intervals for _, intervals in parts)
        for (place, intervals), x in zip(parts, copies, strict=True):
            self._check(x, intervals)
            yield place, x, _first_rows(len(x))

    def check_any(self) -> None:
        if self.count == 0:
            raise ValueError("There are no rows to train on. Pass at least one.")

    def check_result(self, finite: object) -> None:
        """Raise, unless something that was computed from these rows is finite."""
        if not finite:
            dtype = self.source.dtype
            advice = ", or pass it as float64" if dtype == np.float32 else ""
            raise ValueError(
                f"X lies so far from the model that its squared distances overflow {dtype}. "
                f"Look for huge values in X, scale it down{advice}."
            )

    def sample(
        self, backend: Backend, max_rows: int, rng: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        """Up to `max_rows` of the rows that have any weight, in order, and their weights.

        If the rows are on the back end's device, then so is the sample, without an upload.
        """
        source = self.source
        n = self.count if self.weights is None else int(np.count_nonzero(self.weights))
        positions = (
            np.arange(n) if n <= max_rows else np.sort(rng.choice(n, max_rows, replace=False))
        )
        weights = np.ones(len(positions), source.dtype)
        if self.weights is not None:
            positions = np.flatnonzero(self.weights)[positions]
            weights = self.weights[positions]
        chosen = _rows_at(self.intervals, positions)
        placed = source.on(backend)
        copy = None if placed is None else memory.take(backend, placed, chosen[:, 0])
        if copy is not None and source.device is not None:
            x = copy.read()
        else:
            x = next(source.read([chosen])) if source.whole is None else source.whole[chosen[:, 0]]
        self._check(x, chosen)
        if copy is not None:
            copy.is_finite = True
            memory.remember(x, copy)
        return x, weights

    def _weighted(self, sample_weight: ArrayLike) -> "Rows":
        given = arguments.one_weight_each(sample_weight, self.source.n_rows)
        if self.count == 0:
            return self
        weights = gather(given, self.intervals).astype(np.float64)
        greatest = arguments.greatest_weight(weights)
        weights /= greatest
        mean = weights.mean()
        weights /= mean
        scaled = weights.astype(self.source.dtype)
        return replace(self, weights=scaled, mean_weight=float(mean * greatest))

    def _check_in_parts(self, intervals: Intervals) -> None:
        max_rows = _CHECKED_AT_ONCE // self.source.n_features + 1
        parts = [part for _, part in split(intervals, max_rows)]
        for part, x in zip(parts, self.source.read(parts), strict=True):
            self._check(x, part)

    def _check_in_place(self, x: Matrix, intervals: Intervals, count: int) -> None:
        # Looking at some rows between the intervals is quicker than gathering them.
        span = x[intervals[:, 0].min() : intervals[:, 1].max()]
        if len(span) > 4 * count or not _is_finite(span):
            self._check_in_parts(intervals)

    def _check(self, x: Matrix, intervals: Intervals) -> None:
        """`x` holds the rows of these intervals, and no others."""
        if not _is_finite(x):
            position, column = np.argwhere(~np.isfinite(x))[0]
            name, row = self.source.locate(arguments.row_numbers(intervals)[position])
            raise arguments.not_finite(name, row, column, x[position, column])


def _is_finite(x: Matrix) -> bool:
    step = _CHECKED_AT_ONCE // x.shape[1] + 1
    return all(np.isfinite(x[start : start + step]).all() for start in range(0, len(x), step))


def max_bytes_copied(backend: Backend) -> int:
    return backend.max_upload(MAX_BYTES_COPIED)


def precision(given: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32 if given.kind == "f" and given.itemsize <= 4 else np.float64)


# Sources


class Source(ABC):
    """Rows whose shape and type have been checked, but not their values."""

    n_rows: int
    n_features: int
    dtype: np.dtype[Any]
    """float32 or float64: the precision that they are computed in."""
    whole: Matrix | None = None
    """All the rows as a kernel takes them, unless that would need a large copy."""
    device: Device | None = None
    """Where the user's array is, unless on the host."""
    _placed: tuple[Device, DeviceArray | None] | None = None

    def on(self, backend: Backend) -> DeviceArray | None:
        """All the rows on the back end's device, or None if it has none or they do not fit."""
        return backend.place(self._on_device)

    def _on_device(self, device: Device) -> DeviceArray | None:
        if self._placed is None or self._placed[0] is not device:
            self._placed = device, None
            with contextlib.suppress(DeviceFullError):
                self._placed = device, self._place(device)
        return self._placed[1]

    @abstractmethod
    def read(self, pieces: Iterable[Intervals]) -> Iterator[Matrix]:
        """The rows of each piece, as a kernel takes them."""

    def locate(self, row: int) -> tuple[str, int]:
        """What the user calls the array that holds a row, and the row's number there."""
        return "X", row

    def copy_to(self, device: Device) -> DeviceArray:
        """A new copy of all the rows. Raises DeviceFullError unless it leaves room for work."""
        row_bytes = self.n_features * self.dtype.itemsize
        if not device.might_hold(size := self.n_rows * row_bytes):
            raise DeviceFullError
        copy = device.empty((self.n_rows, self.n_features), self.dtype)
        device.empty((min(size, device.capacity // 8),), np.uint8)  # Others may hold the rest.
        if self.whole is not None:
            copy.write(self.whole)
        else:
            parts = list(split(_first_rows(self.n_rows), MAX_BYTES_COPIED // row_bytes + 1))
            for (place, _), x in zip(parts, self.read(piece for _, piece in parts), strict=True):
                copy[place].write(x)
        copy.read_only = True
        return copy

    def _place(self, device: Device) -> DeviceArray:
        return self.copy_to(device)

    def _copy_if_small(self) -> None:
        if self.n_rows * self.n_features * self.dtype.itemsize <= MAX_BYTES_COPIED:
            (self.whole,) = self.read([_first_rows(self.n_rows)])


def open_source(data: Data, n_features: int | None) -> Source:
    """Raises ValueError unless the data has `n_features` columns, or any one number if None."""
    data = memory.adopt(data)
    if isinstance(data, DeviceArray):
        return OnDevice(data, n_features)
    if isinstance(data, Iterator):
        raise ValueError(
            "X is an iterator, which can be read only once. Pass list(X), or an object whose "
            "__iter__ starts again each time."
        )
    if isinstance(data, Mapping):
        raise ValueError("X is a mapping. Pass its arrays, as X.values().")
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, str | os.PathLike):
        raise ValueError(
            f"X must be rows of numbers, not a path such as {os.fspath(first)!r}. For audio, "
            "pass [pycasp.mfcc(path) for path in paths]. For features, use pycasp.read_features."
        )
    if isinstance(data, Iterable) and _holds_matrices(data):
        return _Collection(data, n_features)
    return _OneArray(data, n_features)


class _OneArray(Source):
    def __init__(self, data: Any, n_features: int | None) -> None:
        self._x = x = _as_matrix("X", data, n_features)
        # The memory map follows the user's own object, of which x may be only a passing view.
        self._own = data if isinstance(data, np.ndarray) and data.dtype == x.dtype else None
        (self.n_rows, self.n_features), self.dtype = x.shape, precision(x.dtype)
        if x.dtype == self.dtype and x.flags.c_contiguous and x.flags.aligned:
            self.whole = x
        else:
            self._copy_if_small()

    def read(self, pieces: Iterable[Intervals]) -> Iterator[Matrix]:
        for piece in pieces:
            yield np.require(gather(self._x, piece), self.dtype, ["C", "ALIGNED"])

    def _place(self, device: Device) -> DeviceArray:
        if self._own is None or not device.might_hold(self._own.size * self.dtype.itemsize):
            return self.copy_to(device)
        return memory.copy_of(device, self._own, self.dtype, lambda: self.copy_to(device))


class OnDevice(Source):
    """A device's array. It is downloaded only for another back end, or to explain a bad value."""

    def __init__(self, x: DeviceArray, n_features: int | None) -> None:
        _check_shape("X", x.shape, n_features)
        self._x, self.device, self.dtype = x, x.device, x.dtype
        self.n_rows, self.n_features = x.shape

    @cached_property
    def whole(self) -> Matrix:  # type: ignore[override]
        return self._x.read()

    def read(self, pieces: Iterable[Intervals]) -> Iterator[Matrix]:
        return (gather(self.whole, piece) for piece in pieces)

    def _place(self, device: Device) -> DeviceArray:
        return self._x if device is self.device else self.copy_to(device)


class _Collection(Source):
    """Arrays that stand for their concatenation, of which only one need exist at a time.

    Each reading goes through them from the first, so its rows must be in rising order.
    """

    def __init__(self, arrays: Iterable[Any], n_features: int | None) -> None:
        self._arrays, self._lengths = arrays, []
        self.dtype = np.dtype(np.float32)
        for number, array in enumerate(arrays):
            x = _as_matrix(f"X[{number}]", array, n_features)
            n_features = self.n_features = x.shape[1]
            self.dtype = np.promote_types(self.dtype, precision(x.dtype))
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


def _as_matrix(name: str, data: ArrayLike, n_features: int | None) -> NDArray[Any]:
    x = arguments.real_array(name, data)
    _check_shape(name, x.shape, n_features)
    return x


def _check_shape(name: str, shape: tuple[int, ...], n_features: int | None) -> None:
    if len(shape) != 2 or not (shape[1] or n_features):
        advice = f" Use {name}.reshape(-1, 1) for one feature, or .reshape(1, -1) for one row."
        raise ValueError(
            f"{name} must have the shape (rows, {n_features or 'features'}), not {shape}."
            + advice * (len(shape) == 1)
        )
    if n_features not in (None, shape[1]):
        is_transposed = shape[0] == n_features
        fix = f"Pass {name}.T." if is_transposed else "Use the features that it was made for."
        raise ValueError(f"{name} has {shape[1]} columns, but the model has {n_features}. {fix}")


# Intervals


def _first_rows(count: int) -> Intervals:
    return np.array([[0, count]], np.int64)


def count_rows(intervals: Intervals) -> int:
    return int((intervals[:, 1] - intervals[:, 0]).sum())


def gather(x: NDArray[Any], intervals: Intervals) -> NDArray[Any]:
    """The rows themselves: a view for one interval, and otherwise a copy."""
    if len(intervals) == 1:
        return x[intervals[0, 0] : intervals[0, 1]]
    rows = arguments.row_numbers(intervals)
    # take is the faster, but first copies the whole of an array that has any other layout.
    return x.take(rows, axis=0) if x.flags.c_contiguous and x.flags.aligned else x[rows]


def split(intervals: Intervals, max_rows: int) -> Iterator[tuple[slice, Intervals]]:
    """Pieces of at most `max_rows` rows, each with its positions."""
    count = count_rows(intervals)
    return cut(intervals, [*range(0, count, max_rows), count])


def cut(intervals: Intervals, edges: Sequence[int]) -> Iterator[tuple[slice, Intervals]]:
    """The piece between each two of these rising positions."""
    ends = np.cumsum(intervals[:, 1] - intervals[:, 0])
    for start, stop in itertools.pairwise(edges):
        first, last = ends.searchsorted((start + 1, stop))
        piece = intervals[first : last + 1].copy()
        piece[0, 0] = intervals[first, 1] - (ends[first] - start)
        piece[-1, 1] -= ends[last] - stop
        yield slice(start, stop), piece


def _rows_at(intervals: Intervals, positions: Indices) -> Intervals:
    """An interval of one row for each position."""
    ends = np.cumsum(intervals[:, 1] - intervals[:, 0])
    which = np.searchsorted(ends, positions, side="right")
    rows = intervals[which, 1] - (ends[which] - positions)
    return np.column_stack([rows, rows + 1])
