"""The compiled GMM kernels against their NumPy twins, and both against the formula."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from pycasp import GMM, backends
from pycasp.backends.device import GPU
from pycasp.specializers.gmm.em import Evaluation, Passes
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.spec import VARIANTS, Shape
from pycasp.specializers.rows import Rows
from support import TARGETS, at_the_edge, built_for, gmm_of, large, mixture

# Each term of a cost rounds to the data's precision, and posteriors inherit the summed error.
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-11}
CVTYPES = "diag", "full"
SIZES = [(1, 1), (1, 7), (63, 1), (64, 2), (65, 3), (257, 13), (4099, 5), (700, 131)]
# With 19 features in float32, other tests build these libraries too.
EACH_VARIANT = [("fused", "full"), ("V1", "full"), ("V2", "diag"), ("V3", "diag"), ("V4", "full")]
# A comment that lies in the part of the templates that only this variant includes.
OWN_CODE = {"fused": "The fused pass", **{name: f"{name}: a task for" for name in VARIANTS[1:]}}


def assert_matches_twin(x, params, intervals=..., weights=None, *, backend=None, **changes):
    backend = backend or backends.select("GMM", "openmp")
    rows, mixtures = Rows.check(x, x.shape[1], intervals, weights), Mixtures.of(params, 1e-6)
    shape = Shape.of(mixtures.form.name, x.itemsize, x.shape[1], len(params.weights))
    spec = replace(shape.spec("fused", backend.target), **changes)
    both, tolerance = (backend, backends.select("GMM", "numpy")), TOLERANCE[x.dtype.type]

    ours, twin = (Evaluation(each, spec, rows, mixtures) for each in both)
    assert_allclose(ours.score(), twin.score(), rtol=tolerance / 10, atol=tolerance)
    posteriors = twin.posteriors()
    found = ours.posteriors()
    assert_allclose(found.read() if backend.device else found, posteriors, atol=tolerance)
    chosen = posteriors[np.arange(rows.count), ours.predict()]
    assert_allclose(chosen, posteriors.max(axis=1), atol=tolerance)  # A near tie may go either way.

    passes = [Passes(each, spec, rows, mixtures.sizes, [rows.count]) for each in both]
    a, b = (each.first_moments(mixtures) for each in passes)
    assert a.log_likelihood == pytest.approx(b.log_likelihood, rel=tolerance / 10)
    assert passes[0].assess(mixtures, None) == a.log_likelihood / rows.count
    for name in ("counts", "first", "second"):
        theirs = getattr(b, name)
        assert_allclose(getattr(a, name), theirs, atol=tolerance * max(np.abs(theirs).max(), 1))


def assert_every_path_matches_twin(n_features, dtype, cvtype, /, most_rows=9000, **options):
    """Dense and sparse tiles, far components, weights, ragged intervals, and several chunks."""
    rng = np.random.default_rng(0)
    for n_rows, n_components in [
        (1, 1),
        (333, 7),
        (most_rows if n_features < 99 else min(most_rows, 1500), 23),
    ]:
        x, params = mixture(n_rows, n_features, n_components, dtype, cvtype=cvtype)
        assert_matches_twin(at_the_edge(x), params, **options)

    starts = rng.integers(0, len(x) - 200, 40)
    ragged = np.column_stack([starts, starts + rng.choice([0, 1, 2, 63, 64, 65, 200], 40)])
    intervals, weights = [(7, 7), *ragged, (len(x) - 64, len(x))], rng.integers(0, 4, len(x))
    assert_matches_twin(x, params, intervals, weights, **options)

    params.means[:] += rng.normal(0, 5 / np.sqrt(n_features), params.means.shape)
    x = gmm_of(params).sample(min(most_rows, 1000)).astype(dtype)
    assert_matches_twin(x, params, ..., weights[: len(x)], **options)

    x[::3] += 5000
    params.means[::3] += 5000
    assert_matches_twin(x, params, **options)


@pytest.mark.parametrize(
    ("cvtype", "n_features", "dtype"),
    [
        *((cvtype, D, np.float32) for D in (1, 16, 19, 129) for cvtype in CVTYPES),
        *((cvtype, 3, np.float64) for cvtype in CVTYPES),
        *(large(cvtype, 3, np.float32) for cvtype in CVTYPES),
        *(large(cvtype, 19, np.float64) for cvtype in CVTYPES),
        *(large("diag", D, np.float32) for D in (39, 150)),
    ],
)
def test_kernels_match_their_twins_at_awkward_sizes(cvtype, n_features, dtype):
    for n_rows, n_components in SIZES + [(130, m) for m in range(4, 13)]:
        x, params = mixture(n_rows, n_features, n_components, dtype, cvtype=cvtype)
        assert_matches_twin(at_the_edge(x), params)
    assert_every_path_matches_twin(n_features, dtype, cvtype)


@pytest.mark.parametrize(
    ("variant", "cvtype", "n_features", "dtype"),
    [
        ("V1", "diag", 3, np.float64),
        ("V2", "full", 3, np.float64),
        ("V3", "diag", 3, np.float64),
        ("V4", "full", 3, np.float64),
        large("V1", "full", 130, np.float32),
        large("V2", "diag", 130, np.float32),
        large("V3", "full", 130, np.float32),
        large("V4", "diag", 130, np.float32),
    ],
)
def test_each_variant_matches_the_twins(variant, cvtype, n_features, dtype):
    """Each meets both covariance types, both precisions, and a library for any feature count."""
    assert_every_path_matches_twin(n_features, dtype, cvtype, variant=variant)


@pytest.mark.slow
def test_whatever_tuning_may_choose_matches_the_twins(cvtype):
    for spec in Shape.of(cvtype, 4, 19, 8).candidates(backends.select("GMM", "openmp").target):
        assert_every_path_matches_twin(19, np.float32, cvtype, **vars(spec))


@pytest.mark.widths
@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(
    ("cvtype", "dtype", "variant"),
    [("diag", np.float32, "fused"), ("full", np.float64, "fused"), ("full", np.float32, "V4")],
)
def test_the_templates_serve_every_vector_width(target, cvtype, dtype, variant):
    assert_every_path_matches_twin(19, dtype, cvtype, backend=built_for(target), variant=variant)


@pytest.mark.parametrize(
    ("n_features", "dtype", "cvtype"),
    [
        *((3, np.float64, cvtype) for cvtype in CVTYPES),
        *((D, np.float32, "diag") for D in (19, 39, 130)),
        *((D, np.float32, "full") for D in (19, 65)),  # The widest of each is loaded in slabs.
    ],
)
def test_a_gpus_kernels_match_their_twins(gpu, n_features, dtype, cvtype):
    for n_rows, n_components in [(128, 4), (129, 33), (1100, 2)]:
        x, params = mixture(n_rows, n_features, n_components, dtype, cvtype=cvtype)
        assert_matches_twin(x, params, backend=gpu)
    assert_every_path_matches_twin(n_features, dtype, cvtype, most_rows=260, backend=gpu)


def test_so_do_the_taller_blocks_of_a_large_card(gpu):
    block = Shape.of("diag", 4, 41, 64).spec("fused", GPU(132, 227 << 10)).costs
    assert block.height == 8
    assert_every_path_matches_twin(41, np.float32, "diag", 260, backend=gpu, costs=block)


def test_whatever_tuning_may_choose_for_a_gpu_matches_the_twins(gpu, cvtype):
    for spec in Shape.of(cvtype, 4, 3, 8).candidates(gpu.target)[1:]:
        assert_every_path_matches_twin(3, np.float32, cvtype, 600, backend=gpu, **vars(spec))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_a_model_with_given_parameters_scores_as_scipy_does(backend, dtype, tolerance, cvtype):
    x, params = mixture(500, 3, 9, dtype, cvtype=cvtype)
    x[:100] *= 4  # Into the tails, for the whole range of exp.
    gaussians = [multivariate_normal(*pair) for pair in zip(*params[1:], strict=True)]
    joint = np.log(params.weights) + np.column_stack([each.logpdf(x) for each in gaussians])
    scores, model = logsumexp(joint, axis=1), gmm_of(params)

    assert_allclose(model.score(x), scores, rtol=tolerance / 10)
    expected = np.exp(joint - scores[:, None])
    assert_allclose(model.aposteriori(x), expected, rtol=10 * tolerance, atol=1e-20)
    assert_array_equal(model.predict(x), joint.argmax(axis=1))


@pytest.mark.parametrize(
    ("shape", "cvtype", "variant"),
    [
        ((30_000, 19, 5), "diag", None),
        ((9000, 19, 1500), "diag", None),
        ((6000, 129, 3), "full", None),
        *(((20_000, 19, 5), cvtype, variant) for variant, cvtype in EACH_VARIANT),
    ],
)
def test_one_seed_gives_the_same_bits_at_any_thread_count(monkeypatch, shape, cvtype, variant):
    x, _ = mixture(*shape)
    results = set()
    for threads, work_per_launch in [(1, 1 << 32), (2, 1 << 32), (4, 1 << 26), (5, 1)]:
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        monkeypatch.setattr(backends.select("GMM", "openmp"), "work_per_launch", work_per_launch)
        model = GMM(shape[2], shape[1], cvtype=cvtype, backend="openmp", variant=variant)
        likelihood = model.train(x, max_em_iters=2)
        results.add((likelihood, *(array.tobytes() for array in (*model.params, model.score(x)))))
    assert len(results) == 1


@pytest.mark.parametrize(("variant", "cvtype"), EACH_VARIANT)
def test_the_variant_that_is_named_is_the_one_that_runs_and_gives_the_same_sums(
    variant, cvtype, monkeypatch
):
    x, start = mixture(5000, 19, 5, cvtype=cvtype)
    backend, specs = backends.select("GMM", "openmp"), set()
    launch = backend.launch
    monkeypatch.setattr(backend, "launch", lambda *call: specs.add(call[0]) or launch(*call))
    found = gmm_of(start, backend="openmp", variant=variant).statistics(x)
    (spec,) = specs
    source = backend._library(spec).source
    assert [name for name in VARIANTS if OWN_CODE[name] in source] == [variant]
    expected = gmm_of(start, backend="numpy").statistics(x)
    assert_allclose(found.second, expected.second, rtol=1e-4, atol=1e-2)


def test_a_gpu_sums_in_parts_that_fit_and_in_runs_that_keep_their_digits(gpu, monkeypatch):
    """Several bands, parts of several slices, and slices that are longer than one float32 sum."""
    monkeypatch.setattr(gpu.device, "target", replace(gpu.target, multiprocessors=1))
    monkeypatch.setattr("pycasp.specializers.gmm.gpu._WORK_BYTES", 1 << 21)
    for n_rows, n_components in [(16_000, 2), (4500, 70)]:
        x, params = mixture(n_rows, 3, n_components)
        x[::7] += 5000
        params.means[-1] += 5000
        assert_matches_twin(x, params, backend=gpu)
