"""The two mixtures. Their only state is scikit-learn's own attributes, which users may set."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray
from sklearn import cluster, config_context, mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pycasp import backends, limits
from pycasp.backends.threads import blas_threads
from pycasp.sklearn.cluster import Clustering, warn_if_coincident
from pycasp.sklearn.regularised import Recipe, Regularised, moments_of
from pycasp.sklearn.variational import Prior, Variational
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.choice import choose
from pycasp.specializers.gmm.em import Active, StoppingRule, TrainingSet, run_em
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.passes import Evaluation, Passes
from pycasp.specializers.rows import Rows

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

    _state: ClassVar[type[Regularised]]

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

    def _evaluation(self, X: NDArray[Any]) -> Evaluation:
        mixtures, backend = self._state.from_attributes(self), backends.select("GMM")
        rows = Rows.check(X, mixtures.params.means.shape[1])
        spec = choose(backend, mixtures, rows, None, may_tune=False)
        return Evaluation(backend, spec, rows, mixtures)


class GaussianMixture(_Mixture, _Gaussian):  # type: ignore[misc]
    """`sklearn.mixture.GaussianMixture`, with k-means and EM on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    _state = Regularised

    def _start(self, X: NDArray[Any], random_state: Any) -> Regularised:
        given = [a is not None for a in (self.weights_init, self.means_init, self.precisions_init)]
        if self.init_params != "kmeans" or all(given):
            self._initialize_parameters(X, random_state)
            return Regularised.from_attributes(self)
        labels = _kmeans_labels(X, self.n_components, random_state)
        if any(given):
            self._initialize(X, (labels[:, None] == np.arange(self.n_components)).astype(X.dtype))
            return Regularised.from_attributes(self)
        recipe = Recipe(self.covariance_type, self.reg_covar)
        return recipe.estimate(*moments_of(X, labels, self.n_components, recipe.form))


class BayesianGaussianMixture(_Mixture, _Bayesian):  # type: ignore[misc]
    """`sklearn.mixture.BayesianGaussianMixture`, with k-means and the E-step on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    _state = Variational

    def _training_rows(self, X: NDArray[Any]) -> Rows:
        """`tol` applies to a sum over all the rows, which float32 would leave too noisy."""
        return Rows.check(X.astype(np.float64, copy=False), X.shape[1])

    def _start(self, X: NDArray[Any], random_state: Any) -> Variational:
        if self.init_params != "kmeans":
            self._initialize_parameters(X, random_state)
            return Variational.from_attributes(self)
        labels, prior = _kmeans_labels(X, self.n_components, random_state), Prior(self)
        return prior.estimate(*moments_of(X, labels, self.n_components, prior.recipe.form))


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


class _Run(TrainingSet):
    """EM from one start, as a training set for the EM loop.

    scikit-learn judges a step by the likelihood that it began with, and keeps the step at which it
    stops. So the likelihoods given to the loop lag one step behind the mixtures, and begin with the
    bound of any earlier fit.
    """

    def __init__(self, mixtures: Regularised, rows: Rows, bound: float) -> None:
        self.mixtures, self.bounds, self.converged = _checked(mixtures), [bound], False
        backend, self._has_begun = backends.select("GMM"), False
        spec = choose(backend, mixtures, rows, None, may_tune=True)
        self._passes = Passes(backend, spec, rows, mixtures.sizes, [rows.count])

    def iterate(self, max_iter: int, tol: float, report: Callable[[int, float], None]) -> None:
        def wants_more(number: int, mixtures: Mixtures, likelihoods: Doubles) -> bool:
            report(number, change := self.bounds[-1] - self.bounds[-2])
            self.converged = bool(abs(change) < tol)
            return True

        run_em(self.mixtures, self, StoppingRule(1, max_iter, tol), wants_more)

    def improve(self, mixtures: Mixtures, active: Active) -> tuple[Doubles, Mixtures]:
        if self._has_begun:
            self.mixtures = _checked(cast("Regularised", self._passes.improve(mixtures, None)[1]))
            self.bounds.append(self.mixtures.bound)
        self._has_begun = True
        return np.array(self.bounds[-1:]), self.mixtures


def _checked(mixtures: Regularised) -> Regularised:
    if mixtures.is_singular:
        raise ValueError(_SINGULAR)
    return mixtures
