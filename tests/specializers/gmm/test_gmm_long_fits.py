"""Weights, data in parts or on disk, and watching, saving and resuming a fit."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pycasp import GMM, KMeans
from pycasp.specializers import rows
from pycasp.specializers.rows import Rows
from support import SeparateMemory, assert_same_parameters, gmm_of, large, mixture, steps

pytestmark = pytest.mark.usefixtures("backend")


class Lazy:
    """A collection that makes each array afresh, as one that reads files would."""

    def __init__(self, make, count):
        self.make, self.count, self.readings = make, count, 0

    def __iter__(self):
        self.readings += 1
        return map(self.make, range(self.count))


@pytest.fixture
def little_memory(monkeypatch):
    """Makes small data take the path of data that is too large to copy."""
    monkeypatch.setattr(rows, "MAX_BYTES_COPIED", 30_000)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unit", [1, 1e-60, 1e60])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-10)])
def test_whole_weights_repeat_rows_and_zero_weights_remove_them(cvtype, dtype, tolerance, unit):
    x, start = mixture(3000, 3, 4, dtype, cvtype=cvtype)
    counts = np.random.default_rng(0).integers(0, 4, len(x))
    x[counts == 0] += 100
    weighted, repeated, updated = gmm_of(start), gmm_of(start), gmm_of(start)
    likelihood = weighted.train(x, sample_weight=counts * unit, tolerance=1e-3)
    expected = repeated.train(x.repeat(counts, axis=0), tolerance=1e-3)
    assert likelihood / unit == pytest.approx(expected, rel=tolerance)
    assert_same_parameters(weighted.params, repeated.params, tolerance)

    stats = updated.statistics(x, sample_weight=counts * unit)
    assert stats.counts.sum() / unit == pytest.approx(counts.sum())
    updated.update(stats)
    repeated.params = start
    repeated.train(x.repeat(counts, axis=0), **steps(1))
    assert_same_parameters(updated.params, repeated.params, tolerance)


def test_a_seeded_start_ignores_rows_of_no_weight():
    x, _ = mixture(9000, 3, 4, np.float64)
    keep = np.arange(len(x)) % 3 > 0
    x[~keep] += 100
    weighted, removed = GMM(4, 3), GMM(4, 3)
    weighted.train(x, sample_weight=keep)
    removed.train(x[keep])
    assert_same_parameters(weighted.params, removed.params, 1e-9)


def test_the_weights_of_a_subset_go_with_the_rows_of_x():
    x, start = mixture(1000, 3, 4)
    weights, rows = np.arange(1000.0), np.r_[600:900, 10:200]
    subset = gmm_of(start).train_on_subset(x, [(600, 900), (10, 200)], sample_weight=weights)
    assert subset == gmm_of(start).train(x[rows], sample_weight=weights[rows])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("form", "cvtype"),
    [
        ("lazy", "full"),
        ("columns", "diag"),
        large("list", "diag"),
        large("values", "diag"),
        large("map", "diag"),
        large("maps", "full"),
    ],
)
def test_data_in_any_form_gives_the_results_of_one_array(
    backend, form, streamed, cvtype, tmp_path, request
):
    x, _ = mixture(6000, 3, 4, np.float64)
    weights = np.arange(len(x)) % 3
    expected, centres = GMM(4, 3, cvtype=cvtype), KMeans(4)
    expected.train(x, **steps(3), sample_weight=weights)
    centres.train(x, max_iters=3)

    if streamed:
        request.getfixturevalue("little_memory")
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    cuts = [0, 1, 1, 700, 701, 702, 3000, 5999, 6000]  # Ten parts, of which three are empty.
    parts = np.split(x, cuts)
    data = {
        "list": parts,
        "lazy": Lazy(lambda k: parts[k].copy("F"), len(parts)),
        "values": dict(enumerate(parts)).values(),
        "map": mapped,
        "maps": tuple(np.split(mapped, cuts)),
        "columns": x.copy("F"),
    }[form]

    model, clusters = GMM(4, 3, cvtype=cvtype), KMeans(4)
    model.train(data, **steps(3), sample_weight=weights)
    clusters.train(data, max_iters=3)
    tolerance = 1e-11 if backend.name == "numpy" else 0  # Its blocks follow the launches.
    assert_same_parameters(model.params, expected.params, tolerance)
    assert_allclose(clusters.centers, centres.centers, tolerance)
    assert_allclose(model.score(data), expected.score(x), tolerance)
    assert_allclose(model.aposteriori(data), expected.aposteriori(x), atol=tolerance)
    assert_array_equal(model.predict(data), expected.predict(x))
    assert_array_equal(clusters.predict(data), centres.predict(x))


@pytest.mark.large
def test_a_collection_is_never_held_whole_and_is_read_once_for_each_step(backend, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES_COPIED", 1 << 20)
    x, start = mixture(10_000, 19, 4)
    model, data = gmm_of(start), Lazy(lambda k: x + np.float32(k / 100), 80)
    model.score(x[:1])  # Builds the library.
    assert peak_bytes(lambda: model.train(data, **steps(2))) < 80 * x.nbytes / 6
    # A look at the first array and a count. Then two steps and the likelihood, or one upload.
    assert data.readings == (3 if backend.device else 5)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("change", ["fewer arrays", "fewer rows", "NaN"])
def test_a_collection_that_changes_between_readings_is_refused(backend, change, monkeypatch):
    if backend.device:  # Or it would be read only once.
        monkeypatch.setattr(backend.device, "might_hold", lambda size: False)
    x, start = mixture(1000, 3, 4)
    data = Lazy(lambda k: x, 5)

    def spoil(step):
        if change == "fewer arrays":
            data.count = 4
        else:
            data.make = lambda k: x if k < 3 else x * np.nan if change == "NaN" else x[1:]

    model = gmm_of(start)
    with pytest.raises(
        ValueError, match=r"X\[3\] has NaN in row 0" if change == "NaN" else "again"
    ):
        model.train(data, **steps(3), callback=spoil)
    assert_same_parameters(model.params, start)


@pytest.mark.large
def test_the_rows_are_uploaded_once_and_never_copied_on_the_host(backend):
    x, start = mixture(400_000, 19, 64)
    model = gmm_of(start)
    model.score(x[:1])  # Builds the library.
    peak = peak_bytes(
        lambda: model.train_on_subset(x, [(0, 150_000), (160_000, 400_000)], **steps(2))
    )
    if isinstance(backend, SeparateMemory):
        assert backend.uploaded.count(x.shape) == 1
        peak -= x.nbytes
    assert peak < x.nbytes / 4


def test_a_start_reads_only_its_sample():
    """A billion rows, which are one row over and over, would take far too long to read."""
    x = np.broadcast_to(np.float32([1, 2, 3]), (10**9, 3))
    model = GMM(1, 3)
    mixtures = model._start(Rows.check(x, 3))
    assert_array_equal(mixtures.params.means, [[1, 2, 3]])


def test_a_fit_that_is_saved_by_a_callback_and_resumed_ends_as_if_unbroken(tmp_path, cvtype):
    x, _ = mixture(3000, 3, 4)
    unbroken, broken = GMM(4, 3, cvtype=cvtype), GMM(4, 3, cvtype=cvtype)
    expected = unbroken.train(x, **steps(7))

    def save(step):
        step.model.save(tmp_path / "step")
        broken.save(tmp_path / "itself")
        if step.number == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        broken.train(x, **steps(7), callback=save)
    assert broken.params is None
    for name in ("step", "itself"):
        resumed = GMM.load(tmp_path / name)
        assert resumed.train(x, **steps(4)) == expected
        assert_same_parameters(resumed.params, unbroken.params)


def test_each_step_is_reported_with_its_own_model_and_likelihood():
    x, start = mixture(3000, 3, 4)
    seen = []
    likelihood = gmm_of(start).train(x, **steps(4), callback=seen.append)
    assert [step.number for step in seen] == [1, 2, 3, 4]
    assert seen[-1].log_likelihood == likelihood
    for step in seen:
        assert step.log_likelihood == pytest.approx(step.model.score(x).sum(dtype=np.float64))


def test_a_callback_can_end_the_fit_and_keep_its_result():
    def enough(step):
        if step.number == 2:
            raise StopIteration

    x, start = mixture(3000, 3, 4)
    stopped, expected = gmm_of(start), gmm_of(start)
    assert stopped.train(x, **steps(9), callback=enough) == expected.train(x, **steps(2))
    assert_same_parameters(stopped.params, expected.params)


@pytest.mark.parametrize("model", [lambda: GMM(4, 3), lambda: KMeans(4)], ids=["GMM", "KMeans"])
def test_progress_goes_to_standard_error_and_only_when_asked_for(model, capsys):
    x, _ = mixture(3000, 3, 4)
    model().train(x)
    assert capsys.readouterr() == ("", "")
    model().train(x, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "100%" in err.split("\r")[-1]
