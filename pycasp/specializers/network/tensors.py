"""Tensors that compute nothing, but record the stages of loops that would compute them.

A tensor is an expression over strided views of buffers. Elementwise operators grow the expression,
and transposes, slices, broadcasts and most reshapes only change its views. A stage is recorded when
a value has to lie in memory. Tensors follow NumPy's interface, so the same code folds constants.

A network is traced for one row of its batch. The batch's length is given as `ROWS`, a prime that no
real length is a multiple of. Anything that would mix the rows raises `Unsupported`, so a trace that
succeeds proves that they are independent.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from pycasp.specializers.network.spec import Shape, Unsupported

ROWS = 1_000_000_007

Bounds = tuple[float, float]
_UNBOUNDED = -math.inf, math.inf
_MAX_TERMS = 48  # A longer expression is stored, which keeps its kernel small.


@dataclass(eq=False)
class Buffer:
    size: int
    dtype: str = "float32"
    bounds: Bounds = _UNBOUNDED
    values: NDArray[Any] | None = None
    """None unless it is a constant."""
    holds_sums: bool = False
    """Whether a product writes it. The one stage that reads it can then become its epilogue."""


class View(NamedTuple):
    """It has a stride, in elements, for each axis. Along an axis of length 1 the stride is 0."""

    buffer: Buffer
    offset: int
    strides: Shape

    @classmethod
    def of_new(cls, shape: Sequence[int], order: Sequence[int], **facts: Any) -> "View":
        """All of a new buffer, in which the axes lie in this order, the outermost first."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis], size = size * (shape[axis] > 1), size * shape[axis]
        return cls(Buffer(size, **facts), 0, tuple(strides))

    def at(self, index: Sequence[int]) -> int:
        return self.offset + sum(i * s for i, s in zip(index, self.strides, strict=True))


class Op(NamedTuple):
    name: str
    operands: tuple["Expression", ...]
    matrix: Any = None
    """The packed weights of a `product`, whose operands are views of its rows and its columns."""


Expression = View | Op | float


def terms(value: Expression) -> Iterator[Expression]:
    yield value
    if isinstance(value, Op):
        for operand in value.operands:
            yield from terms(operand)


def views(value: Expression) -> list[View]:
    return list(dict.fromkeys(each for each in terms(value) if isinstance(each, View)))


def with_views(value: Expression, change: Callable[[View], Expression]) -> Expression:
    if isinstance(value, Op):
        return value._replace(operands=tuple(with_views(each, change) for each in value.operands))
    return change(value) if isinstance(value, View) else value


def bounds(value: Expression) -> Bounds:
    """What rectifiers, clipping and squashing functions guarantee of a value.

    It decides where 8 bits will do. So it says nothing of a square or an absolute value, such as a
    power spectrum, whose range is far too wide for them.
    """
    if isinstance(value, View):
        return value.buffer.bounds
    if not isinstance(value, Op):
        return value, value
    lows, highs = zip(*map(bounds, value.operands), strict=True)
    if combine := {"maximum": max, "minimum": min, "add": sum}.get(value.name):
        return combine(lows), combine(highs)  # type: ignore[operator]
    if value.name == "multiply" and min(lows) >= 0 and min(highs) <= 1:
        return 0, max(highs)
    return {"tanh": (-1, 1), "sigmoid": (0, 1)}.get(value.name, _UNBOUNDED)


@dataclass(eq=False)
class Loops:
    """A stage that writes `value` to `out`, at each index of `shape`.

    With a `reduction` (sum, mean, max or min), it combines the values along the axes on which `out`
    does not move.
    """

    shape: Shape
    out: View
    value: Expression
    reduction: str | None = None

    @property
    def product(self) -> Op | None:
        return next((t for t in terms(self.value) if isinstance(t, Op) and t.matrix), None)

    @property
    def factors(self) -> list[View]:
        """The views of its product's rows and columns."""
        return views(self.product) if self.product else []

    def reads(self) -> list[View]:
        return views(self.value)

    def writes(self) -> list[View]:
        return [self.out]


@dataclass
class Graph:
    stages: list[Any] = field(default_factory=list)
    """In an order in which they can run."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """Stage results and packed weights by what they are made from, so that each is made once."""

    def tensor(self, value: Any) -> "Tensor":
        """From a tensor, or from a constant of any numeric type."""
        if isinstance(value, Tensor):
            return value
        given = np.asarray(value)
        distinct = given[tuple(slice(None if stride else 1) for stride in given.strides)]
        values = np.array(distinct, np.float32, order="C")
        if np.isnan(values).any() or not values.size:
            raise Unsupported("a constant is empty or NaN")
        if values.size == 1:
            return Tensor(self, given.shape, None, values.item())
        facts = {"values": values.ravel(), "bounds": (values.min().item(), values.max().item())}
        view = View.of_new(values.shape, range(values.ndim), **facts)
        return Tensor(self, given.shape, None, view)

    def apply(self, name: str, *operands: Any) -> "Tensor":
        """An elementwise operator of `network/elements.h.mako`, with broadcasting."""
        given = list(map(self.tensor, operands))
        shape = np.broadcast_shapes(*(each.shape for each in given))
        wide = [each.broadcast_to(shape) for each in given]
        size = math.prod(map(max, zip(*(each.varying for each in wide), strict=True)))
        # What would be worked out again for each of its repeats is stored first.
        wide = [each.stored() if math.prod(each.varying) < size else each for each in wide]
        result = replace(wide[0], value=Op(name, tuple(each.value for each in wide)))
        return result.stored() if sum(1 for _ in terms(result.value)) > _MAX_TERMS else result

    def assembled(
        self,
        shape: Shape,
        parts: Sequence[tuple[Shape, "Tensor"]],
        order: Sequence[int],
        dtype: str = "float32",
    ) -> "Tensor":
        """A new buffer, which the parts fill. Each comes with the index of its first element."""
        extents, batch_axis = _without_batch(shape)
        lows, highs = zip(*(bounds(part.value) for _, part in parts), strict=True)
        whole = View.of_new(extents, order, dtype=dtype, bounds=(min(lows), max(highs)))
        for origin, part in parts:
            strides = tuple(s * (n > 1) for s, n in zip(whole.strides, part.extents, strict=True))
            out = View(whole.buffer, whole.at(origin), strides)
            self.stages.append(Loops(part.extents, out, part.value))
        return Tensor(self, extents, batch_axis, whole)


@dataclass(frozen=True, eq=False)
class Tensor(NDArrayOperatorsMixin):
    graph: Graph
    extents: Shape
    """Its shape for one row."""
    batch_axis: int | None
    value: Expression

    @property
    def shape(self) -> Shape:
        return tuple(n * ROWS if k == self.batch_axis else n for k, n in enumerate(self.extents))

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @functools.cached_property
    def varying(self) -> Shape:
        """Its extents, with 1 for each axis that only repeats a value."""
        read = views(self.value)
        return tuple(
            n if any(v.strides[k] for v in read) else 1 for k, n in enumerate(self.extents)
        )

    @property
    def view(self) -> View:
        """Only a tensor that has been stored has one."""
        assert isinstance(self.value, View)
        return self.value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> "Tensor":
        return self.graph.apply(ufunc.__name__, *operands)

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        raise Unsupported("it needs a constant where it is given a computed value")

    # ---- Views ----

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        return self._viewed(
            [self.shape[k] for k in axes], lambda v: (v.offset, [v.strides[k] for k in axes])
        )

    def broadcast_to(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        zeros = [0] * (len(shape) - self.ndim)
        return self._viewed(shape, lambda v: (v.offset, [*zeros, *v.strides]))

    def __getitem__(self, slices: tuple[slice, ...]) -> "Tensor":
        ranges = [range(n)[each] for n, each in zip(self.shape, slices, strict=True)]
        if (k := self.batch_axis) is not None and ranges[k] != range(self.shape[k]):
            raise Unsupported("it takes some rows of the batch")
        return self._viewed(
            list(map(len, ranges)),
            lambda v: (
                v.at([r.start for r in ranges]),
                [r.step * s for r, s in zip(ranges, v.strides, strict=True)],
            ),
        )

    def windows(self, axis: int, size: int, step: int, dilation: int) -> "Tensor":
        """Sliding windows along an axis. A new last axis runs through each window."""
        self._refuse_batch([axis])
        shape = [*self.shape, size]
        shape[axis] = (shape[axis] - (size - 1) * dilation - 1) // step + 1

        def strided(v: View) -> tuple[int, list[int]]:
            strides = [s * step if k == axis else s for k, s in enumerate(v.strides)]
            return v.offset, [*strides, v.strides[axis] * dilation]

        return self._viewed(shape, strided)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        known = math.prod(n for n in shape if n != -1)
        shape = tuple(math.prod(self.shape) // known if n == -1 else n for n in shape)
        extents, batch_axis = _without_batch(shape)
        if math.prod(shape) != math.prod(self.shape):
            raise Unsupported(f"{self.extents} cannot become {extents}")
        if math.prod(extents[:batch_axis]) != math.prod(self.extents[: self.batch_axis]):
            raise Unsupported("it interleaves the rows of the batch")
        groups = _equal_runs(self.extents, extents)

        def strided(v: View) -> tuple[int, list[int]]:
            strides = [0] * len(extents)
            for old, new in groups:
                for k in new:
                    strides[k] = v.strides[old[-1]] * math.prod(extents[k + 1 : new[-1] + 1])
            return v.offset, strides

        def can_merge(v: View, axes: list[int]) -> bool:
            pairs = itertools.pairwise(axes)
            return all(v.strides[j] == v.strides[k] * self.extents[k] for j, k in pairs)

        if all(can_merge(v, old) for v in views(self.value) for old, _ in groups):
            return self._viewed(shape, strided)
        place = self.order().index
        runs = sorted((old for old, _ in groups), key=lambda old: max(map(place, old)))
        units = [k for k, n in enumerate(self.extents) if n == 1]
        return self.copy([*units, *(k for old in runs for k in old)])._viewed(shape, strided)

    def _viewed(
        self, shape: Sequence[int], strided: Callable[[View], tuple[int, Sequence[int]]]
    ) -> "Tensor":
        extents, batch_axis = _without_batch(shape)

        def changed(view: View) -> View:
            offset, strides = strided(view)
            pairs = zip(strides, extents, strict=True)
            return View(view.buffer, offset, tuple(s * (n > 1) for s, n in pairs))

        return Tensor(self.graph, extents, batch_axis, with_views(self.value, changed))

    # ---- Stages ----

    def order(self) -> list[int]:
        """Its axes as they lie in the largest of the buffers that it reads, the outermost first."""
        strides = main_view(self.value, self.extents).strides
        return sorted(range(self.ndim), key=lambda k: -abs(strides[k] or math.inf))

    def stored(self) -> "Tensor":
        """The same values, with no arithmetic left to do."""
        return self.computed(self.order()) if isinstance(self.value, Op) else self

    def copy(self, order: Sequence[int], dtype: str = "float32") -> "Tensor":
        return self.graph.assembled(self.shape, [((0,) * self.ndim, self)], order, dtype)

    def reduce(self, reduction: str, axes: Sequence[int]) -> "Tensor":
        """The axes are kept, with a length of 1."""
        self._refuse_batch(axes)
        if all(self.extents[k] == 1 for k in axes):
            return self
        return self.computed(self.order(), reduction=reduction, axes=tuple(axes))

    def computed(
        self, order: Sequence[int], *, reduction: str | None = None, axes: Shape = (), **facts: Any
    ) -> "Tensor":
        """The result of a stage. Along an axis that only repeats a value, it is worked out once."""
        loops = tuple(self.extents[k] if k in axes else n for k, n in enumerate(self.varying))
        key = loops, self.value, tuple(order), reduction, axes, *facts.values()
        if (out := self.graph.memo.get(key)) is None:
            kept = [1 if k in axes else n for k, n in enumerate(loops)]
            known = _UNBOUNDED if reduction == "sum" else bounds(self.value)
            out = self.graph.memo[key] = View.of_new(kept, order, bounds=known, **facts)
            self.graph.stages.append(Loops(loops, out, self.value, reduction))
        extents = tuple(1 if k in axes else n for k, n in enumerate(self.extents))
        return Tensor(self.graph, extents, self.batch_axis, out)

    def padded(
        self, pads: Sequence[tuple[int, int]], fill: float, order: Sequence[int], dtype: str
    ) -> "Tensor":
        """A copy with so many elements of `fill` before and after it, along each axis."""
        self._refuse_batch([k for k, both in enumerate(pads) if any(both)])
        origin, extents = [before for before, _ in pads], list(self.extents)
        parts = [(tuple(origin), self)]
        for k, (before, after) in enumerate(pads):
            for start, count in [(0, before), (before + extents[k], after)]:
                if count:
                    slab = (*extents[:k], count, *extents[k + 1 :])
                    corner = (*origin[:k], start, *origin[k + 1 :])
                    parts.append((corner, replace(self, extents=slab, value=float(fill))))
            origin[k], extents[k] = 0, before + extents[k] + after
        shape = replace(self, extents=tuple(extents)).shape
        return self.graph.assembled(shape, parts, order, dtype)

    def _refuse_batch(self, axes: Sequence[int]) -> None:
        if self.batch_axis in axes:
            raise Unsupported("it works across the rows of the batch")


def concatenate(graph: Graph, values: Sequence[Any], axis: int) -> Tensor:
    tensors = [graph.tensor(each) for each in values if each.shape[axis]]
    if len({(*each.shape[:axis], *each.shape[axis + 1 :]) for each in tensors}) > 1:
        raise Unsupported("the shapes of its inputs do not agree")
    parts, shape = [], [*tensors[0].shape[:axis], 0, *tensors[0].shape[axis + 1 :]]
    for each in tensors:
        each._refuse_batch([axis])
        parts.append((tuple(n * (k == axis) for k, n in enumerate(shape)), each))
        shape[axis] += each.shape[axis]
    largest = max(tensors, key=lambda each: each.shape[axis])
    return graph.assembled(tuple(shape), parts, largest.order())


def main_view(value: Expression, shape: Shape) -> View:
    """The view that covers the most elements."""

    def rank(view: View) -> tuple[int, bool]:
        moving = (n for n, stride in zip(shape, view.strides, strict=True) if stride)
        return math.prod(moving), view.buffer.values is None

    return max(views(value), key=rank, default=View(Buffer(0), 0, (0,) * len(shape)))


def _without_batch(shape: Sequence[int]) -> tuple[Shape, int | None]:
    if min(shape, default=1) < 1:
        raise Unsupported("its result is empty")
    axes = [k for k, n in enumerate(shape) if n % ROWS == 0]
    if len(axes) > 1:
        raise Unsupported("it pairs the rows of the batch")
    extents = tuple(int(n // ROWS if k in axes else n) for k, n in enumerate(shape))
    return extents, next(iter(axes), None)


def _equal_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes, without axes of 1."""
    shapes, runs = (old, new), []
    left = [[k for k, n in enumerate(shape) if n > 1] for shape in shapes]
    while left[0]:
        run, sizes = (list[int](), list[int]()), [1, 1]
        while sizes[0] != sizes[1] or not run[0]:
            side = sizes[1] < sizes[0]
            run[side].append(left[side].pop(0))
            sizes[side] *= shapes[side][run[side][-1]]
        runs.append(run)
    return runs
