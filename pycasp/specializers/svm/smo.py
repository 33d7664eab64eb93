"""Plain SMO, on any number of problems at once. `solver.h.mako` sets the problem out."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer, Choice, Hardware, Target
from pycasp.backends.device import GPU
from pycasp.specializers.arguments import Doubles, Indices, read_only, row_numbers
from pycasp.specializers.shapes import bucket_name
from pycasp.specializers.svm import gpu
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.machine import Layout, Points, Sums, Weights, can_collapse, collapse
from pycasp.specializers.svm.spec import SVMSpec
from pycasp.specializers.svm.table import Table

# JOINED from smo.py:
# Plain SMO, on any number of problems at once. `solver.h.mako` sets the problem out.

HEURISTICS = ("first", "second", "adaptive")

_SECONDS_FOR_A_LAUNCH = 0.1  # Python sees Ctrl-C between launches.
# A worker that could not cache one row in so many would do more harm than good.
_ROWS_FOR_EACH_CACHED = 6
_VECTORS_OF_A_WORKER, _MIN_CACHED_ROWS, _PADDING = 11, 8, 64


class State(NamedTuple):
    """The variables of one problem, or of several end to end."""

    beta: Doubles
    gradient: Doubles
    lower: Doubles
    upper: Doubles
    diagonal: Doubles

    def take(self, positions: Indices) -> "State":
        return State(*(array[positions] for array in self))


class WorkSpace:
    """The workers' memory, kept from one problem to the next, since fresh pages are slow."""

    def __init__(self) -> None:
        self._shape: tuple[int, int] = 0, 0
        self._buffer: Buffer | None = None

    def get(self, backend: Backend, workers: int, words: int) -> Buffer:
        if self._buffer is None or workers != self._shape[0] or words > self._shape[1]:
            self._shape, self._buffer = (workers, words), None
            self._buffer = backend.empty(self._shape, np.int64)
        return self._buffer


@dataclass(frozen=True)
class Task:
    """What every problem of a fit has in common."""

    backend: Backend
    layout: Layout
    kernel: Kernel
    table: Table
    points: Points
    heuristic: str
    tolerance: float
    epsilon: float
    margin: float
    """A variable is at a bound when within this of it, and within `epsilon` of its range."""
    cache_bytes: int
    space: WorkSpace = field(default_factory=WorkSpace)
    rough: "Task | None" = None
    """The same in float32, if that is a quicker way to come near the answer."""

    @property
    def max_variables(self) -> int:
        """The most variables whose kernel rows all fit. A quarter of the cache is for packing."""
        limit = math.isqrt(self.cache_bytes * 3 // 4 // self.layout.spec.itemsize)
        target = self.backend.target
        return min(limit, gpu.max_variables(target)) if isinstance(target, GPU) else limit

    def extremes(self, state: State) -> tuple[Doubles, Doubles]:
        """The gradients of those that may rise, and of those that may fall. Others never win."""
        margin = np.minimum(self.epsilon * (state.upper - state.lower), self.margin)
        return (
            np.where(state.upper - state.beta > margin, state.gradient, -np.inf),
            np.where(state.beta - state.lower > margin, state.gradient, np.inf),
        )

    def effect(self, members: Indices, changes: Doubles, rows: Indices) -> Doubles:
        """What these changes to the members' betas add to the decision values of some rows."""
        moved, no_offset = np.flatnonzero(changes), np.zeros(1)
        pivots, weights = members[moved], Weights.one_row(changes[moved])
        if isinstance(self.backend.target, Target) and can_collapse(self.layout, 1, len(pivots)):
            planes = collapse(self.table.take(pivots), weights, self.layout)
            sums = Sums.linear(self.backend, self.layout, planes, no_offset)
        else:
            where = self.backend, self.layout, self.kernel, self.points
            sums = Sums.over(*where, pivots, weights, no_offset)
        return sums.at(self.points, rows)[:, 0]


class Solver:
    """Solves problems that each join two of these groups of rows.

    Group g is members[groups[g] : groups[g + 1]]. With `shares`, the kernel values within a group
    are kept for the later problems that it is in.
    """

    def __init__(self, task: Task, members: Indices, groups: Indices, *, shares: bool) -> None:
        backend, spec = task.backend, task.layout.spec
        self._task, self._sizes, dtype = task, np.diff(groups), np.dtype(f"f{spec.itemsize}")
        self._groups = backend.upload(members), backend.upload(groups)

        packed = shared = 0
        if not isinstance(backend.target, GPU):
            packed = 0 if spec.csr else len(members) + len(groups) * spec.tile_rows(backend.target)
            shared = min(int(self._sizes @ self._sizes), task.cache_bytes // 3 // spec.itemsize)
            shared *= shares
        self._own_bytes = task.cache_bytes - shared * spec.itemsize
        self._room = (
            backend.empty((packed * (task.layout.n_features + 1) + _PADDING,), dtype),
            backend.empty((shared,), dtype),
            backend.zeros((1 + len(members) * shares,), np.int64),
        )

    def solve(
        self, pairs: Indices, start: State, tolerance: float, max_steps: Indices
    ) -> tuple[State, Indices]:
        """The variables at the end, and each problem's steps. `pairs` is (problems, 2) groups."""
        task, backend = self._task, self._task.backend
        sizes = self._sizes[pairs].sum(axis=1)
        problems = np.column_stack([pairs, np.cumsum(sizes) - sizes, max_steps])
        order = np.argsort(-sizes, kind="stable")  # The smallest even out the threads' shares.
        given = backend.upload(problems[order]), backend.upload(np.array(start))
        settings = HEURISTICS.index(task.heuristic), tolerance, task.margin, task.epsilon
        works = task.space.get(backend, *self._works(int(sizes.max()), len(pairs)))
        progress = backend.zeros((3,), np.int64)
        result = backend.empty((2, len(start.beta)), np.float64)
        steps = backend.empty((len(pairs),), np.int64)
        while True:
            backend.launch(
                task.layout.spec,
                "svm_solve",
                *(*task.kernel.arguments, *task.points, *self._groups, *given, *settings),
                *(_batch(task.layout), _SECONDS_FOR_A_LAUNCH, *self._room, works),
                *(progress, result, steps),
            )
            if backend.download(progress)[0] == len(pairs):
                break
        (beta, gradient), taken = backend.download(result), backend.download(steps)
        return start._replace(beta=beta, gradient=gradient), taken[order.argsort()]

    def _works(self, n: int, n_problems: int) -> tuple[int, int]:
        """How many workers there are for problems of up to n variables, and the words of each."""
        backend, itemsize = self._task.backend, self._task.layout.spec.itemsize
        if isinstance(backend.target, GPU):  # Each holds a whole matrix.
            words = n * n * itemsize // 8 + _PADDING
            fit = backend.work_space(self._own_bytes) // (8 * words)
            return max(min(fit, backend.target.full_grid, n_problems), 1), words

        min_bytes = n * n * itemsize // _ROWS_FOR_EACH_CACHED + 1
        workers = max(min(backend.threads, n_problems, self._own_bytes // min_bytes), 1)
        n += -n % _PADDING
        row_bytes = n * itemsize
        # A quarter of its rows are packed, so a third more holds them all.
        rows = min(self._own_bytes // workers // row_bytes, n + n // 3 + 2)
        cache_words = max(rows, _MIN_CACHED_ROWS) * row_bytes // 8
        return workers, _VECTORS_OF_A_WORKER * n + cache_words + _PADDING


def _batch(layout: Layout) -> int:
    """How many rows to work out together. Reading the points costs more as they get wider."""
    width = layout.n_features * layout.spec.itemsize
    return 24 if layout.spec.csr or width > 1024 else 6 if width > 128 else 1


# JOINED from working_set.py:
# SMO on a part of the rows at a time, for problems whose kernel rows are too long to cache.
#
# Each round solves for a working set with the other variables held still, and then moves their
# gradients by one fused product. The design follows ThunderSVM (Wen et al., 2018).

_ONE_PROBLEM = np.array([[0, 1]])

# A round ends once its gap is this share of the whole problem's, or after so many steps for each
# row. Going further would polish an answer that the next round spoils.
_ROUND_GAP, _ROUND_STEPS = 0.1, 100
_MIN_ROUGH_GAP = 1e-4
_SHRINK_TO = 0.8  # Of the active variables, or fewer.
_CHECK_GAP = 0.03  # Those set aside are looked at again each time that the gap falls to this share.


class _Aside(NamedTuple):
    """Variables that shrinking has set aside, and every beta as it was at the time."""

    positions: Indices
    beta: Doubles


def solve_in_sets(
    task: Task, members: Indices, start: State, size: int, max_steps: int
) -> tuple[State, Indices]:
    """The variables at the end, and the steps, as `Solver.solve` gives them for one problem.

    Where there is a rough task, that does most of the work, and this one puts it right.
    """
    problem = WorkingSets(task, members, start, size, max_steps)
    if rough := task.rough:
        size = max(size, (len(members) + 1) // 2) if len(members) <= rough.max_variables else size
        rough = replace(rough, tolerance=max(rough.tolerance, _MIN_ROUGH_GAP))
        problem.take_over(WorkingSets(rough, members, start, size, max_steps))
    return problem.solve(), np.array([problem.steps])


class WorkingSets:
    """One problem, whose variables in `state` belong to the rows `members`."""

    def __init__(
        self, task: Task, members: Indices, state: State, size: int, max_steps: int
    ) -> None:
        self._task, self._members, self._size, self._steps_left = task, members, size, max_steps
        self.steps = 0
        self._active = np.arange(len(members))
        self._all = self._state = state.take(self._active)
        self._aside: list[_Aside] = []
        self._rng = np.random.default_rng(0)

    def take_over(self, other: "WorkingSets") -> None:
        """Start from its solution, with gradients from our own kernel values."""
        beta, members = other.solve().beta, self._members
        self._all.gradient[:] -= self._task.effect(members, beta - self._all.beta, members)
        self._all.beta[:], self._steps_left, self.steps = beta, other._steps_left, other.steps

    def solve(self) -> State:
        tolerance, last_checked = self._task.tolerance, np.inf
        while True:
            up, down = self._task.extremes(self._state)
            high, low = up.max(), down.min()
            gap = float(high - low)
            finished = not (gap >= tolerance and self._steps_left > 0)
            if finished and not self._aside:
                return self._all
            if finished or (self._aside and gap < last_checked * _CHECK_GAP):
                self._catch_up()
                last_checked = gap if gap > 0 else last_checked
                continue
            kept = (up >= low) | (down <= high)
            if np.count_nonzero(kept) <= _SHRINK_TO * len(kept):
                last_checked = last_checked if self._aside else gap
                self._set_aside(kept)
                up, down = up[kept], down[kept]
            working = self._choose(up, down)
            is_whole = len(working) == len(self._members)
            steps = self._round(working, max(tolerance, 0 if is_whole else gap * _ROUND_GAP))
            self._steps_left = self._steps_left - steps if steps else 0  # Rounding has stopped it.
            self.steps += steps

    def _choose(self, up: Doubles, down: Doubles) -> Indices:
        """On each side, the worst offenders and a random draw from the rest.

        The worst tend to lie close together, so that a few steps would settle them all.
        """
        if len(up) <= 2 * self._size:
            return np.arange(len(up))
        n_worst, n_drawn = self._size // 8, 3 * self._size // 8
        chosen = [_greatest(up, n_worst), _greatest(-down, n_worst)]
        high, low = up[chosen[0]].min(), down[chosen[1]].max()
        middle = (high + low) / 2
        for offends in ((up > middle) & (up <= high), (down < middle) & (down >= low)):
            rest = np.flatnonzero(offends)
            chosen.append(self._rng.choice(rest, min(n_drawn, len(rest)), replace=False))
        return np.unique(np.concatenate(chosen))

    def _round(self, working: Indices, tolerance: float) -> int:
        """Returns the number of steps."""
        state, members, n = self._state, self._members[self._active[working]], len(working)
        before, limit = state.take(working), np.array([min(self._steps_left, _ROUND_STEPS * n)])
        solver = Solver(self._task, members, np.array([0, n, n]), shares=False)
        after, steps = solver.solve(_ONE_PROBLEM, before, tolerance, limit)
        others = np.ones(len(self._active), bool)
        others[working] = False
        if others.any():
            rows = self._members[self._active[others]]
            state.gradient[others] -= self._task.effect(members, after.beta - before.beta, rows)
        state.beta[working], state.gradient[working] = after.beta, after.gradient
        return int(steps[0])

    def _write_back(self) -> None:
        self._all.beta[self._active] = self._state.beta
        self._all.gradient[self._active] = self._state.gradient

    def _set_aside(self, kept: NDArray[np.bool_]) -> None:
        self._write_back()
        self._aside.append(_Aside(self._active[~kept], self._all.beta.copy()))
        self._active = self._active[kept]
        self._state = self._all.take(self._active)

    def _catch_up(self) -> None:
        """Make every variable active again, with its true gradient."""
        self._write_back()
        for positions, beta in self._aside:
            changes, rows = self._all.beta - beta, self._members[positions]
            self._all.gradient[positions] -= self._task.effect(self._members, changes, rows)
        self._state, self._active, self._aside = self._all, np.arange(len(self._members)), []


def _greatest(values: Doubles, count: int) -> Indices:
    """Where the greatest values above -inf are. Unlike argpartition, it settles ties by place."""
    limit = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > limit)
    if limit == -np.inf:
        return above
    return np.concatenate([above, np.flatnonzero(values == limit)[: count - len(above)]])


# JOINED from pairs.py:
# One against one: a two-class problem for each pair of classes.

_POSITIONS_AT_ONCE = 1 << 17  # Every pair at once would need as many copies of a row as classes.


class Solved(NamedTuple):
    """Some problems, end to end. The first class of each pair has y = +1."""

    numbers: Indices
    firsts: Indices
    """Where each problem starts."""
    members: Indices
    """For each position, its place in `Classes.members`."""
    y: Doubles
    state: State
    biases: Doubles
    gaps: Doubles
    """How far each is from its optimum, in the units of the tolerance."""
    steps: Indices


@dataclass(frozen=True)
class Classes:
    """The rows that have any cost, by class: class c is members[starts[c] : starts[c + 1]]."""

    members: Indices
    starts: Indices
    costs: Doubles
    targets: Doubles | None = None
    """The objective's linear term for each member, unless that is its y."""
    betas: Doubles | None = None
    """Where each starts, unless at 0. That fixes their sum."""

    @classmethod
    def of(cls, codes: Indices, costs: Doubles) -> "Classes":
        members = np.argsort(codes, kind="stable")
        members = members[costs[members] > 0]
        return cls(members, np.append([0], np.bincount(codes[members]).cumsum()), costs[members])

    @classmethod
    def for_regression(cls, targets: Doubles, epsilon: float, costs: Doubles) -> "Classes":
        """Each row is in both: one variable pulls the function up to its tube, and one down."""
        rows = np.flatnonzero(costs > 0)
        edges = np.append(targets[rows] - epsilon, targets[rows] + epsilon)
        return cls(np.tile(rows, 2), np.arange(3) * len(rows), np.tile(costs[rows], 2), edges)

    @classmethod
    def for_outliers(cls, nu: float, costs: Doubles) -> "Classes":
        """One class, whose alphas add up to `nu` times the costs (Schölkopf et al., 2001)."""
        rows = np.flatnonzero(costs > 0)
        own, n = costs[rows], len(rows)
        betas = (nu * own.sum() - (own.cumsum() - own)).clip(0, own)
        return cls(rows, np.array([0, n, n]), own, np.zeros(n), betas)

    def sizes(self, pairs: Indices) -> Indices:
        sizes = self.starts[1:] - self.starts[:-1]
        return sizes[pairs[:, 0]] + sizes[pairs[:, 1]]

    def thinned(self, step: int) -> "Classes":
        """The first member of each class, and every `step`th after it."""
        kept = np.concatenate([np.arange(*span, step) for span in itertools.pairwise(self.starts)])
        others = (None if each is None else each[kept] for each in (self.targets, self.betas))
        return Classes(
            self.members[kept], kept.searchsorted(self.starts), self.costs[kept], *others
        )


@functools.lru_cache(maxsize=8)
def all_pairs(n_classes: int) -> Indices:
    """(0, 1), (0, 2), ..., (1, 2), ...: LIBSVM's order."""
    numbers = np.arange(n_classes)
    return read_only(np.argwhere(numbers[:, None] < numbers))


def solve_pairs(
    task: Task,
    classes: Classes,
    pairs: Indices,
    working_sets: Indices,
    max_steps: Indices,
    held_out: Callable[[Indices, Indices], NDArray[np.bool_]] | None = None,
) -> Iterator[Solved]:
    """Solve a problem for each row of `pairs`, in order, a bounded number at a time.

    Each has its own size of working set, or 0 for plain SMO. `held_out` is given the problem and
    the member of each position, and says which take no part. Their gradients are kept all the same.
    """
    sizes, solver = classes.sizes(pairs), None
    diagonal = task.kernel.diagonal(task.table)[classes.members]
    for numbers in _batches(sizes, working_sets):
        groups = pairs[numbers].ravel()
        spans = np.column_stack([classes.starts[groups], classes.starts[groups + 1]])
        members = row_numbers(spans)
        y = np.array([1.0, -1.0] * len(numbers)).repeat(spans[:, 1] - spans[:, 0])
        limits = y * classes.costs[members]
        if held_out:
            limits[held_out(np.repeat(numbers, sizes[numbers]), members)] = 0
        box = np.minimum(limits, 0), np.maximum(limits, 0)
        targets = y if classes.targets is None else classes.targets[members]
        state = State(np.zeros(len(y)), targets, *box, diagonal[members])
        if classes.betas is not None:
            rows, beta = classes.members[members], classes.betas[members]
            state = state._replace(beta=beta, gradient=targets - task.effect(rows, beta, rows))
        if size := int(working_sets[numbers[0]]):
            solver = None  # Its cache would count against the same bound.
            limit = int(max_steps[numbers[0]])
            state, steps = solve_in_sets(task, classes.members[members], state, size, limit)
        else:
            solver = solver or Solver(task, classes.members, classes.starts, shares=len(pairs) > 1)
            state, steps = solver.solve(pairs[numbers], state, task.tolerance, max_steps[numbers])
        firsts = np.cumsum(sizes[numbers]) - sizes[numbers]
        biases, gaps = _biases_and_gaps(task, state, firsts)
        yield Solved(numbers, firsts, members, y, state, biases, gaps, steps)


def _batches(sizes: Indices, working_sets: Indices) -> list[Indices]:
    """Runs of plain problems, and the others alone."""
    alone = working_sets > 0
    if not alone.any() and sizes.sum() <= _POSITIONS_AT_ONCE:
        return [np.arange(len(sizes))]
    batch = (np.cumsum(sizes) - sizes) // _POSITIONS_AT_ONCE
    edges = np.flatnonzero((batch[1:] > batch[:-1]) | alone[1:] | alone[:-1]) + 1
    return np.split(np.arange(len(sizes)), edges)


def _biases_and_gaps(task: Task, state: State, firsts: Indices) -> tuple[Doubles, Doubles]:
    """The bias is the gradient of the free variables. Without any, it is mid-way in its range."""
    up, down = task.extremes(state)
    high, low = np.maximum.reduceat(up, firsts), np.minimum.reduceat(down, firsts)
    gaps, ends = high - low, np.array([high, low])
    known, free = np.isfinite(ends), up == down
    middles = np.where(known, ends, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    n_free = np.add.reduceat(free, firsts, dtype=np.int64)
    totals = np.add.reduceat(np.where(free, up, 0), firsts)
    return np.where(n_free, totals / np.maximum(n_free, 1), middles), gaps


# JOINED from choice.py:
# Plain SMO or working sets: the rule, the candidates that tuning times, and its trial.

_SIZES = (256, 512, 1024, 2048, 4096)
_REGRESSION_SIZE = 1024  # Most of its variables move, so each round's rows are seldom used twice.
_MAX_TRIAL_ROWS, _MAX_TRIAL_STEPS = 1 << 14, 1 << 20


@dataclass(frozen=True)
class Shape:
    """What a choice is made for. The rows of a pair of classes are bucketed."""

    spec: SVMSpec
    n_features: int
    max_rows: int
    kind: str
    """ "two classes", "several classes", "one class" or "regression"."""
    ruled: int | None
    """The rule's size of working set."""

    def __str__(self) -> str:
        spec = self.spec
        rows = f"{bucket_name(self.max_rows)} rows in a pair"
        kernel = f"custom, of cost {spec.term.cost}" if spec.term else spec.kernel
        return (
            f"SVM, {kernel}, float{8 * spec.itemsize}, {spec.product}, D = {self.n_features}, "
            f"{self.kind}, {rows}{', beyond the cache' * bool(self.ruled)}"
        )

    def rule(self, target: Hardware) -> Choice[SVMSpec]:
        reason = "its kernel rows would not fit" if self.ruled else "its kernel rows all fit"
        return Choice(replace(self.spec, working_set=self.ruled), f"by rule: {reason} in the cache")

    def candidates(self, target: Hardware) -> list[SVMSpec]:
        sizes: list[int | None] = [size for size in _SIZES if 4 * size <= self.max_rows]
        if isinstance(target, GPU):  # It holds a set's whole matrix, so the rule's size is a limit.
            sizes = [size for size in sizes if size and size <= (self.ruled or size)]
        elif self.max_rows <= _MAX_TRIAL_ROWS:  # A sample would flatter plain SMO.
            sizes.append(None)
        return [replace(self.spec, working_set=n) for n in dict.fromkeys([self.ruled, *sizes])]


def working_sets(task: Task, classes: Classes, pairs: Indices) -> Indices:
    """The size of working set for each pair, or 0 for plain SMO."""
    chosen = np.zeros(len(pairs), np.int64)
    for shape, which in shapes(task, classes, pairs):
        timed = partial(trial, task, shape, classes, pairs[which])
        chosen[which] = task.backend.best(shape, timed).working_set or 0
    return chosen


def shapes(
    task: Task, classes: Classes, pairs: Indices
) -> Iterator[tuple[Shape, NDArray[np.bool_]]]:
    """Each with the pairs that have it. There are none if plain SMO is the only candidate."""
    fits, layout = task.max_variables, task.layout  # The last rounds take twice the set's size.
    ruled = max(size for size in _SIZES[:-1] if 2 * size <= max(fits, 2 * _SIZES[0]))
    sizes = classes.sizes(pairs)
    if sizes.max() <= 2 * _SIZES[0]:
        return
    name = "several classes" if len(pairs) > 1 else "two classes"
    if classes.targets is not None:
        name = "regression" if classes.betas is None else "one class"
    size = min(ruled, _REGRESSION_SIZE) if name == "regression" else ruled
    kinds = 2 * np.frexp(sizes - 1)[1] + (sizes > max(fits, 2 * ruled))
    for kind in set(kinds.tolist()):
        bits, is_large = divmod(kind, 2)
        shape = Shape(layout.spec, layout.n_features, 1 << bits, name, size if is_large else None)
        yield shape, kinds == kind


def trial(
    task: Task, shape: Shape, classes: Classes, pairs: Indices, spec: SVMSpec
) -> Callable[[], object]:
    """Whole fits of a few of the pairs, on an even sample of their rows if they are many."""
    pairs = pairs[: 2 * task.backend.threads]
    sample = classes.thinned(-(-shape.max_rows // _MAX_TRIAL_ROWS))
    sizes, max_steps = (np.full(len(pairs), n) for n in (spec.working_set or 0, _MAX_TRIAL_STEPS))
    return lambda: list(solve_pairs(task, sample, pairs, sizes, max_steps))
