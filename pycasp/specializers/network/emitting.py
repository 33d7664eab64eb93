"""From stages to what the templates take: a place for each buffer, and kernels with arguments."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pycasp.backends.device import GPU
from pycasp.specializers.network import gpu
from pycasp.specializers.network.layers import Matrix, Recurrence
from pycasp.specializers.network.spec import (
    LINE,
    Access,
    FusedInput,
    LoopKernel,
    Multiplier,
    Number,
    Options,
    Product,
    RecurrentKernel,
    Unsupported,
)
from pycasp.specializers.network.tensors import Buffer, Expression, Loops, Op, View, main_view
from pycasp.specializers.shapes import fixed_features, lanes, parts_of

Stage = Loops | Recurrence

# ---- Memory planning ----


class _ConstantPool:
    """Constant arrays, one after the other. Equal arrays are stored once."""

    def __init__(self) -> None:
        self._content, self._offsets = bytearray(), dict[bytes, int]()

    def place(self, values: NDArray[Any]) -> int:
        if (key := xxhash.xxh3_128_digest(values.data)) not in self._offsets:
            self._offsets[key] = len(self._content)
            self._content += values.tobytes() + bytes(-values.nbytes % LINE)
        return self._offsets[key]

    def joined(self) -> bytes:
        return bytes(self._content + bytes(LINE))


class MemoryPlan:
    """Places each activation by first fit, and frees its place after its last use."""

    def __init__(self, stages: Sequence[Stage], inputs: Buffer, outputs: Buffer) -> None:
        self.constants, self.weights = _ConstantPool(), _ConstantPool()
        self.offsets: dict[Buffer, int] = {}
        touched = [[view.buffer for view in (*s.reads(), *s.writes())] for s in stages]
        touched = [[inputs], *touched, [outputs]]
        last_uses = {buffer: k for k, buffers in enumerate(touched) for buffer in buffers}
        live, end = dict[Buffer, tuple[int, int]](), 0
        for k, buffers in enumerate(touched):
            for buffer in buffers:
                if buffer.values is None and buffer not in self.offsets:
                    size = parts_of(buffer.size * np.dtype(buffer.dtype).itemsize, LINE) * LINE
                    start = 0
                    for first, stop in sorted(live.values()):
                        if first - start >= size:
                            break
                        start = stop
                    self.offsets[buffer], live[buffer] = start, (start, start + size)
                    end = max(end, start + size)
            live = {buffer: span for buffer, span in live.items() if last_uses[buffer] > k}
        # With an odd number of lines, the samples' rows do not compete for the cache's sets.
        self.sample_bytes = (end // LINE + 1 | 1) * LINE


# ---- Kernels ----


class _Loop(NamedTuple):
    length: int
    strides: dict[View, int]


class Call(ABC):
    """Describes one stage, as a kernel and the `values` of its arguments."""

    grid: gpu.Grid | tuple[()] = ()

    def __init__(self, memory: MemoryPlan, options: Options) -> None:
        self._memory, self._target, self.values = memory, options.target, list[int]()
        self._lanes = options.target.dispatch(lanes, lambda *_: gpu.PACK, 4)

    def loops(self, stage: Loops) -> LoopKernel:
        nest, product = _loop_nest(stage), stage.product
        kept = [loop for loop in nest if loop.strides[stage.out]]
        reduced = nest[len(kept) :]
        single = _Loop(1, dict.fromkeys([stage.out, *stage.reads()], 0))
        rows, columns = stage.factors or (None, None)
        if columns:
            across = next((loop for loop in kept if loop.strides[columns]), single)
            others = [loop for loop in kept if loop is not across]
            down = sorted(others, key=lambda loop: loop.length)[-1:]
            kept = [*(loop for loop in others if loop not in down), *down, across]
            lane = across
        elif reduced and reduced[-1].strides.get(main_view(stage.value, stage.shape)) == 1:
            lane = reduced[-1]
        else:
            lane = (kept := kept or [single])[-1]
        nest = [*kept, *reduced]
        lane_loop = next(k for k, loop in enumerate(nest) if loop is lane)

        def access(view: View) -> Access:
            return self._access(view, [loop.strides[view] for loop in nest], lane_loop, lane.length)

        reads = [view for view in stage.reads() if view not in (rows, columns)]
        is_fixed = [loop is lane or bool(product and k >= len(kept)) for k, loop in enumerate(nest)]
        counts = [self._number(loop.length, fixed=is_fixed[k]) for k, loop in enumerate(nest)]
        kernel = LoopKernel(
            ("n_samples", *counts),
            1 + len(kept),
            1 + lane_loop,
            lane.length % self._lanes == 0,
            access(stage.out),
            tuple(map(access, reads)),
            self._expression(stage.value, reads),
            stage.reduction if reduced else None,
            None,
        )
        if product and rows:
            return self._with_product(kernel, nest, product.matrix, rows)
        return self._without_product(kernel, nest)

    @abstractmethod
    def recurrence(self, stage: Recurrence) -> RecurrentKernel: ...

    @abstractmethod
    def _with_product(
        self, kernel: LoopKernel, nest: list[_Loop], matrix: Matrix, rows: View
    ) -> LoopKernel: ...

    def _without_product(self, kernel: LoopKernel, nest: list[_Loop]) -> LoopKernel:
        return kernel

    def _product(self, matrix: Matrix, rows: Access, row_bytes: int | None = None) -> Product:
        numbers = (
            self._memory.weights.place(matrix.packed),
            matrix.packed[0].nbytes,
            self._memory.constants.place(matrix.runs),
            matrix.runs.size,
            matrix.n_steps,
        )
        multiplier = Multiplier(matrix.dtype, matrix.block, matrix.mirror, row_bytes)
        return Product(multiplier, rows, *map(self._number, numbers))

    def _access(
        self, view: View, strides: Sequence[int], lane_loop: int | None = None, n_lanes: int = 0
    ) -> Access:
        buffer, itemsize = view.buffer, np.dtype(view.buffer.dtype).itemsize
        if is_constant := buffer.values is not None:
            start = self._memory.constants.place(buffer.values)
        else:
            start = self._memory.offsets[buffer]
        in_bytes = [
            self._number(s * itemsize, fixed=s == 0 or (s, k) == (1, lane_loop))
            for k, s in enumerate(strides)
        ]
        return Access(
            "constants" if is_constant else "arena",
            buffer.dtype,
            self._number(start + view.offset * itemsize),
            (0 if is_constant else "sample_bytes", *in_bytes),
        )

    def _expression(self, value: Expression, reads: list[View]) -> Any:
        if isinstance(value, View):
            return reads.index(value)
        if not isinstance(value, Op):
            (bits,) = struct.unpack("i", struct.pack("f", value))
            return "scalar", self._number(bits, fixed=bits == 0)
        if value.matrix:
            return "sums"
        return value.name, *(self._expression(each, reads) for each in value.operands)

    def _number(self, value: int, *, fixed: bool = False) -> Number:
        """A small number may be `fixed` in the kernel. Any other is an argument."""
        if fixed and fixed_features(value) is not None:
            return value
        self.values.append(value)
        return f"p{len(self.values) - 1}"


class CPUCall(Call):
    def recurrence(self, stage: Recurrence) -> RecurrentKernel:
        assert stage.from_input
        (*counts, n_units), (matrix, scales, terms, state) = stage.shape, stage.from_input
        views = stage.x, scales, stage.hidden, stage.cell, stage.out
        x, peaks, hidden, cell, out = (self._access(view, view.strides[:3]) for view in views)
        state_stride = parts_of(n_units, self._lanes) * self._lanes
        from_input = self._strided_product(matrix, x, stage.x.strides[0])
        table = self._number(self._memory.constants.place(terms))
        return RecurrentKernel(
            ("n_samples", *map(self._number, counts)),
            n_units,
            stage.first_reversed,
            *(x, hidden, cell, out),
            self._strided_product(stage.from_state, hidden, state_stride),
            FusedInput(peaks, table, from_input, state.levels, state.zero),
        )

    def _with_product(
        self, kernel: LoopKernel, nest: list[_Loop], matrix: Matrix, rows: View
    ) -> LoopKernel:
        strides, across = [loop.strides[rows] for loop in nest], kernel.lane_loop - 1
        access, down = self._access(rows, strides, across), strides[across - 1] if across else 0
        return kernel._replace(product=self._strided_product(matrix, access, down))

    def _strided_product(self, matrix: Matrix, rows: Access, row_stride: int) -> Product:
        row_bytes = row_stride * np.dtype(matrix.dtype).itemsize
        return self._product(matrix, rows, fixed_features(row_bytes) if row_bytes > 0 else None)


class GPUCall(Call):
    """It also plans the stage's `grid`."""

    _target: GPU

    def __init__(self, memory: MemoryPlan, options: Options) -> None:
        if memory.sample_bytes > gpu.MAX_SAMPLE_BYTES:
            raise Unsupported("the activations of one input take over 2 GB")
        super().__init__(memory, options)

    def recurrence(self, stage: Recurrence) -> RecurrentKernel:
        (*counts, n_units), matrix = stage.shape, stage.from_state
        x = self._access(stage.x, stage.x.strides, 3, gpu.SQUAD_COLUMNS)
        views = stage.hidden, stage.cell, stage.out
        hidden, cell, out = (self._access(view, view.strides, 3, n_units) for view in views)
        block = matrix.block._replace(height=1 if matrix.dtype == "float32" else 2)
        group = block.height * gpu.SQUAD_ROWS
        self.grid = gpu.Grid(counts[2], group, counts[1] * self._target.threads)
        return RecurrentKernel(
            ("n_samples", *(self._number(n, fixed=n == 1) for n in counts)),
            n_units,
            stage.first_reversed,
            *(x, hidden, cell, out),
            self._product(replace(matrix, block=block), out),
        )

    def _with_product(
        self, kernel: LoopKernel, nest: list[_Loop], matrix: Matrix, rows: View
    ) -> LoopKernel:
        strides = [loop.strides[rows] for loop in nest]
        packs = matrix.runs.reshape(-1, gpu.PACK) // 4
        is_aligned = (np.diff(packs) == 1).all() and _are_aligned(
            rows.offset, *strides, *packs[:, 0]
        )
        access = self._access(rows, strides)._replace(is_aligned=bool(is_aligned))
        n_rows = math.prod(loop.length for loop in nest[: kernel.lane_loop - 1])
        block = gpu.product_block(
            matrix.block.vectors, n_rows, matrix.dtype, is_pooled=bool(kernel.reduction)
        )
        self.grid = gpu.Grid(n_rows, block.height * gpu.SQUAD_ROWS, gpu.SQUAD * len(matrix.packed))
        return kernel._replace(product=self._product(replace(matrix, block=block), access))

    def _without_product(self, kernel: LoopKernel, nest: list[_Loop]) -> LoopKernel:
        lane, n_kept = kernel.lane_loop - 1, kernel.n_kept - 1
        counts = [
            parts_of(each.length, gpu.PACK if k == lane else 1) for k, each in enumerate(nest)
        ]
        team = gpu.team(self._target, math.prod(counts[n_kept:]), shares_a_row=lane >= n_kept)
        self.grid = gpu.Grid(math.prod(counts[:n_kept]), 1, team)
        return kernel._replace(team=team)

    def _access(
        self, view: View, strides: Sequence[int], lane_loop: int | None = None, n_lanes: int = 0
    ) -> Access:
        others = [s for k, s in enumerate(strides) if k != lane_loop]
        is_adjacent = lane_loop is not None and strides[lane_loop] == 1
        is_aligned = is_adjacent and _are_aligned(view.offset, n_lanes, *others)
        return super()._access(view, strides, lane_loop)._replace(is_aligned=is_aligned)


def _are_aligned(*counts: int) -> bool:
    return not any(n % gpu.PACK for n in counts)


def _loop_nest(stage: Loops) -> list[_Loop]:
    """The loops that are kept and then those that are reduced, in memory order, and merged."""
    views, main = [stage.out, *stage.reads()], main_view(stage.value, stage.shape)
    loops = [_Loop(n, {v: v.strides[k] for v in views}) for k, n in enumerate(stage.shape) if n > 1]
    loops.sort(key=lambda loop: (-loop.strides[stage.out], -abs(loop.strides.get(main, 0))))
    nest = loops[:1]
    for inner in loops[1:]:
        if all(nest[-1].strides[view] == s * inner.length for view, s in inner.strides.items()):
            nest[-1] = inner._replace(length=nest[-1].length * inner.length)
        else:
            nest.append(inner)
    return nest
