"""Making the stages fewer: epilogues join their products, and copies give way to offsets."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from pycasp.specializers.network.layers import Recurrence
from pycasp.specializers.network.spec import Shape
from pycasp.specializers.network.tensors import Buffer, Loops, View, with_views

Stage = Loops | Recurrence

_MAX_POOLED = 9  # Elements of a pooling window, each of which takes a block of sums.


def optimised(stages: Sequence[Stage], inputs: Buffer, outputs: Buffer) -> list[Stage]:
    return _without_copies(_with_epilogues(_needed(stages, outputs), outputs), {inputs, outputs})


def _needed(stages: Sequence[Stage], outputs: Buffer) -> list[Stage]:
    wanted, kept = {outputs}, []
    for stage in reversed(stages):
        if any(view.buffer in wanted for view in stage.writes()):
            wanted.update(view.buffer for view in stage.reads())
            kept.append(stage)
    return kept[::-1]


def _with_epilogues(stages: list[Stage], outputs: Buffer) -> list[Stage]:
    """A product whose result only one stage reads is worked out inside that stage."""
    n_reads = defaultdict[Buffer, int](int, {outputs: 2})
    for stage in stages:
        for view in stage.reads():
            n_reads[view.buffer] += 1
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
    assert producer.product is not None
    _, columns = producer.product.operands
    assert isinstance(columns, View)
    before = [(n, s) for n, s in zip(producer.shape, columns.strides, strict=True) if s]
    after = zip(stage.shape, moved(columns).strides, stage.out.strides, strict=True)
    if [(n, s * bool(out)) for n, s, out in after if s] != before:
        return False
    inlined = with_views(producer.value, moved)
    stage.value = with_views(stage.value, lambda each: inlined if each == view else each)
    return True


def _without_copies(stages: list[Stage], fixed: set[Buffer]) -> list[Stage]:
    """A buffer that is copied whole into another, as by a concatenation, is moved there instead."""
    users = defaultdict[Buffer, list[Loops]](list)
    for stage in stages:
        touched = {view.buffer for view in (*stage.reads(), *stage.writes())}
        if not isinstance(stage, Loops):
            fixed |= touched
            continue
        if stage.product:  # Its packed weights follow the layout of its rows.
            fixed.add(stage.product.operands[0].buffer)  # type: ignore[union-attr]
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
    """Whether it has each element of its buffer once."""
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
