"""From checked data to a machine."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Choice
from pycasp.composition import memory
from pycasp.errors import warn
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.svm import choice, platt
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.layout import Layout, check_size
from pycasp.specializers.svm.machine import Machine
from pycasp.specializers.svm.pairs import Classes, Solved, all_pairs, solve_pairs
from pycasp.specializers.svm.smo import Task
from pycasp.specializers.svm.sums import Weights
from pycasp.specializers.svm.table import Table

MAX_STEPS = 1 << 62

# The default limit on a pair's steps, as the seconds that short steps would take for each row: so
# many for the first rows, and so many for the rest.
_FIRST_ROWS, _SECONDS_FOR_FIRST, _SECONDS_FOR_REST = 1000, 1e-2, 5e-4

# With fewer terms in a product, float32 saves less than it costs to work out the gradients again.
_MIN_ROUGH_TERMS = 64


class Options(NamedTuple):
    heuristic: str
    tolerance: float
    epsilon: float
    cache_bytes: int
    max_steps: int | None


class Progress(NamedTuple):
    """For each pair of classes."""

    steps: Indices
    gaps: Doubles
    """How far it is from its optimum, in the units of the tolerance."""


class Training:
    """A row's cost is the bound on its alpha."""

    def __init__(
        self,
        backend: Backend,
        table: Table,
        kernel: Kernel,
        classes: Classes,
        options: Options,
    ) -> None:
        self._classes, costs = classes, classes.costs
        bound = check_size(table, kernel, float(costs.max()) * len(costs))
        self._pairs = all_pairs(len(classes.starts) - 1)
        sizes = classes.sizes(self._pairs)
        scale = costs.max() * sizes.max() ** 0.5
        layout = Layout.choose(backend, table, kernel, scale, table.x.dtype)
        points = layout.upload(backend, table, pivots=True, tiles=True)
        heuristic, tolerance, epsilon, cache_bytes, max_steps = options
        margins = epsilon, epsilon / max(bound, 1)
        self._task = Task(
            backend, layout, kernel, table, points, heuristic, tolerance, *margins, cache_bytes
        )
        is_large = sizes.max() > self._task.max_variables and layout.terms >= _MIN_ROUGH_TERMS
        if is_large and layout.spec.itemsize == 8:
            rough = Layout.choose(backend, table, kernel, scale, np.dtype(np.float32))
            if rough.spec == replace(layout.spec, itemsize=4):
                points = rough.upload(backend, table, pivots=True, tiles=True)
                self._task = replace(
                    self._task, rough=replace(self._task, layout=rough, points=points)
                )
        first = np.minimum(sizes, _FIRST_ROWS)
        seconds = first * _SECONDS_FOR_FIRST + (sizes - first) * _SECONDS_FOR_REST
        default = (seconds * backend.steps_per_second).astype(np.int64)
        self._max_steps = default if max_steps is None else np.full(len(sizes), max_steps)
        self._working_sets = choice.working_sets(self._task, classes, self._pairs)

    def fit(self, labels: NDArray[Any]) -> tuple[Machine, float, Progress]:
        """The machine for these classes' labels, and the sum of its pairs' dual objectives."""
        task, classes, objective, parts = self._task, self._classes, 0.0, []
        for solved in solve_pairs(task, classes, self._pairs, self._working_sets, self._max_steps):
            beta, used = solved.state.beta, solved.state.beta != 0
            objective += float((beta * (solved.y + solved.state.gradient)).sum() / 2)
            counts = np.add.reduceat(used, solved.firsts, dtype=np.int64)
            ends = solved.biases, solved.steps, solved.gaps
            parts.append((counts, solved.members[used], beta[used], *ends))
        counts, members, values, biases, steps, gaps = map(np.concatenate, zip(*parts, strict=True))
        if task.kernel.custom:
            task.kernel.custom.check_finite(objective)

        is_support = np.zeros(len(classes.members), bool)
        is_support[members] = True
        support, before = classes.members[is_support], np.append([0], is_support.cumsum())
        weights = Weights(np.append([0], counts.cumsum()), before[members], values)
        vectors, by_class = self._take(support), np.diff(before[classes.starts])
        machine = Machine(task.kernel, labels, vectors, by_class, support, weights, biases)
        return machine, objective, Progress(steps, gaps)

    def fit_function(self) -> tuple[Machine, Progress]:
        """The one function of a regression or of one class, with its support vectors in order."""
        task, classes = self._task, self._classes
        (solved,) = solve_pairs(task, classes, self._pairs, self._working_sets, self._max_steps)
        betas = np.asarray(np.bincount(classes.members, solved.state.beta), np.float64)
        support = np.flatnonzero(betas)
        weights, counts = Weights.one_row(betas[support]), np.array([len(support), 0])
        parts = np.arange(2), self._take(support), counts, support, weights, solved.biases
        return Machine(task.kernel, *parts), Progress(solved.steps, solved.gaps)

    def calibrate(self, sample_weight: Doubles, seed: int | None) -> Doubles:
        """Each pair's sigmoid, fitted to the decision values of rows while they are held out."""
        folds, sigmoids = platt.deal_folds(self._classes.starts, seed), []
        weights = sample_weight[self._classes.members]
        pair_of = np.arange(len(self._pairs)).repeat(platt.FOLDS)
        batches = solve_pairs(
            self._task,
            self._classes,
            self._pairs[pair_of],
            self._working_sets[pair_of],
            self._max_steps[pair_of],
            held_out=lambda problems, members: folds[members] == problems % platt.FOLDS,
        )
        values = np.empty(len(folds))
        for solved in batches:
            for number, members, y, decisions in _each_problem(solved):
                out = folds[members] == number % platt.FOLDS
                values[members[out]] = decisions[out]
                if number % platt.FOLDS == platt.FOLDS - 1:
                    sigmoids.append(platt.fit_sigmoid(values[members], y, weights[members]))
        return np.array(sigmoids)

    def tune(self) -> Iterator[tuple[str, Choice[Any]]]:
        """Time the ways to solve each shape of pair, whether or not that has been done."""
        task, classes = self._task, self._classes
        for shape, which in choice.shapes(task, classes, self._pairs):
            timed = partial(choice.trial, task, shape, classes, self._pairs[which])
            yield str(shape), task.backend.tune(shape, timed)

    def _take(self, support: Indices) -> Table:
        """The support vectors. A device keeps its own copy of them, for classifying."""
        task, vectors = self._task, self._task.table.take(support)
        if not (task.table.backend or vectors.is_sparse):
            memory.remember_rows(task.backend, vectors.x, task.points.dense, support)
        return vectors

    def warn_unless_solved(self, gaps: Doubles, labels: NDArray[Any]) -> None:
        if not (unsolved := np.count_nonzero(gaps >= self._task.tolerance)):
            return
        worst = gaps.argmax()
        first, second = labels[self._pairs[worst]].tolist()
        which = f" for {unsolved} of its {len(gaps)} pairs of classes" * (len(gaps) > 1)
        warn(
            f"The SVM did not converge{which}, so it may classify badly. {first!r} against "
            f"{second!r} stopped {gaps[worst]:.2g} from its optimum, with a tolerance of "
            f"{self._task.tolerance:g}. Scale each column of X to about -1 to 1, or lower cost. "
            f"Failing that, raise tolerance, or max_steps from {self._max_steps[worst]:,}."
        )


def _each_problem(solved: Solved) -> Iterator[tuple[int, Indices, Doubles, Doubles]]:
    """Its number, members, y and decision values."""
    decisions, edges = solved.y - solved.state.gradient, solved.firsts[1:]
    parts = (np.split(array, edges) for array in (solved.members, solved.y, decisions))
    for number, bias, members, y, values in zip(solved.numbers, solved.biases, *parts, strict=True):
        yield number, members, y, values + bias
