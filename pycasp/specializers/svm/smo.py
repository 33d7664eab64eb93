"""Sequential minimal optimisation (SMO) of the dual problem, which `solver.h.mako` sets out.

The variables are beta = y alpha, so a variable's box is [0, C] or [-C, 0]. `solve_pairs` makes a
problem of each pair of classes, and gives it to one of two solvers:

- `_Solver` is plain SMO, as in LIBSVM, on many problems at once. Its steps, its shrinking and its
  cache of kernel rows are all in the compiled kernel.
- `solve_in_sets` is for a problem whose kernel rows are too long to cache. Each round runs plain
  SMO on a working set, with the other variables held still, and then updates their gradients by
  one fused product. The design follows ThunderSVM (Wen et al., 2018).
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.specializers.arguments import Doubles, Indices, row_numbers
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.machine import Sums, Weights, hyperplanes, prefers_hyperplanes
from pycasp.specializers.svm.spec import Layout, Points
from pycasp.specializers.svm.table import Table

HEURISTICS = ("first", "second", "adaptive")
"""The rules of working set selection (WSS), which picks the two variables of a step."""

_POSITIONS_AT_ONCE = 1 << 17  # Every pair at once would need as many copies of a row as classes.

_SECONDS_FOR_A_LAUNCH = 0.1  # Python sees Ctrl-C between launches.
_PADDING = 64  # Numbers to spare, so that the packed tiles can be aligned.

# A round ends once its gap is this share of the whole problem's, or after so many steps for each
# row. Going further would polish an answer that the next round spoils.
_ROUND_GAP, _ROUND_STEPS = 0.1, 100
_MIN_FLOAT32_GAP = 1e-4
_SHRINK_TO = 0.8  # Shrinking waits until it would keep at most this share of the active variables.
_UNSHRINK_GAP = 0.03  # All become active again each time that the gap has fallen to this share.
_ONE_PROBLEM = np.array([[0, 1]])


@dataclass(frozen=True)
class Classes:
    """The rows that have any cost, by class: class c is members[starts[c] : starts[c + 1]].

    Regression and the one-class SVM are posed as problems of two classes too.
    """

    members: Indices
    starts: Indices
    costs: Doubles
    targets: Doubles | None = None
    """The objective's linear term for each member, or None if that is its y."""
    betas: Doubles | None = None
    """The first value of each variable, or None for 0. SMO never changes their sum."""

    @classmethod
    def of(cls, codes: Indices, costs: Doubles) -> "Classes":
        members = np.argsort(codes, kind="stable")
        members = members[costs[members] > 0]
        return cls(members, np.append([0], np.bincount(codes[members]).cumsum()), costs[members])

    @classmethod
    def for_regression(cls, targets: Doubles, epsilon: float, costs: Doubles) -> "Classes":
        """Epsilon-SVR. A row has a variable in each class, for the two edges of its tube."""
        rows = np.flatnonzero(costs > 0)
        edges = np.append(targets[rows] - epsilon, targets[rows] + epsilon)
        return cls(np.tile(rows, 2), np.arange(3) * len(rows), np.tile(costs[rows], 2), edges)

    @classmethod
    def for_one_class(cls, nu: float, costs: Doubles) -> "Classes":
        """One class, whose alphas add up to `nu` times the costs (Schölkopf et al., 2001)."""
        rows = np.flatnonzero(costs > 0)
        own, n = costs[rows], len(rows)
        betas = (nu * own.sum() - (own.cumsum() - own)).clip(0, own)
        return cls(rows, np.array([0, n, n]), own, np.zeros(n), betas)

    def sizes(self, pairs: Indices) -> Indices:
        sizes = self.starts[1:] - self.starts[:-1]
        return sizes[pairs[:, 0]] + sizes[pairs[:, 1]]

    def subsample(self, step: int) -> "Classes":
        """The first member of each class, and every `step`th after it."""
        kept = np.concatenate([np.arange(*span, step) for span in itertools.pairwise(self.starts)])
        others = (None if each is None else each[kept] for each in (self.targets, self.betas))
        starts = kept.searchsorted(self.starts)
        return Classes(self.members[kept], starts, self.costs[kept], *others)


class State(NamedTuple):
    """The variables of one problem, or of several end to end."""

    beta: Doubles
    gradient: Doubles
    lower: Doubles
    upper: Doubles
    diagonal: Doubles

    def take(self, positions: Indices) -> "State":
        return State(*(array[positions] for array in self))


class _WorkSpace:
    """The workers' memory, kept from one problem to the next, since fresh pages are slow."""

    _shape = 0, 0
    _buffer: Buffer | None = None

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
    """A variable counts as at a bound if it is this near, and also within `epsilon` times C."""
    cache_bytes: int
    space: _WorkSpace = field(default_factory=_WorkSpace)
    in_float32: "Task | None" = None
    """The same task in float32, if that is a quicker way to come near the solution."""

    @property
    def max_variables(self) -> int:
        """The most variables whose kernel rows all fit. A quarter of the cache is for packing."""
        limit = math.isqrt(self.cache_bytes * 3 // 4 // self.layout.spec.itemsize)
        return self.layout.spec.rules(self.backend.target).max_variables(limit)

    def up_and_low(self, state: State) -> tuple[Doubles, Doubles]:
        """The gradients in I_up and in I_low: of the variables that may rise, and that may fall.

        The other variables get -inf and inf. The *gap* is the greatest of the first array minus
        the least of the second. It is the maximal violation of the KKT conditions.
        """
        margin = np.minimum(self.epsilon * (state.upper - state.lower), self.margin)
        return (
            np.where(state.upper - state.beta > margin, state.gradient, -np.inf),
            np.where(state.beta - state.lower > margin, state.gradient, np.inf),
        )

    def kernel_sum(self, members: Indices, changes: Doubles, rows: Indices) -> Doubles:
        """K[rows, members] @ changes: what changes to betas take from the rows' gradients."""
        moved, no_offset = np.flatnonzero(changes), np.zeros(1)
        pivots, weights = members[moved], Weights.one_row(changes[moved])
        on_host = self.backend.target.shares_host_memory
        if on_host and prefers_hyperplanes(self.layout, 1, len(pivots)):
            planes = hyperplanes(self.table.take(pivots), weights, self.layout)
            sums = Sums.linear(self.backend, self.layout, planes, no_offset)
        else:
            where = self.backend, self.layout, self.kernel, self.points
            sums = Sums.over(*where, pivots, weights, no_offset)
        return sums.at(self.points, rows)[:, 0]


class Solutions(NamedTuple):
    """The solutions of some problems, end to end. The first class of each pair has y = +1."""

    numbers: Indices
    firsts: Indices
    """Where each problem starts."""
    members: Indices
    """For each position, its place in `Classes.members`."""
    y: Doubles
    state: State
    biases: Doubles
    gaps: Doubles
    """The gap at which each stopped. It has converged if that is under the tolerance."""
    steps: Indices


def solve_pairs(
    task: Task,
    classes: Classes,
    pairs: Indices,
    working_sets: Indices,
    max_steps: Indices,
    held_out: Callable[[Indices, Indices], NDArray[np.bool_]] | None = None,
) -> Iterator[Solutions]:
    """Solve a problem for each row of `pairs`, in order, a bounded number at a time.

    Each has its own size of working set, or 0 for plain SMO. `held_out` is for cross-validation.
    It is given the problem and the member of each position, and says which positions to hold at 0.
    Their gradients are still kept up to date, and so give their decision values.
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
            state = state._replace(beta=beta, gradient=targets - task.kernel_sum(rows, beta, rows))
        if size := int(working_sets[numbers[0]]):
            solver = None  # Its cache would count against the same bound.
            limit = int(max_steps[numbers[0]])
            state, steps = solve_in_sets(task, classes.members[members], state, size, limit)
        else:
            solver = solver or _Solver(task, classes.members, classes.starts, shares=len(pairs) > 1)
            state, steps = solver.solve(pairs[numbers], state, task.tolerance, max_steps[numbers])
        firsts = np.cumsum(sizes[numbers]) - sizes[numbers]
        biases, gaps = _biases_and_gaps(task, state, firsts)
        yield Solutions(numbers, firsts, members, y, state, biases, gaps, steps)


def _batches(sizes: Indices, working_sets: Indices) -> list[Indices]:
    """Consecutive problems for plain SMO go together, and each of the others goes alone."""
    alone = working_sets > 0
    if not alone.any() and sizes.sum() <= _POSITIONS_AT_ONCE:
        return [np.arange(len(sizes))]
    batch = (np.cumsum(sizes) - sizes) // _POSITIONS_AT_ONCE
    edges = np.flatnonzero((batch[1:] > batch[:-1]) | alone[1:] | alone[:-1]) + 1
    return np.split(np.arange(len(sizes)), edges)


def _biases_and_gaps(task: Task, state: State, firsts: Indices) -> tuple[Doubles, Doubles]:
    """As in LIBSVM's `calculate_rho`, the bias is the mean gradient of the free variables.

    If none is free, the bias is the middle of the range that the KKT conditions allow.
    """
    up, down = task.up_and_low(state)
    high, low = np.maximum.reduceat(up, firsts), np.minimum.reduceat(down, firsts)
    gaps, ends = high - low, np.array([high, low])
    known, free = np.isfinite(ends), up == down
    middles = np.where(known, ends, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    n_free = np.add.reduceat(free, firsts, dtype=np.int64)
    totals = np.add.reduceat(np.where(free, up, 0), firsts)
    return np.where(n_free, totals / np.maximum(n_free, 1), middles), gaps


# ---- Plain SMO ----


class _Solver:
    """Solves problems that each have two of these groups of rows as their classes.

    Group g is members[groups[g] : groups[g + 1]]. With `shares`, the kernel values within a group
    are kept for that group's later problems.
    """

    def __init__(self, task: Task, members: Indices, groups: Indices, *, shares: bool) -> None:
        backend, spec = task.backend, task.layout.spec
        self._task, self._sizes, dtype = task, np.diff(groups), np.dtype(f"f{spec.itemsize}")
        self._groups = backend.upload(members), backend.upload(groups)

        self._rules = rules = spec.rules(backend.target)
        packed = 0 if spec.csr else rules.packed_rows(len(members), len(groups))
        shared = min(int(self._sizes @ self._sizes), task.cache_bytes // 3 // spec.itemsize)
        shared *= shares and rules.shares_rows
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
        order = np.argsort(-sizes, kind="stable")  # Small ones go last, to balance the threads.
        given = backend.upload(problems[order]), backend.upload(np.array(start))
        settings = HEURISTICS.index(task.heuristic), tolerance, task.margin, task.epsilon
        workers, words = self._rules.workers(backend, int(sizes.max()), len(pairs), self._own_bytes)
        works = task.space.get(backend, workers, words)
        progress = backend.zeros((3,), np.int64)
        result = backend.empty((2, len(start.beta)), np.float64)
        steps = backend.empty((len(pairs),), np.int64)
        inputs = *task.kernel.arguments, *task.points, *self._groups, *given, *settings
        work = _rows_at_once(task.layout), _SECONDS_FOR_A_LAUNCH, *self._room, works
        while True:
            backend.launch(task.layout.spec, "svm_solve", *inputs, *work, progress, result, steps)
            if backend.download(progress)[0] == len(pairs):
                break
        (beta, gradient), taken = backend.download(result), backend.download(steps)
        return start._replace(beta=beta, gradient=gradient), taken[order.argsort()]


def _rows_at_once(layout: Layout) -> int:
    """How many kernel rows to compute together. Wider points cost more to read again."""
    width = layout.n_features * layout.spec.itemsize
    return 24 if layout.spec.csr or width > 1024 else 6 if width > 128 else 1


# ---- Working sets ----


def solve_in_sets(
    task: Task, members: Indices, start: State, size: int, max_steps: int
) -> tuple[State, Indices]:
    """The variables at the end, and the steps, as `_Solver.solve` gives them for one problem.

    If the task has a float32 version, that does most of the work, and float64 finishes it.
    """
    problem = _WorkingSets(task, members, start, size, max_steps)
    if single := task.in_float32:
        size = max(size, (len(members) + 1) // 2) if len(members) <= single.max_variables else size
        single = replace(single, tolerance=max(single.tolerance, _MIN_FLOAT32_GAP))
        problem.warm_start(_WorkingSets(single, members, start, size, max_steps))
    return problem.solve(), np.array([problem.steps])


class _WorkingSets:
    """One problem, whose variables in `state` belong to the rows `members`."""

    def __init__(
        self, task: Task, members: Indices, state: State, size: int, max_steps: int
    ) -> None:
        self._task, self._members, self._size, self._steps_left = task, members, size, max_steps
        self.steps = 0
        self._active = np.arange(len(members))
        self._all = self._state = state.take(self._active)
        self._shrunk: list[tuple[Indices, Doubles]] = []
        """The variables that each shrinking made inactive, and every beta as it was then."""
        self._rng = np.random.default_rng(0)

    def warm_start(self, other: "_WorkingSets") -> None:
        """Start from the other's solution, with gradients from this task's own kernel values."""
        beta, members = other.solve().beta, self._members
        self._all.gradient[:] -= self._task.kernel_sum(members, beta - self._all.beta, members)
        self._all.beta[:], self._steps_left, self.steps = beta, other._steps_left, other.steps

    def solve(self) -> State:
        tolerance, last_checked = self._task.tolerance, np.inf
        while True:
            up, down = self._task.up_and_low(self._state)
            high, low = up.max(), down.min()
            gap = float(high - low)
            finished = not (gap >= tolerance and self._steps_left > 0)
            if finished and not self._shrunk:
                return self._all
            if finished or (self._shrunk and gap < last_checked * _UNSHRINK_GAP):
                self._reconstruct_gradient()
                last_checked = gap if gap > 0 else last_checked
                continue
            kept = (up >= low) | (down <= high)
            if np.count_nonzero(kept) <= _SHRINK_TO * len(kept):
                last_checked = last_checked if self._shrunk else gap
                self._shrink(kept)
                up, down = up[kept], down[kept]
            working = self._select_working_set(up, down)
            is_whole = len(working) == len(self._members)
            steps = self._round(working, max(tolerance, 0 if is_whole else gap * _ROUND_GAP))
            self._steps_left = self._steps_left - steps if steps else 0  # Rounding has stopped it.
            self.steps += steps

    def _select_working_set(self, up: Doubles, down: Doubles) -> Indices:
        """From each of I_up and I_low, the maximal violators and a random draw of other violators.

        The maximal ones tend to lie close together, so that a few steps would settle them all.
        """
        if len(up) <= 2 * self._size:
            return np.arange(len(up))
        n_worst, n_drawn = self._size // 8, 3 * self._size // 8
        chosen = [_greatest(up, n_worst), _greatest(-down, n_worst)]
        high, low = up[chosen[0]].min(), down[chosen[1]].max()
        middle = (high + low) / 2
        for violates in ((up > middle) & (up <= high), (down < middle) & (down >= low)):
            rest = np.flatnonzero(violates)
            chosen.append(self._rng.choice(rest, min(n_drawn, len(rest)), replace=False))
        return np.unique(np.concatenate(chosen))

    def _round(self, working: Indices, tolerance: float) -> int:
        """Run SMO on a working set, update the other gradients, and return the steps taken."""
        state, members, n = self._state, self._members[self._active[working]], len(working)
        before, limit = state.take(working), np.array([min(self._steps_left, _ROUND_STEPS * n)])
        solver = _Solver(self._task, members, np.array([0, n, n]), shares=False)
        after, steps = solver.solve(_ONE_PROBLEM, before, tolerance, limit)
        others = np.ones(len(self._active), bool)
        others[working] = False
        if others.any():
            rows = self._members[self._active[others]]
            state.gradient[others] -= self._task.kernel_sum(members, after.beta - before.beta, rows)
        state.beta[working], state.gradient[working] = after.beta, after.gradient
        return int(steps[0])

    def _write_back(self) -> None:
        self._all.beta[self._active] = self._state.beta
        self._all.gradient[self._active] = self._state.gradient

    def _shrink(self, kept: NDArray[np.bool_]) -> None:
        self._write_back()
        self._shrunk.append((self._active[~kept], self._all.beta.copy()))
        self._active = self._active[kept]
        self._state = self._all.take(self._active)

    def _reconstruct_gradient(self) -> None:
        """Make every variable active again, with its true gradient."""
        self._write_back()
        for positions, beta in self._shrunk:
            changes, rows = self._all.beta - beta, self._members[positions]
            self._all.gradient[positions] -= self._task.kernel_sum(self._members, changes, rows)
        self._state, self._active, self._shrunk = self._all, np.arange(len(self._members)), []


def _greatest(values: Doubles, count: int) -> Indices:
    """Where the greatest values above -inf are. Unlike argpartition, it breaks ties by place."""
    limit = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > limit)
    if limit == -np.inf:
        return above
    return np.concatenate([above, np.flatnonzero(values == limit)[: count - len(above)]])
