"""Plain SMO, on any number of problems at once. `solver.h.mako` sets the problem out."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pycasp.backends.base import Backend, Buffer, Target
from pycasp.backends.device import GPU
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.svm import gpu
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.layout import Layout, Points
from pycasp.specializers.svm.sums import Sums, Weights, can_collapse, collapse
from pycasp.specializers.svm.table import Table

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
