"""KMeans: scikit-learn's seeds, stopping rule and refilling of empty clusters, on our kernels."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from pycasp import backends, limits
from pycasp.specializers.arguments import Doubles, Indices, greatest_weight
from pycasp.specializers.kmeans.model import Lloyd, Step, kmeans_plusplus, n_trials
from pycasp.specializers.kmeans.sparse import SparseLloyd
from pycasp.specializers.rows import Rows

_Base: Any = cluster.KMeans
_ACCEPTED = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "order": "C"}
_ROUNDING = 16  # Units in the last place, by which the mean of the same rows may move.

# Programs filter warnings by their text, so these are scikit-learn's words.
_COINCIDE = (
    "Number of distinct clusters ({}) found smaller than n_clusters ({}). Possibly due to "
    "duplicate points in X."
)


class KMeans(_Base):  # type: ignore[misc]
    """`sklearn.cluster.KMeans`, with k-means++ and Lloyd's algorithm on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KMeans":
        self._validate_params()
        X = validate_data(self, X, accept_large_sparse=False, **_ACCEPTED)
        self._check_params_vs_input(X[: self.n_clusters])  # Given all, it takes their variance.
        limits.check_model(self.n_clusters, X.shape[1])
        random_state, best = check_random_state(self.random_state), None
        data = Clustering(X, sample_weight, self.n_clusters)
        self._tol, self._n_threads = self.tol * data.variance, data.backend.threads
        for _ in range(self._n_init):
            run = data.run(self._seeds(data, random_state), self.max_iter, self._tol, self.verbose)
            if best is None or (run.inertia < best.inertia and not run.groups_as(best)):
                best = run

        assert best is not None
        warn_if_coincident(best.labels, self.n_clusters)
        self.cluster_centers_ = np.ascontiguousarray(best.centres, X.dtype)
        self.labels_, self.inertia_ = best.labels.astype(np.int32), best.inertia
        self.n_iter_, self._n_features_out = best.n_steps, self.n_clusters
        return self

    def predict(self, X: Any) -> NDArray[np.int32]:
        data, centres = self._checked(X, None)
        return data.lloyd.predict(centres).astype(np.int32)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        data, centres = self._checked(X, sample_weight)
        return -data.lloyd.step(centres).inertia

    def _checked(self, X: Any, sample_weight: Any) -> tuple["Clustering", Doubles]:
        check_is_fitted(self)
        X = validate_data(self, X, accept_large_sparse=False, reset=False, **_ACCEPTED)
        centres = check_array(self.cluster_centers_, dtype=np.float64, order="C")
        if centres.shape[1] != X.shape[1]:
            raise ValueError(
                f"cluster_centers_ has {centres.shape[1]} columns, but X has {X.shape[1]}."
            )
        return Clustering(X, sample_weight, len(centres)), centres

    def _seeds(self, data: "Clustering", random_state: np.random.RandomState) -> Doubles:
        X, M, init = data.X, self.n_clusters, self.init
        if isinstance(init, str) and init == "k-means++":
            return data.take(data.kmeans_plusplus(random_state))
        if isinstance(init, str):
            shares = data.weights / data.weights.sum()
            return data.take(random_state.choice(X.shape[0], M, replace=False, p=shares))
        origin = 0
        if callable(init):  # scikit-learn shows it dense rows about their mean.
            origin = 0 if data.is_sparse else X.mean(axis=0)
            init = init(X - origin, M, random_state=random_state)
        centres = check_array(init, dtype=X.dtype, order="C")
        self._validate_center_shape(X, centres)
        return np.asarray(centres + origin, np.float64)


class Run(NamedTuple):
    centres: Doubles
    labels: Indices
    inertia: float
    n_steps: int

    def groups_as(self, other: "Run") -> bool:
        """Whether they differ only in how they number the clusters."""
        renumbered = np.zeros(len(self.centres), np.int64)
        renumbered[self.labels] = other.labels
        return bool((renumbered[self.labels] == other.labels).all())


class Clustering:
    """Dense or sparse rows that scikit-learn has checked, for any number of runs."""

    def __init__(self, X: Any, sample_weight: Any, n_clusters: int) -> None:
        self.is_sparse, self._n_clusters = scipy.sparse.issparse(X), n_clusters
        self.weights = _check_sample_weight(sample_weight, X, dtype=X.dtype)
        self.lloyd: Lloyd | SparseLloyd
        if self.is_sparse:
            self.X, self.backend = _canonical(X), backends.select_host("KMeans")
            greatest_weight(weights := self.weights.astype(np.float64))
            self.lloyd = SparseLloyd(self.backend, self.X, weights)
        else:
            self.X, self.backend = X, backends.select("KMeans")
            given = None if sample_weight is None else self.weights
            self.lloyd = Lloyd(self.backend, Rows.check(X, None, ..., given), n_clusters)

    @property
    def variance(self) -> float:
        """The mean of the columns' variances. Weights play no part in it."""
        X, (N, D) = self.X, map(int, self.X.shape)
        if self.is_sparse:
            means = np.bincount(X.indices, X.data, D) / N
            return max(float(np.square(X.data).sum() / N - np.square(means).sum()), 0) / D
        lloyd = Lloyd(self.backend, Rows.check(X, None), 1)
        return lloyd.step(lloyd.step(self.take([0])).means).inertia / (N * D)

    def take(self, rows: Any) -> Doubles:
        return np.asarray(self.X[rows].toarray() if self.is_sparse else self.X[rows], np.float64)

    def kmeans_plusplus(self, random_state: np.random.RandomState) -> Indices:
        """The rows that scikit-learn's would choose, from the same random numbers."""
        X, M = self.X, self._n_clusters
        uniforms = np.full((M, n_trials(M)), random_state.random_sample())
        uniforms[1:] = random_state.random_sample(uniforms[1:].shape)
        if isinstance(self.lloyd, SparseLloyd):
            return self.lloyd.kmeans_plusplus(uniforms)
        chosen = kmeans_plusplus(self.backend, X, self.weights / self.weights.max(), uniforms)
        return chosen.clip(0)  # When no distinct row is left, it repeats the first.

    def run(self, centres: Doubles, max_steps: int, min_shift: float, verbose: int = 0) -> Run:
        """Until the centres' squared shifts add up to `min_shift` or less, or no label changes."""
        say = print if verbose else lambda text: None
        say("Initialization complete")
        earlier, step = None, self.lloyd.step(centres)
        for number in range(max_steps):
            say(f"Iteration {number}, inertia {step.inertia}.")
            means = step.means if step.counts.all() else self._refilled(centres, step)
            shift = _squared_length(means - centres)
            is_strict = (verbose or shift > min_shift) and self._is_fixed(earlier, centres, shift)
            if is_strict:
                say(f"Converged at iteration {number}: strict convergence.")
                break
            earlier, centres, step = centres, means, self.lloyd.step(means)
            if shift <= min_shift:
                reason = f"center shift {shift} within tolerance {min_shift}"
                say(f"Converged at iteration {number}: {reason}.")
                break
        return Run(centres, self.lloyd.predict(centres), step.inertia, number + 1)

    def _is_fixed(self, earlier: Doubles | None, centres: Doubles, shift: float) -> bool:
        """Whether both give the same labels, which is looked into once only rounding moves them."""
        noise = (_ROUNDING * float(np.finfo(self.X.dtype).eps)) ** 2 * _squared_length(centres)
        if earlier is None or shift > noise:
            return False
        return np.array_equal(self.lloyd.predict(earlier), self.lloyd.predict(centres))

    def _refilled(self, centres: Doubles, step: Step) -> Doubles:
        """The means, once each empty cluster has taken one of the rows that lie farthest out."""
        labels, empty = self.lloyd.predict(centres), np.flatnonzero(step.counts == 0)
        if isinstance(self.lloyd, SparseLloyd):
            distances = self.lloyd.distances(centres)
        else:
            distances = np.square(self.X - centres.astype(self.X.dtype)[labels]).sum(axis=1)
        counts, means = step.counts.copy(), step.means.copy()
        if distances.max() > 0:
            farthest = distances.argpartition(-len(empty))[::-1][: len(empty)]
            for m, i, row in zip(empty, farthest, self.take(farthest), strict=True):
                donor, weight = labels[i], self.weights[i]
                counts[donor] -= weight
                if counts[donor] > 0:
                    means[donor] += (means[donor] - row) * (weight / counts[donor])
                counts[m], means[m] = weight, row
        means[counts <= 0] = means[counts.argmax()]
        return means


def warn_if_coincident(labels: Indices, n_clusters: int) -> None:
    if (n_found := np.count_nonzero(np.bincount(labels))) < n_clusters:
        warnings.warn(_COINCIDE.format(n_found, n_clusters), ConvergenceWarning, stacklevel=3)


def _squared_length(array: Doubles) -> float:
    return float(np.einsum("md,md->", array, array))


def _canonical(X: Any) -> Any:
    """SciPy trusts the indices that a matrix was made with, and a kernel must not."""
    X = scipy.sparse.csr_array((X.data, X.indices, X.indptr), X.shape)
    X.check_format(full_check=True)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X
