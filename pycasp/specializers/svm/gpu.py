"""The SVM on a GPU: its tiling, and the launchers of `gpu/svm.c.mako`.

A launcher takes the same arguments as its twin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pycasp.backends.base import Backend
from pycasp.backends.device import GPU, DeviceArray as Array
from pycasp.backends.gpu import Call, DeviceBackend
from pycasp.specializers.shapes import parts_of, shared_budget, tile_variables, warp_rows

_VARIABLES_FOR_A_THREAD, _MIN_VARIABLES = 8, 512  # The latter is twice the smallest working set.
_SHARED_BYTES_FOR_A_VARIABLE = 20  # Its two bounds, and its share of the searches.
_MAX_SHARES = 1 << 23  # Numbers in the work space of the sums.
_MIN_STEPS = 16
_SPARE_WORDS = 64  # Of a worker, besides its matrix.


@dataclass(frozen=True)
class Rules:
    """How the SVM is tiled for a card. The CPU's rules in `spec.py` describe the methods."""

    gpu: GPU
    itemsize: int
    shares_rows = False

    def variables(
        self, n_features: int | None, product: str, is_custom: bool
    ) -> tuple[dict[str, object], int]:
        gpu, height = self.gpu, _pivots_of_a_warp(self.itemsize)
        rows = warp_rows(gpu, self.itemsize)
        tiling = tile_variables(gpu, self.itemsize, n_features, rows, height, height)
        own = {"direct": product == "direct", "max_variables": _block_variables(gpu)}
        return tiling | own, height * rows // gpu.warp

    def max_variables(self, cached: int) -> int:
        return min(cached, _block_variables(self.gpu))

    def packed_rows(self, n_rows: int, n_groups: int) -> int:
        return 0

    def workers(self, backend: Backend, n: int, n_problems: int, n_bytes: int) -> tuple[int, int]:
        """A worker is a block, and holds its problem's whole kernel matrix."""
        words = n * n * self.itemsize // 8 + _SPARE_WORDS
        fit = backend.work_space(n_bytes) // (8 * words)
        return max(min(fit, self.gpu.full_grid, n_problems), 1), words

    def working_sets(
        self, sizes: list[int], ruled: int | None, is_sampled: bool
    ) -> Sequence[int | None]:
        """The matrix of a larger set than the rule's would not fit."""
        return [size for size in sizes if size <= (ruled or size)]


def _block_variables(gpu: GPU) -> int:
    """The most variables that one block keeps in its registers. It is a power of 2."""
    fit = shared_budget(gpu) // _SHARED_BYTES_FOR_A_VARIABLE
    most = min(_VARIABLES_FOR_A_THREAD * gpu.threads, 1 << fit.bit_length() - 1)
    return max(most, _MIN_VARIABLES)


def _pivots_of_a_warp(itemsize: int) -> int:
    return 32 // itemsize


def _points(dense: Array, *others: Array) -> tuple[Any, ...]:
    return dense, *others, dense.shape[1]


@dataclass(frozen=True)
class Launchers:
    itemsize: int

    def svm_solve(self, call: Call, *arguments: Any) -> None:
        """Each row of `works` is a Worker and its matrix."""
        tile, group = self._tiling(call)
        kernel, x = arguments[:3], arguments[3:8]
        members, groups, problems, start = arguments[8:12]
        *settings, _, seconds = arguments[12:18]
        works, progress, result, steps = arguments[21:]
        n = int(np.diff(groups.indices)[problems.indices[:, :2]].sum(axis=1).max())
        if n > _block_variables(call.gpu) or 16 + n * n * self.itemsize > 8 * works.shape[1]:
            raise ValueError(f"A problem of {n} variables is too large for a worker.")

        task = members, groups, problems, works, works.shape[1]
        settings.append(max(int(seconds * DeviceBackend.steps_per_second), _MIN_STEPS))
        call.run("claim", 1, task, len(works), len(problems), progress)
        grid = parts_of(n, tile), parts_of(n, group), len(works)
        call.run("fill_matrices", grid, task, kernel, _points(*x))
        state = start, result, start.shape[1], steps, progress
        call.run("solve", len(works), task, tuple(settings), *state)

    def svm_sum(self, call: Call, *arguments: Any) -> None:
        tile, group = self._tiling(call)
        kernel, x, (pivots, *weights, offsets) = arguments[:3], arguments[3:8], arguments[8:13]
        *z, members, out = arguments[13:]
        n_tiles, size = parts_of(len(members), tile), len(members) * len(offsets)
        wanted = min(parts_of(call.gpu.full_grid, max(n_tiles, 1)), _MAX_SHARES // max(size, 1))
        n_shares = max(min(wanted, parts_of(len(pivots), group)), 1)
        shares = call.take(n_shares * size, np.float64)
        of_pivots = _points(*x), (pivots, len(pivots)), (*weights, len(offsets))
        of_members = _points(*z), (members, len(members))
        call.run("sum_values", (n_tiles, n_shares), kernel, *of_pivots, *of_members, shares)
        call.run_threads("add_shares", size, shares, n_shares, offsets, *out.shape, out)

    def svm_planes(self, call: Call, planes: Array, offsets: Array, *arguments: Array) -> None:
        *z, members, out = arguments
        threads = len(members) * len(planes) * call.gpu.warp
        of_members = _points(*z), (members, len(members))
        call.run_threads("sum_planes", threads, planes, *planes.shape, offsets, *of_members, out)

    def _tiling(self, call: Call) -> tuple[int, int]:
        """The rows and the pivots that a block multiplies at once."""
        return warp_rows(call.gpu, self.itemsize), call.gpu.warps * _pivots_of_a_warp(self.itemsize)
