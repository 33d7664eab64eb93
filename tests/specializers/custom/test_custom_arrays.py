"""Elementwise functions and stencils on arrays of every shape and layout."""

import functools
import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import pycasp
from support import at_the_edge

WEIGHTS = np.random.default_rng(0).random((3, 5))
MODES = {"mirror": "mirror", "clamp": "nearest", "repeat": "wrap", "constant": "constant"}


@pycasp.elementwise
def gain(power, noise=1.0):
    return max(1.0 - noise / power, 0.1)


@pycasp.elementwise
def decibels(x):
    return 10 * math.log10(x)


def gain_in_numpy(power, noise):
    return np.maximum(1 - noise / power, 0.1)


def positive(shape, dtype=np.float64):
    return np.asarray(np.random.default_rng(len(shape)).uniform(0.5, 4, shape), dtype)


def blur(a):
    total = 0
    for i in range(-1, 2):
        for j in range(-3, 2):
            total += WEIGHTS[i + 1, j + 3] * a[i, j]
    return total


@pytest.mark.parametrize(
    "shapes",
    [
        ((1037,), ()),
        ((37, 67), (67,)),
        ((37, 1), (1, 3)),
        ((3, 1, 5, 2), (4, 1, 2)),
        ((0, 3), (3,)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arguments_broadcast_as_for_a_ufunc(backend, shapes, dtype):
    power, noise = (positive(shape, dtype) for shape in shapes)
    expected = gain_in_numpy(power, noise)
    assert_allclose(gain(power, noise=noise), expected, rtol=1e-6, strict=True)


def test_any_layout_is_read_in_place_and_not_past_its_end(backend):
    x = at_the_edge(positive((21, 35)))
    unaligned = np.frombuffer(b"." + x.tobytes(), offset=1)
    for view in (x, x.T, x[::-2, 1::3], x[:, -1], np.broadcast_to(x[-1], (4, 35)), unaligned):
        assert_allclose(gain(view, x[-1, -1]), gain_in_numpy(view, x[-1, -1]))
        assert_allclose(gain.sum(view, axis=0), gain_in_numpy(view, 1).sum(axis=0))


def test_the_precision_follows_the_arrays_and_not_pythons_numbers(backend):
    single = positive((3,), np.float32)
    given = (single, 2.0), (single, np.ones(3)), ([2, 4], 1), (single.astype(">f4"), True)
    assert [gain(*each).dtype.itemsize for each in given] == [4, 8, 8, 4]
    assert gain(2, 1) == 0.5
    assert np.isscalar(gain(2, 1))


@pytest.mark.parametrize("kind", ["sum", "min", "max"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), ()])
def test_reductions_are_numpys(backend, kind, axis):
    power, noise = positive((5, 41, 19)), positive((41, 1)) / 3
    for keepdims in (False, True):
        expected = getattr(np, kind)(gain_in_numpy(power, noise), axis, keepdims=keepdims)
        found = getattr(gain, kind)(power, noise, axis=axis, keepdims=keepdims)
        assert_allclose(found, expected, strict=True)


def test_reductions_of_nothing_and_of_nan(backend):
    assert gain.sum(np.empty((0, 2)), axis=0).tolist() == [0, 0]
    assert np.isnan([decibels.min([1, -1, 2]), decibels.max([1, -1, 2])]).all()
    with pytest.raises(ValueError, match="no max of no values"):
        gain.max([])


def test_a_sum_makes_no_array_and_does_not_depend_on_the_threads():
    column, row, sums = positive((3000, 1), np.float32), positive((3000,), np.float32), []
    gain.sum(column[:1], row)
    tracemalloc.start()
    sums.append(gain.sum(column, row))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    pycasp.configure({"threads": 3})
    assert gain.sum(column, row) == sums[0]
    assert_allclose(sums[0], gain_in_numpy(column, row).sum(dtype=float), rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gain(np.ones(3), np.ones(4)), r"power is \(3,\), noise is \(4,\)"),
        (lambda: gain(["a"]), "power"),
        (lambda: gain([1j]), "power"),
        (lambda: gain(1, None), "noise must be a number"),
        (lambda: gain(np.array([2**60])), r"beyond 2\*\*53"),
        (lambda: gain.sum(np.ones(3), axis=1), "axis must be"),
        (lambda: pycasp.stencil(blur)(np.ones(3)), "2-D stencil"),
        (lambda: pycasp.stencil(boundary="reflect"), "mirror"),
        (lambda: pycasp.stencil(blur, fill=1), "goes with"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("boundary", MODES)
def test_a_stencil_is_scipys_filter_at_any_size(backend, boundary):
    fill = 2.5 * (boundary == "constant")
    compiled = pycasp.stencil(blur, boundary=boundary, fill=fill)
    for shape in (23, 70), (3, 1100), (1, 9), (9, 1), (2, 2):
        x = at_the_edge(positive(shape))
        expected = ndimage.correlate(x, WEIGHTS, mode=MODES[boundary], cval=fill, origin=(0, 1))
        assert_allclose(compiled(x), expected)


def test_a_stencil_of_one_axis_with_far_neighbours_and_other_arguments(backend):
    @pycasp.stencil(boundary="repeat")
    def echo(x, other, strength):
        return x[0] + strength * gain(x[-500], other[1])

    for n in (3, 2500):
        x, other = positive((2 * n,), np.float32)[::2], positive((n,), np.float32)
        expected = x + 0.5 * gain_in_numpy(np.roll(x, 500), np.roll(other, -1))
        assert_allclose(echo(x, other, 0.5), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("last", "kernels"),
    [
        (decibels, ["map_values"]),
        (functools.partial(decibels.max, axis=1), ["reduce_values"]),
        (functools.partial(np.sum, axis=0), ["reduce_values"]),
        (pycasp.stencil(blur), ["map_values", "apply_stencil"]),
        (np.sort, ["map_values"]),
    ],
)
def test_stages_of_a_pipeline_fuse_into_one_kernel(backend, monkeypatch, last, kernels):
    x, launched, launch = positive((30, 20)), [], backend.launch
    stages = functools.partial(gain, noise=positive((20,))), functools.partial(gain, 2.0), last
    expected = functools.reduce(lambda value, stage: stage(value), stages, x)
    monkeypatch.setattr(backend, "launch", lambda *a: launched.append(a[1]) or launch(*a))
    assert_allclose(pycasp.Pipeline(*stages)(x), expected, rtol=1e-13, strict=True)
    assert launched == kernels


def test_stages_of_different_precisions_give_what_they_would_apart(backend):
    x, wider = positive((9,), np.float32), functools.partial(gain, noise=np.float64(-1))
    assert_array_equal(pycasp.Pipeline(gain, wider)(x), wider(gain(x)), strict=True)


def test_results_stay_on_a_gpu_between_stages(gpu):
    x = positive((64, 64))
    with pycasp.transfers() as moved:
        pycasp.Pipeline(gain, pycasp.stencil(blur), decibels.sum)(x)
    assert moved.bytes_downloaded < x.nbytes / 10
    assert x.nbytes <= moved.bytes_uploaded < 1.1 * x.nbytes


@pycasp.stencil
def slope(a):
    return a[1, 0] - a[0, -1]


OUTPUTS = {
    "plain": lambda x: at_the_edge(np.empty_like(x)),
    "transposed": lambda x: np.empty(x.shape[::-1]).T,
    "strided": lambda x: np.empty((len(x), 2 * x.shape[1]))[:, ::2],
    "float32": lambda x: np.empty(x.shape, np.float32),
    "the input": lambda x: x,
    "the input reversed": lambda x: x[::-1],
}


@pytest.mark.parametrize("function", [gain, slope], ids=["elementwise", "stencil"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_result_can_be_written_to_any_array_of_its_shape(backend, function, kind):
    x = np.random.default_rng(0).uniform(1, 2, (70, 37))
    expected, out = function(x), OUTPUTS[kind](x)
    assert function(x, out=out) is out
    assert_array_equal(out, expected.astype(out.dtype))
    assert_array_equal(gain(out), gain(out.copy()))  # No stale copy of it is left on a device.


@pytest.mark.parametrize("function", [gain, slope], ids=["elementwise", "stencil"])
def test_writing_to_a_plain_array_needs_no_other(function):
    x, out = np.ones((2, 1000, 1000))
    function(x, out=out)
    tracemalloc.start()
    function(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_a_stage_of_a_pipeline_writes_its_output_though_others_follow(backend):
    x, out, scalar = np.arange(1.0, 9), np.zeros(8), np.zeros(())
    pipeline = pycasp.Pipeline(gain, functools.partial(gain, 2.0, out=out), np.sum)
    assert pipeline(x) == pytest.approx(gain(2.0, gain(x)).sum())
    assert_array_equal(out, gain(2.0, gain(x)))
    assert (gain(2.0, out=scalar), scalar, gain(x[:0], out=out[:0]).shape) == (0.5, 0.5, (0,))


def test_a_parameter_that_is_called_out_is_an_argument():
    minus = pycasp.elementwise(lambda x, out: x - out, backend="numpy")
    assert minus(5, out=np.ones(2)).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros((3, 2)), r"the result's shape, \(2, 3\), not \(3, 2\)"),
        (np.zeros((2, 3), int), "not an array of int64"),
        (np.broadcast_to(0.0, (2, 3)), "not one that is read-only"),
        ([0.0] * 6, "not list"),
    ],
)
def test_an_output_that_cannot_hold_the_result_is_refused(out, message):
    for function in (gain, slope):
        with pytest.raises(ValueError, match=message):
            function(np.ones((2, 3)), out=out)
