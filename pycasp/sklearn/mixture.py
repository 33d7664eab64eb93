"""scikit-learn's two mixtures. Their only state is its own attributes, which users may set.

A tied covariance is a full one that every component repeats, and a spherical one is a diagonal one
whose variances are equal. So all four covariance types run on the GMM's two kernels.

The Bayesian mixture uses variational inference, as in chapter 10.2 of Bishop (2006). Its E-step is
a plain GMM's but for the weights, which are expectations of logarithms and do not add up to 1. So
it runs on the same kernels, and only the M-step and the lower bound are its own.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, digamma, gammaln
from sklearn import cluster, config_context, mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pycasp import backends, limits
from pycasp.backends.threads import blas_threads
from pycasp.sklearn.cluster import Clustering, warn_if_coincident
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm import em
from pycasp.specializers.gmm.covariance import DIAGONAL, FULL, Covariance, Factors
from pycasp.specializers.gmm.mixtures import Mixtures, members
from pycasp.specializers.gmm.records import Parameters, Statistics
from pycasp.specializers.rows import Rows

_TINY = 1e-300
_PRIOR_COUNT = 10 * np.finfo(np.float64).eps  # scikit-learn gives each component this much of 0.

Moments = tuple[Doubles, Doubles, Doubles]
"""Each component's own count, mean and covariance."""

_Self = TypeVar("_Self", bound="_Regularised")


# The maximum-likelihood M-step


class _MStep(NamedTuple):
    """scikit-learn's M-step, for one covariance type."""

    covariance_type: str
    reg_covar: float

    @property
    def form(self) -> Covariance:
        return FULL if self.covariance_type in ("full", "tied") else DIAGONAL

    def expanded(self, array: Any, shape: tuple[int, ...]) -> Doubles:
        """From scikit-learn's shape for covariances to the kernels', for means of this shape."""
        array = np.asarray(array, np.float64)
        array = array[:, None] if self.covariance_type == "spherical" else array
        return np.broadcast_to(array, (shape[0], *self.form.shape(shape[1])))

    def packed(self, array: Doubles) -> Doubles:
        """From the kernels' shape for covariances to scikit-learn's."""
        if self.covariance_type == "tied":
            return np.asarray(array[0])
        return array[:, 0] if self.covariance_type == "spherical" else array

    def pooled(self, counts: Doubles, means: Doubles, covars: Doubles) -> Moments:
        """The moments, with covariances of this type that have `reg_covar` added."""
        padded = counts + _PRIOR_COUNT
        if self.covariance_type == "tied":
            shared = np.einsum("m,mjk->jk", padded / padded.sum(), covars)
            covars = self.expanded(shared, means.shape)
        elif self.covariance_type == "spherical":
            covars = self.expanded(covars.mean(axis=1), means.shape)
        covars = covars + self.form.uncorrelated(np.full(means.shape[1], self.reg_covar))
        return padded, means * (counts / padded)[:, None], covars

    def estimate(self, counts: Doubles, means: Doubles, covars: Doubles) -> "_Regularised":
        counts, means, covars = self.pooled(counts, means, covars)
        return _Regularised(Parameters(counts / counts.sum(), means, covars), self).checked()


class _Regularised(Mixtures):
    """One mixture. Where PyCASP's own keep variances above a floor, this adds to them."""

    bound: float
    """After an M-step: the lower bound by which scikit-learn judges that step."""

    def __init__(self, params: Parameters, m_step: _MStep) -> None:
        super().__init__(params, np.empty((0, 1)), [len(params.weights)])
        self.m_step, self.is_singular = m_step, False

    @classmethod
    def from_attributes(cls, model: Any) -> "_Regularised":
        params, factors = _restored(model, model.weights_)
        mixtures = cls(params, _MStep(model.covariance_type, model.reg_covar))
        mixtures.factors = factors
        return mixtures

    def attributes(self, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        (weights, means, covars), packed = self.params, self.m_step.packed
        roots = self.factors.scale * 2**0.5
        if self.form is FULL:
            roots = roots.swapaxes(1, 2)
        arrays = {
            "weights_": weights,
            "means_": means,
            "covariances_": packed(covars),
            "precisions_cholesky_": packed(roots),
            "precisions_": packed(roots @ roots.swapaxes(1, 2) if self.form is FULL else roots**2),
        }
        return {name: np.array(array, dtype, order="C") for name, array in arrays.items()}

    def checked(self: _Self) -> _Self:
        """Mends covariances that are not definite. With any `reg_covar`, rounding is to blame."""
        if not self._is_definite():
            floors = np.full((self.sizes[0], 1), max(self.m_step.reg_covar, _TINY**0.25))
            self.params = self.params._replace(covars=self.form.floored(self.params.covars, floors))
            self.is_singular = not self.m_step.reg_covar
        return self

    def maximised(self, stats: Statistics, mean_weight: float = 1.0) -> "_Regularised":
        estimate = self.m_step.estimate(*self.moments(stats))
        estimate.bound = stats.log_likelihood / stats.n_rows
        return estimate

    def moments(self, stats: Statistics) -> Moments:
        counts = np.maximum(stats.counts, _TINY)[:, None]
        offsets = stats.first / counts
        covars = self.form.covariances(stats.second, counts, offsets)
        return stats.counts, stats.origin + offsets, covars

    def _is_definite(self) -> bool:
        if self.form is DIAGONAL:
            return bool(self.params.covars.min() > _TINY)
        try:
            return bool(self.factors.scale.size)
        except np.linalg.LinAlgError:
            return False


def _restored(model: Any, weights: Any) -> tuple[Parameters, Factors]:
    """A model's parameters. As in scikit-learn, covariances come from `precisions_cholesky_`."""
    m_step = _MStep(model.covariance_type, model.reg_covar)
    weights, means = (np.asarray(a, np.float64) for a in (weights, model.means_))
    if means.ndim != 2 or weights.shape != means.shape[:1]:
        raise ValueError(
            f"weights_ has the shape {weights.shape} and means_ {means.shape}, but they need "
            "one number and one row for each component."
        )
    roots = m_step.expanded(model.precisions_cholesky_, means.shape)
    if m_step.form is DIAGONAL:
        return Parameters(weights, means, covars := roots**-2), DIAGONAL.factors(covars)
    inverse = np.linalg.inv(roots)
    params = Parameters(weights, means, inverse.swapaxes(1, 2) @ inverse)
    if np.tril(roots, -1).any():  # One that a user has set may be the other triangle.
        return params, FULL.factors(params.covars)
    return params, FULL.factors_from(roots.swapaxes(1, 2), params.covars)


def _moments_of(X: NDArray[Any], labels: NDArray[Any], M: int, form: Covariance) -> Moments:
    counts, means = np.zeros(M), np.zeros((M, X.shape[1]))
    covars = np.zeros((M, *form.shape(X.shape[1])))
    with blas_threads(1):
        for m, own in enumerate(members(labels, M)):
            if len(own):
                x, shares = X.take(own, axis=0), np.full(len(own), 1 / len(own))
                (means[m],), (covars[m],) = form.moments(x, shares, np.zeros(1, np.int64))
                counts[m] = len(own)
    return counts, means, covars


# The variational M-step


class _Posterior(NamedTuple):
    """The variational posterior of each component, besides its mean and covariance."""

    concentrations: Doubles
    """(M,) of a Dirichlet distribution, or (2, M) of a Dirichlet process's beta distributions."""
    mean_precisions: Doubles
    degrees: Doubles
    """The degrees of freedom."""

    def weights(self) -> Doubles:
        """The expectations of the weights."""
        shares = self.concentrations
        if shares.ndim == 2:  # Each takes a share of the stick that the earlier ones have left.
            taken, left = shares / shares.sum(axis=0)
            shares = taken * np.append(1, left[:-1].cumprod())
        return np.asarray(shares / shares.sum())

    def log_weights(self) -> Doubles:
        """The expectations of the weights' logarithms."""
        logs = digamma(self.concentrations) - digamma(self.concentrations.sum(axis=0))
        return np.asarray(logs if logs.ndim == 1 else logs[0] + np.append(0, logs[1, :-1].cumsum()))

    def log_normaliser(self) -> float:
        """The log normaliser of the weights' distribution."""
        if self.concentrations.ndim == 2:
            return -float(betaln(*self.concentrations).sum())
        return float(gammaln(self.concentrations.sum()) - gammaln(self.concentrations).sum())


class _Prior:
    """A model's prior, once scikit-learn has checked its parameters and filled in defaults."""

    def __init__(self, model: Any) -> None:
        self.m_step = _MStep(model.covariance_type, model.reg_covar)
        self._is_process = model.weight_concentration_prior_type == "dirichlet_process"
        self._concentration = model.weight_concentration_prior_
        self._mean, self._mean_precision = model.mean_prior_, model.mean_precision_prior_
        self._covariance, self._degrees = model.covariance_prior_, model.degrees_of_freedom_prior_

    def estimate(self, counts: Doubles, means: Doubles, covars: Doubles) -> "_Variational":
        """The posterior, from each component's own count, mean and covariance."""
        m_step, outer = self.m_step, self.m_step.form.outer
        counts, means, covars = m_step.pooled(counts, means, covars)
        concentrations = self._concentration + counts
        if self._is_process:
            later = np.append(counts[:0:-1].cumsum()[::-1], 0)
            concentrations = np.array([1 + counts, self._concentration + later])
        precisions, offsets = self._mean_precision + counts, means - self._mean
        means = self._mean + offsets * (counts / precisions)[:, None]

        shrunk = offsets * (self._mean_precision / precisions)[:, None]
        scatters = ((covars + outer(shrunk, offsets)).T * counts).T
        if m_step.covariance_type == "tied":
            scatters, counts = scatters.mean(axis=0), np.full(len(counts), counts.mean())
        elif m_step.covariance_type == "spherical":
            scatters = scatters.mean(axis=1)
        degrees = self._degrees + counts
        covars = (m_step.expanded(self._covariance + scatters, means.shape).T / degrees).T
        posterior = _Posterior(concentrations, precisions, degrees)
        params = Parameters(posterior.weights(), means, np.ascontiguousarray(covars))
        return _Variational(params, self, posterior).checked()


class _Variational(_Regularised):
    """A posterior. Its parameters are the expected weights and means, and the expected precisions'
    inverses."""

    def __init__(self, params: Parameters, prior: _Prior, posterior: _Posterior) -> None:
        super().__init__(params, prior.m_step)
        self._prior, self._posterior = prior, posterior

    @classmethod
    def from_attributes(cls, model: Any) -> "_Variational":
        names = "weight_concentration_", "mean_precision_", "degrees_of_freedom_"
        concentrations, *others = (np.asarray(getattr(model, name), float) for name in names)
        M = concentrations.shape[-1]
        posterior = _Posterior(concentrations, *(np.broadcast_to(each, M) for each in others))
        params, factors = _restored(model, posterior.weights())
        mixtures = cls(params, _Prior(model), posterior)
        mixtures.factors = factors
        return mixtures

    def attributes(self, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        concentrations, precisions, degrees = (a.astype(dtype) for a in self._posterior)
        is_tied, is_process = self.m_step.covariance_type == "tied", concentrations.ndim == 2
        own: dict[str, Any] = {
            "weight_concentration_": tuple(concentrations) if is_process else concentrations,
            "mean_precision_": precisions,
            "degrees_of_freedom_": degrees[0] if is_tied else degrees,
        }
        return super().attributes(dtype) | own

    @cached_property
    def log_weights(self) -> Doubles:
        """The expected log weights, less a term for the uncertainty of each mean and precision."""
        D, (_, precisions, degrees) = self.params.means.shape[1], self._posterior
        uncertainty = digamma(self._halves).sum(axis=0) + D * (np.log(2 / degrees) - 1 / precisions)
        return np.asarray(self._posterior.log_weights() + uncertainty / 2)

    def maximised(self, stats: Statistics, mean_weight: float = 1.0) -> "_Variational":
        estimate = self._prior.estimate(*self.moments(stats))
        estimate.bound = self._entropy(stats) - estimate._log_normalisers()
        return estimate

    @property
    def _halves(self) -> Doubles:
        """(D, M): the arguments of the multivariate gamma function's factors."""
        return (self._posterior.degrees - np.arange(self.params.means.shape[1])[:, None]) / 2

    def _entropy(self, stats: Statistics) -> float:
        """The entropy of the posteriors, whose logarithms are -cost - score as in `gmm.c.mako`."""
        means, scale = self.params.means, self.factors.scale
        half_precisions = scale.swapaxes(1, 2) @ scale if self.form is FULL else scale * scale
        squares = (half_precisions * stats._about(means)[1]).sum()
        biases = means.shape[1] / 2 * math.log(math.pi) - np.log(self.factors.diagonal).sum(axis=1)
        return float(stats.log_likelihood + squares + stats.counts @ (biases - self.log_weights))

    def _log_normalisers(self) -> float:
        """The posterior's log normalisers, less the constants that scikit-learn drops."""
        D, (_, precisions, degrees) = self.params.means.shape[1], self._posterior
        log_roots = np.log(self.factors.diagonal).sum(axis=1) + D / 2 * np.log(4 / degrees)
        wisharts = -(degrees @ log_roots + gammaln(self._halves).sum())
        return float(wisharts + self._posterior.log_normaliser() + D / 2 * np.log(precisions).sum())


# The estimators

_Gaussian: Any = mixture.GaussianMixture
_Bayesian: Any = mixture.BayesianGaussianMixture
_PRECISIONS = [np.float64, np.float32]
_NAMESPACE = {"xp": np} if "xp" in inspect.signature(_Gaussian._check_parameters).parameters else {}
_KMEANS_STEPS, _KMEANS_TOLERANCE = 300, 1e-4  # The defaults of scikit-learn's KMeans.

# Programs filter warnings and match errors by their text, so these are scikit-learn's words.
_TOO_FEW = "Expected n_samples >= n_components but got n_components = {}, n_samples = {}"
_NOT_CONVERGED = (
    "Best performing initialization did not converge. Try different init parameters, or increase "
    "max_iter, tol, or check for degenerate data."
)
_SINGULAR = (
    "Fitting the mixture model failed because some components have ill-defined empirical "
    "covariance (for instance caused by singleton or collapsed samples). Try to decrease the "
    "number of components, increase reg_covar, or scale the input data."
)

_Base: Any = _Gaussian.__base__


class _Mixture(_Base):  # type: ignore[misc]
    """What the two have in common. It comes before scikit-learn's class among their bases."""

    _state: ClassVar[type[_Regularised]]

    def fit(self, X: Any, y: Any = None) -> Any:
        self._fit(X)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> NDArray[np.int64]:
        return self._evaluation(self._fit(X)).predict()

    def score_samples(self, X: Any) -> NDArray[Any]:
        return self._evaluation(self._checked(X)).score().reshape(-1)

    def predict(self, X: Any) -> NDArray[np.int64]:
        return self._evaluation(self._checked(X)).predict()

    def predict_proba(self, X: Any) -> NDArray[Any]:
        table = self._evaluation(self._checked(X)).posteriors()
        return table if isinstance(table, np.ndarray) else table.read()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False
        return tags

    def _fit(self, X: Any) -> NDArray[Any]:
        """Returns X, checked."""
        self._validate_params()
        X = validate_data(self, X, dtype=_PRECISIONS, order="C", ensure_min_samples=2)
        if len(X) < self.n_components:
            raise ValueError(_TOO_FEW.format(self.n_components, len(X)))
        self._check_parameters(X, **_NAMESPACE)
        is_full = self.covariance_type in ("full", "tied")
        limits.check_model(self.n_components, X.shape[1], is_full=is_full)

        is_warm = self.warm_start and hasattr(self, "converged_")
        rows, random_state = self._training_rows(X), check_random_state(self.random_state)
        best = None
        for number in range(1 if is_warm else self.n_init):
            self._print_verbose_msg_init_beg(number)
            if is_warm:
                run = _Run(self._state.from_attributes(self), rows, self.lower_bound_)
            else:
                run = _Run(self._start(X, random_state), rows, -np.inf)
            if self.max_iter:
                run.iterate(self.max_iter, self.tol, self._print_verbose_msg_iter_end)
                self._print_verbose_msg_init_end(run.bounds[-1], run.converged)
            if best is None or not self.max_iter or run.bounds[-1] > best.bounds[-1]:
                best = run

        assert best is not None
        if self.max_iter and not best.converged:
            warnings.warn(_NOT_CONVERGED, ConvergenceWarning, stacklevel=3)
        for name, value in best.mixtures.attributes(X.dtype).items():
            setattr(self, name, value)
        self.converged_, self.lower_bounds_ = best.converged, best.bounds[1:]
        self.n_iter_ = len(self.lower_bounds_)
        self.lower_bound_: float = best.bounds[-1] if self.max_iter else -np.inf
        return cast("NDArray[Any]", X)

    def _training_rows(self, X: NDArray[Any]) -> Rows:
        return Rows.check(X, X.shape[1])

    def _checked(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_PRECISIONS, order="C", reset=False)
        return np.asarray(X, np.promote_types(X.dtype, np.asarray(self.means_).dtype))

    def _evaluation(self, X: NDArray[Any]) -> em.Evaluation:
        mixtures, backend = self._state.from_attributes(self), backends.select("GMM")
        rows = Rows.check(X, mixtures.params.means.shape[1])
        spec = em.choose(backend, mixtures, rows, None, may_tune=False)
        return em.Evaluation(backend, spec, rows, mixtures)


class GaussianMixture(_Mixture, _Gaussian):  # type: ignore[misc]
    """`sklearn.mixture.GaussianMixture`, with k-means and EM on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    _state = _Regularised

    def _start(self, X: NDArray[Any], random_state: Any) -> _Regularised:
        given = [a is not None for a in (self.weights_init, self.means_init, self.precisions_init)]
        if self.init_params != "kmeans" or all(given):
            self._initialize_parameters(X, random_state)
            return _Regularised.from_attributes(self)
        labels = _kmeans_labels(X, self.n_components, random_state)
        if any(given):
            self._initialize(X, (labels[:, None] == np.arange(self.n_components)).astype(X.dtype))
            return _Regularised.from_attributes(self)
        m_step = _MStep(self.covariance_type, self.reg_covar)
        return m_step.estimate(*_moments_of(X, labels, self.n_components, m_step.form))


class BayesianGaussianMixture(_Mixture, _Bayesian):  # type: ignore[misc]
    """`sklearn.mixture.BayesianGaussianMixture`, with k-means and the E-step on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    _state = _Variational

    def _training_rows(self, X: NDArray[Any]) -> Rows:
        """`tol` applies to a sum over all the rows, which float32 would leave too noisy."""
        return Rows.check(X.astype(np.float64, copy=False), X.shape[1])

    def _start(self, X: NDArray[Any], random_state: Any) -> _Variational:
        if self.init_params != "kmeans":
            self._initialize_parameters(X, random_state)
            return _Variational.from_attributes(self)
        labels, prior = _kmeans_labels(X, self.n_components, random_state), _Prior(self)
        return prior.estimate(*_moments_of(X, labels, self.n_components, prior.m_step.form))


def _kmeans_labels(X: NDArray[Any], n_clusters: int, random_state: Any) -> NDArray[np.int64]:
    data = Clustering(X, None, n_clusters)
    if X.dtype == np.float64:
        seeds = data.kmeans_plusplus(random_state)
    else:  # Only its own rounding draws the same rows. BLAS's threads would spin on our cores.
        with blas_threads(1), config_context(skip_parameter_validation=True):
            centred = X - X.mean(axis=0)
            _, seeds = cluster.kmeans_plusplus(centred, n_clusters, random_state=random_state)
    labels = data.run(data.take(seeds), _KMEANS_STEPS, _KMEANS_TOLERANCE * data.variance).labels
    warn_if_coincident(labels, n_clusters)
    return labels


class _Run(em.TrainingSet):
    """EM from one start, as a training set for the EM loop.

    scikit-learn judges a step by the likelihood that it began with, and keeps the step at which it
    stops. So the likelihoods given to the loop lag one step behind the mixtures, and begin with the
    bound of any earlier fit.
    """

    def __init__(self, mixtures: _Regularised, rows: Rows, bound: float) -> None:
        self.mixtures, self.bounds, self.converged = _unless_singular(mixtures), [bound], False
        backend, self._has_begun = backends.select("GMM"), False
        spec = em.choose(backend, mixtures, rows, None, may_tune=True)
        self._passes = em.Passes(backend, spec, rows, mixtures.sizes, [rows.count])

    def iterate(self, max_iter: int, tol: float, report: Callable[[int, float], None]) -> None:
        def goes_on(number: int, mixtures: Mixtures, likelihoods: Doubles) -> bool:
            report(number, change := self.bounds[-1] - self.bounds[-2])
            self.converged = bool(abs(change) < tol)
            return True

        em.run_em(self.mixtures, self, em.StoppingRule(1, max_iter, tol), goes_on)

    def improve(self, mixtures: Mixtures, active: em.Active) -> tuple[Doubles, Mixtures]:
        if self._has_begun:
            _, estimate = self._passes.improve(mixtures, None)
            self.mixtures = _unless_singular(cast("_Regularised", estimate))
            self.bounds.append(self.mixtures.bound)
        self._has_begun = True
        return np.array(self.bounds[-1:]), self.mixtures


def _unless_singular(mixtures: _Regularised) -> _Regularised:
    if mixtures.is_singular:
        raise ValueError(_SINGULAR)
    return mixtures
