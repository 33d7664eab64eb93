"""How a GPU shares out the fused sums, which `gpu/gmm/fused.h.mako` sets out."""

from typing import NamedTuple

from pycasp.backends.device import GPU
from pycasp.specializers.shapes import parts_of, shared_budget
from pycasp.specializers.walks import MAX_ROWS, Cut

_MAX_STAGE = 32
_DEPTH_BYTES, _MAX_SPAN = 32, 9  # A thread's sums then take 72 of its 128 registers.
_WORK_BYTES, _WORK_SHARE = 1 << 30, 32  # What a part holds, but at most 1 in so many of the card's.


class Panels(NamedTuple):
    gpu: GPU
    itemsize: int
    span: int
    """The cells of a lane."""

    @classmethod
    def of(cls, gpu: GPU, itemsize: int, n_cells: int) -> "Panels":
        """As few as the registers and the shared memory allow, and no wider than they need be."""
        besides = gpu.warps * (_MAX_STAGE * (_DEPTH_BYTES + 4) + _DEPTH_BYTES)
        fit = (shared_budget(gpu) - besides) // (_MAX_STAGE * gpu.warp * itemsize)
        n_panels = parts_of(n_cells, gpu.warp * min(fit, _MAX_SPAN))
        return cls(gpu, itemsize, parts_of(n_cells, n_panels * gpu.warp))

    @property
    def depth(self) -> int:
        """The components of a warp."""
        return _DEPTH_BYTES // self.itemsize

    @property
    def resident_blocks(self) -> int:
        """How many have room for their registers on one multiprocessor."""
        return 3 if self.span <= 4 and self.itemsize == 4 else 2

    def blocks(self, n_cells: int, n_components: int) -> int:
        """For one slice of the rows."""
        return self._n_panels(n_cells) * parts_of(n_components, self.gpu.warps * self.depth)

    def cut(self, n_cells: int, n_components: int, tile: int, capacity: int) -> Cut:
        """A part's tiles fill the card a whole number of times, and its slices fill it twice."""
        gpu, width = self.gpu, n_components + self._n_panels(n_cells) * self.gpu.warp * self.span
        tile_bytes = tile * width * self.itemsize
        wanted = max(_WORK_BYTES // tile_bytes // gpu.full_grid, 1) * gpu.full_grid
        tiles = max(min(wanted, capacity // _WORK_SHARE // tile_bytes), 1)
        slices = (
            2 * self.resident_blocks * gpu.multiprocessors // self.blocks(n_cells, n_components)
        )
        return Cut(min(tiles * tile, MAX_ROWS), min(max(slices, 1), gpu.full_grid), width)

    def _n_panels(self, n_cells: int) -> int:
        return parts_of(n_cells, self.gpu.warp * self.span)
