"""Tiling for a GPU, and the launchers of `gpu/elementwise.c.mako` and `gpu/stencil.c.mako`."""

import functools
from dataclasses import dataclass
from typing import Any

from pycasp.backends.device import GPU, DeviceArray as Array
from pycasp.backends.gpu import Call
from pycasp.specializers.custom.program import Program
from pycasp.specializers.shapes import parts_of, shared_budget

_RESULTS_FOR_A_THREAD = 4
_MAX_WASTE = 2  # A shape of rectangle may stage so many times what the best one does.


def tilings(gpu: GPU, program: Program) -> tuple[list[int], list[int]]:
    """A tile is a block, whose threads take one element at a time."""
    return [gpu.threads], [1]


def staging(gpu: GPU, program: Program, itemsize: int) -> dict[str, object]:
    """What a stencil's block keeps in shared memory."""
    shapes = _Rectangles.of(program, itemsize, gpu)
    room = max(shapes.areas.values())
    return {"results": shapes.results, "room": room, "tapped": program.tapped_inputs}


def _inputs(captured: Array, layouts: Array, *arrays: Array) -> tuple[Any, ...]:
    return arrays, captured, layouts, layouts.shape[1]


class ElementwiseLaunchers:
    def map_values(self, call: Call, first: int, last: int, out: Array, *given: Array) -> None:
        call.run_threads("map_elements", last - first, _inputs(*given), first, last, out)

    def reduce_values(
        self, call: Call, kind: int, plan: Array, first: int, last: int, out: Array, *given: Array
    ) -> None:
        fields = tuple(plan.indices.tolist())
        call.run("reduce_pieces", last - first, _inputs(*given), kind, fields, first, out)


@dataclass(frozen=True)
class _Rectangles:
    """The shapes that a block's rectangle of results may have, for one stencil."""

    results: int
    areas: dict[int, int]
    """What a block stages of each input, by log2 of its columns. It is 0 if nothing is staged."""

    @classmethod
    @functools.lru_cache(maxsize=64)
    def of(cls, program: Program, itemsize: int, gpu: GPU) -> "_Rectangles":
        """A shape is staged if that fits, and loads fewer numbers than the taps would."""
        results, reach = _RESULTS_FOR_A_THREAD * gpu.threads, program.reach
        areas = {
            bits: ((results >> bits) + reach.up + reach.down) * (2**bits + reach.left + reach.right)
            for bits in range(results.bit_length())
        }
        loads = min(shared_budget(gpu) // itemsize, len(program.taps) * results - 1)
        limit = min(loads // max(len(program.tapped_inputs), 1), _MAX_WASTE * min(areas.values()))
        staged = {bits: area for bits, area in areas.items() if area <= limit}
        return cls(results, staged or dict.fromkeys(areas, 0))

    def best(self, height: int, width: int) -> tuple[int, int]:
        """The shape that needs the least work for so many results, and its number of blocks."""

        def blocks(bits: int) -> int:
            return parts_of(height, self.results >> bits) * parts_of(width, 1 << bits)

        def work(bits: int) -> float:  # Each short row of a rectangle costs a whole line of cache.
            return blocks(bits) * (self.results + self.areas[bits]) * (1 + 8 / min(2**bits, width))

        return (bits := min(self.areas, key=work)), blocks(bits)


@dataclass(frozen=True)
class StencilLaunchers:
    program: Program

    def apply_stencil(
        self, call: Call, fill: float, top: int, bottom: int, left: int, right: int, out: Array,
        *given: Array,
    ) -> None:  # fmt: skip
        rectangles = _Rectangles.of(self.program, out.dtype.itemsize, call.gpu)
        bits, blocks = rectangles.best(bottom - top, right - left)
        frame, box = (*out.shape, fill), (top, bottom, left, right)
        call.run("do_rectangles", blocks, _inputs(*given), frame, box, bits, out)
