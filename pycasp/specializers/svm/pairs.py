"""One against one: a two-class problem for each pair of classes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, Indices, read_only
from pycasp.specializers.intervals import row_numbers
from pycasp.specializers.svm.smo import Solver, State, Task
from pycasp.specializers.svm.working_set import solve_in_sets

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
