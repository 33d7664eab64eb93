"""What KMeans computes, on every back end."""

import itertools
import pickle

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import KMeans, PyCASPWarning, backends
from support import large, mixture

X, START = mixture(100, 3, 2)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        *((shape, np.float32, 1e-4) for shape in [(50, 1, 1), (3001, 3, 7), (2000, 19, 16)]),
        ((3001, 3, 7), np.float64, 1e-10),
        large((2000, 19, 16), np.float64, 1e-10),
    ],
)
def test_lloyd_s_steps_agree_with_scikit_learn(backend, shape, dtype, tolerance):
    x, start = mixture(*shape, dtype)
    weights = np.arange(len(x)) % 4
    model = KMeans(shape[2], centers=start.means)
    inertia = model.train(x, max_iters=5, tolerance=0, sample_weight=weights)
    peer = sklearn.cluster.KMeans(shape[2], init=start.means, n_init=1, max_iter=5, tol=0)
    peer.fit(x.astype(np.float64), sample_weight=weights)
    assert_allclose(model.centers, peer.cluster_centers_, rtol=tolerance)
    assert inertia == pytest.approx(peer.inertia_, rel=tolerance)
    assert_array_equal(model.predict(x), peer.labels_)


def test_training_stops_at_the_first_gain_below_the_tolerance(backend):
    x, _ = mixture(2000, 3, 6, np.float64)
    by_steps = np.array([KMeans(6).train(x, max_iters=n, tolerance=0) for n in range(12)])
    assert (np.diff(by_steps) < 0).all()
    settled = 1 + np.argmax(-np.diff(by_steps) <= 0.005 * by_steps[:-1])
    assert 1 < settled < 11
    assert KMeans(6).train(x, tolerance=0.005) == by_steps[settled]


@pytest.mark.parametrize("seed", [0, 1, *map(large, range(2, 5))])
def test_seeding_finds_every_one_of_many_separate_clusters(backend, seed):
    centres = 60.0 * np.array(list(itertools.product(range(4), repeat=3)))
    x = np.random.default_rng(0).normal(centres.repeat(150, axis=0)).astype(np.float32)
    model = KMeans(64, seed)
    model.train(x)
    assert_allclose(model.centers[model.predict(centres)], centres, atol=0.4)  # 5 standard errors


def test_seeds_are_drawn_in_proportion_to_weight(backend):
    x, weights, firsts = np.arange(3, dtype=np.float32)[:, None], [1, 0, 3], []
    for seed in range(200):
        model = KMeans(1, seed)
        model.train(x, max_iters=0, sample_weight=weights)
        firsts.append(int(model.centers[0, 0]))
    assert_allclose(np.bincount(firsts), [50, 0, 150], atol=20)  # 3 standard errors


def test_fewer_distinct_rows_than_clusters_gives_a_warning(backend):
    model = KMeans(6)
    with pytest.warns(PyCASPWarning, match="3 distinct rows for 6 clusters"):
        assert model.train(np.eye(3, dtype=np.float32).repeat(200, axis=0)) == 0
    assert sorted(model.predict(np.eye(3))) == [0, 1, 2]


def test_a_centre_that_wins_no_rows_stays_where_it_is(backend):
    model = KMeans(2, centers=[X[0], [1e3, 0.1, 0]])
    model.train(X)
    assert_allclose(model.centers, [X.mean(axis=0), [1e3, 0.1, 0]], rtol=1e-6)


def test_centres_can_be_assigned_but_not_edited_and_survive_pickling():
    model = KMeans(2)
    assert model.centers is None
    model.centers = START.means
    with pytest.raises(ValueError, match="read-only"):
        model.centers[0, 0] = 1
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    assert model.predict(X[:0]).shape == (0,)


def test_it_has_a_section_of_its_own_in_the_configuration():
    pycasp.configure({"kmeans": {"backend": "numpy"}})
    assert (backends.select("KMeans").name, backends.select("GMM").name) == ("numpy", "openmp")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KMeans(0), "n_clusters must be"),
        (lambda: KMeans(2, centers=np.zeros((3, 3))), r"shape \(2, features\)"),
        (lambda: KMeans(2, centers=np.full((2, 3), np.inf)), "finite"),
        (lambda: KMeans(2).predict(X), "no centers"),
        (lambda: KMeans(8).train(X[:5]), "8 clusters to 5 rows"),
        (lambda: KMeans(8).train(X, sample_weight=np.arange(100) < 5), "5 rows that have any"),
        (lambda: KMeans(2).train(X[:0]), "no rows"),
        (lambda: KMeans(2).train(X[:, :0]), r"shape \(rows, features\)"),
        (lambda: KMeans(2).train([X, X[:, :2]]), r"X\[1\] has 2 columns"),
        (lambda: KMeans(2).train(X, max_iters=-1), "max_iters"),
        (lambda: KMeans(2).train(X, tolerance=-1), "tolerance"),
        (
            lambda: KMeans(2, centers=START.means).predict(X[:, :2]),
            "2 columns, but the model has 3",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_values_that_are_not_finite_or_that_overflow_are_refused(backend):
    with pytest.raises(ValueError, match="NaN in row 0"):
        KMeans(2).train(X * np.nan)
    for model in (KMeans(2), KMeans(2, centers=START.means)):
        with pytest.raises(ValueError, match="overflow float32"):
            model.train(X * 1e30)
    with pytest.raises(ValueError, match="overflow"):
        KMeans(1, centers=np.ones((1, 19))).predict(np.full((1, 19), 1e30, "f"))
