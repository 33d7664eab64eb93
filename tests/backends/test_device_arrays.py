"""Arrays that another library keeps on the GPU. On a card they are CuPy's.

OpenCL has no such interface, so there they are our own, as a Pipeline hands them on.
"""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import GMM, KMeans, backends, transfers
from support import assert_same_parameters, gmm_of, mixture, noise, steps
from svm_support import clusters, trained

X, START = mixture(5000, 19, 5)


class Foreign:
    """A view of an array in the simulator, which offers the CUDA array interface and no more."""

    def __init__(self, device, array, view):
        self._copy, part = device.upload(array), view(array)
        address = self._copy.address + part.ctypes.data - array.ctypes.data
        self.__cuda_array_interface__ = part.__array_interface__ | {"data": (address, False)}


@pytest.fixture
def put(gpu):
    def put(array, view=lambda array: array):
        if gpu.name == "cuda-sim":
            return Foreign(gpu.device, array, view)
        if gpu.name == "opencl":
            part = view(array)
            return gpu.device.upload(part) if part.size and part.dtype.kind == "f" else part
        import cupy

        return view(cupy.asarray(array))

    return put


def test_gmms_and_k_means_read_them_where_they_are(put):
    x, model, expected = put(X), gmm_of(START), gmm_of(START)
    with transfers() as moved:
        model.train_on_subset(x, [(9, 900), (2000, 5000)], **steps(1))
        scores, labels = model.score(x), KMeans(5, centers=START.means).predict(x)
    assert moved.bytes_uploaded + moved.bytes_downloaded < X.nbytes / 5
    expected.train_on_subset(X, [(9, 900), (2000, 5000)], **steps(1))
    assert_array_equal(scores, expected.score(X))
    assert_array_equal(labels, KMeans(5, centers=START.means).predict(X))


def test_a_seeded_start_is_the_same_as_from_the_host(put):
    models = GMM(3, 19), GMM(3, 19)
    for model, x in zip(models, (put(X), X), strict=True):
        model.train(x, **steps(1))
    assert_same_parameters(*(model.params for model in models))


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
@pytest.mark.parametrize("cost", [1, 1e5], ids=["float32", "promoted"])
def test_an_svm_downloads_only_its_support_vectors(put, kernel, cost):
    x, y = clusters(200, 2, 300, spread=1)
    x = x.astype(np.float32)
    rows = put(x)
    with transfers() as moved:
        model = trained(rows, y, kernel, cost=cost)
        values = model.decision_function(rows)
    assert moved.bytes_uploaded < x.nbytes / 10
    assert moved.bytes_downloaded < model.get_support_vectors().nbytes + x.nbytes / 20
    assert_array_equal(model.get_support_vectors(), x[model.support])
    assert_allclose(values, trained(x, y, kernel, cost=cost).decision_function(x), atol=5e-3)


def test_samples_are_read_where_they_are(put):
    samples = noise(32_000)
    expected, on_device = pycasp.mfcc(samples, 16000), put(samples)
    with transfers() as moved:
        assert_array_equal(pycasp.mfcc(on_device, 16000), expected)
    assert moved.uploads == 0


@pytest.mark.parametrize(
    "view", [lambda x: x[7:99], lambda x: x[::-3], lambda x: x[:19].T, lambda x: x[:0]]
)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_any_stride_and_type_will_do(put, view, dtype):
    x = X[:300].astype(dtype)
    assert_array_equal(gmm_of(START).score(put(x, view)), gmm_of(START).score(view(x)))


def test_labels_and_weights_may_be_there_too(put):
    x, y = clusters(60)
    model = trained(put(x), put(y), sample_weight=put(y + 1.0))
    expected = trained(x, y, sample_weight=y + 1)
    assert model.classify(put(x), put(expected.classify(x))) == 1


def test_auto_follows_the_array_and_a_named_back_end_downloads_it(put, gpu, monkeypatch):
    x, model = put(X), gmm_of(START)
    expected = model.score(X)
    monkeypatch.delenv("PYCASP_BACKEND")
    with transfers() as moved:
        assert_array_equal(model.score(x), expected)
    assert moved.bytes_downloaded < X.nbytes / 10
    assert_array_equal(gmm_of(START, backend="openmp").score(x), model.score(X))
    assert backends.select("GMM").name == "openmp"


def test_bad_ones_are_named_as_on_the_host(put):
    x = X[:50].copy()
    x[7, 2] = np.nan
    for call in (gmm_of(START).score, GMM(2, 19).train, lambda x: trained(x, np.arange(50) % 2)):
        with pytest.raises(ValueError, match="NaN in row 7, column 2"):
            call(put(x))
    gmm_of(START).train_on_subset(put(x), [(8, 50)], **steps(1))
    with pytest.raises(ValueError, match="Sample 135 is NaN"):
        pycasp.mfcc(put(x.ravel()), 16000)
    with pytest.raises(ValueError, match="4 columns, but the model has 19"):
        gmm_of(START).score(put(x[:, :4].copy()))


@pytest.mark.simulated
def test_cuda_device_id_is_obeyed_and_a_result_finds_its_way_to_another_device():
    on = {"backend": "cuda-sim"}
    pycasp.configure({"Features": on | {"cuda_device_id": 5}, "GMM": on | {"cuda_device_id": 6}})
    model, samples = gmm_of(START), noise(32_000)
    scores = pycasp.Pipeline(partial(pycasp.mfcc, rate=16000), model.score)(samples)
    for component, number in [("Features", 5), ("GMM", 6)]:
        device = backends.select(component).device
        assert (device.number, device.used > 0) == (number, True)
    assert_array_equal(scores, model.score(pycasp.mfcc(samples, 16000)))
