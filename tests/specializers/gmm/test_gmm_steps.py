"""Whole EM steps in one launch, against the same steps taken one by one with NumPy's M-step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycasp import backends
from pycasp.specializers.gmm.spec import GMMSpec
from support import assert_same_parameters, at_the_edge, gmm_of, mixture, steps


@pytest.fixture(params=["openmp", "numpy"])
def launches(request, monkeypatch):
    """The kernels that have been launched on each back end that takes whole steps."""
    monkeypatch.setenv("PYCASP_BACKEND", request.param)
    backend, names = backends.select("GMM"), []
    launch = backend.launch
    monkeypatch.setattr(backend, "launch", lambda *call: names.append(call[1]) or launch(*call))
    return names


def trained(x, start, variance_floor=1e-6, **options):
    model, trail = gmm_of(start, variance_floor=variance_floor), []
    model.train(x, callback=lambda step: trail.append(step.log_likelihood), **options)
    return model.params, trail


def assert_as_one_by_one(x, start, tolerance, /, **options):
    params, trail = trained(x, start, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GMMSpec, "takes_steps", lambda self, target: False)
        patch.setenv("PYCASP_BACKEND", "numpy")
        expected, expected_trail = trained(x, start, **options)
    assert_same_parameters(params, expected, tolerance)
    assert_allclose(trail, expected_trail, rtol=tolerance)
    return len(trail)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
@pytest.mark.parametrize("n_components", [1, 2, 9])
def test_a_small_fit_is_one_launch(launches, cvtype, dtype, tolerance, n_components):
    x, start = mixture(1000, 3, n_components, dtype, cvtype=cvtype)
    trained(at_the_edge(x), start, **steps(5))
    assert launches == ["gmm_steps"]
    assert_as_one_by_one(x, start, tolerance, sample_weight=np.arange(1000) % 3, **steps(5))


@pytest.mark.parametrize("min_em_iters", [0, 16, 37])
def test_it_stops_at_the_same_step(launches, cvtype, min_em_iters):
    x, start = mixture(1000, 3, 4, np.float64, cvtype=cvtype)
    options = {"min_em_iters": min_em_iters, "max_em_iters": 99, "tolerance": 3e-4}
    assert max(min_em_iters, 2) <= assert_as_one_by_one(x, start, 1e-8, **options) < 99


@pytest.mark.parametrize("trouble", ["floor", "far", "starved", "moved"])
def test_only_a_step_that_needs_a_second_pass_falls_back_to_the_host(launches, cvtype, trouble):
    x, start = mixture(1000, 3, 4, np.float64, cvtype=cvtype)
    if trouble in ("far", "starved"):
        start.means[3] += 1e4
    x[: {"far": 200, "moved": 1000}.get(trouble, 0)] += 1e4
    floor = 0.9 if trouble == "floor" else 1e-6
    trained(x, start, floor, **steps(4))
    assert (launches == ["gmm_steps"]) == (trouble in ("floor", "far"))
    assert_as_one_by_one(x, start, 1e-6, variance_floor=floor, **steps(4))
