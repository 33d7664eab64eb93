"""The tiles and grids that every component works out in the same way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pycasp.backends.base import Hardware, Target
from pycasp.backends.device import GPU, DeviceArray

if TYPE_CHECKING:  # Every command imports this module, and few use a GPU.
    from pycasp.backends.gpu import Call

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
    return {"real": "float" if itemsize == 4 else "double", **target.vector_variables(itemsize)}


@dataclass(frozen=True)
class PlainSpec:
    """The spec of kernels that depend on nothing but their precision."""

    template: str
    twins: object
    itemsize: int
    launchers: object = None

    def variables(self, target: Hardware) -> dict[str, object]:
        return number_variables(target, self.itemsize)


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
    fits = n_features and n_features <= widest
    slab = n_features if fits else min(widest - widest % 8, _MAX_SLAB)
    tiling = {"n_features": n_features, "tile_rows": tile_rows, "height": height, "slab": slab}
    return number_variables(gpu, itemsize) | tiling


# On a GPU, a launch's jobs are cut into parts, and a batch of parts shares a grid.
# `gpu/passes.h.mako` is the kernels' side of this.

MAX_ROWS, MAX_SLOTS = 1 << 22, 1 << 23
"""The most that a batch of several parts may have."""
_MAX_PARTS = 1024


class View(NamedTuple):
    """The rows of one launch, as a kernel takes them."""

    x: DeviceArray
    intervals: DeviceArray
    ends: DeviceArray | None
    n_intervals: int
    n_rows: int
    n_features: int

    @classmethod
    def of(cls, call: "Call", x: DeviceArray, intervals: DeviceArray) -> "View":
        ends = np.diff(intervals.indices).cumsum()
        table = call.table(ends) if len(ends) > 1 else None
        return cls(x, intervals, table, len(ends), int(ends[-1]) if len(ends) else 0, x.shape[1])


class Part(NamedTuple):
    """A run of one job's rows, and where its rows, slots and work space lie in the batch."""

    job: int
    first: int
    n_components: int
    start: int
    n_rows: int
    slice_rows: int
    at: int
    slots: int
    work: int

    @property
    def n_slices(self) -> int:
        return parts_of(self.n_rows, self.slice_rows)


class Cut(NamedTuple):
    """How a job is cut. It depends on no other job, so neither do its sums."""

    part_rows: int = MAX_ROWS
    slices: int = 1
    width: int = 0
    """The numbers that a row takes in the work space."""


@dataclass
class Batch:
    parts: list[Part] = field(default_factory=list)
    n_rows: int = 0
    """With each part's last tile filled up."""
    n_slots: int = 0
    n_work: int = 0

    def largest(self, name: str) -> int:
        return max(int(getattr(part, name)) for part in self.parts)


def batches(
    view: View,
    offset: int,
    jobs: DeviceArray,
    tile: int,
    n_cells: int,
    cut_of: Callable[[int], Cut],
) -> list[Batch]:
    """Plan a launch, whose first row is at the position `offset` of the pass.

    `cut_of` takes a count of components, and each component has `n_cells` slots in a slice. A job
    is in a batch once at most, as its sums have only one owner.
    """
    planned, first = [Batch()], 0
    for job, (M, begin, end, _) in enumerate(jobs.indices.tolist()):
        cut, stop = cut_of(M), min(end - offset, view.n_rows)
        for start in range(max(begin - offset, 0), stop, cut.part_rows):
            n_rows, batch = min(stop - start, cut.part_rows), planned[-1]
            slice_rows = tile * parts_of(n_rows, tile * cut.slices)
            n_slots = parts_of(n_rows, slice_rows) * M * n_cells
            whole_rows = tile * parts_of(n_rows, tile)
            if batch.parts and (
                batch.parts[-1].job == job
                or len(batch.parts) == _MAX_PARTS
                or batch.n_rows + n_rows > MAX_ROWS
                or batch.n_slots + n_slots > MAX_SLOTS
                or batch.n_work > (cut.part_rows - whole_rows) * cut.width
            ):
                planned.append(batch := Batch())
            place = batch.n_rows, batch.n_slots, batch.n_work
            batch.parts.append(Part(job, first, M, start, n_rows, slice_rows, *place))
            batch.n_rows += whole_rows
            batch.n_work += whole_rows * cut.width
            batch.n_slots += n_slots
        first += M
    return [batch for batch in planned if batch.parts]


def fold(
    call: "Call", batch: Batch, parts: DeviceArray, n_cells: int, *slots_and_sums: DeviceArray
) -> None:
    """Add a batch's slots and its tiles' totals to the jobs' sums and totals."""
    blocks = parts_of(batch.largest("n_components") * n_cells, call.gpu.threads)
    call.run("fold", (max(blocks, 1), len(batch.parts)), parts, n_cells, *slots_and_sums)
