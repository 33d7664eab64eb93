"""Probabilities: a sigmoid for each pair of classes, and their coupling into one distribution."""

import numpy as np
from numpy.typing import ArrayLike

from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_doubles,
    greatest_weight,
    one_weight_each,
)
from pycasp.specializers.svm.pairs import all_pairs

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
