"""Laws that hold for any data, checked on problems drawn at random from fixed seeds."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import assert_same_parameters, gmm_of, large, mixture, steps

# These seeds have a variant, and a shape for which other tests build it too.
WIDE, NARROW = (19, np.float32), (3, np.float64)
VARIANTS = {1: ("V1", WIDE), 2: ("V2", WIDE), 3: ("V4", WIDE), 4: ("V3", WIDE)}
VARIANTS |= {6: ("V1", NARROW), 7: ("V2", NARROW), 8: ("V3", NARROW), 9: ("V4", NARROW)}
SEEDS = [seed if seed in (0, 8, 9, 11, 12) else large(seed) for seed in range(20)]
pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("seed", SEEDS)]


@pytest.fixture
def problem(seed):
    """Rows, a model for them, and what rounding may change. Scales, offsets and overlap vary."""
    rng = np.random.default_rng(seed)
    cvtype, drawn = ("diag", "full")[seed % 2], [WIDE, NARROW][rng.integers(2)]
    variant, (n_features, dtype) = VARIANTS.get(seed, (None, drawn))
    _, (weights, means, covars) = mixture(
        1, n_features, rng.integers(1, 24), seed=seed, cvtype=cvtype
    )
    scale = 10 ** rng.uniform(-1.5, 3, n_features)
    means = (means * rng.choice([1, 3, 50]) + rng.choice([0, 300])) * scale
    covars = covars * (np.outer(scale, scale) if cvtype == "full" else scale**2)
    x = gmm_of((weights, means, covars)).sample(int(rng.integers(1500, 5000))).astype(dtype)
    start = weights, means + rng.normal(0, 0.3, means.shape) * scale, 2 * covars
    return x, gmm_of(start, variant=variant), {np.float32: 1e-4, np.float64: 1e-9}[dtype]


def standardised(model, unit):
    """Its parameters in units of another model's deviations, and from that one's means."""
    weights, means, covars = model.params
    full = covars.ndim == 3
    scale = np.sqrt(unit.covars.diagonal(axis1=1, axis2=2) if full else unit.covars)
    squares = scale[:, :, None] * scale[:, None] if full else scale**2
    return weights, (means - unit.means) / scale, covars / squares


def test_posteriors_sum_to_one_and_the_label_is_the_likeliest(problem):
    x, model, rounding = problem
    posteriors = model.aposteriori(x)
    assert posteriors.min() >= 0
    assert_allclose(posteriors.sum(axis=1), 1, atol=rounding / 10)
    assert_allclose(
        posteriors[np.arange(len(x)), model.predict(x)], posteriors.max(axis=1), rounding
    )


def test_statistics_add_over_any_parts_in_any_order(problem, seed):
    x, model, rounding = problem
    rng = np.random.default_rng(seed)
    parts = np.split(rng.permutation(x), np.sort(rng.integers(len(x), size=4)))
    whole, added = model.statistics(x), sum(map(model.statistics, parts))
    assert added.n_rows == len(x)
    assert added.counts.sum() == pytest.approx(len(x), rel=rounding)
    assert added.log_likelihood == pytest.approx(whole.log_likelihood, rel=rounding / 10)

    one, other = gmm_of(model.params), gmm_of(model.params)
    one.update(whole)
    other.update(added)
    assert_same_parameters(standardised(one, model), standardised(other, model), 3 * rounding)


def test_em_never_lowers_the_likelihood(problem):
    x, model, rounding = problem
    likelihoods = [model.score(x).sum(dtype=np.float64)]
    model.train(x, **steps(8), callback=lambda step: likelihoods.append(step.log_likelihood))
    assert likelihoods[1] > likelihoods[0]
    for before, after in itertools.pairwise(likelihoods):
        assert after > before - rounding / 10 * len(x)
    assert likelihoods[-1] == pytest.approx(model.score(x).sum(dtype=np.float64), rel=rounding / 10)


def test_a_step_keeps_the_mean_of_the_data(problem):
    x, model, rounding = problem
    model.train(x, **steps(1))
    error = model.weights @ model.means - x.mean(axis=0, dtype=np.float64)
    assert_allclose(error / x.std(axis=0), 0, atol=rounding)
