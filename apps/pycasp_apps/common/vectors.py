"""Vectors that are compared by their directions."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def unit(vectors: ArrayLike) -> NDArray[np.float32]:
    """Each at length 1, as float32. One that has no direction stays at zero."""
    result = np.array(vectors, np.float32)
    result /= np.sqrt(np.einsum("...i,...i", result, result)).clip(min=1e-6)[..., None]
    return result
