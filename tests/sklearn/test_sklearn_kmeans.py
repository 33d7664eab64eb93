"""KMeans against scikit-learn's."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

import support
from pycasp.sklearn import KMeans

X = support.mixture(900, 3, 5, np.float64)[0]
SPARSE = scipy.sparse.csr_array(scipy.sparse.random(700, 90, 0.1, random_state=0))
WEIGHTS = np.arange(len(X)) % 4 / 2


def fitted(x, n_clusters=5, sample_weight=None, **options):
    options = {"random_state": 3} | options
    models = (kind(n_clusters, **options) for kind in (KMeans, cluster.KMeans))
    return [model.fit(x, sample_weight=sample_weight) for model in models]


def assert_same_fit(ours, theirs, tolerance=1e-9):
    assert (ours.n_iter_, ours.inertia_) == (
        theirs.n_iter_,
        pytest.approx(theirs.inertia_, tolerance),
    )
    assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=0, atol=tolerance)
    assert ours.cluster_centers_.dtype == theirs.cluster_centers_.dtype


def test_the_signature_is_scikit_learns():
    assert inspect.signature(KMeans) == inspect.signature(cluster.KMeans)


@pytest.mark.parametrize("x", [X, SPARSE], ids=["dense", "sparse"])
def test_one_random_state_gives_the_same_fit_and_answers(backend, x):
    weights = WEIGHTS[: x.shape[0]]
    ours, theirs = fitted(x, sample_weight=weights, n_init=2)
    assert_same_fit(ours, theirs)
    assert_array_equal(ours.predict(x[:99]), theirs.predict(x[:99]), strict=True)
    assert_allclose(ours.transform(x[:99]), theirs.transform(x[:99]))
    assert ours.score(x, None, weights) == pytest.approx(theirs.score(x, None, weights))


@pytest.mark.parametrize("x", [X, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "options",
    [
        {"init": "random"},
        {"init": lambda x, k, random_state: scipy.sparse.csr_array(x[:k]).toarray(), "n_init": 1},
        {"tol": 0},
        {"tol": 0.05},
        {"max_iter": 2},
        {"n_clusters": 1},
        {"n_clusters": 19},
    ],
)
def test_so_does_each_start_and_way_to_stop(x, options):
    assert_same_fit(*fitted(x, **options))


def test_float32_stays_float32():
    assert_same_fit(*fitted(X.astype(np.float32), tol=0), tolerance=1e-5)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_an_empty_cluster_takes_the_farthest_row(form):
    ours, theirs = fitted(form(X), init=np.vstack([X[:4], X[4] + 1000]))
    assert_same_fit(ours, theirs)
    assert len(set(ours.labels_)) == 5


def test_too_few_distinct_rows_give_its_warning():
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\) .* n_clusters \(3\)"):
        assert KMeans(3).fit(X[:2].repeat(5, axis=0)).inertia_ == 0


def test_it_changes_no_input_and_pickles_by_its_public_name():
    doubled = scipy.sparse.csr_array(
        ([1.0, 2, 3, 9], *np.int32([[1, 0, 1, 0]]), np.int32([0, 3, 4]))
    )
    model = KMeans(2, random_state=0).fit(doubled)
    assert (sorted(model.cluster_centers_.tolist()), doubled.nnz) == ([[2, 4], [9, 0]], 4)
    pickled = pickle.dumps(model)
    assert b"pycasp.sklearn.cluster" not in pickled
    assert_array_equal(pickle.loads(pickled).predict(doubled), model.labels_)


def test_what_would_take_a_kernel_out_of_bounds_is_refused():
    model, broken = KMeans(2).fit(SPARSE), SPARSE.copy()
    broken.indices[5] = 10**6
    with pytest.raises(ValueError, match="must be < 90"):
        model.predict(broken)
    model.cluster_centers_ = model.cluster_centers_[:, :3]
    with pytest.raises(ValueError, match="cluster_centers_ has 3 columns, but X has 90"):
        model.predict(SPARSE)
