import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import GMM, Agglomerative, gmm
from pycasp.specializers.gmm.agglomerative import _pairs_by_divergence

RNG = np.random.default_rng(0)
SOURCES = np.repeat([0, 1, 2, 0, 1, 2], 200)
X = RNG.normal(RNG.normal(0, 3, (3, 12, 3))[SOURCES, RNG.integers(12, size=1200)]).astype(
    np.float32
)


def found(x=X, **options):
    clustering = Agglomerative(6, 2, vote_rows=20, **options)
    return clustering.train(x), clustering.clusters


def test_it_finds_the_sources(backend):
    labels, clusters = found()
    assert len(clusters) == 3
    assert np.mean(labels == labels[[100, 300, 500]][SOURCES]) > 0.98
    for k, cluster in enumerate(clusters):
        assert cluster.n_rows == np.sum(labels == k)
        assert_allclose(
            cluster.log_likelihood, cluster.model.score(X[labels == k]).sum(), rtol=1e-4
        )


def test_the_count_keeps_within_its_bounds():
    assert len(found(max_clusters=2)[1]) == 2
    assert len(found(min_clusters=5)[1]) == 5


def test_the_criterion_can_be_replaced():
    assert len(found(criterion=lambda first, second, merged: 1)[1]) == 1
    assert len(found(criterion=lambda *three: gmm.bic_gain(*three) - 1e9, min_clusters=4)[1]) > 3


def test_so_can_the_merge_and_the_default_criterion_then_counts_parameters():
    def the_first(first, second):
        return first.model.params

    _, clusters = found(merge=the_first, max_clusters=3)
    assert [cluster.model.n_components for cluster in clusters] == [2, 2, 2]
    a, b = (cluster._replace(log_likelihood=0) for cluster in clusters[:2])
    assert gmm.bic_gain(a, b, a) == pytest.approx(2 * 7 / 2 * np.log(a.n_rows))
    assert gmm.bic_gain(a, b, a._replace(model=GMM(4, 3, gmm.concatenated(a, b)))) == 0


def test_it_gives_the_same_in_a_deferred_block():
    with pycasp.deferred():
        labels, _ = found()
    assert_array_equal(labels, found()[0])


def test_rows_that_never_vary_are_one_cluster():
    assert not found(np.ones((100, 3)))[0].any()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[:5], {}, "lower n_clusters"),
        (X[:, 0], {}, "must have the shape"),
        (X * np.nan, {}, "NaN"),
        (X, {"min_clusters": 7}, "n_clusters must"),
        (X, {"min_clusters": 3, "max_clusters": 2}, "max_clusters must"),
        (X, {"criterion": "aic"}, "criterion must be a function"),
        (X, {"merge": lambda first, second: ([1], [[0]], [[1]])}, "must have the shape"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        found(x, **options)


def test_pairs_are_ranked_by_their_true_divergence():
    """Between single Gaussians, it has a closed form and the unscented transform is exact."""
    rng = np.random.default_rng(0)
    means, covars = rng.normal(size=(6, 1, 19)), rng.uniform(0.3, 3, (6, 1, 19))

    def divergence(pair):
        p, q = pair
        gap = (means[p] - means[q]) ** 2
        return ((covars[p] + gap) / covars[q] + (covars[q] + gap) / covars[p]).sum()

    models = [GMM(1, 19, ([1], mean, covar)) for mean, covar in zip(means, covars, strict=True)]
    expected = sorted(itertools.combinations(range(6), 2), key=divergence)
    assert _pairs_by_divergence(models) == expected
