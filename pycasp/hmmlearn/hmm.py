"""Subclasses that replace every pass over the data, and leave the rest to hmmlearn.

hmmlearn also takes over for a model that is degenerate, such as one with a variance of 0, and for a
subclass with emissions of its own. The answers are then its own.
"""

import contextlib
import math
from typing import Any

import numpy as np
from hmmlearn import _hmmc, base, hmm
from numpy.typing import NDArray
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from pycasp import backends
from pycasp.sklearn import KMeans
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.gmm.covariance import type_of
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.records import Parameters, Statistics
from pycasp.specializers.hmm.trellis import Sequences, Trellis

Stats = dict[str, Any]

_N_INIT = 10  # As hmmlearn's k-means has.
_LEAST_SCALED = math.log(1e-300)  # Under this, its "scaling" raises an error that callers expect.
# What hmmlearn's manual has subclasses override, and the kernels would pass over.
_HOOKS = (
    *("_compute_likelihood", "_compute_log_likelihood", "_accumulate_sufficient_statistics"),
    *("_compute_log_weighted_gaussian_densities", "_estep_begin"),
)


class _Compiled(base.BaseHMM):  # type: ignore[misc]
    _original: type

    def _gaussians(self) -> Parameters:
        """Each array has the states on its first axis, and their components on the second."""
        raise NotImplementedError

    def _add_emissions(self, stats: Stats, found: Statistics) -> None:
        raise NotImplementedError

    def _do_estep(self, X: NDArray[Any], lengths: Any) -> tuple[Stats, float]:
        sequences = self._sequences(X, lengths)
        found = sequences and sequences.expect(self._trellis())
        if not (found and np.isfinite(found.log_likelihood)):
            return super()._do_estep(X, lengths)  # type: ignore[no-any-return]
        stats = self._initialize_sufficient_statistics()
        stats["nobs"] += len(lengths)
        stats["start"] += found.starts * ("s" in self.params)
        stats["trans"] += found.transitions * ("t" in self.params)
        self._add_emissions(stats, found.emissions)
        return stats, found.log_likelihood

    def _score(self, X: Any, lengths: Any = None, *, compute_posteriors: bool) -> Any:
        if sequences := self._sequences(X := self._checked(X), lengths):
            posteriors = np.empty((len(X) * compute_posteriors, self.n_components))
            total = sequences.score(self._trellis(), posteriors if compute_posteriors else None)
            if np.isfinite(total):
                return total, posteriors
        return super()._score(X, lengths, compute_posteriors=compute_posteriors)

    def decode(self, X: Any, lengths: Any = None, algorithm: str | None = None) -> Any:
        """The log probability of the likeliest states, and those states."""
        X, algorithm = self._checked(X), algorithm or self.algorithm
        if algorithm == "map":
            posteriors = self.predict_proba(X, lengths)
            return posteriors.max(axis=1).sum(), posteriors.argmax(axis=1)
        if algorithm != "viterbi" or not (sequences := self._sequences(X, lengths)):
            return super().decode(X, lengths, algorithm)
        found = [
            _hmmc.viterbi(self.startprob_, self.transmat_, each)
            for each in sequences.emissions(self.n_components)
        ]
        return sum(total for total, _ in found), np.concatenate([path for _, path in found])

    def _checked(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self, "startprob_")
        self._check()
        return check_array(X)  # type: ignore[no-any-return]

    def _trellis(self) -> Trellis:
        ones = np.ones(self.n_components)
        return Trellis.of(self.transmat_, self.startprob_, ones, ones.astype(np.int64))

    def _sequences(self, X: NDArray[Any], lengths: Any) -> Sequences | None:
        """None if hmmlearn should do the work, or refuse it."""
        own, bounds = type(self), _bounds(len(X), lengths)
        is_usual = all(getattr(own, name, 0) is getattr(self._original, name, 0) for name in _HOOKS)
        if bounds is None or not is_usual or self.implementation not in ("log", "scaling"):
            return None
        with contextlib.suppress(ValueError):
            weights, means, covars = (
                each.swapaxes(0, 1).reshape(-1, *each.shape[2:]).astype(np.float64)
                for each in self._gaussians()
            )
            chances = weights, self.startprob_, self.transmat_
            is_valid = all(np.isfinite(each).all() for each in (*chances, means, covars))
            is_valid &= all(each.min() >= 0 for each in chances)
            if is_valid and means.shape == (len(covars), X.shape[1]) == (
                len(weights),
                covars.shape[-1],
            ):
                params = Parameters(weights, means, type_of(covars).checked(covars))
                found = Sequences(backends.select_host("HMM"), X, bounds, Mixtures.of(params, 0))
                underflows = (
                    self.implementation == "scaling" and found.lowest_peak() < _LEAST_SCALED
                )
                return None if underflows else found
        return None

    def _k_means(self, X: NDArray[Any], n_clusters: int) -> KMeans:
        return KMeans(n_clusters, random_state=self.random_state, n_init=_N_INIT).fit(X)

    def _full_covariance(self, X: NDArray[Any]) -> Doubles:
        return np.asarray(np.atleast_2d(np.cov(X.T)) + self.min_covar * np.eye(X.shape[1]))

    def _first_covariance(self, X: NDArray[Any]) -> Doubles:
        """That of all the rows, in the form that one Gaussian of this model has."""
        whole = self._full_covariance(X)
        forms = {"spherical": whole.mean(), "diag": whole.diagonal()}
        return np.array(forms.get(self.covariance_type, whole))


def _bounds(n_rows: int, lengths: Any) -> Indices | None:
    """Where each sequence starts, and then the end. It is None unless the lengths are sound."""
    given = np.asarray([n_rows] if lengths is None else lengths)
    is_sound = given.ndim == 1 and given.dtype.kind in "iu" and given.min(initial=1) > 0
    bounds = np.append(0, given.cumsum(dtype=np.int64)) if is_sound else None
    return bounds if bounds is not None and bounds[-1] == n_rows else None


class GaussianHMM(_Compiled, hmm.GaussianHMM):  # type: ignore[misc]
    """`hmmlearn.hmm.GaussianHMM`, with its k-means and Baum-Welch on PyCASP's kernels.

    Its parameters, attributes and methods are hmmlearn's, and are documented there.
    """

    _original = hmm.GaussianHMM

    def _init(self, X: NDArray[Any], lengths: Any = None) -> None:
        base.BaseHMM._init(self, X, lengths)
        if self._needs_init("m", "means_"):
            self.means_ = self._k_means(X, self.n_components).cluster_centers_
        if self._needs_init("c", "covars_"):
            one = self._first_covariance(X)
            self.covars_ = one if self.covariance_type == "tied" else [one] * self.n_components

    def _gaussians(self) -> Parameters:
        (K, D), covars = self.means_.shape, self._covars_
        if self.covariance_type in ("spherical", "diag"):
            covars = np.broadcast_to(covars.reshape(K, -1), (K, D))
        else:
            covars = np.broadcast_to(covars, (K, D, D))
        return Parameters(np.ones((K, 1)), self.means_[:, None], covars[:, None])

    def _add_emissions(self, stats: Stats, found: Statistics) -> None:
        first, second = found._about(np.zeros_like(found.origin))
        if "m" in self.params:
            stats["post"] += found.counts
            stats["obs"] += first
        if "c" in self.params:
            stats["obs**2" if second.ndim == 2 else "obs*obs.T"] += second


class GMMHMM(_Compiled, hmm.GMMHMM):  # type: ignore[misc]
    """`hmmlearn.hmm.GMMHMM`, with its k-means and Baum-Welch on PyCASP's kernels.

    Its parameters, attributes and methods are hmmlearn's, and are documented there.
    """

    _original = hmm.GMMHMM

    def _init(self, X: NDArray[Any], lengths: Any = None) -> None:
        base.BaseHMM._init(self, X, lengths)
        self._init_covar_priors()
        self._fix_priors_shape()
        K, M = self.n_components, self.n_mix
        if self._needs_init("w", "weights_"):
            self.weights_ = np.full((K, M), 1 / M)
        if self._needs_init("m", "means_"):
            self.means_ = self._first_means(X)
        if self._needs_init("c", "covars_"):
            one, count = (
                self._first_covariance(X),
                (K,) if self.covariance_type == "tied" else (K, M),
            )
            self.covars_ = np.broadcast_to(one, (*count, *one.shape)).copy()

    def _first_means(self, X: NDArray[Any]) -> Doubles:
        """k-means within each state's own cluster. One that has too few rows gets random means."""
        states, means = self._k_means(X, self.n_components), []
        for k in range(self.n_components):
            if len(own := X[states.labels_ == k]) >= self.n_mix:
                means.append(self._k_means(own, self.n_mix).cluster_centers_)
            else:
                spread = self._full_covariance(X)
                centre = states.cluster_centers_.mean(axis=0)
                means.append(np.random.multivariate_normal(centre, spread, self.n_mix))  # noqa: NPY002
        return np.stack(means)

    def _gaussians(self) -> Parameters:
        shape, covars = self.means_.shape, self.covars_
        if self.covariance_type == "spherical":
            covars = np.broadcast_to(covars[:, :, None], shape)
        elif self.covariance_type == "tied":
            covars = np.broadcast_to(covars[:, None], (*shape, shape[-1]))
        return Parameters(self.weights_, self.means_, covars)

    def _add_emissions(self, stats: Stats, found: Statistics) -> None:
        def by_state(values: Doubles) -> Doubles:
            return values.reshape(self.n_mix, -1, *values.shape[1:]).swapaxes(0, 1)

        stats["post_mix_sum"] += by_state(found.counts)
        stats["post_sum"] += by_state(found.counts).sum(axis=1)
        if "m" in self.params:
            stats["m_n"] += by_state(found._about(np.zeros_like(found.origin))[0])
        if "c" in self.params:
            second = by_state(
                found._about(self.means_.swapaxes(0, 1).reshape(found.origin.shape))[1]
            )
            summed = {"spherical": 2, "tied": 1}.get(self.covariance_type, ())
            stats["c_n"] += second.sum(axis=summed)
