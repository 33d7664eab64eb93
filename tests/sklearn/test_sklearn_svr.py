"""SVR and OneClassSVM against scikit-learn's. Each has one function, and no classes."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import svm

from pycasp.sklearn import SVR, OneClassSVM

RNG = np.random.default_rng(0)
X, TEST = RNG.normal(size=(300, 5)), RNG.normal(size=(400, 5))
Y, WEIGHTS = np.sin(X[:, 0]) + X[:, 1] + RNG.normal(0, 0.2, len(X)), RNG.uniform(0.5, 2, len(X))
ORIGINALS = {SVR: svm.SVR, OneClassSVM: svm.OneClassSVM}
CLOSE = 2e-4  # With tol=1e-6, LIBSVM's float32 kernel values are what is left.


@pytest.fixture(params=ORIGINALS)
def kind(request):
    return request.param


def values(model, x):
    return getattr(model, "decision_function", model.predict)(x)


def assert_same_answers(kind, x=X, test=TEST, y=Y, sample_weight=None, **options):
    ours, theirs = (
        each(**{"tol": 1e-6} | options).fit(x, y, sample_weight) for each in (kind, ORIGINALS[kind])
    )
    assert not ours._is_left_to_libsvm
    assert_allclose(values(ours, test), values(theirs, test), atol=CLOSE)
    assert_allclose(ours.predict(test), theirs.predict(test), atol=CLOSE)
    return ours, theirs


def test_the_signature_is_scikit_learns(kind):
    assert inspect.signature(kind) == inspect.signature(ORIGINALS[kind])


def test_it_reaches_the_same_optimum_with_the_same_attributes(backend, kind):
    ours, theirs = assert_same_answers(kind, sample_weight=WEIGHTS)
    for name in ("support_", "support_vectors_", "n_support_", "intercept_", "dual_coef_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=0.01, err_msg=name)
    again = pickle.loads(pickle.dumps(ours))
    assert_allclose(values(again, TEST[:2]), values(theirs, TEST[:2]), atol=CLOSE)


@pytest.mark.parametrize("options", [{"kernel": "linear"}, {"kernel": "poly", "degree": 2}])
def test_so_it_does_with_other_kernels(kind, options):
    assert_same_answers(kind, (X + 1) / 4, (TEST + 1) / 4, **options)


def test_so_it_does_with_sparse_rows_or_a_precomputed_kernel(kind):
    floors = [-9, 0, 0, 0, 0]
    assert_same_answers(kind, *(scipy.sparse.csr_array(x.clip(floors)) for x in (X, TEST)))
    grams = (np.exp(-np.square(x[:, None] - X).sum(axis=2) / 4) for x in (X, TEST))
    assert_same_answers(kind, *grams, kernel="precomputed")


def test_a_row_with_no_weight_is_left_out(kind):
    weighted = kind(gamma=0.3, tol=1e-6).fit(X, Y, np.arange(len(X)) % 2)
    expected = ORIGINALS[kind](gamma=0.3, tol=1e-6).fit(X[1::2], Y[1::2])
    assert_allclose(values(weighted, TEST), values(expected, TEST), atol=CLOSE)
    assert (weighted.support_ % 2).all()


@pytest.mark.large
def test_working_sets_reach_it_too(kind):
    x = np.random.default_rng(1).normal(size=(1500, 5))
    assert_same_answers(kind, x, y=np.sin(x[:, 0]), cache_size=1)


def test_a_tube_that_holds_every_row_leaves_a_constant():
    assert_allclose(SVR(epsilon=100).fit(X, Y).predict(TEST), (Y.min() + Y.max()) / 2)
