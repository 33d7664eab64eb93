"""Plain SMO or working sets: the rule, the candidates that tuning times, and its trial."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Choice, Hardware
from pycasp.backends.device import GPU
from pycasp.specializers.arguments import Indices
from pycasp.specializers.shapes import bucket_name
from pycasp.specializers.svm.pairs import Classes, solve_pairs
from pycasp.specializers.svm.smo import Task
from pycasp.specializers.svm.spec import SVMSpec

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
