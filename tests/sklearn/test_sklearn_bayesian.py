"""BayesianGaussianMixture against scikit-learn's."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture

import support
from pycasp.sklearn import BayesianGaussianMixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = support.mixture(600, 3, 5, np.float64, cvtype="full")[0]


def both(**options):
    options = {"n_components": 7, "random_state": 3, "max_iter": 12} | options
    return [kind(**options) for kind in (BayesianGaussianMixture, mixture.BayesianGaussianMixture)]


def assert_same_fit(ours, theirs, tolerance=1e-7):
    names = [name for name in vars(theirs) if name.endswith("_")]
    assert len(names) > 12
    for name in names:
        # With a tied covariance, its lower bounds are arrays of one number.
        form = np.squeeze if name.startswith("lower_bound") else np.asarray
        found, expected = form(getattr(ours, name)), form(getattr(theirs, name))
        assert found.shape == expected.shape, name
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def test_the_signature_is_scikit_learns():
    original = mixture.BayesianGaussianMixture
    assert inspect.signature(BayesianGaussianMixture) == inspect.signature(original)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("prior", ["dirichlet_process", "dirichlet_distribution"])
def test_one_random_state_gives_the_same_fit_and_answers(backend, kind, prior):
    ours, theirs = both(covariance_type=kind, weight_concentration_prior_type=prior)
    assert_array_equal(ours.fit_predict(X), theirs.fit_predict(X))
    assert_same_fit(ours, theirs)
    ours = pickle.loads(pickle.dumps(ours))
    for method in ("predict", "predict_proba", "score_samples"):
        found, expected = (getattr(model, method)(X[:50] * 2) for model in (ours, theirs))
        assert_allclose(found, expected, atol=1e-6, err_msg=method)


@pytest.mark.parametrize(
    "options",
    [
        {"init_params": "random_from_data", "n_init": 3},
        {"max_iter": 500, "tol": 0.01},
        {"weight_concentration_prior": 1e-4, "n_components": 20, "max_iter": 40},
        {"mean_prior": [9, 0, 1], "mean_precision_prior": 5, "degrees_of_freedom_prior": 30},
        {"covariance_type": "spherical", "covariance_prior": 40.0, "reg_covar": 0.1},
    ],
)
def test_so_does_each_prior_and_start(options):
    assert_same_fit(*(model.fit(X) for model in both(**options)))


def test_a_warm_start_goes_on_from_the_last_fit():
    assert_same_fit(*(model.fit(X).fit(X[::2]) for model in both(warm_start=True)))


def test_float32_rows_converge_where_float64_rows_do():
    ours, theirs = both(max_iter=500)
    ours.fit(x := X.astype(np.float32))
    assert (ours.converged_, ours.means_.dtype) == (True, np.float32)
    assert_allclose(ours.score_samples(x), theirs.fit(X).score_samples(X), atol=0.01)
