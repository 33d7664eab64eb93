"""What the specs of every component work out in the same way."""

from typing import NamedTuple

from pycasp.backends.base import Hardware, Target
from pycasp.backends.device import GPU

_MAX_FIXED_FEATURES = 128  # Wider models share one library, which takes the count at run time.
_MAX_SLAB = 32


class RegisterBlock(NamedTuple):
    """The accumulators that a loop keeps in registers: so many lines of so many vectors."""

    height: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.height}x{self.vectors}"


def fixed_features(n_features: int) -> int | None:
    """The feature count that a library is built for, or None for any."""
    return n_features if n_features <= _MAX_FIXED_FEATURES else None


def parts_of(count: int, size: int) -> int:
    return -(-count // size)


def bucket(count: int) -> int:
    """The power of 2 that a count is rounded up to, so that similar counts share a choice."""
    return 1 << (count - 1).bit_length()


def bucket_name(high: int) -> str:
    return f"{high // 2 + 1} to {high}" if high > 2 else str(high)


def lanes(target: Target, itemsize: int) -> int:
    return target.vector_bits // (8 * itemsize)


def number_variables(target: Hardware, itemsize: int) -> dict[str, object]:
    """What `vector.h.mako` or `kernel.h.mako` is rendered with."""
    real = "float" if itemsize == 4 else "double"
    if isinstance(target, GPU):
        return {"real": real}
    return {"real": real, "lanes": lanes(target, itemsize), "registers": target.vector_registers}


def row_variables(
    target: Target, itemsize: int, n_features: int | None, tile_rows: int
) -> dict[str, object]:
    """What `vector.h.mako` and `rows.h.mako` are rendered with."""
    return number_variables(target, itemsize) | {"n_features": n_features, "tile_rows": tile_rows}


def shared_budget(gpu: GPU) -> int:
    """The shared memory for one block. Where a card has much, several blocks should fit."""
    return min(max(gpu.shared_bytes // 3, 48 << 10), gpu.shared_bytes)


def warp_rows(gpu: GPU, itemsize: int) -> int:
    """The rows of a GPU's tile, when each lane loads 16 bytes of a column at once."""
    return gpu.warp * 16 // itemsize


def tile_variables(
    gpu: GPU, itemsize: int, n_features: int | None, tile_rows: int, height: int, staged: int
) -> dict[str, object]:
    """What `tiles.h.mako` is rendered with, for warps that stage so many numbers for a column.

    Kernels keep three results for each row and warp, and a term of a sum for each thread. One
    that keeps a result for each of a warp's `height` may go over the budget.
    """
    column = (tile_rows + tile_rows // gpu.warp + gpu.warps * staged) * itemsize
    besides, result = 8 * (tile_rows + gpu.threads) + 256, tile_rows * gpu.warps * itemsize
    room = min(shared_budget(gpu) - 3 * result, gpu.shared_bytes - height * result)
    widest = (room - besides) // column
    slab = (
        n_features if n_features and n_features <= widest else min(widest - widest % 8, _MAX_SLAB)
    )
    tiling = {"n_features": n_features, "tile_rows": tile_rows, "height": height, "slab": slab}
    return number_variables(gpu, itemsize) | tiling
