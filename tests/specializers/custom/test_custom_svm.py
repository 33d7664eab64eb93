"""An elementwise function as an SVM's kernel, against LIBSVM on the same kernel matrix."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.svm import SVC

import pycasp
from pycasp import SVM

Y = np.arange(150) % 3
X = np.random.default_rng(0).poisson(1 + np.eye(3, 7)[Y] * 2) / 7


@pycasp.elementwise
def intersection(a, b):
    return min(a, b)


@pycasp.elementwise
def chi_squared(a, b):
    return 2 * a * b / (a + b) if a + b > 0 else 0


def gram(kernel, a, b):
    return np.vectorize(kernel.__wrapped__, otypes=[float])(a[:, None], b).sum(axis=2)


def trained(kernel, x=X, **options):
    model = SVM()
    model.train(x, Y, kernel, tolerance=1e-6, **options)
    return model


def assert_gives_libsvms_decisions(kernel):
    peer = SVC(kernel="precomputed", tol=1e-6, decision_function_shape="ovo")
    new = X[:40] * 1.1
    expected = peer.fit(gram(kernel, X, X), Y).decision_function(gram(kernel, new, X))
    for form in (np.asarray, scipy.sparse.csr_array):
        assert_allclose(trained(kernel, form(X)).decision_function(form(new)), expected, atol=1e-3)


def test_it_gives_libsvms_decisions(backend):
    assert_gives_libsvms_decisions(chi_squared)


def test_so_does_the_intersection_kernel():
    pycasp.configure({"backend": "numpy"})  # Each kernel is a library of its own.
    assert_gives_libsvms_decisions(intersection)


def test_a_file_needs_the_same_function_again_and_a_pickle_does_not(tmp_path):
    model = trained(chi_squared)
    model.save(path := tmp_path / "svm")
    for copy in (SVM.load(path, kernel=chi_squared), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.decision_function(X), model.decision_function(X))
    for kernel in (None, intersection):
        with pytest.raises(ValueError, match="chi_squared"):
            SVM.load(path, kernel=kernel)
    with pytest.raises(ValueError, match="LIBSVM"):
        model.export_libsvm(tmp_path / "exported")


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (pycasp.elementwise(lambda a, b: a * b * b), {}, "must be symmetric"),
        (pycasp.elementwise(lambda a, b: a * b / (a + b)), {}, "Guard its divisions"),
        (pycasp.elementwise(lambda a: a), {}, "function of two numbers"),
        (min, {}, "@pycasp.elementwise"),
        (intersection, {"gamma": 2}, "mean nothing"),
    ],
)
def test_what_is_no_kernel_is_refused(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        trained(kernel, **options)
