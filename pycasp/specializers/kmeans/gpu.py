"""K-means on a GPU: its tiling, and the launchers of `gpu/kmeans.c.mako`."""

from dataclasses import dataclass

import numpy as np

from pycasp.backends.device import GPU, DeviceArray as Array
from pycasp.backends.gpu import Call
from pycasp.specializers import shapes
from pycasp.specializers.shapes import Cut, RegisterBlock, View, parts_of


def tilings(gpu: GPU, itemsize: int) -> list[tuple[int, RegisterBlock]]:
    """The rows in a tile, and the centres and rows of one thread. There is only one candidate."""
    rows = shapes.warp_rows(gpu, itemsize)
    return [(rows, RegisterBlock(4, rows // gpu.warp))]


def variables(
    gpu: GPU, itemsize: int, n_features: int | None, tile_rows: int, block: RegisterBlock
) -> dict[str, object]:
    tiling = shapes.tile_variables(gpu, itemsize, n_features, tile_rows, block.height, block.height)
    return tiling | {"direct": True}


@dataclass(frozen=True)
class Launchers:
    tile: int
    height: int

    def kmeans_predict(
        self, call: Call, x: Array, intervals: Array, offset: int, jobs: Array, centres: Array,
        origin: Array, labels: Array,
    ) -> None:  # fmt: skip
        view = View.of(call, x, intervals)
        for batch in shapes.batches(view, offset, jobs, self.tile, 0, lambda _: Cut()):
            (part,), tiles = batch.parts, batch.n_rows // self.tile
            call.run("label_rows", tiles, view, part, centres, None, labels[part.start :], None)

    def kmeans_accumulate(
        self, call: Call, x: Array, intervals: Array, offset: int, jobs: Array, centres: Array,
        origin: Array, weights: Array, sums: Array, total: Array,
    ) -> None:  # fmt: skip
        """Each slice is scanned by as few blocks as will fill the card, with the slots that fit."""
        view, (M, n_cells), gpu = View.of(call, x, intervals), sums.shape, call.gpu
        cut = Cut(slices=min(gpu.full_grid, parts_of(shapes.MAX_SLOTS, M * n_cells)))
        if not (planned := shapes.batches(view, offset, jobs, self.tile, n_cells, lambda _: cut)):
            return
        tables = [call.table(batch.parts) for batch in planned]
        labels = call.take(planned[0].n_rows, np.int64)
        tile_totals = call.take(len(labels) // self.tile, np.float64)
        slots = call.take(max(batch.n_slots for batch in planned), np.float64)
        for batch, parts in zip(planned, tables, strict=True):
            (part,), tiles = batch.parts, batch.n_rows // self.tile
            given = view, part, centres, weights, labels
            call.run("label_rows", tiles, *given, tile_totals)
            blocks = min(parts_of(gpu.full_grid, part.n_slices), parts_of(M, gpu.warps))
            call.run("sum_clusters", (shapes.bucket(blocks), part.n_slices), *given, slots)
            shapes.fold(call, batch, parts, n_cells, slots, tile_totals, sums, total)

    def kmeans_seed(
        self, call: Call, x: Array, weights: Array, uniforms: Array, first: int, stop: int,
        masses: Array, chosen: Array,
    ) -> None:  # fmt: skip
        (N, D), n_tiles = x.shape, parts_of(len(x), self.tile)
        max_draws = min(uniforms.shape[1], call.gpu.warps * self.height)
        draws, trials = call.take(max_draws, np.int64), call.take(max_draws * N, x.dtype)
        totals, tile_masses = (call.take(n * n_tiles, np.float64) for n in (max_draws, 1))
        seeding = x, weights, masses, N, n_tiles, D, draws, trials, totals, tile_masses
        call.run("begin_seeding", n_tiles, seeding, first == 0)
        for m in range(first, stop):
            n_draws = max_draws if m else 1
            call.run("draw_rows", 1, seeding, n_draws, uniforms[m:])
            call.run("try_draws", n_tiles, seeding, n_draws, m == 0)
            call.run_threads("keep_best", N, seeding, n_draws, chosen[m:])
