"""Between masks over frames and intervals."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Intervals = NDArray[np.int64]
"""(K, 2): the frames [start, stop) of each interval."""


def runs(mask: Mask) -> Intervals:
    """The intervals in which `mask` is true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def filled(intervals: Intervals, n_frames: int) -> Mask:
    """The mask that is true in these intervals, which are in order and apart."""
    edges = np.concatenate([[0], intervals.ravel(), [n_frames]])
    return np.resize([False, True], len(edges) - 1).repeat(np.diff(edges))


def in_runs(function: np.ufunc, values: NDArray[Any], intervals: Intervals) -> NDArray[Any]:
    """The sum, say, or the maximum of the values in each interval."""
    return function.reduceat(np.append(values, 0), intervals.ravel())[::2]
