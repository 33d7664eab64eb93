"""What the specs of every component work out in the same way."""

from typing import NamedTuple

from pycasp.backends.base import Target

_MOST_FIXED_FEATURES = 128  # Wider models share one library, which takes the count at run time.


class Block(NamedTuple):
    """The accumulators that a loop keeps in registers: so many lines of so many vectors."""

    height: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.height}x{self.vectors}"


def fixed_features(n_features: int) -> int | None:
    """The feature count that a library is built for, or None for any."""
    return n_features if n_features <= _MOST_FIXED_FEATURES else None


def lanes(target: Target, itemsize: int) -> int:
    return target.vector_bits // (8 * itemsize)


def row_variables(
    target: Target, itemsize: int, n_features: int | None, tile_rows: int
) -> dict[str, object]:
    """What `vector.h.mako` and `rows.h.mako` are rendered with."""
    return {
        "real": "float" if itemsize == 4 else "double",
        "lanes": lanes(target, itemsize),
        "registers": target.vector_registers,
        "n_features": n_features,
        "tile_rows": tile_rows,
    }
