"""Models that PyCASP 0.1 pickled still load, and give the answers that they gave then."""

import pickle

import pytest
from numpy.testing import assert_allclose

import pycasp
from support import ROOT

# The sample maps a name to a pickled model, one of its methods, some rows, and what that gave.
SAMPLE = ROOT / "tests/stored/models-1.pickle"
ESTIMATORS = ["KMeans", "GaussianMixture", "BayesianGaussianMixture", "SVC", "SVR", "OneClassSVM"]


def answers(name):
    """What the model gives now, and what it gave when it was pickled."""
    pycasp.configure({"backend": "numpy"})  # As it was then.
    pickled, method, rows, expected = pickle.loads(SAMPLE.read_bytes())[name]
    return getattr(pickle.loads(pickled), method)(rows).tolist(), expected


@pytest.mark.parametrize(
    "name", ["KMeans", "GMM", "GMM, full", "HMM", "SVM", *(f"sklearn.{n}" for n in ESTIMATORS)]
)
def test_an_old_pickle_gives_the_same_answers(name):
    assert_allclose(*answers(name), rtol=1e-9, atol=1e-12)


def test_so_does_an_svm_whose_labels_cannot_be_saved():
    found, expected = answers("SVM, with dates for labels")
    assert found == expected
