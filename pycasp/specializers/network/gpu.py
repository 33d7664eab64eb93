"""Networks on a GPU: how a stage's work is dealt out to threads, and the launcher of a program.

A thread owns a *pack* of four adjacent results. Any 32 adjacent threads make a *squad*, which owns
a tile of a product: 8 rows for each of a block's `height`, by 16 columns for each of its `vectors`.
That is how NVIDIA's tensor cores lay out their sums, and it serves other devices as well.
"""

import math
from typing import NamedTuple

import numpy as np

from pycasp.backends.device import GPU, DeviceArray as Array
from pycasp.backends.gpu import Call
from pycasp.specializers.shapes import RegisterBlock, parts_of

PACK, SQUAD, SQUAD_ROWS, SQUAD_COLUMNS = 4, 32, 8, 16

MAX_ARENA_BYTES = 1 << 32
"""With no more than this, 32 bits can number the threads' packs."""
MAX_SAMPLE_BYTES = (1 << 31) - 1

STEP_DEPTHS = {"float32": 4, "tf32": 16, "float16": 32}
"""How many elements of a row one step of a product takes, by the type that it multiplies in."""

# In a thread's registers. On an H100, TF32 was a fifth faster with 8 than with 16.
_PACKS_OF_SUMS = {"float32": 16, "tf32": 8, "float16": 16}
_TERMS_FOR_A_THREAD = 8  # Of a reduction, at least. With fewer, joining the shares would cost more.
_ADJACENT_PACKS = 8  # They make a whole line of the cache.
_SAMPLES_FOR_A_MULTIPROCESSOR, _MIN_BATCH = 4, 16


class Grid(NamedTuple):
    """The threads of a stage. Each `group` of the batch's items takes so many `threads`."""

    items: int
    """In a sample."""
    group: int
    threads: int


def ruled_width(gpu: GPU) -> int:
    return 4


def panel_width(n_columns: int, usual: int) -> int:
    """The vectors of columns that a squad takes: `usual`, unless another number wastes fewer."""
    n_vectors = parts_of(n_columns, SQUAD_COLUMNS)
    return (
        n_vectors if n_vectors <= 5 else min((usual, 4, 3, 5), key=lambda width: -n_vectors % width)
    )


def product_block(width: int, n_rows: int, dtype: str, *, is_pooled: bool) -> RegisterBlock:
    """A sample has `n_rows`. Pooling keeps a second set of sums, and tensor cores take 16 rows."""
    room = _PACKS_OF_SUMS[dtype] // width // (1 + is_pooled)
    return RegisterBlock(4 if room >= 4 and n_rows > SQUAD_ROWS else 2, width)


def team(gpu: GPU, n_terms: int, *, shares_a_row: bool) -> int:
    """How many threads share a reduction. The batch plays no part, so the bits never depend on it.

    Unless they share a row of memory, several teams lie side by side to read one.
    """
    most = gpu.threads if shares_a_row else gpu.threads // _ADJACENT_PACKS
    return min(1 << max(n_terms // _TERMS_FOR_A_THREAD, 1).bit_length() - 1, most)


def batch(gpu: GPU) -> int:
    """Enough samples that even a stage of one row for each has work for every multiprocessor."""
    return max(_SAMPLES_FOR_A_MULTIPROCESSOR * gpu.multiprocessors, _MIN_BATCH)


class Launchers:
    def network_run(
        self,
        call: Call,
        grids: Array,
        calls: Array,
        constants: Array,
        weights: Array,
        sample_bytes: int,
        input_offset: int,
        output_offset: int,
        outputs: Array,
        *inputs: Array,
    ) -> None:
        """Each of the inputs has a row for each sample, and so have the outputs."""
        n, pitch = len(outputs), sample_bytes // 4
        arena = call.take(n * pitch, np.float32)

        def move(source: Array, rows: tuple[int, int], to: Array, places: tuple[int, int]) -> None:
            width = min(rows[1], places[1])
            call.run_threads("move_rows", n * width, source, *rows, to, *places, n, width)

        first = input_offset // 4
        for each in inputs:
            move(each, (0, width := math.prod(each.shape) // n), arena, (first, pitch))
            first += width
        kernels, starts, items, groups, threads = grids.indices.T
        blocks = -(-n * items // groups * threads // call.gpu.threads)
        stages = np.column_stack([kernels, blocks, starts])
        call.run_stages(stages, arena, constants, weights, calls, sample_bytes, n)
        move(arena, (output_offset // 4, pitch), outputs, (0, math.prod(outputs.shape) // n))
