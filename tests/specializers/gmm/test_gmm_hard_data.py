"""Data that costs other GMMs their digits, or gives them NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pycasp import GMM, PyCASPWarning
from support import gmm_of, large, mixture, steps

pytestmark = pytest.mark.usefixtures("backend")


def matrices(model):
    covars = model.covars
    return covars if covars.ndim == 3 else covars[:, None] * np.eye(model.n_features)


def assert_usable(model, x, floor=1e-6):
    """It is finite, keeps to the floor, and passes the checks on a user's own parameters."""
    assert np.isfinite(gmm_of(model.params).score(x)).all()
    assert np.isfinite(model.sample(10)).all()
    assert matrices(model).diagonal(axis1=1, axis2=2).min() > 0.999 * floor


@pytest.mark.parametrize("distance", [300, 20_000])
@pytest.mark.parametrize("start", ["seeded", "exact", "wide"])
def test_float32_clusters_far_apart_keep_their_variances(distance, start, cvtype):
    centres = np.array([[distance], [0], [-distance]]) * [1.0, 0.0, 1.0]
    clusters = np.random.default_rng(0).normal(centres[:, None], 1, (3, 500, 3)).astype(np.float32)
    x = clusters.reshape(-1, 3)
    model = GMM(3, 3, cvtype=cvtype)
    if start != "seeded":  # From a wide start, no component seems to be far from another.
        covar = np.eye(3) if cvtype == "full" else np.ones(3)
        covars = [covar * ((distance / 25) ** 2 if start == "wide" else 1)] * 3
        model.params = np.full(3, 1 / 3), centres, covars
    model.train(x, **steps(1))

    order = model.predict(centres)
    exact = np.array([np.cov(cluster.T, bias=True) for cluster in clusters])
    assert_allclose(matrices(model)[order], exact * (cvtype == "full" or np.eye(3)), atol=1e-4)
    assert_array_equal(model.aposteriori(x).argmax(axis=1), order.repeat(500))
    assert_allclose(model.score(x), model.score(x.astype(np.float64)), atol=1e-4)


@pytest.mark.parametrize("n_steps", [1, 5])
def test_float32_keeps_the_thin_direction_of_columns_that_nearly_depend(n_steps):
    x, _ = mixture(4000, 3, 1)
    x[:, 2] = x[:, 0] + x[:, 1] + x[:, 2] / 10_000
    model = gmm_of(([1], [x.mean(axis=0)], [np.eye(3)]), variance_floor=1e-12)
    model.train(x, **steps(n_steps))
    exact = np.linalg.eigvalsh(np.cov(x.T.astype(np.float64), bias=True))
    assert exact[0] < 1e-8 * exact[2]  # Beyond float32.
    assert_allclose(np.linalg.eigvalsh(model.covars[0]), exact, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wide_start_survives_sums_that_have_no_digits_left(dtype, cvtype):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 1e11, (4, 19))
    x = (centres.repeat(300, axis=0) + rng.normal(size=(1200, 19)) * (np.arange(19) % 2)).astype(
        dtype
    )
    covar = np.eye(19) if cvtype == "full" else np.ones(19)
    model = gmm_of((np.full(4, 0.25), centres, [covar * 1e20] * 4))
    assert np.isfinite(model.train(x, **steps(3)))
    assert_usable(model, x)


def test_a_starved_component_keeps_its_place_with_next_to_no_weight(cvtype):
    x, start = mixture(600, 3, 256, cvtype=cvtype)
    start.means[9] = 1e4
    model = gmm_of(start)
    assert np.isfinite(model.train(x))
    assert_array_equal(model.means[9], 1e4)
    assert_array_equal(model.covars[9], start.covars[9])
    assert 0 < model.weights[9] < 1e-12
    assert_usable(model, x)


@pytest.mark.large
def test_a_component_at_the_edge_of_the_data_moves_as_in_exact_em(cvtype):
    """All of its posteriors are below the cutoff that its weight gives it."""
    x, start = mixture(20_000, 19, 32, cvtype=cvtype)
    start.means[:] *= 3
    x = gmm_of(start).sample(20_000).astype(np.float32)
    start.means[0] = x.mean(axis=0) + 2.4
    model = gmm_of(start)
    posteriors = model.aposteriori(x.astype(np.float64))[:, 0]
    assert 1e-10 < posteriors.sum() < 0.1
    model.train(x, **steps(1))
    assert_allclose(model.means[0], posteriors @ x / posteriors.sum(), atol=1e-4)


def test_fewer_distinct_rows_than_components_gives_a_warning_and_a_finite_model(cvtype):
    model, x = GMM(6, 3, cvtype=cvtype), np.eye(3, dtype=np.float32).repeat(200, axis=0)
    with pytest.warns(PyCASPWarning, match="3 distinct rows for 6 components") as caught:
        assert np.isfinite(model.train(x))
    assert caught[0].filename == __file__
    assert_usable(model, x)


def test_a_constant_column_gets_the_variance_floor(cvtype):
    x, _ = mixture(500, 3, 2)
    x[:, 1] = 1234.5
    model = GMM(2, 3, cvtype=cvtype, variance_floor=1e-3)
    model.train(x)
    assert_allclose(matrices(model)[:, 1], [[0, 1e-3, 0]] * 2, atol=1e-9)
    assert_allclose(model.means[:, 1], 1234.5)


@pytest.mark.parametrize("dtype", [np.float32, large(np.float64)])
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda x: x[:12], id="fewer rows than features"),
        pytest.param(lambda x: np.vstack([x, x[:1].repeat(900, axis=0)]), id="a spike"),
        pytest.param(lambda x: np.vstack([x, x[:3] * 1e6]), id="outliers"),
        pytest.param(lambda x: x[:, [0, 1] * 9 + [2]] * 1e6, id="large copied columns"),
        pytest.param(lambda x: x * np.logspace(-8, 8, 19), id="unlike scales"),
        pytest.param(lambda x: (x > 3.5) * 1.0, id="binary"),
        pytest.param(lambda x: x * 1e-9, id="all below the floor"),
        pytest.param(lambda x: x + 1e7, id="few digits left"),
    ],
)
def test_data_that_makes_components_collapse_gives_a_finite_model(spoil, dtype, cvtype):
    x = spoil(mixture(600, 19, 4)[0]).astype(dtype)
    model = GMM(8, 19, cvtype=cvtype)
    assert np.isfinite(model.train(x, **steps(12)))
    assert_usable(model, x)
