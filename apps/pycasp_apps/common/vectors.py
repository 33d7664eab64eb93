"""Rows of features, as vectors."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def unit(vectors: ArrayLike) -> NDArray[np.float32]:
    """Each at length 1, as float32. One that has no direction stays at zero."""
    result = np.array(vectors, np.float32)
    result /= np.sqrt(np.einsum("...i,...i", result, result)).clip(min=1e-6)[..., None]
    return result


def n_distinct(rows: NDArray[Any], at_most: int) -> int:
    """How many centres or Gaussians the rows can bear. Digital silence and tones repeat theirs."""
    seen = set()
    for row in rows:
        seen.add(tuple(row.tolist()))
        if len(seen) == at_most:
            break
    return len(seen)


def moving_sums(rows: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """Of every `width` rows in a row. Doubling the span is several times as fast as `cumsum`."""
    count = len(rows) - width + 1
    total, done = np.zeros_like(rows[:count]), 0
    for span in (1 << bit for bit in range(width.bit_length())):
        rows = rows[span // 2 :] + rows[: -span // 2] if span > 1 else rows
        if width & span:
            total += rows[done:][:count]
            done += span
    return total
