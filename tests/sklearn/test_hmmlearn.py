"""`pycasp.hmmlearn` against hmmlearn, and under hmmlearn's own tests."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hmmlearn import hmm as theirs
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import hmmlearn as ours
from pycasp.specializers.hmm import trellis
from support import python

RNG = np.random.default_rng(0)
LENGTHS = [1, 300, *RNG.integers(2, 40, 12)]
STATES = (RNG.random(sum(LENGTHS)) < 0.2).cumsum() % 3
X = RNG.normal(np.array([[0, 0, 0], [3, 0, 1], [0, 3, 5]])[STATES]) + 10
LEFT_TO_RIGHT = {"startprob_": [1, 0, 0], "transmat_": [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]]}


def fitted(module, n_mix, x=X, lengths=LENGTHS, given=(), **options):
    options = {"n_components": 3, "n_iter": 4, "random_state": 1, "init_params": "mcw", **options}
    model = module.GMMHMM(n_mix=n_mix, **options) if n_mix else module.GaussianHMM(**options)
    vars(model).update({name: np.array(value, float) for name, value in dict(given).items()})
    return model.fit(x, lengths)


def assert_alike(a, b, x=X, lengths=LENGTHS, tolerance=1e-7):
    for name in ("startprob_", "transmat_", "means_", "covars_"):
        assert_allclose(getattr(a, name), getattr(b, name), rtol=tolerance, atol=tolerance)
    assert_allclose(a.monitor_.history, b.monitor_.history, rtol=tolerance)
    assert a.score(x, lengths) == pytest.approx(b.score(x, lengths), rel=tolerance)
    assert_allclose(a.predict_proba(x, lengths), b.predict_proba(x, lengths), atol=tolerance)
    for algorithm in ("viterbi", "map"):
        (score, path), expected = (each.decode(x, lengths, algorithm) for each in (a, b))
        assert score == pytest.approx(expected[0], rel=tolerance)
        assert_array_equal(path, expected[1])


@pytest.mark.parametrize("name", ["openmp", "numpy"])
@pytest.mark.parametrize("n_mix", [0, 2])
@pytest.mark.parametrize("kind", ["diag", "spherical", "full", "tied"])
def test_a_fit_gives_what_hmmlearn_does_without_its_passes(name, n_mix, kind, monkeypatch):
    expected = fitted(theirs, n_mix, covariance_type=kind)
    monkeypatch.setenv("PYCASP_BACKEND", name)
    monkeypatch.setattr(trellis, "_VALUES_AT_ONCE", 600)
    with monkeypatch.context() as patch:
        patch.delattr("hmmlearn._hmmc.forward_log")
        (model := fitted(ours, n_mix, covariance_type=kind)).score(X, LENGTHS)
    assert_alike(pickle.loads(pickle.dumps(model)), expected)


@pytest.mark.parametrize("n_mix", [0, 2])
@pytest.mark.parametrize(
    "options",
    [{"given": LEFT_TO_RIGHT}, {"params": "mt"}, {"implementation": "scaling", "means_weight": 3}],
    ids=str,
)
def test_its_options_mean_the_same(n_mix, options):
    assert_alike(*(fitted(module, n_mix, **options) for module in (ours, theirs)))


def test_the_threads_change_no_bit():
    found = []
    for threads in (1, 3):
        pycasp.configure({"threads": threads})
        found.append(fitted(ours, 2))
    assert_alike(*found, tolerance=0)


def test_a_subclass_keeps_its_own_emissions():
    def flattened(base):
        class Flat(base):
            def _compute_log_likelihood(self, X):
                return super()._compute_log_likelihood(X) / 2

        return Flat(3, n_iter=3, random_state=0).fit(X, LENGTHS)

    assert_alike(flattened(ours.GaussianHMM), flattened(theirs.GaussianHMM))


def test_bad_input_is_refused_as_hmmlearn_refuses_it():
    model = fitted(ours, 0)
    for x, lengths, message in [
        (X, [5], "sum to"),
        (X[:, :2], None, "broadcast"),
        (X * np.nan, None, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.score(x, lengths)


def test_its_memory_does_not_grow_with_the_number_of_sequences(monkeypatch):
    monkeypatch.setattr(trellis, "_VALUES_AT_ONCE", 10_000)
    model, peaks = fitted(ours, 2), []
    model.init_params, model.n_iter = "", 1
    for n in (10, 200):
        x, lengths = np.tile(X, (n, 1)), np.tile(LENGTHS, n)
        tracemalloc.start()
        model.fit(x, lengths)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < x.nbytes / 20


@pytest.mark.slow
def test_hmmlearn_s_own_tests_pass(tmp_path):
    (tmp_path / "swap.py").write_text(
        "import hmmlearn.hmm as theirs, pycasp.hmmlearn as ours\n"
        "theirs.GaussianHMM, theirs.GMMHMM = ours.GaussianHMM, ours.GMMHMM\n"
    )
    names = "gaussian_hmm", "gmm_hmm", "gmm_hmm_new", "gmm_hmm_multisequence"
    modules = (f"hmmlearn.tests.test_{name}" for name in names)
    options = "-q", "-p", "swap", "-p", "no:cacheprovider", "--pyargs"
    result = python(
        "-m", "pytest", *options, *modules, cwd=tmp_path, OMP_NUM_THREADS=1, timeout=300
    )
    assert result.returncode == 0, result.stdout
    assert "176 passed" in result.stdout
