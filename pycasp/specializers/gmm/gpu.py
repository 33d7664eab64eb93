"""The GMM on a GPU: its tiling, and the launchers of `gpu/gmm.c.mako`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from pycasp.backends.device import GPU, DeviceArray as Array
from pycasp.backends.gpu import Call
from pycasp.specializers import shapes
from pycasp.specializers.gmm.covariance import TYPES
from pycasp.specializers.shapes import Batch, Cut, RegisterBlock, View, parts_of

_LARGE_SHARED_BYTES, _NARROW_FEATURES = 160 << 10, 40
_MAX_STAGE = 32
_DEPTH_BYTES, _MAX_SPAN = 32, 9  # A thread's sums then take 72 of its 128 registers.
_WORK_BYTES, _WORK_SHARE = 1 << 30, 32  # What a part holds, but at most 1 in so many of the card's.
_CHUNK_ELEMENTS = 1 << 23  # The rows and posteriors that V1 to V4 hold at once.


@dataclass(frozen=True)
class Rules:
    """How a model of this shape is tiled for a card. The CPU's rules describe the methods."""

    gpu: GPU
    covariance: str
    itemsize: int
    n_features: int
    has_m_step = False  # A GPU leaves it to the host.

    def prefers_v4(self, n_components: int) -> bool:
        """V4 would have only 32 blocks for each component, where the fused sums fill the card."""
        return False

    def tiling(self) -> tuple[int, RegisterBlock]:
        """A thread's block is so many components by so many rows."""
        tile_rows = shapes.warp_rows(self.gpu, self.itemsize)
        return tile_rows, RegisterBlock(self._height(), tile_rows // self.gpu.warp)

    def tilings(self) -> list[tuple[int, RegisterBlock]]:
        rows, block = self.tiling()
        return [(rows, block), (rows // 2, RegisterBlock(block.height, block.vectors // 2))]

    def row_parts(self, n_components: int) -> set[int]:
        return {128, max(self.gpu.full_grid // n_components, 1)}

    def trial_scale(self, trials_in_a_launch: int) -> int:
        """The usual rows would leave a large card half idle."""
        return max(trials_in_a_launch // 8, 1)

    def variables(self, tile_rows: int, costs: RegisterBlock, row_parts: int) -> dict[str, object]:
        staged = 3 * costs.height if self.covariance == "diag" else 9  # As in `Costs`.
        shape = self.itemsize, shapes.fixed_features(self.n_features), tile_rows
        panels = Panels.of(self.gpu, self.itemsize, TYPES[self.covariance].n_cells(self.n_features))
        return shapes.tile_variables(self.gpu, *shape, costs.height, staged) | {"panels": panels}

    def _height(self) -> int:
        """The components of a warp. With more, a wide tile is loaded less often."""
        if self.covariance == "full":
            return 1
        has_room = self.itemsize == 4 and self.gpu.shared_bytes >= _LARGE_SHARED_BYTES
        return 8 if has_room and self.n_features > _NARROW_FEATURES else 4


class Panels(NamedTuple):
    """How the fused sums are shared out among blocks, as `gpu/gmm/fused.h.mako` sets out."""

    gpu: GPU
    itemsize: int
    span: int
    """The cells of a lane."""

    @classmethod
    def of(cls, gpu: GPU, itemsize: int, n_cells: int) -> "Panels":
        """The fewest panels that fit the registers and shared memory, at their narrowest."""
        besides = gpu.warps * (_MAX_STAGE * (_DEPTH_BYTES + 4) + _DEPTH_BYTES)
        fit = (shapes.shared_budget(gpu) - besides) // (_MAX_STAGE * gpu.warp * itemsize)
        n_panels = parts_of(n_cells, gpu.warp * min(fit, _MAX_SPAN))
        return cls(gpu, itemsize, parts_of(n_cells, n_panels * gpu.warp))

    @property
    def depth(self) -> int:
        """The components of a warp."""
        return _DEPTH_BYTES // self.itemsize

    @property
    def resident_blocks(self) -> int:
        """How many blocks have room for their registers on one multiprocessor."""
        return 3 if self.span <= 4 and self.itemsize == 4 else 2

    def blocks(self, n_cells: int, n_components: int) -> int:
        """How many blocks sum one slice of the rows."""
        return self._n_panels(n_cells) * parts_of(n_components, self.gpu.warps * self.depth)

    def cut(self, n_cells: int, n_components: int, tile: int, capacity: int) -> Cut:
        """A part's tiles fill the card a whole number of times, and its slices fill it twice."""
        gpu, width = self.gpu, n_components + self._n_panels(n_cells) * self.gpu.warp * self.span
        tile_bytes = tile * width * self.itemsize
        wanted = max(_WORK_BYTES // tile_bytes // gpu.full_grid, 1) * gpu.full_grid
        tiles = max(min(wanted, capacity // _WORK_SHARE // tile_bytes), 1)
        at_once = self.resident_blocks * gpu.multiprocessors
        slices = 2 * at_once // self.blocks(n_cells, n_components)
        return Cut(min(tiles * tile, shapes.MAX_ROWS), min(max(slices, 1), gpu.full_grid), width)

    def _n_panels(self, n_cells: int) -> int:
        return parts_of(n_cells, self.gpu.warp * self.span)


Pass = tuple[View, Array, Array | None]
"""The rows of a launch, the terms, and any weights."""


@dataclass(frozen=True)
class Launchers:
    variant: str
    itemsize: int
    tile: int
    row_parts: int
    cells_of: Callable[[int], int]
    """The cells of one component, given the feature count."""
    built_cells: int
    """The count that the library's panels were made for."""

    def gmm_score(
        self, call: Call, x: Array, intervals: Array, offset: int, jobs: Array, terms: Array,
        scores: Array,
    ) -> None:  # fmt: skip
        self._evaluate(call, View.of(call, x, intervals), offset, jobs, terms, scores=scores)

    def gmm_predict(
        self, call: Call, x: Array, intervals: Array, offset: int, jobs: Array, terms: Array,
        labels: Array,
    ) -> None:  # fmt: skip
        self._evaluate(call, View.of(call, x, intervals), offset, jobs, terms, labels=labels)

    def gmm_posteriors(
        self, call: Call, x: Array, intervals: Array, offset: int, jobs: Array, terms: Array,
        posteriors: Array,
    ) -> None:  # fmt: skip
        self._evaluate(call, View.of(call, x, intervals), offset, jobs, terms, table=posteriors)

    def gmm_accumulate(
        self, call: Call, x: Array, intervals: Array, offset: int, jobs: Array, terms: Array,
        weights: Array, sums: Array, totals: Array,
    ) -> None:  # fmt: skip
        """Without rows of `sums`, it finds only the totals."""
        view, has_slots = View.of(call, x, intervals), self.variant in ("fused", "V4")
        n_cells = sums.shape[1] if len(sums) and has_slots else 0
        cut_of = cache(partial(self._cut, call, view.n_features))  # Many jobs share a size.
        if not (planned := shapes.batches(view, offset, jobs, self.tile, n_cells, cut_of)):
            return
        tables = [call.table(batch.parts) for batch in planned]
        n_rows = max(batch.n_rows for batch in planned)
        norms = call.take(2 * n_rows if len(sums) else 0, x.dtype)
        tile_totals = call.take(n_rows // self.tile, np.float64)
        slots = call.take(max(batch.n_slots for batch in planned), np.float64)
        chunks = (p.n_rows * (p.n_components + x.shape[1]) for b in planned for p in b.parts)
        sizes = (batch.n_work for batch in planned) if self.variant == "fused" else chunks
        spare = call.take(max(sizes) if len(sums) else 0, x.dtype)
        costs = spare if self.variant == "fused" else None

        given = view, terms, weights
        for batch, parts in zip(planned, tables, strict=True):
            results = None, None, norms, tile_totals, costs
            call.run("score_rows", self._tiles(batch), given, parts, results)
            if len(sums) and self.variant == "fused":
                call.run("write_cells", self._tiles(batch), given, parts, spare)
                blocks = self._panels(call).blocks(n_cells, batch.largest("n_components"))
                grid = blocks, len(batch.parts), batch.largest("n_slices")
                call.run("sum_fused", grid, given, parts, norms, spare, slots)
            elif len(sums):
                into = slots if has_slots else sums
                self._sum_chunks(call, given, batch, norms, spare, sums.shape[1], into)
            shapes.fold(call, batch, parts, n_cells, slots, tile_totals, sums, totals)

    def gmm_adapt(
        self, call: Call, terms: Array, sums: Array, prior: Array, relevance: float,
        min_count: float, means: Array,
    ) -> None:  # fmt: skip
        M, D = prior.shape
        given = terms, sums, prior, M, D, relevance, min_count
        call.run_threads("adapt_means", M * D, *given, means)

    def _evaluate(
        self, call: Call, view: View, offset: int, jobs: Array, terms: Array, *,
        scores: Array | None = None, labels: Array | None = None, table: Array | None = None,
    ) -> None:  # fmt: skip
        planned = shapes.batches(view, offset, jobs, self.tile, 0, lambda _: Cut())
        tables, given = [call.table(batch.parts) for batch in planned], (view, terms, None)
        n_norms = 0 if table is None else max((batch.n_rows for batch in planned), default=0)
        norms = call.take(2 * n_norms, terms.dtype)
        for batch, parts in zip(planned, tables, strict=True):
            results = scores, labels, norms, None, None
            call.run("score_rows", self._tiles(batch), given, parts, results)
            if table is not None:
                (part,) = batch.parts
                rows = table[part.start :]
                call.run("write_posteriors", self._tiles(batch), given, part, norms, rows, True)

    def _sum_chunks(
        self, call: Call, given: Pass, batch: Batch, norms: Array, spare: Array, n_cells: int,
        sums: Array,
    ) -> None:  # fmt: skip
        view = given[0]
        for part in batch.parts:
            size, M = part.n_rows * view.n_features, part.n_components
            rows, table = spare[:size], spare[size:]
            call.run_threads("gather_rows", size, view, part, rows)
            tiles = parts_of(part.n_rows, self.tile)
            call.run("write_posteriors", tiles, given, part, norms, table, False)
            grid = {"V1": [n_cells * M], "V2": [n_cells]}.get(self.variant, [M, part.n_slices])
            call.run("sum_chunk", grid, given, part, (rows, table, part.n_rows), sums)

    def _panels(self, call: Call) -> Panels:
        return Panels.of(call.gpu, self.itemsize, self.built_cells)

    def _tiles(self, batch: Batch) -> tuple[int, int]:
        return parts_of(batch.largest("n_rows"), self.tile), len(batch.parts)

    def _cut(self, call: Call, D: int, M: int) -> Cut:
        if self.variant == "fused":
            n_cells, capacity = self.cells_of(D), call.device.capacity
            return self._panels(call).cut(n_cells, M, self.tile, capacity)
        tiles = max(_CHUNK_ELEMENTS // (M + D) // self.tile, 1)
        return Cut(tiles * self.tile, self.row_parts if self.variant == "V4" else 1)
