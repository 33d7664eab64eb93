"""From an ONNX model to a program: tracing it, fusing its stages, and counting their costs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import xxhash

from pycasp.backends.base import Target
from pycasp.backends.device import GPU
from pycasp.jit.render import digest
from pycasp.specializers.network import gpu, operators
from pycasp.specializers.network.emitting import Call, CPUCall, GPUCall, MemoryPlan, Stage
from pycasp.specializers.network.gpu_layers import GPULayers
from pycasp.specializers.network.layers import Layers, Matrix, Recurrence
from pycasp.specializers.network.spec import (
    Kernel,
    NetworkSpec,
    Options,
    Program,
    Shape,
    Unsupported,
)
from pycasp.specializers.network.tensors import (
    ROWS,
    Buffer,
    Graph,
    Loops,
    Op,
    Tensor,
    View,
    terms,
    with_views,
)

_MAX_POOLED = 9  # Elements of a pooling window, each of which takes a block of sums.
_ELEMENT_WORK = 16  # An element of a plain loop takes about as long as so many multiply-adds.
_MIN_WEIGHT_USES, _BATCH_FOR_REUSE = 8, 48


def load_model(content: bytes, folder: Path) -> onnx.ModelProto:
    """The model, with any external weights loaded and its functions inlined."""
    model = onnx.load_from_string(content)
    try:
        onnx.load_external_data_for_model(model, str(folder))
    except (onnx.checker.ValidationError, ValueError) as error:
        reason = f"its weights could not be read: {error}".rstrip(".")
        raise Unsupported(reason, is_final=True) from None
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def compile_model(model: onnx.ModelProto, options: Options) -> tuple[Program, bytes]:
    """The program, and its packed weights. Raises Unsupported."""
    shapes, row_wise = dict(options.inputs), options.row_wise
    graph, batch_axis = Graph(), 0 if row_wise else None
    inputs, given = _side_by_side(shapes.values())
    tensors = {
        name: Tensor(graph, shape, batch_axis, view)
        for (name, shape), view in zip(shapes.items(), given, strict=True)
    }
    layers, describe, batch = options.target.dispatch(_for_cpu, _for_gpu)
    results = list(map(graph.tensor, operators.trace(model, tensors, layers(graph, options))))
    if row_wise and any(each.shape[:1] != (ROWS,) for each in results):
        raise Unsupported("an output does not have a row for each row of the batch")
    outputs, places = _side_by_side(each.extents for each in results)
    graph.stages += [Loops(r.extents, out, r.value) for r, out in zip(results, places, strict=True)]

    stages = _drop_dead_stages(graph.stages, outputs)
    stages = _fuse_epilogues(stages, outputs)
    stages = _elide_copies(stages, {inputs, outputs})
    memory, calls, grids = MemoryPlan(stages, inputs, outputs), list[int](), []
    kernels: dict[tuple[Kernel, int], int] = {}
    for stage in stages:
        call = describe(memory, options)
        kernel = call.loops(stage) if isinstance(stage, Loops) else call.recurrence(stage)
        number = kernels.setdefault((kernel, len(call.values)), len(kernels))
        grids.append((number, len(calls) + 1, *call.grid))
        calls += [number, *call.values]
    weights = memory.weights.joined()
    program = Program(
        NetworkSpec(tuple(kernels), digest(tuple(kernels))),
        np.array(calls, np.int64),
        np.array(grids, np.int64),
        memory.constants.joined(),
        f"weights-{xxhash.xxh3_128_hexdigest(weights)[:24]}",
        row_wise,
        tuple(each.extents for each in results),
        memory.offsets[inputs],
        memory.offsets[outputs],
        memory.sample_bytes,
        sum(map(_work, stages)),
        len(stages),
        options.width,
        batch(stages),
        _description(stages, len(kernels), memory.sample_bytes, len(weights)),
    )
    return program, weights


_Parts = tuple[type[Layers], type[Call], Callable[[Sequence[Stage]], int]]
"""What makes a target's layers, what describes its stages, and its rule for the batch."""


def _for_cpu(target: Target) -> _Parts:
    return Layers, CPUCall, _batch


def _for_gpu(target: GPU) -> _Parts:
    return GPULayers, GPUCall, lambda stages: gpu.batch(target)


def _side_by_side(shapes: Iterable[Shape]) -> tuple[Buffer, list[View]]:
    buffer, views = Buffer(0), []
    for shape in shapes:
        views.append(View(buffer, buffer.size, View.of_new(shape, range(len(shape))).strides))
        buffer.size += math.prod(shape)
    return buffer, views


# ---- Fusion ----


def _drop_dead_stages(stages: Sequence[Stage], outputs: Buffer) -> list[Stage]:
    wanted, kept = {outputs}, []
    for stage in reversed(stages):
        if any(view.buffer in wanted for view in stage.writes()):
            wanted.update(view.buffer for view in stage.reads())
            kept.append(stage)
    return kept[::-1]


def _fuse_epilogues(stages: list[Stage], outputs: Buffer) -> list[Stage]:
    """A product whose result only one stage reads is worked out inside that stage."""
    n_reads = Counter(view.buffer for stage in stages for view in stage.reads())
    n_reads[outputs] += 2  # The outputs must be stored.
    products: dict[Buffer, Loops] = {}
    absorbed: set[Stage] = set()
    for stage in stages:
        if not isinstance(stage, Loops):
            continue
        for view in reversed(stage.reads()) if stage.product is None else ():
            product = products.get(view.buffer)
            if product and n_reads[view.buffer] == 1 and _absorb(stage, view, product):
                absorbed.add(product)
                break
        if stage.product and not stage.reduction and _is_whole(stage.out, stage.shape):
            products[stage.out.buffer] = stage
    return [stage for stage in stages if stage not in absorbed]


def _absorb(stage: Loops, view: View, producer: Loops) -> bool:
    """Put the producer's expression in the place of `view`, if the kernel can take that form."""
    window = math.prod(n for n, s in zip(stage.shape, stage.out.strides, strict=True) if not s)
    if window > _MAX_POOLED or math.prod(stage.shape) > view.buffer.size:
        return False
    if not (moved := _reindexing(view, stage.shape, producer.out, producer.shape)):
        return False
    # The product's columns must all be taken, in order, by one loop that is not reduced.
    _, columns = producer.factors
    before = [(n, s) for n, s in zip(producer.shape, columns.strides, strict=True) if s]
    after = zip(stage.shape, moved(columns).strides, stage.out.strides, strict=True)
    if [(n, s * bool(out)) for n, s, out in after if s] != before:
        return False
    inlined = with_views(producer.value, moved)
    stage.value = with_views(stage.value, lambda each: inlined if each == view else each)
    return True


def _elide_copies(stages: list[Stage], fixed: set[Buffer]) -> list[Stage]:
    """A buffer that is copied whole into another, as by a concatenation, is moved there instead."""
    users = defaultdict[Buffer, list[Loops]](list)
    for stage in stages:
        touched = {view.buffer for view in (*stage.reads(), *stage.writes())}
        if not isinstance(stage, Loops):
            fixed |= touched
            continue
        if stage.product:  # Its packed weights follow the layout of its rows.
            fixed.add(stage.factors[0].buffer)
        for buffer in touched:
            users[buffer].append(stage)

    dropped: set[Stage] = set()
    for copy in reversed(stages):
        if not isinstance(copy, Loops) or not isinstance(source := copy.value, View):
            continue
        buffer, target = source.buffer, copy.out.buffer
        if copy.reduction or buffer in fixed or buffer.values is not None:
            continue
        keeps_lanes = all(
            o == 1 for s, o in zip(source.strides, copy.out.strides, strict=True) if s == 1
        )
        if buffer.dtype == target.dtype and keeps_lanes and _is_whole(source, copy.shape):
            others = [each for each in users[buffer] if each is not copy]
            if _move(others, source, copy):
                dropped.add(copy)
                users[target] += others
    return [stage for stage in stages if stage not in dropped]


def _move(stages: list[Loops], source: View, copy: Loops) -> bool:
    """Have the stages use the copy's destination for its source, if all their views allow it."""
    changes: dict[tuple[Shape, View], View] = {}
    for stage in stages:
        for view in (each for each in (stage.out, *stage.reads()) if each.buffer is source.buffer):
            if not (moved := _reindexing(view, stage.shape, source, copy.shape)):
                return False
            changes[stage.shape, view] = moved(copy.out)
    for stage in stages:
        own = {view: new for (shape, view), new in changes.items() if shape == stage.shape}
        stage.out = own.get(stage.out, stage.out)
        stage.value = with_views(stage.value, lambda view, own=own: own.get(view, view))  # type: ignore[misc]
    return True


def _is_whole(view: View, shape: Shape) -> bool:
    """Whether the view has each element of its buffer exactly once."""
    size = 1
    for stride, n in sorted((s, n) for s, n in zip(view.strides, shape, strict=True) if n > 1):
        if stride != size:
            return False
        size *= n
    return size == view.buffer.size


def _reindexing(
    view: View, shape: Shape, whole: View, whole_shape: Shape
) -> Callable[[View], View] | None:
    """`view` and `whole` look at one buffer from two nests of loops, and `whole` sees all of it.

    This gives a function from any view in the second nest to the same elements in the first. There
    is none if a step in the first nest can carry from one loop of the second into another.
    """

    def index(offset: int) -> list[int]:
        sign, pairs = -1 if offset < 0 else 1, zip(whole.strides, whole_shape, strict=True)
        return [sign * (abs(offset) // stride % n) if stride else 0 for stride, n in pairs]

    first, steps = index(view.offset), list(map(index, view.strides))
    for k, length in enumerate(whole_shape):
        moves = [(n - 1) * step[k] for n, step in zip(shape, steps, strict=True)]
        lowest, highest = (first[k] + sum(side(m, 0) for m in moves) for side in (min, max))
        if lowest < 0 or highest >= length:
            return None
    return lambda v: View(v.buffer, v.at(first), tuple(v.at(step) - v.offset for step in steps))


# ---- Costs, and what `explain` prints ----


def _matrices(stage: Stage) -> list[tuple[Matrix, int]]:
    """Each matrix, with the number of rows that it multiplies in a sample."""
    if isinstance(stage, Recurrence):
        n_rows = stage.shape[0] * stage.shape[2]
        fused = [stage.from_input.matrix] if stage.from_input else []
        return [(matrix, n_rows) for matrix in (*fused, stage.from_state)]
    if not (product := stage.product):
        return []
    pairs = zip(stage.shape, stage.factors[1].strides, strict=True)
    return [(product.matrix, math.prod(n for n, is_column in pairs if not is_column))]


def _work(stage: Stage) -> int:
    products = sum(matrix.n_weights * n_rows for matrix, n_rows in _matrices(stage))
    return products + _ELEMENT_WORK * math.prod(stage.shape)


def _batch(stages: Sequence[Stage]) -> int:
    """One sample stays in the cache best. More go together if they can share weights' loads."""
    products = [each for stage in stages for each in _matrices(stage)]
    n_weights = sum(matrix.n_weights for matrix, _ in products)
    if sum(matrix.n_weights * n_rows for matrix, n_rows in products) < _MIN_WEIGHT_USES * n_weights:
        return _BATCH_FOR_REUSE
    heights = (s.from_state.block.height for s in stages if isinstance(s, Recurrence))
    return max(heights, default=1)


def _description(stages: Sequence[Stage], n_kernels: int, n_bytes: int, weight_bytes: int) -> str:
    def named(stage: Stage) -> str:
        if isinstance(stage, Recurrence):
            inputs = f"{stage.from_input.matrix.dtype} inputs and " if stage.from_input else ""
            return f"LSTM of {stage.shape[-1]} units, with {inputs}{stage.from_state.dtype} states"
        steps = [
            f"{'folded ' * bool(each.matrix.mirror)}{each.matrix.dtype} product"
            if each.matrix
            else each.name
            for each in dict.fromkeys(reversed(list(terms(stage.value))))
            if isinstance(each, Op)
        ]
        steps += [f"{stage.reduction} reduction"] * bool(stage.reduction)
        steps += [f"round to {stage.out.buffer.dtype}"] * (stage.out.buffer.dtype != "float32")
        return ", ".join(steps) if stage.reads() and steps else "copy" if stage.reads() else "fill"

    lines = [f"{count:5} x {name}" for name, count in Counter(map(named, stages)).items()]
    sizes = f"{n_bytes / 1e6:.1f} MB of activations and {weight_bytes / 1e6:.1f} MB of weights"
    return "\n".join([f"{len(stages)} stages in {n_kernels} kernels, with {sizes}:", *lines])
