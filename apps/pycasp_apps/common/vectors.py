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
