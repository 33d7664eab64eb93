"""Runs of rows, which let a kernel visit part of an array without a copy."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.specializers.arguments import real_array

Intervals = NDArray[np.int64]
"""(K, 2): the rows [start, stop) of each interval, in the order that they are visited.

A row's *position* is the number of rows that are visited before it.
"""


def as_intervals(value: ArrayLike, n_rows: int) -> Intervals:
    """A user's intervals, checked against the length of X."""
    spans = real_array("intervals", list(value) if isinstance(value, Iterator) else value)
    if spans.size == 0:
        return np.empty((0, 2), np.int64)
    if spans.ndim != 2 or spans.shape[1] != 2 or spans.dtype.kind not in "iu":
        raise ValueError(
            "intervals must be (start, stop) pairs of whole row numbers, such as "
            f"[(0, 100), (250, 300)], not {spans.dtype} values of shape {spans.shape}."
        )
    spans = spans.astype(np.int64, order="C")  # A copy, which cannot change once it is checked.
    bad = (spans[:, 0] < 0) | (spans[:, 0] > spans[:, 1]) | (spans[:, 1] > n_rows)
    if bad.any():
        start, stop = spans[bad.argmax()]
        raise ValueError(
            f"The interval ({start}, {stop}) does not fit X. Each needs "
            f"0 <= start <= stop <= {n_rows}."
        )
    return spans


def first_rows(count: int) -> Intervals:
    return np.array([[0, count]], np.int64)


def count_rows(intervals: Intervals) -> int:
    return int((intervals[:, 1] - intervals[:, 0]).sum())


def row_numbers(intervals: Intervals) -> NDArray[np.int64]:
    lengths = intervals[:, 1] - intervals[:, 0]
    offsets = np.repeat(intervals[:, 1] - np.cumsum(lengths), lengths)
    return np.asarray(offsets + np.arange(len(offsets)))


def rows_at(intervals: Intervals, positions: NDArray[np.int64]) -> Intervals:
    """An interval of one row for each position."""
    ends = np.cumsum(intervals[:, 1] - intervals[:, 0])
    which = np.searchsorted(ends, positions, side="right")
    rows = intervals[which, 1] - (ends[which] - positions)
    return np.column_stack([rows, rows + 1])


def gather(x: NDArray[Any], intervals: Intervals) -> NDArray[Any]:
    """The rows themselves: a view for one interval, and otherwise a copy."""
    if len(intervals) == 1:
        return x[intervals[0, 0] : intervals[0, 1]]
    rows = row_numbers(intervals)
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
