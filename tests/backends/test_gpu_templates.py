"""Every GPU kernel against its twin, at small sizes, within the limits of each maker's devices.

`test_opencl.py` runs this module again under Oclgrind, which is too slow for the components' tests.
"""

import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycasp
import pycasp.gmm
from gpu_support import opencl_like
from onnx_support import Builder
from pycasp import KMeans, backends
from pycasp.composition import memory
from support import gmm_of, mixture, noise, steps
from svm_support import clusters, trained

pytestmark = pytest.mark.oclgrind


def em(cvtype, D, M, variant="fused", dtype=np.float32):
    """With weights, gaps between the rows, and a component that is far from the others."""
    x, start = mixture(150, D, M, dtype, cvtype=cvtype)
    start.means[0] += 1e4
    x[::9] += 1e4
    model = gmm_of(start, variant=variant)
    model.train_on_subset(x, [(0, 50), (60, 150)], **steps(1))
    return model.means, model.weights, gmm_of(start).aposteriori(x[1:9])


def many():
    x, start = mixture(330, 3, 2)
    models = [gmm_of(start), gmm_of(mixture(9, 3, 35)[1])]
    pycasp.gmm.train_many(models, x, [[(0, 290)], [(290, 330)]], **steps(1))
    return models[0].means, models[1].weights, gmm_of(start).supervector(x[:20])


def k_means():
    x, _ = clusters(140, 3, 5, spread=4)
    model = KMeans(3, seed=1)
    model.train(x.astype(np.float32))
    return model.centers, model.predict(x.astype(np.float32))


def svm(kernel):
    x, y = clusters(45, 3, 4)
    return [trained(x.astype(np.float32), y, kernel).decision_function(x.astype(np.float32))]


def stencils():
    x = np.random.default_rng(0).random((70, 75), np.float32)
    near = pycasp.stencil(lambda a, b: a[-1, 0] + a[0, 2] * a[1, -1] - b, boundary="mirror")
    far = pycasp.stencil(lambda a: a[-40, 0] - a[0, 50], boundary="constant")
    return near(x, x[0]), far(x)


def functions():
    x = np.random.default_rng(0).random((37, 21), np.float32)
    product = pycasp.elementwise(lambda a, b: a * b)
    return product(x, x[0]), product.sum(x, x), product.max(x, x, axis=0)


def network():
    """A padded convolution, pooled with its product, a norm, and an LSTM."""
    b = Builder(x=["N", 3, 20])
    x = b.Conv("x", b.random(8, 3, 3), pads=[1, 1])
    x = b.MaxPool(x, kernel_shape=[2], strides=[2])
    x = b.Transpose(b.Sub(x, b.ReduceMean(b.Tile(x, [1, 1, 4]), axes=[2])), perm=[2, 0, 1])
    y = b.LSTM(x, b.random(1, 20, 8), b.random(1, 20, 5), hidden_size=5, direction="reverse")
    with tempfile.TemporaryDirectory() as folder:
        model = pycasp.Network(b.save(f"{folder}/a.onnx", b.Transpose(y, perm=[2, 0, 1, 3])))
    outputs = model(noise(120).reshape(2, 3, 20))
    assert model.engine == "compiled" or backends.select("Network").name == "numpy"
    return [outputs]


def on_the_device():
    x, backend = np.arange(70, dtype=np.float32).reshape(7, 10), backends.select("GMM")
    if backend.device is None:
        return (x * x).sum(axis=1), x[[5, 2]], True
    copy = backend.device.upload(x)
    taken = memory.take(backend, copy[1:], np.array([4, 1])).read()
    return memory.squared_norms(backend, copy), taken, memory.is_finite(backend, copy)


WORK = {
    "diag": lambda: em("diag", 3, 5),
    "diag, in slabs": lambda: em("diag", 130, 1),
    "full": lambda: em("full", 9, 2),
    "V2": lambda: em("diag", 2, 2, "V2"),
    "V4": lambda: em("diag", 2, 2, "V4"),
    "many": many,
    "k-means": k_means,
    "features": lambda: [pycasp.mfcc(noise(1100), 8000, deltas=1, warp_seconds=0.05)],
    "long frames": lambda: [pycasp.fbank(noise(8200), 8000, n_filters=4, window_seconds=1)],
    "stencils": stencils,
    "functions": functions,
    "network": network,
    "arrays": on_the_device,
    "float64": lambda: em("diag", 3, 2, dtype=np.float64),
    "svm": lambda: svm("gaussian"),
    "linear svm": lambda: svm("linear"),
}
CASES = [
    *(("smallest", name) for name in WORK),
    *(("apple", name) for name in ("diag", "many", "k-means", "features", "functions", "arrays")),
    *(("amd", name) for name in ("diag", "k-means", "stencils", "svm", "network")),
]


@pytest.mark.parametrize(("maker", "name"), CASES)
def test_the_kernels_match_their_twins(maker, name, use, capfd):
    use(backends.select("GMM", "numpy"))
    expected = WORK[name]()
    use(opencl_like(maker))
    for mine, theirs in zip(WORK[name](), expected, strict=True):
        # An SVM stops anywhere within its tolerance. The rest is float32's rounding.
        assert_allclose(mine, theirs, rtol=1e-4, atol=5e-3 if "svm" in name else 1e-4)
    assert capfd.readouterr().err == ""  # It is where Oclgrind reports.
