"""The compiled k-means kernels against their NumPy twins, and both against exact distances."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from pycasp import KMeans, backends
from pycasp.specializers.kmeans.model import Lloyd, Sample
from pycasp.specializers.kmeans.sparse import SparseLloyd
from pycasp.specializers.rows import Rows
from support import TARGETS, at_the_edge, built_for, large, mixture

TOLERANCE = {np.float32: 1e-4, np.float64: 1e-10}


def assert_exact(backend, x, centres, weights=None):
    tolerance, centres = TOLERANCE[x.dtype.type], centres.astype(x.dtype).astype(np.float64)
    lloyd = Lloyd(backend, Rows.check(at_the_edge(x), None, ..., weights), len(centres))
    distances, labels = cdist(x, centres, "sqeuclidean"), lloyd.predict(centres)
    nearest = distances[np.arange(len(x)), labels]
    assert_allclose(nearest, distances.min(axis=1), rtol=tolerance)  # A near tie may go either way.

    shares = np.eye(len(centres))[labels].T * (1 if weights is None else weights)
    inertia, means, counts = lloyd.step(centres)
    assert_allclose(counts, shares.sum(axis=1), rtol=tolerance)
    assert inertia == pytest.approx(shares.sum(axis=0) @ nearest, rel=tolerance)
    won = shares.any(axis=1)
    assert_allclose(means[won], shares[won] @ x / shares[won].sum(axis=1)[:, None], atol=tolerance)


def assert_every_path_is_exact(backend, n_features, dtype):
    for n_rows, n_centres in [
        (1, 1),
        (63, 2),
        (65, 3),
        *((130, m) for m in range(4, 14)),
        (4099, 90),
    ]:
        x, params = mixture(n_rows, n_features, n_centres, dtype)
        assert_exact(backend, x, params.means)
    assert_exact(backend, x, x[:90], np.arange(len(x)) % 3)

    for distance in (300, 20_000):  # The expanded square has few digits in float32, and then none.
        x[2000:] += distance
        params.means[:30] += distance
        assert_exact(backend, x, params.means)

    # Rounding could make the two draw differently, but for so few rows only once in thousands.
    rows = Rows.check(x[:300], None, ..., np.arange(300) % 3)
    seeds = [
        Sample(each, rows, 9, 0).seeds("") for each in (backend, backends.select("GMM", "numpy"))
    ]
    assert_array_equal(*seeds)


@pytest.mark.parametrize(
    ("n_features", "dtype"),
    [(D, np.float32) for D in (1, 16, 19, 129)]
    + [(3, np.float64), large(3, np.float32), large(150, np.float32), large(19, np.float64)],
)
def test_labels_and_sums_are_exact_at_awkward_sizes(backend, n_features, dtype):
    assert_every_path_is_exact(backend, n_features, dtype)


@pytest.mark.widths
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_template_serves_every_vector_width(target):
    assert_every_path_is_exact(built_for(target), 19, np.float32)


def test_one_seed_gives_the_same_bits_at_any_thread_count(monkeypatch):
    x, _ = mixture(30_000, 19, 200)
    results = set()
    for threads, work_per_launch in [(1, 1 << 32), (2, 1 << 32), (4, 1 << 26), (5, 1)]:
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        monkeypatch.setattr(backends.select("KMeans", "openmp"), "work_per_launch", work_per_launch)
        model = KMeans(200, backend="openmp")
        results.add(
            (model.train(x, max_iters=3), model.centers.tobytes(), model.predict(x).tobytes())
        )
    assert len(results) == 1


@pytest.mark.parametrize("name", ["openmp", "numpy"])
@pytest.mark.parametrize("n_centres", [1, 7, 8, 9, 21])
def test_sparse_rows_give_the_step_of_their_dense_copy(name, n_centres):
    x = scipy.sparse.csr_array(scipy.sparse.random(3000, 19, 0.4, random_state=0))
    rows, weights = x.toarray(), np.arange(3000) % 3.0
    centres = np.vstack([rows[1:n_centres], rows[0] + 9])  # The last wins no row.
    backend = backends.select("KMeans", name)
    sparse = SparseLloyd(backend, x, weights)
    dense = Lloyd(backend, Rows.check(rows, None, ..., weights), n_centres)
    assert (sparse.predict(at_the_edge(centres.T.copy()).T) == dense.predict(centres)).all()
    for found, expected in zip(sparse.step(centres), dense.step(centres), strict=True):
        assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(("n_features", "n_centres"), [(16, 96), (19, 131), (129, 100)])
def test_a_screen_never_rules_out_the_nearest_centre(n_features, n_centres):
    """Pairs of centres differ by less than 8 bits can show, and so do some rows from both."""
    backend, rng = backends.select("KMeans", "openmp"), np.random.default_rng(0)
    centres = rng.normal(size=(n_centres, n_features))
    centres[1::2] = centres[:-1:2] + rng.normal(0, 0.01, centres[1::2].shape)
    x = rng.normal(rng.choice(centres, 1500), 0.3).astype(np.float32)
    for scale in (1, 1e-15, 1e15):
        lloyd = Lloyd(backend, Rows.check(at_the_edge(scale * x), None), n_centres)
        distances = cdist(x, centres, "sqeuclidean")
        found = distances[np.arange(len(x)), lloyd.predict(scale * centres)]
        assert_allclose(found, distances.min(axis=1), rtol=1e-4)
    x[700], x[701] = 1e4, np.median(centres, axis=0)
    assert_exact(backend, x, centres)
    centres[5] = 1e4  # The others then all round to 0.
    assert_exact(backend, x, centres)


@pytest.mark.parametrize("name", ["openmp", "numpy"])
@pytest.mark.parametrize("tolerance", [0, 1e-2])
def test_steps_in_one_launch_are_those_taken_one_by_one(name, tolerance):
    x, params = mixture(900, 3, 5)
    params.means[4] = 1e3  # It gets no rows.
    lloyd = Lloyd(backends.select("KMeans", name), Rows.check(x, None, ..., np.arange(900) % 3), 5)
    trail = [(params.means, lloyd.step(params.means))]
    for _ in range(8):
        before = trail[-1][1]
        trail.append((before.means, step := lloyd.step(before.means)))
        if before.inertia - step.inertia <= tolerance * before.inertia:
            break
    centres, step = lloyd.run(params.means, 9, tolerance)
    assert (len(trail) == 9) == (tolerance == 0)
    for mine, theirs in zip((centres, *step), (trail[-1][0], *trail[-1][1]), strict=True):
        assert_array_equal(mine, theirs)
