"""Between our weights, which have a row for each pair of classes, and LIBSVM's `dual_coef_`.

That has a column for each support vector, and a row for each class but the vector's own.
"""

from typing import Any

import numpy as np
import scipy.sparse

from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.svm.machine import Machine
from pycasp.specializers.svm.pairs import all_pairs
from pycasp.specializers.svm.sums import Weights

ALTERED = "The internal representation of SVC was altered"


def coefficients(machine: Machine) -> Doubles:
    weights, k = machine.weights, len(machine.counts)
    own = np.arange(k).repeat(machine.counts)[weights.columns]
    other = all_pairs(k).sum(axis=1)[weights.row_numbers()] - own
    table = np.zeros((k - 1, len(machine.support)))
    table[other - (other > own), weights.columns] = weights.values
    return table


def with_zeros(table: Doubles) -> Any:
    """As CSR that stores every value, which is how scikit-learn reads it."""
    (height, width), places = table.shape, np.arange(table.size + 1)
    parts = table.ravel(), places[:-1] % width, places[::width]
    return scipy.sparse.csr_array(parts, (height, width))


def weights(table: Any, counts: Indices, biases: Any, n_vectors: int) -> tuple[Weights, Doubles]:
    """Users can set any of these, so they are checked."""
    table = np.asarray(table.toarray() if scipy.sparse.issparse(table) else table, np.float64)
    biases, k = np.array(biases, np.float64), len(counts)
    n_pairs = k * (k - 1) // 2
    if (table.shape, biases.shape, counts.sum()) != ((k - 1, n_vectors), (n_pairs,), n_vectors):
        raise ValueError(ALTERED)
    columns, rows = table.T.nonzero()
    own = np.arange(k).repeat(counts)[columns]
    first, second = np.minimum(own, rows), np.maximum(own, rows + 1)
    pairs = first * (2 * k - first - 3) // 2 + second - 1
    order = pairs.argsort(kind="stable")
    starts = pairs[order].searchsorted(np.arange(n_pairs + 1))
    return Weights(starts, columns[order], table[rows, columns][order]), biases
