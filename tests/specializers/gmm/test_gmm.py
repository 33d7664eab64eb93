"""What a GMM computes, on every back end."""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture

from pycasp import GMM
from support import assert_same_parameters, gmm_of, large, mixture, steps

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((50, 1, 1), np.float32, 1e-4),
        ((3001, 3, 7), np.float32, 1e-4),
        ((3001, 3, 7), np.float64, 1e-9),
        large((2000, 19, 16), np.float32, 1e-4),
        large((2000, 19, 16), np.float64, 1e-9),
    ],
)
def test_em_agrees_with_scikit_learn_from_the_same_start(shape, dtype, tolerance, cvtype):
    x, start = mixture(*shape, dtype, cvtype=cvtype)
    model, inverse = gmm_of(start), np.linalg.inv if cvtype == "full" else np.reciprocal
    likelihood = model.train(x, **steps(10))
    exact = x.astype(np.float64)
    peer = GaussianMixture(
        shape[2], covariance_type=cvtype, max_iter=10, tol=0, reg_covar=0,
        weights_init=start.weights, means_init=start.means, precisions_init=inverse(start.covars),
    ).fit(exact)  # fmt: skip

    assert_same_parameters(model.params, (peer.weights_, peer.means_, peer.covariances_), tolerance)
    assert_allclose(model.score(x), peer.score_samples(exact), rtol=tolerance)
    assert_allclose(model.aposteriori(x), peer.predict_proba(exact), atol=tolerance)
    assert np.mean(model.predict(x) == peer.predict(exact)) > 0.999
    assert likelihood == pytest.approx(peer.score(exact) * len(x), rel=tolerance / 100)
    assert model.bic(x) == pytest.approx(peer.bic(exact), rel=tolerance / 100)
    assert model.score(x).dtype == model.aposteriori(x).dtype == dtype


def test_training_stops_at_the_first_change_below_the_tolerance():
    x, start = mixture(2000, 3, 6, np.float64)
    by_steps = np.array([GMM(6, 3, start).train(x, **steps(n)) for n in range(12)])
    settled = 1 + np.argmax(np.diff(by_steps) / len(x) < 5e-4)
    assert 1 < settled < 9

    assert GMM(6, 3, start).train(x, tolerance=5e-4) == by_steps[settled]
    assert GMM(6, 3, start).train(x, tolerance=5e-4, min_em_iters=9) == by_steps[9]
    assert GMM(6, 3, start).train(x, tolerance=0) == by_steps[10]


def test_a_seeded_start_finds_separate_clusters(cvtype):
    rng = np.random.default_rng(0)
    centres = 20.0 * np.array(list(itertools.product(range(2), repeat=3)))
    x = rng.normal(centres.repeat(1000, axis=0)).astype(np.float32)
    model = GMM(8, 3, cvtype=cvtype)
    model.train(x)
    assert_allclose(model.means[model.predict(centres)], centres, atol=0.15)  # 5 standard errors
    assert_allclose(model.weights, 1 / 8, atol=1e-6)


def test_the_seed_decides_the_start_and_five_restarts_use_five():
    x, _ = mixture(6000, 3, 8)
    starts = [GMM(8, 3, seed=seed).train(x, **steps(0)) for seed in (0, 1, 2, 3, 4, 0)]
    assert len(set(starts)) == 5
    assert starts[0] == starts[-1]


def test_given_means_are_the_start_and_the_rest_is_estimated():
    x = np.random.default_rng(0).normal([[0.0] * 3] * 300 + [[50.0] * 3] * 100, 2)
    model = GMM(2, 3, means=(means := [[49] * 3, [1] * 3]))
    assert model.params is None
    model.train(x, **steps(0))
    assert_array_equal(model.means, means)
    assert_allclose(model.weights, [0.25, 0.75])
    assert_allclose(model.covars, [x[300:].var(axis=0), x[:300].var(axis=0)])


@pytest.mark.parametrize("has_start", [True, False])
def test_training_on_intervals_is_training_on_their_rows(has_start):
    x, start = mixture(9000, 19, 5)
    intervals = [(4000, 9000), (3, 3), (10, 11), (100, 777), (700, 800)]
    rows = np.concatenate([x[a:b] for a, b in intervals])
    x[50] = np.nan  # Outside every interval.
    subset, whole = (GMM(5, 19, start if has_start else None) for _ in range(2))
    assert subset.train_on_subset(x, intervals) == whole.train(rows)
    assert_same_parameters(subset.params, whole.params)


@pytest.mark.parametrize("cut", [0, 1, 33, 257])
def test_statistics_add_and_an_update_from_them_is_one_em_step(cut, cvtype):
    x, start = mixture(1000, 3, 4, cvtype=cvtype)
    stepped, updated = gmm_of(start), gmm_of(start)
    stats = sum(updated.statistics(part) for part in (x[:cut], x[cut:]))
    assert stats.n_rows == 1000
    assert stats.counts.sum() == pytest.approx(1000)
    assert stats.log_likelihood == pytest.approx(updated.score(x).sum(dtype=np.float64))

    updated.update(stats)
    stepped.train(x, **steps(1))
    assert_same_parameters(updated.params, stepped.params, 1e-5)  # float32 sums, cut differently


def test_a_component_of_no_weight_is_never_chosen():
    model = GMM(2, 1, ([0, 1], [[0], [3]], [[1], [1]]))
    assert_array_equal(model.aposteriori(np.zeros((1, 1), np.float32)), [[0, 1]])


def test_adaptation_moves_each_mean_by_its_share_of_the_rows(cvtype):
    x, prior = mixture(300, 3, 4, np.float64, cvtype=cvtype)
    x += 0.5
    prior.means[3] = 1e3  # No row comes near it.
    background = latest = gmm_of(prior)
    for iterations in (1, 2, 3):
        posteriors = latest.aposteriori(x)
        expected = (posteriors.T @ x + 8 * prior.means) / (posteriors.sum(axis=0)[:, None] + 8)
        latest = background.adapt(x, relevance=8, iterations=iterations)
        assert_same_parameters(latest.params, prior._replace(means=expected), 1e-10)
        assert_allclose(latest.score(x), gmm_of(latest.params).score(x))
    assert_same_parameters(background.params, prior)


def test_adaptation_is_an_em_step_without_relevance_and_nothing_without_rows():
    x, prior = mixture(300, 3, 4, np.float64)
    prior.means[3] = 1e3
    stepped = gmm_of(prior)
    stepped.train(x, **steps(1))
    assert_allclose(gmm_of(prior).adapt(x, relevance=0).means, stepped.means)
    assert_array_equal(gmm_of(prior).adapt(x[:0]).means, prior.means)


def test_weights_and_covariances_adapt_by_reynolds_equations(backend, cvtype):
    x, prior = mixture(300, 3, 4, np.float64, cvtype=cvtype)
    x, background = 1.2 * x - 0.3, gmm_of(prior)
    posteriors, rule = (
        background.aposteriori(x),
        "...j,...k->...jk" if cvtype == "full" else "...j,...j->...j",
    )
    counts = posteriors.sum(axis=0)
    alphas = counts / (counts + 8)

    def blend(sums, old):
        return (alphas * sums.T / counts + (1 - alphas) * old.T).T

    weights = alphas * counts / len(x) + (1 - alphas) * prior.weights
    means = blend(posteriors.T @ x, prior.means)
    squares = np.tensordot(posteriors.T, np.einsum(rule, x, x), 1)
    squares = blend(squares, prior.covars + np.einsum(rule, prior.means, prior.means))
    expected = weights / weights.sum(), means, squares - np.einsum(rule, means, means)
    found = background.adapt(x, relevance=8, parameters=["weights", "means", "covars"])
    assert_same_parameters(found.params, expected, 1e-9)
    assert_allclose(found.score(x), gmm_of(expected).score(x))
    found = background.adapt(x, relevance=8, parameters="weights")
    assert_same_parameters(found.params, prior._replace(weights=expected[0]), 1e-9)


def test_adapting_everything_is_an_em_step_without_relevance_and_nothing_without_rows(cvtype):
    x, prior = mixture(300, 3, 4, np.float64, cvtype=cvtype)
    prior.means[3] = 1e3
    (stepped := gmm_of(prior)).train(x, **steps(1))
    adapt = functools.partial(gmm_of(prior).adapt, relevance=0, parameters=prior._fields)
    assert_same_parameters(adapt(x).params[1:], stepped.params[1:], 1e-9)
    assert_same_parameters(adapt(x[:0]).params, prior, 1e-12)
    for wrong in ("variances", [], None, ["means", 3]):
        with pytest.raises(ValueError, match=r"parameters must be .*'covars'"):
            adapt(x, parameters=wrong)


def test_samples_follow_the_model_in_no_order(cvtype):
    _, params = mixture(1, 3, 3, cvtype=cvtype)
    params.means[:, 0] += [0, 30, 60]
    model = gmm_of(params)
    rows = model.sample(60_000)
    assert len(set(model.predict(rows[:50]))) == 3
    model.train(rows, **steps(1))
    assert_same_parameters(model.params, params, 0.04)  # About four standard errors.


def test_sampling_gives_the_rows_asked_for_and_follows_the_seed(cvtype):
    model = GMM(1, 3, cvtype=cvtype)
    model.train(mixture(10, 3, 1)[0])
    assert model.sample(101).shape == (101, 3)
    assert model.sample(0).shape == (0, 3)
    assert_array_equal(model.sample(5), model.sample(5))
    assert (model.sample(5) != model.sample(5, seed=1)).all()


def test_any_numeric_type_order_or_stride_is_taken_and_left_unchanged():
    x, start = mixture(200, 3, 2, np.float64)
    x = x.round()
    model = GMM(2, 3, start)
    misaligned = np.frombuffer(b"." + x.tobytes(), np.float64, offset=1).reshape(x.shape)
    strided = x.repeat(2, axis=1)[:, ::2]
    for form in (x.tolist(), x.astype(np.int16), x.astype(">f8"), x.copy("F"), strided, misaligned):
        assert_array_equal(model.score(form), model.score(x))
        model.statistics(form)
        assert_array_equal(form, x)


def test_no_rows_give_empty_results(cvtype):
    x, start = mixture(0, 3, 2, cvtype=cvtype)
    model = gmm_of(start)
    assert model.score(x).shape == model.predict(x).shape == (0,)
    assert model.aposteriori(x).shape == (0, 2)


def test_a_model_survives_pickling_and_copies_are_independent():
    x, start = mixture(100, 3, 2)
    model = GMM(2, 3, start)
    assert_array_equal(pickle.loads(pickle.dumps(model)).score(x), model.score(x))
    copy.copy(model).train(x)
    copy.copy(model).means = np.zeros((2, 3))
    assert_same_parameters(model.params, start)
