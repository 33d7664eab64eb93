"""The compiled SVM kernels against their twins and the formula, and what must not change a bit."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import pycasp
from pycasp import SVM, backends
from pycasp.specializers.svm import smo
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.machine import Sums, Weights
from pycasp.specializers.svm.spec import Layout, SVMSpec
from pycasp.specializers.svm.table import Table
from support import DEVICES, TARGETS, at_the_edge, built_for
from svm_support import clusters, kernel_values, trained

# Each kernel function, product and precision is in one at least. Most share other tests' builds.
FORMS = [
    ("linear", np.float64, 5, "dense", False),
    ("polynomial", np.float64, 5, "dense", False),
    ("sigmoid", np.float32, 40, "sparse", False),
    ("sigmoid", np.float64, 5, "dense", False),
    ("gaussian", np.float64, 5, "dense", False),
    ("gaussian", np.float32, 300, "dense", False),
    ("gaussian", np.float32, 5, "direct", False),
    ("gaussian", np.float64, 300, "sparse", True),
]


def assert_sums_follow_the_formula(backend, name, dtype, n_features, product, csr):
    rng, sparse = np.random.default_rng(0), product == "sparse"
    kernel = Kernel(name, 2 / n_features, 0.1, 5)
    fixed = None if sparse or n_features > 128 else n_features
    layout = Layout(SVMSpec(name, fixed, np.dtype(dtype).itemsize, product, csr), n_features, 1)
    for n_pivots, n_rows, n_sums in [(1, 1, 1), (7, 33, 2), (48, 128, 1), (149, 301, 4)]:
        x, z = (
            at_the_edge(
                clusters(n, 1, n_features, seed=n, density=1 - 0.8 * sparse)[0].astype(dtype)
            )
            for n in (n_pivots, n_rows)
        )
        pivots, members = rng.permutation(n_pivots), rng.permutation(n_rows)
        matrix = rng.normal(size=(n_sums, n_pivots)) * (rng.random((n_sums, n_pivots)) < 0.7)
        packed, offsets = csr_array(matrix), rng.normal(size=n_sums)
        weights = Weights(*map(np.int64, (packed.indptr, packed.indices)), packed.data)
        tables = [Table.of(csr_array(rows) if csr else rows) for rows in (x, z)]
        from_x = layout.upload(backend, tables[0], pivots=True, tiles=False)
        to_z = layout.upload(backend, tables[1], pivots=False, tiles=True)

        found = Sums.over(backend, layout, kernel, from_x, pivots, weights, offsets).at(
            to_z, members
        )
        values = kernel_values(z[members], x[pivots], *kernel[:4])
        error = abs(found - (values @ matrix.T + offsets)).max()
        assert error <= 30 * np.finfo(dtype).eps * n_pivots**0.5 * max(abs(values).max(), 1)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_sums_follow_the_formula(backend, form):
    if backend.device and form[3:] == ("sparse", False):
        form = *form[:3], "dense", False  # A GPU skips zeros only in CSR rows.
    assert_sums_follow_the_formula(backend, *form)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tanh_keeps_its_digits_near_zero(dtype):
    backend, t = backends.select("SVM", "openmp"), np.geomspace(1e-9, 30, 400).astype(dtype)
    z = np.zeros((800, 40 if dtype == np.float32 else 5), dtype)
    z[:, 0], pivot = np.append(t, -t), np.eye(1, z.shape[1], dtype=dtype)
    kernel = Kernel("sigmoid", 1.0, 0.0, 1)
    layout = Layout.choose(backend, Table.of(pivot), kernel, 1, z.dtype)
    x, points = (layout.upload(backend, Table.of(a), pivots=True, tiles=True) for a in (pivot, z))
    weights = Weights.one_row(np.ones(1))
    sums = Sums.over(backend, layout, kernel, x, np.arange(1), weights, np.zeros(1))
    expected = np.tanh(z[:, :1].astype(np.float64))
    assert_allclose(sums.at(points, np.arange(800)), expected, rtol=30 * np.finfo(dtype).eps)


@pytest.mark.widths
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_vector_width_trains_and_sums_alike(target, use):
    x, y = clusters(700, 3)
    expected = SVM(backend="numpy").train(x, y, cost=30)
    use(backend := built_for(target))
    assert SVM().train(x, y, cost=30) == pytest.approx(expected, rel=1e-5)
    assert_sums_follow_the_formula(backend, "polynomial", np.float32, 300, "dense", False)


@pytest.mark.parametrize("backend", ["openmp", *DEVICES], indirect=True)
@pytest.mark.parametrize("n_rows", [2, 3, 15, 16, 17, 64, 65, 129, 515])
@pytest.mark.parametrize("csr", [False, True], ids=["dense", "csr"])
def test_the_solver_agrees_with_its_twin_at_every_length(backend, n_rows, csr):
    x, y = clusters(n_rows, 3 if n_rows > 6 else 2, 40 if csr else 5, density=0.5)
    y[:2] = 0, 1
    if csr:
        x = csr_array(x)
        x.resize(n_rows, 10**6)
    options = {"cost": 20, "gamma": 0.2, "tolerance": 1e-8, "epsilon": 0}
    ours, twin = (trained(x, y, backend=name, **options) for name in (None, "numpy"))
    assert_allclose(ours.decision_function(x), twin.decision_function(x), atol=1e-6)


def assert_same_bits(a, b):
    assert_array_equal(a.coefficients, b.coefficients)
    assert_array_equal(a.intercepts, b.intercepts)


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("cache_megabytes", [200, 1], ids=["plain", "working-sets"])
def test_the_thread_count_changes_no_bit(n_classes, cache_megabytes):
    x, y = clusters(350 * n_classes, n_classes, 260)
    x, models, values = x.astype(np.float32), [], []
    for threads in (1, 2, 5):
        pycasp.configure({"threads": threads})
        models.append(trained(x, y, backend="openmp", cache_megabytes=cache_megabytes))
        values.append(models[-1].decision_function(x))
        assert_same_bits(models[0], models[-1])
        assert_array_equal(values[0], values[-1])


def test_what_the_cache_holds_changes_no_bit():
    x, y = clusters(750, 3)  # Its pairs are too short for working sets.
    roomy, cramped = (trained(x, y, cost=300, cache_megabytes=size) for size in (200, 0))
    assert_same_bits(roomy, cramped)


def test_where_launches_end_changes_no_bit(monkeypatch):
    x, y = clusters(1500, 3)
    whole, backend, launches = trained(x, y, cost=100), backends.select("SVM"), []
    launch = backend.launch
    monkeypatch.setattr(backend, "launch", lambda *call: launches.append(launch(*call)))
    monkeypatch.setattr(smo, "_SECONDS_FOR_A_LAUNCH", 0.0)
    assert_same_bits(whole, trained(x, y, cost=100))
    assert len(launches) > 20


def test_one_library_serves_every_size_of_working_set():
    spec = SVMSpec("gaussian", 5, 8, "dense", False)
    assert len({spec, replace(spec, working_set=512)}) == 1
