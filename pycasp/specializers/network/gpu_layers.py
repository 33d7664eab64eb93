"""The layers of `layers.py`, packed for a GPU.

Activations always lie in memory as float32. Where a CPU would use integers, tensor cores round both
factors to 11 bits as they load them. They use half precision if the activations are known to lie
within its range, and otherwise TF32, which has float32's range and half the speed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.device import GPU
from pycasp.specializers.network import gpu
from pycasp.specializers.network.layers import (
    MIN_DEPTH,
    Floats,
    Format,
    Layers,
    Matrix,
    Recurrence,
    with_axis,
)
from pycasp.specializers.network.spec import Shape, Unsupported
from pycasp.specializers.network.tensors import Bounds, Tensor, View
from pycasp.specializers.shapes import RegisterBlock

_HALF_PEAKS = 2.0**-8, 2.0**15  # With a lower peak, many values would be subnormal.


@dataclass
class GPULayers(Layers):
    def _recurrence(
        self, x: Tensor, gates: Sequence[Floats], hidden: Tensor, cell: Tensor, out: View
    ) -> Recurrence:
        """The products with the inputs wait for no state, so they are a stage of their own."""
        (n_directions, _, n_units), known = gates[1].shape[:3], hidden.view.buffer.bounds
        # A panel has the four gates of 16 units, so that a thread has all of its own units' gates.
        spare = [(0, 0), (0, 0), (0, -n_units % gpu.SQUAD_COLUMNS), (0, 0)]
        w, r, bias = (
            np.pad(each, spare)
            .reshape(n_directions, 4, -1, gpu.SQUAD_COLUMNS, each.shape[-1])
            .swapaxes(1, 2)
            .reshape(-1, each.shape[-1])
            for each in gates
        )
        sums = (self.linear(x, w) + bias[:, 0]).copy([1, 0, 2])
        sums = sums.reshape((*sums.shape[:2], n_directions, -1)).transpose([0, 2, 1, 3])
        return Recurrence(
            (*sums.extents[:3], n_units),
            x=sums.view,
            hidden=with_axis(hidden.view, 0),
            cell=with_axis(cell.view, 0),
            out=out,
            from_state=self._packed_for_squads(r, (1,), known, 4),
        )

    def _narrowest(self, known: Bounds) -> Format:
        return Format()

    def _weights(self, rows: View, weights: Floats, n_kept: int, format: Format) -> Matrix:
        width = gpu.panel_width(len(weights), self.options.width)
        return self._packed_for_squads(weights, rows.strides[n_kept:], rows.buffer.bounds, width)

    def _packed_for_squads(
        self, weights: Floats, strides: Shape, known: Bounds, width: int
    ) -> Matrix:
        """Each element of a row is a run of its own. Any that fill up a step have no weight."""
        if not np.isfinite(weights).all():
            raise Unsupported("its weights are not finite")
        table = np.asarray(weights, np.float32).reshape(len(weights), -1)
        dtype, panel = self._multiplied_in(table, known), width * gpu.SQUAD_COLUMNS
        depth = gpu.STEP_DEPTHS[dtype]
        padded = np.pad(table, [(0, -len(table) % panel), (0, -table.shape[1] % depth)])
        steps = padded.reshape(len(padded) // panel, panel, -1, depth).swapaxes(1, 2)
        values = steps.swapaxes(2, 3) if dtype == "float32" else _rounded(steps, dtype)
        offsets = np.tensordot(strides, np.indices(weights.shape[1:]), 1) * 4
        return Matrix(
            np.ascontiguousarray(values).view(np.int32),
            np.ones(len(table), np.float32),
            dtype,
            RegisterBlock(0, width),
            None,
            np.resize(offsets, padded.shape[1]).astype(np.int32),
            steps.shape[1],
            table.size,
        )

    def _multiplied_in(self, table: Floats, known: Bounds) -> str:
        is_wanted = self.options.precision == "int8" and table.shape[1] >= MIN_DEPTH
        if not (is_wanted and cast("GPU", self.options.target).has_tensor_cores):
            return "float32"
        peaks = max(map(math.fabs, known)), abs(table).max()
        return "float16" if all(_HALF_PEAKS[0] < x < _HALF_PEAKS[1] for x in peaks) else "tf32"


def _rounded(values: Floats, dtype: str) -> NDArray[Any]:
    """TF32 is the first 19 bits of a float32."""
    return (
        values.astype(np.float16)
        if dtype == "float16"
        else values.view(np.int32) + 0x1000 & -0x2000
    )
