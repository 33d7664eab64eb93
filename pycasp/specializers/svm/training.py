"""From checked data to a machine."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.backends.base import Backend, Choice
from pycasp.composition import memory
from pycasp.composition.memory import is_on_device
from pycasp.errors import warn
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_doubles,
    finite_number,
    greatest_weight,
    one_weight_each,
    real_array,
)
from pycasp.specializers.svm import smo
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.machine import Layout, Machine, Weights, check_size
from pycasp.specializers.svm.smo import Classes, Solved, Task, all_pairs, solve_pairs
from pycasp.specializers.svm.table import Table

# JOINED from labels.py:
# Class labels of any type, and what each row costs to get wrong.

MAX_CLASSES = 1024  # Half a million pairs.

ClassWeight = Mapping[Any, float] | str | None


def as_labels(y: Any, n_rows: int) -> NDArray[Any]:
    """One label for each row. Labels of mixed types keep their types."""
    if is_on_device(y):
        labels = real_array("y", y)
    elif hasattr(y, "__array__"):
        if isinstance(y, np.ma.MaskedArray) and np.any(y.mask):
            raise ValueError("y has masked labels. Remove those rows first.")
        labels = np.asarray(y)
    elif isinstance(y, Iterable) and not isinstance(y, str | bytes | Mapping | Set):
        labels = _as_array(list(y))
    else:
        raise ValueError(f"y must be a sequence of labels, not a {type(y).__name__}.")
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        advice = " For one-hot rows, pass y.argmax(axis=1)." * (labels.ndim == 2)
        raise ValueError(
            f"y must have one label for each of the {n_rows} rows of X, not the shape "
            f"{labels.shape}.{advice}"
        )
    return labels.ravel()


def encode(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """The classes in order, and the class of each row."""
    try:
        if labels.dtype == object:
            classes, codes = _unique_objects(labels)
        else:
            classes, codes = np.unique(labels, return_inverse=True)
        missing = np.flatnonzero(classes != classes)
    except TypeError as error:
        raise ValueError(f"y has a label that cannot be compared with others: {error}.") from None
    if len(missing):
        row = np.flatnonzero(np.isin(codes, missing))[0]
        raise ValueError(f"y has NaN in row {row}. Remove the rows that have no label.")
    if len(classes) < 2:
        found = f"only the class {classes.tolist()[0]!r}" if len(classes) else "no rows"
        raise ValueError(f"Training needs at least two classes, but y has {found}.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes)} different labels, and the limit is {MAX_CLASSES}. If they are "
            "measurements, put them in bins. Otherwise train one model for each against the rest."
        )
    return classes, codes


def row_costs(
    classes: NDArray[Any],
    codes: Indices,
    cost: float,
    class_weight: ClassWeight,
    sample_weight: ArrayLike | None,
) -> tuple[Doubles, Doubles]:
    """Each row's own weight, and that times its class's and the cost."""
    own = np.ones(len(codes))
    if sample_weight is not None:
        greatest_weight(own := one_weight_each(sample_weight, len(codes)).astype(np.float64))
    totals = np.bincount(codes, own)
    if isinstance(class_weight, str) and class_weight == "balanced":
        factors = totals.mean() / np.where(totals > 0, totals, np.inf)
    elif class_weight is None or isinstance(class_weight, Mapping):
        factors = _class_factors(classes, class_weight or {})
    else:
        raise ValueError(
            f'class_weight must map labels to weights, or be "balanced", not {class_weight!r}.'
        )
    with np.errstate(over="ignore"):
        costs = own * factors[codes] * cost
    for label in classes[np.bincount(codes, costs) == 0].tolist():
        raise ValueError(
            f"Every row of the class {label!r} has a weight of 0. Give it some weight, or leave "
            "its rows out."
        )
    return own, costs


def accuracy(found: NDArray[Any], truth: NDArray[Any], classes: NDArray[Any]) -> float:
    if not len(truth):
        raise ValueError("There are no rows to measure an accuracy on. Pass at least one.")
    if isinstance(truth[0], str) != isinstance(classes[0], str) and not set(truth) & set(classes):
        raise ValueError(
            f"y has labels such as {truth[:1].tolist()[0]!r}, but the model's are like "
            f"{classes[:1].tolist()[0]!r}. Convert y to the type that it was trained with."
        )
    return float(np.mean(found == truth))


def _as_array(items: list[Any]) -> NDArray[Any]:
    """In one of NumPy's own types, unless that would change a label."""
    kinds = set(map(type, items))
    if len(kinds) == 1 and isinstance(items[0], np.generic):
        return np.array(items)
    if kinds <= {int, float} or kinds in ({str}, {bytes}, {bool}, {list}):
        labels = np.array(items)
        if labels.tolist() == items:
            return labels
    return np.fromiter(items, object, len(items))


def _class_factors(classes: NDArray[Any], class_weight: Mapping[Any, float]) -> Doubles:
    factors = np.ones(len(classes))
    places = {label: place for place, label in enumerate(classes)} if class_weight else {}
    for label, weight in class_weight.items():
        if label not in places:
            raise ValueError(
                f"class_weight has the label {label!r}, which is not in y. Its classes include "
                f"{', '.join(map(repr, classes[:5].tolist()))}."
            )
        factors[places[label]] = finite_number(f"class_weight[{label!r}]", weight, minimum=0)
    return factors


def _unique_objects(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    try:
        ordered = sorted(set(labels))
    except TypeError:  # Any order will do, so long as the order of the rows plays no part in it.
        ordered = sorted(set(labels), key=lambda label: (type(label).__name__, repr(label)))
    places = {label: place for place, label in enumerate(ordered)}
    codes = np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))
    return np.fromiter(ordered, object, len(ordered)), codes


# JOINED from platt.py:
# Probabilities: a sigmoid for each pair of classes, and their coupling into one distribution.

FOLDS = 5

_MAX_NEWTON_STEPS, _FLAT, _MIN_STEP, _RIDGE = 100, 1e-9, 1e-10, 1e-12
_MIN_PROBABILITY = 1e-7  # As in LIBSVM. It keeps the coupling well posed.
_MAX_COUPLED_VALUES = 1 << 20


def deal_folds(starts: Indices, seed: int | None) -> Indices:
    """A fold for each member, so that every class is spread evenly over them."""
    order = np.random.default_rng(seed).random(starts[-1])
    classes = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return np.lexsort((order, classes)).argsort() % FOLDS


def fit_sigmoid(
    scores: ArrayLike, labels: ArrayLike, sample_weight: ArrayLike | None = None
) -> tuple[float, float]:
    """(slope, offset), such that sigmoid(slope score + offset) is the chance of a label above 0.

    Platt's (1999) smoothed targets, by Newton's method as in Lin, Lin and Weng (2007). The slope is
    never negative: a few rows can rank backwards by chance, but then the value tells nothing.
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


def sigmoid(z: Doubles) -> Doubles:
    return np.exp(-np.logaddexp(0, -z))


def probabilities(decisions: Doubles, sigmoids: Doubles, n_classes: int) -> Doubles:
    """(N, classes), from (N, pairs), by the second method of Wu, Lin and Weng (2004)."""
    z = decisions * sigmoids[:, 0] + sigmoids[:, 1]
    if n_classes == 2:
        return sigmoid(np.hstack([z, -z]))
    parts = np.array_split(z, len(z) * n_classes**2 // _MAX_COUPLED_VALUES + 1)
    return np.vstack(
        [
            _couple(sigmoid(part).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY), n_classes)
            for part in parts
        ]
    )


def _couple(wins: Doubles, k: int) -> Doubles:
    """The p that sums to 1 with the least sum of (r[b, a] p[a] - r[a, b] p[b])^2."""
    (a, b), r, every = all_pairs(k).T, np.zeros((len(wins), k, k)), np.arange(k)
    r[:, a, b], r[:, b, a] = wins, 1 - wins
    q = -r * r.swapaxes(1, 2)
    q[:, every, every] = np.square(r).sum(axis=1)
    # Adding 1 everywhere changes nothing where p sums to 1, and makes q positive definite.
    p = np.linalg.solve(q + 1, np.ones((len(wins), k, 1)))[..., 0].clip(min=0)
    return p / p.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


# JOINED from training.py:
# From checked data to a machine.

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
        self._working_sets = smo.working_sets(self._task, classes, self._pairs)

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
        folds, sigmoids = deal_folds(self._classes.starts, seed), []
        weights = sample_weight[self._classes.members]
        pair_of = np.arange(len(self._pairs)).repeat(FOLDS)
        batches = solve_pairs(
            self._task,
            self._classes,
            self._pairs[pair_of],
            self._working_sets[pair_of],
            self._max_steps[pair_of],
            held_out=lambda problems, members: folds[members] == problems % FOLDS,
        )
        values = np.empty(len(folds))
        for solved in batches:
            for number, members, y, decisions in _each_problem(solved):
                out = folds[members] == number % FOLDS
                values[members[out]] = decisions[out]
                if number % FOLDS == FOLDS - 1:
                    sigmoids.append(fit_sigmoid(values[members], y, weights[members]))
        return np.array(sigmoids)

    def tune(self) -> Iterator[tuple[str, Choice[Any]]]:
        """Time the ways to solve each shape of pair, whether or not that has been done."""
        task, classes = self._task, self._classes
        for shape, which in smo.shapes(task, classes, self._pairs):
            timed = partial(smo.trial, task, shape, classes, self._pairs[which])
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
