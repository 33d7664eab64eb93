"""GaussianMixture. Its only state is scikit-learn's own attributes, which users may set."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pycasp import backends, limits
from pycasp.sklearn import regularised
from pycasp.sklearn.regularised import Recipe, Regularised
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.choice import choose
from pycasp.specializers.gmm.em import Active, StoppingRule, run_em
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.passes import Evaluation, Passes
from pycasp.specializers.rows import Rows

_Base: Any = mixture.GaussianMixture
_PRECISIONS = [np.float64, np.float32]
_NAMESPACE = {"xp": np} if "xp" in inspect.signature(_Base._check_parameters).parameters else {}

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


class GaussianMixture(_Base):  # type: ignore[misc]
    """`sklearn.mixture.GaussianMixture`, with k-means and EM on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    def fit(self, X: Any, y: Any = None) -> "GaussianMixture":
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
        rows, random_state = Rows.check(X, X.shape[1]), check_random_state(self.random_state)
        best = None
        for number in range(1 if is_warm else self.n_init):
            self._print_verbose_msg_init_beg(number)
            if is_warm:
                run = _Run(Regularised.from_attributes(self), rows, self.lower_bound_)
            else:
                run = _Run(self._start(X, rows, random_state), rows, -np.inf)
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

    def _start(self, X: NDArray[Any], rows: Rows, random_state: Any) -> Regularised:
        given = [a is not None for a in (self.weights_init, self.means_init, self.precisions_init)]
        if self.init_params != "kmeans" or all(given):
            self._initialize_parameters(X, random_state)
            return Regularised.from_attributes(self)
        labels = regularised.kmeans_labels(X, rows, self.n_components, random_state)
        if any(given):
            self._initialize(X, (labels[:, None] == np.arange(self.n_components)).astype(X.dtype))
            return Regularised.from_attributes(self)
        recipe = Recipe(self.covariance_type, self.reg_covar)
        return regularised.from_labels(X, labels, self.n_components, recipe)

    def _checked(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_PRECISIONS, order="C", reset=False)
        return np.asarray(X, np.promote_types(X.dtype, np.asarray(self.means_).dtype))

    def _evaluation(self, X: NDArray[Any]) -> Evaluation:
        mixtures, backend = Regularised.from_attributes(self), backends.select("GMM")
        rows = Rows.check(X, mixtures.params.means.shape[1])
        spec = choose(backend, mixtures, rows, None, may_tune=False)
        return Evaluation(backend, spec, rows, mixtures)


class _Run:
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
            (bound,), estimate = self._passes.improve(mixtures, None)
            self.bounds.append(bound)
            self.mixtures = _checked(cast("Regularised", estimate))
        self._has_begun = True
        return np.array(self.bounds[-1:]), self.mixtures

    def assess(self, mixtures: Mixtures, active: Active) -> Doubles:
        return self.improve(mixtures, active)[0]


def _checked(mixtures: Regularised) -> Regularised:
    if mixtures.is_singular:
        raise ValueError(_SINGULAR)
    return mixtures
