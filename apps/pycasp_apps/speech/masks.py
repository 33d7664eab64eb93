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


def bridged(intervals: Intervals, max_gap: int) -> Intervals:
    """The intervals, joined across gaps of no more than so many frames."""
    edges = intervals.ravel()
    is_kept = np.ones(len(edges), bool)
    is_kept[1:-1] = (np.diff(edges)[1::2] > max_gap).repeat(2)
    return edges[is_kept].reshape(-1, 2)


def widened(mask: Mask, reach: int) -> Mask:
    """True within so many frames of where `mask` is."""
    totals = np.pad(mask, (reach + 1, reach)).cumsum()
    return totals[2 * reach + 1 :] > totals[: len(mask)]


def peaks(values: NDArray[Any], threshold: float, reach: int) -> list[int]:
    """Where the values reach the threshold, with none higher within `reach`."""
    candidates, found = np.flatnonzero(values >= threshold), []
    is_free = np.ones(len(values), bool)
    for place in candidates[np.argsort(-values[candidates], kind="stable")].tolist():
        if is_free[place]:
            found.append(place)
        is_free[max(place - reach, 0) : place + reach + 1] = False
    return sorted(found)


def in_runs(function: np.ufunc, values: NDArray[Any], intervals: Intervals) -> NDArray[Any]:
    """The sum, say, or the maximum of the values in each interval."""
    return function.reduceat(np.append(values, [0]), intervals.ravel())[::2]
