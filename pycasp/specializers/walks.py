"""Planning a pass on a GPU: its rows, and the batches of parts that share a grid.

`gpu/passes.h.mako` is the other side of this. A long pass is cut into launches: each has its own
intervals, and `offset` is the position of its first row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pycasp.backends.device import DeviceArray
from pycasp.backends.gpu import Call
from pycasp.specializers.shapes import parts_of

MAX_ROWS, MAX_SLOTS = 1 << 22, 1 << 23
"""In a batch of several parts."""
_MAX_PARTS = 1024


class Walk(NamedTuple):
    x: DeviceArray
    intervals: DeviceArray
    ends: DeviceArray | None
    n_intervals: int
    n_rows: int
    n_features: int

    @classmethod
    def of(cls, call: Call, x: DeviceArray, intervals: DeviceArray) -> "Walk":
        ends = np.diff(intervals.indices).cumsum()
        table = call.table(ends) if len(ends) > 1 else None
        return cls(x, intervals, table, len(ends), int(ends[-1]) if len(ends) else 0, x.shape[1])


class Part(NamedTuple):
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
    walk: Walk,
    offset: int,
    jobs: DeviceArray,
    tile: int,
    n_cells: int,
    cut_of: Callable[[int], Cut],
) -> list[Batch]:
    """`cut_of` takes a count of components, and each of those has `n_cells` slots in a slice.

    A job is in a batch once at most, as its sums have only one owner.
    """
    planned, first = [Batch()], 0
    for job, (M, begin, end, _) in enumerate(jobs.indices.tolist()):
        cut, stop = cut_of(M), min(end - offset, walk.n_rows)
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
    call: Call, batch: Batch, parts: DeviceArray, n_cells: int, *slots_and_sums: DeviceArray
) -> None:
    """Add a batch's slots and its tiles' totals to the jobs' sums and totals."""
    blocks = parts_of(batch.largest("n_components") * n_cells, call.gpu.threads)
    call.run("fold", (max(blocks, 1), len(batch.parts)), parts, n_cells, *slots_and_sums)
