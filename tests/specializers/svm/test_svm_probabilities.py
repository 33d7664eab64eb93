"""Platt scaling, and the coupling of pairs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from pycasp.specializers.svm.machine import all_pairs, probabilities
from pycasp.svm import fit_sigmoid
from svm_support import clusters, trained


@pytest.mark.parametrize("n_classes", [2, 4])
def test_probabilities_sum_to_1_repeat_and_change_no_label(backend, n_classes):
    x, y = clusters(240, n_classes)
    model = trained(x, y, probability=True, seed=3)
    p = model.probabilities(x)
    assert p.shape == (240, n_classes)
    assert p.min() >= 0
    assert_allclose(p.sum(axis=1), 1)
    assert_array_equal(model.decision_function(x), trained(x, y).decision_function(x))
    assert_array_equal(trained(x, y, probability=True, seed=3).probabilities(x), p)
    assert (trained(x, y, probability=True, seed=4).probabilities(x) != p).any()


@pytest.mark.parametrize("n_rows", [2, 4, 7, 200])
def test_for_separable_classes_they_rise_with_the_decision_value(backend, n_rows):
    y = np.arange(n_rows) % 2
    x, unseen = clusters(n_rows)[0] + 4 * y[:, None], np.linspace([0] * 5, [4] * 5)
    model = trained(x, y, probability=True)
    p = model.probabilities(unseen)[model.decision_function(unseen).argsort(), 1]
    assert (np.diff(p) >= 0).all()
    assert n_rows < 200 or (p[0] < 0.05 and p[-1] > 0.95)


@pytest.mark.parametrize("cache_megabytes", [200, 1], ids=["plain", "working-sets"])
def test_they_are_near_the_true_posteriors(cache_megabytes):
    rng, centres = np.random.default_rng(0), 1.2 * np.eye(3, 5)
    y = rng.integers(3, size=3000)
    x = rng.normal(centres[y])
    model = trained(x, y, "linear", cost=0.1, probability=True, cache_megabytes=cache_megabytes)
    assert abs(model.probabilities(x) - softmax(x @ centres.T, axis=1)).mean() < 0.02


def test_a_model_that_has_learnt_noise_by_heart_is_not_sure():
    x, y = clusters(400)[0], np.arange(400) % 2
    model = trained(x, y, cost=100, gamma=20, probability=True)
    assert model.classify(x, y) == 1
    assert abs(model.probabilities(x) - 0.5).max() < 0.35


def test_the_sigmoid_that_made_the_labels_is_found():
    rng = np.random.default_rng(0)
    values = rng.normal(0, 1e4, 50_000)
    y = np.where(rng.random(len(values)) < expit(2e-4 * values - 0.7), 1.0, -1.0)
    assert_allclose(fit_sigmoid(values, y, np.ones(len(y))), [2e-4, -0.7], rtol=0.04)


def test_pairs_that_agree_couple_to_their_distribution():
    p = np.random.default_rng(0).dirichlet(np.ones(6), 20)
    first, second = all_pairs(6).T
    logits, identity = np.log(p[:, first] / p[:, second]), np.tile([1.0, 0.0], (15, 1))
    assert_allclose(probabilities(logits, identity, 6), p, atol=1e-9)
