"""Problems for the SVM's tests, and LIBSVM's answers to them."""

import itertools

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC

from pycasp import SVM

NAMES = {"linear": "linear", "polynomial": "poly", "gaussian": "rbf", "sigmoid": "sigmoid"}


def clusters(n_rows, n_classes=2, n_features=5, *, seed=0, spread=1.0, density=1.0):
    """Two overlapping Gaussians for each class. Only `density` of the values are kept."""
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(0, spread, (2 * n_classes, n_features))
    source = rng.permutation(n_rows) % len(centres)
    x = rng.normal(centres[source]) * (rng.random((n_rows, n_features)) < density)
    return x / 2, source % n_classes


def trained(x, y, *arguments, backend=None, **options):
    model = SVM(backend=backend)
    model.train(x, y, *arguments, **options)
    return model


def libsvm(x, y, kernel="gaussian", *, cost=1.0, gamma="auto", sample_weight=None, **options):
    svc = SVC(kernel=NAMES[kernel], C=cost, gamma=gamma, decision_function_shape="ovo", **options)
    return svc.fit(x, y, sample_weight)


def kernel_values(a, b, kernel, gamma, coef0=0.0, degree=3):
    options = {"gamma": gamma, "coef0": coef0, "degree": degree, "filter_params": True}
    return pairwise_kernels(a.astype(np.float64), b.astype(np.float64), NAMES[kernel], **options)


def dual_objective(vectors, betas, *kernel):
    """From (pairs, support vectors) coefficients, and summed over the pairs."""
    return (
        np.abs(betas).sum() - (betas @ kernel_values(vectors, vectors, *kernel) * betas).sum() / 2
    )


def objective_of(svc):
    """The same, for one of scikit-learn's models of dense rows."""
    own = np.repeat(np.arange(len(svc.classes_)), svc.n_support_)
    packed, pairs = svc.dual_coef_, itertools.combinations(range(len(svc.classes_)), 2)
    betas = np.array([packed[b - 1] * (own == a) + packed[a] * (own == b) for a, b in pairs])
    kernel = next(ours for ours, theirs in NAMES.items() if theirs == svc.kernel)
    gamma = 1 / svc.n_features_in_ if svc.gamma == "auto" else svc.gamma
    return dual_objective(svc.support_vectors_, betas, kernel, gamma, svc.coef0, svc.degree)


class Estimator(ClassifierMixin, BaseEstimator):
    """The least that scikit-learn's tools need around an SVM."""

    def __init__(self, C=1.0):
        self.C = C

    def fit(self, x, y):
        self.svm_ = trained(x, y, cost=self.C)
        self.classes_ = self.svm_.classes
        return self

    def predict(self, x):
        return self.svm_.classify(x)

    def decision_function(self, x):
        return self.svm_.decision_function(x)
