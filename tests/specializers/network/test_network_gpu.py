"""What only a GPU does with a network. `test_network_compiler.py` has its operators."""

import functools
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from onnx_support import Builder, dense, every_product
from pycasp import BackendError, Network, Pipeline, transfers
from pycasp.backends.device import DeviceFullError
from pycasp.errors import FallbackWarning
from pycasp.specializers import feed
from pycasp.specializers.network import engines, model
from support import noise

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.1, (80, 5)).astype(np.float32)
X = RNG.normal(size=(70, 80)).astype(np.float32)
Y = np.tanh(X @ WEIGHTS)


@pytest.fixture
def path(tmp_path):
    return dense(tmp_path / "dense.onnx", WEIGHTS)


def test_tensor_cores_keep_11_bits_and_take_half_precision_where_it_has_the_range(gpu, tmp_path):
    path, x = every_product(tmp_path / "a.onnx"), RNG.normal(size=(3, 1, 700))
    network, exact = Network(path, precision="int8"), Network(path, backend="numpy")(x)
    error = np.linalg.norm(network(x) - exact) / np.linalg.norm(exact)
    if gpu.target.has_tensor_cores:
        assert 1e-5 < error < 4e-3
        assert "tf32 product, absolute" in network.explain()
        assert "float16 product" in network.explain()
    else:
        assert error < 1e-5


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_values_beyond_half_precision_keep_their_digits(gpu, tmp_path, scale):
    b = Builder(x=["N", 80])
    outputs = b.MatMul(b.Relu("x"), WEIGHTS), b.MatMul(b.Tanh(b.Div("x", scale)), scale * WEIGHTS)
    found = Network(b.save(tmp_path / "a.onnx", *outputs), precision="int8")(scale * X)
    assert_allclose(np.divide(found, scale), [X.clip(0) @ WEIGHTS, np.tanh(X) @ WEIGHTS], atol=5e-3)


def test_a_wide_lstm_with_its_batch_inside(gpu, tmp_path):
    """It has more units than a block has threads for, and its sequences fill over one group."""
    b = Builder(x=["N", 3, 4])
    weights = (b.random(2 * 4 * 132, n).reshape(2, -1, n) for n in (4, 132))
    y = b.LSTM(
        b.Transpose("x", perm=[1, 0, 2]), *weights, hidden_size=132, direction="bidirectional"
    )
    path, x = b.save(tmp_path / "a.onnx", b.Transpose(y, perm=[2, 0, 1, 3])), X[:17, :12]
    network, x = Network(path, precision="int8"), x.reshape(-1, 3, 4)
    assert_allclose(network(x), Network(path, backend="numpy")(x), atol=1e-3)
    assert network.engine == "compiled"


def test_features_stay_on_the_device_and_so_do_the_weights(gpu, tmp_path):
    network, samples = Network(dense(tmp_path / "a.onnx", WEIGHTS[:19])), noise(4000)
    pipeline = Pipeline(functools.partial(pycasp.mfcc, rate=16000), network)
    expected = pipeline(samples)
    with transfers() as moved:
        assert_array_equal(pipeline(samples), expected)
    assert moved.bytes_uploaded == 0
    assert moved.bytes_downloaded < expected.nbytes + 64
    assert_allclose(expected, np.tanh(pycasp.mfcc(samples, 16000) @ WEIGHTS[:19]), atol=1e-5)


@pytest.mark.parametrize(("n_bytes", "n_uploads"), [(1, 70), (8 * 320, 9)])
def test_rows_go_up_once_in_parts_and_come_back_in_order(
    gpu, path, monkeypatch, n_bytes, n_uploads
):
    monkeypatch.setattr(engines, "_UPLOADED_BYTES", n_bytes)
    (network := Network(path))(X[:1])
    with transfers() as moved:
        assert_allclose(list(network.map_rows(X)), Y, atol=1e-5)
    assert (moved.uploads, moved.bytes_uploaded) == (n_uploads, X.nbytes)
    assert_allclose(np.concatenate(list(network.map([X[:9], X[9:]]))), Y, atol=1e-5)


def test_bad_values_are_refused_wherever_they_lie(gpu, path):
    (x := X.copy())[40, 3] = np.nan
    for given in (x, gpu.upload(x), 1e300 * X.astype(float)):
        with pytest.raises(ValueError, match="NaN, infinite or beyond float32"):
            Network(path)(given)
    with pytest.raises(ValueError, match="NaN, infinite or beyond float32"):
        list(Network(path).map_rows(x))


def test_a_full_device_takes_smaller_batches(gpu, path, monkeypatch):
    (network := Network(path))(X[:1])
    expected, empty = network(X), gpu.device.empty
    most = 3 * network._programs.latest.program.sample_bytes // 4

    def crowded(shape, dtype):
        if len(shape) == 1 and shape[0] > most:
            raise DeviceFullError("It is full.")
        return empty(shape, dtype)

    monkeypatch.setattr(gpu.device, "empty", crowded)
    assert_array_equal(network(X), expected)
    most = 1
    with pytest.raises(DeviceFullError):
        network(X)


def test_every_shape_runs_on_the_device(gpu, tmp_path):
    b = Builder(x=["N", "T"])
    network = Network(b.save(tmp_path / "a.onnx", b.Neg("x")))
    for length in range(132, 160, 4):
        assert_array_equal(network(np.ones((1, length))), -np.ones((1, length)))
        assert network.engine == "compiled"


@pytest.fixture
def card(gpu, monkeypatch):
    """Any device stands for the card, beside a host of one core."""
    monkeypatch.setenv("PYCASP_BACKEND", "auto")
    monkeypatch.setattr(feed, "usable_card", lambda number: gpu.device)
    for module in (feed, model):
        monkeypatch.setattr(module, "available_cores", lambda: 1)
    feed.warn_of_cpu.cache_clear()
    return gpu.device


def is_on_the_card(network):
    with transfers() as moved:
        assert_allclose(network(X.copy()), Y, atol=1e-5)
    return moved.uploads > 0


def test_auto_takes_the_card_only_for_enough_work(card, path):
    network = Network(path)
    busy = network.expecting(1e12)
    assert is_on_the_card(busy)
    assert is_on_the_card(pickle.loads(pickle.dumps(busy.expecting(0))))
    assert not is_on_the_card(network)
    assert not is_on_the_card(network.expecting(1e9))
    assert not is_on_the_card(Network(path, backend="openmp").expecting(1e12))


def test_the_card_is_given_back_with_the_network(card, path, monkeypatch):
    gc.collect()
    calls = []
    monkeypatch.setattr(card, "release", lambda: calls.append(1))
    (busy := Network(path).expecting(1e12))(X)
    assert not calls
    del busy
    assert calls == [1]


def test_a_card_that_fails_costs_auto_only_a_warning(card, gpu, path, monkeypatch):
    def fail(*_):
        raise BackendError("It is on fire.")

    monkeypatch.setattr(type(gpu), "launch", fail)
    with pytest.warns(FallbackWarning, match="running on the CPU.*on fire"):
        assert_allclose(Network(path).expecting(1e12)(X), Y, atol=1e-5)


def test_what_is_expected_is_no_part_of_a_fingerprint(path):
    """Or a batch that gained a file could not be resumed."""
    network = Network(path)
    assert pycasp.fingerprint(network.expecting(1e12)) == pycasp.fingerprint(network)
    with pytest.raises(ValueError, match="multiply_adds must be a number"):
        network.expecting("a lot")
