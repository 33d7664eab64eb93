"""From a mask over frames to intervals."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Intervals = NDArray[np.int64]
"""(K, 2): the frames [start, stop) of each interval."""


def runs(mask: Mask) -> Intervals:
    """The intervals in which `mask` is true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
