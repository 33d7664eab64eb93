"""scikit-learn's own checks of an estimator, and its own tests of each that we stand in for."""

import re

import pytest
from sklearn.utils.estimator_checks import check_estimator

from pycasp import config
from pycasp.backends.openmp_backend import OpenMPBackend
from pycasp.sklearn import SVC, SVR, BayesianGaussianMixture, GaussianMixture, KMeans, OneClassSVM
from pycasp.specializers import shapes
from pycasp.specializers.gmm.spec import Shape
from support import python

# scikit-learn's SVMs and KMeans fail these too: neither gamma="scale" nor a seed weighs the rows.
OF_THE_ORIGINAL = {f"check_sample_weight_equivalence_on_{k}_data" for k in ("dense", "sparse")}

SWAP = """
import pycasp.specializers.shapes as shapes
shapes._MAX_FIXED_FEATURES = 0
import sys, pytest, sklearn.cluster, sklearn.mixture, sklearn.svm, pycasp.sklearn as ours
sklearn.cluster.KMeans = ours.KMeans
sklearn.mixture.BayesianGaussianMixture = ours.BayesianGaussianMixture
sklearn.svm.SVR, sklearn.svm.OneClassSVM = ours.SVR, ours.OneClassSVM
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--pyargs", *sys.argv[1:]]))
"""


@pytest.fixture
def one_library(monkeypatch, use):
    """The checks use a dozen feature counts. Here and in SWAP, one library serves them all."""
    monkeypatch.setattr(shapes, "_MAX_FIXED_FEATURES", 0)
    use(OpenMPBackend(config.settings()))  # A back end remembers its choices, as a Shape does.
    Shape.spec.cache_clear()
    yield
    Shape.spec.cache_clear()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        *(GaussianMixture(), BayesianGaussianMixture(), KMeans(2, n_init=2)),
        *(SVC(), SVC(kernel="precomputed"), SVR(), SVR(kernel="precomputed"), OneClassSVM()),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_they_pass_check_estimator(estimator, one_library):
    results = check_estimator(estimator, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 35
    assert failed.keys() <= OF_THE_ORIGINAL, failed


@pytest.mark.slow
@pytest.mark.large
def test_they_pass_the_tests_that_scikit_learn_ships_for_its_own(tmp_path):
    modules = "cluster.k_means", "mixture.bayesian_mixture", "svm.svm", "svm.sparse"
    names = ["sklearn." + name.replace(".", ".tests.test_") for name in modules]
    options = {"cwd": tmp_path, "OPENBLAS_NUM_THREADS": 1}
    result = python("-c", SWAP, *names, "-k", "not minibatch and not linearsv", **options)
    assert result.returncode == 0, result.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 300


def test_without_scikit_learn_the_error_says_how_to_get_it():
    result = python("-c", "import sys; sys.modules['sklearn'] = None; import pycasp.sklearn")
    assert result.stderr.endswith('run: pip install ".[sklearn]"\n')
