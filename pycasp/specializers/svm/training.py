"""Training, as in LIBSVM's `svm_train`: solve each pair of classes, and fit any probabilities."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.backends.base import Backend, Choice
from pycasp.composition import memory
from pycasp.errors import warn
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_doubles,
    greatest_weight,
    one_weight_each,
)
from pycasp.specializers.shapes import parts_of
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.machine import Machine, Weights, all_pairs, sigmoid
from pycasp.specializers.svm.smo import Classes, Task, solve_pairs
from pycasp.specializers.svm.spec import (
    MAX_TRIAL_ROWS,
    WORKING_SET_SIZES,
    Layout,
    Shape,
    SVMSpec,
    check_overflow,
)
from pycasp.specializers.svm.table import Table

MAX_STEPS = 1 << 62

# The default limit on a pair's steps is a time, at the speed of short steps. It allows so many
# seconds for each of the first rows, and fewer for each of the rest.
_FIRST_ROWS, _SECONDS_FOR_FIRST, _SECONDS_FOR_REST = 1000, 1e-2, 5e-4

# With fewer terms in a product, float32 saves less than it costs to work out the gradients again.
_MIN_FLOAT32_TERMS = 64

# In a regression most variables move, so a round's kernel rows are seldom used twice.
_REGRESSION_WORKING_SET = 1024
_MAX_TRIAL_STEPS = 1 << 20

_FOLDS = 5
_MAX_NEWTON_STEPS, _FLAT, _MIN_STEP, _RIDGE = 100, 1e-9, 1e-10, 1e-12


class Options(NamedTuple):
    heuristic: str
    tolerance: float
    epsilon: float
    cache_bytes: int
    max_steps: int | None


class Outcome(NamedTuple):
    """For each pair of classes, the steps that SMO took and the gap at which it stopped."""

    steps: Indices
    gaps: Doubles


class Training:
    """One set of rows on a device, ready to be solved. A row's cost is the bound on its alpha."""

    def __init__(
        self, backend: Backend, table: Table, kernel: Kernel, classes: Classes, options: Options
    ) -> None:
        self._classes, costs = classes, classes.costs
        bound = check_overflow(table, kernel, float(costs.max()) * len(costs))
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
        is_large = sizes.max() > self._task.max_variables and layout.terms >= _MIN_FLOAT32_TERMS
        if is_large and layout.spec.itemsize == 8:
            single = Layout.choose(backend, table, kernel, scale, np.dtype(np.float32))
            if single.spec == replace(layout.spec, itemsize=4):
                points = single.upload(backend, table, pivots=True, tiles=True)
                in_float32 = replace(self._task, layout=single, points=points)
                self._task = replace(self._task, in_float32=in_float32)
        first = np.minimum(sizes, _FIRST_ROWS)
        seconds = first * _SECONDS_FOR_FIRST + (sizes - first) * _SECONDS_FOR_REST
        default = (seconds * backend.steps_per_second).astype(np.int64)
        self._max_steps = default if max_steps is None else np.full(len(sizes), max_steps)
        self._working_sets = np.zeros(len(sizes), np.int64)  # 0 stands for plain SMO.
        for shape, which in self._shapes():
            chosen = backend.best(shape, partial(self._trial, shape, which))
            self._working_sets[which] = chosen.working_set or 0

    def fit(self, labels: NDArray[Any]) -> tuple[Machine, float, Outcome]:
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
        return machine, objective, Outcome(steps, gaps)

    def fit_function(self) -> tuple[Machine, Outcome]:
        """The one function of a regression or of one class, with its support vectors in order."""
        task, classes = self._task, self._classes
        (solved,) = solve_pairs(task, classes, self._pairs, self._working_sets, self._max_steps)
        betas = np.asarray(np.bincount(classes.members, solved.state.beta), np.float64)
        support = np.flatnonzero(betas)
        weights, counts = Weights.one_row(betas[support]), np.array([len(support), 0])
        parts = np.arange(2), self._take(support), counts, support, weights, solved.biases
        return Machine(task.kernel, *parts), Outcome(solved.steps, solved.gaps)

    def calibrate(self, sample_weight: Doubles, seed: int | None) -> Doubles:
        """Each pair's sigmoid, by cross-validation, as in LIBSVM's `svm_binary_svc_probability`."""
        folds, sigmoids = _stratified_folds(self._classes.starts, seed), []
        weights = sample_weight[self._classes.members]
        pair_of = np.arange(len(self._pairs)).repeat(_FOLDS)
        batches = solve_pairs(
            self._task,
            self._classes,
            self._pairs[pair_of],
            self._working_sets[pair_of],
            self._max_steps[pair_of],
            held_out=lambda problems, members: folds[members] == problems % _FOLDS,
        )
        values = np.empty(len(folds))
        for solved in batches:
            arrays = solved.members, solved.y, solved.y - solved.state.gradient
            parts = solved.numbers, solved.biases, *(np.split(a, solved.firsts[1:]) for a in arrays)
            for number, bias, members, y, sums in zip(*parts, strict=True):
                out = folds[members] == number % _FOLDS
                values[members[out]] = sums[out] + bias
                if number % _FOLDS == _FOLDS - 1:
                    sigmoids.append(fit_sigmoid(values[members], y, weights[members]))
        return np.array(sigmoids)

    def tune(self) -> Iterator[tuple[str, Choice[Any]]]:
        """Time the ways to solve each shape of pair, whether or not that has been done."""
        for shape, which in self._shapes():
            yield str(shape), self._task.backend.tune(shape, partial(self._trial, shape, which))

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

    def _take(self, support: Indices) -> Table:
        """The support vectors. A device keeps its own copy of them, for classifying."""
        task, vectors = self._task, self._task.table.take(support)
        if not (task.table.backend or vectors.is_sparse):
            memory.remember_rows(task.backend, vectors.x, task.points.dense, support)
        return vectors

    def _shapes(self) -> Iterator[tuple[Shape, NDArray[np.bool_]]]:
        """Each shape, with the pairs that have it. There is none if all suit only plain SMO."""
        classes, layout, fits = self._classes, self._task.layout, self._task.max_variables
        sizes = classes.sizes(self._pairs)
        smallest = 2 * WORKING_SET_SIZES[0]  # The last rounds take twice a working set's size.
        if sizes.max() <= smallest:
            return
        ruled = max(size for size in WORKING_SET_SIZES[:-1] if 2 * size <= max(fits, smallest))
        kind = "several classes" if len(sizes) > 1 else "two classes"
        if classes.targets is not None:
            kind = "regression" if classes.betas is None else "one class"
        size = min(ruled, _REGRESSION_WORKING_SET) if kind == "regression" else ruled
        keys = 2 * np.frexp(sizes - 1)[1] + (sizes > max(fits, 2 * ruled))
        for key in set(keys.tolist()):
            bits, is_large = divmod(key, 2)
            working_set = size if is_large else None
            yield Shape(layout.spec, layout.n_features, 1 << bits, kind, working_set), keys == key

    def _trial(self, shape: Shape, which: NDArray[np.bool_], spec: SVMSpec) -> Callable[[], object]:
        """What tuning times: fits of a few pairs, on an even sample of their rows if need be."""
        pairs = self._pairs[which][: 2 * self._task.backend.threads]
        sample = self._classes.subsample(parts_of(shape.max_rows, MAX_TRIAL_ROWS))
        sizes, limits = (np.full(len(pairs), n) for n in (spec.working_set or 0, _MAX_TRIAL_STEPS))
        return lambda: list(solve_pairs(self._task, sample, pairs, sizes, limits))


# ---- Platt scaling ----


def fit_sigmoid(
    scores: ArrayLike, labels: ArrayLike, sample_weight: ArrayLike | None = None
) -> tuple[float, float]:
    """(slope, offset), such that sigmoid(slope score + offset) is the chance of a label above 0.

    It fits Platt's (1999) smoothed targets by Newton's method, as in Lin, Lin and Weng (2007). The
    slope is never negative. A few rows can rank backwards by chance, and they get a slope of 0.
    """
    values, y = finite_doubles("scores", scores), finite_doubles("labels", labels)
    if values.ndim != 1 or y.shape != values.shape or not len(y):
        raise ValueError(f"Give a label for each score, not shapes {values.shape} and {y.shape}.")
    weights = np.ones(len(y)) if sample_weight is None else one_weight_each(sample_weight, len(y))
    greatest_weight(weights)
    positive, negative = weights[y > 0].sum(), weights[y <= 0].sum()
    targets = np.where(y > 0, (positive + 1) / (positive + 2), 1 / (negative + 2))
    weights, scale = weights / weights.sum(), np.abs(values).max() or 1
    prior = (weights * targets).sum()
    flat = np.array([0, np.log(prior) - np.log1p(-prior)])
    x = np.array([values / scale, np.ones(len(values))])

    def loss(theta: Doubles) -> float:
        z = theta[0] * x[0] + theta[1]
        return float((weights * (np.logaddexp(0, z) - targets * z)).sum())

    theta, best = flat, loss(flat)
    for _ in range(_MAX_NEWTON_STEPS):
        p = sigmoid(theta[0] * x[0] + theta[1])
        gradient = (x * (weights * (p - targets))).sum(axis=1)
        hessian = np.einsum("in,jn->ij", x * (weights * p * (1 - p)), x) + _RIDGE * np.eye(2)
        step, length = np.linalg.solve(hessian, gradient), 1.0
        if step @ gradient < _FLAT:
            break
        while (trial := loss(theta - length * step)) >= best and length > _MIN_STEP:
            length /= 2
        theta, best = theta - length * step, trial
    slope, offset = theta if theta[0] > 0 else flat
    return float(slope / scale), float(offset)


def _stratified_folds(starts: Indices, seed: int | None) -> Indices:
    """A fold for each member, so that every class is spread evenly over them."""
    order = np.random.default_rng(seed).random(starts[-1])
    classes = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return np.lexsort((order, classes)).argsort() % _FOLDS
