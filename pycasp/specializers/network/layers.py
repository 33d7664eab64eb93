"""Convolutions, linear layers and LSTMs, as products of rows with packed weights.

Activations lie with their channels last. A convolution is then a matrix product whose rows overlap
in memory, so nothing is unfolded. A row is a list of *runs* of adjacent elements.

Narrow integers need no calibration data. Weights have a scale for each output channel. Activations
are scaled by their own greatest magnitude: at each position if a layer reads one position at a
time, and otherwise over one row of the batch.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pycasp.specializers.network.spec import Mirror, Options, Shape, Unsupported
from pycasp.specializers.network.tensors import Buffer, Graph, Op, Tensor, View, bounds, views
from pycasp.specializers.shapes import RegisterBlock, lanes, parts_of

Floats = NDArray[np.floating[Any]]
Words = NDArray[np.int32]

_WORD_BYTES = 4  # What one lane takes from a row in one step: a float, or 2 or 4 integers.
_LEVELS_16 = 8191  # Of an activation, at most. Two can then be added in 16 bits.
# Scaling a value costs about as much as ten float32 multiply-adds, and takes stages of its own.
MIN_DEPTH, _MIN_USES, _MIN_WORK = 48, 32, 1 << 14
_SYMMETRIC = 1e-6  # Of a filter's greatest weight: what rounding may leave between its two halves.


class Format(NamedTuple):
    """How activations are quantized. `zero` is the zero point, and `zero + levels` is the peak."""

    dtype: str = "float32"
    levels: int = 1
    zero: int = 0


@dataclass(eq=False)
class Matrix:
    """Weights in the order that the kernel reads them, in panels of `block.vectors` vectors.

    A panel starts with the sums' first values, and has a line of words for each step of each run.
    """

    packed: Words
    scales: Floats
    """What turns a column's sums into the true ones, for activations whose peak is 1."""
    dtype: str
    block: RegisterBlock
    mirror: Mirror | None
    runs: NDArray[np.integer[Any]]
    """Where each run starts in a row, in bytes."""
    n_steps: int
    """The steps in a run."""
    n_weights: int


class Convolution(NamedTuple):
    """Each field has an entry for each spatial axis."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]


class InputProduct(NamedTuple):
    """What an LSTM's stage needs in order to multiply its own inputs."""

    matrix: Matrix
    peaks: View
    terms: Floats
    """For each direction, the scales of the two products and the bias, as (3, 4 gates, units)."""
    state: Format


@dataclass(eq=False)
class Recurrence:
    """The stage of an LSTM. Its views have the axes (step, direction, sequence, feature).

    `hidden` and `cell` hold the first states, and are left with the last. Its matrices have the
    columns of each direction in turn.
    """

    shape: Shape
    x: View
    hidden: View
    cell: View
    out: View
    from_state: Matrix
    from_input: InputProduct | None = None
    """Without it, `x` holds the inputs' products and the bias."""
    first_reversed: int = 0
    """The directions from this one on run backwards."""

    def reads(self) -> list[View]:
        return [
            self.x,
            self.hidden,
            self.cell,
            *([self.from_input.peaks] if self.from_input else []),
        ]

    def writes(self) -> list[View]:
        return [self.out, self.hidden, self.cell]


@dataclass
class Layers:
    graph: Graph
    options: Options

    def linear(self, x: Tensor, weights: Floats) -> Tensor:
        """x @ weights.T"""
        format = self._format(x, weights, math.prod(x.varying[:-1]))
        rows, peaks = self._rows(x, format)
        return self._product(rows, weights, format, peaks)

    def convolve(self, x: Tensor, weights: Floats, geometry: Convolution) -> Tensor:
        """x is (N, *positions, channels), and weights (outputs, *taps, channels)."""
        strides, dilations, pads = geometry
        taps, n = weights.shape[1:-1], x.ndim - 2
        if math.prod(taps) == 1 and not any(map(any, pads)):
            sampled = x[(slice(None), *(slice(None, None, s) for s in strides), slice(None))]
            return self.linear(sampled, weights.reshape(len(weights), -1))
        format = self._format(x, weights, math.prod(x.extents[:-1]) // math.prod(strides))
        x, peaks = self._scaled(x, format, range(1, x.ndim))
        if any(map(any, pads)) or not _is_dense(x):
            x = x.padded([(0, 0), *pads, (0, 0)], format.zero, range(x.ndim), format.dtype)
        for axis, window in enumerate(zip(taps, strides, dilations, strict=True), 1):
            x = x.windows(axis, *window)
        rows = x.transpose([*range(n + 1), *range(n + 2, 2 * n + 2), n + 1])
        return self._product(rows, weights, format, peaks)

    def lstm(
        self, x: Tensor, weights: Sequence[Floats], states: Sequence[Tensor], first_reversed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs and the last states, from ONNX's W, R and summed B, in ONNX's layout."""
        (n_steps, n_sequences, _), (n_directions, _, n_units) = x.extents, weights[1].shape
        if x.batch_axis not in (1, None):
            raise Unsupported("it runs along the rows of the batch")
        # A sigmoid is (1 + tanh(z / 2)) / 2, so all the gates take a tanh.
        halves = np.array([0.5, 0.5, 0.5, 1], np.float32)[:, None, None]
        gates = [each.reshape(n_directions, 4, n_units, -1) * halves for each in weights]
        shape = n_steps, n_directions, n_sequences, n_units
        out = View.of_new(shape, [2, 0, 1, 3], bounds=(-1, 1))
        hidden, cell = (each.copy(range(3)) for each in states)
        low, high = bounds(hidden.value)
        hidden.view.buffer.bounds = min(low, -1), max(high, 1)
        stage = self._recurrence(x, gates, hidden, cell, out)
        hidden.view.buffer.bounds, cell.view.buffer.bounds = (-1, 1), (-math.inf, math.inf)
        self.graph.stages.append(replace(stage, first_reversed=first_reversed))
        return Tensor(self.graph, shape, x.batch_axis and 2, out), hidden, cell

    def _recurrence(
        self, x: Tensor, gates: Sequence[Floats], hidden: Tensor, cell: Tensor, out: View
    ) -> Recurrence:
        """`gates` are W, R and B, each as (directions, 4, units, features)."""
        (n_steps, n_sequences, n_inputs), (n_directions, _, n_units, _) = x.extents, gates[1].shape
        columns = gates[0].reshape(-1, gates[0].shape[-1])
        rows, peaks = self._rows(x, format := self._format(x, columns, n_steps * n_sequences))
        state = self._narrowest((-1, 1)) if bounds(hidden.value) == (-1, 1) else Format()

        spare = -n_units % lanes(self.options.cpu, 4)  # Each gate fills whole vectors.
        w, r, bias = (np.pad(each, [(0, 0), (0, 0), (0, spare), (0, 0)]) for each in gates)
        block = self.options.block(4 * (n_units + spare), divides=True)
        from_input = self._matrix(w.reshape(-1, n_inputs), (1,), format, block, may_fold=False)
        from_state = self._matrix(r.reshape(-1, n_units), (1,), state, block, may_fold=False)
        terms = [each.reshape(n_directions, -1) for each in (from_input.scales, from_state.scales)]
        table = np.stack([*terms, bias.reshape(n_directions, -1)], axis=1, dtype=np.float32)
        if peaks is None:
            peaks = self.graph.tensor(np.ones((1, 1, 1))).copy(range(3))
        return Recurrence(
            (n_steps, n_directions, n_sequences, n_units),
            x=with_axis(rows.view, 1),
            hidden=with_axis(hidden.view, 0),
            cell=with_axis(cell.view, 0),
            out=out,
            from_state=from_state,
            from_input=InputProduct(from_input, with_axis(peaks.view, 1), table, state),
        )

    def _format(self, x: Tensor, weights: Floats, n_rows: int) -> Format:
        if x.extents[-1] != weights.shape[-1] or x.batch_axis == x.ndim - 1:
            raise Unsupported(f"its weights take {weights.shape[-1]} features")
        work, depth = n_rows * weights.size, weights[0].size
        pays = depth >= MIN_DEPTH and work >= _MIN_USES * math.prod(x.varying)
        format = self._narrowest(bounds(x.value)) if pays and work >= _MIN_WORK else Format()
        if format.dtype == "int16":  # The activations and the weights share a sum's 31 bits.
            return format._replace(levels=min(format.levels, 3 * math.isqrt(2**31 // depth)))
        return format

    def _narrowest(self, known: tuple[float, float]) -> Format:
        """Rectified and squashed values take 8 bits. Others, such as a waveform, need 16."""
        (low, high), products = known, self.options.integer_products
        if products and (low >= 0 or -1 <= low <= high <= 1):
            levels, zero = (255, 0) if low >= 0 else (127, 128)
            is_signed = products == "dotprod"
            return Format("int8" if is_signed else "uint8", levels, zero - 128 * is_signed)
        # Arm multiplies 16-bit integers no faster than floats.
        return Format("int16", _LEVELS_16) if products in ("vnni", "pairs") else Format()

    def _scaled(
        self, x: Tensor, format: Format, axes: Sequence[int]
    ) -> tuple[Tensor, Tensor | None]:
        """What is to be rounded to the format, and its peaks over these axes."""
        if format.dtype == "float32":
            return x, None
        if any(view.buffer.holds_sums for view in views(x.value)):
            x = x.stored()
        peaks = (x if bounds(x.value)[0] >= 0 else abs(x)).reduce("max", axes).stored()
        scaled = x * (format.levels / (peaks + 1e-30))
        return scaled + format.zero if format.zero else scaled, peaks

    def _rows(self, x: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
        """Stored with their features adjacent, and with a peak for each."""
        x, peaks = self._scaled(x, format, [x.ndim - 1])
        if not _is_dense(x):
            order = [*(k for k in x.order() if k != x.ndim - 1), x.ndim - 1]
            varies = x.varying[-1] == x.extents[-1]
            x = x.computed(order, dtype=format.dtype) if varies else x.copy(order, format.dtype)
        return x, peaks

    def _product(
        self, rows: Tensor, weights: Floats, format: Format, peaks: Tensor | None
    ) -> Tensor:
        """The last axes of `rows` are those of a column's weights."""
        n_kept = rows.ndim - (weights.ndim - 1)
        buffer, offset, strides = rows.view
        matrix = self._weights(rows.view, weights, n_kept, format)
        columns = View(Buffer(0), 0, (0,) * n_kept + (int(len(weights) > 1),))
        value = Op("product", (View(buffer, offset, (*strides[:n_kept], 0)), columns), matrix)
        result = replace(rows, extents=(*rows.extents[:n_kept], len(weights)), value=value)
        order = sorted(range(n_kept), key=lambda k: -abs(strides[k]))
        sums = result.computed([*order, n_kept], holds_sums=True)
        return sums if peaks is None else sums * matrix.scales * peaks

    def _weights(self, rows: View, weights: Floats, n_kept: int, format: Format) -> Matrix:
        block = self.options.block(len(weights))
        return self._matrix(weights, rows.strides[n_kept:], format, block, may_fold=True)

    def _matrix(
        self, weights: Floats, strides: Shape, format: Format, block: RegisterBlock, may_fold: bool
    ) -> Matrix:
        """`strides` are those of a row, along each axis of a column's weights."""
        if not np.isfinite(weights).all():
            raise Unsupported("its weights are not finite")
        axes, run = list(zip(weights.shape[1:], strides, strict=True)), 1
        while axes and (axes[-1][0] == 1 or axes[-1][1] == run):
            run *= axes.pop()[0]
        itemsize = np.dtype(format.dtype).itemsize
        starts = itertools.product(*([k * stride for k in range(n)] for n, stride in axes))
        runs = np.array([sum(each) * itemsize for each in starts], np.int64)

        table = np.ascontiguousarray(weights, np.float32).reshape(len(weights), -1, run)
        levels, mirror = format.levels, None
        if may_fold and itemsize > 1 and (is_even := self._symmetry(table, block)):
            mirror = Mirror(run * itemsize - _WORD_BYTES, is_even)
            halves = np.where(np.arange(parts_of(run, 2)) == (run - 1) / 2, 0.5, 1)
            table = table[:, :, : len(halves)] * halves.astype(np.float32)
            format = format._replace(levels=2 * levels)  # A sum of two samples may be so large.
            block = block._replace(height=block.height - 1)  # They need registers too.
        key = xxhash.xxh3_128_digest(table.data), table.shape, format, block
        if key not in self.graph.memo:
            self.graph.memo[key] = self._packed(table, format, block)
        packed, steps = self.graph.memo[key]
        n_steps = parts_of(table.shape[2] * itemsize, _WORD_BYTES)
        scales = steps / np.float32(levels)
        return Matrix(packed, scales, format.dtype, block, mirror, runs, n_steps, table.size)

    def _symmetry(self, table: Floats, block: RegisterBlock) -> tuple[bool, ...]:
        """Whether each column of a panel is even, if every filter is even or odd in time.

        SincNet's band-pass filters are like that. Adding or subtracting the two samples that share
        a weight halves the multiplications. It is empty if the panels differ in this.
        """
        sizes = _SYMMETRIC * abs(table).max(axis=(1, 2), keepdims=True)
        is_even, is_odd = (
            (abs(table - sign * table[:, :, ::-1]) <= sizes).all(axis=(1, 2)) for sign in (1, -1)
        )
        panel = np.resize(is_even, block.vectors * lanes(self.options.cpu, 4))
        is_alike = (np.resize(panel, len(table)) == is_even).all() and (is_even | is_odd).all()
        return tuple(panel.tolist()) if is_alike and table.shape[2] >= MIN_DEPTH else ()

    def _packed(self, table: Floats, format: Format, block: RegisterBlock) -> tuple[Words, Floats]:
        """Also returns each column's quantization step. `table` is (columns, runs, elements)."""
        n_columns, _, run = table.shape
        values: NDArray[Any] = table
        steps, firsts = np.ones(n_columns, np.float32), np.zeros(n_columns, np.int32)
        if format.dtype != "float32":
            values, steps = self._quantized(table, format)
            firsts = -format.zero * values.sum(axis=(1, 2), dtype=np.int32)

        panel = block.vectors * lanes(self.options.cpu, 4)
        spare = -run % (_WORD_BYTES // values.itemsize)
        words = np.pad(values, [(0, 0), (0, 0), (0, spare)]).view(np.int32).reshape(n_columns, -1)
        words = np.pad(np.column_stack([firsts, words]), [(0, -n_columns % panel), (0, 0)])
        packed = np.ascontiguousarray(words.reshape(-1, panel, words.shape[1]).swapaxes(1, 2))
        return packed, steps

    def _quantized(self, table: Floats, format: Format) -> tuple[NDArray[Any], Floats]:
        """Integer weights with which no sum can overflow, and each column's quantization step."""
        is_wide, sizes = format.dtype == "int16", abs(table)
        # Without VNNI, x86 adds each pair of 8-bit products in 16 bits.
        most = 32767 if is_wide else 63 if self.options.integer_products == "pairs" else 127
        room = 2**31 // (format.levels + abs(format.zero) + 1) - table[0].size
        if room < table[0].size:
            raise Unsupported("its sums are too long for integers")
        steps = np.maximum(sizes.max(axis=(1, 2)) / most, sizes.sum(axis=(1, 2)) / room).clip(1e-30)
        exact = (table / steps[:, None, None]).reshape(len(table), -1)
        rounded = _with_sums_kept(exact) if format.levels == 255 else np.rint(exact)
        whole = rounded.clip(-most, most).astype("int16" if is_wide else "int8")
        return whole.reshape(table.shape), steps


def _with_sums_kept(exact: Floats) -> Floats:
    """Round to the nearest, but flip the values nearest to a half until each row keeps its sum.

    Rectified activations have a large mean, which would multiply any error in that sum. This halved
    the speaker network's squared error. The idea is SQuant's (Guo et al., 2022).
    """
    rounded = np.rint(exact)
    excess = np.rint((rounded - exact).sum(axis=1, keepdims=True))
    closest = np.argsort((exact - rounded) * np.sign(excess), axis=1)
    changes, is_flipped = np.zeros_like(rounded), np.arange(exact.shape[1]) < abs(excess)
    np.put_along_axis(changes, closest, np.sign(excess) * is_flipped, 1)
    return rounded - changes


def _is_dense(x: Tensor) -> bool:
    """Whether a product can read it where it is."""
    return isinstance(x.value, View) and x.value.strides[-1] == (x.extents[-1] > 1)


def with_axis(view: View, axis: int) -> View:
    return view._replace(strides=(*view.strides[:axis], 0, *view.strides[axis:]))
