"""What training leaves, and the decisions that it makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.sources import max_bytes_copied
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.layout import Layout
from pycasp.specializers.svm.sums import Sums, Weights, can_collapse, collapse
from pycasp.specializers.svm.table import Table, Tables


@dataclass(frozen=True)
class Machine:
    """A decision function for each pair of classes, which is positive for the pair's first."""

    kernel: Kernel
    classes: NDArray[Any]
    vectors: Table
    """The support vectors, class by class."""
    counts: Indices
    """How many each class has."""
    support: Indices
    """Their rows in the training data."""
    weights: Weights
    """(pairs, support vectors): y alpha."""
    biases: Doubles
    sigmoids: Doubles | None = None
    """(pairs, 2): the slope and offset that make a decision value a probability."""


class Decider:
    """A machine on a device, for rows of one precision that are all dense or all sparse."""

    def __init__(self, backend: Backend, machine: Machine, dtype: Any, sparse: bool) -> None:
        kernel, vectors, weights = machine.kernel, machine.vectors, machine.weights
        with np.errstate(over="ignore"):
            scale = np.bincount(weights.row_numbers(), weights.values**2, 1).max() ** 0.5
        precision = np.promote_types(dtype, vectors.x.dtype)
        layout = Layout.choose(backend, vectors, kernel, scale, precision)
        if can_collapse(layout, weights.n_rows, len(vectors)):
            planes = collapse(vectors, weights, layout)
            layout = layout.for_planes(dtype, sparse)
            self._sums = Sums.linear(backend, layout, planes, machine.biases)
        else:
            x = layout.upload(backend, vectors, pivots=True, tiles=False)
            every = np.arange(len(vectors))
            self._sums = Sums.over(backend, layout, kernel, x, every, weights, machine.biases)
        self._backend, self._layout, self._custom = backend, layout, kernel.custom

    def decide(self, tables: Tables) -> Iterator[tuple[slice, Doubles]]:
        """The (rows, pairs) decision values of each part of the rows."""
        layout, max_rows = self._layout, self._sums.rows_per_launch
        if not layout.spec.csr:
            max_rows = min(max_rows, max_bytes_copied(self._backend) // (8 * layout.n_features) + 1)
        for place, table in tables.parts(self._backend, max_rows, on_host=layout.spec.csr):
            z = layout.upload(self._backend, table, pivots=False, tiles=True)
            values = self._sums.at(z, np.arange(len(table)))
            if self._custom:
                self._custom.check_finite(values)
            if not np.isfinite(values).all():
                row = place.start + np.argwhere(~np.isfinite(values))[0, 0]
                raise ValueError(
                    f"Row {row} of X is so large that its kernel values overflow. Scale it as the "
                    "training rows were scaled."
                )
            yield place, values


def vote(decisions: Doubles, n_classes: int) -> Indices:
    """The class that wins the most pairs in each row. A tie goes to the first, as in LIBSVM."""
    wins = np.ascontiguousarray((decisions > 0).T)
    votes, start = np.zeros((n_classes, len(decisions)), np.int16), 0
    for first in range(n_classes - 1):
        its_pairs = wins[start : (start := start + n_classes - 1 - first)]
        votes[first] += its_pairs.sum(axis=0, dtype=np.int16)
        votes[first + 1 :] += ~its_pairs
    return votes.argmax(axis=0)  # type: ignore[no-any-return]
