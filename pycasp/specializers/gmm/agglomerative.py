"""Agglomerative clustering of GMMs, from Gonina's thesis (sections 3.1, 5.1 and 7.2).

It starts from more clusters than there are sources. It then takes turns to give each stretch of
rows to the model that suits it, and to merge two clusters, for as long as a merge gains anything.
"""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.composition.memory import resident
from pycasp.deferral import resolved
from pycasp.specializers.arguments import Indices, Intervals, real_array, whole_number
from pycasp.specializers.gmm.model import GMM, score_many, train_many
from pycasp.specializers.rows import Matrix, Rows, count_rows, gather, precision

_PAIRS_AT_ONCE = 3  # From the thesis.
_FIRST_RESEGMENTATIONS = 2


class Cluster(NamedTuple):
    """Some rows, and the model that was trained on them."""

    model: GMM
    intervals: Intervals
    """(n, 2): the rows [start, stop) of each stretch."""
    log_likelihood: float

    @property
    def n_rows(self) -> int:
        return count_rows(self.intervals)


def bic_gain(first: Cluster, second: Cluster, merged: Cluster) -> float:
    """Half the fall in the Bayesian information criterion that a merge brings.

    If the merged model has as many Gaussians as the two together, the penalty for parameters
    cancels, and there is no threshold to tune (Ajmera and Wooters, 2003).
    """
    a, b, both = (
        sum(map(np.size, each.model.get_parameters())) for each in (first, second, merged)
    )
    gain = merged.log_likelihood - first.log_likelihood - second.log_likelihood
    return gain + (a + b - both) / 2 * math.log(merged.n_rows)


def concatenated(first: Cluster, second: Cluster) -> tuple[Any, Any, Any]:
    """The parameters of a model with all the Gaussians of both, weighted by their rows."""
    p, q = first.model.get_parameters(), second.model.get_parameters()
    counts = np.append(p.weights * first.n_rows, q.weights * second.n_rows)
    return counts / counts.sum(), np.vstack([p.means, q.means]), np.vstack([p.covars, q.covars])


def n_distinct(rows: NDArray[Any], at_most: int) -> int:
    """How many centres or Gaussians the rows can bear. Digital silence and tones repeat theirs."""
    seen = set()
    for row in rows:
        seen.add(tuple(row.tolist()))
        if len(seen) == at_most:
            break
    return len(seen)


class _Merge(NamedTuple):
    gain: float
    pair: tuple[int, int]
    merged: Cluster


class Agglomerative:
    """Finds the sources in a sequence of rows, such as the voices in a recording's frames.

    It cuts the rows into `n_clusters` equal parts, each with a diagonal GMM of `n_components`. A
    row belongs to the model that most rows within a window of `vote_rows` prefer. Each training
    takes `em_iters` steps. With many more, a model would never give up its wrong rows.

    `merge(first, second)` gives the (weights, means, covars) from which two clusters' joint model
    is trained, and `criterion(first, second, merged)` says what that gains. Merging goes on while
    the gain is above 0, but leaves from `min_clusters` to `max_clusters`.
    """

    def __init__(
        self,
        n_clusters: int = 16,
        n_components: int = 5,
        *,
        min_clusters: int = 1,
        max_clusters: int | None = None,
        criterion: Callable[[Cluster, Cluster, Cluster], float] = bic_gain,
        merge: Callable[[Cluster, Cluster], tuple[ArrayLike, ArrayLike, ArrayLike]] = concatenated,
        vote_rows: int = 200,
        em_iters: int = 3,
        variance_floor: float = 1e-6,
        backend: str | None = None,
    ) -> None:
        self._min = whole_number("min_clusters", min_clusters, 1)
        self._max = whole_number(
            "max_clusters", sys.maxsize if max_clusters is None else max_clusters, self._min
        )
        self._n_clusters = whole_number("n_clusters", n_clusters, self._min)
        self._n_components = whole_number("n_components", n_components, 1)
        self._vote_rows = whole_number("vote_rows", vote_rows, 1)
        self._em_iters = whole_number("em_iters", em_iters, 1)
        for name, function in {"criterion": criterion, "merge": merge}.items():
            if not callable(function):
                raise ValueError(f"{name} must be a function of clusters, not {function!r}.")
        self._criterion, self._merge = criterion, merge
        self._options: dict[str, Any] = {"variance_floor": variance_floor, "backend": backend}
        GMM(1, 1, **self._options)  # It checks them.
        self._clusters: list[Cluster] = []

    def __repr__(self) -> str:
        return f"Agglomerative(n_clusters={self._n_clusters}, n_components={self._n_components})"

    @property
    def clusters(self) -> list[Cluster]:
        """What the last training found. Their intervals cover its rows."""
        return list(self._clusters)

    def train(self, X: ArrayLike) -> Indices:
        """Cluster (N, D) rows that are in order of time. Returns each one's cluster, by number."""
        x = real_array("X", resolved(X))
        x = np.require(x, precision(x.dtype), "C")
        if (n_rows := Rows.check(x, None).count) < self._n_clusters or x.ndim != 2:
            raise ValueError(
                f"Cannot start {self._n_clusters} clusters from X of the shape {x.shape}. Pass an "
                "array of more rows, or lower n_clusters."
            )
        with resident(x):  # On a GPU, only intervals and models are sent after this.
            parts = _intervals(np.arange(n_rows) * self._n_clusters // n_rows).values()
            most = min(self._n_components, n_rows // self._n_clusters)
            models = [
                GMM(n_distinct(gather(x, own), most), x.shape[1], **self._options) for own in parts
            ]
            clusters = self._trained(x, models, list(parts))
            for _ in range(_FIRST_RESEGMENTATIONS):
                clusters = self._resegmented(x, clusters)
            while len(clusters := self._resegmented(x, clusters)) > self._min:
                gain, pair, merged = self._best_merge(x, clusters)
                if not gain > 0 and len(clusters) <= self._max:
                    break
                clusters = [merged, *(each for k, each in enumerate(clusters) if k not in pair)]

        self._clusters, labels = clusters, np.empty(n_rows, np.int64)
        for k, cluster in enumerate(clusters):
            for start, stop in cluster.intervals:
                labels[start:stop] = k
        return labels

    def _trained(self, x: Matrix, models: list[GMM], intervals: list[Intervals]) -> list[Cluster]:
        totals = resolved(train_many(models, x, intervals, max_em_iters=self._em_iters))
        return list(map(Cluster, models, intervals, totals.tolist()))

    def _resegmented(self, x: Matrix, clusters: list[Cluster]) -> list[Cluster]:
        """Give each row to the model that most of its neighbours prefer, and train on the result.

        A cluster that wins no rows is dropped, unless that would leave too few.
        """
        models = [cluster.model for cluster in clusters]
        if len(models) == 1:
            return self._trained(x, models, [np.array([[0, len(x)]])])
        votes = resolved(score_many(models, x)).argmax(axis=0) == np.arange(len(models))[:, None]
        # Each model's votes in a sliding window are a difference of its running total.
        half = min(self._vote_rows // 2, len(x))
        totals = np.pad(votes, [(0, 0), (half + 1, half)]).cumsum(axis=1, dtype=np.int32)
        shares = _intervals((totals[:, 2 * half + 1 :] - totals[:, : len(x)]).argmax(axis=0))
        if len(shares) < self._min:
            return clusters
        return self._trained(x, [models[k] for k in shares], list(shares.values()))

    def _best_merge(self, x: Matrix, clusters: list[Cluster]) -> _Merge:
        """Try the pairs a few at a time, closest first, and stop at the first few with a gain."""
        pairs, tried = _pairs_by_divergence([each.model for each in clusters]), list[_Merge]()
        for first in range(0, len(pairs), _PAIRS_AT_ONCE):
            parts = [(clusters[j], clusters[k]) for j, k in pairs[first : first + _PAIRS_AT_ONCE]]
            starts = [self._merge(*both) for both in parts]
            models = [GMM(np.size(each[0]), x.shape[1], each, **self._options) for each in starts]
            merged = self._trained(
                x, models, [np.vstack([a.intervals, b.intervals]) for a, b in parts]
            )
            for pair, both, joint in zip(pairs[first:], parts, merged, strict=False):
                tried.append(_Merge(float(self._criterion(*both, joint)), pair, joint))
            if (best := max(tried, key=lambda merge: merge.gain)).gain > 0:
                break
        return best


def _intervals(labels: Indices) -> dict[int, Intervals]:
    """The stretches of each label that occurs, in the labels' order."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    stretches, owners = (
        np.column_stack([starts, np.append(starts[1:], len(labels))]),
        labels[starts],
    )
    return {k: stretches[owners == k] for k in sorted(set(owners.tolist()))}


def _pairs_by_divergence(models: list[GMM]) -> list[tuple[int, int]]:
    """Every pair, closest first by symmetric Kullback-Leibler divergence.

    The unscented transform replaces each Gaussian by 2 D points with the same mean and variances.
    The expectation of ln p - ln q under p is then a short weighted sum.
    """
    parameters = [model.get_parameters() for model in models]
    weights, means, covars = map(np.concatenate, zip(*parameters, strict=True))
    D = means.shape[1]
    points = means.astype(np.float32).repeat(2 * D, axis=0)
    steps = np.sqrt(D * covars)[:, None] * [[1], [-1]]
    points.reshape(-1, 2, D * D)[..., :: D + 1] = means[:, None] + steps  # Each moves on one axis.
    by_gaussian = resolved(score_many(models, points)).reshape(len(models), -1, 2 * D).mean(axis=2)

    # expected[q, p] is the expectation of ln q under p.
    starts = np.cumsum([0, *(model.n_components for model in models[:-1])])
    expected = np.add.reduceat(by_gaussian * weights, starts, axis=1)
    divergence = expected.diagonal() - expected
    pairs = itertools.combinations(range(len(models)), 2)
    return sorted(pairs, key=lambda pair: divergence[pair] + divergence.T[pair])
